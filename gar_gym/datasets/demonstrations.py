"""Demonstrations, and Diffusion Policy's zarr files."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from gar_gym.support.arrays import as_numbers
from gar_wrappers.extras import import_extra
from gar_wrappers.nests import leaves, map_leaves


@dataclass
class Demonstrations:
    """Episodes laid end to end. It is also a dataset of observations that ``distill`` splits by episode.

    Attributes:
        observations: An array ``[frames, ...]``, or a dict of them. Lazy arrays stay lazy.
        actions: What the environment received at each frame.
        episode_ends: One past each episode's last frame.
    """

    observations: Any
    actions: Float[np.ndarray, "frames dim"]
    episode_ends: Int[np.ndarray, " episodes"]

    def __post_init__(self) -> None:
        self.actions = as_numbers(self.actions, "actions").astype(np.float32)
        self.episode_ends = ends = as_numbers(self.episode_ends, "episode_ends").astype(np.int64)
        if self.actions.ndim != 2 or not np.isfinite(self.actions).all():
            raise ValueError(
                f"actions must be finite, of shape [frames, dim]; got shape {self.actions.shape}."
            )
        counts = [np.shape(part)[0] for part in leaves(self.observations)]
        if any(count != len(self) for count in counts):
            raise ValueError(f"There are {len(self)} actions, but the observations have {counts} frames.")
        if ends.ndim != 1 or not ends.size or ends[-1] != len(self) or (np.diff(ends, prepend=0) <= 0).any():
            raise ValueError(
                f"episode_ends must increase and finish at {len(self)}, the frame count: {ends}."
            )

    @classmethod
    def from_episodes(cls, episodes: Sequence[tuple[Any, Any]]) -> Demonstrations:
        """Join ``(observations [length, ...], actions [length, dim])`` pairs."""
        if not episodes:
            raise ValueError("There are no episodes.")
        observations, actions = zip(*episodes, strict=True)
        joined = map_leaves(lambda *parts: np.concatenate(parts), *observations)
        return cls(joined, np.concatenate(actions), np.cumsum([len(each) for each in actions]))

    @property
    def episode_ids(self) -> Int[np.ndarray, " frames"]:
        """The episode of each frame."""
        return np.searchsorted(self.episode_ends, np.arange(len(self)), side="right")

    def neighbours(self, steps: Sequence[int]) -> Int[np.ndarray, "frames steps"]:
        """For each frame, the frames that many steps on, stopping at its episode's ends."""
        ends, episode = self.episode_ends, self.episode_ids[:, None]
        starts = np.concatenate([[0], ends[:-1]])
        wanted = np.arange(len(self))[:, None] + np.asarray(steps)
        return wanted.clip(starts[episode], ends[episode] - 1)

    def __len__(self) -> int:
        return len(self.actions)

    def __getitem__(self, frame: int) -> Any:
        return map_leaves(lambda part: part[frame], self.observations)


def read_zarr(path: str | Path, observation: str | Sequence[str] = "state") -> Demonstrations:
    """Read a Diffusion Policy replay buffer: ``data/<name>``, ``data/action`` and ``meta/episode_ends``.

    One ``observation`` name gives array observations, a list gives dicts. Images stay on disk until read.
    """
    zarr = import_extra("zarr", "zarr", "Reading zarr files")
    if not Path(path).is_dir():
        raise FileNotFoundError(f"No zarr folder at {path}.")
    root: Any = zarr.open_group(str(path), mode="r")

    def read(name: str) -> Any:
        if name not in root:
            present = sorted(root["data"].array_keys()) if "data" in root else []
            raise ValueError(
                f"{path} has no array {name}. Its data/ holds: {', '.join(present) or 'nothing'}."
            )
        array = root[name]
        # zarr reads a missing chunk as zeros, and only a picture can really be all zeros.
        if array.ndim <= 3 and (missing := array.nchunks - array.nchunks_initialized):
            raise ValueError(f"{name} in {path} lacks {missing} of its {array.nchunks} chunk files.")
        try:
            return array if array.ndim > 3 else array[:]
        except (RuntimeError, ValueError) as error:
            raise ValueError(f"{name} in {path} is truncated or damaged ({error}).") from error

    if isinstance(observation, str):
        observations = read(f"data/{observation}")
    else:
        observations = {name: read(f"data/{name}") for name in observation}
    return Demonstrations(observations, read("data/action"), read("meta/episode_ends"))
