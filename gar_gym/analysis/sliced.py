"""The sliced 1-Wasserstein distance from samples to a Gaussian."""

from __future__ import annotations

import numpy as np
import torch
from jaxtyping import Float
from scipy import special, stats
from torch import Tensor

from gar_gym.analysis.groups import ActionGroup

DIRECTIONS, REFERENCE_POINTS = 256, 2048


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

    def distance(
        self, samples: Float[Tensor, "n size"], mean: Float[Tensor, " size"], root: Float[Tensor, "size size"]
    ) -> float:
        """``W``, in physical units, to the Gaussian ``mean + root z``.

        Both sides pass through the controller.
        """
        # Centred in float64, so that float32 resolves a small spread about a large mean.
        centre = self.group.physical(mean)
        ours, theirs = (
            self._sorted(self.group.physical(each) - centre)
            for each in (samples, mean + self.normal @ root.T)
        )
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

    def _sorted(self, points: Tensor) -> Float[np.ndarray, "directions n"]:
        projected = (self.directions @ points.float().T).numpy()
        projected.sort()  # NumPy's sort is vectorised, and torch's is not
        return projected


def fitted(samples: Float[Tensor, "n size"], covariance: str) -> tuple[Tensor, Float[Tensor, "size size"]]:
    """The maximum-likelihood mean, and the symmetric root of the ``"full"`` or ``"diagonal"`` covariance."""
    mean = samples.mean(0)
    centred = samples - mean
    if covariance == "diagonal":
        return mean, centred.square().mean(0).sqrt().diag()
    return mean, symmetric_root(centred.T @ centred / len(samples))


def symmetric_root(covariance: Float[Tensor, "... size size"]) -> Float[Tensor, "... size size"]:
    values, vectors = torch.linalg.eigh(covariance)
    return vectors * values.clamp_min(0).sqrt().unsqueeze(-2) @ vectors.mT
