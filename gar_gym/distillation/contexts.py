"""Choosing contexts, and splitting them by demonstration."""

from __future__ import annotations

from collections.abc import Mapping
from enum import IntEnum

import numpy as np
from jaxtyping import Int

from gar_gym.distillation.sources import rows_by_episode

# The paper leaves room for a history before a context and for a chunk after it.
_FIRST_FRAME, _MARGINS = 6, 23


class Split(IntEnum):
    """Readouts learn from fitting contexts, stop by tuning ones, and are judged on evaluation ones."""

    FITTING = 0
    TUNING = 1
    EVALUATION = 2


def interior_frames(length: int, count: int) -> Int[np.ndarray, " count"]:
    """The paper's ``⌊6 + j (L - 23) / (K + 1)⌋`` for ``j = 1 … K``."""
    return _FIRST_FRAME + np.arange(1, count + 1) * (length - _MARGINS) // (count + 1)


def shortest_for(count: int) -> int:
    """The fewest frames in which that many interior ones all differ."""
    return _MARGINS + 1 + count


def select_contexts(
    episodes: Int[np.ndarray, " size"],
    limits: Mapping[Split, int],
    margins: bool,
    rng: np.random.Generator,
) -> dict[Split, Int[np.ndarray, " chosen"]]:
    """Each split's rows, in order. With ``margins``, the paper's rule keeps them off an episode's ends.

    A twelfth of the episodes go to tuning and a twelfth to evaluation.
    """
    groups = rows_by_episode(episodes)
    if len(groups) < 2:
        unit = "contexts" if len(episodes) < 2 else "episodes"
        raise ValueError(f"Distillation needs at least 2 {unit}, one to fit on and one to tune on; got 1.")
    held_out, order = max(len(groups) // 12, 1), rng.permutation(len(groups))
    tuning, evaluation, fitting = np.split(order, [held_out, min(2 * held_out, len(groups) - 1)])
    return {
        split: np.sort(_spread([groups[index] for index in members], limits[split], margins))
        for split, members in zip(Split, (fitting, tuning, evaluation), strict=True)
    }


def _spread(episodes: list[np.ndarray], budget: int, margins: bool) -> Int[np.ndarray, " chosen"]:
    """At most ``budget`` rows, shared equally between the episodes and evenly spaced within each."""
    episodes = episodes[max(len(episodes) - budget, 0) :]  # they are shuffled, so this favours no length
    lengths = np.array([len(rows) for rows in episodes], dtype=np.int64)
    room = (lengths - shortest_for(0)).clip(min=0)
    interior = margins and room.sum() >= budget  # otherwise the margins would waste scarce frames
    counts = _equal_shares(room if interior else lengths, budget)
    chosen = [
        rows[interior_frames(len(rows), count) if interior else _even_frames(len(rows), count, number)]
        for number, (rows, count) in enumerate(zip(episodes, counts, strict=True))
        if count
    ]
    return np.concatenate([np.empty(0, dtype=np.int64), *chosen])


def _even_frames(length: int, count: int, number: int) -> Int[np.ndarray, " count"]:
    """Where they are few, their phase differs by episode, or none would be near a start or an end."""
    phase = (0.5 + 0.618034 * number) % 1 if count < 8 else 0.5
    return ((np.arange(count) + phase) * length // count).astype(np.int64)


def _equal_shares(limits: Int[np.ndarray, " episodes"], total: int) -> Int[np.ndarray, " episodes"]:
    shares = np.zeros_like(limits)
    for done, index in enumerate(np.argsort(limits, kind="stable")):
        shares[index] = min(limits[index], total // (len(limits) - done))
        total -= shares[index]
    return shares
