"""Observations as one flat dict of arrays, for libraries that take neither text nor nested dicts."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from gar_wrappers.nests import flatten


class FlatObservations(gym.ObservationWrapper, gym.utils.RecordConstructorArgs):
    """Nested keys are joined with ``/``. Each text in a dict becomes its UTF-8, padded with zeros."""

    reads_images = False

    def __init__(self, env: gym.Env) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        super().__init__(env)
        parts = flatten(env.observation_space) if isinstance(env.observation_space, spaces.Dict) else {}
        self._sizes = {
            key: 4 * part.max_length for key, part in parts.items() if isinstance(part, spaces.Text)
        }
        if parts:
            boxes = {key: spaces.Box(0, 255, (size,), np.uint8) for key, size in self._sizes.items()}
            self.observation_space = spaces.Dict({**parts, **boxes})

    def observation(self, observation: Any) -> Any:
        if not isinstance(observation, Mapping):
            return observation
        parts = flatten(observation)
        encoded = {key: parts[key].encode().ljust(size, b"\0") for key, size in self._sizes.items()}
        return parts | {key: np.frombuffer(text, np.uint8) for key, text in encoded.items()}


def restored(observation: Any, space: gym.Space) -> Any:
    """Undo ``FlatObservations``, for one observation or a batch, as far as ``space`` goes."""
    if not isinstance(space, spaces.Dict) or not isinstance(observation, Mapping):
        return observation
    parts = flatten(observation)

    def restore(path: str, part: gym.Space) -> Any:
        if isinstance(part, spaces.Dict):
            found = {key: restore(f"{path}{key}/", each) for key, each in part.items()}
            return {key: each for key, each in found.items() if each is not None}
        value = parts.get(path[:-1])
        if isinstance(part, spaces.Text) and isinstance(value, np.ndarray) and value.dtype == np.uint8:
            texts = [row.tobytes().rstrip(b"\0").decode() for row in np.atleast_2d(value)]
            return texts if value.ndim > 1 else texts[0]
        return value

    return restore("", space)
