import json
from functools import partial

import gymnasium as gym
import pytest
from rich.console import Console

from gar_gym import TeacherPolicy, evaluate
from gar_gym.cli import tables
from gar_gym.evaluation import Task, compare
from gar_gym.evaluation.results import summarize
from tests.faulty import Fragile
from tests.models import Drift, analytic_teacher

POLICY = TeacherPolicy(analytic_teacher())
SUITE = [Task("[a]", Drift, "x"), Task("b", Drift, "x"), Task("c/é", Drift, "y")]


def test_tasks_have_their_own_starts_whatever_else_runs():
    whole, part = evaluate(POLICY, SUITE, 20), evaluate(POLICY, SUITE[2:], 20, num_envs=3)
    lengths = whole.outcomes(lambda episode: episode.steps)
    assert lengths["c/é"] == [episode.steps for episode in part.episodes] != lengths["b"]
    rates = [each.success.estimate for each in whole.by_task().values()]
    assert whole.by_group()["x"].success.estimate == pytest.approx((rates[0] + rates[1]) / 2)
    assert whole.success.estimate == pytest.approx(sum(rates) / 3)


@pytest.mark.parametrize("fault", ["step", "reset", "die"])
def test_a_passing_crash_is_retried_and_a_lasting_one_reported(fault, tmp_path):
    options = {"num_envs": 2, "parallel": fault == "die"}
    healthy = evaluate(POLICY, [Task("a", partial(Fragile, fault, {}, tmp_path))], 5)
    tasks = [Task("a", partial(Fragile, fault, {1: 1, 2: 3}, tmp_path))]
    result = evaluate(POLICY, tasks, 5, out=tmp_path / "out", **options)
    assert [(episode.index, episode.success) for episode in result.crashes] == [(2, None)]
    assert ("died" if fault == "die" else "RuntimeError: broken") in result.crashes[0].crash
    assert [(e.index, e.steps) for e in result.episodes] == [
        (e.index, e.steps) for e in healthy.episodes if e.index != 2
    ]
    assert result.success.estimate == sum(episode.success for episode in result.episodes) / 5
    again = evaluate(POLICY, tasks, 5, out=tmp_path / "out", **options)
    assert not again.crashes and again.success == healthy.success
    assert len((tmp_path / "out/episodes.jsonl").read_text().splitlines()) == 5


def test_a_task_that_cannot_be_built_crashes_alone():
    result = evaluate(POLICY, [Task("first", partial(Drift, "no size")), *SUITE], 4, num_envs=2)
    assert {episode.task for episode in result.crashes} == {"first"} and len(result.episodes) == 12


def test_when_nothing_works_it_stops_early_and_says_where(tmp_path):
    with pytest.raises(ValueError, match=r"every episode so far.*broken \(faulty.py, line"):
        evaluate(POLICY, partial(Fragile, "reset", dict.fromkeys(range(50), 99), tmp_path), 50, num_envs=2)
    assert len(list(tmp_path.iterdir())) <= 10


def test_a_hung_simulator_is_given_up_on_and_tried_again(tmp_path, monkeypatch):
    monkeypatch.setattr("gar_gym.rollouts.workers.PATIENCE_SECONDS", 2)
    result = evaluate(POLICY, partial(Fragile, "hang", {1: 1}, tmp_path), 3, num_envs=1, parallel=True)
    assert len(result.episodes) == 3 and (tmp_path / "failures-1").exists()


def test_tables_name_tasks_groups_and_crashes(tmp_path):
    tasks = [*SUITE, Task("fragile", partial(Fragile, "step", {0: 99, 1: 99}, tmp_path), "z")]
    policies = {"first": POLICY, "second": POLICY}
    results = summarize(policies, compare(policies, tasks, 2), Drift)
    console = Console(markup=False, width=120)
    with console.capture() as captured:
        console.print(*tables.describe(json.loads(json.dumps(results, allow_nan=False))))
    for text in ("[a]", "c/é", "0.0 [0.0, 82.0] (2 crashed)", "2 of 8", "RuntimeError: broken", "+0.0 [-"):
        assert text in captured.get()
    with pytest.raises(ValueError, match="crashed in every episode .*broken"):
        evaluate(POLICY, tasks[-1:], 2)


def test_videos_are_named_safely_and_need_pictures(tmp_path):
    teacher = analytic_teacher(
        observation_space=gym.spaces.Box(-4, 4, (2,)), encode=lambda o: 0 * o[:, [0, 1, 1]]
    )
    make_env = partial(gym.make, "gar_wrappers:gar/Planar-v0", max_episode_steps=3)
    tasks = [Task("../up", partial(make_env, render_mode="rgb_array"))]
    compare({"runs/policy:mean-only": TeacherPolicy(teacher)}, tasks, 2, out=tmp_path / "out", videos=True)
    assert sorted(path.name for path in tmp_path.glob("out/videos/runs-*/up-*/*")) == ["0.mp4", "1.mp4"]
    with pytest.raises(ValueError, match="render_mode"):
        evaluate(TeacherPolicy(teacher), make_env, 1, out=tmp_path / "other", videos=True)
