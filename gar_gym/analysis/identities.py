"""Moments read off the velocity field. They are exact where the teacher's target is Gaussian.

They are those of the continuous flow, in the model's own ``x``; a few Euler steps give a narrower sampler.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from gar_gym.analysis.sampling import Contexts, percentiles
from gar_gym.analysis.sliced import symmetric_root
from gar_gym.teachers import Teacher
from gar_gym.teachers.observations import Batch
from gar_gym.teachers.teacher import require_teacher
from gar_gym.teachers.verification import require_verified
from gar_wrappers.layout import whole_number
from gar_wrappers.nests import map_leaves

_STEP = 0.25  # of the central differences; the Gaussian's field is linear, so any would do


def field_mean(
    teacher: Teacher, observation: Any, noise: Tensor | None = None
) -> Float[Tensor, "horizon noise_dim"]:
    """``μ = ε + v(c, ε, 0)``, for any target. ``noise`` is ``ε``, by default zero."""
    require_flow(teacher)
    batch = teacher.reader.read_one(observation)
    require_verified(teacher, batch)
    noise = (torch.zeros(teacher.x_shape) if noise is None else noise).to(teacher.device, torch.float32)
    return noise + teacher.field(batch, noise[None, None], 0.0)[0, 0]


def field_variance(teacher: Teacher, observation: Any, t: float = 0.5) -> Float[Tensor, "horizon noise_dim"]:
    """Every variance from one more query, if the covariance is diagonal.

    ``σ² = (1-t)(1 + (1-t)α) / (t(1 - tα))``, where ``α = (v - μ) / (x - tμ)``. A field that no Gaussian has
    can give a negative answer.
    """
    batch, mean = teacher.reader.read_one(observation), field_mean(teacher, observation)
    away = 1 - _require_between(t)  # one standard deviation of the noise, so never zero
    slope = (teacher.field(batch, (t * mean + away)[None, None], t)[0, 0] - mean) / away
    return (1 - t) * (1 + (1 - t) * slope) / (t * (1 - t * slope))


def field_covariance(teacher: Teacher, observation: Any, t: float = 0.5) -> Float[Tensor, "size size"]:
    """``Σ = ((1-t)/t) (I - tA)⁻¹ (I + (1-t)A)``; the Jacobian ``A`` takes two queries a coordinate."""
    batch, mean = teacher.reader.read_one(observation), field_mean(teacher, observation)
    identity = torch.eye(mean.numel()).to(mean)
    queries = _require_between(t) * mean + _STEP * torch.cat([identity, -identity]).view(-1, *mean.shape)
    ahead, behind = teacher.field(batch, queries[None], t)[0].flatten(1).double().chunk(2)
    jacobian = (ahead - behind).T / (2 * _STEP)
    covariance = (1 - t) / t * torch.linalg.solve(identity - t * jacobian, identity + (1 - t) * jacobian)
    return ((covariance + covariance.T) / 2).float()


def flow_identities(
    teacher: Teacher,
    observations: Any,
    *,
    contexts: int = 32,
    samples: int = 256,
    t: float = 0.5,
    episodes: Any = None,
    seed: int = 0,
    progress: bool = True,
) -> dict[str, Any]:
    """Each identity's moments against those of the teacher's samples, on the executed continuous coordinates.

    Errors are percentages of the sampled mean's norm, as percentiles 25, 50, 75 and 90 over contexts.
    ``negative`` is the percentage of variances that came out below zero, and were taken as zero.
    """
    require_flow(teacher)
    chosen = Contexts(teacher, observations, contexts, episodes=episodes, seed=seed)
    commands = [command.index for command in teacher.layout.commands]
    motion = [channel for channel in range(teacher.layout.dim) if channel not in commands]
    if not motion:
        raise ValueError("This teacher has only commands, so no moments to read.")
    errors, negative, samples = [], [], whole_number("samples", samples, minimum=2)
    for row, batch in chosen.each("Querying the field", progress):
        observation = _only(batch)
        spread, mean = torch.std_mean(chosen.samples(row, batch, samples)[..., motion], 0)
        field, full = field_mean(teacher, observation), field_covariance(teacher, observation, t)
        diagonal = field_variance(teacher, observation, t)
        # Each column of a root goes through the decoding, which may reorder, mix or stretch.
        roots = diagonal.clamp_min(0).sqrt().flatten().diag(), symmetric_root(full).float()
        points = field + torch.cat([roots[0][:1] * 0, *roots]).view(-1, *field.shape)
        decoded = teacher.executed(points, batch, np.zeros(len(points), int))[..., motion]
        gaps = [decoded[0] - mean, *(end.norm(dim=0) - spread for end in (decoded[1:] - decoded[0]).chunk(2))]
        errors.append([(100 * gap.norm() / mean.norm()).item() for gap in gaps])
        variances = torch.stack([diagonal, full.diagonal().view(field.shape)])
        executed = variances[:, teacher.layout.executed_steps(len(field)), motion]
        negative.append((100.0 * (executed < 0)).mean((1, 2)).tolist())
    names = "mean, at t = 0", "SD, from one query", "SD, from the Jacobian"
    shares = None, *torch.tensor(negative).mean(0).tolist()
    rows = [
        {"identity": name, "error": percentiles(error), "negative": share}
        for name, error, share in zip(names, zip(*errors, strict=True), shares, strict=True)
    ]
    return {"contexts": len(chosen), "t": t, "rows": rows}


def require_flow(teacher: Teacher) -> None:
    require_teacher(teacher)
    if not teacher.sampler.is_flow:
        raise ValueError(
            "The identities read moments off a flow's velocity, so they mean nothing for this teacher's "
            f"{type(teacher.sampler).__name__}. The other analyses apply to it."
        )


def _only(batch: Batch) -> Any:
    return map_leaves(lambda part: part[0], batch)


def _require_between(t: float) -> float:
    if not 0 < t < 1:
        raise ValueError(f"The field shows a variance only for 0 < t < 1, got {t}.")
    return t
