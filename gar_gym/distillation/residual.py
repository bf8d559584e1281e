"""The default fit, which needs only a pair of samples at each context.

An antithetic pair ``f(ε), f(-ε)`` has an *even* part, their average, which is nearly the mean itself, and an
*odd* part, half their difference, which carries nearly all of the variance.
"""

from __future__ import annotations

from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from gar_gym.distillation.bank import Shard
from gar_gym.distillation.optimization import optimize
from gar_gym.distillation.recipes import Recipe
from gar_gym.distillation.regression import fit_affine
from gar_gym.distillation.targets import Targets
from gar_gym.distributions import Coordinates
from gar_gym.readouts.residual import ResidualNetwork

SD_WEIGHT, CORRELATION_WEIGHT = 4.0, 0.5
WHITENING = 0.7
_MIN_SD = 1e-5
_SURE_LATENT, _MAX_HOLD = 2.5, 20.0
_ROWS_FOR_COMPONENTS, _ROWS_FOR_SLOPE = 4096, 32_768


def summarize(shard: Shard, coordinates: Coordinates, recipe: Recipe) -> dict[str, Tensor]:
    """For each context its ``location``, ``variance`` and number of ``pairs``; for each pair the rest."""
    pairs = shard.draws.shape[1]
    first, second = coordinates.motion(shard.samples).chunk(2, dim=1)
    even, odd = (first + second) / 2, (first - second) / 2
    bits = coordinates.is_on(shard.decoded())
    return {
        "location": coordinates.with_commands(
            shard.samples.mean(1), _SURE_LATENT * (2 * bits.float().mean(1) - 1)
        ),
        "variance": odd.square().mean(1)
        + (even.var(1) if pairs > 1 and coordinates.size else 0)
        + _MIN_SD**2,
        "pairs": torch.full((len(odd),), pairs),
        "even": even.flatten(0, 1),
        "odd": odd.flatten(0, 1),
        "draws": shard.draws.flatten(0, 1).flatten(1),
        "bits": torch.stack(bits.chunk(2, dim=1), dim=2).flatten(0, 1),
    }


def luck(odd: Float[Tensor, "pairs d"], draws: Float[Tensor, "pairs noise"]) -> Float[Tensor, "pairs d"]:
    """How much each ``odd²`` overstates its variance, as a fraction of it, by the luck of the draw.

    The sampler is close to linear in its noise, ``odd ≈ σ (J ε)``, and ``(J ε)²`` has a known mean. So this
    is a control variate: its own mean is zero whatever ``J`` is. ``odd`` is given in units of about ``σ``.
    """
    excess = torch.zeros_like(odd)
    # Each half's J comes from the other half, so that it cannot have memorised these draws.
    for ours, theirs in ((slice(0, None, 2), slice(1, None, 2)), (slice(1, None, 2), slice(0, None, 2))):
        stride = len(odd) // (2 * _ROWS_FOR_SLOPE) + 1
        noise, result = draws[theirs][::stride], odd[theirs][::stride]
        slope = torch.linalg.solve(
            noise.T @ noise + torch.eye(noise.shape[1]).to(noise) * 10, noise.T @ result
        )
        guess = draws[ours] @ (slope / slope.norm(dim=0).clamp_min(1e-12))
        explained = (guess * odd[ours]).sum(0).square() / (
            guess.square().sum(0) * odd[ours].square().sum(0) + 1e-12
        )
        excess[ours] = explained.clamp(max=0.95) * (guess.square() - 1)
    return excess


