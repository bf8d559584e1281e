from functools import partial

import numpy as np
import pytest

from gar_gym import TeacherPolicy, evaluate
from gar_gym.evaluation import success_difference
from gar_gym.evaluation.intervals import mean_interval, success_rate
from tests.models import Drift, analytic_teacher


def test_wilsons_interval():
    assert success_rate([True] * 81 + [False] * 182) == pytest.approx((0.3080, 0.2553, 0.3662), abs=1e-4)
    assert success_rate([True] * 200).low == pytest.approx(200 / (200 + 1.96**2), abs=1e-5)


def test_the_bootstrap_approaches_the_normal_interval():
    values = np.random.default_rng(0).normal(size=500)
    expected = values.mean() + np.array([0, -1.96, 1.96]) * values.std() / 500**0.5
    assert mean_interval(values) == pytest.approx(expected, abs=0.004)


def test_tasks_weigh_equally_and_pairing_narrows_the_interval():
    a, b = {"x": [1, 0] * 100, "y": [1] * 5}, {"x": [1, 0] * 95 + [0] * 10, "y": [0] * 5}
    paired, unpaired = success_difference(a, b, paired=True), success_difference(a, b)
    assert paired.estimate == unpaired.estimate == pytest.approx(51.25)
    assert unpaired.high - unpaired.low == pytest.approx(50 * 2 * 1.96 * (0.5 / 200) ** 0.5, rel=0.06)
    assert paired.high - paired.low < 0.3 * (unpaired.high - unpaired.low)
    with pytest.raises(ValueError, match="same tasks"):
        success_difference(a, {"x": [1]})


def test_a_killed_evaluation_resumes_and_another_is_refused(tmp_path):
    policy = TeacherPolicy(analytic_teacher())
    whole = evaluate(policy, Drift, 12, num_envs=1, out=tmp_path)
    log = tmp_path / "episodes.jsonl"
    lines = log.read_bytes().splitlines(keepends=True)
    log.write_bytes(b"".join(lines[:8]) + lines[8][:20])
    assert evaluate(policy, Drift, 12, num_envs=1, out=tmp_path) == whole
    with pytest.raises(ValueError, match="differs in: policies"):
        evaluate(TeacherPolicy(analytic_teacher(seed=1)), Drift, 12, out=tmp_path)
    with pytest.raises(ValueError, match="differs in: environment"):
        evaluate(policy, partial(Drift, dim=2), 12, out=tmp_path)
    assert log.read_bytes() == b"".join(lines)
    assert whole.success.estimate == np.mean([episode.success for episode in whole.episodes])
