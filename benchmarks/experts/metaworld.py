"""MetaWorld's pick-place, with demonstrations from its own scripted policy, made varied."""

from __future__ import annotations

import warnings
from typing import Any

import gymnasium as gym
import numpy as np

from benchmarks.experts.robosuite import STEPS_AFTER_SUCCESS
from gar_gym.teachers import Demonstrations

NAME = "pick-place-v3"


class MetaWorld(gym.Wrapper):
    """A seed fixes the puck and the goal, and success ends the episode."""

    def __init__(self, name: str) -> None:
        from metaworld.env_dict import ALL_V3_ENVIRONMENTS_GOAL_OBSERVABLE

        env = ALL_V3_ENVIRONMENTS_GOAL_OBSERVABLE[f"{name}-goal-observable"](seed=0)
        env._freeze_rand_vec, env.seeded_rand_vec = False, True
        super().__init__(env)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        if seed is not None:
            self.env.seed(seed)
        return self.env.reset()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        observation, _, _, truncated, info = self.env.step(action)
        success = bool(info["success"])
        return observation, float(success), success, truncated, {"is_success": success}


def make_env(name: str = NAME) -> gym.Env:
    return gym.wrappers.TimeLimit(MetaWorld(name), 200)


def record(episodes: int, name: str = NAME) -> Demonstrations:
    from metaworld.policies import ENV_POLICY_MAP

    warnings.filterwarnings("ignore", "Constant.s. may be too high")
    env, expert, rng, kept = make_env(name), ENV_POLICY_MAP[name](), np.random.default_rng(0), []
    while len(kept) < episodes:
        state, _ = env.reset(seed=int(rng.integers(2**31)))
        speed, wander = rng.uniform(0.7, 1.2), np.zeros(3)
        states, actions, successes, truncated = [], [], 0, False
        while not truncated and successes <= STEPS_AFTER_SUCCESS:
            *move, gripper = expert.get_action(state)
            wander = 0.85 * wander + rng.normal(0, 0.04, 3)
            states.append(state)
            actions.append(np.append((speed * np.array(move) + wander).clip(-1, 1), gripper))
            state, _, success, truncated, _ = env.step(actions[-1])
            successes += success
        if not truncated:
            kept.append((np.array(states, dtype=np.float32), np.array(actions)))
    return Demonstrations.from_episodes(kept)
