"""How much wider than its own noise a policy explores."""

from __future__ import annotations

import math

import numpy as np
from jaxtyping import Bool, Float

_EPISODES_A_TRIAL = 100
_KEPT_SHARE = 2 / 3


class Widening:
    """Doubles the noise for as long as the returns survive it, and then holds the last factor that they did.

    A teacher with few demonstrations is narrow and wrong: its own noise seldom changes an outcome, so PPO has
    nothing to learn from. A factor survives if the mean return keeps two thirds of its height above the worst
    return at factor 1. With rewards only at success, that is two thirds of the successes.
    """

    def __init__(self, limit: float) -> None:
        self.factor, self._limit, self._settled = 1.0, limit, limit == 1
        self._passed, self._floor = 1.0, math.nan

    def adopt(self, factor: float) -> None:
        """Weights that were trained with another factor only work with that one."""
        if not math.isclose(factor, self.factor, rel_tol=1e-6):
            self.factor, self._settled = factor, True

    def start(self, envs: int) -> None:
        """Begin this factor's trial, in environments that are at the start of their episodes."""
        self._totals, self._counts = np.zeros(envs), np.zeros(envs, int)
        self._returns: list[float] = []

    def record(self, rewards: Float[np.ndarray, " envs"], dones: Bool[np.ndarray, " envs"]) -> None:
        if self._settled:
            return
        # Each environment has the same quota, or short episodes would count for too much.
        quota = math.ceil(_EPISODES_A_TRIAL / len(dones))
        self._totals += rewards
        self._returns += self._totals[dones & (self._counts >= 0) & (self._counts < quota)].tolist()
        self._counts += dones
        self._totals[dones] = 0
        if (self._counts >= quota).all():
            self._judge(float(np.mean(self._returns)), min(self._returns))
            self.start(len(dones))
            self._counts[~dones] = -1  # these episodes began under the last factor

    def _judge(self, mean: float, worst: float) -> None:
        if self.factor == 1:
            self._floor = worst + _KEPT_SHARE * (mean - worst)
        if mean > self._floor and not math.isclose(mean, self._floor):
            self._passed, self.factor = self.factor, min(2 * self.factor, self._limit)
        else:
            self.factor = self._passed
        self._settled = self.factor == self._passed
