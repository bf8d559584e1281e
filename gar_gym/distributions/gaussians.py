"""Gaussians ``x = loc + L z``, each kind with its own cheap way to apply and invert ``L``."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

_LOG_2PI = math.log(2 * math.pi)


class Gaussian(ABC):
    """A batch of Gaussians over ``d`` coordinates. Arguments may have extra leading axes."""

    loc: Float[Tensor, "*batch d"]

    @abstractmethod
    def color(self, noise: Float[Tensor, "... d"]) -> Float[Tensor, "... d"]:
        """``L z``."""

    @abstractmethod
    def whiten(self, deviation: Float[Tensor, "... d"]) -> Float[Tensor, "... d"]:
        """``L⁻¹ (x - loc)``, given ``x - loc``."""

    @abstractmethod
    def log_det(self) -> Float[Tensor, "*batch"]:
        """``log |det L|``."""

    @abstractmethod
    def variance(self) -> Float[Tensor, "*batch d"]:
        """The marginal variances."""

    @abstractmethod
    def affine(self, scale: Float[Tensor, "*#batch #d"], shift: Float[Tensor, "*batch d"]) -> Gaussian:
        """The distribution of ``shift + scale * x``."""

    def log_prob(self, x: Float[Tensor, "... d"]) -> Float[Tensor, "..."]:
        """The log density, in nats."""
        return -0.5 * (self.whiten(x - self.loc).square().sum(-1) + x.shape[-1] * _LOG_2PI) - self.log_det()

    def entropy(self) -> Float[Tensor, "*batch"]:
        """In nats."""
        return 0.5 * self.loc.shape[-1] * (1 + _LOG_2PI) + self.log_det()

    def kl(self, other: Gaussian) -> Float[Tensor, "*batch"]:
        """``KL(self ‖ other)``, for any two kinds."""
        distance = other.whiten(self.loc - other.loc).square().sum(-1)
        return (
            0.5 * (other._trace_of(self) - self.loc.shape[-1] + distance) + other.log_det() - self.log_det()
        )

    def _trace_of(self, other: Gaussian) -> Float[Tensor, "*batch"]:
        """``tr(Σ⁻¹ Σ_other)``."""
        axes = max(self.loc.ndim, other.loc.ndim)
        columns = other.factor()[(None,) * (axes - other.loc.ndim)].movedim(-1, 0)
        return self.whiten(columns).square().sum((0, -1))

    def factor(self) -> Float[Tensor, "*batch d d"]:
        """``L`` as a dense matrix."""
        size = self.loc.shape[-1]
        return self.color(torch.eye(size).to(self.loc).view(size, *[1] * (self.loc.ndim - 1), size)).movedim(
            0, -1
        )


class DiagonalGaussian(Gaussian):
    """Independent coordinates, each with standard deviation ``scale``."""

    def __init__(self, loc: Float[Tensor, "*batch d"], scale: Float[Tensor, "*batch d"]) -> None:
        self.loc, self.scale = loc, scale

    def color(self, noise: Tensor) -> Tensor:
        return noise * self.scale

    def whiten(self, deviation: Tensor) -> Tensor:
        return deviation / self.scale

    def log_det(self) -> Tensor:
        return self.scale.log().sum(-1)

    def variance(self) -> Tensor:
        return self.scale.square()

    def affine(self, scale: Tensor, shift: Tensor) -> DiagonalGaussian:
        return DiagonalGaussian(shift + scale * self.loc, scale.abs() * self.scale)

    def _trace_of(self, other: Gaussian) -> Tensor:
        return (other.variance() / self.variance()).sum(-1)


class FullGaussian(Gaussian):
    """Covariance ``L Lᵀ``, where ``scale_tril`` is lower triangular with a positive diagonal."""

    def __init__(self, loc: Float[Tensor, "*batch d"], scale_tril: Float[Tensor, "*batch d d"]) -> None:
        self.loc, self.scale_tril = loc, scale_tril

    def color(self, noise: Tensor) -> Tensor:
        return on_columns(self.scale_tril.matmul, noise, self.scale_tril.ndim - 2)

    def whiten(self, deviation: Tensor) -> Tensor:
        solve = partial(torch.linalg.solve_triangular, self.scale_tril, upper=False)
        return on_columns(solve, deviation, self.scale_tril.ndim - 2)

    def log_det(self) -> Tensor:
        return self.scale_tril.diagonal(dim1=-2, dim2=-1).log().sum(-1)

    def variance(self) -> Tensor:
        return self.scale_tril.square().sum(-1)

    def factor(self) -> Tensor:
        return self.scale_tril

    def affine(self, scale: Tensor, shift: Tensor) -> FullGaussian:
        factor = scale.unsqueeze(-1) * self.scale_tril * scale.sign().unsqueeze(-2)
        return FullGaussian(shift + scale * self.loc, factor)


class SharedGaussian(Gaussian):
    """``x = loc + scale * (L z)``, where the whole batch shares ``L``, the factor of a correlation matrix."""

    def __init__(
        self,
        loc: Float[Tensor, "*batch d"],
        scale: Float[Tensor, "*batch d"],
        correlation_tril: Float[Tensor, "d d"],
    ) -> None:
        self.loc, self.scale, self.correlation_tril = loc, scale, correlation_tril

    def color(self, noise: Tensor) -> Tensor:
        return self.scale * (noise @ self.correlation_tril.T)

    def whiten(self, deviation: Tensor) -> Tensor:
        return FullGaussian(self.loc, self.correlation_tril).whiten(deviation / self.scale)

    def log_det(self) -> Tensor:
        return self.scale.abs().log().sum(-1) + self.correlation_tril.diagonal().log().sum()

    def variance(self) -> Tensor:
        return self.scale.square()

    def affine(self, scale: Tensor, shift: Tensor) -> SharedGaussian:
        return SharedGaussian(shift + scale * self.loc, scale * self.scale, self.correlation_tril)

    def _trace_of(self, other: Gaussian) -> Tensor:
        if not isinstance(other, SharedGaussian):
            return super()._trace_of(other)
        ratio, theirs = (other.scale / self.scale).double(), other.correlation_tril.double()
        products = torch.cholesky_inverse(self.correlation_tril.double()) * (theirs @ theirs.T)
        return (ratio @ products * ratio).sum(-1).to(self.loc)


def on_columns(apply: Callable[[Tensor], Tensor], vectors: Tensor, batch_axes: int) -> Tensor:
    """Apply a batch of matrices to vectors. Sample axes become columns, so no matrix is copied for them."""
    samples = vectors.shape[: max(vectors.ndim - 1 - batch_axes, 0)]
    if not samples:
        return apply(vectors.unsqueeze(-1)).squeeze(-1)
    return apply(vectors.flatten(0, len(samples) - 1).movedim(0, -1)).movedim(-1, 0).unflatten(0, samples)
