"""The committed teachers and the examples, in the real simulators."""

import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.tasks import TASKS, TEACHERS
from gar_gym import TeacherPolicy, evaluate

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize(("name", "episodes"), [("lift", 6), ("can", 6), ("metaworld", 12), ("pusht", 24)])
def test_a_reference_teacher_is_small_and_does_its_task(name, episodes):
    task = TASKS[name]
    assert sum(path.stat().st_size for path in (TEACHERS / name).iterdir()) < 2_000_000
    scores = task.scores(evaluate(TeacherPolicy(task.teacher()), task.make_env, episodes, num_envs=2))
    assert sum(scores) / episodes > 0.66


def output(name):
    return subprocess.run(
        [sys.executable, EXAMPLES / name], check=True, capture_output=True, text=True
    ).stdout


def test_the_robosuite_example_lifts_the_cube():
    assert output("robosuite_rollout.py").count("success=True") >= 4


def test_the_own_teacher_example_keeps_its_success():
    rates = [float(line.split()[-1]) for line in output("own_teacher.py").splitlines()]
    assert len(rates) == 2 and min(rates) > 0.9


def test_the_scoring_example_prefers_the_teachers_chunk():
    own, *altered = (float(line.split()[-1]) for line in output("score_actions.py").splitlines()[:3])
    assert own > max(altered) + 10
