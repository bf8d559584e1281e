"""LIBERO here, LeRobot in its own environment."""

import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence

from gar_gym import read_demonstrations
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
