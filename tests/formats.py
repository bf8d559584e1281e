"""Writing demonstrations as their makers' scripts do. Neither script installs: LIBERO's is not in any
package, and robomimic's needs mujoco-py."""

import json
import os
import subprocess
from pathlib import Path

import h5py
import numpy as np

LEROBOT = Path(__file__).parents[1] / ".venvs/lerobot"


def write_libero(path, task, episodes):
    """Each episode is its actions, and the stock environment's observation *after* each one."""
    from scipy.spatial.transform import Rotation

    with h5py.File(path, "w") as file:
        data = file.create_group("data")
        data.attrs["bddl_file_name"] = f"libero/libero/bddl_files/libero_10/{task}.bddl"
        data.attrs["problem_info"] = json.dumps({"language_instruction": "worded otherwise"})
        data.attrs["macros_image_convention"] = "opengl"
        for number, (actions, frames) in enumerate(episodes):
            demo = data.create_group(f"demo_{number}")
            demo["actions"] = actions
            # Unlike SciPy, robosuite keeps a quaternion's sign, so its angles run up to 2π.
            quaternions = np.array([frame["robot0_eef_quat"] for frame in frames])
            turns = Rotation.from_quat(quaternions).as_rotvec()
            angles = np.linalg.norm(turns, axis=1, keepdims=True)
            turns = np.where(quaternions[:, 3:] < 0, turns * (1 - 2 * np.pi / angles), turns)
            demo["obs/ee_states"] = np.hstack([[frame["robot0_eef_pos"] for frame in frames], turns])
            for name, key in (
                ("gripper_states", "robot0_gripper_qpos"),
                ("agentview_rgb", "agentview_image"),
                ("eye_in_hand_rgb", "robot0_eye_in_hand_image"),
            ):
                demo[f"obs/{name}"] = np.array([frame[key] for frame in frames])


def write_robomimic(path, task, episodes, instruction=None):
    """Each episode is its actions, and robosuite's observation *before* each one."""
    with h5py.File(path, "w") as file:
        data = file.create_group("data")
        data.attrs["env_args"] = json.dumps({"env_name": task, "env_version": "1.5.2"})
        for number, (actions, frames) in enumerate(episodes):
            demo = data.create_group(f"demo_{number}")
            demo["actions"] = actions
            if instruction:
                demo.attrs["ep_meta"] = json.dumps({"lang": instruction})
            for key in frames[0]:
                column = np.array([frame[key] for frame in frames])
                name = "object" if key == "object-state" else key
                demo[f"obs/{name}"] = column[:, ::-1] if key.endswith("_image") else column


def write_lerobot(root, version, episodes, pictures="video"):
    """With LeRobot's own writer. An episode is ``{feature: [frames, ...]}``, and a ``task``."""
    arrays = {f"{n} {key}": part for n, episode in enumerate(episodes) for key, part in episode.items()}
    np.savez(source := root.with_suffix(".npz"), **arrays)
    script = Path(__file__).parent / "environments/lerobot/write_dataset.py"
    environment = {
        **os.environ,
        "PYTHONPATH": str(LEROBOT / "v2") if version == "v2.1" else "",
        "HF_HUB_OFFLINE": "1",
    }
    subprocess.run([LEROBOT / "bin/python", script, source, root, pictures], check=True, env=environment)
    assert json.loads((root / "meta/info.json").read_text())["codebase_version"] == version
