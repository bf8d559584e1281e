"""Units and defaults mean what a user would think."""

import json

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import example, given, settings
from hypothesis import strategies as st

from benchmarks.tasks import TEACHERS
from gar_gym import ActionLayout, GARPolicy, TeacherPolicy, collect, distill, fit, load_teacher
from gar_gym.cli import main
from gar_gym.distillation import RECIPES
from gar_gym.distillation.contexts import Split
from gar_gym.distillation.recipes import resolve
from gar_gym.distillation.sources import Source
from gar_gym.sb3 import PriorPPO
from gar_gym.teachers import Demonstrations, FlowTransformer, train_flow_transformer
from gar_gym.teachers.observations import ObservationReader
from tests.models import BRIEF, QUICK, Drift, analytic_teacher, contexts

POWERS = st.floats(-6, 6).map(lambda power: 10**power)


@settings(max_examples=16)
@given(
    POWERS,
    POWERS,
    st.booleans(),
    st.sampled_from([BRIEF, QUICK]),
    st.sampled_from(["markov", "full", "diagonal"]),
)
@example(1e-4, 1e4, True, BRIEF, "markov")
@example(1e-6, 1e6, False, QUICK, "diagonal")
def test_own_chunks_score_minus_the_entropy_at_any_scale_and_offset(
    scale, offset, is_delta, recipe, covariance
):
    shift = (lambda o: offset * o[:, :2]) if is_delta else [offset, -offset]
    teacher = analytic_teacher(scale=[scale, -3 * scale], offset=shift)
    policy = distill(teacher, contexts(120), recipe=recipe, covariance=covariance, progress=False)
    observations = contexts(4000, seed=1)
    distribution = policy.distribution(observations)
    for chunks in (policy.act(observations, seed=0), distribution.sample()):
        assert (
            abs((distribution.log_prob(chunks) + distribution.entropy()).mean()) < 0.12
        )  # 4 standard errors


def test_actions_are_float64_only_where_float32_would_lose_the_noise(markov_policy, tmp_path):
    teacher = analytic_teacher(scale=1e-6, offset=50.0)
    distill(teacher, contexts(60), recipe=BRIEF, progress=False).save(tmp_path / "prior")
    policy = GARPolicy.load(tmp_path / "prior", teacher)
    assert markov_policy.act(contexts(1)).dtype == np.float32
    tuned = PriorPPO("ReadoutPolicy", Drift(), policy, n_steps=4).learn(1).to_gar()
    tuned.save(tmp_path / "tuned")
    for each in (policy, tuned, GARPolicy.load(tmp_path / "tuned", teacher)):
        assert each.act(contexts(1)).dtype == each.stepwise().act(contexts(1), True).dtype == np.float64


PICTURE = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
FORMS = {"bytes": PICTURE, "0 to 255": PICTURE * 1.0, "0 to 1": PICTURE / 255, "-1 to 1": PICTURE / 127.5 - 1}


@pytest.mark.parametrize(
    ("space", "accepted"),
    [
        ((0, 255, np.uint8), {"bytes", "0 to 255"}),
        ((0, 255, np.float32), {"bytes", "0 to 255"}),
        ((0, 1, np.float32), {"0 to 1"}),
        ((-1, 1, np.float32), {"0 to 1", "-1 to 1"}),
    ],
)
@pytest.mark.parametrize(
    "arrange", [np.asarray, lambda image: image.transpose(2, 0, 1), lambda image: image[..., 0]]
)
def test_a_picture_in_another_range_is_refused(space, accepted, arrange):
    reader = ObservationReader(spaces.Box(*space[:2], arrange(PICTURE).shape, space[2]))
    for name, image in FORMS.items():
        if name in accepted:
            reader.read(np.stack([arrange(image), 0 * arrange(image)]))
        else:
            with pytest.raises(ValueError, match="Rescale the image"):
                reader.read(arrange(image))


@pytest.mark.parametrize(
    ("trained_on", "wrong"), [("bytes", "0 to 1"), ("0 to 1", "bytes"), ("0 to 1", "0 to 255")]
)
def test_a_trained_teacher_knows_its_pictures_range_even_from_format_1(trained_on, wrong, tmp_path):
    images = np.stack([np.roll(FORMS[trained_on], shift, 0) for shift in range(16)])
    demonstrations = Demonstrations({"image": images}, contexts(16), np.array([16]))
    train_flow_transformer(demonstrations, ActionLayout(2, 3), updates=40, width=4, batch_size=2).save(
        tmp_path
    )
    for _ in range(2):
        policy = TeacherPolicy(FlowTransformer.load(tmp_path).teacher())
        assert policy.act({"image": FORMS[trained_on]}).shape == (2, 3)
        with pytest.raises(ValueError, match="Rescale the image"):
            policy.act({"image": FORMS[wrong]})
        manifest = json.loads((tmp_path / "teacher.json").read_text())
        manifest.pop("ranges", None)
        (tmp_path / "teacher.json").write_text(json.dumps({**manifest, "version": 1}))


