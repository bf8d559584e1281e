"""Fitting the narrow components: a regression from each sample's own pass to that sample."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from gar_gym.distillation.accuracy import distance_to_samples
from gar_gym.distillation.bank import Bank
from gar_gym.distillation.contexts import Split
from gar_gym.distillation.optimization import Schedule, optimize
from gar_gym.distillation.recipes import DEFAULT_COMPONENTS, Recipe
from gar_gym.distillation.regression import fit_affine, ridge, standardize
from gar_gym.distillation.residual import SURE_LATENT, set_principal_components, set_units
from gar_gym.distributions import Coordinates
from gar_gym.readouts import Readouts
from gar_gym.readouts.mixture import Mixture
from gar_gym.support.randomness import PrivateGenerator

# A component's standard deviation, over the fit's mean absolute error. Wider ones lose success.
WIDTH = 0.5
WHITENING = 0.1
# Components must come this much nearer to held-out samples than the mean does, or they know too little.
_USEFUL_SHARE = 0.8
_WIDTH_WEIGHT, _NARROWEST, _SMALL_ERROR, _SHRINKAGE = 0.03, 0.02, 0.2, 0.01
# The loss of an error of about 1% of the teacher's noise.
_ENOUGH = 0.1
_MOST_EPOCHS, _FEWEST_UPDATES = 100, 200
_EPSILON, _COARSE_ROUNDING = torch.finfo(torch.float32).eps, torch.finfo(torch.bfloat16).eps
# The linear parts are solved on a sample, since all the features would not fit in memory.
_SAMPLED_ROWS, _SAMPLED_FLOATS, _MOST_TUNING_ROWS = 16_384, 2**26, 4096


class _Rows(NamedTuple):
    """Samples. ``location`` holds a latent mean for each command, and ``resolution`` float32's rounding.

    ``deviation`` is the motion less its context's mean.
    """

    features: Float[Tensor, "rows execute features"]
    end: Float[Tensor, "rows execute dim"]
    cues: Float[Tensor, "rows cues"]
    location: Float[Tensor, "rows execute dim"]
    bits: Bool[Tensor, "rows execute commands"]
    resolution: Float[Tensor, "rows d"]
    deviation: Float[Tensor, "rows d"]


class _Prepared(NamedTuple):
    """The first ``fitting`` rows are fitted, and the others tune. No error is put below ``resolution``."""

    inputs: Float[Tensor, "rows inputs"]
    base: Float[Tensor, "rows execute dim"]
    location: Float[Tensor, "rows execute dim"]
    bits: Bool[Tensor, "rows execute commands"]
    resolution: Float[Tensor, " d"]
    fitting: int


def _rows(banks: Sequence[Bank], split: Split, coordinates: Coordinates) -> Iterator[_Rows]:
    for passes in (each for bank in banks for each in bank.passes(split)):
        device = coordinates.free.device
        passes = replace(passes, **{name: part.to(device) for name, part in vars(passes).items()})
        decoded = torch.addcmul(passes.offset, passes.scale, passes.samples)
        bits = coordinates.is_on(decoded)
        location = coordinates.with_commands(passes.samples, SURE_LATENT * (2.0 * bits - 1))
        motion = coordinates.motion(passes.samples)
        resolution = _EPSILON * (coordinates.motion(decoded / passes.scale).abs() + motion.abs())
        deviation = motion - motion.mean(1, keepdim=True)
        columns = passes.features(), passes.end, passes.cues, location, bits, resolution, deviation
        yield _Rows(*(column.flatten(0, 1) for column in columns))


def _sampled(parts: Iterator[_Rows], share: float, generator: torch.Generator) -> _Rows:
    def some(part: _Rows) -> list[Tensor]:
        rows = torch.randperm(count := len(part.end), generator=generator)[: int(share * count) + 1]
        return [column[rows] for column in part]

    return _Rows(*map(torch.cat, zip(*map(some, parts), strict=True)))


@torch.no_grad()
def _fit_linear_parts(mixture: Mixture, coordinates: Coordinates, rows: _Rows, count: int) -> None:
    """``rows`` has ``count`` fitting samples, and then tuning ones. Their features are overwritten."""
    network, (features, end, cues, location, *_) = mixture.network, rows
    fitting, tuning = torch.arange(len(end), device=end.device).split([count, len(end) - count])
    standardize(features, count, mixture.feature_mean, mixture.feature_gain)
    fit_affine(network.affine, features, location - end, fitting, ~coordinates.constant, tuning)
    principal = set_principal_components(network, features, count, WHITENING)
    mixture.cue_slope.copy_(ridge(cues, principal, count))
    inputs = torch.cat([principal - cues @ mixture.cue_slope, cues], -1)
    mixture.skip.copy_(ridge(inputs, (location - end - network.affine(features)).flatten(1), count))


def add_mixture(
    readouts: Readouts, banks: Sequence[Bank], recipe: Recipe, seed: int, device: torch.device, progress: bool
) -> dict[str, Any]:
    """Fit narrow components, and add them if they were asked for or are of use. Returns a report."""
    plan, coordinates, x_shape = banks[0].pass_plan, deepcopy(readouts.coordinates), readouts.noise.shape
    assert plan is not None
    is_asked_for = bool(recipe.components) or len(plan.times) > 1
    if not (is_asked_for or coordinates.size):  # a chain already gives commands alone all that they need
        return {"kept": False, "error_share": 1.0}
    count, cues = recipe.components or DEFAULT_COMPONENTS, x_shape[0] * len(plan.runs) * plan.channels + 1
    with PrivateGenerator(seed):
        mixture = Mixture(coordinates, readouts.architecture["features"], x_shape, count, plan.times, cues)
    mixture, coordinates = mixture.float().to(device), coordinates.to(device)
    rows, response = _read(mixture, coordinates, banks, seed)
    if not plan.is_precise:  # its rounding changes with the batch's size, so between act and log_prob
        size = coordinates.motion(rows.location).square().mean(0).sqrt().clamp_min(1)
        rows = rows._replace(resolution=rows.resolution.maximum(_COARSE_ROUNDING * size))
    noises = plan.fixed_noises(count, x_shape, response, seed)
    mixture.starts[-count:], mixture.cues[-count:] = (
        plan.starts(noises),
        plan.cues(noises, noises.new_ones(count)),
    )
    teacher_sd = readouts.network.spread_unit.to(device)
    report, error = _train(
        mixture, coordinates, rows, teacher_sd, _schedule(recipe.schedule, rows.fitting), seed, progress
    )
    share = error / max(distance_to_samples(readouts, banks), 1e-30) if coordinates.size else 1.0
    if is_kept := is_asked_for or share <= _USEFUL_SHARE:
        readouts.mix(mixture.requires_grad_(False).cpu())
    return {"kept": is_kept, "error_share": share, "optimization": report}


@torch.no_grad()
def _read(
    mixture: Mixture, coordinates: Coordinates, banks: Sequence[Bank], seed: int
) -> tuple[_Prepared, Float[Tensor, "cues-1 d"]]:
    """Solve the linear parts, and reduce every sample by them. Also gives the chunk's response to noise."""
    splits, generator = (Split.FITTING, Split.TUNING), torch.Generator().manual_seed(seed)
    counts = [sum(bank.counts[split] * bank.passes_each(split) for bank in banks) for split in splits]
    most = min(_SAMPLED_ROWS, _SAMPLED_FLOATS // mixture.feature_mean.numel())
    parts = [
        _sampled(_rows(banks, split, coordinates), wanted / count, generator)
        for split, count, wanted in zip(splits, counts, (most, most // 4), strict=True)
    ]
    sampled, sample = len(parts[0].end), _Rows(*map(torch.cat, zip(*parts, strict=True)))
    del parts
    with PrivateGenerator(seed):  # the principal components are found from random directions
        _fit_linear_parts(mixture, coordinates, sample, sampled)
    resolution, size = 64 * sample.resolution.amax(0), sample.cues.shape[1] - 1
    response = ridge(sample.cues[:, :size], sample.deviation, sampled)
    del sample
    columns = (
        (*mixture.prepare(*rows[:3]), rows.location, rows.bits)
        for split in splits
        for rows in _rows(banks, split, coordinates)
    )
    inputs, base, location, bits = map(torch.cat, zip(*columns, strict=True))
    return _Prepared(inputs, base, location, bits, resolution, counts[0]), response


def _train(
    mixture: Mixture,
    coordinates: Coordinates,
    rows: _Prepared,
    teacher_sd: Float[Tensor, "execute dim"],
    schedule: Schedule,
    seed: int,
    progress: bool,
) -> tuple[dict[str, Any], float]:
    """Returns a report, and the median RMS error of the motion at the tuning samples."""
    inputs, base, location, bits, resolution, count = rows
    fitting, tuning = torch.arange(len(base), device=base.device).split([count, len(base) - count])
    tuning, chunk = tuning[:: len(tuning) // _MOST_TUNING_ROWS + 1], coordinates.motion(location)
    # An error that is small beside the teacher's own noise is not magnified, so an easy fit ends early.
    residual = (location - base)[tuning].abs().maximum(_SMALL_ERROR * teacher_sd)
    variance = coordinates.motion(residual).maximum(resolution).square()
    set_units(mixture.network, coordinates, residual, variance)
    unit = coordinates.motion(mixture.network.location_unit)
    floor = (resolution / unit).clamp_min(_NARROWEST)

    def loss(rows: Int[Tensor, " rows"]) -> Tensor:
        (gaussian, commands), terms = mixture(inputs[rows], base[rows], coordinates), []
        if coordinates.layout.commands:
            terms.append(-commands.log_prob(bits[rows]) / bits[0].numel())
        if coordinates.size:
            missed, sd = (gaussian.loc - chunk[rows]) / unit, gaussian.scale / unit
            # A distance, not its square: where the teacher jumps between modes, it picks one of them.
            terms.append((missed.square().mean(1) + 1e-3).sqrt())
            # Least where sd is the mean absolute error, and never negative.
            terms.append(_WIDTH_WEIGHT * ((sd / floor).log() + (missed.detach().abs() + floor) / sd))
        return torch.stack([term.mean() for term in terms]).sum()

    if not coordinates.size and not coordinates.layout.commands:
        return {}, 0.0
    report = optimize(
        mixture.network.mlp, loss, fitting, tuning, schedule, seed, "Fitting components", progress
    )
    with torch.no_grad():
        gaussian, _ = mixture(inputs[tuning], base[tuning], coordinates)
        missed = gaussian.loc - chunk[tuning]
        # Rounding is white, so it needs room in every direction.
        white = (resolution / gaussian.scale.median(0).values).square().clamp(max=1)
        _set_noise(mixture, coordinates, missed / gaussian.scale, float(white.mean().nan_to_num()))
        ratio = coordinates.motion(teacher_sd) / (WIDTH * gaussian.scale.square().mean(0).sqrt())
        mixture.narrowness.copy_(ratio.log().mean().nan_to_num().exp())
    return report, float(missed.square().mean(1).sqrt().median())


def _schedule(own: Schedule, rows: int) -> Schedule:
    """From the Gaussian's. A regression has no sampling noise to average out, so it needs less decay."""
    batch_size = 2 * own.batch_size
    updates = max(_MOST_EPOCHS * rows // batch_size, _FEWEST_UPDATES)
    return replace(
        own,
        batch_size=batch_size,
        weight_decay=0.4 * own.weight_decay,
        enough=_ENOUGH,
        tolerance=max(own.tolerance, 3e-3),
        evaluate_every=own.evaluate_every * 3 // 2,
        max_updates=min(updates, max(own.max_updates * 3 // 4, 1)) if own.max_updates else updates,
    )


def _set_noise(
    mixture: Mixture, coordinates: Coordinates, errors: Float[Tensor, "rows d"], white: float
) -> None:
    """The components' noise is as smooth as the fit's errors, and narrower."""
    directions = torch.nn.functional.normalize(errors.double(), dim=1)  # so that no outlier dominates
    columns = torch.nn.functional.normalize(directions, dim=0)
    identity = torch.eye(coordinates.size).to(columns)
    shrinkage = max(_SHRINKAGE, white, coordinates.size / (coordinates.size + len(errors)))
    correlation = (columns.T @ columns).lerp(identity, shrinkage).where(identity == 0, 1.0)
    mixture.correlation_tril.copy_(torch.linalg.cholesky(correlation))
    mixture.network.spread_unit[coordinates.free] *= WIDTH
