"""Checking that a teacher is a fixed function of observation and noise, and the one that its model is."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from gar_gym.support.arrays import as_numbers
from gar_gym.support.randomness import GivenNoise, isolated
from gar_gym.teachers.inspection import ChangesItselfError, inspect
from gar_gym.teachers.observations import Batch, batch_size, take, to_tensors
from gar_gym.teachers.probes import INSTRUCTIONS, made_up
from gar_gym.teachers.teacher import Teacher, require_teacher

# For float32 on a CPU; on a GPU, whose convolutions keep ten bits; and for anything coarser.
_TOLERANCE, _GPU_TOLERANCE, _COARSE_TOLERANCE = 1e-3, 0.01, 0.04
_DRAWS = 2
_RANDOM = (
    "It answers the same observation and noise differently each time: encode, the network, the sampler, "
    "offset or decode draws random numbers, or keeps state between calls. The noise that it is given must "
    "be its only randomness."
)
_MIXED = (
    "A row depends on the others in its batch. Look for statistics over the batch, for wrong feature_axes, "
    "or for guidance that interleaves its copies of the batch instead of concatenating them."
)
_OTHER_SAMPLER = (
    "Check num_steps, scale, offset and the layout's start; and solver, times and noise_at, or the scheduler."
)
_OTHER_DRAWS = (
    " reference drew noise shaped like x from torch {} times, and this sampler does so {} times. It must "
    "start from the noise that it is given, and draw each step's noise at that step."
)
_OTHER_UNITS = "They agree before scale and offset: reference must return the environment's units."
type Actions = Float[Tensor, "contexts execute dim"]


@dataclass(frozen=True)
class Check:
    """How two computations of the same actions differ.

    Attributes:
        error: The RMS, over the motion, of each difference divided by ``0.5 + |x|``, in the flow's units.
        flips: The share of commands that differ.
        cause: If it failed, what may be wrong.
    """

    name: str
    error: float
    flips: float
    tolerance: float
    cause: str = ""

    @property
    def passed(self) -> bool:
        # A command that sits on its threshold may go either way.
        return self.error <= self.tolerance and self.flips <= 0.05 + 2.5 * self.tolerance


def verify(teacher: Teacher, observations: Any = None, seed: int = 0) -> list[Check]:
    """Compare a batch of contexts and draws, from the same noise, with each context on its own.

    A teacher with a ``reference``, as a published model has, is also compared with that, decoded.

    Args:
        observations: A few, as one batch. By default two are made up.
    """
    require_teacher(teacher)
    rng = np.random.default_rng(seed)
    if observations is None:
        observations = [made_up(teacher.reader.space, text, rng) for text in INSTRUCTIONS]
    batch, _ = teacher.reader.read(observations)
    alone = [take(batch, row) for row in np.arange(batch_size(batch))[:, None]]
    inspection = inspect(teacher, alone[0])
    shape = len(alone), _DRAWS, teacher.sampler.draws, *teacher.own_noise_shape
    noise = torch.from_numpy(rng.standard_normal(shape, np.float32))
    ours = noise[..., : teacher.layout.horizon, :]

    def run(contexts: Batch, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        condition, (scale, offset) = teacher.condition(contexts), teacher.units(contexts)
        x = teacher.sample(contexts, noise, condition)[:, -1]
        return x, offset + scale * x, teacher.probe(contexts, ours[0, 0, 0], 0.0, condition)[0]

    def against(name: str, actions: Tensor, other_features: Tensor) -> Check:
        check = _compare(name, teacher, batch, together, decoded, actions)
        moved = (features - other_features).norm() / features.norm().clamp_min(1e-12)
        return replace(check, error=max(check.error, moved.item()))

    together, decoded, features = run(batch, ours)
    _, singly, single_features = map(torch.cat, zip(*map(run, alone, ours[:, None, -1:]), strict=True))
    checks = [
        _explained(
            against("batched against single", singly, single_features),
            lambda: _MIXED if against("", *run(batch, ours)[1:]).passed else _RANDOM,
        )
    ]
    if teacher.reference is not None:
        each_one, drawn = zip(*map(partial(_reference, teacher), alone, noise[:, -1:]), strict=True)
        theirs, later = torch.cat(each_one), teacher.sampler.draws - 1
        check = _compare("against the model's own inference", teacher, batch, together, decoded, theirs)
        unscaled = torch.allclose(together, theirs, atol=10 * check.tolerance)
        cause = _OTHER_SAMPLER + (_OTHER_DRAWS.format(drawn[0], later) if drawn[0] != later else "")
        checks.append(_explained(check, lambda: _OTHER_UNITS if unscaled else cause))
    inspection.is_verified = all(check.passed for check in checks)
    return checks


def require_passed(checks: list[Check]) -> None:
    for check in checks:
        if not check.passed:
            raise ValueError(
                f'The teacher failed the check "{check.name}": it differs by {check.error:.2%} (at most '
                f"{check.tolerance:.1%} is rounding), and in {check.flips:.0%} of its commands. {check.cause}"
            )


def require_verified(teacher: Teacher, batch: Batch = None) -> bool:
    """Refuse a teacher that fails ``verify``, unless it has passed since it last changed.

    Returns False if there is no ``batch``, and the model rejects made-up observations.
    """
    if (last := teacher.inspection) and last.is_verified and last.holds(teacher):
        return True
    try:
        checks = verify(teacher, None if batch is None else take(batch, np.array([0, -1])))
    except Exception as error:
        if batch is not None or isinstance(error, ChangesItselfError):
            raise
        return False
    require_passed(checks)
    return True


def _explained(check: Check, cause: Callable[[], str]) -> Check:
    return check if check.passed else replace(check, cause=cause())


def _reference(teacher: Teacher, context: Batch, noise: Tensor) -> tuple[Actions, int]:
    """Its actions, and how many times it drew noise."""
    assert teacher.reference is not None
    (device, dtype), (execute, dim) = teacher.placement(), teacher.layout.shape
    first, *later = noise.to(device, dtype, copy=True).unbind(1)
    with teacher.frozen(), isolated(given := GivenNoise(later)):
        result = teacher.reference(to_tensors(context, device, dtype), first)
    chunks = as_numbers(result, "What reference returned")
    if chunks.ndim != 3 or len(chunks) != 1 or chunks.shape[1] < execute or chunks.shape[2] < dim:
        expected = 1, teacher.layout.horizon, dim
        raise ValueError(f"reference returned shape {chunks.shape} for one observation; expected {expected}.")
    executed = chunks[:, teacher.layout.executed_steps(chunks.shape[1]), :dim]
    return torch.tensor(executed, dtype=torch.float32, device=device), given.count


def _compare(
    name: str, teacher: Teacher, batch: Batch, samples: Actions, decoded: Actions, actions: Actions
) -> Check:
    """``samples`` are in teacher units. ``decoded`` and the other's ``actions`` are in the environment's."""
    # Decoding may stretch and shift, so it is asked where x = 0 lies, and how far a unit of x goes.
    zero = samples.new_zeros(len(samples), *teacher.x_shape)
    with teacher.frozen():
        centre, further = (teacher.executed(zero + x, batch) for x in (0.0, 0.5))
    size = teacher.scale.abs() * ((further - centre).abs().amax((0, 1)) + (samples - centre).abs())
    rounding = 4 * torch.finfo(torch.float32).eps * decoded.abs()
    gaps = ((decoded - actions).abs() - rounding).clamp_min(0)
    errors, flips = (gaps / size.where(size > 0, 1e-6)).nan_to_num(torch.inf), []
    moving = torch.ones(teacher.layout.dim, dtype=torch.bool, device=samples.device)
    for command in teacher.layout.commands:
        moving[command.index] = False
        ours, theirs = decoded[..., command.index] >= command.threshold, actions[..., command.index]
        differs = ours != (theirs >= command.threshold)
        if ((theirs == command.on) | (theirs == command.off)).all():  # it may have thresholded them itself
            differs = min(differs, ours != (theirs == command.on), key=lambda each: int(each.sum()))
        flips.append(differs)
    error = errors[..., moving].square().mean().sqrt().item() if moving.any() else 0.0
    share = torch.stack(flips).float().mean().item() if flips else 0.0
    precise = _TOLERANCE if samples.device.type == "cpu" else _GPU_TOLERANCE
    return Check(name, error, share, precise if teacher.is_precise else _COARSE_TOLERANCE)
