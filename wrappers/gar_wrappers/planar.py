"""``gar/Planar-v0``: a point travels from (-3, 0) to (3, 0) around a round obstacle."""

from __future__ import annotations

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

START = (-3.0, 0.0)
GOAL = (3.0, 0.0)
GOAL_RADIUS = 0.2
OBSTACLE_RADIUS = 0.5
ARENA = 4.0
MAX_STEP = 0.25


class PlanarEnv(gym.Env):
    """The observation is the position ``[2]``; the action ``[2]`` is added to it.

    Reaching the goal gives reward 1 and ends the episode. Touching the obstacle ends it as a failure.
    ``start_spread`` is the half-width of the square that starts are drawn from.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}  # noqa: RUF012

    def __init__(self, start_spread: float = 0.0, render_mode: str | None = None) -> None:
        if not 0 <= start_spread <= 1:
            raise ValueError(f"start_spread must be from 0 to 1, got {start_spread}.")
        self.observation_space = spaces.Box(-ARENA, ARENA, (2,), np.float32)
        self.action_space = spaces.Box(-MAX_STEP, MAX_STEP, (2,), np.float32)
        self.render_mode = render_mode
        self._start_spread = start_spread
        self._position = np.array(START)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._position = START + self._start_spread * self.np_random.uniform(-1, 1, 2)
        return self._position.astype(np.float32), {"is_success": False, "collided": False}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        move = np.asarray(action, dtype=np.float64)
        if move.shape != (2,) or not np.isfinite(move).all():
            raise ValueError(
                f"An action is 2 finite numbers, got {move!r}. For chunks, use policy.wrap(env)."
            )
        move = move.clip(-MAX_STEP, MAX_STEP)
        # The whole segment counts, so that a step cannot cut the obstacle's edge.
        nearest = min(max(-(self._position @ move) / max(move @ move, 1e-12), 0.0), 1.0)
        collided = math.hypot(*(self._position + nearest * move)) < OBSTACLE_RADIUS
        self._position = (self._position + move).clip(-ARENA, ARENA)
        success = math.dist(self._position, GOAL) < GOAL_RADIUS
        info = {"is_success": success, "collided": collided}
        return self._position.astype(np.float32), float(success), success or collided, False, info

    def render(self) -> Any:
        x, y = np.meshgrid(np.linspace(-ARENA, ARENA, 256), np.linspace(ARENA, -ARENA, 256))
        image = np.full((256, 256, 3), 255, dtype=np.uint8)
        for centre, radius, colour in (
            ((0.0, 0.0), OBSTACLE_RADIUS, (90, 90, 90)),
            (GOAL, GOAL_RADIUS, (0, 158, 115)),
            (self._position, 0.1, (0, 114, 178)),
        ):
            image[np.hypot(x - centre[0], y - centre[1]) < radius] = colour
        return image
