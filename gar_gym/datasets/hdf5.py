"""LIBERO's and robomimic's HDF5 files."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from gar_gym.datasets.trajectories import Cached, Trajectory, reading
from gar_wrappers import libero, robocasa
from gar_wrappers.extras import import_extra
from gar_wrappers.robosuite import ROBOT_STATE

_LIBERO_IMAGES = {"image": "agentview_rgb", "wrist_image": "eye_in_hand_rgb"}


def _open(path: Path) -> Any:
    return import_extra("h5py", "datasets", "Reading HDF5 files").File(path, "r")


def read_hdf5(path: Path, cached: Cached, wanted: Collection[str] | None) -> list[Trajectory]:
    """``wanted`` are the keys to be read, if known: robosuite's state depends on whether it has cameras."""
    with reading(path):
        data = cached(_open, path).get("data", {})
    names = [name for name in data if re.fullmatch(r"demo_\d+", name)]
    if not names:
        raise ValueError(f"{path} has no demonstrations, which LIBERO and robomimic keep in data/demo_N.")
    names.sort(key=lambda name: int(name[5:]))
    with reading(path):
        raw = "obs" not in data[names[0]]
        is_libero = not raw and "ee_states" in data[names[0]]["obs"]
        made_with = json.loads(data.attrs.get("env_args", "{}")).get("env_version", "1.4")
    if raw:
        raise ValueError(
            f"{path} holds simulator states but no observations. Extract them first, with robomimic's "
            "dataset_states_to_obs.py or LIBERO's create_dataset.py."
        )
    demos: list[Any] = [(_Libero if is_libero else _Robomimic)(path, name, cached, wanted) for name in names]
    if demos[0].reads_objects and made_with.startswith(("1.2", "1.3", "1.4")):
        warnings.warn(
            f"{path} comes from robosuite before 1.5, which defines some object states otherwise than "
            "gar/Robosuite-v0 does. Extract its observations again if the teacher is to run there.",
            stacklevel=4,
        )
    return demos


class _Demo(Trajectory):
    """``_sources`` gives the arrays under ``obs/`` that make up each key."""

    _sources: dict[str, list[str]]
    _instruction: str | None = None
    # How many actions come before the first observation.
    _lead = 0

    def __init__(self, path: Path, demo: str, cached: Cached, wanted: Collection[str] | None = None) -> None:
        self._path, self._demo, self._cached, self.name = path, demo, cached, f"{demo} of {path}"
        with reading(self.name):
            group = self._group()
            self._describe(group, wanted)
            frames = len(group["actions"])
            for source in (source for sources in self._sources.values() for source in sources):
                if (found := len(group["obs"][source])) != frames:
                    raise ValueError(f"it has {frames} actions, but {found} frames of {source}")
        self.length = frames - self._lead
        if self.length < 1:
            raise ValueError(f"{self.name} is too short: it has {frames} frames.")
        if not self._sources:
            raise ValueError(f"{self.name} has neither a robot's state nor images that we know by name.")
        self.reads_objects = "object" in self._sources.get("state", ())
        self.keys = [*self._sources, *([] if self._instruction is None else ["instruction"])]

    def read(self, key: str, frame: int) -> Any:
        if key == "instruction":
            return self._instruction
        parts = [self._group()["obs"][source][frame] for source in self._sources[key]]
        return self._turn(parts[0]) if key in self.images else np.hstack(parts)

    def actions(self) -> np.ndarray:
        return self._group()["actions"][self._lead :]

    def _group(self) -> Any:
        return self._cached(_open, self._path)["data"][self._demo]

    def _describe(self, group: Any, wanted: Collection[str] | None) -> None:
        raise NotImplementedError

    def _turn(self, image: np.ndarray) -> np.ndarray:
        return image


class _Libero(_Demo):
    def _describe(self, group: Any, wanted: Collection[str] | None) -> None:
        attributes = group.parent.attrs
        # LIBERO stores each observation beside the action that led to it. Regenerated copies, which have no
        # attributes, store it beside the next.
        self._lead = int("problem_info" in attributes)
        self.task = PurePosixPath(_text(attributes.get("bddl_file_name", self._path.name))).stem.removesuffix(
            "_demo"
        )
        self._instruction = libero.instruction_of(self.task)
        self._row_step = 1 if _text(attributes.get("macros_image_convention", "")) == "opencv" else -1
        self.images = [key for key, source in _LIBERO_IMAGES.items() if source in group["obs"]]
        self._sources = {"state": ["ee_states", "gripper_states"]} | {
            k: [_LIBERO_IMAGES[k]] for k in self.images
        }

    def _turn(self, image: np.ndarray) -> np.ndarray:
        return image[:: self._row_step, ::-1].copy()


class _Robomimic(_Demo):
    def _describe(self, group: Any, wanted: Collection[str] | None) -> None:
        stored = list(group["obs"])
        self.task = json.loads(group.parent.attrs.get("env_args", "{}")).get("env_name", str(self._path))
        self.images = [key for key in stored if key.endswith("_image") and (wanted is None or key in wanted)]
        self._instruction = json.loads(group.attrs.get("ep_meta", "{}")).get("lang")
        if self._instruction is not None and set(robocasa.STATE) <= set(stored):
            state = list(robocasa.STATE)
        else:
            robots = sorted(
                key.removesuffix("_eef_pos") for key in stored if re.fullmatch(r"robot\d+_eef_pos", key)
            )
            state = [robot + part for robot in robots for part in ROBOT_STATE if robot + part in stored]
            state += ["object"] if "object" in stored and not self.images else []
        self._sources = ({"state": state} if state else {}) | {key: [key] for key in self.images}


def _text(attribute: str | bytes) -> str:
    return attribute.decode() if isinstance(attribute, bytes) else attribute
