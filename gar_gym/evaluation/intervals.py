"""Estimates with 95% intervals."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

RESAMPLES = 20_000


class Interval(NamedTuple):
    """An estimate and the ends of its 95% interval, all in the same unit."""

    estimate: float
    low: float
    high: float


def success_rate(*tasks: Sequence[bool]) -> Interval:
    """The fraction of successes, averaged over tasks, with Wilson's interval.

    Over several tasks that is a little wide; but unlike a bootstrap's, it never shrinks to a point.
    """
    rate = float(np.mean([np.mean(outcomes) for outcomes in tasks]))
    trials = round(len(tasks) * stats.hmean([len(outcomes) for outcomes in tasks]))
    low, high = stats.binomtest(round(rate * trials), trials).proportion_ci(method="wilson")
    return Interval(rate, min(float(low), rate), max(float(high), rate))


def mean_interval(*tasks: Sequence[float], seed: int = 0) -> Interval:
    """The mean, averaged over tasks, with a percentile bootstrap interval from resampling within each."""
    arrays, rng = [np.asarray(values, dtype=float) for values in tasks], np.random.default_rng(seed)
    resamples = np.mean([_resampled_means(array, rng) for array in arrays], axis=0)
    return percentile_interval(np.mean([array.mean() for array in arrays]), resamples)


def success_difference(
    a: Mapping[Any, Sequence[float]], b: Mapping[Any, Sequence[float]], paired: bool = False, seed: int = 0
) -> Interval:
    """``a - b`` in points, from ``{task: outcomes}``: tasks weigh equally, with episodes resampled in each.

    Outcomes are booleans or scores from 0 to 1. If ``paired``, episodes of one index shared their start.
    """
    if not a or a.keys() != b.keys():
        raise ValueError(f"Both sides need the same tasks, at least one; got {list(a)} and {list(b)}.")
    rng, estimates, resamples = np.random.default_rng(seed), [], []
    for task in a:
        first, second = _outcomes(a[task], task), _outcomes(b[task], task)
        if paired and len(first) != len(second):
            raise ValueError(
                f"Paired outcomes of task {task!r} differ in number: {len(first)}, {len(second)}."
            )
        estimates.append(first.mean() - second.mean())
        if paired:
            resamples.append(_resampled_means(first - second, rng))
        else:
            resamples.append(_resampled_means(first, rng) - _resampled_means(second, rng))
    return percentile_interval(100 * np.mean(estimates), 100 * np.mean(resamples, axis=0))


def _outcomes(values: Sequence[float], task: Hashable) -> np.ndarray:
    array = np.asarray(values, dtype=float)
    if array.ndim != 1 or not array.size or not ((array >= 0) & (array <= 1)).all():
        raise ValueError(f"Task {task!r} needs a non-empty list of outcomes from 0 to 1.")
    return array


def _resampled_means(values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    # scipy.stats.bootstrap refuses a single episode.
    return np.concatenate([rng.choice(values, (500, len(values))).mean(1) for _ in range(RESAMPLES // 500)])


def percentile_interval(estimate: Any, resamples: np.ndarray) -> Interval:
    return Interval(float(estimate), *np.percentile(resamples, [2.5, 97.5]).tolist())
