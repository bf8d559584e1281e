"""Recording an episode at the simulator's rate, beneath history and chunking."""

from __future__ import annotations

from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np
from jaxtyping import Float

from gar_wrappers.nests import map_leaves

MAX_EPISODE_STEPS = 100_000


@dataclass
class Episode:
    """One episode. ``success`` is whether any step set ``info["is_success"]``; None if none reported it.

    If recorded, ``observations`` ``[steps, ...]`` are the plain environment's, each before its action.
    """

    index: int
    steps: int
    total_reward: float
    best_reward: float
    success: bool | None
    observations: Any = field(default=None, repr=False)
    actions: Float[np.ndarray, "steps dim"] | None = field(default=None, repr=False)


class Recorder(gym.Wrapper):
    """At an episode's end, stops the simulator and puts the record in ``info["record"]`` until reset.

    It never reports the end itself, so no autoreset can start an episode that nobody seeded.
    """

    def __init__(self, env: gym.Env, keep_steps: bool) -> None:
        if not isinstance(env, gym.Env):
            raise TypeError(
                f"make_env must return one plain Gymnasium environment, got {type(env).__name__}."
            )
        super().__init__(env)
        self._keep_steps = keep_steps

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        self._observation, _ = self.env.reset(seed=seed, options=options)
        self._episode = Episode(index=-1, steps=0, total_reward=0.0, best_reward=-np.inf, success=None)
        self._steps: list[tuple[Any, Any]] = []
        self._ended = False
        return self._observation, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if not self._ended:
            self._advance(action)
        return self._observation, 0.0, False, False, {"record": self._episode} if self._ended else {}

    def _advance(self, action: Any) -> None:
        if self._keep_steps:
            self._steps.append(deepcopy((self._observation, action)))
        self._observation, reward, terminated, truncated, info = self.env.step(action)
        episode, self._ended = self._episode, terminated or truncated
        episode.steps += 1
        episode.total_reward += float(reward)
        episode.best_reward = max(episode.best_reward, float(reward))
        if "is_success" in info:
            episode.success = bool(episode.success or info["is_success"])
        if self._ended and self._steps:
            observations, actions = zip(*self._steps, strict=True)
            episode.observations = map_leaves(lambda *parts: np.stack(parts), *observations)
            episode.actions = np.stack(actions)
        if episode.steps >= MAX_EPISODE_STEPS and not self._ended:
            raise ValueError(
                f"An episode ran {episode.steps} steps without ending. Add a gymnasium TimeLimit."
            )
