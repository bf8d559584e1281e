"""``gar/Libero-v0``: any LIBERO task, from the official package or hf-libero."""

from __future__ import annotations

import io
import os
import pickle
import re
import runpy
import zipfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from gymnasium import spaces

from gar_wrappers.layout import ActionLayout, Command, whole_number
from gar_wrappers.names import require_known
from gar_wrappers.simulator import (
    SimulatorEnv,
    claim_gl,
    import_simulator,
    instructed_space,
)
from gar_wrappers.stepping import global_seed

# The step limits that VLAs are evaluated under. libero_10 is LIBERO-Long.
HORIZONS = {
    "libero_spatial": 220,
    "libero_object": 280,
    "libero_goal": 300,
    "libero_10": 520,
    "libero_90": 400,
}
CAMERAS = {"image": "agentview", "wrist_image": "robot0_eye_in_hand"}
LAYOUT = ActionLayout(horizon=10, dim=7, commands=[Command(index=6)])
SETTLING_STEPS = 10
_SETTLING_ACTION = [0.0] * 6 + [-1.0]
_PLACEMENT_ATTEMPTS = 100
_INSTALL = (
    "gar/Libero-v0 needs LIBERO, in an environment of its own: install it from "
    "https://github.com/Lifelong-Robot-Learning/LIBERO, or pip install hf-libero."
)


@cache
def _home() -> Path:
    """The package's own folder: LIBERO's config file is shared, and may name another installation."""
    # LIBERO makes this folder at its first import, and fails if another worker makes it at the same time.
    Path(os.environ.get("LIBERO_CONFIG_PATH", Path.home() / ".libero")).mkdir(parents=True, exist_ok=True)
    with mock.patch("builtins.input", return_value="n"):  # the first import asks where datasets go
        return Path(str(import_simulator("libero.libero", _INSTALL).__file__)).parent


def task_names(suite: str) -> list[str]:
    """A suite's tasks, in the benchmark's order."""
    require_known("LIBERO suite", suite, HORIZONS)
    # Not libero.libero.benchmark, which would load torch into every worker.
    return runpy.run_path(str(_home() / "benchmark/libero_suite_task_map.py"))["libero_task_map"][suite]


def find_task(suite: str, task: int | str) -> str:
    """The name of a task given by name or by index."""
    names = task_names(suite)
    if isinstance(task, str) and not task.isdecimal():
        require_known(f"{suite} task", task, names)
        return task
    index = whole_number("task", int(task) if isinstance(task, str) else task, minimum=0)
    if index >= len(names):
        raise ValueError(f"{suite} has tasks 0 to {len(names) - 1}, got {task}.")
    return names[index]


def instruction_of(task_name: str) -> str:
    """As the benchmark words it: from the task's name, which its BDDL file's text may not match."""
    return re.sub(r"^[A-Z_]+SCENE\d+_", "", task_name).replace("_", " ")


