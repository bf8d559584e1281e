"""The committed LIBERO teacher, through the commands."""

import json
import subprocess
import sys
from pathlib import Path

import av

from benchmarks.experts.libero import EXPERTS
from benchmarks.tasks import TEACHERS
from benchmarks.training.libero_teacher import STATE_ONLY
from gar_gym import TeacherPolicy
from gar_gym.cli import main
from gar_gym.evaluation import suite
from gar_gym.rollouts import rollout
from gar_gym.teachers import FlowTransformer


def evaluate(capsys, *arguments):
    common = ["--teacher", TEACHERS / "libero", "--num-envs", 1, "--json"]
    assert main(["evaluate", *map(str, [*common, *arguments])]) == 0
    return json.loads(capsys.readouterr().out)["policies"]["teacher"]


def test_the_teacher_does_its_three_tasks(capsys):
    scores = evaluate(capsys, "--suite", *EXPERTS, "--episodes", 3, "--env-kwargs", json.dumps(STATE_ONLY))
    assert list(scores["groups"]) == ["libero_10", "libero_object", "libero_goal"]
    assert scores["episodes"] == 9 and scores["success"]["estimate"] > 0.5


def test_videos_show_every_step(tmp_path, capsys):
    options = json.dumps(STATE_ONLY | {"horizon": 12})
    evaluate(
        capsys,
        "--suite",
        "libero_goal/8",
        "--episodes",
        1,
        "--env-kwargs",
        options,
        "--videos",
        "--out",
        tmp_path / "é ü",
    )
    with av.open(tmp_path / "é ü/videos/teacher/put_the_bowl_on_the_plate/0.mp4") as video:
        assert [frame.width for frame in video.decode(video=0)] == [256] * 13


def test_episodes_start_from_the_official_states_unless_told_otherwise():
    make_env = suite("libero_goal/8", horizon=1, **STATE_ONLY)[0].make_env
    policy = TeacherPolicy(FlowTransformer.load(TEACHERS / "libero").teacher())
    with make_env() as env:
        official = env.reset(seed=0, options={"initial_state": 7})[0]["objects"]
    for flag in (True, False):
        for episode in rollout(policy, make_env, [7, 57], num_envs=1, record=True, official_starts=flag):
            assert (abs(episode.observations["objects"][0] - official).max() < 1e-5) == flag


def test_the_example_runs():
    example = Path(__file__).parents[3] / "examples/libero_evaluation.py"
    output = subprocess.run([sys.executable, example], check=True, stdout=subprocess.PIPE, text=True).stdout
    rates = [float(line.split()[-1]) for line in output.splitlines()]
    assert len(rates) == 2 and min(rates) >= 0.5
