"""Reading a client's message as a request for our policy."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from gar_gym.support.images import is_picture, resize
from gar_gym.teachers.observations import Batch, ObservationReader, batch_size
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


def read_request(data: bytes | str, reader: ObservationReader) -> Request:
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
    for name in ("deterministic", "covariance"):
        if not isinstance(options.get(name, False), bool | np.bool_):
            raise TypeError(f"The option {name} must be true or false.")
    for name in ("seed", "chunk"):
        _require_numbers(options.get(name), name)
    parts, space = {_our_key(key): part for key, part in message.items()}, reader.space
    if isinstance(space, spaces.Dict):
        observation = _fitted(parts, space)
    elif "state" in parts or len(parts) == 1:
        observation = _fitted(parts.get("state", next(iter(parts.values()))), space)
    else:
        raise ValueError(f"This policy takes one array, under the key 'state'; got the keys {list(parts)}.")
    return Request(*reader.read(observation), **options)


def _require_numbers(value: Any, name: str) -> None:
    """NumPy would pad every item of a list to its longest string."""
    pending = [value]
    while pending:
        if isinstance(item := pending.pop(), list):
            pending += item
        elif isinstance(item, str | bytes) or (isinstance(item, np.ndarray) and item.dtype.kind == "U"):
            raise TypeError(f"{name} must hold numbers, not text.")


def _our_key(key: Any) -> Any:
    if key == "prompt":
        return "instruction"
    return key.removeprefix("observation/") if isinstance(key, str) else key


def _fitted(part: Any, space: Any) -> Any:
    """Within the limits; and images at the teacher's size, since openpi's clients shrink theirs first."""
    if isinstance(space, spaces.Dict):
        keep = isinstance(part, Mapping)
        return (
            {key: _fitted(each, space[key]) if key in space.spaces else None for key, each in part.items()}
            if keep
            else part
        )
    is_text = isinstance(space, spaces.Text)
    if not is_text:
        _require_numbers(part, "An observation's array")
    if (
        (isinstance(part, list) or np.ndim(part))
        and len(part) > MAX_ROWS
        and (is_text or np.shape(part) != space.shape)
    ):
        raise ValueError(f"A request holds at most {MAX_ROWS} observations, got {len(part)}.")
    if is_text:
        texts = part.ravel() if isinstance(part, np.ndarray) else part if isinstance(part, list) else [part]
        if len(texts) > MAX_ROWS or any(isinstance(text, str) and len(text) > MAX_TEXT for text in texts):
            raise ValueError(
                f"There is one instruction for each observation, of at most {MAX_TEXT} characters."
            )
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
