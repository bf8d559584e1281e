"""Environments that misbehave. Worker processes import this, so it stays clear of torch."""

import os
import signal
import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Slow(gym.Env):
    observation_space, action_space = (
        spaces.Box(-1, 1, (3,), np.float32),
        spaces.Box(-100, 100, (2,), np.float32),
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.left = self.np_random.uniform(-1, 1, 3), self.np_random.integers(2, 12)
        return self.state.astype(np.float32), {}

    def step(self, action):
        time.sleep(0.002)
        self.state[:2], self.left = np.sin(9 * (self.state[:2] + action)), self.left - 1
        return (
            self.state.astype(np.float32),
            float(action[0]),
            bool(self.left == 0),
            False,
            {"is_success": self.state[2] > 0},
        )


class Fragile(Slow):
    """``failures`` says how often each start fails; the count is kept in ``folder``, for all processes."""

    initial_states = range(50)

    def __init__(self, fault, failures, folder):
        self.fault, self.failures, self.folder = fault, failures, folder

    def reset(self, *, seed=None, options=None):
        self.number = options["initial_state"]
        self.fail_if("reset")
        return super().reset(seed=seed)

    def step(self, action):
        self.fail_if("step", "die", "hang")
        return super().step(action)

    def fail_if(self, *faults):
        tally = self.folder / f"failures-{self.number}"
        count = len(tally.read_text()) if tally.exists() else 0
        # A death beside another episode is not counted against either, so it takes one more.
        if self.fault in faults and count < (limit := self.failures.get(self.number, 0)) + (
            self.fault == "die" and limit > 1
        ):
            tally.write_text("x" * (count + 1))
            if self.fault == "die":
                os.kill(os.getpid(), signal.SIGKILL)
            if self.fault == "hang":
                time.sleep(600)
            raise RuntimeError("broken")
