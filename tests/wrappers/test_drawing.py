import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from gar_wrappers import ActionLayout, History, chunk_env
from gar_wrappers.simulator import SimulatorEnv


class Clock(SimulatorEnv):
    """Its picture is the step at which it was drawn."""

    def __init__(self, horizon):
        super().__init__({"image": "camera"}, 1, horizon, True, None)
        self.action_space, self.observation_space = spaces.Box(-1, 1, (1,)), spaces.Box(0, 99, (), int)

    def reset(self, *, seed=None, options=None):
        self.steps, self.drawn = 0, []
        self._draw()
        return self._observe({}), {}

    def _advance(self, action):
        self._draw()
        return {}, 0.0, False, False

    def _picture(self, camera, size):
        self.drawn.append(self.steps)
        return np.array(self.steps)

    def _observe(self, raw):
        return self._drawn()["image"]

    def _require_stable(self):
        pass


def watch(env, execute, history):
    env = chunk_env(env, ActionLayout(execute, 1), history)
    seen, ended = [env.reset()[0]], False
    while not ended:
        observation, _, _, ended, _ = env.step(np.zeros((execute, 1)))
        seen.append(observation)
    return np.array(seen)


@given(
    st.integers(1, 7),
    st.none() | st.builds(History, st.integers(1, 4), st.integers(1, 5)),
    st.integers(1, 30),
    st.booleans(),
)
def test_what_the_policy_sees_is_as_if_every_frame_were_drawn(execute, history, horizon, outer_limit):
    lean, every = (
        gym.wrappers.TimeLimit(Clock(99), horizon) if outer_limit else Clock(horizon) for _ in range(2)
    )
    seen = watch(lean, execute, history)
    np.testing.assert_array_equal(seen, watch(gym.Wrapper(every), execute, history))
    assert every.unwrapped.drawn == list(range(horizon + 1))  # an unknown wrapper may read the images
    # Only the chunk that the limit cuts short may have drawn for a replan that never came.
    unseen = set(lean.unwrapped.drawn) - set(seen.flat)
    assert all(step > horizon - (history.lags[0] if history else 0) - 1 for step in unseen)


@pytest.mark.parametrize("name", ["Libero", "RoboCasa"])
def test_a_missing_simulator_says_where_to_get_it(name):
    assert name.lower() not in sys.modules
    with pytest.raises(ImportError, match=r"needs .* install it from https://github.com"):
        gym.make(f"gar/{name}-v0")


def test_a_diverged_simulation_is_an_error_not_a_failure(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MuJoCo writes a log here
    with gym.make("gar/Robosuite-v0") as env:
        env.reset(seed=0)
        env.unwrapped.simulator.sim.data.qvel[-1] = 1e30
        with pytest.raises(RuntimeError, match="diverged"):
            env.step(np.zeros(7))
        env.reset(seed=0)
        assert not env.step(np.zeros(7))[2]
