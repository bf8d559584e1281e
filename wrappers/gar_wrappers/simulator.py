"""What robosuite, LIBERO and RoboCasa share: all three step and draw through robosuite."""

from __future__ import annotations

import string
import sys
import weakref
from collections.abc import Iterable, Mapping
from contextlib import redirect_stdout
from importlib import import_module
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from gar_wrappers.extras import load_triton_apart
from gar_wrappers.layout import whole_number

_GL_HELP = (
    "Rendering without a screen needs EGL or OSMesa. On Debian or Ubuntu: apt-get install libegl1 "
    "libegl-mesa0 libgl1 libgl1-mesa-dri libglib2.0-0 libosmesa6; then set MUJOCO_GL=egl or osmesa."
)


def import_simulator(name: str, advice: str) -> ModuleType:
    """Import a simulator, whose chatter goes to standard error. ``advice`` says how to install it."""
    load_triton_apart()
    try:
        with redirect_stdout(sys.stderr):
            return import_module(name)
    except ModuleNotFoundError as error:
        raise ImportError(f"{advice} ({error})") from error
    except AssertionError as error:  # RoboCasa's version checks
        raise ImportError(f"{name} refuses this installation: {error}") from error
    except (AttributeError, ImportError, OSError, RuntimeError) as error:
        # PyOpenGL reports a library that it cannot find as an attribute of None.
        if any(word in str(error) for word in ("GL", "gl")):
            raise ImportError(f"{name} could not load OpenGL ({error}). {_GL_HELP}") from error
        raise


def instruction_space() -> spaces.Text:
    return spaces.Text(1024, min_length=0, charset=string.printable)


def image_spaces(keys: Iterable[str], size: int) -> dict[str, gym.Space]:
    return {key: spaces.Box(0, 255, (size, size, 3), np.uint8) for key in keys}


def instructed_space(state_size: int, images: Iterable[str], image_size: int) -> spaces.Dict:
    state = spaces.Box(-np.inf, np.inf, (state_size,), np.float32)
    return spaces.Dict(
        {"instruction": instruction_space(), "state": state, **image_spaces(images, image_size)}
    )


class SimulatorEnv(gym.Env):
    """A robosuite simulator that sets ``info["is_success"]``, and can step without drawing.

    Attributes:
        simulator: robosuite's own environment.
        horizon: Steps until truncation.
        draw_next: Set it to False if nobody will look at the next step's images, which then repeat the last
            ones drawn. Each step sets it back. The last step of an episode is always drawn.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}  # noqa: RUF012
    simulator: Any
    # The camera that `render` shows, and the step along a row that makes an image read as a policy's does.
    _viewpoint: str
    _column_step = 1

    def __init__(
        self,
        cameras: Mapping[str, str],
        image_size: int,
        horizon: int,
        terminate_on_success: bool,
        render_mode: str | None,
    ) -> None:
        """``cameras`` gives robosuite's camera for each key of the observation."""
        self.render_mode, self.horizon = render_mode, whole_number("horizon", horizon)
        self.steps, self.draw_next = 0, True
        self._cameras, self._image_size = cameras, whole_number("image_size", image_size)
        self._terminate_on_success = terminate_on_success
        self._images: dict[str, np.ndarray] = {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        action = np.array(action, dtype=np.float64)
        if action.shape != self.action_space.shape or not np.isfinite(action).all():
            raise ValueError(
                f"An action is finite and has shape {self.action_space.shape}, got {action!r}. "
                "For chunks, use policy.wrap(env)."
            )
        self.steps += 1
        truncated = self.steps >= self.horizon
        drawn = self.draw_next = self.draw_next or truncated
        try:
            raw, reward, failed, success = self._advance(action)
        finally:
            self.draw_next = True
        self._require_stable()
        terminated = failed or (success and self._terminate_on_success)
        if terminated and not drawn:
            self._draw()
        return self._observe(raw), reward, terminated, truncated, {"is_success": success}

    def object_positions(self) -> dict[str, np.ndarray]:
        """Where each free body is, in metres."""
        from mujoco import mjtJoint

        model, data = self.simulator.sim.model, self.simulator.sim.data
        bodies = model.jnt_bodyid[model.jnt_type == mjtJoint.mjJNT_FREE]
        return {
            model.body_id2name(body).removesuffix("_main"): data.body_xpos[body].copy() for body in bodies
        }

    def render(self) -> Any:
        return self._picture(self._viewpoint, 256) if self.render_mode else None

    def close(self) -> None:
        self._close()

    def _advance(self, action: np.ndarray) -> tuple[dict[str, Any], float, bool, bool]:
        """One step: robosuite's observation, the reward, whether it failed for good, and success."""
        raise NotImplementedError

    def _observe(self, raw: dict[str, Any]) -> Any:
        raise NotImplementedError

    def _own(self, simulator: Any) -> None:
        self.simulator = simulator
        self._close = weakref.finalize(self, _close, simulator)

    def _add_shutter(self) -> None:
        """Draw as a sensor, so at the very instant within a step at which robosuite's own cameras would."""
        from robosuite.utils.observables import Observable, sensor

        draw = weakref.WeakMethod(self._draw)  # the simulator must not keep this environment alive

        @sensor(modality="shutter")
        def shutter(_: Any) -> float:
            if method := draw():
                method()
            return 0.0

        rate = self.simulator.control_freq
        self.simulator.add_observable(Observable("shutter", shutter, sampling_rate=rate, active=False))

    def _draw(self) -> None:
        if self.draw_next:
            self._images = {key: self._picture(name, self._image_size) for key, name in self._cameras.items()}

    def _drawn(self) -> dict[str, np.ndarray]:
        return {key: image.copy() for key, image in self._images.items()}

    def _picture(self, camera: str, size: int) -> np.ndarray:
        claim_gl(self.simulator)
        image = self.simulator.sim.render(camera_name=camera, width=size, height=size)
        return image[::-1, :: self._column_step].copy()

    def _require_stable(self) -> None:
        """MuJoCo answers a diverged step by resetting the scene, which would pass for a failed episode."""
        from mujoco import mjtWarning

        warnings = self.simulator.sim.data._data.warning
        kinds = mjtWarning.mjWARN_BADQPOS, mjtWarning.mjWARN_BADQVEL, mjtWarning.mjWARN_BADQACC
        if any(warnings[kind].number for kind in kinds):
            raise RuntimeError(f"MuJoCo's simulation diverged at step {self.steps}.")


def claim_gl(simulator: Any) -> None:
    """robosuite draws in, and frees from, whichever GL context is current, even another environment's."""
    context = getattr(simulator.sim, "_render_context_offscreen", None)
    if context is not None:
        context.gl_ctx.make_current()


def _close(simulator: Any) -> None:
    claim_gl(simulator)
    simulator.close()
