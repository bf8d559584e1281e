"""What readouts are fitted to: the statistics of a bank's samples."""

from __future__ import annotations

from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor

from gar_gym.distillation.bank import Bank, Shard
from gar_gym.distributions import Coordinates

SHRINKAGE = 0.05


def find_coordinates(bank: Bank) -> Coordinates:
    """A coordinate is constant if its scale is zero, or if it never varies beyond float32 rounding."""
    low, high = torch.full(bank.layout.shape, torch.inf), torch.full(bank.layout.shape, -torch.inf)
    for shard in bank:
        low, high = low.minimum(shard.samples.amin((0, 1))), high.maximum(shard.samples.amax((0, 1)))
    middle = (low + high) / 2
    return Coordinates(bank.layout, (high - low <= 4e-6 + 1e-6 * middle.abs()) | (shard.scale == 0), middle)


def gather(
    bank: Bank, summarize: Callable[[Shard], dict[str, Tensor]], device: torch.device
) -> dict[str, Tensor]:
    """Each context's ``features``, ``one_step``, ``split`` and summaries, reading one shard at a time."""
    columns: dict[str, Tensor] = {}
    first = 0
    for shard in bank:
        parts = {
            "features": shard.features,
            "one_step": shard.one_step,
            "split": shard.split,
            **summarize(shard),
        }
        for name, part in parts.items():
            if name not in columns:
                columns[name] = part.new_empty(len(bank), *part.shape[1:], device=device)
            columns[name][first : first + len(part)] = part
        first += len(shard.split)
    return columns


def regularized_covariance(samples: Float[Tensor, "contexts samples d"]) -> Float[Tensor, "contexts d d"]:
    """``0.95 Ŝ + 0.05 diag Ŝ``, with eigenvalues floored at ``max(1e-5 · mean diag Ŝ, 1e-10)``."""
    centred = samples.double() - samples.double().mean(1, keepdim=True)
    covariance = centred.mT @ centred / samples.shape[1]
    variance = covariance.diagonal(dim1=1, dim2=2).clone()
    covariance.mul_(1 - SHRINKAGE).diagonal(dim1=1, dim2=2).copy_(variance)
    floor = (1e-5 * variance.mean(1, keepdim=True)).clamp_min(1e-10)
    # Shrinkage already keeps every eigenvalue above SHRINKAGE times the smallest variance.
    low = (SHRINKAGE * variance < floor).any(1)
    if low.any():
        values, vectors = torch.linalg.eigh(covariance[low])
        covariance[low] = vectors * values.maximum(floor[low])[:, None] @ vectors.mT
    return covariance.float()
