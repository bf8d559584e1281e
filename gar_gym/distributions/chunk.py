"""``log π(m, b) = log N(m; μ, Σ) + log P(b)``, in the environment's units."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.distributions import Distribution, constraints, register_kl

from gar_gym.distributions.commands import Commands
from gar_gym.distributions.coordinates import Coordinates
from gar_gym.distributions.gaussians import Gaussian
from gar_gym.support.arrays import as_numbers

# A command reads as off or on within this fraction of the gap between the two.
_COMMAND_TOLERANCE = 0.25


class ChunkDistribution(Distribution):
    """A distribution with event shape ``[execute, dim]``.

    Its continuous coordinates are ``offset + scale * x``, where ``gaussian`` is over the motion of ``x``.
    Constant coordinates stay out of the density. With ``validate_args=False``, ``log_prob`` checks shapes
    but not values, which saves a device synchronisation.
    """

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012
    support = constraints.independent(constraints.real, 2)

    def __init__(
        self,
        gaussian: Gaussian,
        commands: Commands,
        coordinates: Coordinates,
        scale: Float[Tensor, "execute dim"],
        offset: Float[Tensor, "*#batch #execute dim"],
        validate_args: bool = True,
    ) -> None:
        self.gaussian, self.commands, self.coordinates = gaussian, commands, coordinates
        self.scale, self.offset = scale, offset
        # The base constructor's checks cost more than drawing a sample does.
        super().__init__(gaussian.loc.shape[:-1], scale.shape, validate_args=False)
        self._validate_args = validate_args

    @property
    def has_rsample(self) -> bool:  # type: ignore[override]
        return not self.coordinates.layout.commands

    @property
    def noise_shape(self) -> tuple[int, int]:
        """Of one sample's noise, as ``from_noise`` takes it."""
        return self.event_shape[0], self.event_shape[1]

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> ChunkDistribution:
        wider = ChunkDistribution(
            self.gaussian, self.commands, self.coordinates, self.scale, self.offset, self._validate_args
        )
        wider._batch_shape = torch.empty(self.batch_shape, device="meta").expand(tuple(batch_shape)).shape
        return wider

    def from_noise(self, noise: Float[Tensor, "... execute dim"], mean_only: bool = False) -> Tensor:
        """The chunk that this standard normal noise stands for. With ``mean_only``, only commands vary."""
        coordinates, motion = self.coordinates, self.gaussian.loc
        if noise.dtype is not motion.dtype or noise.device != motion.device:
            noise = noise.to(motion)
        if not mean_only:
            motion = motion + self.gaussian.color(coordinates.motion(noise))
        chunk = self._decode(motion)
        if not coordinates.layout.commands:
            return chunk
        bits = self.commands.from_noise(coordinates.commands(noise))
        return coordinates.with_commands(chunk, coordinates.levels(bits))

    def rsample(self, sample_shape: Sequence[int] = ()) -> Float[Tensor, "... execute dim"]:
        """A sample whose continuous coordinates carry gradients. Commands carry none."""
        loc, shape = self.gaussian.loc, (*sample_shape, *self.batch_shape, *self.noise_shape)
        return self.from_noise(torch.randn(shape, dtype=loc.dtype, device=loc.device))

    @property
    def mean(self) -> Float[Tensor, "*batch execute dim"]:
        off, on = self.coordinates.off, self.coordinates.on
        return self._join(self._decode(self.gaussian.loc), off + (on - off) * self.commands.probs())

    @property
    def mode(self) -> Float[Tensor, "*batch execute dim"]:
        return self._join(self._decode(self.gaussian.loc), self.coordinates.levels(self.commands.mode()))

    @property
    def variance(self) -> Float[Tensor, "*batch execute dim"]:
        coordinates, probs = self.coordinates, self.commands.probs()
        motion = self.scale.square() * coordinates.scatter(self.gaussian.variance(), constants=False)
        return self._join(motion, (coordinates.on - coordinates.off).square() * probs * (1 - probs))

    def motion_covariance(self) -> Float[Tensor, "*batch execute dim execute dim"]:
        """Between the continuous coordinates; zero for commands and constants."""
        columns = self.scale * self.coordinates.scatter(self.gaussian.factor().mT, constants=False)
        return torch.einsum("...kab,...kcd->...abcd", columns, columns)

    def log_prob(self, value: Any) -> Float[Tensor, "..."]:
        """The log density of chunks ``[..., execute, dim]``: a tensor, an array or lists."""
        chunk, coordinates = self._as_chunk(value), self.coordinates
        position = (coordinates.commands(chunk) - coordinates.off) / (coordinates.on - coordinates.off)
        if self._validate_args:
            self._require_support(chunk, position)
        motion = coordinates.motion(chunk - self.offset) / coordinates.motion(self.scale)
        log_prob = (
            self.gaussian.log_prob(motion) - self._log_jacobian() + self.commands.log_prob(position > 0.5)
        )
        return log_prob.expand(torch.broadcast_shapes(log_prob.shape, self.batch_shape))

    def entropy(self) -> Float[Tensor, "*batch"]:
        return (self.gaussian.entropy() + self._log_jacobian() + self.commands.entropy()).expand(
            self.batch_shape
        )

    def _decode(self, motion: Tensor) -> Tensor:
        return torch.addcmul(self.offset, self.scale, self.coordinates.scatter(motion))

    def _join(self, chunk: Tensor, commands: Tensor) -> Tensor:
        return self.coordinates.with_commands(chunk, commands).expand(self._extended_shape())

    def _log_jacobian(self) -> Tensor:
        return self.coordinates.motion(self.scale).abs().log().sum()

    def _off_constant(self, chunk: Tensor) -> Bool[Tensor, "... execute dim"]:
        expected = torch.addcmul(self.offset, self.scale, self.coordinates.values)
        tolerance = 1e-6 + 1e-5 * (self.scale.abs() + expected.abs())
        return self.coordinates.constant & ((chunk - expected).abs() > tolerance)

    def _as_chunk(self, value: Any) -> Tensor:
        if not isinstance(value, Tensor):
            value = torch.from_numpy(np.array(as_numbers(value, "The chunk"), dtype=np.float64, order="C"))
        sizes = zip(reversed(value.shape[:-2]), reversed(self.batch_shape), strict=False)
        if value.shape[-2:] != self.event_shape or any(a != b and 1 not in (a, b) for a, b in sizes):
            raise ValueError(
                f"The chunk has shape {tuple(value.shape)}; expected {tuple(self._extended_shape())}, "
                "which ends in (execute, dim), or more of those on leading axes."
            )
        return value.to(self.gaussian.loc)

    def _require_support(self, chunk: Tensor, position: Tensor) -> None:
        if not chunk.isfinite().all():
            raise ValueError("The chunk contains NaN or infinity.")
        far = torch.minimum(position.abs(), (position - 1).abs()) > _COMMAND_TOLERANCE
        if far.any():
            *row, step, which = far.nonzero()[0].tolist()
            command = self.coordinates.layout.commands[which]
            raise ValueError(
                f"The command at index {command.index} is {chunk[(*row, step, command.index)]:.4g} at step "
                f"{step}, far from both off ({command.off:g}) and on ({command.on:g})."
            )
        differs = self._off_constant(chunk)
        if differs.any():
            *_, step, index = differs.nonzero()[0].tolist()
            raise ValueError(
                f"The teacher holds the coordinate at index {index} constant, and at step {step} the chunk "
                "differs from that constant, so it has no density. distribution.mode shows the constant."
            )


@register_kl(ChunkDistribution, ChunkDistribution)
def _kl_chunks(p: ChunkDistribution, q: ChunkDistribution) -> Float[Tensor, "*batch"]:
    coordinates, other = p.coordinates, q.coordinates
    if coordinates is not other and (
        [(c.index, c.off, c.on) for c in coordinates.layout.commands]
        != [(c.index, c.off, c.on) for c in other.layout.commands]
        or not torch.equal(coordinates.free, other.free)
    ):
        raise ValueError("A KL needs two distributions with the same chunk shape, commands and constants.")
    scale = coordinates.motion(p.scale)
    shift = coordinates.motion((q.offset - p.offset) + torch.zeros_like(p.scale)) / scale
    kl = p.gaussian.kl(q.gaussian.affine(coordinates.motion(q.scale) / scale, shift)) + p.commands.kl(
        q.commands
    )
    disjoint = q._off_constant(p._decode(p.gaussian.loc)).flatten(-2).any(-1)
    return kl.masked_fill(disjoint, torch.inf).expand(torch.broadcast_shapes(p.batch_shape, q.batch_shape))
