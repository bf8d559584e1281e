"""Finding the demonstrations at some paths, whatever their format."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import gymnasium as gym
import numpy as np

from gar_gym.datasets.demonstrations import read_zarr
from gar_gym.datasets.hdf5 import read_hdf5
from gar_gym.datasets.lerobot import read_lerobot
from gar_gym.datasets.trajectories import Cached, Trajectories, Trajectory
from gar_gym.support.images import is_picture

HDF5_SUFFIXES = (".hdf5", ".h5")


def read_demonstrations(*paths: str | Path, space: gym.Space | None = None) -> Trajectories:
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
    return Trajectories(trajectories, sizes, bare=space is not None and not parts)


def read_observations(path: Path, space: gym.Space) -> Any:
    """The same, or a zarr folder, or the arrays of an .npy or .npz file."""
    if not path.exists():
        raise FileNotFoundError(f"No observations at {path}.")
    if (path / "meta/episode_ends").is_dir() or path.suffix == ".zarr":
        return read_zarr(path, list(space) if isinstance(space, gym.spaces.Dict) else "state")
    if path.is_dir() or path.suffix.lower() in HDF5_SUFFIXES:
        return read_demonstrations(path, space=space)
    try:
        loaded = np.load(path, mmap_mode="r")
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            return dict(loaded)
    except (BadZipFile, EOFError, ValueError) as error:
        raise ValueError(f"{path} is not a whole .npy or .npz file of plain arrays: {error}") from error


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
