"""LIBERO here, LeRobot in its own environment."""

import json
import site
import subprocess
from pathlib import Path

import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence

from gar_gym import read_demonstrations
from gar_gym.cli import main
from tests.environments.libero.stock import actions, make, stock_episode
from tests.formats import write_lerobot


@pytest.mark.parametrize(("version", "wrist"), [("v2.1", "wrist_image"), ("v3.0", "image2")])
def test_a_lerobot_dataset_shows_what_the_environment_does(version, wrist, tmp_path):
    steps = actions(6)
    described, frames = stock_episode(0, 1, 2, steps[:-1], 64)
    from robosuite.utils.transform_utils import quat2axisangle

    states = [
        [*f["robot0_eef_pos"], *quat2axisangle(f["robot0_eef_quat"]), *f["robot0_gripper_qpos"]]
        for f in frames
    ]
    episode = {"observation.state": np.float32(states), "action": steps, "task": described.language}
    for name, camera in (("image", "agentview"), (wrist, "robot0_eye_in_hand")):
        episode[f"observation.images.{name}"] = np.array(
            [frame[f"{camera}_image"][::-1, ::-1] for frame in frames]
        )
    write_lerobot(tmp_path / "libero", version, [episode], "image")
    recorded = read_demonstrations(tmp_path)
    with make(image_size=64) as env:
        observation = env.reset(seed=1, options={"initial_state": 2})[0]
        for row, action in enumerate(recorded.actions(0)):
            assert data_equivalence(dict(recorded[row]), observation, exact=True)
            observation = env.step(action)[0]


def test_a_real_vla_is_fine_tuned_on_libero_and_then_served_to_it(tmp_path, capsys):
    root, lerobot = Path(__file__).parents[3], Path(".venvs/lerobot/bin")
    script = [
        lerobot / "python",
        "-m",
        "tests.environments.across.vla_on_libero",
        tmp_path,
        *site.getsitepackages(),
    ]
    subprocess.run(script, check=True, cwd=root)
    serve = [lerobot / "gar", "serve", "--policy", tmp_path / "tuned", "--port", "0"]
    with subprocess.Popen(serve, cwd=root, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stderr if line.startswith("Serving")).split()[-1]
            scene = ["--suite", "libero_goal/8", "--env-kwargs", '{"image_size": 64, "horizon": 20}']
            assert (
                main(["evaluate", "--policy", url, *scene, "--episodes", "2", "--num-envs", "1", "--json"])
                == 0
            )
        finally:
            server.kill()
    row = json.loads(capsys.readouterr().out)["policies"][url]
    assert (row["kind"], row["episodes"], row["crashes"]) == ("GARPolicy", 2, 0)
