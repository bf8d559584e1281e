"""Finding the teachers, observations, environments and policies that a command line names."""

from __future__ import annotations

import json
import runpy
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import gymnasium as gym
import numpy as np
import torch

from gar_gym import teachers
from gar_gym.acting import Actor, Policy
from gar_gym.cli.arguments import Evaluate, TeacherOptions
from gar_gym.datasets.discovery import HDF5_SUFFIXES, read_demonstrations
from gar_gym.evaluation import control
from gar_gym.policy import GARPolicy, OneStepPolicy, TeacherPolicy
from gar_gym.teachers import FlowTeacher, read_zarr
from gar_wrappers.client import RemotePolicy
from gar_wrappers.recorder import MakeEnv

_run_file = cache(runpy.run_path)


def names_function(name: str) -> bool:
    return ":" in name and name.rpartition(":")[2].isidentifier()


def load_function(name: str) -> Callable[..., Any]:
    """``module:function`` or ``file.py:function``. Imports resolve as if that file were run by Python."""
    source, _, attribute = name.rpartition(":")
    is_file = source.endswith(".py")
    if is_file and not Path(source).is_file():
        raise FileNotFoundError(f"No file {source}, named in {name}.")
    home = str(Path(source).resolve().parent if is_file else Path.cwd())
    if home not in sys.path:
        sys.path.insert(0, home)
    members = _run_file(str(Path(source).resolve())) if is_file else vars(import_module(source))
    if not callable(members.get(attribute)):
        raise ValueError(f"{source} has no function {attribute!r}.")
    return members[attribute]


def load_device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (AssertionError, RuntimeError) as error:
        raise ValueError(f"The device {name!r} is not available: {error}") from error


def load_teacher(name: str, arguments: TeacherOptions) -> FlowTeacher:
    options = load_options("--teacher-kwargs", arguments.teacher_kwargs)
    device = load_device(arguments.device) if arguments.device else None
    if Path(name).is_dir() or not names_function(name):
        if "/" not in name and not Path(name).is_dir():
            raise ValueError(
                f"The teacher {name!r} is neither module:function, file.py:function, a folder nor a Hub name."
            )
        return teachers.load_teacher(
            name, device=device, trust_remote_code=arguments.trust_remote_code, **options
        )
    teacher = load_function(name)(**options)
    if not isinstance(teacher, FlowTeacher):
        raise TypeError(f"{name} must return a FlowTeacher, got {type(teacher).__name__}.")
    return teacher.to(device) if device else teacher


def load_observations(names: Sequence[str], teacher: FlowTeacher) -> tuple[Any, Any]:
    """The observations, and each one's episode if a ``.npz`` file has an array ``episodes``."""
    space = teacher.observation_space
    if len(names) != 1:
        return read_demonstrations(*names, space=space), None
    path, keys = Path(names[0]), list(space) if isinstance(space, gym.spaces.Dict) else None
    if names_function(names[0]) and not path.exists():
        return load_function(names[0])(), None
    if not path.exists():
        raise FileNotFoundError(f"No observations at {path}.")
    if (path / "meta/episode_ends").is_dir() or path.suffix == ".zarr":
        return read_zarr(path, keys or "state"), None
    if path.is_dir() or path.suffix.lower() in HDF5_SUFFIXES:
        return read_demonstrations(path, space=space), None
    try:
        loaded = np.load(path, mmap_mode="r")
        if isinstance(loaded, np.ndarray):
            return loaded, None
        with loaded:
            arrays = dict(loaded)
    except (BadZipFile, EOFError, ValueError) as error:
        raise ValueError(f"{path} is not a whole .npy or .npz file of plain arrays: {error}") from error
    episodes = arrays.pop("episodes", None)
    if keys:
        return arrays, episodes
    if len(arrays) != 1 and "observations" not in arrays:
        raise ValueError(f"{path} needs an array named observations; it has {list(arrays)}.")
    return arrays.get("observations", next(iter(arrays.values()))), episodes


def load_options(flag: str, text: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (TypeError, ValueError) as error:
        raise ValueError(f'{flag} must be a JSON object, such as {{"name": "value"}}: {error}') from error


def load_env(name: str, options: dict[str, Any]) -> MakeEnv:
    return partial(load_function(name), **options) if names_function(name) else partial(_make, name, options)


def _make(name: str, options: dict[str, Any]) -> gym.Env:
    try:
        return gym.make(name, **options)
    except gym.error.Error as error:
        raise ValueError(f"{error} Name another package's environment as package:Env-v0.") from error


def load_policies(arguments: Evaluate) -> dict[str, Actor]:
    served = {name: RemotePolicy(name) for name in arguments.policy if name.startswith(("ws://", "wss://"))}
    if len(served) == len(set(arguments.policy)):
        return dict(served)
    if arguments.teacher is None:
        raise ValueError("Only served policies can do without --teacher.")
    teacher = load_teacher(arguments.teacher, arguments)
    return {name: served.get(name) or load_policy(name, teacher) for name in arguments.policy}


def load_policy(name: str, teacher: FlowTeacher) -> Policy:
    if name in ("teacher", "one-step"):
        return TeacherPolicy(teacher) if name == "teacher" else OneStepPolicy(teacher)
    folder, _, variant = name.rpartition(":")
    if not folder or Path(name).exists() or not Path(folder).is_dir():
        return GARPolicy.load(name, teacher)
    return control(variant, GARPolicy.load(folder, teacher))
