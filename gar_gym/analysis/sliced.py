"""The sliced 1-Wasserstein distance from samples to a Gaussian."""

from __future__ import annotations

import numpy as np
import torch
from jaxtyping import Float
from scipy import special, stats
from torch import Tensor

from gar_gym.analysis.groups import ActionGroup

DIRECTIONS, REFERENCE_POINTS = 256, 2048
# A matrix ``[size, rank]`` whose product with its transpose is the covariance, or for a diagonal one its SDs.
Root = Tensor


class Slicer:
    """Directions and Gaussian reference points for one action group, shared by all of its comparisons."""

    def __init__(self, group: ActionGroup, size: int, seed: int) -> None:
        self.group, rng = group, np.random.default_rng(seed)
        directions = rng.standard_normal((DIRECTIONS, size))
        self.directions = torch.from_numpy(
            directions / np.linalg.norm(directions, axis=1, keepdims=True)
        ).float()
        uniform = stats.qmc.Sobol(size, seed=rng).random(REFERENCE_POINTS)
        self.normal = torch.from_numpy(special.ndtri(uniform.clip(1e-9, 1 - 1e-9)))
        self._normal32 = self.normal.float()

    def distance(self, samples: Float[Tensor, "n size"], mean: Float[Tensor, " size"], root: Root) -> float:
        """``W``, in physical units, to the Gaussian ``mean + root z``.

        Both sides pass through the controller.
        """
        # Centred in float64, so that float32 resolves a small spread about a large mean.
        centre = self.group.physical(mean)
        ours = _sorted(self.directions @ (self.group.physical(samples) - centre).float().T)
        if self.group.clip is None:  # projecting first never makes the points themselves
            projected = self.group.scale * (
                self.directions * root if root.ndim == 1 else self.directions.double() @ root
            )
            theirs = _sorted(projected.float() @ self._normal32[:, : root.shape[-1]].T)
        else:
            points = self.group.physical(mean + colored(self.normal[:, : root.shape[-1]], root))
            theirs = _sorted(self.directions @ (points - centre).float().T)
        # The quantile functions are steps, which change at these levels.
        count, levels = (
            len(samples),
            np.union1d(
                np.arange(len(samples) + 1) * REFERENCE_POINTS, np.arange(REFERENCE_POINTS + 1) * len(samples)
            ),
        )
        if len(levels) == REFERENCE_POINTS + 1:  # each of our steps holds a whole number of theirs
            return float(np.abs(theirs.reshape(DIRECTIONS, count, -1).transpose(2, 0, 1) - ours).mean())
        gaps = np.abs(ours[:, levels[:-1] // REFERENCE_POINTS] - theirs[:, levels[:-1] // count])
        return float(gaps.mean(0) @ np.diff(levels) / levels[-1])

    def magnitude(self, samples: Float[Tensor, "n size"]) -> float:
        """``A``: the mean size of the projected commands."""
        return float((self.group.physical(samples).float() @ self.directions.T).abs().mean())


def _sorted(projected: Float[Tensor, "directions n"]) -> Float[np.ndarray, "directions n"]:
    values = projected.numpy()
    values.sort()  # NumPy's sort is vectorised, and torch's is not
    return values


def colored(noise: Float[Tensor, "n rank"], root: Root) -> Float[Tensor, "n size"]:
    return noise * root if root.ndim == 1 else noise @ root.T


def fitted(samples: Float[Tensor, "n size"], covariance: str) -> tuple[Tensor, Root]:
    """The maximum-likelihood mean, and a root of the ``"full"`` or ``"diagonal"`` covariance."""
    mean = samples.mean(0)
    centred = samples - mean
    if covariance == "diagonal":
        return mean, centred.square().mean(0).sqrt()
    if centred.shape[1] >= len(centred):  # the samples are a root themselves, and the symmetric one is cubic
        return mean, centred.T / len(samples) ** 0.5
    return mean, symmetric_root(centred.T @ centred / len(samples))


def symmetric_root(covariance: Float[Tensor, "... size size"]) -> Float[Tensor, "... size size"]:
    values, vectors = torch.linalg.eigh(covariance)
    return vectors * values.clamp_min(0).sqrt().unsqueeze(-2) @ vectors.mT
