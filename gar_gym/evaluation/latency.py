"""Timing policies side by side."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

WARM_UP = 5


def measure_latency(
    calls: Mapping[str, Callable[[Any], Any]],
    observations: Sequence[Any],
    repeats: int = 64,
    patience: float = 30.0,
) -> dict[str, float]:
    """Median milliseconds of each call, such as ``policy.act``, which must wait for its device.

    The calls take turns, in rotating order, so that a busy machine slows them all alike. After ``patience``
    seconds, five repeats are enough.
    """
    names, seconds = list(calls), np.zeros((WARM_UP + repeats, len(calls)))
    for repeat in range(len(seconds)):
        if repeat >= 2 * WARM_UP and seconds.sum() > patience:
            seconds = seconds[:repeat]
            break
        for column in np.roll(np.arange(len(names)), repeat):
            call, observation = calls[names[column]], observations[repeat % len(observations)]
            start = time.perf_counter()
            call(observation)
            seconds[repeat, column] = time.perf_counter() - start
    return dict(zip(names, (1000 * np.median(seconds[WARM_UP:], axis=0)).tolist(), strict=True))
