"""The default readouts: the paper's affine mean, plus an MLP that sees all positions at once."""

from __future__ import annotations

import math
from itertools import pairwise

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional

from gar_gym.distributions import Commands, Coordinates, DiagonalGaussian, FullGaussian, Gaussian
from gar_gym.readouts.correlations import ChainGrid, unit_rows
from gar_gym.readouts.paper import PositionAffine

COMPONENTS = 320
HIDDEN_UNITS = 384
HIDDEN_LAYERS = 2


class ResidualNetwork(nn.Module):
    """Standardised features and the teacher's prediction, to a Gaussian in teacher units and commands.

    The MLP reads the features' principal components. For each coordinate it gives a *location* (a motion's
    mean, a command's latent mean) and a *spread* (a standard deviation, a command's tendency to hold).
    Inputs and spreads are clamped to the fitting range, so unfamiliar states cannot make them explode.
    """

    COVARIANCES = ("markov", "diagonal", "full")
    components: Float[Tensor, "execute*features components"]
    input_limit: Float[Tensor, " components"]
    location_unit: Float[Tensor, "execute dim"]
    spread_unit: Float[Tensor, "execute dim"]
    spread_limit: Float[Tensor, "execute dim"]
    below: Float[Tensor, "d d"]

    def __init__(
        self, coordinates: Coordinates, features: int, covariance: str, other_inputs: int = 0
    ) -> None:
        super().__init__()
        shape, size = coordinates.layout.shape, coordinates.size
        self.covariance = covariance if size else "diagonal"
        self.grid = ChainGrid(coordinates.free)
        correlations = {"diagonal": 0, "markov": self.grid.inputs, "full": size**2}[self.covariance]
        self._sizes = [math.prod(shape), math.prod(shape), correlations]

        inputs = self.input_size = min(COMPONENTS, shape[0] * features)
        widths = [inputs + other_inputs, *[HIDDEN_UNITS] * HIDDEN_LAYERS, sum(self._sizes)]
        self.affine = PositionAffine(features, *shape)
        self.mlp = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(widths))
        for parameter in self.mlp[-1].parameters():
            nn.init.zeros_(parameter)
        self.register_buffer("components", torch.zeros(shape[0] * features, inputs))
        self.register_buffer("input_limit", torch.ones(inputs))
        for name in ("location_unit", "spread_unit", "spread_limit"):
            self.register_buffer(name, torch.ones(shape))
        if self.covariance == "full":
            self.register_buffer("below", torch.ones(size, size).tril(-1) / math.sqrt(size), persistent=False)

    def inputs(self, features: Float[Tensor, "... execute features"]) -> Float[Tensor, "... components"]:
        limit = self.input_limit
        return (features.flatten(-2) @ self.components).clamp(-limit, limit)

    def heads(
        self, inputs: Float[Tensor, "... components"], base: Float[Tensor, "... execute dim"]
    ) -> tuple[Float[Tensor, "... execute dim"], Float[Tensor, "... execute dim"], Tensor]:
        """Each coordinate's location and spread, and the outputs that correlate the motion."""
        hidden, (*hidden_layers, last) = inputs, self.mlp
        for layer in hidden_layers:
            hidden = functional.silu(layer(hidden))
        shift, log_spread, rest = last(hidden).split_with_sizes(self._sizes, -1)
        shift, log_spread = shift.view_as(base), log_spread.view_as(base)
        spread = (self.spread_unit * log_spread.clamp(-12, 12).exp()).minimum(self.spread_limit)
        return torch.addcmul(base, self.location_unit, shift), spread, rest

    def gaussian(self, loc: Float[Tensor, "... d"], sd: Float[Tensor, "... d"], rest: Tensor) -> Gaussian:
        if self.covariance == "markov":
            return self.grid.gaussian(loc, sd, rest)
        if self.covariance == "full":
            correlation = unit_rows(
                torch.eye(sd.shape[-1]).to(sd) + self.below * rest.unflatten(-1, self.below.shape)
            )
            return FullGaussian(loc, sd.unsqueeze(-1) * correlation)
        return DiagonalGaussian(loc, sd)

    @staticmethod
    def commands(location: Tensor, spread: Tensor, coordinates: Coordinates) -> Commands:
        if not coordinates.layout.commands:
            return Commands(location[..., :0])
        eta = coordinates.commands(location)
        return Commands(eta, eta + coordinates.commands(spread))

    def forward(
        self,
        features: Float[Tensor, "... execute features"],
        one_step: Float[Tensor, "... execute dim"],
        coordinates: Coordinates,
    ) -> tuple[Gaussian, Commands]:
        location, spread, rest = self.heads(self.inputs(features), one_step + self.affine(features))
        gaussian = self.gaussian(coordinates.motion(location), coordinates.motion(spread), rest)
        return gaussian, self.commands(location, spread, coordinates)
