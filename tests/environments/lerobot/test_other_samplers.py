"""LeRobot's Diffusion Policy, Multi-Task DiT and X-VLA, tiny and with random weights."""

import pickle
from functools import partial

import numpy as np
import pytest
import torch
from lerobot.configs import FeatureType, PolicyFeature
from lerobot.policies.factory import get_policy_class, make_policy_config, make_pre_post_processors
from transformers import CLIPConfig, CLIPModel

from benchmarks import pusht_features
from benchmarks.random_vlas import statistics
from benchmarks.small_smolvla import WORDS, features, word_tokenizer
from benchmarks.tasks import TEACHERS
from gar_gym import ActionLayout, TeacherPolicy, collect, evaluate, load_teacher, read_demonstrations
from gar_gym.teachers.probes import made_up
from tests.environments.lerobot.checks import observations, require_distillable, require_faithful
from tests.environments.lerobot.tiny import save_random
from tests.formats import write_lerobot

load = partial(load_teacher, device="cpu")
WORLD = "observation.environment_state"
SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def save(folder, kind, cameras=("top", "side"), state=5, action=4, **options):
    torch.manual_seed(0)
    robot, stats, base = features(cameras, 32, state, action), statistics(state, action), str(folder / "clip")
    word_tokenizer(WORDS.split()).save_pretrained(base)
    for name in cameras:
        stats[f"observation.images.{name}"] = {
            "mean": torch.full((3, 1, 1), 0.4),
            "std": torch.full((3, 1, 1), 0.3),
        }
    sizes = {"horizon": 8, "n_action_steps": 3, "num_train_timesteps": 10}
    if kind == "diffusion":
        sizes |= {
            "down_dims": (8, 16),
            "n_groups": 2,
            "pretrained_backbone_weights": None,
            "resize_shape": (64, 64),
            "crop_shape": (60, 60),
        }
        robot["input_features"][WORLD] = PolicyFeature(FeatureType.ENV, (3,))
    elif kind == "multi_task_dit":
        text = {**SMALL, "vocab_size": 64, "eos_token_id": 2, "bos_token_id": 1}
        CLIPModel(
            CLIPConfig(text_config=text, vision_config={**SMALL, "image_size": 28, "patch_size": 14})
        ).save_pretrained(base)
        sizes |= {"vision_encoder_name": base, "text_encoder_name": base, "image_crop_shape": (28, 28)}
        sizes |= {"hidden_dim": 16, "num_layers": 1, "num_heads": 2, "num_integration_steps": 4}
    else:
        vision = {"depths": [1] * 4, "embed_dim": [8] * 4, "num_heads": [2] * 4, "num_groups": [2] * 4}
        text = {"d_model": 16, "vocab_size": 64, "encoder_layers": 1, "decoder_layers": 1}
        florence = {"vision_config": {**vision, "projection_dim": 16}, "text_config": text}
        sizes = {"florence_config": florence, "tokenizer_name": base, "chunk_size": 8, "n_action_steps": 3}
        sizes |= {
            "hidden_size": 16,
            "depth": 1,
            "num_heads": 2,
            "num_denoising_steps": 4,
            "action_mode": "auto",
        }
    return save_random(folder, make_policy_config(kind, **sizes | options, **robot), stats)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("diffusion", {"cameras": ["top"]}),
        (
            "diffusion",
            {"cameras": [], "n_obs_steps": 3, "noise_scheduler_type": "DDIM", "num_inference_steps": 5},
        ),
        ("diffusion", {"cameras": [], "n_obs_steps": 1, "prediction_type": "sample", "clip_sample": False}),
        ("multi_task_dit", {}),
        ("multi_task_dit", {"objective": "flow_matching", "n_obs_steps": 1}),
        ("multi_task_dit", {"objective": "flow_matching", "integration_method": "rk4"}),
        ("xvla", {}),
        ("xvla", {"action_mode": "so101_bimanual", "max_state_dim": 20, "state": 12, "action": 12}),
    ],
)
def test_an_episode_is_the_same_as_under_lerobots_select_action(kind, options, tmp_path):
    teacher = load(folder := save(tmp_path, kind, **options))
    require_faithful(teacher, tolerance=3e-4)

    theirs = get_policy_class(kind).from_pretrained(folder)
    pre, post = make_pre_post_processors(theirs.config, folder)
    policy, rng = TeacherPolicy(teacher), np.random.default_rng(0)
    # The very numbers that torch's own generator then gives to LeRobot.
    policy.draw_noise = lambda *_: torch.stack(
        [torch.randn(teacher.x_shape) for _ in range(teacher.sampler.draws)]
    )[None].numpy()
    frames = [made_up(teacher.observation_space, "open the drawer", rng) for _ in range(7)]
    torch.manual_seed(1)
    actor = policy.stepwise()
    ours = [actor.act(frame, episode_start=not step) for step, frame in enumerate(frames)]
    torch.manual_seed(1)
    for frame, action in zip(frames, ours, strict=True):
        inputs = {"task": frame.pop("instruction", "")}
        for key, part in frame.items():
            name = f"images.{key.removesuffix('_image')}" if part.ndim == 3 else key
            inputs[f"observation.{name}"] = (
                torch.tensor(part).permute(2, 0, 1) / 255 if part.ndim == 3 else torch.tensor(part)
            )
        inputs = {key: part if key == "task" else part[None] for key, part in inputs.items()}
        np.testing.assert_allclose(action, post(theirs.select_action(pre(inputs)))[0], atol=5e-4)
    require_distillable(teacher, partial(load, folder), tmp_path / "policy")


