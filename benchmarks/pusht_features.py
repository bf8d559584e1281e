"""PushT's state under LeRobot's two keys, as the small Diffusion Policy reads it."""

from __future__ import annotations

import gymnasium as gym
import numpy as np
from jaxtyping import Float


def observed(state: Float[np.ndarray, "... 5"]) -> dict[str, np.ndarray]:
    """The agent; and the block's pose, with the agent's place beside it in the table's frame and its own."""
    agent, block, sin, cos = state[..., :2], state[..., 2:4], np.sin(state[..., 4]), np.cos(state[..., 4])
    x, y = np.moveaxis(agent - block, -1, 0)
    world = np.stack([*np.moveaxis(block, -1, 0), sin, cos, x, y, cos * x + sin * y, cos * y - sin * x], -1)
    return {"state": agent.astype(np.float32), "environment_state": world.astype(np.float32)}


def make_env() -> gym.Env:
    parts = {key: gym.spaces.Box(-np.inf, np.inf, part.shape) for key, part in observed(np.zeros(5)).items()}
    env = gym.make("gym_pusht:gym_pusht/PushT-v0")
    return gym.wrappers.TransformObservation(env, observed, gym.spaces.Dict(parts))
