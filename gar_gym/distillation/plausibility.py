"""Refusing a teacher, or a fit, whose spread no robot could mean."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from gar_gym.distillation.bank import Bank
from gar_gym.distillation.contexts import Split
from gar_gym.readouts import Readouts
from gar_gym.teachers import Teacher
from gar_gym.teachers.observations import Batch, batch_size

_DRAWS = 8
# Normalised actions vary less at one observation than the unit noise does.
_WIDEST = 2.0
# How many times the teacher's own range a fit may stray, at the median context and at one in ten.
_MEDIAN_STRAY, _RARE_STRAY = 2.0, 6.0
_ADVICE = "Check noise_at and the sign of velocity, or the scheduler; scale; and the observations' units."


def require_plausible_teacher(
    teacher: Teacher, batch: Batch, extent: Float[np.ndarray, " dim"] | None, max_rows: int | None
) -> None:
    """``extent`` is each channel's range in the demonstrations or the environment, if known."""
    shape, dim = (batch_size(batch), _DRAWS, *teacher.noise_shape), teacher.layout.dim
    noise = torch.from_numpy(np.random.default_rng(0).standard_normal(shape, np.float32))
    condition = teacher.condition(batch)
    x = teacher.sample(batch, noise, condition, max_rows).cpu()
    moving = np.setdiff1d(np.arange(dim), [command.index for command in teacher.layout.commands])
    sd = (x * teacher.scale.cpu()).var(1).mean(1).sqrt().median(0).values.numpy()
    for channel in moving if extent is not None else ():
        if extent is not None and sd[channel] > extent[channel] >= extent[moving].max() / 2 > 0:
            raise ValueError(
                f"The teacher's actions are absurd: at one observation, channel {channel} has a standard "
                f"deviation of {sd[channel]:,.4g}, and the robot's whole range there is "
                f"{extent[channel]:,.4g}. {_ADVICE}"
            )
    if teacher.decode is not None or not len(moving):  # x is then in no known unit
        return
    if (widening := _sd(x[..., moving])) > _WIDEST:
        message = (
            f"The teacher's sampler makes its noise {widening:.3g} times wider, to a standard deviation of "
            f"{sd[moving].max():,.3g} at one observation"
        )
        # One whole step from the noise ends at the mean, whatever that noise was.
        if teacher.sampler.is_flow:
            ends = noise + teacher.field(batch, noise, 0.0, condition).cpu()
            if _sd(ends[:, :, teacher.layout.executed_steps(ends.shape[2]), moving]) > 0.25:
                raise ValueError(f"{message}, and its velocity does not lead away from the noise. {_ADVICE}")
        if extent is None:
            warnings.warn(
                f"{message}. If its actions are normalised, that is absurd. {_ADVICE}", stacklevel=4
            )


@torch.no_grad()
def require_plausible_fit(readouts: Readouts, banks: Sequence[Bank]) -> None:
    """At the tuning contexts, it must not stray far beyond all that the teacher does at any of them."""
    if not readouts.coordinates.size:
        return
    strays, seen, rounding = [], [], 0.0
    for shard in (shard for bank in banks for shard in bank.shards(Split.TUNING)):
        gaussian, samples = (
            readouts(shard.features, shard.one_step)[0],
            readouts.coordinates.motion(shard.samples),
        )
        strays.append(((gaussian.loc - samples.mean(1)).square() + gaussian.variance()).mean(1).sqrt())
        offsets = readouts.coordinates.motion(shard.offset / shard.scale)
        rounding = max(rounding, torch.finfo(torch.float32).eps * float(offsets.abs().max()))
        seen.append(samples[:, [0, -1]].flatten(0, 1))
    seen.append(readouts.coordinates.motion(next(banks[0].shards(Split.FITTING)).samples[:, 0]))
    low, high = np.percentile(torch.cat(seen).numpy(), [10, 90], axis=0)
    stray, rare = np.percentile(torch.cat(strays).numpy(), [50, 90], method="lower")
    extent = float(np.sqrt(np.square(high - low).mean()))
    if not max(stray / _MEDIAN_STRAY, rare / _RARE_STRAY) <= extent + 1e-3 + rounding:
        unit = float(shard.scale.abs().max())
        raise ValueError(
            f"The fit is absurd: at held-out contexts its chunks lie up to {unit * rare:,.3g} from the "
            f"teacher's mean, and the teacher's own span only {unit * extent:,.3g}. Look for corrupt "
            "observations or other units, and give it more contexts; the paper's recipe needs hundreds."
        )


def _sd(samples: Float[Tensor, "contexts draws execute channels"]) -> float:
    return float(samples.var(1).mean((1, 2)).sqrt().median())
