"""LeRobot's real classes, tiny and with random weights."""

import json
import pickle
import shutil
from functools import partial

import numpy as np
import pytest
import safetensors.torch
import torch
from lerobot.policies.factory import get_policy_class, make_pre_post_processors
from lerobot.processor.env_processor import LiberoProcessorStep
from scipy.spatial.transform import Rotation
from torch._dynamo.utils import counters

from benchmarks.random_vlas import statistics
from gar_gym import GARPolicy, TeacherPolicy, collect, distill, load_teacher
from gar_gym.cli import main
from gar_wrappers import libero, robocasa
from tests.environments.lerobot.checks import observations, require_distillable, require_faithful
from tests.environments.lerobot.tiny import LIBERO, ROBOCASA, save_tiny, small_gemmas
from tests.models import QUICK

load = partial(load_teacher, image_size=64, device="cpu")
ARM = {"cameras": ["top", "side"], "image_size": 64, "state": 6, "action": 6}
RELATIVE = {"use_relative_actions": True, "action_feature_names": [*"abcde", "gripper"]}


@pytest.fixture(autouse=True, scope="module")
def _gemmas():
    with small_gemmas():
        yield


@pytest.fixture(scope="module")
def smolvla(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("mon modèle"), "smolvla")


@pytest.mark.parametrize(
    ("kind", "robot", "options"),
    [
        ("smolvla", LIBERO, {"empty_cameras": 1, "pad_language_to": "max_length", "prefix_length": 0}),
        ("smolvla", ROBOCASA, {"attention_mode": "self_attn", "add_image_special_tokens": True}),
        ("pi0", LIBERO, {"empty_cameras": 1}),
        ("pi0", ARM, RELATIVE),
        ("pi05", LIBERO, {"empty_cameras": 1}),
        ("pi05", ARM, RELATIVE),
        ("groot", ARM, {"use_bf16": False, "use_relative_actions": True}),
        ("groot", ROBOCASA, {"use_bf16": False}),
        ("groot", LIBERO, {"use_bf16": False, "embodiment_tag": "libero_sim"}),
    ],
)
def test_it_acts_as_lerobot_does_and_distils(kind, robot, options, tmp_path):
    folder = save_tiny(tmp_path, kind, robot, **options)
    teacher = load(folder)
    require_faithful(teacher)
    usual = {7: libero.LAYOUT, 12: robocasa.LAYOUT}.get(robot["action"])
    assert (teacher.layout.execute, teacher.layout.commands) == (
        (usual.execute, usual.commands) if usual else (20, ())
    )
    assert teacher.layout.horizon == {"smolvla": teacher.layout.execute, "groot": 40}.get(kind, 20)

    # And with nothing of ours on the other side: LeRobot's loader, processors and inference.
    theirs = get_policy_class(kind).from_pretrained(folder)
    pre, post = make_pre_post_processors(theirs.config, folder)
    batch, keys = observations(teacher, 1), [key for key in teacher.checkpoint.sources if "image" in key]
    inputs = {"observation.state": torch.from_numpy(batch["state"]), "task": batch["instruction"]}
    for camera, key in zip(robot["cameras"], keys, strict=True):
        inputs[f"observation.images.{camera}"] = torch.from_numpy(batch[key]).permute(0, 3, 1, 2) / 255
    noise = torch.randn(1, *teacher.own_noise_shape)
    expected = post(theirs.predict_action_chunk(pre(inputs), noise=noise))
    expected = expected[0, : teacher.layout.execute].numpy()
    if robot is ROBOCASA:
        from lerobot.sim.integrations.robocasa import convert_action

        expected = np.array(
            [np.hstack([convert_action(a)[f"action.{n}"] for n in robocasa.ACTION]) for a in expected]
        )
    for command in teacher.layout.commands:
        expected[:, command.index] = np.where(expected[:, command.index] >= command.threshold, 1, -1)
    ours = TeacherPolicy(teacher).act_from_noise(batch, noise[:, : teacher.layout.horizon].numpy())[0]
    np.testing.assert_allclose(ours, expected, atol=2e-4)
    require_distillable(teacher, partial(load, folder), tmp_path / "policy")


@pytest.mark.parametrize(("kind", "options"), [("pi05", {"dtype": torch.bfloat16}), ("groot", {})])
def test_bfloat16_passes_within_its_own_tolerance(kind, options, tmp_path):
    teacher = load(save_tiny(tmp_path, kind, **options))
    assert not teacher.is_precise
    require_faithful(teacher, tolerance=0.04)


