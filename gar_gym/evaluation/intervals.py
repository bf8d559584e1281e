"""Estimates with 95% intervals."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from gar_gym.evaluation.score_interval import Stratum, upper_margin

_Z = float(stats.norm.ppf(0.975))
# The exact interval of this level is a floor: alone, Wilson's covers as little as 84% near 0 and 1.
_FLOOR = 0.935
# With fewer episodes a task, its own variance cannot be told, so the tasks are pooled.
_FEWEST_IN_A_STRATUM = 4


class Interval(NamedTuple):
    """An estimate and the ends of its 95% interval, all in the same unit."""

    estimate: float
    low: float
    high: float


def success_rate(*tasks: Sequence[bool]) -> Interval:
    """The fraction of successes, averaged over tasks: Wilson's interval, widened where it falls short.

    Over several tasks it is a little wide, since their differences count as chance.
    """
    rate = float(np.mean([np.mean(outcomes) for outcomes in tasks]))
    trials = round(len(tasks) * stats.hmean([len(outcomes) for outcomes in tasks]))
    test = stats.binomtest(round(rate * trials), trials)
    ends = *test.proportion_ci(method="wilson"), *test.proportion_ci(_FLOOR, method="exact"), rate
    return Interval(rate, float(min(ends)), float(max(ends)))


def mean_interval(*tasks: Sequence[float]) -> Interval:
    """The mean, averaged over tasks. Values are taken to reach some way beyond those that were seen."""
    arrays = [np.asarray(values, dtype=float) for values in tasks]
    return _interval(_strata(arrays, *_likely_bounds(np.concatenate(arrays))))


def reward_interval(*tasks: Sequence[float]) -> Interval:
    """``mean_interval``; but rewards that lie from 0 to 1 are taken to have those bounds, as successes do."""
    arrays = [np.asarray(values, dtype=float) for values in tasks]
    seen = np.concatenate(arrays)
    if np.isin(seen, (0, 1)).all():
        return success_rate(*(each == 1 for each in arrays))
    return _interval(_strata(arrays, 0, 1)) if seen.min() >= 0 and seen.max() <= 1 else mean_interval(*tasks)


def success_difference(
    a: Mapping[Any, Sequence[float]], b: Mapping[Any, Sequence[float]], paired: bool = False, seed: int = 0
) -> Interval:
    """``a - b`` in points, from ``{task: outcomes}``, with a score interval. Tasks weigh equally.

    Outcomes are booleans or scores from 0 to 1. If ``paired``, episodes of one index shared their start.
    Nothing is drawn at random, so ``seed`` changes nothing.
    """
    if not a or a.keys() != b.keys():
        raise ValueError(f"Both sides need the same tasks, at least one; got {list(a)} and {list(b)}.")
    first, second = ([_outcomes(side[task], task) for task in a] for side in (a, b))
    if not paired:
        strata = _strata(first, 0, 1) + _strata([-each for each in second], -1, 0)
        return Interval(*(100 * each for each in _interval(strata)))
    for task, ours, theirs in zip(a, first, second, strict=True):
        if len(ours) != len(theirs):
            raise ValueError(
                f"Paired outcomes of task {task!r} differ in number: {len(ours)}, {len(theirs)}."
            )
    return Interval(
        *(100 * each for each in _interval(_strata(list(map(np.subtract, first, second)), -1, 1)))
    )


def percentile_interval(estimate: Any, resamples: np.ndarray) -> Interval:
    return Interval(float(estimate), *np.percentile(resamples, [2.5, 97.5]).tolist())


def _strata(tasks: Sequence[np.ndarray], low: float, high: float) -> list[Stratum]:
    """Whose means add up to the mean over tasks."""
    few = [each for each in tasks if len(each) < _FEWEST_IN_A_STRATUM]
    pools = [[each] for each in tasks if len(each) >= _FEWEST_IN_A_STRATUM]
    pools += [[each for each in few if len(each) == size] for size in sorted(set(map(len, few)))]
    shares = [len(pool) / len(tasks) for pool in pools]
    return [
        Stratum(s * np.concatenate(pool), s * low, s * high) for pool, s in zip(pools, shares, strict=True)
    ]


def _likely_bounds(seen: np.ndarray) -> tuple[float, float]:
    low, high = seen.min(), seen.max()
    if low == high:  # such as a sparse reward that was always won
        return min(low, 0), max(high, 0) if high else 1
    reach = max(0.5, 6 / len(seen)) * (high - low)
    return low - reach, high + reach


def _interval(strata: Sequence[Stratum]) -> Interval:
    estimate = float(sum(each.values.mean() for each in strata))
    mirrored = [Stratum(-each.values, -each.high, -each.low) for each in strata]
    below, above = (upper_margin(each, _Z) for each in (mirrored, strata))
    return Interval(estimate, estimate - below, estimate + above)


def _outcomes(values: Sequence[float], task: Hashable) -> np.ndarray:
    array = np.asarray(values, dtype=float)
    if array.ndim != 1 or not array.size or not ((array >= 0) & (array <= 1)).all():
        raise ValueError(f"Task {task!r} needs a non-empty list of outcomes from 0 to 1.")
    return array
