"""How close predicted moments are to the teacher's: the paper's Table 1 and tail ratio."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from gar_gym.distillation.bank import Bank
from gar_gym.distillation.contexts import Split
from gar_gym.readouts import Readouts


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
    size = true_mean.norm(dim=1)

    def quartiles(error: Tensor) -> list[float] | None:
        percent = (100 * error.norm(dim=1) / size)[size > 0].numpy(force=True)
        return np.percentile(percent, [25, 50, 75]).tolist() if percent.size else None

    largest = true_variance.flatten().topk(-(-true_variance.numel() // 100))
    ratios = (variance.flatten()[largest.indices] / largest.values)[largest.values > 0]
    return {
        "contexts": len(mean),
        "mean_error": quartiles(mean - true_mean),
        "sd_error": quartiles(variance.sqrt() - true_variance.sqrt()),
        "tail_ratio": float(ratios.quantile(0.5)) if len(ratios) else None,
    }


@torch.no_grad()
def held_out_errors(readouts: Readouts, bank: Bank) -> dict[str, Any]:
    """``moment_errors`` on the bank's evaluation contexts, in teacher units."""
    split = Split.EVALUATION if bank.counts[Split.EVALUATION] else Split.TUNING
    parts = []
    for shard in bank:
        rows = shard.split == split
        if rows.any():
            gaussian, _ = readouts(shard.features[rows], shard.one_step[rows])
            motion = readouts.coordinates.motion(shard.samples[rows])
            parts.append(
                (
                    gaussian.loc,
                    gaussian.variance(),
                    motion.mean(1),
                    ((motion - motion.mean(1, True)) ** 2).mean(1),
                )
            )
    return moment_errors(*map(torch.cat, zip(*parts, strict=True)))
