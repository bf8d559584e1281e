"""Telling a simulator which frames a chunked policy will see, so that it draws no others."""

from __future__ import annotations

import gymnasium as gym
from gymnasium import wrappers

from gar_wrappers.history import ObservationHistory
from gar_wrappers.simulator import SimulatorEnv

_BLIND = (wrappers.OrderEnforcing, wrappers.PassiveEnvChecker, wrappers.RecordEpisodeStatistics)


def announce_step(env: gym.Env, until_decision: int, execute: int) -> None:
    """Call before stepping ``env``, ``until_decision`` steps after which the policy next looks.

    Any wrapper that might read the images keeps them all, unless it has ``reads_images = False``.
    """
    lags, remaining = [0], []
    while isinstance(env, gym.Wrapper):
        if type(env) is ObservationHistory:
            lags = [lag + more for lag in lags for more in env.history.lags]
        elif type(env) is wrappers.TimeLimit:
            remaining.append(env._max_episode_steps - (env._elapsed_steps or 0) - 1)
        elif type(env) not in _BLIND and getattr(env, "reads_images", True):
            return
        env = env.env
    if isinstance(env, SimulatorEnv):
        # The observation at a time limit is seen too: its value is bootstrapped.
        until_limit = min([*remaining, env.horizon - env.steps - 1])
        env.draw_next = any(lag % execute == until_decision or lag == until_limit for lag in lags)
