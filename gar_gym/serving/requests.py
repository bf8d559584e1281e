"""Reading a client's message as a request for our policy."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from gar_gym.teachers import FlowTeacher
from gar_gym.teachers.images import is_picture, resize
from gar_gym.teachers.observations import Batch, batch_size
from gar_wrappers import wire
from gar_wrappers.names import require_known

MAX_ROWS = 256
MAX_TEXT = 4096
METHODS = "act", "log_prob", "distribution"


@dataclass(frozen=True)
class Request:
    batch: Batch
    single: bool
    method: str = "act"
    deterministic: bool = False
    seed: Any = None
    chunk: Any = None
    covariance: bool = False

    @property
    def rows(self) -> int:
        return batch_size(self.batch)


def read_request(data: bytes | str, teacher: FlowTeacher) -> Request:
    """The message is an observation, with our keys or openpi's, and optionally a map under ``gar``."""
    if isinstance(data, str):
        raise TypeError("Requests are binary msgpack messages, not text.")
    message = wire.unpack(data)
    if not isinstance(message, dict) or not isinstance(options := message.pop(wire.EXTENSION, {}), dict):
        raise TypeError(
            f"A request is a map of an observation's keys, and `{wire.EXTENSION}` in it a map too."
        )
    for name in options:
        require_known("option", name, ("method", "deterministic", "seed", "chunk", "covariance"))
    require_known("method", options.get("method", "act"), METHODS)
    parts, space = {_our_key(key): part for key, part in message.items()}, teacher.reader.space
    if isinstance(space, spaces.Dict):
        observation = _fitted(parts, space)
    elif "state" in parts or len(parts) == 1:
        observation = _fitted(parts.get("state", next(iter(parts.values()))), space)
    else:
        raise ValueError(f"This policy takes one array, under the key 'state'; got the keys {list(parts)}.")
    return Request(*teacher.reader.read(observation), **options)


def _our_key(key: Any) -> Any:
    return (
        "instruction"
        if key == "prompt"
        else key.removeprefix("observation/")
        if isinstance(key, str)
        else key
    )


def _fitted(part: Any, space: Any) -> Any:
    """Within the limits; and images at the teacher's size, since openpi's clients shrink theirs first."""
    if isinstance(space, spaces.Dict):
        keep = isinstance(part, Mapping)
        return (
            {key: _fitted(each, space[key]) if key in space.spaces else None for key, each in part.items()}
            if keep
            else part
        )
    if (
        isinstance(part, list | np.ndarray)
        and np.shape(part)[:1] > (MAX_ROWS,)
        and np.shape(part) != space.shape
    ):
        raise ValueError(f"A request holds at most {MAX_ROWS} observations, got {len(part)}.")
    if isinstance(space, spaces.Text):
        if any(len(str(text)) > MAX_TEXT for text in np.ravel(np.array(part, dtype=object))):
            raise ValueError(f"An instruction has at most {MAX_TEXT} characters.")
    elif (
        isinstance(part, np.ndarray) and part.dtype == np.uint8 and part.size and is_picture(space.shape[-3:])
    ):
        frames = space.shape[:-3]
        if (
            part.shape[-1:] == (3,)
            and frames in (part.shape[:-3], part.shape[1:-3])
            and part.ndim >= len(space.shape)
        ):
            return resize(part, space.shape[-3:-1])
    return part
