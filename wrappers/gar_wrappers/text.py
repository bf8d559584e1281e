"""Text in observations as arrays of bytes, for libraries that have no ``Text`` space."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class TextAsBytes(gym.ObservationWrapper, gym.utils.RecordConstructorArgs):
    """Each text of a dict observation becomes its UTF-8, padded with zeros."""

    reads_images = False

    def __init__(self, env: gym.Env) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        super().__init__(env)
        parts = dict(env.observation_space.spaces) if isinstance(env.observation_space, spaces.Dict) else {}
        self._sizes = {
            key: 4 * part.max_length for key, part in parts.items() if isinstance(part, spaces.Text)
        }
        if self._sizes:
            boxes = {key: spaces.Box(0, 255, (size,), np.uint8) for key, size in self._sizes.items()}
            self.observation_space = spaces.Dict({**parts, **boxes})

    def observation(self, observation: Any) -> Any:
        encoded = {key: observation[key].encode().ljust(size, b"\0") for key, size in self._sizes.items()}
        arrays = {key: np.frombuffer(text, np.uint8) for key, text in encoded.items()}
        return {**observation, **arrays} if arrays else observation


def restore_text(observation: Any, space: gym.Space) -> Any:
    """Undo ``TextAsBytes``, for one observation or a batch, wherever ``space`` has text."""
    if not isinstance(space, spaces.Dict) or not isinstance(observation, dict):
        return observation
    restored = dict(observation)
    for key, part in observation.items():
        if (
            isinstance(space.get(key), spaces.Text)
            and isinstance(part, np.ndarray)
            and part.dtype == np.uint8
        ):
            texts = [row.tobytes().rstrip(b"\0").decode() for row in np.atleast_2d(part)]
            restored[key] = texts if part.ndim > 1 else texts[0]
    return restored
