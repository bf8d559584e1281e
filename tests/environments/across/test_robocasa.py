"""RoboCasa here, on stand-in assets, and LeRobot in its own environment."""

import json
import shutil
from pathlib import Path

import numpy as np

from gar_gym import read_demonstrations
from gar_wrappers.robocasa import CAMERAS, STATE, task_names
from tests.environments.robocasa.stock import actions, make, stock_episode
from tests.formats import write_lerobot


def test_replaying_a_datasets_actions_gives_its_observations(tmp_path):
    assert "OpenDrawer" in task_names()
    from robocasa.models import assets_root

    modality_file = Path(assets_root, "groot_dataset_assets/PandaOmron_modality.json")
    modality, steps = json.loads(modality_file.read_text()), actions(8)
    from robocasa.utils.env_utils import convert_action

    stored = np.zeros(steps.shape)
    for row, action in zip(stored, steps, strict=True):
        for name, part in modality["action"].items():
            row[part["start"] : part["end"]] = convert_action(action)[f"action.{name}"]
    instruction, frames = stock_episode("OpenDrawer", 1, steps[:-1], 128)
    episode = {
        f"observation.images.{c}": np.array([frame[f"{c}_image"][::-1] for frame in frames]) for c in CAMERAS
    }
    episode["observation.state"] = np.float64([np.hstack([frame[key] for key in STATE]) for frame in frames])
    write_lerobot(tmp_path / "lerobot", "v2.1", [episode | {"action": stored, "task": instruction}])
    np.testing.assert_array_equal(read_demonstrations(tmp_path).actions(0), steps)
    shutil.copy(modality_file, tmp_path / "lerobot/meta/modality.json")
    recorded = read_demonstrations(tmp_path)
    with make(image_size=128) as env:
        observation = env.reset(seed=1)[0]
        for row, action in enumerate(recorded.actions(0)):
            frame = recorded[row]
            assert frame.keys() == observation.keys() and frame["instruction"] == observation["instruction"]
            np.testing.assert_array_equal(frame["state"], observation["state"])
            for key in (f"{camera}_image" for camera in CAMERAS):  # the video codec is lossy
                error, mirrored = (
                    np.abs(frame[key] - each.astype(int)).mean()
                    for each in (observation[key], observation[key][:, ::-1])
                )
                assert error < 5 and error < mirrored
            observation = env.step(action)[0]