def test_a_recorded_dataset_gives_a_policy_with_history_its_contexts(tmp_path):
    teacher, rng = load(save(tmp_path, "multi_task_dit", ["top"])), np.random.default_rng(0)
    episodes = [
        {
            "observation.images.top": rng.integers(256, size=(6, 32, 32, 3), dtype=np.uint8),
            "observation.state": rng.normal(size=(6, 5)).astype(np.float32),
            "action": rng.normal(size=(6, 4)).astype(np.float32),
            "task": np.array("open the drawer"),
        }
        for _ in range(4)
    ]
    write_lerobot(tmp_path / "data", "v3.0", episodes, "image")
    bank = collect(
        teacher, read_demonstrations(tmp_path / "data"), tmp_path / "bank", samples=2, probe_time=0.5
    )
    shard = next(bank.shards())
    for row, heard in zip(shard.row.tolist(), shard.features, strict=True):
        episode, frames = episodes[row // 6], [max(row % 6 - 1, 0), row % 6]
        seen = {"top_image": episode["observation.images.top"], "state": episode["observation.state"]}
        batch = teacher.reader.read_one(
            {k: part[frames] for k, part in seen.items()} | {"instruction": "open the drawer"}
        )
        np.testing.assert_allclose(heard, teacher.probe(batch, shard.noise, 0.5)[0][0], atol=1e-4)


def test_options_and_another_process(tmp_path):
    teacher = load(folder := save(tmp_path, "diffusion", cameras=[]), execute=7)
    require_faithful(teacher, tolerance=3e-4)
    policy, batch = TeacherPolicy(teacher), observations(teacher)
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(policy)).act(batch, seed=0), policy.act(batch, seed=0)
    )
    with pytest.raises(ValueError, match="start=1 plus execute=8 exceeds horizon=8"):
        load(folder, execute=8)


def test_liberos_sizes_do_not_make_it_liberos_and_a_crop_keeps_its_picture(tmp_path):
    teacher = load(folder := save(tmp_path, "multi_task_dit", ["image"], state=8, action=7))
    assert teacher.layout == ActionLayout(8, 7, 3, start=1) and teacher.observation_space["image"].shape == (
        32,
        32,
        3,
    )
    with pytest.raises(ValueError, match="does not resize its images"):
        load(folder, image_size=256)


def test_an_xvla_that_needs_its_environments_processor_is_refused(tmp_path):
    with pytest.raises(ValueError, match="action_mode='ee6d'"):
        load(save(tmp_path, "xvla", action_mode="ee6d"))


def test_the_trained_diffusion_policy_pushes_the_block():
    policy = TeacherPolicy(load(TEACHERS / "pusht_diffusion"))
    assert evaluate(policy, pusht_features.make_env, 8).best_reward.estimate > 0.6
