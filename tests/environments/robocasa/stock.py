"""RoboCasa as its makers run it."""

import gymnasium as gym
import numpy as np

from gar_wrappers.robocasa import CAMERAS, STATE


def make(**options):
    return gym.make("gar_wrappers:gar/RoboCasa-v0", **options)


def actions(count, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, (count, 12)).astype(np.float32)


def stock_episode(task, seed, steps, image_size=256):
    """The instruction, and robosuite's observations: after the reset, and after each action."""
    from robocasa.utils.env_utils import convert_action

    env = gym.make(
        f"robocasa/{task}",
        split="pretrain",
        camera_widths=image_size,
        camera_heights=image_size,
        disable_env_checker=True,
    )
    seen = [env.reset(seed=seed)[0], *(env.step(convert_action(action))[0] for action in steps)]
    env.close()
    parts = "base_position base_rotation end_effector_position_relative end_effector_rotation_relative"
    frames = [
        {
            key: each[f"state.{part}"]
            for key, part in zip(STATE, [*parts.split(), "gripper_qpos"], strict=True)
        }
        | {f"{camera}_image": each[f"video.{camera}"][::-1] for camera in CAMERAS}
        for each in seen
    ]
    return seen[0]["annotation.human.task_description"], frames
