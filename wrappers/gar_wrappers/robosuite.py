"""``gar/Robosuite-v0``: any robosuite task, from state or cameras."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from gar_wrappers.names import require_known
from gar_wrappers.simulator import SimulatorEnv, claim_gl, image_spaces, import_simulator

# The state of each hand, in order.
ROBOT_STATE = ("_eef_pos", "_eef_quat", "_gripper_qpos")

_INSTALL = (
    "gar/Robosuite-v0 needs gar-gym's `robosuite` extra, and from Python 3.13 on also "
    "`pip install --no-deps robosuite==1.5.2`."
)


class RobosuiteEnv(SimulatorEnv):
    """A robosuite task in which a seed fixes the episode and ``info["is_success"]`` is set.

    Args:
        task: A robosuite environment name, such as ``"Lift"`` or ``"PickPlaceCan"``.
        robots: robosuite's robot names; by default a Panda for each arm of the task.
        cameras: With none, the observation is the state vector. Otherwise it is a dict of ``"state"``
            and an upright ``"<camera>_image"``, uint8 ``[image_size, image_size, 3]``, for each.
        state_keys: The robosuite observations that make up the state. By default each hand's position,
            quaternion and fingers, followed by ``"object-state"`` if there are no cameras.
        horizon: Steps until truncation.
        terminate_on_success: Whether success ends the episode.
        **options: Passed to ``robosuite.make``. ``hard_reset=True`` also redraws object sizes each episode.
    """

    _viewpoint = "frontview"

    def __init__(
        self,
        task: str = "Lift",
        robots: str | Sequence[str] | None = None,
        cameras: str | Sequence[str] = (),
        image_size: int = 84,
        state_keys: Sequence[str] | None = None,
        horizon: int = 500,
        terminate_on_success: bool = True,
        render_mode: str | None = None,
        **options: Any,
    ) -> None:
        robosuite = import_simulator("robosuite", _INSTALL)
        require_known("robosuite task", task, robosuite.ALL_ENVIRONMENTS)
        keys = {f"{camera}_image": camera for camera in ([cameras] if isinstance(cameras, str) else cameras)}
        super().__init__(keys, image_size, horizon, terminate_on_success, render_mode)
        simulator = robosuite.make(
            task,
            robots=robots or ["Panda"] * (2 if task.startswith("TwoArm") else 1),
            has_offscreen_renderer=bool(self._cameras or render_mode),
            use_camera_obs=False,
            ignore_done=True,
            renderer="mujoco",  # the only one whose hard reset frees the old GL context at once
            seed=0,  # object sizes are drawn at construction, and must match across instances
            **{"hard_reset": False, **options},
        )
        self._own(simulator)
        self.simulator.rng = _OrderFreeGenerator(self.simulator.rng.bit_generator)
        for camera in keys.values():
            require_known("robosuite camera", camera, simulator.sim.model.camera_names)

        raw = self._reset_simulator()
        if state_keys is None:
            state_keys = [key for key in raw if key.startswith("robot") and key.endswith(ROBOT_STATE)]
            if not self._cameras and "object-state" in raw:
                state_keys.append("object-state")
        for key in state_keys:
            require_known("robosuite state key", key, raw)
        self._state_keys = list(state_keys)

        state = spaces.Box(-np.inf, np.inf, self._state(raw).shape, np.float32)
        images = image_spaces(keys, image_size)
        self.observation_space = spaces.Dict({"state": state, **images}) if images else state
        low, high = self.simulator.action_spec
        self.action_space = spaces.Box(low.astype(np.float32), high.astype(np.float32))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        # Placement samplers share this bit generator, so it is reseeded in place.
        self.simulator.rng.bit_generator.state = np.random.PCG64(self.np_random.integers(2**63)).state
        raw = self._reset_simulator()
        self.steps, self.draw_next = 0, True
        self._draw()
        return self._observe(raw), {"is_success": False}

    def _advance(self, action: np.ndarray) -> tuple[dict[str, Any], float, bool, bool]:
        raw, reward, failed, _ = self.simulator.step(action)
        self._draw()
        return raw, float(reward), bool(failed), bool(self.simulator._check_success())

    def _reset_simulator(self) -> dict[str, np.ndarray]:
        claim_gl(self.simulator)
        self.simulator.reset()
        # Poses relative to the hand are zero until the sensors have been read twice.
        for observable in self.simulator._observables.values():
            observable.reset()
        return self.simulator._get_observations(force_update=True)

    def _state(self, raw: dict[str, np.ndarray]) -> np.ndarray:
        return np.hstack([raw[key] for key in self._state_keys]).astype(np.float32)

    def _observe(self, raw: dict[str, np.ndarray]) -> Any:
        return {"state": self._state(raw), **self._drawn()} if self._cameras else self._state(raw)


class _OrderFreeGenerator(np.random.Generator):
    """The ``...Single`` tasks choose their object from a set of names, whose order differs by process."""

    def choice(self, a: Any, *args: Any, **kwargs: Any) -> Any:
        return super().choice(sorted(a) if isinstance(a, list) else a, *args, **kwargs)