@torch.no_grad()
def _principal_inputs(network: ResidualNetwork, targets: Targets) -> Float[Tensor, "contexts components"]:
    """Set the network's components, partly whitened, and return every context's inputs."""
    flat, fitting = targets.features.flatten(1), len(targets.fitting)
    sample = flat[: fitting : fitting // _ROWS_FOR_COMPONENTS + 1]
    # Components beyond half the number of contexts would only tell those contexts apart.
    rank = min(network.components.shape[1], max(len(sample) // 2, 1))
    _, singular, vectors = torch.svd_lowrank(sample, q=rank, niter=1)
    strength = singular.square() / len(sample)
    components = vectors / (strength + 1e-4 * strength.mean() + 1e-12) ** (WHITENING / 2)
    inputs = flat @ components
    size = inputs[:fitting].square().mean().sqrt().clamp_min(1e-6)
    network.components[:, :rank] = components / size
    inputs = torch.nn.functional.pad(inputs / size, (0, len(network.input_limit) - rank))
    network.input_limit.copy_(inputs[:fitting].abs().amax(0))
    return inputs.clamp(-network.input_limit, network.input_limit)


@torch.no_grad()
def _set_units(
    network: ResidualNetwork, coordinates: Coordinates, residual: Tensor, variance: Tensor
) -> None:
    def per_coordinate(motion: Tensor, command: float) -> Tensor:
        return coordinates.spread(motion).where(coordinates.free, command)

    sd = variance.mean(0).sqrt()
    # The floor keeps a mean that is already exact from magnifying its own rounding.
    unit = coordinates.motion(residual).square().mean(0).sqrt().maximum(0.01 * sd)
    network.location_unit.copy_(per_coordinate(unit, _SURE_LATENT))
    network.spread_unit.copy_(per_coordinate(sd, 1.0))
    network.spread_limit.copy_(per_coordinate(1.5 * variance.amax(0).sqrt(), _MAX_HOLD))


def train(
    network: ResidualNetwork,
    coordinates: Coordinates,
    targets: Targets,
    recipe: Recipe,
    seed: int,
    progress: bool,
) -> dict[str, Any]:
    """Fit ``network`` to the columns of ``summarize``, and report."""
    columns, fitting = targets.columns, targets.fitting
    wanted, variance, odd = columns["location"], columns["variance"], columns["odd"]
    fit_affine(
        network.affine,
        targets.features,
        wanted - targets.one_step,
        fitting,
        ~coordinates.constant,
        targets.tuning,
    )
    with torch.no_grad():
        base = targets.one_step + network.affine(targets.features)
    inputs = _principal_inputs(network, targets)
    _set_units(network, coordinates, (wanted - base)[fitting], variance[fitting])
    mean, mean_unit = coordinates.motion(wanted), coordinates.motion(network.location_unit)

    context = torch.repeat_interleave(columns["pairs"])  # of each pair
    sd_unit = coordinates.motion(network.spread_unit)
    own_size = (variance / sd_unit.square()).mean(1, keepdim=True).sqrt()
    excess = luck(odd / (sd_unit * own_size[context]), columns.pop("draws"))
    excess = torch.segment_reduce(excess, "mean", lengths=columns["pairs"]) if coordinates.size else variance
    # Channels with more spread count for more, as in the SD error, but none is ignored.
    sd_weight = SD_WEIGHT / (sd_unit * sd_unit.mean()).sqrt() if SQRT else SD_WEIGHT / sd_unit.mean()

    def loss(pairs: Int[Tensor, " pairs"]) -> Tensor:
        rows = context[pairs]
        location, spread, rest = network.heads(inputs[rows], base[rows])
        total = location.new_zeros(())
        if coordinates.layout.commands:
            bits = columns["bits"][pairs].transpose(0, 1)
            total = (
                total
                - network.commands(location, spread, coordinates).log_prob(bits).mean() / bits[0, 0].numel()
            )
        if coordinates.size:
            loc, sd = coordinates.motion(location), coordinates.motion(spread)
            # A distance, not its square, so that a few multimodal contexts do not dominate.
            total = total + (((loc - mean[rows]) / mean_unit).square().mean(1) + 0.01).sqrt().mean()
            # Least at σ² = E[variance], however few samples there are; it weighs errors in proportion to σ.
            total = total + (sd_weight * (sd * (1 + excess[rows]) + variance[rows] / sd)).mean() / 2
        if rest:
            samples = columns["even"][pairs] + odd[pairs]
            log_prob = network.gaussian(loc.detach(), sd.detach(), rest).log_prob(samples)
            total = (
                total
                - CORRELATION_WEIGHT
                * (log_prob + (sd.detach() / sd_unit).log().sum(1) + sd_unit.log().sum()).mean()
                / coordinates.size
            )
        return total

    pairs = torch.arange(len(context), device=context.device)
    is_fitting = context < len(fitting)
    return {
        "network": optimize(
            network.mlp,
            loss,
            pairs[is_fitting],
            pairs[~is_fitting],
            recipe.schedule,
            seed,
            "Fitting readouts",
            progress,
        )
    }


SQRT = True
