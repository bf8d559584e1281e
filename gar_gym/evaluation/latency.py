"""Timing policies side by side."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

WARM_UP = 5
# The machine is busy if other work interrupted over this share of the rounds, of any one call.
_MOST_INTERRUPTED = 0.2


@dataclass(frozen=True)
class Timings:
    """For each round and call, milliseconds by the clock and of this thread's own work."""

    names: list[str]
    elapsed: Float[np.ndarray, "rounds calls"]
    worked: Float[np.ndarray, "rounds calls"]
    interrupted: Bool[np.ndarray, "rounds calls"]

    @property
    def is_busy(self) -> bool:
        return bool(self.interrupted.mean(0).max() > _MOST_INTERRUPTED)

    def typical(self) -> dict[str, float]:
        """Each call's median; or on a busy machine, its least disturbed round.

        Medians would then mislead: a short call often slips between interruptions, and a long one never does.
        """
        if not self.is_busy:
            return dict(zip(self.names, np.median(self.elapsed, axis=0).tolist(), strict=True))
        calm = ~self.interrupted
        waits = calm.any(0) & ~(calm & (self.worked > 0.5 * self.elapsed)).any(0)  # as for a server's answer
        least = np.where(waits, self.elapsed.min(0), self.worked.min(0))
        return dict(zip(self.names, least.tolist(), strict=True))


def time_calls(
    calls: Mapping[str, Callable[[Any], Any]], observations: Sequence[Any], repeats: int, patience: float
) -> Timings:
    """Time each call, such as ``policy.act``, which must wait for its device.

    The calls take turns, in rotating order, so that any drift slows them all alike. After ``patience``
    seconds, two warm-up rounds and three timed ones are enough.
    """
    names, rounds, warm_up = list(calls), list[np.ndarray](), WARM_UP
    while len(rounds) < warm_up + repeats:
        costs = np.zeros((3, len(names)))
        for column in np.roll(np.arange(len(names)), len(rounds)):
            call, observation = calls[names[column]], observations[len(rounds) % len(observations)]
            switches, work, start = _switches(), time.thread_time(), time.perf_counter()
            call(observation)
            costs[:, column] = time.perf_counter() - start, time.thread_time() - work, _switches() - switches
        rounds.append(costs)
        if len(rounds) == 2 and WARM_UP * costs[0].sum() > patience:
            warm_up = 2
        if len(rounds) >= warm_up + 3 and np.sum([each[0] for each in rounds[warm_up:]]) > patience:
            break
    elapsed, worked, switched = np.stack(rounds[warm_up:], axis=1)
    return Timings(names, 1000 * elapsed, 1000 * worked, (switched > 0) & (elapsed > 1.15 * worked))


def measure_latency(
    calls: Mapping[str, Callable[[Any], Any]],
    observations: Sequence[Any],
    repeats: int = 64,
    patience: float = 30.0,
) -> dict[str, float]:
    """Milliseconds of each call: the median, or on a busy machine what it takes when it is left alone."""
    return time_calls(calls, observations, repeats, patience).typical()


def _switches() -> int:
    """How often the system has taken the processor away. Windows does not say."""
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)).ru_nivcsw
