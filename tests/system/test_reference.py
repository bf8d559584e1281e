"""The committed teachers, in the real simulators."""

import pytest

from benchmarks.tasks import TASKS, TEACHERS
from gar_gym import TeacherPolicy, evaluate


@pytest.mark.parametrize(("name", "episodes"), [("lift", 6), ("can", 6), ("metaworld", 12), ("pusht", 24)])
def test_a_reference_teacher_is_small_and_does_its_task(name, episodes):
    task = TASKS[name]
    assert sum(path.stat().st_size for path in (TEACHERS / name).iterdir()) < 2_000_000
    scores = task.scores(evaluate(TeacherPolicy(task.teacher()), task.make_env, episodes, num_envs=2))
    assert sum(scores) / episodes > 0.66
