"""The paper's readouts: affine mean and commands at each position, and a pooled covariance."""

from __future__ import annotations

import math

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional

from gar_gym.distributions import Commands, Coordinates, DiagonalGaussian, FullGaussian, Gaussian
from gar_gym.readouts.correlations import ChainGrid

HIDDEN_UNITS = 128
_SOFTPLUS_OF_ONE = math.log(math.e - 1)


class PositionAffine(nn.Module):
    """``W u_h + w_h``: weights shared by the positions, and a bias for each."""

    def __init__(self, features: int, positions: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(features, outputs))
        self.bias = nn.Parameter(torch.zeros(positions, outputs))

    def forward(
        self, features: Float[Tensor, "... execute features"]
    ) -> Float[Tensor, "... execute outputs"]:
        return features @ self.weight + self.bias


class PooledCovariance(nn.Module):
    """One GELU layer from pooled features to a covariance."""

    places: Tensor

    def __init__(self, features: int, coordinates: Coordinates, kind: str) -> None:
        super().__init__()
        size = self.size = coordinates.size
        self.kind, self.grid = kind if size else "diagonal", ChainGrid(coordinates.free)
        extra = {"diagonal": 0, "full": size * (size - 1) // 2, "markov": self.grid.inputs}[self.kind]
        self.hidden = nn.Linear(features, HIDDEN_UNITS)
        self.weight = nn.Parameter(torch.zeros(size + extra, HIDDEN_UNITS))
        self.bias = nn.Parameter(torch.cat([torch.full((size,), _SOFTPLUS_OF_ONE), torch.zeros(extra)]))
        if kind == "full":
            rows, columns = torch.tril_indices(size, size, offset=-1)
            places = torch.cat([torch.arange(size) * (size + 1), rows * size + columns])
            self.register_buffer("places", places, persistent=False)

    def forward(
        self, pooled: Float[Tensor, "... features"], loc: Float[Tensor, "... d"], unit: Float[Tensor, " d"]
    ) -> Gaussian:
        """A Gaussian about ``loc`` whose standard deviations start out at ``unit``."""
        raw = functional.linear(functional.gelu(self.hidden(pooled)), self.weight, self.bias)
        if self.kind == "diagonal":
            return DiagonalGaussian(loc, unit * (functional.softplus(raw) + 1e-4))
        diagonal, rest = raw.split_with_sizes([self.size, raw.shape[-1] - self.size], -1)
        diagonal = functional.softplus(diagonal) + 1e-4
        if self.kind == "markov":
            return self.grid.gaussian(loc, unit * diagonal, rest)
        # A row's entries add up to its variance, so each starts out correspondingly small.
        entries = torch.cat([diagonal, rest / math.sqrt(self.size)], dim=-1)
        factor = raw.new_zeros(*raw.shape[:-1], self.size**2).index_copy_(-1, self.places, entries)
        return FullGaussian(loc, unit.unsqueeze(-1) * factor.view(*raw.shape[:-1], self.size, self.size))


class PaperNetwork(nn.Module):
    """Standardised features and the one-step prediction, to a Gaussian in teacher units and commands."""

    COVARIANCES = ("diagonal", "full", "markov")
    spread: Float[Tensor, " d"]

    def __init__(self, coordinates: Coordinates, features: int, covariance: str) -> None:
        super().__init__()
        layout = coordinates.layout
        self.mean = PositionAffine(features, layout.execute, layout.dim)
        self.commands = PositionAffine(features, layout.execute, len(layout.commands))
        self.covariance = PooledCovariance(features, coordinates, covariance)
        self.register_buffer("spread", torch.ones(coordinates.size))
        self.input_size = features

    def inputs(self, features: Float[Tensor, "... execute features"]) -> Float[Tensor, "... features"]:
        return features.mean(-2)

    def forward(
        self,
        features: Float[Tensor, "... execute features"],
        one_step: Float[Tensor, "... execute dim"],
        coordinates: Coordinates,
    ) -> tuple[Gaussian, Commands]:
        loc = coordinates.motion(one_step + self.mean(features))
        gaussian = self.covariance(self.inputs(features), loc, self.spread)
        return gaussian, Commands(self.commands(features))
