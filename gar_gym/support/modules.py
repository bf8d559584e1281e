"""Building blocks for networks that run at every decision."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import torch
from jaxtyping import Float
from torch import Tensor, nn


def mlp(widths: Sequence[int], activation: type[nn.Module] = nn.SiLU) -> nn.Sequential:
    """Linear layers of these widths, from input to output, which start out giving zero."""
    layers = [nn.Linear(*pair) for pair in pairwise(widths)]
    for parameter in layers[-1].parameters():
        nn.init.zeros_(parameter)
    return nn.Sequential(*(part for layer in layers[:-1] for part in (layer, activation())), layers[-1])


class Standardizer(nn.Module):
    """Fixed statistics for a network's inputs. ``calibrate`` takes them from a sample."""

    mean: Tensor
    spread: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("spread", torch.ones(size))

    def calibrate(self, rows: Float[Tensor, "rows size"]) -> None:
        if rows.shape[-1]:
            self.mean.copy_(rows.mean(0))
            self.spread.copy_(self._floored(rows.std(0, correction=0)))

    def forward(self, rows: Float[Tensor, "... size"]) -> Float[Tensor, "... size"]:
        return (rows - self.mean) / self.spread

    def _floored(self, spread: Tensor) -> Tensor:
        """Rounding noise in a nearly constant input must not be magnified."""
        return spread.clamp_min(1e-3 * spread.max()).where(spread > 0, 1.0)
