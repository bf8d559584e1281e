"""Timing policies side by side."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

WARM_UP = 5


def time_calls(
    calls: Mapping[str, Callable[[Any], Any]], observations: Sequence[Any], repeats: int, patience: float
) -> dict[str, Float[np.ndarray, " repeats"]]:
    """Milliseconds of each call, such as ``policy.act``, which must wait for its device.

    The calls take turns, in rotating order, so that a busy machine slows them all alike. After ``patience``
    seconds, two warm-up rounds and three timed ones are enough.
    """
    names, rounds, warm_up = list(calls), list[np.ndarray](), WARM_UP
    while len(rounds) < warm_up + repeats:
        seconds = np.zeros(len(names))
        for column in np.roll(np.arange(len(names)), len(rounds)):
            call, observation = calls[names[column]], observations[len(rounds) % len(observations)]
            start = time.perf_counter()
            call(observation)
            seconds[column] = time.perf_counter() - start
        rounds.append(seconds)
        if len(rounds) == 2 and WARM_UP * seconds.sum() > patience:
            warm_up = 2
        if len(rounds) >= warm_up + 3 and np.sum(rounds[warm_up:]) > patience:
            break
    return dict(zip(names, 1000 * np.transpose(rounds[warm_up:]), strict=True))


def measure_latency(
    calls: Mapping[str, Callable[[Any], Any]],
    observations: Sequence[Any],
    repeats: int = 64,
    patience: float = 30.0,
) -> dict[str, float]:
    """The median of each call's ``time_calls``."""
    return {
        name: float(np.median(ms)) for name, ms in time_calls(calls, observations, repeats, patience).items()
    }
