"""A small record of what a policy saw and did at each decision, from which an episode can be replayed."""

from __future__ import annotations

import base64
import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from gar_wrappers.nests import flatten

if TYPE_CHECKING:
    from jaxtyping import Float

# For each part of an observation ``[..., 4]``: three random projections, and how far rounding may move them.
type Sketch = Mapping[str, np.ndarray]
# Relative to a part's norm. A renderer may differ in a few pixels from one run to the next.
_ROUNDING, _PIXEL_ROUNDING = 1e-5, 0.005


@dataclass(frozen=True)
class Trace:
    """``seen`` is a sketch of each decision's observation, and ``chunks`` what the policy answered."""

    seen: Sketch
    chunks: Float[np.ndarray, "decisions execute dim"]

    @classmethod
    def of(cls, decisions: Sequence[tuple[Sketch, np.ndarray]]) -> Trace:
        sketches, chunks = zip(*decisions, strict=True)
        return cls({key: np.stack([each[key] for each in sketches]) for key in sketches[0]}, np.stack(chunks))

    def __len__(self) -> int:
        return len(self.chunks)

    def first(self, decisions: int) -> Trace:
        seen = {key: part[:decisions].copy() for key, part in self.seen.items()}
        return Trace(seen, self.chunks[:decisions].copy())

    def at(self, decision: int) -> Sketch:
        return {key: part[decision] for key, part in self.seen.items()}

    def begins_with(self, other: Trace) -> bool:
        """Whether this episode saw all that the other did, in the parts that both recorded."""
        return len(self) >= len(other) and look_alike(self.first(len(other)).seen, other.seen)

    def to_json(self) -> dict[str, Any]:
        return {
            "seen": {key: _packed(part) for key, part in self.seen.items()},
            "chunks": _packed(self.chunks),
        }

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Trace:
        return cls(
            {key: _unpacked(*part) for key, part in fields["seen"].items()}, _unpacked(*fields["chunks"])
        )


def sketch(batch: Any, keys: Collection[str] | None, has_history: bool) -> Sketch:
    """Of each row's newest frame, in the ``keys`` that the policy reads."""
    if isinstance(batch, Mapping) and keys is not None:
        batch = {key: part for key, part in batch.items() if key in keys}
    return {key: _sketch(part, has_history) for key, part in flatten(batch).items()}


def look_alike(first: Sketch, second: Sketch) -> bool:
    def close(ours: np.ndarray, theirs: np.ndarray) -> bool:
        return bool((np.abs(ours - theirs)[..., :3] <= np.maximum(ours, theirs)[..., 3:]).all())

    return all(close(first[key], second[key]) for key in first.keys() & second.keys())


def _sketch(part: Any, has_history: bool) -> Float[np.ndarray, "rows 4"]:
    if isinstance(part[0], str):
        return np.array([[*divmod(zlib.crc32(text.encode()), 2**16), 0, 0] for text in part], np.float32)
    newest = np.asarray(part)[:, -1] if has_history else np.asarray(part)
    is_picture = newest.ndim > 2 and newest[0].size >= 256
    flat: Any = newest.reshape(len(newest), -1).astype(np.float32 if is_picture else np.float64)
    with np.errstate(all="ignore"):  # a diverged simulator is reported elsewhere
        margin = (_PIXEL_ROUNDING if is_picture else _ROUNDING) * np.sqrt(np.einsum("ri,ri->r", flat, flat))
        projections = np.einsum("ri,pi->rp", flat, _directions(flat.shape[1]))
        return np.column_stack([projections, margin]).astype(np.float32)


@lru_cache(maxsize=16)
def _directions(size: int) -> Float[np.ndarray, "3 size"]:
    return (
        np.random.RandomState(size).standard_normal((3, size)).astype(np.float32)
    )  # a stream that never changes


def _packed(array: np.ndarray) -> list[Any]:
    return [array.dtype.str, array.shape, base64.b64encode(array.tobytes()).decode()]


def _unpacked(dtype: str, shape: Sequence[int], text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), dtype).reshape(shape)
