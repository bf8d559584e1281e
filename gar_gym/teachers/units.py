"""The shapes in which a teacher's ``scale`` and ``offset`` may be given."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from gar_gym.support.arrays import as_numbers
from gar_wrappers.layout import ActionLayout


def per_coordinate(name: str, value: Any, layout: ActionLayout) -> Float[Tensor, "execute dim"]:
    array = as_numbers(value, name).astype(np.float32, order="C")
    if array.ndim == 2 and len(array) == layout.horizon:
        array = array[layout.executed_steps(len(array))]
    execute, dim = layout.shape
    if array.shape not in ((), (1,), (dim,), (1, dim), (execute, 1), layout.shape):
        raise ValueError(
            f"{name} must be a number or have shape ({dim},) or ({layout.horizon}, {dim}), "
            f"got {np.shape(value)}."
        )
    if not np.isfinite(array).all():
        raise ValueError(f"{name} contains NaN or infinity.")
    return torch.from_numpy(np.broadcast_to(array, layout.shape).copy())


def executed_offset(offset: Tensor, size: int, layout: ActionLayout) -> Float[Tensor, "size _ dim"]:
    """From what an ``offset`` function returned for ``size`` observations."""
    steps = ((), (layout.horizon,), (layout.execute,))
    if offset.shape not in [(size, *each, layout.dim) for each in steps]:
        raise ValueError(
            f"offset returned shape {tuple(offset.shape)}; expected {(size, layout.dim)} or "
            f"{(size, layout.horizon, layout.dim)}."
        )
    return offset[:, None] if offset.ndim == 2 else offset[:, layout.executed_steps(offset.shape[1])]
