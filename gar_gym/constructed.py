"""A hand-designed Gaussian policy for ``gar/Planar-v0``: one mode at each step, and two routes in all."""

from __future__ import annotations

from typing import Any

import torch
from gymnasium import spaces
from jaxtyping import Float
from torch import Tensor

from gar_gym.distributions import ChunkDistribution, Commands, Coordinates, DiagonalGaussian
from gar_gym.policies.base import BasePolicy
from gar_gym.teachers.observations import Batch
from gar_wrappers import ActionLayout
from gar_wrappers.planar import ARENA, GOAL

SIGMA = 0.018


def mean_field(states: Float[Tensor, "... 2"]) -> Float[Tensor, "... 2"]:
    """``μ(s)``.

    Sideways, a gate that falls past the obstacle blends two wells at ``y = ±1`` into one at 0.
    """
    x, y = states.unbind(-1)
    gate = torch.sigmoid(4 * (0.9 - x))
    forward = 0.075 * torch.tanh(2.5 * (GOAL[0] - x))
    return torch.stack([forward, gate * 0.07 * (torch.tanh(9 * y) - y) - (1 - gate) * 0.13 * y], dim=-1)


class ConstructedPolicy(BasePolicy):
    """``s' = s + μ(s) + σ ξ``, an Euler-Maruyama step of a diffusion. Nothing in it is learned."""

    def __init__(self, seed: int | None = None) -> None:
        super().__init__(ActionLayout(horizon=1, dim=2), spaces.Box(-ARENA, ARENA, (2,)), None, seed)
        self._coordinates = Coordinates(self.layout)

    def distribution(self, observation: Any) -> ChunkDistribution:
        """Over the chunk ``[1, 2]``."""
        batch, single = self.reader.read(observation)
        mean, one = (
            mean_field(torch.from_numpy(batch[0] if single else batch)),
            torch.ones(self.layout.shape, dtype=torch.float32),
        )
        gaussian, commands = (
            DiagonalGaussian(mean, torch.full_like(mean, SIGMA)),
            Commands(mean[..., None, :0]),
        )
        return ChunkDistribution(gaussian, commands, self._coordinates, one, 0 * one)

    def log_prob(self, observation: Any, chunk: Any) -> Float[Tensor, "..."]:
        return self.distribution(observation).log_prob(chunk)

    def identity(self) -> dict[str, Any]:
        return {"kind": type(self).__name__}

    def _chunks(self, batch: Batch, noise: Tensor | None) -> Tensor:
        distribution = self.distribution(batch)
        return distribution.mode if noise is None else distribution.from_noise(noise)
