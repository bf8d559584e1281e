"""Observation history, recorded at the simulator's rate."""

from __future__ import annotations

from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from gar_wrappers import stepping
from gar_wrappers.layout import whole_number
from gar_wrappers.nests import map_leaves


@dataclass(frozen=True)
class History:
    """``frames`` observations, ``stride`` steps apart and oldest first, on a new leading axis.

    Early in an episode its first frame repeats. Text is not stacked: the newest stands.
    """

    frames: int
    stride: int = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "frames", whole_number("frames", self.frames))
        object.__setattr__(self, "stride", whole_number("stride", self.stride))

    @property
    def lags(self) -> range:
        """How many steps old each frame is."""
        return range((self.frames - 1) * self.stride, -1, -self.stride)

    def stack_space(self, space: gym.Space) -> gym.Space:
        """The space of stacked observations, given that of one frame."""
        if isinstance(space, spaces.Dict):
            return spaces.Dict([(key, self.stack_space(part)) for key, part in space.items()])
        return space if isinstance(space, spaces.Text) else batch_space(space, self.frames)


def stack_frames(frames: list[Any]) -> Any:
    """Join single frames, oldest first, into one observation."""
    return map_leaves(lambda *parts: parts[-1] if isinstance(parts[-1], str) else np.stack(parts), *frames)


class FrameBuffer:
    """The recent frames of one environment."""

    def __init__(self, history: History) -> None:
        self._lags = history.lags
        self._frames: tuple[Any, ...] = ()  # newest first; never changed in place, so a copy is cheap

    def push(self, frame: Any, episode_start: bool) -> Any:
        """Record ``frame`` and return the stacked observation."""
        earlier = () if episode_start else self._frames[: self._lags[0]]
        self._frames = (deepcopy(frame), *earlier)  # simulators reuse their arrays
        oldest = len(self._frames) - 1
        return stack_frames([self._frames[min(lag, oldest)] for lag in self._lags])


class ObservationHistory(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Stack the observations of one environment."""

    def __init__(self, env: gym.Env, history: History) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, history=history)
        super().__init__(env)
        self.history, self.observation_space = history, history.stack_space(env.observation_space)
        self._buffer = FrameBuffer(history)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        frame, info = stepping.reset(self.env, seed, options)
        return self._buffer.push(frame, episode_start=True), info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        frame, reward, terminated, truncated, info = stepping.step(self.env, action)
        return self._buffer.push(frame, episode_start=False), reward, terminated, truncated, info


class VectorObservationHistory(VectorWrapper):
    """Stack the observations of any vector environment, in any autoreset mode."""

    def __init__(self, env: VectorEnv, history: History) -> None:
        super().__init__(env)
        self.single_observation_space = history.stack_space(env.single_observation_space)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self._mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._buffers = [FrameBuffer(history) for _ in range(self.num_envs)]
        self._stacked: list[Any] = [None] * self.num_envs
        self._ended = np.zeros(self.num_envs, dtype=bool)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        # Read the mask first: the vector environment pops it from the options.
        mask = (options or {}).get("reset_mask", np.ones(self.num_envs, dtype=bool))
        frames, info = self.env.reset(seed=seed, options=options)
        self._ended &= ~mask
        return self._push(frames, starts=mask, fresh=mask), info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict]:
        frames, rewards, terminated, truncated, info = self.env.step(actions)
        starts, self._ended = self._ended, terminated | truncated
        if self._mode is AutoresetMode.SAME_STEP:
            starts = self._ended
            for row in np.flatnonzero(starts):
                info["final_obs"][row] = self._buffers[row].push(info["final_obs"][row], episode_start=False)
        return self._push(frames, starts, fresh=np.ones_like(starts)), rewards, terminated, truncated, info

    def _push(self, frames: Any, starts: np.ndarray, fresh: np.ndarray) -> Any:
        for row, frame in enumerate(iterate(self.env.observation_space, frames)):
            if fresh[row]:
                self._stacked[row] = self._buffers[row].push(frame, starts[row])
        empty: Any = create_empty_array(self.single_observation_space, self.num_envs)
        return concatenate(self.single_observation_space, self._stacked, empty)
