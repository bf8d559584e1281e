"""Made-up observations, varied enough to show a change to a teacher.

Saved fingerprints depend on every number here, and on ``RandomState``, whose streams never change.
"""

from __future__ import annotations

import zlib
from itertools import cycle, islice
from typing import Any

import numpy as np
from gymnasium import spaces

from gar_gym.teachers.observations import Batch

INSTRUCTIONS = "open the drawer", "put both the alphabet soup and the tomato sauce in the basket"
_TEXTS = (
    "Pick up the RED block_2, then stop. ",
    INSTRUCTIONS[1],
    INSTRUCTIONS[0],
    "turn the left knob, and then " * 8 + "wait",
    "  öffne die Tür\n",
)
# Bounds are not enforced, and seldom given, so floats come in many sizes: radians, metres, pixels.
_MILD, _UNIT, _WIDE = (0.05, 0.9), (-1, 1), (-4, 4)
_RANGES = _UNIT, _MILD, _WIDE, _UNIT, (0, 512), (-0.1, 0.1), _WIDE, (-30, 30), _UNIT, (0, 255), (-1000, 1000)
_MOST_INTEGERS, _NO_REAL_BOUND = 256, 2**30


def varied(space: spaces.Space, rows: int, within_bounds: bool = False, key: str = "") -> Batch:
    """A batch. Each part has a stream of its own, so that a part that nobody reads changes no other."""
    if isinstance(space, spaces.Dict):
        return {name: varied(part, rows, within_bounds, f"{key}/{name}") for name, part in space.items()}
    if space.shape is None or space.dtype is None:
        return list(islice(cycle(_TEXTS), rows))
    rng = np.random.RandomState(zlib.crc32(key.encode()))
    return np.stack([_row(space, rng.random_sample(space.shape), row, within_bounds) for row in range(rows)])


def _row(space: Any, shares: np.ndarray, row: int, within_bounds: bool) -> np.ndarray:
    if len(space.shape) >= 3:  # pictures differ in brightness, and from one corner to the other
        shares = (shares * np.linspace(0.4, 1, shares.size).reshape(space.shape)) ** (1, 0.3, 2)[row % 3]
    if space.dtype.kind != "f":
        low, count = _integers(space)
        return np.asarray(low + np.floor(shares * count), space.dtype)
    limits: tuple[Any, Any] = _RANGES[row % len(_RANGES)]
    low, high = limits
    if within_bounds:
        bounded = np.maximum(np.abs(space.low), np.abs(space.high)) < _NO_REAL_BOUND
        low, high = np.where(bounded, space.low, low), np.where(bounded, space.high, high)
    return np.asarray(low + shares * (high - low), np.float32)


def is_mild(row: int) -> bool:
    """Whether every float in this row of ``varied`` lies between -1 and 1."""
    return max(map(abs, _RANGES[row % len(_RANGES)])) <= 1


def made_up(space: spaces.Space, text: str, rng: np.random.Generator) -> Any:
    """One observation that nearly any model accepts."""
    if isinstance(space, spaces.Dict):
        return {key: made_up(part, text, rng) for key, part in space.items()}
    if space.shape is None or space.dtype is None:
        return text
    shares = rng.random(space.shape)
    if space.dtype.kind != "f":
        low, count = _integers(space)
        return np.asarray(low + np.floor(shares * count), space.dtype)
    is_bright = isinstance(space, spaces.Box) and space.high.min() == 255
    return np.asarray(255 * shares if is_bright else 0.05 + 0.45 * shares, space.dtype)


def _integers(space: Any) -> tuple[Any, Any]:
    """The lowest value, and how many follow. They keep to the bounds, since they may be indices."""
    if isinstance(space, spaces.Box):
        high = space.high.astype(float)
        low = np.where(high > 0, np.maximum(space.low, 0), space.low).astype(float)
        return low, np.where(high < _NO_REAL_BOUND, np.minimum(high - low + 1, _MOST_INTEGERS), 2)
    if isinstance(space, spaces.MultiBinary):
        return 0, 2
    return space.start, space.n if isinstance(space, spaces.Discrete) else space.nvec
