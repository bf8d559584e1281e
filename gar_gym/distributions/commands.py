"""Binary commands as thresholded Gaussian latents: ``P(on) = Φ(η)``."""

from __future__ import annotations

import torch
from jaxtyping import Bool, Float
from torch import Tensor


def log_phi(eta: Tensor) -> Tensor:
    """``log Φ(η)``. Its gradient overflows in the far tail, in float32 from about η = -1e4."""
    return torch.special.log_ndtr(eta.clamp(-1e6, 1e6).double()).to(eta.dtype)


class Commands:
    """Each command channel is a two-state chain over the executed positions.

    Its latent mean is ``eta`` at the first position and after *off*, and ``eta_after_on`` after *on*. That
    must be no smaller, so commands tend to hold. Without it they are independent, as in the paper.
    """

    def __init__(
        self,
        eta: Float[Tensor, "*batch execute commands"],
        eta_after_on: Float[Tensor, "*batch execute commands"] | None = None,
    ) -> None:
        self.eta, self.eta_after_on = eta, eta if eta_after_on is None else eta_after_on

    def from_noise(
        self, noise: Float[Tensor, "... execute commands"]
    ) -> Bool[Tensor, "... execute commands"]:
        """The sequence that this standard normal noise stands for."""
        if self.eta_after_on is self.eta:
            return self.eta >= noise
        return _follow(turns_on=self.eta >= noise, turns_off=self.eta_after_on < noise)

    def probs(self) -> Float[Tensor, "*batch execute commands"]:
        """The marginal probability of *on*."""
        after_off, after_on = (
            torch.special.ndtr(self.eta).unbind(-2),
            torch.special.ndtr(self.eta_after_on).unbind(-2),
        )
        probs = [after_off[0]]
        for h in range(1, len(after_off)):
            probs.append(after_off[h].lerp(after_on[h], probs[-1]))
        return torch.stack(probs, -2)

    def mode(self) -> Bool[Tensor, "*batch execute commands"]:
        """The likeliest sequence, by Viterbi's algorithm."""
        if self.eta_after_on is self.eta or not self.eta.numel():
            return self.eta >= 0
        eta = torch.stack([self.eta, self.eta_after_on])
        on, off = log_phi(eta).unbind(-2), log_phi(-eta).unbind(-2)
        advantage, choices = torch.zeros_like(on[0][0]), []  # of being on, for the best of the later steps
        for h in reversed(range(len(on))):
            value = on[h] + advantage
            choices.append(value >= off[h])
            after_off, after_on = value.maximum(off[h])
            advantage = after_on - after_off
        after_off, after_on = torch.stack(choices[::-1], -2)
        return _follow(turns_on=after_off, turns_off=~after_on)

    def log_prob(self, bits: Bool[Tensor, "... execute commands"]) -> Float[Tensor, "..."]:
        """Of whole sequences, in nats."""
        eta = torch.where(_previous(bits), self.eta_after_on, self.eta)
        return log_phi(torch.where(bits, eta, -eta)).sum((-2, -1))

    def cross_entropy(self, other: Commands) -> Float[Tensor, "*batch"]:
        """``-E[log other]``, in nats."""

        def step(ours: Tensor, theirs: Tensor) -> Tensor:
            return -torch.special.ndtr(ours) * log_phi(theirs) - torch.special.ndtr(-ours) * log_phi(-theirs)

        was_on = _previous(self.probs())
        after_off, after_on = step(self.eta, other.eta), step(self.eta_after_on, other.eta_after_on)
        return ((1 - was_on) * after_off + was_on * after_on).sum((-2, -1))

    def entropy(self) -> Float[Tensor, "*batch"]:
        """In nats."""
        return self.cross_entropy(self)

    def kl(self, other: Commands) -> Float[Tensor, "*batch"]:
        """``KL(self ‖ other)``, in nats."""
        return self.cross_entropy(other) - self.entropy()


def _previous(values: Tensor) -> Tensor:
    """Each position's predecessor. A chain starts from *off*."""
    return torch.cat([torch.zeros_like(values[..., :1, :]), values[..., :-1, :]], -2)


def _follow(turns_on: Tensor, turns_off: Tensor) -> Tensor:
    """The state at each position: whichever event came last. This needs no loop over positions."""
    position = torch.arange(1, turns_on.shape[-2] + 1, device=turns_on.device).unsqueeze(-1)
    return (turns_on * position).cummax(-2).values > (turns_off * position).cummax(-2).values
