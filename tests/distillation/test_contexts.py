import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import TensorDataset

from gar_gym import History, distill
from gar_gym.distillation import RECIPES
from gar_gym.distillation.contexts import Split, select_contexts
from gar_gym.distillation.sources import Source
from tests.models import analytic_teacher, contexts


def test_the_papers_frames_are_chosen():
    episodes = np.repeat(np.arange(1800), 100)
    chosen = select_contexts(episodes, RECIPES["paper"].context_limits, True, np.random.default_rng(0))
    assert [len(rows) for rows in chosen.values()] == [6000, 600, 600]
    assert set(np.concatenate(list(chosen.values())) % 100) == {
        int(6 + j * (100 - 23) / 5) for j in (1, 2, 3, 4)
    }


@given(
    st.lists(st.integers(1, 60), min_size=2, max_size=30),
    st.integers(1, 400),
    st.booleans(),
    st.integers(0, 99),
)
def test_no_episode_is_in_two_splits_and_no_frame_repeats(lengths, budget, margins, seed):
    rng = np.random.default_rng(seed)
    episodes = rng.permutation(np.repeat(np.arange(len(lengths)) * 7, lengths))
    chosen = select_contexts(episodes, dict.fromkeys(Split, budget), margins, rng)
    rows = np.concatenate(list(chosen.values()))
    assert (
        len(set(rows)) == len(rows) and 0 < len(chosen[Split.FITTING]) <= budget and len(chosen[Split.TUNING])
    )
    assert sum(len(set(episodes[part])) for part in chosen.values()) == len(set(episodes[rows]))


@pytest.mark.parametrize(
    "hold", [np.float64, list, torch.tensor, lambda a: TensorDataset(*[torch.tensor(a)] * 2)]
)
def test_any_container_gives_the_same_contexts(hold):
    observations = contexts(6)
    source = Source(analytic_teacher(), hold(observations))
    np.testing.assert_array_equal(source.read(np.array([1, 4])), observations[[1, 4]])


def test_history_is_stacked_within_each_episode():
    teacher, frames = (
        analytic_teacher(history=History(3, stride=2)),
        np.arange(10.0)[:, None].repeat(3, axis=1),
    )
    stacked = Source(teacher, frames, ["a"] * 6 + ["b"] * 4).read(np.array([0, 5, 6, 9]))
    assert stacked[..., 0].tolist() == [[0, 0, 0], [1, 3, 5], [6, 6, 6], [6, 7, 9]]
    np.testing.assert_array_equal(Source(teacher, stacked).read(np.arange(4)), stacked)
    with pytest.raises(ValueError, match="together with episodes="):
        Source(teacher, frames)


@pytest.mark.parametrize(
    ("observations", "options", "message"),
    [
        (contexts(0), {}, "no contexts"),
        ([], {}, "no contexts"),
        (contexts(1), {}, "at least 2 contexts"),
        (contexts(9), {"episodes": [0] * 9}, "at least 2 episodes"),
        (contexts(9), {"episodes": [0, 1]}, "one id for each of the 9"),
        (np.zeros((9, 4)), {}, r"shape \(4,\)"),
        (np.where(np.arange(9)[:, None] == 7, np.nan, contexts(9)), {}, "Row 7 .* NaN"),
        ((contexts(9), {}), {}, "env.reset"),
        ([(row, {}) for row in contexts(9)], {}, "env.reset"),
        (iter(contexts(9)), {}, "dataset with __len__"),
        (contexts(9), {"recipe": "best"}, "Choose from: .*paper"),
        (contexts(9), {"covariance": "round"}, "Choose from: .*diagonal"),
    ],
)
def test_bad_input_fails_before_the_teacher_runs(observations, options, message):
    teacher = analytic_teacher()
    with pytest.raises((ValueError, TypeError), match=message):
        distill(teacher, observations, **options)
    assert teacher.model.evaluations == 0


def test_with_more_episodes_than_contexts_every_length_and_stage_is_fitted():
    lengths = np.tile([10, 100], 600)
    episodes, frames = (
        np.repeat(np.arange(1200), lengths),
        np.concatenate([np.arange(n) / n for n in lengths]),
    )
    rows = select_contexts(episodes, dict.fromkeys(Split, 300), False, np.random.default_rng(0))
    assert 0.4 < np.mean(episodes[rows[Split.FITTING]] % 2) < 0.6
    assert np.histogram(frames[rows[Split.FITTING]], 5, (0, 1))[0].min() > 40


def test_a_mapped_file_is_sent_by_its_name(tmp_path):
    np.save(tmp_path / "all.npy", contexts(100_000))
    mapped, rows = np.load(tmp_path / "all.npy", mmap_mode="r"), np.array([3, 70])
    for array in (mapped[5:], mapped):
        packed = pickle.dumps(Source(analytic_teacher(), array))
        np.testing.assert_array_equal(pickle.loads(packed).read(rows), array[rows])
    assert len(packed) < 50_000
