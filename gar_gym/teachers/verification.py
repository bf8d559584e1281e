"""Checking that a teacher computes what its model does."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from jaxtyping import Float
from torch import Tensor

from gar_gym.teachers.flow import FlowTeacher, require_teacher
from gar_gym.teachers.observations import Batch, batch_size, take, to_tensors
from gar_gym.teachers.vla.base import VLATeacher

# For float32 and for anything coarser.
_TOLERANCE, _COARSE_TOLERANCE = 1e-3, 0.04
_DRAWS = 2
INSTRUCTIONS = "open the drawer", "put both the alphabet soup and the tomato sauce in the basket"


@dataclass(frozen=True)
class Check:
    """How two computations of the same actions differ.

    Attributes:
        error: The RMS, over the motion, of each difference divided by ``0.5 + |x|``, in the flow's units.
        flips: The share of commands that differ.
    """

    name: str
    error: float
    flips: float
    tolerance: float

    @property
    def passed(self) -> bool:
        # A command that sits on its threshold may go either way.
        return self.error <= self.tolerance and self.flips <= 0.05 + 2.5 * self.tolerance


def verify(teacher: FlowTeacher, observations: Any = None, seed: int = 0) -> list[Check]:
    """Compare a batch of contexts and draws, from the same noise, with each context on its own.

    A published model is also compared with its own inference call, decoding included.

    Args:
        observations: A few, as one batch. By default two are made up.
    """
    require_teacher(teacher)
    rng = np.random.default_rng(seed)
    if observations is None:
        observations = [made_up(teacher.reader.space, text, rng) for text in INSTRUCTIONS]
    batch, _ = teacher.reader.read(observations)
    shape = teacher.own_noise_shape if isinstance(teacher, VLATeacher) else teacher.noise_shape
    noise = torch.from_numpy(rng.standard_normal((batch_size(batch), _DRAWS, *shape), np.float32))
    ours = noise[:, :, : teacher.layout.horizon]
    together = teacher.sample(batch, ours)[:, -1]
    alone = [(take(batch, np.array([row])), row) for row in range(len(noise))]
    singly = torch.cat([teacher.sample(context, ours[row, None, -1:])[:, 0] for context, row in alone])
    scale, offset = teacher.units(batch)
    checks = [_compare("batched against single", teacher, together, offset + scale * singly, batch)]
    if isinstance(teacher, VLATeacher):
        device = teacher.device
        with teacher.frozen():
            own = [
                teacher.own_inference(to_tensors(context, device, torch.float32), noise[row, -1:].to(device))
                for context, row in alone
            ]
        theirs = torch.cat(own)[:, : teacher.layout.execute].to(together)
        checks.append(_compare("against the model's own inference", teacher, together, theirs, batch))
    return checks


def require_verified(checks: list[Check]) -> None:
    for check in checks:
        if not check.passed:
            raise ValueError(
                f'The teacher failed the check "{check.name}": its actions differ by {check.error:.2%} '
                f"(at most {check.tolerance:.1%} is rounding), and {check.flips:.0%} of its commands. "
                "A policy distilled from it would not be this model's."
            )


def _compare(
    name: str,
    teacher: FlowTeacher,
    samples: Float[Tensor, "contexts execute dim"],
    actions: Float[Tensor, "contexts execute dim"],
    batch: Batch,
) -> Check:
    """``samples`` are in teacher units, and ``actions`` in the environment's."""
    scale, offset = teacher.units(batch)
    decoded, flips = offset + scale * samples, []
    # Decoding may stretch and shift, so it is asked where x = 0 lies, and how far a unit of x goes.
    zero = samples.new_zeros(len(samples), *teacher.noise_shape)
    with teacher.frozen():
        centre, further = (teacher.executed(zero + x, batch) for x in (0.0, 0.5))
    size = scale.abs() * ((further - centre).abs().amax((0, 1)) + (samples - centre).abs())
    rounding = 4 * torch.finfo(torch.float32).eps * decoded.abs()
    errors = ((decoded - actions).abs() - rounding).clamp_min(0) / size.clamp_min(1e-6)
    moving = torch.ones(teacher.layout.dim, dtype=torch.bool, device=samples.device)
    for command in teacher.layout.commands:
        moving[command.index] = False
        ours, theirs = (each[..., command.index] >= command.threshold for each in (decoded, actions))
        flips.append(ours != theirs)
    error = errors[..., moving].square().mean().sqrt() if moving.any() else torch.zeros(())
    share = torch.stack(flips).float().mean().item() if flips else 0.0
    return Check(name, error.item(), share, _TOLERANCE if teacher.is_precise else _COARSE_TOLERANCE)


def made_up(space: gym.Space, text: str, rng: np.random.Generator) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: made_up(part, text, rng) for key, part in space.items()}
    if space.shape is None:
        return text
    values = rng.uniform(0.05, 0.5, space.shape)
    return (510 * values if space.dtype == np.uint8 else values).astype(space.dtype)
