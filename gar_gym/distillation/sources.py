"""Reading contexts, a few at a time, from whatever holds the observations."""

from __future__ import annotations

import hashlib
import mmap
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from gar_gym.datasets import Trajectories
from gar_gym.distillation.episodes import EPISODE_KEYS, blocks, recorded_episodes
from gar_gym.support.progress import progress_bar
from gar_gym.teachers import Demonstrations, Teacher
from gar_gym.teachers.observations import Batch, batch_size, join
from gar_wrappers.history import stack_frames
from gar_wrappers.nests import leaves, map_leaves

CONTEXTS_IN_MEMORY = 64
_READERS, _NUMBERS_A_PART = 4, 64


class Source:
    """An array ``[N, ...]``, a dict of them, or a dataset, with the episode of each row if that is known.

    For a teacher with history, the rows are stacked already, or are the consecutive frames of episodes.
    """

    def __init__(self, teacher: Teacher, observations: Any, episodes: Any = None) -> None:
        self._teacher, self._observations = teacher, observations
        if (
            isinstance(observations, tuple)
            and len(observations) == 2
            and isinstance(observations[1], Mapping)
        ):
            teacher.reader.read(observations)  # refuses env.reset()'s (obs, info)
        if isinstance(observations, Mapping):
            self._observations = _used_keys(teacher.observation_space, _unpacked(teacher, observations))
        self.size = self._count()
        if episodes is None and isinstance(observations, Mapping):
            unread = [key for key in EPISODE_KEYS if key in observations and not _reads(teacher, key)]
            episodes = recorded_episodes({key: observations[key] for key in unread}, self.size)
        elif episodes is None:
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

    def groups(self) -> Int[np.ndarray, " rows"]:
        """Each row's episode; or without those, its block. Rows of one group are held out together."""
        return blocks(self.size, self._vectors) if self.episodes is None else self.episodes

    def identity(self, rows: Int[np.ndarray, " rows"], progress: bool) -> dict[str, str]:
        """Read each context once, so that a bad one fails early, and hash them."""
        given = self._observations
        contexts, frames = hashlib.sha256(rows.astype(np.int64).tobytes()), hashlib.sha256()
        with progress_bar("Checking observations", len(rows), progress) as advance:
            for group in groups_of(rows, CONTEXTS_IN_MEMORY):
                if isinstance(given, Trajectories):  # videos are too slow to decode for this alone
                    _hash(contexts, (part for row in group.tolist() for part in given.sketch(row)))
                    stacked = (each for row in group.tolist() for each in self._frames(row))
                    _hash(
                        frames,
                        (
                            part
                            for row in stacked
                            for part in given.stored(row, self._teacher.observation_space)
                        ),
                    )
                else:
                    _hash(contexts, leaves(self.read(group)))
                advance(len(group))
        _hash(labels := hashlib.sha256(), [] if self.episodes is None else [self.episodes[rows]])
        found = {"observations": contexts.hexdigest(), "episodes": labels.hexdigest()}
        return found | (
            {"observations' images and history": frames.hexdigest()}
            if isinstance(given, Trajectories)
            else {}
        )

    def is_random(self, rows: Int[np.ndarray, " rows"]) -> bool:
        """Whether these rows differ from one reading to the next, as under random augmentation."""
        first, second = (leaves(self.read(rows[:CONTEXTS_IN_MEMORY])) for _ in range(2))
        return not all(map(np.array_equal, first, second))

    def action_extent(self) -> Float[np.ndarray, " dim"] | None:
        """How far each channel ranges in the demonstrations, if the observations come with any."""
        given = self._observations
        if isinstance(given, Trajectories):
            few = np.unique(np.linspace(0, len(given.trajectories) - 1, 20).astype(int))
            return np.ptp(np.concatenate([given.actions(episode) for episode in few]), axis=0)
        return np.ptp(given.actions, axis=0) if isinstance(given, Demonstrations) else None

    def prefetched(self, groups: Sequence[Int[np.ndarray, " rows"]]) -> Iterator[Batch]:
        """``read`` each group. Recordings are decoded in other threads, while the caller works."""
        if not isinstance(self._observations, Trajectories):  # a user's dataset may belong to one thread
            yield from map(self.read, groups)
            return
        with ThreadPoolExecutor(_READERS) as pool:
            ahead = deque(pool.submit(self.read, group) for group in groups[:_READERS])
            for later in range(_READERS, _READERS + len(groups)):
                batch = ahead.popleft().result()
                ahead.extend(pool.submit(self.read, group) for group in groups[later : later + 1])
                yield batch

    def _context(self, row: int) -> Any:
        if self._previous is None:
            return self._item(row)
        frames = [self._teacher.frame_reader.read_one(self._item(each)) for each in self._frames(row)]
        return stack_frames([map_leaves(lambda part: part[0], frame) for frame in frames])

    def _frames(self, row: int) -> list[int]:
        """The rows that make up a context, oldest first."""
        history, back = self._teacher.history, [row]
        if self._previous is None or history is None:
            return back
        for _ in range(history.lags[0]):
            back.append(int(self._previous[back[-1]]))
        return [back[lag] for lag in history.lags]

    def _vectors(self, rows: Int[np.ndarray, " rows"]) -> Float[np.ndarray, "rows size"]:
        """At most a few dozen numbers of each part, so that pictures cost little memory."""

        def numbers(batch: Batch) -> np.ndarray:
            flat = [part.reshape(len(part), -1) for part in leaves(batch) if isinstance(part, np.ndarray)]
            few = [part[:, :: part.shape[1] // _NUMBERS_A_PART + 1] for part in flat]
            return np.hstack([np.empty((batch_size(batch), 0)), *few])

        return np.concatenate(
            [numbers(self.read(group)) for group in groups_of(rows, CONTEXTS_IN_MEMORY // 4)]
        )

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


def _hash(hasher: Any, parts: Iterable[Any]) -> None:
    for part in parts:
        hasher.update(part.tobytes() if isinstance(part, np.ndarray) else repr(part).encode())


def _reads(teacher: Teacher, key: str) -> bool:
    return isinstance(space := teacher.observation_space, Mapping) and key in space.keys()  # noqa: SIM118


def _unpacked(teacher: Teacher, arrays: Mapping[str, Any]) -> Any:
    """For a teacher that takes one array: that array, from among a file's."""
    if isinstance(teacher.observation_space, Mapping):
        return arrays
    names = [name for name in arrays if name not in (*EPISODE_KEYS, "action", "actions")]
    if len(names) != 1 and "observations" not in names:
        raise ValueError(
            f"The teacher takes one array, so one must be named observations; there are {list(arrays)}."
        )
    return arrays["observations" if "observations" in names else names[0]]


def _used_keys(space: Any, observations: Any) -> Any:
    """Drop what the teacher does not read, which may have another length. Missing keys are named later."""
    if not isinstance(space, Mapping) or not isinstance(observations, Mapping):
        return observations
    kept = {key: _used_keys(space[key], observations[key]) for key in space if key in observations}
    return kept if len(kept) == len(space) else observations