def walks(episodes, length, seed=0):
    rng = np.random.default_rng(seed)
    steps = 0.003 * rng.normal(size=(episodes, length, 3))
    return (rng.uniform(-1, 1, (episodes, 1, 3)) + steps.cumsum(1)).reshape(-1, 3).astype(np.float32)


@pytest.mark.parametrize(("episodes", "length"), [(30, 70), (200, 53)])
def test_consecutive_frames_are_held_out_by_whole_episodes_even_unlabelled(episodes, length, tmp_path):
    bank = collect(
        analytic_teacher(), walks(episodes, length), tmp_path, samples=2, contexts=2000, progress=False
    )
    fitting, tuning, evaluation = (
        set((torch.cat([shard.row for shard in bank.shards(split)]) // length).tolist()) for split in Split
    )
    assert tuning and evaluation and not fitting & (tuning | evaluation)


IDS = np.repeat([0, 1, 2], [3, 5, 2])


@pytest.mark.parametrize(
    "keys",
    [
        {"episode_ends": [3, 8, 10]},
        {"episode_index": IDS[:, None] + 4},
        {"episodes": np.array(list("abc"))[IDS]},
        {"episode_lengths": [3, 5, 2]},
        {"episode_starts": np.diff(IDS, prepend=-1) > 0},
        {"episode_starts": [0, 3, 8]},
        {"terminals": np.arange(10) == 2, "timeouts": np.arange(10) == 7},
    ],
)
def test_a_files_own_episodes_are_used(keys, tmp_path):
    np.savez(tmp_path / "data.npz", state=contexts(10), action=contexts(10), **keys)
    source = Source(analytic_teacher(), np.load(tmp_path / "data.npz"))
    np.testing.assert_array_equal(source.episodes - source.episodes[0], IDS)
    with pytest.raises(ValueError, match="episode_ends does not divide the 10"):
        Source(analytic_teacher(), {"observations": contexts(10), "episode_ends": [2, 7, 9]})


@given(st.integers(1, 10**6), st.sampled_from([None, 2, 7, 30, 200]), st.integers(40, 10**6))
def test_the_sample_budget_holds_for_any_number_of_contexts(contexts, samples, budget):
    for recipe in (
        resolve("default", contexts=contexts, samples=samples),
        resolve("default", contexts=contexts, budget=budget),
    ):
        counts = recipe.context_limits
        draws = recipe.samples_for(counts)
        assert sum(counts[split] * draws[split] for split in Split) <= recipe.budget
    assert RECIPES["default"].context_limits == dict(zip(Split, (24_000, 2400, 300), strict=True))


def test_quartiles_come_from_enough_contexts_or_not_at_all(tmp_path, capsys):
    held_out = distill(analytic_teacher(), contexts(2000), recipe=BRIEF, contexts=200).readouts.summary[
        "held_out"
    ]
    assert held_out["contexts"] == 30 and held_out["mean_error"]
    distill(analytic_teacher(), contexts(24), recipe=BRIEF).save(tmp_path)
    assert main(["info", str(tmp_path)]) == 0 and "too few contexts" in capsys.readouterr().out


def test_no_option_is_ignored(tmp_path, capsys):
    teacher = load_teacher(TEACHERS / "lift")
    bank = collect(teacher, np.zeros((24, *teacher.observation_space.shape)), tmp_path / "bank", samples=8)
    readouts = fit(bank, recipe=BRIEF, samples=2)
    assert readouts.summary["teacher_samples"] == 22 * 2 + 2 * 8
    GARPolicy(teacher, readouts).save_pretrained(tmp_path / "policy")
    assert main(["bench", "--policy", str(tmp_path / "policy"), "--teacher-kwargs", '{"execute": 2}']) == 1
    assert "do not apply to a FlowTransformer: execute" in capsys.readouterr().err
    with pytest.raises(ValueError, match="describe observations"):
        distill(analytic_teacher(), env=Drift, selection="libero")
