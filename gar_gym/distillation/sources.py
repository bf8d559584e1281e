"""Reading contexts, a few at a time, from whatever holds the observations."""

from __future__ import annotations

import hashlib
import mmap
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from jaxtyping import Int

from gar_gym.datasets import Recordings
from gar_gym.progress import progress_bar
from gar_gym.teachers import FlowTeacher
from gar_gym.teachers.observations import Batch, join
from gar_wrappers.history import stack_frames
from gar_wrappers.nests import leaves, map_leaves

CONTEXTS_IN_MEMORY = 64
_READERS = 4


class Source:
    """An array ``[N, ...]``, a dict of them, or a dataset, with the episode of each row if that is known.

    For a teacher with history, the rows are stacked already, or are the consecutive frames of episodes.
    """

    def __init__(self, teacher: FlowTeacher, observations: Any, episodes: Any = None) -> None:
        self._teacher, self._observations = teacher, observations
        if (
            isinstance(observations, tuple)
            and len(observations) == 2
            and isinstance(observations[1], Mapping)
        ):
            teacher.reader.read(observations)  # refuses env.reset()'s (obs, info)
        if isinstance(observations, Mapping):
            self._observations = _used_keys(teacher.observation_space, observations)
        self.size = self._count()
        if episodes is None:
            episodes = getattr(observations, "episode_ids", None)
        self.episodes: Int[np.ndarray, " rows"] | None = None if episodes is None else self._codes(episodes)
        self._previous = self._previous_rows() if self._needs_stacking() else None

    def __getstate__(self) -> dict[str, Any]:
        """A mapped file goes to other processes by its name; pickling would read all of it."""
        return {**vars(self), "_observations": map_leaves(_ByName.of, self._observations)}

    def read(self, rows: Int[np.ndarray, " rows"]) -> Batch:
        """The contexts at ``rows``, checked."""
        contexts = []
        for row in rows.tolist():
            try:
                contexts.append(self._teacher.reader.read_one(self._context(row)))
            except (TypeError, ValueError) as error:
                kind = TypeError if isinstance(error, TypeError) else ValueError
                raise kind(f"Row {row} of the observations: {error}") from error
        return join(contexts)

    def digest(self, rows: Int[np.ndarray, " rows"], progress: bool) -> str:
        """Read each context once, so that a bad one fails early, and hash them.

        Videos are too slow to decode for that alone, so they are only opened.
        """
        hasher, given = hashlib.sha256(rows.astype(np.int64).tobytes()), self._observations
        with progress_bar("Checking observations", len(rows), progress) as advance:
            for group in groups_of(rows, CONTEXTS_IN_MEMORY):
                if isinstance(given, Recordings):
                    parts: Any = (part for row in group.tolist() for part in given.sketch(row))
                else:
                    parts = leaves(self.read(group))
                for part in parts:
                    hasher.update(part.tobytes() if isinstance(part, np.ndarray) else repr(part).encode())
                advance(len(group))
        return hasher.hexdigest()

    def prefetched(self, groups: Sequence[Int[np.ndarray, " rows"]]) -> Iterator[Batch]:
        """``read`` each group. Recordings are decoded in other threads, while the caller works."""
        if not isinstance(self._observations, Recordings):  # a user's dataset may belong to one thread
            yield from map(self.read, groups)
            return
        with ThreadPoolExecutor(_READERS) as pool:
            ahead = deque(pool.submit(self.read, group) for group in groups[:_READERS])
            for later in range(_READERS, _READERS + len(groups)):
                batch = ahead.popleft().result()
                ahead.extend(pool.submit(self.read, group) for group in groups[later : later + 1])
                yield batch

    def _context(self, row: int) -> Any:
        history = self._teacher.history
        if self._previous is None or history is None:
            return self._item(row)
        back = [row]
        for _ in range(history.lags[0]):
            back.append(int(self._previous[back[-1]]))
        frames = [self._teacher.frame_reader.read_one(self._item(back[lag])) for lag in history.lags]
        return stack_frames([map_leaves(lambda part: part[0], frame) for frame in frames])

    def _item(self, row: int) -> Any:
        item = map_leaves(lambda part: part if isinstance(part, str) else part[row], self._observations)
        # A dataset may yield (observation, target, ...). The reader refuses (observation, info).
        labelled = isinstance(item, tuple) and not (np.isscalar(item[0]) or isinstance(item[-1], Mapping))
        return item[0] if labelled else item

    def _count(self) -> int:
        parts = [part for part in leaves(self._observations) if not isinstance(part, str)]
        if not parts or not all(hasattr(part, "__getitem__") for part in parts):
            raise TypeError(
                "observations must be an array [N, ...], a dict of them, or a dataset with __len__ and "
                f"__getitem__; got {type(self._observations).__name__}."
            )
        sizes = {part.shape[0] if getattr(part, "shape", ()) else len(part) for part in parts}
        if len(sizes) > 1:
            raise ValueError(f"The parts of the observations differ in length: {sorted(sizes)}.")
        if sizes == {0}:
            raise ValueError("There are no contexts: the observations are empty.")
        return sizes.pop()

    def _codes(self, episodes: Any) -> Int[np.ndarray, " rows"]:
        ids = np.asarray(episodes)
        if ids.shape != (self.size,):
            raise ValueError(
                f"episodes needs one id for each of the {self.size} observations, got {ids.shape}."
            )
        return ids.astype(np.int64) if ids.dtype.kind in "iu" else np.unique(ids, return_inverse=True)[1]

    def _needs_stacking(self) -> bool:
        if self._teacher.history is None:
            return False
        # One stacked context reads as a batch of frames.
        _, one_frame = self._teacher.frame_reader.read(self._item(0))
        if one_frame and self.episodes is None:
            raise ValueError(
                f"The teacher takes a history of {self._teacher.history.frames} frames. Pass stacked "
                "observations [N, frames, ...], or consecutive frames together with episodes=."
            )
        return one_frame

    def _previous_rows(self) -> Int[np.ndarray, " rows"]:
        """The row before each in its episode; an episode's first row stands for itself."""
        assert self.episodes is not None
        previous = np.arange(self.size)
        for rows in rows_by_episode(self.episodes):
            previous[rows[1:]] = rows[:-1]
        return previous


class _ByName:
    def __init__(self, array: np.memmap) -> None:
        order = "C" if array.flags.c_contiguous else "F"
        self._arguments = array.filename, array.dtype, "r", array.offset, array.shape, order

    def __reduce__(self) -> tuple[Any, ...]:
        return np.memmap, self._arguments

    @classmethod
    def of(cls, part: Any) -> Any:
        is_whole_file = isinstance(part, np.memmap) and isinstance(part.base, mmap.mmap) and part.mode == "r"
        return cls(part) if is_whole_file else part


def groups_of(rows: Int[np.ndarray, " rows"], size: int) -> list[Int[np.ndarray, " group"]]:
    return np.split(rows, range(size, len(rows), size))


def rows_by_episode(episodes: Int[np.ndarray, " rows"]) -> list[Int[np.ndarray, " length"]]:
    """Each episode's rows, in order."""
    order = np.argsort(episodes, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(episodes[order])) + 1)


def _used_keys(space: Any, observations: Any) -> Any:
    """Drop what the teacher does not read, which may have another length. Missing keys are named later."""
    if not isinstance(space, Mapping) or not isinstance(observations, Mapping):
        return observations
    kept = {key: _used_keys(space[key], observations[key]) for key in space if key in observations}
    return kept if len(kept) == len(space) else observations
