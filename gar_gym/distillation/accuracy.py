"""How well readouts match the teacher at held-out contexts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from gar_gym.distillation.bank import Bank
from gar_gym.distillation.contexts import Split
from gar_gym.distributions import Gaussian
from gar_gym.readouts import Readouts

_LEVELS = (50, 90, 99)
# With fewer, quartiles say nothing.
FEWEST_CONTEXTS = 8
# What float32 may take from the mean log density of a policy's own chunks, in nats.
_MOST_LOST = 0.01
# With fewer independent draws, a Gaussian too would often look hollow.
_MIN_DRAWS = 12
# With fewer, the largest estimates of variance are mostly luck.
_MIN_DRAWS_FOR_TAIL = 128


def relative_errors(error: Float[Tensor, "contexts d"], true_mean: Float[Tensor, "contexts d"]) -> np.ndarray:
    """``100 ‖error‖ / ‖μ̂‖`` at each context whose mean is not zero."""
    size = true_mean.norm(dim=1)
    return (100 * error.norm(dim=1) / size)[size > 0].numpy(force=True)


def tail_ratios(variance: Float[Tensor, "contexts d"], true_variance: Float[Tensor, "contexts d"]) -> Tensor:
    """``v / v̂`` at the largest 1% of the teacher's variances."""
    largest = true_variance.flatten().topk(-(-true_variance.numel() // 100))
    return (variance.flatten()[largest.indices] / largest.values)[largest.values > 0]


def moment_errors(
    mean: Float[Tensor, "contexts d"],
    variance: Float[Tensor, "contexts d"],
    true_mean: Float[Tensor, "contexts d"],
    true_variance: Float[Tensor, "contexts d"],
) -> dict[str, Any]:
    """``100 ‖μ - μ̂‖ / ‖μ̂‖`` and ``100 ‖σ - σ̂‖ / ‖μ̂‖`` as quartiles over contexts, and the tail ratio.

    The tail ratio is the median of ``v / v̂`` over the largest 1% of the teacher's variances. Contexts whose
    mean is zero are left out, and a measure that nothing defines is None.
    """

    def quartiles(error: Tensor) -> list[float] | None:
        percent = relative_errors(error, true_mean)
        return np.percentile(percent, [25, 50, 75]).tolist() if percent.size else None

    ratios = tail_ratios(variance, true_variance)
    return {
        "contexts": len(mean),
        "mean_error": quartiles(mean - true_mean),
        "sd_error": quartiles(variance.sqrt() - true_variance.sqrt()),
        "tail_ratio": float(ratios.quantile(0.5)) if len(ratios) else None,
    }


def hollow(samples: Float[Tensor, "contexts samples d"]) -> Bool[Tensor, " contexts"]:
    """Where the teacher avoids its own mean, which is then no safe action.

    Along the direction in which the samples vary most, a Gaussian has 38% of them within half a standard
    deviation of the mean. A context is hollow if it has under 5% there.
    """
    centred = samples - samples.mean(1, keepdim=True)
    scores = (
        torch.linalg.eigh((centred @ centred.mT).double()).eigenvectors[..., -1] * samples.shape[1] ** 0.5
    )
    return ((scores.abs() < 0.5).float().mean(1) < 0.05) & (centred.abs().amax((1, 2)) > 1e-4)


@torch.no_grad()
def needs_float64(readouts: Readouts, banks: Sequence[Bank]) -> bool:
    """Whether rounding a chunk to float32 would move its density, as when large actions have fine noise."""
    coordinates, generator = readouts.coordinates, torch.Generator().manual_seed(0)

    def lost(gaussian: Gaussian, scale: Tensor, offset: Tensor) -> Tensor:
        scale, offset = coordinates.motion(scale), coordinates.motion(offset + torch.zeros_like(scale))
        noise = torch.randn(gaussian.loc.shape, generator=generator, dtype=torch.float32)
        chunk = torch.addcmul(offset, scale, gaussian.loc + gaussian.color(noise))
        return (
            0.5
            * (gaussian.whiten((chunk - offset) / scale - gaussian.loc) - noise).square().sum(-1).flatten()
        )

    shards = (shard for bank in banks for shard in bank.shards(Split.TUNING))
    losses = [[lost(readouts(s.features, s.one_step)[0], s.scale, s.offset) for s in shards]]
    if (mixture := readouts.mixture) is not None:
        passes = next(banks[0].passes(Split.TUNING))
        gaussian, _ = mixture(*mixture.prepare(passes.features(), passes.end, passes.cues), coordinates)
        losses.append([lost(gaussian, passes.scale, passes.offset)])
    return not all(torch.cat(each).mean() <= _MOST_LOST for each in losses)


@torch.no_grad()
def distance_to_samples(readouts: Readouts, banks: Sequence[Bank]) -> float:
    """The median RMS distance from the Gaussian's mean to the teacher's samples, at the tuning contexts."""
    distances = [
        (
            readouts.coordinates.motion(shard.samples)
            - readouts(shard.features, shard.one_step)[0].loc[:, None]
        )
        for bank in banks
        for shard in bank.shards(Split.TUNING)
    ]
    return float(torch.cat([each.square().mean(-1).sqrt().flatten() for each in distances]).median())


@torch.no_grad()
def held_out_summary(readouts: Readouts, banks: Sequence[Bank]) -> dict[str, Any] | None:
    """``moment_errors`` on the banks' evaluation contexts, in teacher units; None if there is no motion.

    It adds ``sd_error_floor`` (the median SD error that exact readouts would show against so few samples),
    ``coverage`` (the share of samples in each central interval) and the ``hollow`` contexts.
    """
    if not readouts.coordinates.size:
        return None
    split = Split.EVALUATION if any(bank.counts[Split.EVALUATION] for bank in banks) else Split.TUNING
    edges = torch.special.ndtri(0.5 + torch.tensor(_LEVELS, dtype=torch.float32) / 200)
    moments, coverage, floors, places = [], [], [], []
    for number, bank in enumerate(banks):
        draws = bank.samples[split] // (2 if bank.noise_scheme == "antithetic" else 1)
        for shard in bank.shards(split):
            gaussian, _ = readouts(shard.features, shard.one_step)
            samples = readouts.coordinates.motion(shard.samples)
            variance, mean = torch.var_mean(samples.to(gaussian.loc), dim=1, correction=0)
            moments.append((gaussian.loc, gaussian.variance(), mean, variance))
            scores = ((samples - gaussian.loc[:, None]) / gaussian.variance().sqrt()[:, None]).abs()
            coverage.append(torch.stack([(scores < edge).float().mean((1, 2)) for edge in edges], dim=1))
            floors.append(100 * (variance.sum(1) / (2 * draws)).sqrt() / mean.norm(dim=1))
            if draws >= _MIN_DRAWS:
                rows = torch.stack([shard.row, shard.episode], dim=1)[hollow(samples[:, :128])].tolist()
                places += [{"bank": number, "row": row, "episode": episode} for row, episode in rows]
    errors, floor = moment_errors(*map(torch.cat, zip(*moments, strict=True))), torch.cat(floors).nanmedian()
    return {
        **errors,
        **({} if errors["contexts"] >= FEWEST_CONTEXTS else {"mean_error": None, "sd_error": None}),
        **({} if split is Split.EVALUATION else {"split": "tuning"}),
        "tail_ratio": errors["tail_ratio"] if draws >= _MIN_DRAWS_FOR_TAIL else None,
        "sd_error_floor": float(floor) if floor.isfinite() else None,
        "coverage": dict(zip(map(str, _LEVELS), (100 * torch.cat(coverage).mean(0)).tolist(), strict=True)),
        "hollow": places if draws >= _MIN_DRAWS else None,
    }
