"""Binary commands as thresholded Gaussian latents: ``P(on) = Φ(η)``."""

from __future__ import annotations

import torch
from jaxtyping import Bool, Float
from torch import Tensor


def log_phi(eta: Tensor) -> Tensor:
    """``log Φ(η)``. Its gradient overflows in the far tail, in float32 from about η = -1e4."""
    return torch.special.log_ndtr(eta.clamp(-1e6, 1e6).double()).to(eta.dtype)


class Commands:
    """Independent commands, one for each executed position and command channel."""

    def __init__(self, eta: Float[Tensor, "*batch execute commands"]) -> None:
        self.eta = eta

    def from_noise(
        self, noise: Float[Tensor, "... execute commands"]
    ) -> Bool[Tensor, "... execute commands"]:
        return self.eta >= noise

    def probs(self) -> Float[Tensor, "*batch execute commands"]:
        return torch.special.ndtr(self.eta)

    def mode(self) -> Bool[Tensor, "*batch execute commands"]:
        return self.eta >= 0

    def log_prob(self, bits: Bool[Tensor, "... execute commands"]) -> Float[Tensor, "..."]:
        return log_phi(torch.where(bits, self.eta, -self.eta)).sum((-2, -1))

    def cross_entropy(self, other: Commands) -> Float[Tensor, "*batch"]:
        on = self.probs() * log_phi(other.eta)
        return -(on + torch.special.ndtr(-self.eta) * log_phi(-other.eta)).sum((-2, -1))

    def entropy(self) -> Float[Tensor, "*batch"]:
        return self.cross_entropy(self)

    def kl(self, other: Commands) -> Float[Tensor, "*batch"]:
        return self.cross_entropy(other) - self.entropy()
