"""What every policy shares: ``act``, its noise, ``wrap`` and ``stepwise``."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol, TypeVar

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import VectorEnv
from jaxtyping import Float
from torch import Tensor

from gar_gym.arrays import as_numbers
from gar_gym.teachers.fingerprint import fingerprint
from gar_gym.teachers.flow import FlowTeacher, require_teacher
from gar_gym.teachers.observations import Batch, batch_size, take
from gar_wrappers import chunk_env
from gar_wrappers.history import FrameBuffer
from gar_wrappers.layout import ActionLayout, whole_number
from gar_wrappers.nests import map_leaves

Self = TypeVar("Self", bound="Policy")
Env = TypeVar("Env", gym.Env, VectorEnv)


class Actor(Protocol):
    """What rollouts need of a policy, whether it is here or served elsewhere."""

    layout: ActionLayout

    @property
    def wrapper(self) -> Callable[[Any], Any]: ...
    def act(self, observation: Any, deterministic: bool = False, seed: Any = None) -> np.ndarray: ...
    def identity(self) -> dict[str, Any]: ...


class Policy(ABC):
    """A rule from observations to chunks, built on a teacher. It draws from its own random stream."""

    def __init__(self, teacher: FlowTeacher, seed: int | None = None) -> None:
        require_teacher(teacher)
        self.teacher, self.layout = teacher, teacher.layout
        self._noise_shape = teacher.layout.shape
        self.seed(seed)

    @abstractmethod
    def _chunks(self, batch: Batch, noise: Tensor | None) -> Float[Tensor, "batch execute dim"]:
        """Chunks in environment units, from standard normal noise; without it, the deterministic ones."""

    def act(self, observation: Any, deterministic: bool = False, seed: Any = None) -> np.ndarray:
        """A chunk ``[execute, dim]`` in the environment's units, unclipped. A batch gives a batch.

        Args:
            deterministic: Return the mode instead of a sample.
            seed: One seed for each row, whose noise then does not depend on the other rows; or one for the
                whole call. Without it, the policy's own stream is used.
        """
        batch, single = self.teacher.reader.read(observation)
        chunks = self.act_from_noise(
            batch, None if deterministic else self.draw_noise(batch_size(batch), seed)
        )
        return chunks[0] if single else chunks

    def act_from_noise(
        self, batch: Batch, noise: np.ndarray | None
    ) -> Float[np.ndarray, "batch execute dim"]:
        """``act``, for a batch that the teacher's reader returned and what ``draw_noise`` did."""
        chunks = self._chunks(batch, None if noise is None else torch.from_numpy(noise)).numpy(force=True)
        if not np.isfinite(chunks).all():
            raise ValueError(
                "The action overflowed to NaN or infinity. Is the observation in the right units?"
            )
        return chunks

    def seed(self, seed: int | None) -> None:
        """Restart the policy's own random stream."""
        self._rng = np.random.default_rng(seed)

    def to(self: Self, device: str | torch.device) -> Self:
        """Move the policy, and with it the teacher's model."""
        self.teacher.to(device)
        return self

    @property
    def wrapper(self) -> Callable[[Any], Any]:
        """``wrap`` as a function that holds no model, to send to worker processes."""
        return partial(chunk_env, layout=self.layout, history=self.teacher.history)

    def wrap(self, env: Env) -> Env:
        """Make a plain environment, or a ``SyncVectorEnv`` of them, take chunks and supply history."""
        return self.wrapper(env)

    def stepwise(self) -> StepwiseActor:
        """An actor that returns one action a call, for an unwrapped environment."""
        return StepwiseActor(self)

    def identity(self) -> dict[str, Any]:
        """JSON that differs between any two policies that act differently."""
        return {"kind": type(self).__name__, "teacher": fingerprint(self.teacher)}

    def draw_noise(self, rows: int, seed: Any = None) -> Float[np.ndarray, "rows ..."]:
        """The standard normal noise that ``act`` would use."""
        if seed is None:
            return self._rng.standard_normal((rows, *self._noise_shape), dtype=np.float32)
        seeds = seed.tolist() if isinstance(seed, Tensor | np.ndarray) else seed
        if np.ndim(seeds) == 0:
            return _generator(seeds).standard_normal((rows, *self._noise_shape), dtype=np.float32)
        if len(seeds) != rows:
            raise ValueError(f"Got {len(seeds)} seeds for {rows} observations; give one seed for each row.")
        return np.stack(
            [_generator(each).standard_normal(self._noise_shape, dtype=np.float32) for each in seeds]
        )


def _generator(seed: Any) -> np.random.Generator:
    return np.random.default_rng(whole_number("seed", seed, minimum=0))


class StepwiseActor:
    """Hands out a policy's chunks one action at a time, with a queue and a history for each environment."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.reset()

    def reset(self, rows: int = 0) -> None:
        """Forget every queue and history, as at the start of all episodes."""
        history, layout = self.policy.teacher.history, self.policy.layout
        self._queue = np.zeros((rows, *layout.shape), dtype=np.float32)
        self._next = np.full(rows, layout.execute)
        self._buffers = [FrameBuffer(history) for _ in range(rows)] if history else []

    def act(self, observation: Any, episode_start: Any = False, deterministic: bool = False) -> np.ndarray:
        """The next action ``[dim]``, or ``[batch, dim]``, given the plain environment's observation.

        ``episode_start`` is true, for each row, where this is an episode's first observation. Under
        Gymnasium's default autoreset that is one step after ``terminated | truncated``.
        """
        frames, single = self.policy.teacher.frame_reader.read(observation)
        rows, starts = batch_size(frames), as_numbers(episode_start, "episode_start").astype(bool)
        if starts.shape not in ((), (rows,)):
            raise ValueError(f"episode_start must be one flag or {rows} of them, got shape {starts.shape}.")
        starts = np.broadcast_to(starts, rows)
        if rows != len(self._next):
            if len(self._next) and not starts.all():
                raise ValueError(
                    f"The batch changed from {len(self._next)} to {rows} rows. Call reset() first."
                )
            self.reset(rows)
        if self._buffers:
            stacked = [
                buffer.push(map_leaves(lambda part, row=row: part[row], frames), starts[row])
                for row, buffer in enumerate(self._buffers)
            ]
            frames = map_leaves(lambda *parts: list(parts), *stacked)
        self._next[starts] = self.policy.layout.execute
        due = np.flatnonzero(self._next == self.policy.layout.execute)
        if due.size:
            self._queue[due] = self.policy.act(take(frames, due), deterministic)
            self._next[due] = 0
        actions = self._queue[np.arange(rows), self._next]
        self._next += 1
        return actions[0] if single else actions
