import subprocess
import sys
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from gar_wrappers import (
    ActionLayout,
    Command,
    History,
    ObservationHistory,
    VectorObservationHistory,
    chunk_env,
)
from tests.models import LAYOUT, Counter

MAKERS = [partial(Counter, 4), partial(Counter, 5, truncate=True), partial(Counter, 9)]


def test_a_chunk_is_clipped_and_stops_at_the_episodes_end():
    env = chunk_env(Counter(length=5, success_at=2), LAYOUT)
    env.reset()
    assert env.action_space.shape == (3, 2)
    assert env.step(np.full((3, 2), 1e3))[4]["is_success"]
    _, reward, terminated, truncated, info = env.step([[0, 0], [1, 1], [2, 2]])
    assert (reward, terminated, truncated, info["chunk_steps"], info["is_success"]) == (
        9,
        True,
        False,
        2,
        False,
    )
    assert info["chunk_rewards"].tolist() == [4, 5, 0]
    assert np.array(env.unwrapped.log[0])[:, 0].tolist() == [100, 100, 100, 0, 1]


@pytest.mark.parametrize(
    "chunk", [np.zeros(2), np.zeros((4, 2)), np.zeros((1, 3, 2)), [[0, 0], [0, 0], [0, np.nan]]]
)
def test_no_part_of_a_bad_chunk_runs(chunk):
    env = chunk_env(Counter(), LAYOUT)
    env.reset()
    with pytest.raises(ValueError, match="shape|NaN"):
        env.step(chunk)
    assert env.unwrapped.log == [[]]


def test_history_runs_at_the_simulators_rate_beneath_chunks():
    env = chunk_env(Counter(length=9), LAYOUT, History(3, stride=2))
    steps = [env.reset()[0], env.step(np.zeros((3, 2)))[0], env.step(np.zeros((3, 2)))[0], env.reset()[0]]
    assert np.array(steps)[..., 1].tolist() == [[0, 0, 0], [0, 1, 3], [2, 4, 6], [0, 0, 0]]


def test_text_is_not_stacked():
    space = spaces.Dict(state=Counter().observation_space, task=spaces.Text(9))
    env = gym.wrappers.TransformObservation(Counter(), lambda state: {"state": state, "task": "lift"}, space)
    stacked = ObservationHistory(env, History(2))
    observation, _ = stacked.reset()
    assert observation["task"] == "lift" and observation in stacked.observation_space


def run(envs, mode, steps, action):
    envs.reset(seed=0)
    for step in range(steps):
        observations, _, terminated, truncated, info = envs.step(action(step))
        yield observations, info
        if mode is AutoresetMode.DISABLED and (terminated | truncated).any():
            yield envs.reset(options={"reset_mask": terminated | truncated})


@pytest.mark.parametrize("mode", AutoresetMode)
def test_leftover_actions_never_reach_a_new_episode(mode):
    plain = SyncVectorEnv(MAKERS, autoreset_mode=mode)
    envs = chunk_env(plain, LAYOUT, History(2))
    labelled = lambda step: np.tile([[step, 0], [step, 1], [step, 2]], (3, 1, 1))  # noqa: E731
    for observations, _ in run(envs, mode, 12, labelled):
        assert (observations[:, 0, 0] == observations[:, 1, 0]).all()
    for member in plain.envs:
        assert len(member.log) > 3
        for episode in member.log[:-1]:
            assert np.array(episode)[:, 1].tolist() == [step % 3 for step in range(member.length)]


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("vectorize", [SyncVectorEnv, AsyncVectorEnv])
def test_vector_history_equals_each_members_own(mode, vectorize):
    history = History(3, stride=2)
    outside = VectorObservationHistory(vectorize(MAKERS, autoreset_mode=mode), history)
    inside = SyncVectorEnv(
        [lambda m=m: ObservationHistory(m(), history) for m in MAKERS], autoreset_mode=mode
    )
    runs = (run(envs, mode, 25, lambda _: np.zeros((3, 2))) for envs in (outside, inside))
    for (observations, info), (expected, expected_info) in zip(*runs, strict=True):
        np.testing.assert_array_equal(observations, expected)
        for row in np.flatnonzero(info.get("_final_obs", [])):
            np.testing.assert_array_equal(info["final_obs"][row], expected_info["final_obs"][row])
    outside.close()


def test_what_cannot_be_made_right_is_refused():
    asynchronous = AsyncVectorEnv(MAKERS)
    for envs in (asynchronous, gym.wrappers.vector.RecordEpisodeStatistics(SyncVectorEnv(MAKERS))):
        with pytest.raises(ValueError, match="before vectorising"):
            chunk_env(envs, LAYOUT)
    asynchronous.close()
    for env in (chunk_env(Counter(), LAYOUT), Counter(dim=3)):
        with pytest.raises(ValueError, match=r"Box of shape \(2,\)"):
            chunk_env(env, LAYOUT)


@pytest.mark.parametrize(
    "make",
    [
        lambda: ActionLayout(4, 2, execute=5),
        lambda: ActionLayout(0, 2),
        lambda: ActionLayout(4, 2, commands=[Command(2)]),
        lambda: ActionLayout(4, 2, commands=[Command(1), Command(1)]),
        lambda: Command(0, off=1, on=1),
        lambda: History(0),
    ],
)
def test_impossible_layouts_are_refused(make):
    with pytest.raises(ValueError):
        make()


@pytest.mark.filterwarnings("ignore:.*(different from the unwrapped|symmetric and normalized)")
def test_planar_passes_check_env_plain_and_wrapped():
    check_env(gym.make("gar/Planar-v0", start_spread=0.5).unwrapped)
    check_env(chunk_env(gym.make("gar/Planar-v0"), LAYOUT, History(2)))


@pytest.mark.parametrize(
    ("route", "expected"),
    [([(0.25, 0.0)] * 24, (11, False, True)), ([(0.25, 0.1)] * 12 + [(0.25, -0.1)] * 12, (24, True, False))],
)
def test_planar_is_the_papers_world(route, expected):
    env = gym.make("gar/Planar-v0")
    assert env.reset(seed=0)[0].tolist() == [-3, 0] and env.spec.max_episode_steps == 110
    for steps, action in enumerate(route, start=1):  # noqa: B007
        _, reward, terminated, _, info = env.step(np.float32(action))
        if terminated:
            break
    assert terminated and (steps, info["is_success"], info["collided"]) == expected and reward == expected[1]


def test_the_simulator_side_does_not_import_torch():
    code = (
        "import sys, gymnasium as g; g.make('gar_wrappers:gar/Planar-v0'); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
