"""Score intervals for a weighted sum of means of bounded values.

A value is in the interval if the estimate lies within ``z`` standard errors of it, where the error is that of
the likeliest distributions with that value. Those may put weight on a bound that was never seen, so the
interval never shrinks to a point. For a paired difference in success it is Tango's interval, and for an
unpaired one Miettinen and Nurminen's; both with a continuity correction.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import optimize

# The continuity correction, as a share of the step by which one value moves the estimate. Within a few
# steps of the bound, counts are so skewed that the uncorrected interval covers as little as 86%.
_NEAR_THE_BOUND, _ELSEWHERE, _FEW_STEPS = 0.5, 0.2, 6


class Stratum(NamedTuple):
    """Independent values between ``low`` and ``high``. The estimate is the sum of each stratum's mean."""

    values: Float[np.ndarray, " n"]
    low: float
    high: float


def upper_margin(strata: Sequence[Stratum], z: float) -> float:
    """How far above the estimate the interval ends."""
    tallies = [np.unique(each.values, return_counts=True) for each in strata]
    # Each value as its distance below the upper bound. Strata are padded with values of no weight.
    gaps, shares = np.ones((2, len(strata), max(len(values) for values, _ in tallies))) * [[[1]], [[0]]]
    for row, (stratum, (values, counts)) in enumerate(zip(strata, tallies, strict=True)):
        gaps[row, : len(values)], shares[row, : len(values)] = stratum.high - values, counts / counts.sum()
    sizes, room = np.array([[len(each.values)] for each in strata]), float((shares * gaps).sum())
    step = max(np.ptp(each.values) / len(each.values) for each in strata)
    continuity = step * (_NEAR_THE_BOUND if room < _FEW_STEPS * step else _ELSEWHERE)
    if room <= continuity + 1e-12 * max(each.high - each.low for each in strata):
        return room

    def tilted(strength: float) -> tuple[float, float]:
        """The rise in the sum, and its variance, under a Lagrange multiplier of this strength."""
        costs = strength * gaps / sizes
        level = np.maximum((shares - costs).max(1, keepdims=True), 0)
        for _ in range(
            100
        ):  # Newton's steps from below, to the level at which the weights add up to 1 or less
            weights = shares / (level + costs)
            total = weights.sum(1, keepdims=True)
            rise = (total - 1).clip(min=0) * total / (weights / (level + costs)).sum(1, keepdims=True)
            if rise.max() < 1e-12:
                break
            level += rise
        mean, square = ((weights * gaps**power).sum(1, keepdims=True) for power in (1, 2))
        return room - float(mean.sum()), float(((square - mean**2) / np.maximum(sizes - 1, 1)).sum())

    def excess(log_strength: float) -> float:
        rise, variance = tilted(np.exp(log_strength) / room)
        return rise - continuity - 1e-9 * room - z * max(variance, 0) ** 0.5  # below zero while nothing moves

    if excess(30) <= 0:
        return room
    return tilted(np.exp(optimize.brentq(excess, -20, 30, xtol=1e-7)) / room)[0] if excess(-20) < 0 else 0.0
