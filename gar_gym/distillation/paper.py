"""The paper's fit: mean by least squares, commands by cross-entropy, covariance by moment matching."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Float
from torch import Tensor

from gar_gym.distillation.bank import Shard
from gar_gym.distillation.optimization import Schedule, optimize
from gar_gym.distillation.regression import fit_affine
from gar_gym.distillation.targets import Targets
from gar_gym.distributions import Coordinates
from gar_gym.distributions.commands import log_phi
from gar_gym.readouts.paper import PaperNetwork
from gar_gym.support.randomness import PrivateGenerator

if TYPE_CHECKING:
    from gar_gym.distillation.recipes import Recipe

SHRINKAGE = 0.05
LOG_PENALTY = 0.1
COMMAND_SCHEDULE = Schedule(learning_rate=1e-4, weight_decay=1e-5, evaluate_every=100, max_updates=3000)


def regularized_covariance(samples: Float[Tensor, "contexts samples d"]) -> Float[Tensor, "contexts d d"]:
    """``0.95 Ŝ + 0.05 diag Ŝ``, with eigenvalues floored at ``max(1e-5 · mean diag Ŝ, 1e-10)``."""
    centred = samples.double() - samples.double().mean(1, keepdim=True)
    covariance = centred.mT @ centred / samples.shape[1]
    variance = covariance.diagonal(dim1=1, dim2=2).clone()
    covariance.mul_(1 - SHRINKAGE).diagonal(dim1=1, dim2=2).copy_(variance)
    floor = (1e-5 * variance.mean(1, keepdim=True)).clamp_min(1e-10)
    # Shrinkage already keeps every eigenvalue above SHRINKAGE times the smallest variance.
    low = (SHRINKAGE * variance < floor).any(1)
    if low.any():
        values, vectors = torch.linalg.eigh(covariance[low])
        covariance[low] = vectors * values.maximum(floor[low])[:, None] @ vectors.mT
    return covariance.float()


def summarize(shard: Shard, coordinates: Coordinates, recipe: Recipe) -> dict[str, Tensor]:
    """Each context's sample mean, command frequencies and regularised covariance (or its diagonal)."""
    samples = shard.samples[:, : recipe.samples]

    def target(motion: Tensor) -> Tensor:
        covariance = regularized_covariance(motion)
        return covariance.diagonal(dim1=1, dim2=2).clone() if recipe.covariance == "diagonal" else covariance

    return {
        "mean": samples.mean(1),
        "frequency": coordinates.is_on(shard.decoded()[:, : recipe.samples]).float().mean(1),
        "covariance": torch.cat([target(few) for few in coordinates.motion(samples).split(16)]),
    }


def diagonal_loss(variance: Float[Tensor, "contexts d"], target: Float[Tensor, "contexts d"]) -> Tensor:
    """``mean(r² + 0.1 ℓ²)``, for variances already divided by each coordinate's mean target."""
    return (variance - target).square().mean() + LOG_PENALTY * (variance / target).log().square().mean()


def _huber(values: Tensor) -> Tensor:
    """The mean of ``u²`` within ±1, and of ``2|u| - 1`` beyond."""
    return 2 * torch.nn.functional.huber_loss(values, torch.zeros_like(values))


# The paper's loss for diagonal readouts, and the three of its ablation.
LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "original": diagonal_loss,
    "variance Huber": lambda v, target: _huber(v - target) + LOG_PENALTY * (v / target).log().square().mean(),
    "log MSE": lambda v, target: (v / target).log().square().mean(),
    "log Huber": lambda v, target: _huber((v / target).log()),
}


def full_loss(covariance: Float[Tensor, "contexts d d"], target: Float[Tensor, "contexts d d"]) -> Tensor:
    """``‖Σ - Σ̂‖² / d² + 0.1 mean ℓ²``, for covariances already scaled as in ``diagonal_loss``."""
    ratio = covariance.diagonal(dim1=1, dim2=2) / target.diagonal(dim1=1, dim2=2)
    return torch.nn.functional.mse_loss(covariance, target) + LOG_PENALTY * ratio.log().square().mean()


def train(
    network: PaperNetwork,
    coordinates: Coordinates,
    targets: Targets,
    recipe: Recipe,
    seed: int,
    generator: PrivateGenerator,
    progress: bool,
) -> dict[str, Any]:
    """Fit ``network`` to the columns of ``summarize`` and standardised features, and report."""
    features, fitting, tuning = targets.features, targets.fitting, targets.tuning
    frequency, target = targets.columns["frequency"], targets.columns["covariance"]
    report = {}
    fit_affine(network.mean, features, targets.columns["mean"] - targets.one_step, fitting, coordinates.free)

    def cross_entropy(rows: Tensor) -> Tensor:
        eta, on = network.commands(features[rows]), frequency[rows]
        return -(on * log_phi(eta) + (1 - on) * log_phi(-eta)).mean()

    if coordinates.layout.commands:
        # The paper gives no starting point, and its 3,000 small steps cannot go far from one.
        latent = torch.special.ndtri((frequency * recipe.samples + 0.5) / (recipe.samples + 1))
        fit_affine(network.commands, features, latent, fitting)
        report["commands"] = optimize(
            network.commands,
            cross_entropy,
            fitting,
            tuning,
            COMMAND_SCHEDULE,
            seed,
            "Fitting commands",
            progress,
        )

    def moment_loss(rows: Tensor) -> Tensor:
        gaussian = network.covariance(pooled[rows], unit.expand(len(rows), -1), unit)
        if not full:
            return LOSSES[recipe.loss](gaussian.variance(), target[rows])
        factor = gaussian.factor()
        return full_loss(factor @ factor.mT, target[rows])

    if coordinates.size:
        full = recipe.covariance != "diagonal"
        pooled, unit = features.mean(1), torch.ones_like(network.spread)
        spread = (target.diagonal(dim1=1, dim2=2) if full else target)[fitting].mean(0).sqrt()
        network.spread.copy_(spread)
        target /= spread.outer(spread) if full else spread.square()
        report["covariance"] = optimize(
            network.covariance,
            moment_loss,
            fitting,
            tuning,
            recipe.schedule,
            seed,
            "Fitting covariance",
            progress,
        )
    return report