def test_our_libero_observation_is_what_lerobots_environment_gives():
    raw, quaternion = torch.rand(1, 3, 4, 4), Rotation.from_rotvec([3.0, 0.1, -0.1]).as_quat()
    robot = {
        "eef": {"pos": torch.ones(1, 3), "quat": torch.tensor(quaternion[None])},
        "gripper": {"qpos": torch.zeros(1, 2)},
    }
    theirs = LiberoProcessorStep().observation(
        {"observation.images.image": raw, "observation.robot_state": robot}
    )
    np.testing.assert_array_equal(theirs["observation.images.image"], raw.numpy()[..., ::-1, ::-1])
    np.testing.assert_allclose(theirs["observation.state"][0], [1, 1, 1, 3, 0.1, -0.1, 0, 0], atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "cameras"),
    [
        ("smolvla", ["camera1", "camera2", "camera3"]),
        ("pi05", ["base_0_rgb", "left_wrist_0_rgb", "right_wrist_0_rgb"]),
    ],
)
def test_a_fine_tuned_base_model_takes_the_cameras_and_state_that_it_was_trained_on(kind, cameras, tmp_path):
    base = {**LIBERO, "cameras": cameras, "state": 6}
    renames = {
        "observation.images.image": f"observation.images.{cameras[0]}",
        "observation.images.image2": f"observation.images.{cameras[1]}",
    }
    teacher = load_teacher(save_tiny(tmp_path, kind, base, statistics(8, 7), renames), device="cpu")
    shapes = {key: space.shape for key, space in teacher.observation_space.items()}
    assert shapes == {
        "image": (256, 256, 3),
        "wrist_image": (256, 256, 3),
        "state": (8,),
        "instruction": None,
    }
    require_faithful(teacher)


def test_the_prefix_is_computed_once_and_never_copied_for_a_draw(smolvla):
    teacher, rows = load(smolvla), []
    vision = teacher.flow.vlm_with_expert.get_vlm_model().vision_model
    vision.register_forward_hook(lambda *call: rows.append(len(call[-1].last_hidden_state)))
    condition = teacher.condition(batch := observations(teacher, 2))
    teacher.sample(batch, torch.randn(2, 32, *teacher.noise_shape), condition, max_rows=16)
    assert rows == [2, 2]  # two cameras
    keys, shared = (
        condition["layers"][0][0],
        teacher.select(condition, torch.ones(32, dtype=torch.long), 2)["layers"][0][0],
    )
    assert len(shared) == 1 and shared.data_ptr() == keys[1].data_ptr()


def edit_weights(path, change):
    weights = safetensors.torch.load(path.read_bytes())
    change(weights)
    safetensors.torch.save_file(weights, path)


@pytest.mark.parametrize("kind", ["smolvla", "pi0", "groot"])
def test_weights_and_statistics_that_lerobot_would_overlook_are_errors(kind, tmp_path):
    folder = save_tiny(tmp_path, kind)
    file, name = (
        folder / "model.safetensors",
        "action_decoder.layer2.b" if kind == "groot" else "action_out_proj.bias",
    )
    whole = file.read_bytes()
    edit_weights(file, lambda weights: weights.pop(next(key for key in weights if key.endswith(name))))
    with pytest.raises(ValueError, match=f"lacks 1 of the model's weights, such as .*{name}"):
        load(folder)
    file.write_bytes(whole[: len(whole) // 2])
    with pytest.raises(ValueError, match="model.safetensors is truncated"):
        load(folder)
    for key in ("action", "observation.state"):
        stats = {f"so100.buffer.{k}" if k == key else k: each for k, each in statistics(8, 7).items()}
        with pytest.raises(ValueError, match=f"no normalisation statistics for {key}"):
            load(save_tiny(tmp_path / key, kind, stats=stats))


def test_a_policy_refuses_the_same_weights_with_other_statistics(smolvla, tmp_path):
    require_distillable(load(smolvla), partial(load, smolvla), tmp_path / "policy")
    other = shutil.copytree(smolvla, tmp_path / "other")
    edit_weights(
        next(other.glob("policy_preprocessor*.safetensors")),
        lambda weights: weights["observation.state.mean"].add_(1e-3),
    )
    with pytest.raises(ValueError, match=r"differs in normalisation \(statistics\)"):
        GARPolicy.load(tmp_path / "policy", load(other))


def test_a_checkpoint_with_memory_is_refused_by_name(tmp_path):
    with pytest.raises(ValueError, match="use_visual_memory"):
        load(save_tiny(tmp_path, "pi05", use_visual_memory=True))


def test_code_in_a_checkpoint_runs_only_when_trusted(smolvla, tmp_path):
    folder = shutil.copytree(smolvla, tmp_path / "steps")
    pipeline = json.loads((folder / "policy_preprocessor.json").read_text())
    pipeline["steps"].append({"class": "lerobot.processor.IdentityProcessorStep", "config": {}})
    (folder / "policy_preprocessor.json").write_text(json.dumps(pipeline))
    with pytest.raises(ValueError, match="IdentityProcessorStep.*--trust-remote-code"):
        load(folder)
    load(folder, trust_remote_code=True)

    groot = save_tiny(tmp_path, "groot")
    code = f"open({str(tmp_path / 'ran')!r}, 'w')\n"
    code += "from transformers import Qwen3VLConfig\nclass Own(Qwen3VLConfig): pass\n"
    (tmp_path / "qwen/own.py").write_text(code)
    config = json.loads((tmp_path / "qwen/config.json").read_text())
    (tmp_path / "qwen/config.json").write_text(json.dumps({**config, "auto_map": {"AutoConfig": "own.Own"}}))
    for trusted in (False, True):
        load(groot, trust_remote_code=trusted)
        assert (tmp_path / "ran").exists() == trusted


@pytest.mark.parametrize("fault", ["steps", "offset", "leak"])
def test_collect_refuses_a_wrong_adapter(smolvla, fault, tmp_path):
    teacher = load(smolvla)
    step = teacher.velocity
    if fault == "steps":
        teacher.num_steps -= 1
    elif fault == "offset":
        teacher.offset = teacher.offset + 0.05
    else:
        teacher.velocity = lambda prefix, x, t: step(prefix, x.lerp(x.mean(0), 0.1), t)
    with pytest.raises(ValueError, match="batched against single" if fault == "leak" else "own inference"):
        collect(teacher, observations(teacher, 4), tmp_path / "bank")
    assert not (tmp_path / "bank").exists()


def test_the_commands_take_a_checkpoint(smolvla, tmp_path, capsys):
    shutil.copytree(smolvla, tmp_path / "run/checkpoints/last/pretrained_model")
    teacher = [
        "--teacher",
        str(tmp_path / "run"),
        "--teacher-kwargs",
        '{"image_size": 64, "execute": 5}',
        "--json",
    ]
    assert main(["verify", *teacher]) == 0
    assert json.loads(capsys.readouterr().out)["against the model's own inference"]["error"] < 1e-4
    np.savez(tmp_path / "frames.npz", **observations(load(smolvla), 6))
    assert (
        main(
            [
                "collect",
                *teacher,
                "--observations",
                str(tmp_path / "frames.npz"),
                "--out",
                str(tmp_path / "bank"),
            ]
        )
        == 0
    )
    assert json.loads(capsys.readouterr().out)["layout"]["execute"] == 5


def test_a_hub_name_is_fetched_and_may_name_a_folder(smolvla, monkeypatch):
    asked = []
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download",
        lambda name, **k: asked.append((name, k["allow_patterns"])) or smolvla.parent,
    )
    assert load("someone/models/checkpoint").layout.dim == 7 and asked == [("someone/models", "checkpoint/*")]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["smolvla", "pi0", "pi05", "groot"])
