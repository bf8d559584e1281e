"""``gar/RoboCasa-v0``: any RoboCasa365 task."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from gymnasium import spaces

from gar_wrappers.history import History
from gar_wrappers.layout import ActionLayout, Command
from gar_wrappers.names import require_known
from gar_wrappers.simulator import (
    SimulatorEnv,
    claim_gl,
    import_simulator,
    instructed_space,
)
from gar_wrappers.stepping import global_seed

CAMERAS = ("robot0_agentview_left", "robot0_agentview_right", "robot0_eye_in_hand")
# robosuite's observations, in the order of the datasets' `observation.state`.
STATE = (
    "robot0_base_pos",
    "robot0_base_quat",
    "robot0_base_to_eef_pos",
    "robot0_base_to_eef_quat",
    "robot0_gripper_qpos",
)
# The same parts, as RoboCasa's own wrapper and GR00T name them, with their sizes.
STATE_PARTS = {
    "base_position": 3,
    "base_rotation": 4,
    "end_effector_position_relative": 3,
    "end_effector_rotation_relative": 4,
    "gripper_qpos": 2,
}
# The channels of an action, in the environment's order. Datasets name them so, in another order.
ACTION = {
    "end_effector_position": 3,
    "end_effector_rotation": 3,
    "gripper_close": 1,
    "base_motion": 4,
    "control_mode": 1,
}
LAYOUT = ActionLayout(horizon=16, dim=12, commands=[Command(6, threshold=0.5), Command(11, threshold=0.5)])
# What Xiaomi-Robotics-1 sees.
HISTORY, CROP = History(frames=4, stride=2), 0.95
TARGET_GROUPS = ("atomic_seen", "composite_seen", "composite_unseen")
_INSTALL = (
    "gar/RoboCasa-v0 needs RoboCasa, in an environment of its own: install it from "
    "https://github.com/robocasa/robocasa."
)


def dataset_order(kind: str = "action", modality: Mapping[str, Any] | None = None) -> list[int]:
    """For each channel of our action or state, a dataset's: as usual, or as its ``modality.json`` says."""
    sizes, usual = (ACTION, (5, 8, 11, 0, 4)) if kind == "action" else (STATE_PARTS, (0, 3, 7, 10, 14))
    starts = [modality[kind][name]["start"] for name in sizes] if modality else usual
    return [start + each for start, size in zip(starts, sizes.values(), strict=True) for each in range(size)]


def task_sets() -> dict[str, list[str]]:
    """RoboCasa's named sets of tasks, such as ``target50`` and ``atomic_seen``."""
    return import_simulator("robocasa.utils.dataset_registry", _INSTALL).TASK_SET_REGISTRY


def task_names() -> list[str]:
    return list(import_simulator("robocasa", _INSTALL).ALL_KITCHEN_ENVIRONMENTS)


class RoboCasaEnv(SimulatorEnv):
    """A RoboCasa task in which a seed fixes the kitchen, its objects and the instruction.

    The observation has ``instruction``; ``state`` ``[16]`` (the base's position and quaternion, the hand's
    relative to it, and two fingers); and an upright ``<camera>_image`` for each camera. An action is the
    hand's translation 0:3 and rotation 3:6, the gripper 6, the base 7:10, the torso 10 and the control
    mode 11. Gripper and mode are on from 0.5.

    Args:
        split: Whose kitchens and objects: ``"pretrain"``, ``"target"`` or ``"all"``.
        cameras: Any of ``CAMERAS``.
        horizon: Steps until truncation; by default RoboCasa's for this task.
        **options: Passed to RoboCasa's ``create_env``.
    """

    _viewpoint = CAMERAS[0]

    def __init__(
        self,
        task: str = "OpenDrawer",
        split: str | None = "pretrain",
        cameras: Sequence[str] = CAMERAS,
        image_size: int = 256,
        horizon: int | None = None,
        terminate_on_success: bool = True,
        render_mode: str | None = None,
        **options: Any,
    ) -> None:
        require_known("RoboCasa task", task, task_names())
        names = [cameras] if isinstance(cameras, str) else cameras
        for name in names:
            require_known("RoboCasa camera", name, CAMERAS)
        keys = {f"{name}_image": name for name in names}
        horizon = _native_horizon(task) if horizon is None else horizon
        super().__init__(keys, image_size, horizon, terminate_on_success, render_mode)
        _require_assets()
        from robocasa.utils.env_utils import create_env

        # Only this renderer frees a scene's GL context before the next scene makes its own.
        self._own(create_env(task, split=split, renderer="mujoco", **options))
        # The scene is built at the first reset, so these are still in time.
        self.simulator.use_camera_obs = False
        self.simulator.has_offscreen_renderer = bool(keys or render_mode)
        self.action_space = spaces.Box(-1, 1, (LAYOUT.dim,), np.float32)
        self.observation_space = instructed_space(16, keys, image_size)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        seed, simulator = int(self.np_random.integers(2**32)) if seed is None else seed, self.simulator
        self.steps, self.draw_next = 0, False
        claim_gl(simulator)
        simulator.rng = np.random.default_rng(seed)
        # A counter picks its region from a set of XML elements, whose order follows their addresses.
        ordered = mock.patch("robocasa.models.fixtures.counter.set", dict.fromkeys, create=True)
        with global_seed(seed), ordered:
            raw = simulator.reset()
        if "shutter" not in simulator._observables:
            self._add_shutter()
            simulator._observables["shutter"].update(simulator.model_timestep, {}, force=True)  # into phase
        self._instruction = simulator.get_ep_meta().get("lang", "")
        self.draw_next = True
        self._draw()
        return self._observe(raw), {"is_success": False}

    def _advance(self, action: np.ndarray) -> tuple[dict[str, Any], float, bool, bool]:
        for command in LAYOUT.commands:
            action[command.index] = command.on if action[command.index] >= command.threshold else command.off
        parts = {"right": action[:6], "right_gripper": action[6], "base": action[7:10], "torso": action[10]}
        native = action.copy()  # the mode is last in both orders
        for part, (start, end) in self.simulator.robots[0].composite_controller._action_split_indexes.items():
            native[start:end] = parts[part]
        raw = self.simulator.step(native)[0]
        success = bool(self.simulator._check_success())
        return raw, float(success), False, success

    def _observe(self, raw: dict[str, Any]) -> Any:
        state = np.hstack([raw[key] for key in STATE], dtype=np.float32)
        return {"instruction": self._instruction, "state": state, **self._drawn()}


def _native_horizon(task: str) -> int:
    from robocasa.utils.dataset_registry_utils import get_task_horizon

    try:
        return get_task_horizon(task)
    except (KeyError, ValueError) as error:
        raise ValueError(f"RoboCasa gives no horizon for {task}. Pass one: horizon=...") from error


def _require_assets() -> None:
    from robocasa.models import assets_root

    if not any(Path(assets_root, "objects").glob("*/*/*/model.xml")):
        raise FileNotFoundError(
            f"RoboCasa's kitchen assets are not in {assets_root}. Download them with: "
            "python -m robocasa.scripts.download_kitchen_assets"
        )
