"""Checking observations against a space, and batching them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from gar_gym.support.arrays import as_numbers
from gar_gym.support.images import pixel_range, require_pixel_range
from gar_wrappers.history import History
from gar_wrappers.nests import map_leaves

# A nest whose leaves are arrays [batch, ...] or, for text, lists of strings.
Batch = Any


class ObservationReader:
    """Turns what a user passes into a ``Batch``: floats as float32, integers in the space's type."""

    def __init__(self, space: gym.Space) -> None:
        self.space = space
        self._fields = _fields(space, "The observation")

    def read(self, observation: Any) -> tuple[Batch, bool]:
        """Return a batch that shares no memory with the input, and whether that was one observation."""
        if isinstance(observation, tuple | list) and observation and isinstance(observation[-1], Mapping):
            observation = self._from_sequence(observation)
        sizes: dict[str, int | None] = {}
        batch = _read(self._fields, observation, sizes, "The observation")
        if len(set(sizes.values())) > 1:
            found = "; ".join(f"{name}: {size or 'no batch axis'}" for name, size in sizes.items())
            raise ValueError(f"The parts of the observation differ in batch size. {found}.")
        size = next(iter(sizes.values()), None)
        if isinstance(batch, dict | str):  # one instruction serves a whole batch
            batch = map_leaves(lambda part: [part] * (size or 1) if isinstance(part, str) else part, batch)
        return batch, size is None

    def read_one(self, observation: Any) -> Batch:
        """Like ``read``, where a batch would be a mistake."""
        batch, single = self.read(observation)
        if not single:
            raise ValueError(f"Expected one observation of {self.space}, got a batch of {batch_size(batch)}.")
        return batch

    def _from_sequence(self, items: Any) -> Batch:
        keyed = isinstance(self._fields, dict) and any(key in items[-1] for key in self._fields)
        if (
            not keyed
            and len(items) in (2, 5)
            and (isinstance(items, tuple) or not isinstance(items[0], Mapping))
        ):
            raise TypeError(
                "Got a tuple that ends in an info dict, as env.reset() and env.step() return. "
                "Pass only the observation: obs, info = env.reset()."
            )
        return join([self.read_one(item) for item in items])


def readers(space: gym.Space, history: History | None) -> tuple[ObservationReader, ObservationReader]:
    """For single frames, and for observations with their history."""
    frames = ObservationReader(space)
    return frames, ObservationReader(history.stack_space(space)) if history else frames


def batch_size(batch: Batch) -> int:
    while isinstance(batch, dict):
        batch = next(iter(batch.values()))
    return len(batch)


def take(batch: Batch, rows: np.ndarray) -> Batch:
    """The given rows of a batch."""
    return map_leaves(lambda p: [p[row] for row in rows] if isinstance(p, list | tuple) else p[rows], batch)


def join(batches: list[Batch]) -> Batch:
    """Concatenate batches."""

    def join_parts(*parts: Any) -> Any:
        return (
            [text for part in parts for text in part] if isinstance(parts[0], list) else np.concatenate(parts)
        )

    return map_leaves(join_parts, *batches)


def to_tensors(batch: Batch, device: torch.device, dtype: torch.dtype) -> Any:
    """Copy the arrays of a batch to tensors, floats as ``dtype``. The receiver may change them in place."""

    def convert(part: Any) -> Any:
        if isinstance(part, list):
            return list(part)
        tensor = part if isinstance(part, torch.Tensor) else torch.from_numpy(part)
        return tensor.to(device, dtype if tensor.is_floating_point() else tensor.dtype, copy=True)

    return map_leaves(convert, batch)


class _ArrayField:
    def __init__(self, space: Any) -> None:
        self.shape: tuple[int, ...] = space.shape
        self.floating = space.dtype.kind == "f"
        self.dtype = np.dtype(np.float32) if self.floating else space.dtype
        self.range = pixel_range(space)
        self.unit_floats = (
            self.floating and (len(self.shape) >= 3 or self.range) and bool(space.high.max() <= 1)
        )

    def read(self, value: Any, sizes: dict[str, int | None], name: str) -> np.ndarray:
        given = as_numbers(value, name)
        if given.shape == self.shape:
            given, sizes[name] = given[None], None
        elif given.shape[1:] == self.shape and given.shape and len(given):
            sizes[name] = len(given)
        else:
            raise ValueError(
                f"{name} has shape {given.shape}; expected {self.shape}, or a non-empty batch of those."
            )
        if given.dtype.kind == "f" and not np.isfinite(given).all():
            raise ValueError(f"{name} contains NaN or infinity.")
        if self.unit_floats and given.dtype == np.uint8:
            raise ValueError(f"{name} is uint8, but its space holds floats up to 1. Rescale the image.")
        if self.range and given.dtype != np.uint8:
            require_pixel_range(given, self.range, self.floating, name)
        array = given.astype(self.dtype, order="C")
        if not self.floating and given.dtype != self.dtype and not np.array_equal(array, given):
            raise ValueError(
                f"{name} must hold whole numbers that fit {self.dtype}, got {given.dtype} from "
                f"{given.min():.3g} to {given.max():.3g}. A uint8 image runs from 0 to 255."
            )
        return array


class _TextField:
    def read(self, value: Any, sizes: dict[str, int | None], name: str) -> str | list[str]:
        texts = value.tolist() if isinstance(value, np.ndarray) else value
        if isinstance(texts, str):
            return str(texts)
        if (
            not isinstance(texts, list | tuple)
            or not texts
            or not all(isinstance(text, str) for text in texts)
        ):
            raise TypeError(f"{name} must be a string or a list of strings, got {value!r:.80}")
        sizes[name] = len(texts)
        return list(texts)


def _fields(space: gym.Space, name: str) -> Any:
    if isinstance(space, spaces.Dict) and len(space):
        return {key: _fields(part, f"{name}[{key!r}]") for key, part in space.items()}
    if isinstance(space, spaces.Text):
        return _TextField()
    if isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return _ArrayField(space)
    raise TypeError(
        f"{name} has the space {space!r}. observation_space must be a Gymnasium Box, Discrete, "
        "MultiDiscrete, MultiBinary or Text, or a Dict of them."
    )


def _read(fields: Any, value: Any, sizes: dict[str, int | None], name: str) -> Batch:
    if not isinstance(fields, dict):
        return fields.read(value, sizes, name)
    if not isinstance(value, Mapping):
        raise TypeError(f"{name} must be a dict with keys {list(fields)}, got {type(value).__name__}.")
    missing = [key for key in fields if key not in value]
    if missing:
        raise ValueError(f"{name} is missing the keys {missing}; it has {list(value)}.")
    return {key: _read(field, value[key], sizes, f"{name}[{key!r}]") for key, field in fields.items()}
