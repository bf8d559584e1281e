"""How well readouts recover the teacher's mean and variances, at held-out contexts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from gar_gym.analysis.sampling import Contexts, percentiles
from gar_gym.distillation import Bank
from gar_gym.distillation.accuracy import relative_errors, tail_ratios
from gar_gym.policies.gar import GARPolicy
from gar_gym.readouts import Readouts
from gar_gym.teachers import Teacher
from gar_wrappers.layout import whole_number

BINS, SCATTER_POINTS = 24, 3000
_NESTED = 32, 128


@dataclass(frozen=True)
class Reference:
    """The teacher's moments at held-out contexts ``[contexts, execute, dim]``, in teacher units.

    Attributes:
        independent: Unbiased variances from a third as many other samples.
        nested: Means from the first so many samples alone.
    """

    contexts: Contexts
    samples: int
    mean: Tensor
    variance: Tensor
    independent: Tensor
    nested: dict[int, Tensor]

    def judge(self, readouts: Readouts) -> dict[str, Any]:
        """The errors, tail, calibration and convergence of one fit."""
        policy, moments = GARPolicy(self.contexts.teacher, readouts).gaussian(), []
        for _, batch in self.contexts.each("", progress=False):
            gaussian = policy.distribution(batch).gaussian
            moments.append(torch.cat([gaussian.loc, gaussian.variance()]).float().numpy(force=True))
        mean, variance = torch.from_numpy(np.stack(moments, axis=1))
        true_mean, true_variance = (self.motion(readouts, each) for each in (self.mean, self.variance))
        return {
            "mean_error": percentiles(relative_errors(mean - true_mean, true_mean)),
            "sd_error": percentiles(relative_errors(variance.sqrt() - true_variance.sqrt(), true_mean)),
            **variance_accuracy(variance, true_variance),
            "convergence": readouts.summary.get("optimization", {}),
        }

    @staticmethod
    def motion(readouts: Readouts, chunks: Tensor) -> Float[Tensor, "contexts d"]:
        if not readouts.coordinates.size:
            raise ValueError(
                "This teacher has no continuous coordinate that varies, so no moments to recover."
            )
        return chunks.flatten(-2)[:, readouts.coordinates.free_index.cpu()]


def teacher_reference(
    teacher: Teacher,
    observations: Any,
    *,
    bank: Bank | None = None,
    contexts: int = 600,
    samples: int = 384,
    episodes: Any = None,
    seed: int = 0,
    progress: bool = True,
) -> Reference:
    """Sample the teacher afresh, at the contexts that ``bank`` held out, or else at any observations."""
    samples = whole_number("samples", samples, minimum=12)
    chosen = Contexts(teacher, observations, contexts, episodes=episodes, bank=bank, seed=seed)
    counts, moments = [count for count in _NESTED if count < samples], []
    for row, batch in chosen.each("Sampling the teacher", progress):
        own, other = chosen.samples(row, batch, samples + samples // 3).cpu().split(samples)
        means = [own[:count].mean(0) for count in counts]
        moments.append(torch.stack([own.mean(0), own.var(0, correction=0), other.var(0), *means]))
    mean, variance, independent, *nested = torch.stack(moments, dim=1)
    return Reference(chosen, samples, mean, variance, independent, dict(zip(counts, nested, strict=True)))


def variance_accuracy(
    variance: Float[Tensor, "contexts d"], target: Float[Tensor, "contexts d"]
) -> dict[str, Any]:
    """The largest 1% of targets; and percentiles 10, 50 and 90 of the estimates in bins of log target."""
    ratios = tail_ratios(variance, target)
    targets, estimates = (each[target > 0].numpy() for each in (target, variance))
    logs, calibration = np.log(targets), []
    bins = np.digitize(logs, np.histogram_bin_edges(logs, BINS)[1:-1])
    for number in np.unique(bins):
        inside = bins == number
        calibration.append(
            [float(np.median(targets[inside])), *np.percentile(estimates[inside], [10, 50, 90]).tolist()]
        )
    shown = np.random.default_rng(0).permutation(len(targets))[:SCATTER_POINTS]
    return {
        "tail_ratio": float(ratios.quantile(0.5)) if len(ratios) else None,
        "tail_error": float(100 * (ratios - 1).abs().quantile(0.5)) if len(ratios) else None,
        "calibration": calibration,
        "scatter": [[float(f"{value:.3g}") for value in each[shown]] for each in (targets, estimates)],
    }


def moment_recovery(
    policies: GARPolicy | Mapping[str, GARPolicy], observations: Any, **options: Any
) -> dict[str, Any]:
    """Judge policies of one teacher against its fresh samples, beside an independent estimate.

    Errors are percentiles 25, 50, 75 and 90 over the contexts whose mean is not zero. The options are
    ``teacher_reference``'s. Without ``bank``, the observations should be ones that no policy was fitted to.
    """
    named = {"GAR": policies} if isinstance(policies, GARPolicy) else policies
    if not named:
        raise ValueError("There is no policy to judge.")
    reference = teacher_reference(next(iter(named.values())).teacher, observations, **options)
    return recovery(reference, {name: each.readouts for name, each in named.items()})


def recovery(reference: Reference, fits: Mapping[str, Readouts]) -> dict[str, Any]:
    first = next(iter(fits.values()))
    mean, variance, independent = (
        reference.motion(first, each) for each in (reference.mean, reference.variance, reference.independent)
    )
    return {
        "contexts": len(mean),
        "held_out": reference.contexts.held_out,
        "samples": reference.samples,
        "zero_means": int((mean.norm(dim=1) == 0).sum()),
        "fits": {name: reference.judge(readouts) for name, readouts in fits.items()},
        "independent": variance_accuracy(independent, variance),
        "mean_stability": {
            str(count): float((reference.motion(first, each) - mean).square().mean())
            for count, each in reference.nested.items()
        },
    }
