"""Finding the demonstrations at some paths, whatever their format."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

import gymnasium as gym

from gar_gym.datasets.hdf5 import read_hdf5
from gar_gym.datasets.lerobot import read_lerobot
from gar_gym.datasets.recordings import Cached, Recordings, Trajectory
from gar_gym.teachers.images import is_picture

HDF5_SUFFIXES = (".hdf5", ".h5")


def read_demonstrations(*paths: str | Path, space: gym.Space | None = None) -> Recordings:
    """Open LIBERO or robomimic HDF5 files, LeRobot datasets, or folders that hold any number of them.

    Observations have the keys, image orientation and state of ``gar/Libero-v0``, ``gar/RoboCasa-v0`` or
    ``gar/Robosuite-v0``, and actions their order.

    Args:
        space: The teacher's observation space. Images are resized to it. If it is not a ``Dict``, an
            observation is the bare state.
    """
    parts = dict(space.spaces) if isinstance(space, gym.spaces.Dict) else {}
    cached, trajectories = Cached(), list[Trajectory]()
    found = {each.resolve(): each for path in paths for each in _sources(Path(path))}
    for source in found.values():
        if source.is_dir():
            trajectories += read_lerobot(source, cached)
        else:
            trajectories += read_hdf5(source, cached, None if space is None else parts)
    if not trajectories:
        raise FileNotFoundError(
            f"No HDF5 file or LeRobot dataset in {', '.join(map(str, paths)) or 'no path'}."
        )
    sizes = {key: part.shape[:2] for key, part in parts.items() if part.shape and is_picture(part.shape)}
    return Recordings(trajectories, sizes, bare=space is not None and not parts)


def _sources(path: Path) -> Iterator[Path]:
    if not path.exists():
        raise FileNotFoundError(f"No demonstrations at {path}.")
    if path.is_file():
        yield path
    for folder, folders, files in os.walk(path, followlinks=True):
        if Path(folder, "meta/info.json").is_file():
            folders.clear()
            yield Path(folder)
            continue
        # Hidden ones are caches, and macOS's "._" companions.
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        names = sorted(name for name in files if name.lower().endswith(HDF5_SUFFIXES) and name[0] != ".")
        yield from (Path(folder, name) for name in names)