def test_on_a_gpu(kind, tmp_path):
    folder = save_tiny(tmp_path, kind)
    require_faithful(teacher := load(folder, device="cuda"), tolerance=1e-3 if kind != "groot" else 0.04)
    require_distillable(teacher, partial(load, folder, device="cuda"), tmp_path / "policy")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", ["smolvla", "pi05", "groot"])
def test_compiled_equals_eager_for_any_instruction(kind, device, tmp_path, monkeypatch):
    if device == "cpu":  # tracing is what differs by model; building C++ would take minutes for each
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    teacher = load(save_tiny(tmp_path, kind), device=device)
    eager = distill(teacher, observations(teacher, 6), recipe=QUICK, samples=2, progress=False)
    compiled, batch, graphs = eager.compile(), observations(teacher, 1), []
    for words in range(1, 7):
        batch["instruction"] = [" ".join(["open"] * words)]
        np.testing.assert_allclose(
            compiled.act(batch, seed=0), eager.act(batch, seed=0), atol=0.05 if kind == "groot" else 1e-3
        )
        graphs.append(counters["stats"]["unique_graphs"])
    assert graphs[0] and graphs[1] == graphs[-1]


def test_another_process_opens_the_checkpoint_itself(smolvla):
    teacher = load(smolvla, execute=4, commands=[])
    packed, batch = pickle.dumps(TeacherPolicy(teacher)), observations(teacher, 1)
    assert teacher.flow.state_proj.weight.numpy(force=True).tobytes() not in packed
    np.testing.assert_allclose(
        pickle.loads(packed).act(batch, seed=0), TeacherPolicy(teacher).act(batch, seed=0), atol=1e-4
    )
    teacher.flow.state_proj.bias.data += 1
    with pytest.raises(ValueError, match="differs in weights"):
        pickle.loads(pickle.dumps(teacher))


def test_one_name_opens_a_policy_with_its_vla_and_it_can_be_timed(smolvla, tmp_path, capsys):
    teacher = load(smolvla, execute=4)
    policy = distill(teacher, batch := observations(teacher, 6), recipe=QUICK, samples=2, progress=False)
    policy.save_pretrained(tmp_path)
    np.testing.assert_array_equal(
        GARPolicy.from_pretrained(tmp_path, device="cpu").act(batch, seed=0), policy.act(batch, seed=0)
    )
    assert main(["bench", "--policy", str(tmp_path), "--batches", "2", "--repeats", "1", "--json"]) == 0
    (timing,) = json.loads(capsys.readouterr().out)["timings"]
    assert len(timing["calls"]) == 9 and all(min(each.values()) > 0 for each in timing["stages"].values())
