"""``π(a) = w₀ π_broad(a) + Σₖ wₖ πₖ(a)``: one broad component, and many narrow ones."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.distributions import kl_divergence, register_kl

from gar_gym.distributions.chunk import ChunkDistribution
from gar_gym.distributions.commands import Commands
from gar_gym.distributions.gaussians import FullGaussian, SharedGaussian

# Components are numbered from the broad one. The first narrow one is that of zero noise.
BROAD, NOISELESS = 0, 1
_FLOATS_AT_ONCE = 2**24


def chosen(noise: Float[Tensor, "... execute+1 dim"], edges: Float[Tensor, " narrow"]) -> Int[Tensor, "..."]:
    """The component that this standard normal noise stands for."""
    return (noise[..., -1, :1] > edges).sum(-1)


def edges_of(weights: Float[Tensor, " components"]) -> Float[Tensor, " components-1"]:
    """They cut the standard normal distribution into parts with these masses."""
    return torch.special.ndtri(weights.double().cumsum(0)[:-1].clamp(max=1)).float()


class MixtureDistribution(ChunkDistribution):
    """``log_prob``, the samples and the moments are those of the chunk.

    ``entropy`` and ``kl_divergence`` are those of the pair (component, chunk), and so are upper bounds on
    the chunk's. ``mode`` is that of the component of zero noise. ``gaussian`` and ``commands`` are the broad
    component's.

    Attributes:
        narrow: Its last batch axis runs over the narrow components.
        weights: The broad component's, and then theirs.
    """

    def __init__(
        self, broad: ChunkDistribution, narrow: ChunkDistribution, weights: Float[Tensor, " components"]
    ) -> None:
        super().__init__(broad.gaussian, broad.commands, broad.coordinates, broad.scale, broad.offset)
        self.broad, self.narrow, self.weights = broad, narrow, weights

    @property
    def noise_shape(self) -> tuple[int, int]:
        """One more row, which chooses the component."""
        return self.event_shape[0] + 1, self.event_shape[1]

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> MixtureDistribution:
        wider = copy(self)
        wider.broad = self.broad.expand(batch_shape)
        wider._batch_shape = wider.broad.batch_shape
        return wider

    def from_noise(self, noise: Float[Tensor, "... execute+1 dim"], mean_only: bool = False) -> Tensor:
        noise = noise.to(self.gaussian.loc)
        component, own = chosen(noise, edges_of(self.weights)), noise[..., :-1, :]
        narrow = self._narrow_at((component[..., None] - 1).clamp_min(0))
        chunk = narrow.from_noise(own.unsqueeze(-3), mean_only).squeeze(-3)
        return chunk.where(component[..., None, None] != BROAD, self.broad.from_noise(own, mean_only))

    @property
    def mean(self) -> Float[Tensor, "*batch execute dim"]:
        return self._average(self.broad.mean, self.narrow.mean)

    @property
    def mode(self) -> Float[Tensor, "*batch execute dim"]:
        return self.narrow.mode[..., NOISELESS - 1, :, :].expand(self._extended_shape())

    @property
    def variance(self) -> Float[Tensor, "*batch execute dim"]:
        mean, broad, narrow = self.mean, self.broad, self.narrow
        variance = self._average(
            broad.variance + (broad.mean - mean).square(),
            narrow.variance + (narrow.mean - mean.unsqueeze(-3)).square(),
        )
        return variance.masked_fill(self.coordinates.constant, 0)

    def motion_covariance(self) -> Float[Tensor, "*batch execute dim execute dim"]:
        narrow, weights = self.narrow.gaussian, self.weights[:, None]
        assert isinstance(narrow, SharedGaussian)

        def flat(motion: Tensor) -> Tensor:
            return (self.scale * self.coordinates.scatter(motion, constants=False)).flatten(-2)

        means = flat(torch.cat([self.gaussian.loc.unsqueeze(-2), narrow.loc], -2))
        apart, sd = means - (weights * means).sum(-2, keepdim=True), flat(narrow.scale)
        root = self.coordinates.scatter(narrow.correlation_tril.mT, constants=False).flatten(-2)
        covariance = (weights * apart).mT @ apart + (weights[1:] * sd).mT @ sd * (root.mT @ root)
        broad = self.broad.motion_covariance()
        return self.weights[BROAD] * broad + covariance.view_as(broad)

    def log_prob(self, value: Any) -> Float[Tensor, "..."]:
        chunk, log_weights = self._as_chunk(value), self.weights.log()
        total = log_weights[BROAD] + self.broad.log_prob(chunk)
        step = max(_FLOATS_AT_ONCE // max(total.numel() * self.event_shape.numel(), 1), 1)
        for index in torch.arange(len(log_weights) - 1, device=total.device).split(step):
            each = log_weights[index + 1] + self._narrow_at(index).log_prob(chunk.unsqueeze(-3))
            total = total.logaddexp(each.logsumexp(-1))
        return total

    def entropy(self) -> Float[Tensor, "*batch"]:
        weights = self.weights
        own = weights[BROAD] * self.broad.entropy() + self.narrow.entropy() @ weights[1:]
        return own + torch.special.entr(weights).sum()

    def _average(self, broad: Tensor, narrow: Tensor) -> Tensor:
        """As a step from the broad one's, so that what all components share stays exact."""
        return broad + (self.weights[1:, None, None] * (narrow - broad.unsqueeze(-3))).sum(-3)

    def _narrow_at(self, index: Int[Tensor, "... some"]) -> ChunkDistribution:
        """Those narrow components, counted from zero."""
        narrow, gaussian = self.narrow, self.narrow.gaussian
        assert isinstance(gaussian, SharedGaussian)
        leading = torch.broadcast_shapes(index.shape[:-1], narrow.batch_shape[:-1])

        def pick(part: Tensor) -> Tensor:
            event = part.shape[len(narrow.batch_shape) :]
            places = index.reshape(*index.shape, *[1] * len(event)).expand(*leading, -1, *event)
            return part.expand(*leading, -1, *event).gather(len(leading), places)

        return ChunkDistribution(
            SharedGaussian(pick(gaussian.loc), pick(gaussian.scale), gaussian.correlation_tril),
            Commands(pick(narrow.commands.eta), pick(narrow.commands.eta_after_on)),
            self.coordinates,
            self.scale,
            narrow.offset,
            validate_args=False,  # the broad component has checked the chunk
        )


