"""The default fit, which needs only a pair of samples at each context.

An antithetic pair ``f(ε), f(-ε)`` has an *even* part, their average, which is nearly the mean itself, and an
*odd* part, half their difference, which carries nearly all of the variance.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

from gar_gym.distillation.bank import Shard
from gar_gym.distillation.optimization import optimize
from gar_gym.distillation.regression import fit_affine
from gar_gym.distillation.targets import Targets
from gar_gym.distributions import Coordinates
from gar_gym.readouts.residual import ResidualNetwork
from gar_gym.support.randomness import PrivateGenerator

if TYPE_CHECKING:
    from gar_gym.distillation.recipes import Recipe

SD_WEIGHT = 16.0
# 0 leaves the principal components as they are, and 1 gives them all the same variance.
WHITENING = 0.4
_EPSILON = torch.finfo(torch.float32).eps
SURE_LATENT, _MAX_HOLD = 2.5, 20.0
_ROWS_FOR_COMPONENTS, _ROWS_FOR_SLOPE = 4096, 32_768


def summarize(shard: Shard, coordinates: Coordinates, recipe: Recipe) -> dict[str, Tensor]:
    """For each context its ``location``, ``variance`` and number of ``pairs``; for each pair the rest."""
    pairs = shard.draws.shape[1]
    first, second = coordinates.motion(shard.samples).chunk(2, dim=1)
    even, odd = (first + second) / 2, (first - second) / 2
    variance = odd.square().mean(1) + (even.var(1) if pairs > 1 and coordinates.size else 0)
    decoded = shard.decoded()
    # Otherwise the teacher's own chunks, which are rounded to float32, would be scored as impossible.
    resolution = _EPSILON * (
        coordinates.motion(decoded / shard.scale).abs().amax(1) / 2 + 8 * even.abs().amax(1)
    )
    bits = coordinates.is_on(decoded)
    return {
        "location": coordinates.with_commands(
            shard.samples.mean(1), SURE_LATENT * (2 * bits.float().mean(1) - 1)
        ),
        "variance": variance.maximum(resolution.square()).clamp_min(1e-24),
        "pairs": torch.full((len(odd),), pairs),
        "even": even.flatten(0, 1),
        "odd": odd.flatten(0, 1),
        "draws": shard.draws.flatten(0, 1).flatten(1),
        "bits": torch.stack(bits.chunk(2, dim=1), dim=2).flatten(0, 1),
    }


def control_variate(
    odd: Float[Tensor, "pairs d"], draws: Float[Tensor, "pairs noise"]
) -> Float[Tensor, "pairs d"]:
    """How much each ``odd²`` overstates its variance, as a fraction of it, by the luck of the draw.

    The sampler is close to linear in its noise, ``odd ≈ σ (J ε)``, and ``(J ε)²`` has a known mean. So this
    is a control variate: its own mean is zero whatever ``J`` is. ``odd`` is given in units of about ``σ``.
    """
    excess = torch.zeros_like(odd)
    # Each half's J comes from the other half, so that it cannot have memorised these draws.
    for ours, theirs in ((slice(0, None, 2), slice(1, None, 2)), (slice(1, None, 2), slice(0, None, 2))):
        stride = len(odd) // (2 * _ROWS_FOR_SLOPE) + 1
        noise, result = draws[theirs][::stride], odd[theirs][::stride]
        ridge = 10 * torch.eye(noise.shape[1]).to(noise)
        slope = torch.linalg.solve(noise.T @ noise + ridge, noise.T @ result)
        guess = draws[ours] @ functional.normalize(slope, dim=0)
        explained = functional.cosine_similarity(guess, odd[ours], dim=0).square()
        excess[ours] = explained.clamp(max=0.95) * (guess.square() - 1)
    return excess


@torch.no_grad()
def set_principal_components(
    network: ResidualNetwork, features: Float[Tensor, "rows execute features"], fitting: int, whitening: float
) -> Float[Tensor, "rows components"]:
    """Take them from the first ``fitting`` rows, partly whitened, and return every row's inputs."""
    flat = features.flatten(1)
    sample = flat[: fitting : fitting // _ROWS_FOR_COMPONENTS + 1]
    # Components beyond half the number of contexts would only tell those contexts apart.
    rank = min(network.components.shape[1], max(len(sample) // 2, 1))
    _, singular, vectors = torch.svd_lowrank(sample, q=rank, niter=1)
    strength = singular.square() / len(sample)
    components = vectors / (strength + 1e-4 * strength.mean() + 1e-12) ** (whitening / 2)
    inputs = flat @ components
    size = inputs[:fitting].square().mean().sqrt().clamp_min(1e-6)
    network.components[:, :rank] = components / size
    inputs = functional.pad(inputs / size, (0, len(network.input_limit) - rank))
    network.input_limit.copy_(inputs[:fitting].abs().amax(0))
    return inputs.clamp(-network.input_limit, network.input_limit)


@torch.no_grad()
def set_units(network: ResidualNetwork, coordinates: Coordinates, residual: Tensor, variance: Tensor) -> None:
    def per_coordinate(motion: Tensor, command: float) -> Tensor:
        return coordinates.scatter(motion).where(coordinates.free, command)

    sd = variance.mean(0).sqrt()
    # The floor keeps a mean that is already exact from magnifying its own rounding.
    unit = coordinates.motion(residual).square().mean(0).sqrt().maximum(0.01 * sd)
    network.location_unit.copy_(per_coordinate(unit, SURE_LATENT))
    network.spread_unit.copy_(per_coordinate(sd, 1.0))
    network.spread_limit.copy_(per_coordinate(1.5 * variance.amax(0).sqrt(), _MAX_HOLD))


class _Loss:
    """The loss of a minibatch of pairs. It sets the network's units, which need the fitted affine part."""

    def __init__(
        self, network: ResidualNetwork, coordinates: Coordinates, targets: Targets, recipe: Recipe
    ) -> None:
        self.network, self.coordinates, self.columns = network, coordinates, targets.columns
        location, variance, pairs = (targets.columns[name] for name in ("location", "variance", "pairs"))
        self.context = torch.repeat_interleave(pairs)  # of each pair
        self.base = targets.one_step + network.affine(targets.features).detach()
        self.inputs = set_principal_components(network, targets.features, len(targets.fitting), WHITENING)
        # A teacher much narrower than the mean's error would leave its own chunks no likelihood.
        missed = coordinates.motion(location - self.base)[targets.tuning].abs().median(0).values
        floor = (0.5 * missed - variance.median(0).values.sqrt()).clamp_min(0)
        variance = self.columns["variance"] = variance.maximum(floor.square())
        set_units(network, coordinates, (location - self.base)[targets.fitting], variance[targets.fitting])
        if not recipe.command_chain:
            network.spread_limit[:, [command.index for command in coordinates.layout.commands]] = 0
        self.mean, self.mean_unit = coordinates.motion(location), coordinates.motion(network.location_unit)
        self.sd_unit = coordinates.motion(network.spread_unit)
        # Channels with more spread count for more, as they do in the SD error, but none is ignored.
        self.sd_weight = SD_WEIGHT / (2 * (self.sd_unit * self.sd_unit.mean()).sqrt())
        own_size = (variance / self.sd_unit.square()).mean(1, keepdim=True).sqrt()
        excess = control_variate(
            self.columns["odd"] / (self.sd_unit * own_size[self.context]), self.columns.pop("draws")
        )
        self.excess = torch.segment_reduce(excess, "mean", lengths=pairs) if coordinates.size else variance
        self.excess = self.excess * recipe.control_variate

    def __call__(self, pairs: Int[Tensor, " pairs"]) -> Tensor:
        network, coordinates, columns = self.network, self.coordinates, self.columns
        rows = self.context[pairs]
        location, spread, correlations = network.heads(self.inputs[rows], self.base[rows])
        terms = []
        if coordinates.layout.commands:
            bits = columns["bits"][pairs].transpose(0, 1)
            terms.append(-network.commands(location, spread, coordinates).log_prob(bits) / bits[0, 0].numel())
        if coordinates.size:
            loc, sd = coordinates.motion(location), coordinates.motion(spread)
            # A distance, not its square, so that a few multimodal contexts do not dominate.
            terms.append((((loc - self.mean[rows]) / self.mean_unit).square().mean(1) + 0.01).sqrt())
            # Least at σ² = E[variance], however few the samples; errors count in proportion to σ.
            terms.append(self.sd_weight * (sd * (1 + self.excess[rows]) + columns["variance"][rows] / sd))
        if correlations.shape[-1]:
            # About the predicted mean, so that the teacher's own chunks get a calibrated likelihood.
            scores = ((columns["even"][pairs] + columns["odd"][pairs] - loc) / sd).detach()
            standard = network.gaussian(torch.zeros_like(scores), torch.ones_like(scores), correlations)
            terms.append(-standard.log_prob(scores) / coordinates.size)
        return torch.stack([term.mean() for term in terms]).sum()


def train(
    network: ResidualNetwork,
    coordinates: Coordinates,
    targets: Targets,
    recipe: Recipe,
    seed: int,
    generator: PrivateGenerator,
    progress: bool,
) -> dict[str, Any]:
    """Fit ``network`` to the columns of ``summarize``, and report."""
    if not coordinates.size and not coordinates.layout.commands:
        return {}
    residual = targets.columns["location"] - targets.one_step
    fit_affine(
        network.affine, targets.features, residual, targets.fitting, ~coordinates.constant, targets.tuning
    )
    with generator:  # the principal components are found from random directions
        loss = _Loss(network, coordinates, targets, recipe)
    is_fitting = loss.context < len(targets.fitting)
    fitting, tuning = is_fitting.nonzero()[:, 0], (~is_fitting).nonzero()[:, 0]
    report = optimize(network.mlp, loss, fitting, tuning, recipe.schedule, seed, "Fitting readouts", progress)
    return {"network": report}
