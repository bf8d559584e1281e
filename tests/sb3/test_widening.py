import numpy as np
import pytest

from gar_gym.sb3.widening import Widening


def settled(success_at, limit=16, envs=8, won=1.0, lost=0.0):
    """Successes take 2 steps and failures 20. Each episode's chance is that of the factor it began under."""
    widening, rng = Widening(limit), np.random.default_rng(0)
    widening.start(envs)
    left, wins = np.zeros(envs, int), np.zeros(envs, bool)
    for _ in range(4000):
        fresh = left == 0
        wins[fresh] = rng.random(fresh.sum()) < success_at(widening.factor)
        left[fresh] = np.where(wins[fresh], 2, 20)
        left -= 1
        widening.record((left == 0) * np.where(wins, won, lost), left == 0)
    return widening.factor


@pytest.mark.parametrize("envs", [1, 8, 300])
@pytest.mark.parametrize(("won", "lost"), [(1, 0), (-300, -1000)])
@pytest.mark.parametrize("widest", [1, 4])
def test_it_holds_the_last_factor_that_the_returns_survive(envs, won, lost, widest):
    assert settled(lambda factor: 0.8 if factor <= widest else 0.3, 16, envs, won, lost) == widest


@pytest.mark.parametrize("limit", [1, 3, 16])
def test_it_stops_at_the_limit(limit):
    assert settled(lambda _: 0.8, limit) == limit


@pytest.mark.parametrize("chance", [0, 1])
def test_returns_that_never_vary_widen_nothing(chance):
    assert settled(lambda _: chance, won=0.1, lost=0.7) == 1
