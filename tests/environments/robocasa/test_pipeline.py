"""Collect, fit and evaluate on three tasks, on stand-in assets."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np

from gar_gym.cli import main
from gar_wrappers.robocasa import STATE
from tests.environments.robocasa.stock import actions, make
from tests.formats import write_robomimic

TASKS = "OpenDrawer", "OpenCabinet", "PickPlaceCounterToCabinet"
OPTIONS = {"image_size": 32, "horizon": 32}


def record(task, path):
    """Random motion, cut into seven demonstrations."""
    steps, frames = 0.3 * actions(7 * 28), []
    steps[:, [6, 11]] = np.repeat(np.sign(steps[::7, [6, 11]]), 7, axis=0)
    with make(task=task, image_size=32, cameras=["robot0_agentview_left"]) as env:
        observation = env.reset(seed=0)[0]
        for number, action in enumerate(steps):
            parts = np.split(observation["state"], [3, 7, 10, 14])
            frames.append(
                {
                    **dict(zip(STATE, parts, strict=True)),
                    "robot0_agentview_left_image": observation["robot0_agentview_left_image"][::-1],
                }
            )
            env.unwrapped.draw_next = number % 7 == 0
            observation = env.step(action)[0]
    episodes = [(steps[first : first + 28], frames[first : first + 28]) for first in range(0, len(steps), 28)]
    write_robomimic(path, task, episodes, observation["instruction"])


def test_the_example_and_then_the_commands(tmp_path, capsys):
    (data := tmp_path / "mes démos").mkdir()
    for task in TASKS:
        record(task, data / f"{task}.hdf5")
    example = Path(__file__).parents[3] / "examples/robocasa_distillation.py"
    arguments = [
        data,
        "--out",
        tmp_path / "run",
        "--updates",
        "60",
        "--episodes",
        "1",
        "--horizon",
        "16",
        "--image-size",
        "32",
    ]
    output = subprocess.run(
        [sys.executable, example, *arguments], check=True, stdout=subprocess.PIPE, text=True
    ).stdout
    assert output.count("success in OpenDrawer") == 2

    def gar(*arguments):
        assert main([*map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    teacher, bank, policy = ["--teacher", tmp_path / "run/teacher"], tmp_path / "bank", tmp_path / "policy"
    capsys.readouterr()
    counts = gar("collect", *teacher, "--observations", data, "--selection", "robocasa", "--out", bank)[
        "contexts"
    ]
    assert counts == {"fitting": 60, "tuning": 6, "evaluation": 6}
    assert len(gar("fit", "--bank", bank, "--out", policy)["layout"]["commands"]) == 2
    names = [f"robocasa/{task}" for task in TASKS]
    options = ["--env-kwargs", json.dumps(OPTIONS), "--episodes", 1, "--num-envs", 1]
    scores = gar("evaluate", *teacher, "--policy", policy, "--suite", *names, *options)["policies"][
        str(policy)
    ]
    assert list(scores["tasks"]) == list(TASKS) and (scores["episodes"], scores["crashes"]) == (3, 0)
