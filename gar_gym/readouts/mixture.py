"""The readouts of the narrow components: each reads a pass that starts from its own fixed noise."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from gar_gym.distributions import Commands, Coordinates, SharedGaussian
from gar_gym.distributions.mixture import edges_of
from gar_gym.readouts.residual import ResidualNetwork

# The broad component gives other people's chunks a likelihood, and that of zero noise is the mode.
BROAD_WEIGHT, NOISELESS_WEIGHT = 0.01, 0.005


class Mixture(nn.Module):
    """Maps a pass and its noise to a narrow Gaussian around the chunk that the teacher makes of that noise.

    It is fitted on continuous noise, so that the fixed noises and their temperature are free afterwards.

    Args:
        features: The width of one pass's.
        components: How many fixed noises there are, beside zero.
        times: Of the passes.
        cues: How many numbers describe a noise to the network.

    Attributes:
        starts, cues: At temperature 1, for each component, from the broad one. The first two are zero.
        cue_slope: What the principal components owe to the noise alone.
        skip: The part of the mean that is linear in the network's inputs.
        narrowness: How many times wider than a component the teacher's noise is, typically.
    """

    feature_mean: Float[Tensor, "execute features"]
    feature_gain: Float[Tensor, " features"]
    starts: Float[Tensor, "components passes horizon noise_dim"]
    cues: Float[Tensor, "components cues"]
    weights: Float[Tensor, " components"]
    edges: Float[Tensor, " components-1"]
    temperature: Float[Tensor, ""]
    narrowness: Float[Tensor, ""]
    cue_slope: Float[Tensor, "cues principal"]
    skip: Float[Tensor, "inputs execute*dim"]
    correlation_tril: Float[Tensor, "d d"]

    def __init__(
        self,
        coordinates: Coordinates,
        features: int,
        x_shape: Sequence[int],
        components: int,
        times: Sequence[float],
        cues: int,
    ) -> None:
        super().__init__()
        self.times, shape, features = tuple(times), coordinates.layout.shape, features * len(times)
        self.architecture = {"components": components, "times": list(times), "cues": cues}
        self.network = network = ResidualNetwork(coordinates, features, "diagonal", other_inputs=cues)
        self.input_size = network.input_size + cues
        rest = (1 - BROAD_WEIGHT - NOISELESS_WEIGHT) / components
        weights = torch.tensor([BROAD_WEIGHT, NOISELESS_WEIGHT, *[rest] * components])
        for name, tensor in {
            "feature_mean": torch.zeros(shape[0], features),
            "feature_gain": torch.ones(features),
            "starts": torch.zeros(len(weights), len(times), *x_shape),
            "cues": torch.zeros(len(weights), cues),
            "weights": weights,
            "edges": edges_of(weights),
            "temperature": torch.ones(()),
            "narrowness": torch.ones(()),
            "cue_slope": torch.zeros(cues, network.input_size),
            "skip": torch.zeros(self.input_size, math.prod(shape)),
            "correlation_tril": torch.eye(coordinates.size),
        }.items():
            self.register_buffer(name, tensor)

    def starts_of(self, component: Int[Tensor, "..."]) -> Float[Tensor, "... passes horizon noise_dim"]:
        return self.temperature * self.starts[component]

    def cues_of(self, component: Int[Tensor, "..."]) -> Float[Tensor, "... cues"]:
        return self.temperature * torch.embedding(self.cues, component)

    def prepare(
        self,
        features: Float[Tensor, "... execute features"],
        end: Float[Tensor, "... execute dim"],
        cues: Float[Tensor, "... cues"],
    ) -> tuple[Float[Tensor, "... inputs"], Float[Tensor, "... execute dim"]]:
        """The network's inputs, and the linear guess that it corrects."""
        features = (features - self.feature_mean) * self.feature_gain
        inputs = torch.cat([self.network.inputs(features) - cues @ self.cue_slope, cues], -1)
        return inputs, end + self.network.affine(features) + (inputs @ self.skip).view_as(end)

    def forward(
        self, inputs: Float[Tensor, "... inputs"], base: Tensor, coordinates: Coordinates
    ) -> tuple[SharedGaussian, Commands]:
        location, spread, _ = self.network.heads(inputs, base)
        loc, sd = coordinates.motion(location), coordinates.motion(spread)
        commands = self.network.commands(location, spread, coordinates)
        return SharedGaussian(loc, sd, self.correlation_tril), commands
