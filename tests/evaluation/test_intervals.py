import numpy as np
import pytest
from scipy import optimize

from gar_gym.evaluation import success_difference
from gar_gym.evaluation.intervals import mean_interval, success_rate


def outcomes(wins, episodes):
    return np.arange(episodes) < wins


def paired(only_first, only_second, episodes):
    first, second = np.ones((2, episodes))
    second[:only_first], first[only_first : only_first + only_second] = 0, 0
    return success_difference({"t": first}, {"t": second}, paired=True)


def test_it_is_wilsons_interval_where_that_covers():
    assert success_rate(outcomes(81, 263)) == pytest.approx((0.3080, 0.2553, 0.3662), abs=1e-4)
    assert success_rate(outcomes(200, 200)).low == pytest.approx(200 / (200 + 1.96**2), abs=1e-5)


def test_the_paired_interval_is_near_tangos():
    b, c, n = 60, 35, 400

    def score(delta):  # Tango (1998), from his closed form
        linear = -b - c + (2 * n - b + c) * delta
        q = (np.sqrt(linear**2 + 8 * n * c * delta * (1 - delta)) - linear) / (4 * n)
        return (b - c - n * delta) / np.sqrt(n * (2 * q + delta * (1 - delta)))

    ends = [100 * optimize.brentq(lambda delta, z=z: score(delta) - z, -0.5, 0.5) for z in (1.96, -1.96)]
    assert paired(b, c, n)[1:] == pytest.approx(ends, abs=0.15)


def test_chance_is_not_called_a_difference():
    assert paired(0, 4, 100).high > 0 and paired(0, 0, 4).low < -40  # exact p = 0.125, and 1


def test_tasks_weigh_equally_and_pairing_narrows_the_interval():
    a, b = {"x": [1, 0] * 100, "y": [1, 0] * 50}, {"x": [1, 0] * 95 + [0] * 10, "y": [1, 0] * 40 + [0] * 20}
    together, apart = success_difference(a, b, paired=True), success_difference(a, b)
    assert together.estimate == apart.estimate == pytest.approx(6.25)
    assert apart.high - apart.low == pytest.approx(50 * 2 * 1.96 * (0.5 / 200 + 0.49 / 100) ** 0.5, rel=0.05)
    assert together.high - together.low < 0.5 * (apart.high - apart.low)
    with pytest.raises(ValueError, match="same tasks"):
        success_difference(a, {"x": [1]})


def test_a_mean_approaches_the_normal_interval():
    values = np.random.default_rng(0).normal(size=2000)
    expected = values.mean() + np.array([0, -1.96, 1.96]) * values.std() / 2000**0.5
    assert tuple(mean_interval(values)) == pytest.approx(expected, abs=0.002)
