"""Turning unconstrained network outputs into correlated Gaussians."""

from __future__ import annotations

import math

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn
from torch.nn import functional

from gar_gym.distributions import MarkovGaussian

# Partial correlations up to tanh(4) = 0.9993: any more, and float32 could not invert the chain.
_MAX_MEMORY = 4.0


class ChainGrid(nn.Module):
    """The motion as a grid ``[steps, channels]``. A constant cell in it is cut off from all others."""

    lagged: Float[Tensor, "steps channels 2"]
    coupled: Float[Tensor, "#steps channels channels"]
    identity: Float[Tensor, "channels channels"]
    cells: Tensor | None

    def __init__(self, free: Bool[Tensor, "execute dim"]) -> None:
        super().__init__()
        grid = free[:, free.any(0)]
        self.shape = steps, channels = grid.shape
        self.inputs = 2 * steps * channels + channels**2
        earlier = functional.pad(grid, (0, 0, 2, 0))
        one_back = grid & earlier[1 : steps + 1]
        present = grid[:1] if grid.all() else grid
        for name, tensor in {
            "lagged": torch.stack([one_back, one_back & earlier[:steps]], -1).float(),
            "coupled": (present[:, :, None] & present[:, None]).tril(-1) / math.sqrt(max(channels, 1)),
            "identity": torch.eye(channels),
            "cells": None if grid.all() else grid.flatten().nonzero()[:, 0],
        }.items():
            self.register_buffer(name, tensor, persistent=False)

    def gaussian(
        self,
        loc: Float[Tensor, "*batch d"],
        scale: Float[Tensor, "*batch d"],
        raw: Float[Tensor, "*batch inputs"],
    ) -> MarkovGaussian:
        """Any ``raw``, of size ``self.inputs``, gives a valid chain; zeros give independent coordinates."""
        (steps, channels), leading = self.shape, raw.shape[:-1]
        memory, below = raw.split_with_sizes([2 * steps * channels, channels**2], -1)
        memory, below = memory.view(*leading, steps, channels, 2), below.view(*leading, 1, channels, channels)
        mixing = unit_rows(torch.addcmul(self.identity, below, self.coupled))
        return MarkovGaussian(
            loc, scale, memory.clamp(-_MAX_MEMORY, _MAX_MEMORY) * self.lagged, mixing, self.cells
        )


def unit_rows(factor: Float[Tensor, "... n n"]) -> Float[Tensor, "... n n"]:
    """Make a Cholesky factor that of a correlation matrix."""
    return factor / torch.linalg.vector_norm(factor, dim=-1, keepdim=True)