class LiberoEnv(SimulatorEnv):
    """A LIBERO task, settled for ten steps after each reset.

    The observation has ``instruction``; ``state`` ``[8]`` (the hand's position and axis-angle, and its two
    fingers); and ``image`` and ``wrist_image``, turned by 180° as VLAs and LeRobot's datasets have them.
    ``reset(options={"initial_state": i})`` starts from an official state; otherwise the seed draws a new one.

    Args:
        task: An index in the benchmark's order, or a name.
        cameras: Which of the two images to have.
        objects: Add ``objects`` ``[objects, 3]``: where the first so many of the task's objects of interest
            are, with zeros for the rest. It serves policies without cameras.
        horizon: Steps until truncation, after settling; by default the suite's.

    Attributes:
        initial_states: The official ones, ``[50, state]``.
    """

    observation_space: spaces.Dict
    _viewpoint, _column_step = "agentview", -1

    def __init__(
        self,
        suite: str = "libero_10",
        task: int | str = 0,
        cameras: Sequence[str] = tuple(CAMERAS),
        image_size: int = 256,
        objects: int = 0,
        horizon: int | None = None,
        terminate_on_success: bool = True,
        render_mode: str | None = None,
    ) -> None:
        self.task = find_task(suite, task)
        self.instruction = instruction_of(self.task)
        keys = [cameras] if isinstance(cameras, str) else cameras
        for key in keys:
            require_known("LIBERO camera", key, CAMERAS)
        horizon = HORIZONS[suite] if horizon is None else horizon
        super().__init__(
            {key: CAMERAS[key] for key in keys}, image_size, horizon, terminate_on_success, render_mode
        )
        self._objects = whole_number("objects", objects, minimum=0)
        self.initial_states = _read_states(_home() / "init_files" / suite / f"{self.task}.pruned_init")
        self._own(_build(_home() / "bddl_files" / suite / f"{self.task}.bddl", bool(keys or render_mode)))
        self._add_shutter()
        self.action_space = spaces.Box(-1, 1, (7,), np.float32)
        self.observation_space = instructed_space(8, keys, image_size)
        if objects:
            self.observation_space["objects"] = spaces.Box(-np.inf, np.inf, (objects, 3), np.float32)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        index, simulator = (options or {}).get("initial_state"), self.simulator
        if index is not None and whole_number("initial_state", index, minimum=0) >= len(self.initial_states):
            raise ValueError(f"initial_state must be from 0 to {len(self.initial_states) - 1}, got {index}.")
        self.steps, self.draw_next = 0, False
        # An initial state leaves out the fixtures, so the seed still places those.
        with global_seed(int(self.np_random.integers(2**32)) if seed is None else seed):
            self._place()
        if index is not None:
            simulator.sim.set_state_from_flattened(self.initial_states[index])
        simulator.sim.forward()
        simulator._check_success()
        simulator._post_process()
        simulator._update_observables(force=True)
        for step in range(1, SETTLING_STEPS + 1):
            self.draw_next = step == SETTLING_STEPS
            raw = simulator.step(_SETTLING_ACTION)[0]
        return self._observe(raw), {"is_success": False}

    def _place(self) -> None:
        """LIBERO's own reset retries after any error, for ever."""
        from robosuite.utils.errors import RandomizationError

        claim_gl(self.simulator)
        gripper = self.simulator.robots[0].gripper
        gripper.current_action = np.zeros(gripper.dof)  # only rebuilding the scene would clear it
        for _ in range(_PLACEMENT_ATTEMPTS):
            try:
                self.simulator.reset()
            except RandomizationError:
                continue
            return
        raise RuntimeError(f"LIBERO could not place the objects of {self.task}.")

    def _advance(self, action: np.ndarray) -> tuple[dict[str, Any], float, bool, bool]:
        raw, reward, success, _ = self.simulator.step(action)
        return raw, float(reward), False, bool(success)

    def _observe(self, raw: dict[str, Any]) -> Any:
        from robosuite.utils.transform_utils import quat2axisangle

        hand = (
            raw["robot0_eef_pos"],
            quat2axisangle(raw["robot0_eef_quat"].copy()),
            raw["robot0_gripper_qpos"],
        )
        observation = {"instruction": self.instruction, "state": np.hstack(hand, dtype=np.float32)}
        if self._objects:
            places = observation["objects"] = np.zeros((self._objects, 3), np.float32)
            for place, name in zip(places, self.simulator.obj_of_interest, strict=False):
                place[:] = self.simulator.object_states_dict[name].get_geom_state()["pos"]
        return observation | self._drawn()


def _build(bddl: Path, renders: bool) -> Any:
    envs = import_simulator("libero.libero.envs.env_wrapper", _INSTALL)
    if not envs.suite.__version__.startswith("1.4"):
        raise ImportError(f"LIBERO needs robosuite 1.4, and this environment has {envs.suite.__version__}.")
    try:
        with global_seed(0):
            simulator = envs.ControlEnv(
                bddl_file_name=str(bddl),
                has_offscreen_renderer=renders,
                use_camera_obs=False,
                ignore_done=True,
                hard_reset=False,  # the same scene, without compiling it again
            ).env
    except (OSError, ValueError) as error:
        raise FileNotFoundError(
            f"LIBERO's assets are missing or incomplete ({error}). They are in libero/libero/assets of its "
            "repository; hf-libero downloads them on first use."
        ) from error
    for name, observable in list(simulator._observables.items()):
        if observable.modality == "object":  # LIBERO fails with use_object_obs=False
            del simulator._observables[name]
    # Each rebuild adds another copy of these, and every copy draws random numbers before the fixtures are
    # placed. Two copies give a seed the scene that it has in the first reset of a stock environment.
    simulator.object_property_initializers *= 2
    return simulator


class _ArrayUnpickler(pickle.Unpickler):
    _ALLOWED = frozenset(
        {"_codecs.encode", "numpy.dtype", "numpy.ndarray", "numpy.core.multiarray._reconstruct"}
    )

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}".replace("._core.", ".core.") not in self._ALLOWED:
            raise pickle.UnpicklingError(f"it holds {module}.{name}, not a plain array")
        return super().find_class(module, name)


def _read_states(path: Path) -> np.ndarray:
    """LIBERO saved these with ``torch.save``: a zip file that holds one pickled array."""
    try:
        with zipfile.ZipFile(path) as archive:
            return _ArrayUnpickler(io.BytesIO(archive.read("archive/data.pkl"))).load()
    except (KeyError, pickle.UnpicklingError, zipfile.BadZipFile) as error:
        raise ValueError(f"LIBERO's initial states at {path} are damaged: {error}") from error
