"""The paper's readouts: affine mean and commands at each position, and a pooled covariance."""

from __future__ import annotations

import math

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional

from gar_gym.distributions import Commands, Coordinates, DiagonalGaussian, FullGaussian, Gaussian
from gar_gym.modules import LeanModule

HIDDEN_UNITS = 128
_SOFTPLUS_OF_ONE = math.log(math.e - 1)


class PositionAffine(LeanModule):
    """``W u_h + w_h``: weights shared by the positions, and a bias for each."""

    def __init__(self, features: int, positions: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(features, outputs))
        self.bias = nn.Parameter(torch.zeros(positions, outputs))

    def forward(
        self, features: Float[Tensor, "... execute features"]
    ) -> Float[Tensor, "... execute outputs"]:
        return features @ self.weight + self.bias


class PooledCovariance(LeanModule):
    """One GELU layer from pooled features to a factor of the covariance, scaled to about 1."""

    places: Tensor

    def __init__(self, features: int, size: int, full: bool) -> None:
        super().__init__()
        self.size, self.full = size, full
        outputs = size * size if full else size
        self.hidden = nn.Linear(features, HIDDEN_UNITS)
        self.weight = nn.Parameter(torch.zeros(size * (size + 1) // 2 if full else size, HIDDEN_UNITS))
        self.bias = nn.Parameter(torch.zeros(len(self.weight)))
        self.bias.data[:size] = _SOFTPLUS_OF_ONE
        if full:
            rows, columns = torch.tril_indices(size, size, offset=-1)
            places = torch.cat([torch.arange(0, outputs, size + 1), rows * size + columns])
            self.register_buffer("places", places, persistent=False)

    def forward(
        self, pooled: Float[Tensor, "... features"]
    ) -> Float[Tensor, "... d"] | Float[Tensor, "... d d"]:
        """Standard deviations, or a Cholesky factor."""
        raw = functional.linear(functional.gelu(self.hidden.forward(pooled)), self.weight, self.bias)
        if not self.full:
            return functional.softplus(raw) + 1e-4
        diagonal, below = raw.tensor_split([self.size], dim=-1)
        # A row's entries add up to its variance, so each starts out correspondingly small.
        entries = torch.cat(
            [functional.softplus(diagonal) + 1e-4, below / math.sqrt(max(self.size, 1))], dim=-1
        )
        factor = raw.new_zeros(*raw.shape[:-1], self.size**2).index_copy(-1, self.places, entries)
        return factor.unflatten(-1, (self.size, self.size))


class PaperNetwork(LeanModule):
    """Standardised features and the one-step prediction, to a Gaussian in teacher units and commands."""

    COVARIANCES = ("diagonal", "full")
    spread: Float[Tensor, " d"]

    def __init__(self, coordinates: Coordinates, features: int, covariance: str) -> None:
        super().__init__()
        layout = coordinates.layout
        self.mean = PositionAffine(features, layout.execute, layout.dim)
        self.commands = PositionAffine(features, layout.execute, len(layout.commands))
        self.covariance = PooledCovariance(features, coordinates.size, covariance == "full")
        self.register_buffer("spread", torch.ones(coordinates.size))

    def forward(
        self,
        features: Float[Tensor, "... execute features"],
        one_step: Float[Tensor, "... execute dim"],
        coordinates: Coordinates,
    ) -> tuple[Gaussian, Commands]:
        loc = coordinates.motion(one_step + self.mean.forward(features))
        factor, commands = (
            self.covariance.forward(features.mean(-2)),
            Commands(self.commands.forward(features)),
        )
        if factor.ndim > loc.ndim:
            return FullGaussian(loc, self.spread[:, None] * factor), commands
        return DiagonalGaussian(loc, self.spread * factor), commands
