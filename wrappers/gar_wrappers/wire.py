"""openpi's message format: msgpack, with arrays as maps. Nothing is pickled."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gar_wrappers.extras import import_extra

# Where a request says what openpi's cannot, and where a server describes its policy.
EXTENSION = "gar"
KEY_VARIABLE = "GAR_API_KEY"
# A client that sends this header gets an empty message now and then, while its answer is being computed.
HEARTBEAT_HEADER, HEARTBEAT = "Gar-Heartbeat", b""


def pack(message: Any) -> bytes:
    return import_extra("msgpack", "serve", "Serving a policy, or calling a served one,").packb(
        message, default=_encode
    )


def unpack(data: bytes) -> Any:
    """Arrays are read-only views of the message."""
    msgpack = import_extra("msgpack", "serve", "Serving a policy, or calling a served one,")
    try:
        return msgpack.unpackb(data, object_hook=_decode)
    except (msgpack.UnpackException, KeyError, OverflowError, SyntaxError, TypeError, ValueError) as error:
        raise ValueError(
            f"The message is not msgpack as openpi writes it ({type(error).__name__}: {error})."
        ) from error


def _encode(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        dtype = _plain(value.dtype).str
        return {b"__ndarray__": True, b"data": value.tobytes(), b"dtype": dtype, b"shape": value.shape}
    if isinstance(value, np.generic):
        return {b"__npgeneric__": True, b"data": value.item(), b"dtype": _plain(value.dtype).str}
    raise TypeError(f"A message cannot hold {type(value).__name__}; use NumPy arrays.")


def _decode(fields: dict[Any, Any]) -> Any:
    if b"__ndarray__" in fields:
        array = np.frombuffer(fields[b"data"], _plain(fields[b"dtype"])).reshape(fields[b"shape"])
        if not array.size and math.prod(filter(None, array.shape)) > 4096:  # free to send, but not to read
            raise ValueError(f"an empty array claims the shape {array.shape}")
        return array
    if b"__npgeneric__" in fields:
        return _plain(fields[b"dtype"]).type(fields[b"data"])
    return fields


def _plain(name: Any) -> np.dtype:
    dtype = np.dtype(name)
    if dtype.kind not in "biufU":
        raise TypeError(f"Arrays must hold numbers or text, not {dtype}.")
    return dtype