def _beside_components(one: ChunkDistribution) -> ChunkDistribution:
    """The same, to broadcast against a last batch axis of components."""
    commands = Commands(one.commands.eta.unsqueeze(-3), one.commands.eta_after_on.unsqueeze(-3))
    gaussian = FullGaussian(one.gaussian.loc.unsqueeze(-2), one.gaussian.factor().unsqueeze(-3))
    return ChunkDistribution(gaussian, commands, one.coordinates, one.scale, one.offset.unsqueeze(-3))


@register_kl(MixtureDistribution, ChunkDistribution)
def _kl_to_one(p: MixtureDistribution, q: ChunkDistribution) -> Float[Tensor, "*batch"]:
    """Under ``q``, the component is as likely as under ``p``, and says nothing of the chunk."""
    narrow = kl_divergence(p.narrow, _beside_components(q))
    return p.weights[BROAD] * kl_divergence(p.broad, q) + narrow @ p.weights[1:]


@register_kl(ChunkDistribution, MixtureDistribution)
def _kl_from_one(p: ChunkDistribution, q: MixtureDistribution) -> Float[Tensor, "*batch"]:
    """Under ``p``, the component is always the broad one."""
    return kl_divergence(p, q.broad) - q.weights[BROAD].log()


@register_kl(MixtureDistribution, MixtureDistribution)
def _kl_mixtures(p: MixtureDistribution, q: MixtureDistribution) -> Float[Tensor, "*batch"]:
    if p.weights.shape != q.weights.shape:
        return _kl_from_one(p, q)
    within = p.weights[BROAD] * kl_divergence(p.broad, q.broad)
    within = within + kl_divergence(p.narrow, q.narrow) @ p.weights[1:]
    return within + torch.xlogy(p.weights, p.weights / q.weights).sum()
