"""Coverage: exactly, over every outcome, where that is feasible; otherwise by simulation."""

import numpy as np
import pytest
from scipy import stats

from gar_gym.analysis.diversity import covering_difference
from gar_gym.evaluation import success_difference
from gar_gym.evaluation.intervals import reward_interval, success_rate
from tests.evaluation.test_intervals import outcomes, paired

RATES = np.unique([*np.linspace(0, 1, 21), 0.001, 0.005, 0.01, 0.02, 0.98, 0.99, 0.995, 0.999])


def covers(intervals, truth):
    return (intervals[..., 1] <= truth + 1e-9) & (truth - 1e-9 <= intervals[..., 2])


@pytest.mark.parametrize("episodes", [4, 5, 7, 10, 20, 50, 100, 1000])
def test_a_rate_is_covered_from_0_to_100_percent(episodes):
    wins, rates = np.arange(episodes + 1), np.linspace(0, 1, 2001)[:, None]
    intervals = np.array([success_rate(outcomes(each, episodes)) for each in wins])
    assert (stats.binom.pmf(wins, episodes, rates) * covers(intervals, rates)).sum(1).min() >= 0.93


@pytest.mark.parametrize("episodes", [4, 5, 6, 10, 20, 50])
def test_a_difference_is_covered_at_every_pair_of_rates(episodes):
    wins = np.arange(episodes + 1)
    cells = np.array([(a, b, episodes - a - b) for a in wins for b in wins if a + b <= episodes])
    together = np.array([paired(a, b, episodes) for a, b, _ in cells]) / 100
    sides = [{"t": outcomes(each, episodes)} for each in wins]
    apart = np.array([[success_difference(a, b) for b in sides] for a in sides]) / 100
    for p, q in ((p, q) for p in RATES for q in RATES):
        chances = np.outer(*(stats.binom.pmf(wins, episodes, rate) for rate in (p, q)))
        assert chances[covers(apart, p - q)].sum() >= 0.93
        if p + q < 1:
            chances = stats.multinomial.pmf(cells, episodes, [p, q, 1 - p - q])
            assert chances[covers(together, p - q)].sum() >= 0.93


@pytest.mark.parametrize("is_paired", [False, True])
@pytest.mark.parametrize(("tasks", "episodes"), [(1, 100), (1, 1000), (10, 4), (50, 1), (10, 50)])
def test_simulated_differences_are_covered(tasks, episodes, is_paired):
    rng, hits = np.random.default_rng(0), []
    for p, q in [
        (1, 1),
        (0.99, 1),
        (0.9, 0.97),
        (0.5, 0.5),
        (0.002, 0),
        (0.998, 0.002),
        rng.random((2, tasks, 1)),
    ]:
        first, second = rng.random((2, 150, tasks, episodes))
        if is_paired:  # a hard start is mostly hard for both
            second = np.where(rng.random(first.shape) < 0.7, first, second)
        sides = zip(first < p, second < q, strict=True)
        intervals = [success_difference(dict(enumerate(a)), dict(enumerate(b)), is_paired) for a, b in sides]
        hits.append(covers(np.array(intervals), 100 * np.mean(np.subtract(p, q))).mean())
    assert min(hits) >= 0.9 and np.mean(hits) >= 0.95  # 150 runs of a 95% interval give over 90%


@pytest.mark.parametrize(
    ("draw", "mean"),
    [
        (lambda rng, n: rng.normal(100, 5, n), 100),
        (lambda rng, n: rng.exponential(3, n), 3),
        (lambda rng, n: 10.0 * (rng.random(n) < 0.97), 9.7),
        (lambda rng, n: 1.0 * (rng.random(n) < 0.99), 0.99),
        (lambda rng, n: np.where(rng.random(n) < 0.07, 0.5 * rng.random(n), 0.99), 0.9382),
    ],
    ids=["normal", "skewed", "sparse", "success", "nearly always the best"],
)
def test_rewards_are_covered(draw, mean):
    rng = np.random.default_rng(0)
    for episodes in (4, 20, 200):
        assert (
            covers(np.array([reward_interval(draw(rng, episodes)) for _ in range(200)]), mean).mean() >= 0.93
        )


@pytest.mark.parametrize(
    ("first", "second"), [([0.97, 0.03], [1.0]), ([0.5, 0.5], [0.9, 0.1]), ([0.125] * 8, [1.0])]
)
def test_a_difference_in_entropy_is_covered(first, second, monkeypatch):
    monkeypatch.setattr("gar_gym.analysis.diversity.RESAMPLES", 3000)
    rng, truth = np.random.default_rng(0), stats.entropy(first, base=2) - stats.entropy(second, base=2)
    for runs in (8, 32):
        sides = (
            [{n: rng.choice(len(p), runs, p=p) for n in range(2)} for p in (first, second)]
            for _ in range(100)
        )
        assert covers(np.array([covering_difference(*each) for each in sides]), truth).mean() >= 0.93
