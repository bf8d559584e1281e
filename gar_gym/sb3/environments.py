"""Vector environments, and whether one fits a prior."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common import env_util
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, unwrap_vec_normalize

from gar_gym.policies.base import BasePolicy, require_actor
from gar_wrappers import ActionLayout, History
from gar_wrappers.flat import FlatObservations
from gar_wrappers.nests import flatten
from gar_wrappers.recorder import MakeEnv
from gar_wrappers.stepping import Seeded, require_factory


def make_vec_env(
    make_env: MakeEnv,
    n_envs: int = 1,
    *,
    chunks: BasePolicy | None = None,
    parallel: bool = False,
    seed: int | None = None,
) -> VecEnv:
    """Monitored environments, whose instructions and nested observations Stable-Baselines3 can carry.

    Args:
        chunks: Make them take this policy's chunks, for training. All then decide at once, and simulators
            draw only the frames that it sees. ``predict`` needs environments without it.
        parallel: Give each its own process.
    """
    require_factory(make_env)
    if chunks is not None:
        require_actor(chunks)
    options: dict[str, Any] = {"vec_env_cls": SubprocVecEnv if parallel else DummyVecEnv, "seed": seed}
    return env_util.make_vec_env(
        lambda: Seeded(make_env()), n_envs, wrapper_class=partial(_wrap, chunks and chunks.wrapper), **options
    )


def _wrap(chunk: Any, monitored: Any) -> gym.Env:
    monitored.reads_images = False
    return FlatObservations(chunk(monitored) if chunk else monitored)


@dataclass(frozen=True)
class Interface:
    """How an environment meets a prior. It is saved with the model, so a student needs no prior to act.

    Attributes:
        space: One frame of what the prior reads, and so the student.
        privileged: One frame of the environment's other vectors, which only the critic reads.
        low, high: The bounds of one action.
    """

    layout: ActionLayout
    history: History | None
    space: gym.Space
    privileged: dict[str, gym.Space]
    low: np.ndarray
    high: np.ndarray

    @property
    def whole_space(self) -> gym.Space:
        return (
            spaces.Dict({**self.space.spaces, **self.privileged})
            if isinstance(self.space, spaces.Dict)
            else self.space
        )


def takes_chunks(action_space: gym.Space, layout: ActionLayout) -> bool:
    if not isinstance(action_space, spaces.Box) or action_space.shape not in (layout.shape, (layout.dim,)):
        raise ValueError(
            f"The prior's actions have {layout.dim} channels, in chunks of {layout.execute}; but the "
            f"environment takes {action_space}."
        )
    return action_space.shape == layout.shape


def match(env: VecEnv, prior: BasePolicy) -> Interface:
    """Refuse an environment that the prior does not fit."""
    normalizer = unwrap_vec_normalize(env)
    if normalizer and normalizer.norm_obs:
        raise ValueError(
            "The teacher needs raw observations: use VecNormalize(norm_obs=False). PriorPPO normalises what "
            "its own networks read."
        )
    chunked, given, own = (
        takes_chunks(env.action_space, prior.layout),
        env.observation_space,
        prior.observation_space,
    )
    if chunked and normalizer:
        raise ValueError(
            "VecNormalize cannot scale the rewards within a chunk. Give it single-action environments."
        )
    frames = (prior.history.frames,) if chunked and prior.history else ()
    privileged: dict[str, gym.Space] = {}
    if isinstance(own, spaces.Dict):
        read = flatten(own)
        if not isinstance(given, spaces.Dict) or read.keys() - given.keys():
            raise ValueError(f"The prior reads the keys {list(read)}, and the environment gives {given}.")
        for key in given.keys() - read.keys():
            shape = given[key].shape
            if isinstance(given[key], spaces.Box) and shape and given[key].dtype != np.uint8:
                privileged[key] = spaces.Box(-np.inf, np.inf, shape[len(frames) :])
        own = _fitted_parts(own, given, frames)
    else:
        own = _fitted("observation", own, given, frames)
    assert isinstance(env.action_space, spaces.Box)
    low, high = (np.atleast_2d(bound)[0] for bound in (env.action_space.low, env.action_space.high))
    return Interface(prior.layout, prior.history, own, dict(sorted(privileged.items())), low, high)


def _fitted_parts(
    own: spaces.Dict, given: spaces.Dict, frames: tuple[int, ...], path: str = ""
) -> spaces.Dict:
    """``given`` is flat."""
    return spaces.Dict(
        {
            key: _fitted_parts(part, given, frames, f"{path}{key}/")
            if isinstance(part, spaces.Dict)
            else _fitted(path + key, part, given[path + key], frames)
            for key, part in own.items()
        }
    )


def _fitted(name: str, own: gym.Space, given: gym.Space, frames: tuple[int, ...]) -> gym.Space:
    """``own``; but for a picture, as the environment has it."""
    if isinstance(own, spaces.Text):
        return own
    assert own.shape is not None
    if given.shape != (*frames, *own.shape):
        raise ValueError(
            f"The prior's {name} has shape {(*frames, *own.shape)}, and the environment's is {given}."
        )
    if isinstance(given, spaces.Box) and channel_axis(own.shape):
        return spaces.Box(given.low.min(), given.high.max(), own.shape, given.dtype.type)
    return own


def channel_axis(shape: Sequence[int] | None) -> int | None:
    """-1 or -3 for a picture, grey or in colour; otherwise None."""
    if shape is None or len(shape) != 3:
        return None
    return next((axis for axis in (-1, -3) if shape[axis] <= 4 and sorted(shape)[1] >= 16), None)
