"""Demonstrations that stay on disk until a frame is asked for."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from gar_gym.datasets.demonstrations import Demonstrations
from gar_gym.support.images import resize


class Cached(threading.local):
    """``cached(function, *arguments)``: a bounded number of open files and decoded blocks.

    Each thread, and each process, has its own: a decoder cannot be in two places at once.
    """

    def __init__(self) -> None:
        self._call = lru_cache(maxsize=24)(lambda function, *arguments: function(*arguments))

    def __call__(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._call(function, *arguments)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Cached, ()


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Report whatever a file's library raises as damage to what ``name`` names."""
    try:
        yield
    except FileNotFoundError as error:
        raise FileNotFoundError(f"{name} lacks a file: {error}") from error
    except (LookupError, OSError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"{name} is truncated or damaged ({type(error).__name__}: {error}).") from error


class Trajectory(ABC):
    """One demonstration.

    Attributes:
        name: Where it is, for messages.
        task: The same for all demonstrations of one task.
        keys: Those of an observation. The ones in ``images`` are uint8 ``[height, width, 3]``.
        is_original: False if it was generated from others, or is another's filmed again.
    """

    name: str
    task: str
    length: int
    keys: Sequence[str]
    images: Sequence[str]
    is_original = True

    @abstractmethod
    def read(self, key: str, frame: int) -> Any:
        """One part of the observation that came before that frame's action."""

    @abstractmethod
    def actions(self) -> Float[np.ndarray, "length dim"]:
        """In the environment's order."""

    def stored(self, key: str, frame: int) -> Any:
        """What that part is stored as, or a hash of it, where that is quicker to get than the part."""
        return self.read(key, frame)

    def open_images(self) -> None:  # noqa: B027
        """Raise now, without decoding, if a file of images is missing or cut short."""


class Trajectories:
    """A dataset of observations, frame by frame, that ``distill`` splits by demonstration.

    An item is a mapping that reads each part when it is looked up; or, if ``bare``, the state alone.
    ``image_sizes`` gives a ``(height, width)`` for any image that is to be resized.
    """

    def __init__(
        self,
        trajectories: Sequence[Trajectory],
        image_sizes: Mapping[str, tuple[int, ...]] | None = None,
        bare: bool = False,
    ) -> None:
        self.trajectories, self._sizes, self._bare = trajectories, image_sizes or {}, bare
        self._lengths = [trajectory.length for trajectory in trajectories]
        self.episode_ends: Int[np.ndarray, " episodes"] = np.cumsum(self._lengths)

    @property
    def episode_ids(self) -> Int[np.ndarray, " frames"]:
        """The demonstration of each frame."""
        return np.repeat(np.arange(len(self._lengths)), self._lengths)

    def __len__(self) -> int:
        return int(self.episode_ends[-1])

    def __getitem__(self, row: int) -> Any:
        frame = _Frame(*self._locate(row), self._sizes)
        return frame["state"] if self._bare else frame

    def actions(self, episode: int) -> Float[np.ndarray, "length dim"]:
        """One demonstration's actions, in the environment's order."""
        with reading(self.trajectories[episode].name):
            return self.trajectories[episode].actions().astype(np.float32)

    def sketch(self, row: int) -> list[Any]:
        """What tells this frame from others, short of decoding its images."""
        trajectory, frame = self._locate(row)
        with reading(trajectory.name):
            trajectory.open_images()
        parts = _Frame(trajectory, frame, self._sizes)
        return [trajectory.length, *(parts[key] for key in parts if key not in trajectory.images)]

    def stored(self, row: int, space: Any) -> list[Any]:
        """Every part of a frame that ``space`` reads, images included, short of decoding them."""
        trajectory, frame = self._locate(row)
        keys = [
            key
            for key in trajectory.keys
            if (key == "state" if self._bare else key in getattr(space, "spaces", ()))
        ]
        with reading(f"Frame {frame} of {trajectory.name}"):
            return [trajectory.stored(key, frame) for key in keys]

    def load(self, keys: Sequence[str] | None = None) -> Demonstrations:
        """Read these parts (by default all) into memory, to train a teacher on."""
        frames, keys = range(len(self)), self.trajectories[0].keys if keys is None else keys
        if self._bare:
            observations: Any = np.stack([self[row] for row in frames])
        else:
            observations = {key: np.stack([self[row][key] for row in frames]) for key in keys}
        actions = np.concatenate([self.actions(episode) for episode in range(len(self._lengths))])
        return Demonstrations(observations, actions, self.episode_ends)

    def _locate(self, row: int) -> tuple[Trajectory, int]:
        row = range(len(self))[row]
        episode = int(np.searchsorted(self.episode_ends, row, side="right"))
        return self.trajectories[episode], row - int(self.episode_ends[episode]) + self._lengths[episode]


class _Frame(Mapping[str, Any]):
    def __init__(self, trajectory: Trajectory, frame: int, sizes: Mapping[str, tuple[int, ...]]) -> None:
        self._trajectory, self._frame, self._sizes = trajectory, frame, sizes

    def __iter__(self) -> Iterator[str]:
        return iter(self._trajectory.keys)

    def __len__(self) -> int:
        return len(self._trajectory.keys)

    def __contains__(self, key: object) -> bool:
        return key in self._trajectory.keys

    def __getitem__(self, key: str) -> Any:
        if key not in self:
            raise KeyError(key)
        with reading(f"Frame {self._frame} of {self._trajectory.name}"):
            part = self._trajectory.read(key, self._frame)
            if isinstance(part, np.ndarray) and part.dtype.kind == "f":
                if not np.isfinite(part).all():
                    raise ValueError(f"its {key} contains NaN or infinity")
                return part.astype(np.float32)
        return (
            resize(part, self._sizes[key]) if key in self._trajectory.images and key in self._sizes else part
        )
