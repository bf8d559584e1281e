"""What a teacher does with some observations, in a few numbers that rounding cannot move far."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from gar_gym.teachers.inspection import ChangesItselfError, inspect
from gar_gym.teachers.observations import Batch, batch_size, take
from gar_gym.teachers.teacher import ALLOWS_NAN, Teacher
from gar_wrappers.identity import Row, measurement
from gar_wrappers.nests import map_leaves

# For float32 and for anything coarser: the margin as a share of an output's size; a nudge to the inputs; and
# the margin's multiple of what that nudge changes, which is large where a made-up input is ill-conditioned.
_PRECISE, _COARSE = (1e-4, 1e-6, 30), (0.04, 4e-3, 3)
# A GPU may round float32 products to ten bits.
_PRECISE_ON_A_GPU, _COARSE_ON_A_GPU = 100, 2.5
_FEWEST_FOR_NUDGES = 9


def responses(
    teacher: Teacher, batch: Batch, rows: np.ndarray | None = None, same_noise: bool = False
) -> dict[str, Any]:
    """A measurement of the sampler's decoded actions, and of one pass, at these rows (by default all).

    Each row has two entries, which are empty if the model rejects it.
    """
    size, found = batch_size(batch), dict[int, list[Row | None]]()
    noise = np.random.RandomState(0).standard_normal((size, *teacher.noise_shape)).astype(np.float32)
    if same_noise:
        noise[:] = noise[0]

    def measure(part: np.ndarray) -> None:
        try:
            rows = _measured(teacher, take(batch, part), noise[part], size >= _FEWEST_FOR_NUDGES)
            found.update(zip(part.tolist(), rows, strict=True))
        except Exception as error:  # a model may well reject a made-up input; real faults show on real ones
            if isinstance(error, ChangesItselfError) or (len(part) == 1 and is_out_of_memory(error)):
                raise
            for half in np.array_split(part, 2) if len(part) > 1 else ():
                measure(half)

    token = ALLOWS_NAN.set(True)
    try:
        with np.errstate(all="ignore"):
            measure(np.arange(size) if rows is None else rows)
    finally:
        ALLOWS_NAN.reset(token)
    return measurement(each for row in range(size) for each in found.get(row, [None, None]))


def is_out_of_memory(error: Exception) -> bool:
    """On a CPU, torch has no class for it."""
    kinds = MemoryError | torch.cuda.OutOfMemoryError
    return isinstance(error, kinds) or any(
        words in str(error) for words in ("out of memory", "allocate memory")
    )


def _measured(teacher: Teacher, batch: Batch, noise: np.ndarray, nudges: bool) -> list[list[Row | None]]:
    inspect(teacher, take(batch, np.arange(1)))
    share, nudge, multiple = _PRECISE if teacher.is_precise else _COARSE

    def nudged(part: Any) -> Any:
        return (
            part * np.float32(1 + nudge) if isinstance(part, np.ndarray) and part.dtype.kind == "f" else part
        )

    outputs = _outputs(teacher, batch, noise)
    twins = _outputs(teacher, map_leaves(nudged, batch), nudged(noise)) if nudges else outputs
    slack = (
        1.0 if teacher.device.type == "cpu" else _PRECISE_ON_A_GPU if teacher.is_precise else _COARSE_ON_A_GPU
    )
    columns = []
    for (values, size), (twin, _) in zip(outputs, twins, strict=True):
        rounding = 1e-6 * np.linalg.norm(values, axis=1) + multiple * np.linalg.norm(twin - values, axis=1)
        margins = slack * ((share if nudges else 2 * share) * size + rounding)
        directions = np.random.RandomState(1).standard_normal((values.shape[1], 3)) / math.sqrt(3)
        columns.append(
            zip(np.einsum("ri,ip->rp", values, directions).tolist(), margins.tolist(), strict=True)
        )
    return [[each if math.isfinite(each[1]) else None for each in row] for row in zip(*columns, strict=True)]


def _outputs(teacher: Teacher, batch: Batch, noise: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """The actions, and the pass; each with the size that its rounding is in proportion to."""
    condition, starts = teacher.condition(batch), torch.from_numpy(noise)
    fixed = torch.linspace(-1, 1, math.prod(teacher.x_shape), dtype=torch.float32).view(teacher.x_shape)
    passed = _flat(*teacher.probe(batch, fixed, 0.0, condition))
    x, (scale, offset) = teacher.sample(batch, starts[:, None], condition)[:, 0], teacher.units(batch)
    actions = _flat((offset.double() + scale * x.double()) / scale.abs().where(scale != 0, 1.0))
    size = np.linalg.norm(_flat(x), axis=1) + 0.1 * math.sqrt(actions.shape[1])
    return [(actions, size), (passed, np.linalg.norm(passed, axis=1))]


def _flat(*parts: Tensor) -> Float[np.ndarray, "rows size"]:
    return np.hstack([part.flatten(1).numpy(force=True) for part in parts], dtype=np.float64)
