"""``gar/Robosuite-v0``: any robosuite task, from state or cameras."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from gar_wrappers.layout import whole_number

try:
    import robosuite
except ModuleNotFoundError as error:
    raise ImportError(f"gar/Robosuite-v0 needs gar-gym's `robosuite` extra: {error}.") from error

_ROBOT_STATE = ("_eef_pos", "_eef_quat", "_gripper_qpos")


class RobosuiteEnv(gym.Env):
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

    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}  # noqa: RUF012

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
        _require_known("task", [task], robosuite.ALL_ENVIRONMENTS)
        self.render_mode = render_mode
        self._cameras = [cameras] if isinstance(cameras, str) else list(cameras)
        self._image_size = whole_number("image_size", image_size)
        self._horizon = whole_number("horizon", horizon)
        self._terminate_on_success = terminate_on_success
        self.simulator = robosuite.make(
            task,
            robots=robots or ["Panda"] * (2 if task.startswith("TwoArm") else 1),
            has_offscreen_renderer=bool(self._cameras or render_mode),
            use_camera_obs=False,
            ignore_done=True,
            renderer="mujoco",  # the only one whose hard reset frees the old GL context at once
            seed=0,  # object sizes are drawn at construction, and must match across instances
            **{"hard_reset": False, **options},
        )
        self._close = weakref.finalize(self, _close, self.simulator)
        self.simulator.rng = _OrderFreeGenerator(self.simulator.rng.bit_generator)
        _require_known("camera", self._cameras, self.simulator.sim.model.camera_names)

        raw = self._reset_simulator()
        if state_keys is None:
            state_keys = [key for key in raw if key.startswith("robot") and key.endswith(_ROBOT_STATE)]
            if not self._cameras and "object-state" in raw:
                state_keys.append("object-state")
        _require_known("state key", state_keys, raw)
        self._state_keys = list(state_keys)

        state = spaces.Box(-np.inf, np.inf, self._state(raw).shape, np.float32)
        image = (image_size, image_size, 3)
        images = {f"{camera}_image": spaces.Box(0, 255, image, np.uint8) for camera in self._cameras}
        self.observation_space = spaces.Dict({"state": state, **images}) if images else state
        low, high = self.simulator.action_spec
        self.action_space = spaces.Box(low.astype(np.float32), high.astype(np.float32))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        # Placement samplers share this bit generator, so it is reseeded in place.
        self.simulator.rng.bit_generator.state = np.random.PCG64(self.np_random.integers(2**63)).state
        return self._observe(self._reset_simulator()), {"is_success": False}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        action = np.array(action, dtype=np.float64)
        if action.shape != self.action_space.shape or not np.isfinite(action).all():
            raise ValueError(
                f"An action is finite and has shape {self.action_space.shape}, got {action!r}. "
                "For chunks, use policy.wrap(env)."
            )
        raw, reward, failed, _ = self.simulator.step(action)
        success = bool(self.simulator._check_success())
        terminated = bool(failed) or (success and self._terminate_on_success)
        truncated = self.simulator.timestep >= self._horizon
        return self._observe(raw), float(reward), terminated, truncated, {"is_success": success}

    def render(self) -> Any:
        return self._picture("frontview", 256) if self.render_mode else None

    def close(self) -> None:
        self._close()

    def _reset_simulator(self) -> dict[str, np.ndarray]:
        _claim_gl(self.simulator)
        self.simulator.reset()
        # Poses relative to the hand are zero until the sensors have been read twice.
        for observable in self.simulator._observables.values():
            observable.reset()
        return self.simulator._get_observations(force_update=True)

    def _state(self, raw: dict[str, np.ndarray]) -> np.ndarray:
        return np.hstack([raw[key] for key in self._state_keys]).astype(np.float32)

    def _observe(self, raw: dict[str, np.ndarray]) -> Any:
        images = {f"{camera}_image": self._picture(camera, self._image_size) for camera in self._cameras}
        return {"state": self._state(raw), **images} if images else self._state(raw)

    def _picture(self, camera: str, size: int) -> np.ndarray:
        _claim_gl(self.simulator)
        return self.simulator.sim.render(camera_name=camera, width=size, height=size)[::-1].copy()


class _OrderFreeGenerator(np.random.Generator):
    """The ``...Single`` tasks choose their object from a set of names, whose order differs by process."""

    def choice(self, a: Any, *args: Any, **kwargs: Any) -> Any:
        return super().choice(sorted(a) if isinstance(a, list) else a, *args, **kwargs)


def _require_known(kind: str, names: Sequence[str], known: Any) -> None:
    for name in names:
        if name not in known:
            raise ValueError(f"Unknown robosuite {kind} {name!r}. Choose from: {', '.join(sorted(known))}.")


def _claim_gl(simulator: Any) -> None:
    """robosuite draws in, and frees from, whichever GL context is current, even another environment's."""
    if simulator.sim._render_context_offscreen is not None:
        simulator.sim._render_context_offscreen.gl_ctx.make_current()


def _close(simulator: Any) -> None:
    _claim_gl(simulator)
    simulator.close()
