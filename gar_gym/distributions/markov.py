"""A Gaussian whose noise is correlated in time, at a cost linear in the horizon.

``x = loc + scale * y``, where each channel of ``y`` is a chain with unit variance::

    y_h = a1_h y_(h-1) + a2_h y_(h-2) + s_h (M_h z_h)

``M`` correlates the channels. Two lags, not one, because jitter is a second difference.
"""

from __future__ import annotations

import torch
from jaxtyping import Float, Int
from torch import Tensor

from gar_gym.distributions.gaussians import DiagonalGaussian, FullGaussian, Gaussian


class MarkovGaussian(Gaussian):
    """The ``d`` coordinates are the cells of a grid ``[steps, channels]``, in row-major order.

    Args:
        scale: The marginal standard deviations, up to sign.
        memory: ``artanh`` of each cell's partial correlation with the cell one and two steps before it.
            Zero where there is no such cell.
        mixing: ``M``, lower triangular, with rows of unit length and a positive diagonal.
        cells: Which cells are coordinates, if not all. The others must be uncorrelated with every cell.
    """

    def __init__(
        self,
        loc: Float[Tensor, "*batch d"],
        scale: Float[Tensor, "*batch d"],
        memory: Float[Tensor, "*batch steps channels 2"],
        mixing: Float[Tensor, "*batch #steps channels channels"],
        cells: Int[Tensor, " d"] | None = None,
    ) -> None:
        self.loc, self.scale, self.memory, self.mixing, self.cells = loc, scale, memory, mixing, cells
        (first, second), (first_gain, second_gain) = memory.tanh().unbind(-1), memory.cosh().unbind(-1)
        # The Durbin-Levinson recursion, from partial correlations to regression coefficients.
        self._a2 = second * first_gain.roll(1, -2) / first_gain
        self._a1 = torch.addcmul(first, self._a2, first.roll(1, -2), value=-1)
        self._inverse_s = first_gain * second_gain

    def color(self, noise: Tensor) -> Tensor:
        mixed = (self.mixing * self._grid(noise).unsqueeze(-2)).sum(-1)
        steps = list((mixed / self._inverse_s).unbind(-2))
        a1, a2 = self._a1.unbind(-2), self._a2.unbind(-2)
        for h in range(1, len(steps)):
            steps[h] = torch.addcmul(steps[h], a1[h], steps[h - 1])
            if h > 1:
                steps[h] = torch.addcmul(steps[h], a2[h], steps[h - 2])
        return self.scale * self._flat(torch.cat(steps, -1))

    def whiten(self, deviation: Tensor) -> Tensor:
        y = self._grid(deviation / self.scale)
        mixed = (y - self._a1 * y.roll(1, -2) - self._a2 * y.roll(2, -2)) * self._inverse_s
        if self.mixing.shape[-3] == 1:  # one solve serves every step
            white = FullGaussian(mixed, self.mixing.squeeze(-3)).whiten(mixed.movedim(-2, 0)).movedim(0, -2)
        else:
            white = FullGaussian(mixed, self.mixing).whiten(mixed)
        return self._flat(white.flatten(-2))

    def log_det(self) -> Tensor:
        per_cell = self.mixing.diagonal(dim1=-2, dim2=-1).log() - self._inverse_s.log()
        return self.scale.abs().log().sum(-1) + per_cell.sum((-2, -1))

    def variance(self) -> Tensor:
        return self.scale.square()

    def affine(self, scale: Tensor, shift: Tensor) -> MarkovGaussian:
        return MarkovGaussian(
            shift + scale * self.loc, scale * self.scale, self.memory, self.mixing, self.cells
        )

    def _trace_of(self, other: Gaussian) -> Tensor:
        if isinstance(other, DiagonalGaussian):
            identity = torch.eye(self.mixing.shape[-1]).to(self.mixing)[None]
            other = MarkovGaussian(
                other.loc, other.scale, torch.zeros_like(self.memory), identity, self.cells
            )
        if not isinstance(other, MarkovGaussian):
            return super()._trace_of(other)
        # Our innovation, in terms of theirs and of their last two states. The weights of those states vanish
        # where the two chains agree, so nearly equal chains lose no precision.
        ratio = self._grid(other.scale / self.scale)
        now = ratio * self._inverse_s
        last = (ratio * other._a1 - ratio.roll(1, -2) * self._a1) * self._inverse_s
        older = (ratio * other._a2 - ratio.roll(2, -2) * self._a2) * self._inverse_s
        factor = other.mixing / other._inverse_s.unsqueeze(-1)
        same_step, next_step = other._covariances(factor @ factor.mT)
        carried = (
            _between(last, same_step.roll(1, -3), last)
            + _between(older, same_step.roll(2, -3), older)
            + 2 * _between(last, next_step.roll(1, -3), older)
        )
        fresh = torch.linalg.solve_triangular(self.mixing, now.unsqueeze(-1) * factor, upper=False)
        return (fresh.square() + torch.cholesky_inverse(self.mixing) * carried).sum((-3, -2, -1))

    def _covariances(
        self, innovation: Float[Tensor, "*batch steps channels channels"]
    ) -> tuple[Tensor, Tensor]:
        """Across channels, at each step: of ``y_h`` with itself, and with ``y_(h-1)``."""
        zero = torch.zeros_like(innovation[..., 0, :, :])
        same, previous = [zero, zero], [zero]
        for h in range(innovation.shape[-3]):
            a1, a2 = self._a1[..., h, :, None], self._a2[..., h, :, None]
            two_back = a1 * previous[-1] + a2 * same[-2]
            previous.append(a1 * same[-1] + a2 * previous[-1].mT)
            same.append(previous[-1] * a1.mT + two_back * a2.mT + innovation[..., h, :, :])
        return torch.stack(same[2:], -3), torch.stack(previous[1:], -3)

    def _grid(self, flat: Float[Tensor, "... d"]) -> Float[Tensor, "... steps channels"]:
        shape = self._a1.shape[-2:]
        if self.cells is not None:
            flat = flat.new_zeros(*flat.shape[:-1], shape.numel()).index_copy(-1, self.cells, flat)
        return flat.reshape(*flat.shape[:-1], *shape)

    def _flat(self, cells: Float[Tensor, "... cells"]) -> Float[Tensor, "... d"]:
        return cells if self.cells is None else cells.index_select(-1, self.cells)


def _between(left: Tensor, matrix: Tensor, right: Tensor) -> Tensor:
    return left.unsqueeze(-1) * matrix * right.unsqueeze(-2)
