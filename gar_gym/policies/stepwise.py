"""Running a chunked policy one action at a time."""

from __future__ import annotations

from copy import copy
from typing import Any

import numpy as np
from jaxtyping import Bool

from gar_gym.support.arrays import as_numbers
from gar_gym.teachers.observations import Batch, batch_size, join, take
from gar_wrappers.history import FrameBuffer
from gar_wrappers.nests import map_leaves


def with_history(buffers: list[FrameBuffer], frames: Batch, starts: Bool[np.ndarray, " rows"]) -> Batch:
    """Record each row's frame in its buffer, and return the stacked observations."""
    stacked = [
        buffer.push(map_leaves(lambda part, row=row: part[row], frames), starts[row])
        for row, buffer in enumerate(buffers)
    ]
    return join(
        [map_leaves(lambda part: [part] if isinstance(part, str) else part[None], each) for each in stacked]
    )


class StepwiseActor:
    """Hands out a policy's chunks one action at a time, with a queue and a history for each environment."""

    def __init__(self, policy: Any) -> None:
        self.policy = policy
        self.reset()

    def reset(self, rows: int = 0) -> None:
        """Forget every queue and history, as at the start of all episodes."""
        history, layout = self.policy.history, self.policy.layout
        self._queue = np.zeros((rows, *layout.shape), dtype=np.float32)
        self._next = np.full(rows, layout.execute)
        self._buffers = [FrameBuffer(history) for _ in range(rows)] if history else []

    @property
    def state(self) -> tuple[Any, ...]:
        """The queues, each one's place and the histories. Setting it copies them."""
        return self._queue, self._next, self._buffers

    @state.setter
    def state(self, state: tuple[Any, ...]) -> None:
        self._queue, self._next, self._buffers = state[0].copy(), state[1].copy(), [copy(b) for b in state[2]]

    def act(self, observation: Any, episode_start: Any = None, deterministic: bool = False) -> np.ndarray:
        """The next action ``[dim]``, or ``[batch, dim]``, given the plain environment's observation.

        ``episode_start`` is true, for each row, where this is an episode's first observation. Under
        Gymnasium's default autoreset that is one step after ``terminated | truncated``. It is required.
        """
        frames, single = self.policy.frame_reader.read(observation)
        if episode_start is None:
            raise ValueError(
                "Pass episode_start: true where the observation is an episode's first, and otherwise false. "
                "Without it, actions that were queued in one episode would run in the next."
            )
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
            frames = with_history(self._buffers, frames, starts)
        self._next[starts] = self.policy.layout.execute
        due = np.flatnonzero(self._next == self.policy.layout.execute)
        if due.size:
            chunks = self.policy.act(take(frames, due), deterministic)
            self._queue = self._queue.astype(chunks.dtype, copy=False)
            self._queue[due] = chunks
            self._next[due] = 0
        actions = self._queue[np.arange(rows), self._next]
        self._next += 1
        return actions[0] if single else actions
