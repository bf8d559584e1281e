"""Which episode each observation is from."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from gar_gym.support.arrays import as_numbers

_IDS = "episodes", "episode_index", "episode_ids", "episode_id", "episode"
_ENDS, _LENGTHS, _STARTS = (
    ("episode_ends", "meta/episode_ends"),
    ("episode_lengths", "traj_lengths"),
    ("episode_starts",),
)
_LAST_FRAMES = "terminals", "timeouts", "dones", "terminations", "truncations"
EPISODE_KEYS = *_IDS, *_ENDS, *_LENGTHS, *_STARTS, *_LAST_FRAMES
# Blocks are long, so that few of their frames have a neighbour in another; but enough to be a fair sample.
_FEWEST_BLOCKS, _MOST_BLOCKS, _BLOCK_ROWS = 12, 96, 400
_SEARCHED_ROWS, _JUMP = 200, 4


def recorded_episodes(arrays: Mapping[str, Any], size: int) -> np.ndarray | None:
    """Each row's episode, if the arrays say so in any of the usual ways."""
    if name := next((key for key in _IDS if key in arrays), None):
        ids = np.asarray(arrays[name])
        return ids[:, 0] if ids.shape == (size, 1) else ids
    name = next((key for key in (*_ENDS, *_LENGTHS, *_STARTS) if key in arrays), None)
    names = [name] if name else [key for key in _LAST_FRAMES if key in arrays]
    parts = [as_numbers(arrays[key], key).ravel() for key in names]
    if not parts:
        return None
    are_flags = all(len(part) == size and np.isin(part, (0, 1)).all() for part in parts)
    if name in _ENDS or name in _LENGTHS:
        ends = parts[0].astype(int) if name in _ENDS else parts[0].astype(int).cumsum()
    elif are_flags:  # a flag may stay raised after a success, to the episode's end
        flags = np.any(parts, axis=0)
        changes = flags[1:] if name else flags[:-1] & ~flags[1:]
        ends = np.append(np.flatnonzero(changes) + 1, size)
    elif name:
        ends = np.append(parts[0].astype(int)[1:], size)
    else:
        raise ValueError(f"{' and '.join(names)} must hold a flag for each of the {size} observations.")
    if not len(ends) or ends[-1] != size or (np.diff(ends, prepend=0) < 0).any():
        raise ValueError(
            f"{names[0]} does not divide the {size} observations into episodes: they would end at {ends}."
        )
    return None if not name and len(ends) == 1 else np.searchsorted(ends, np.arange(size), side="right")


def blocks(
    size: int, vectors: Callable[[np.ndarray], Float[np.ndarray, "rows size"]]
) -> Int[np.ndarray, " size"]:
    """Contiguous blocks, to stand in for unknown episodes. ``vectors`` reads some rows as numbers.

    Each edge moves to a nearby jump between consecutive rows, if there is one: an episode began there.
    """
    count = min(max(size // _BLOCK_ROWS, _FEWEST_BLOCKS), _MOST_BLOCKS, size)
    edges, reach = np.arange(1, count) * size // count, min(size // count // 2, _SEARCHED_ROWS)
    for number, edge in enumerate(edges.tolist() if reach > 2 else ()):
        rows = np.arange(edge - reach, edge + reach)
        steps = np.abs(np.diff(vectors(rows), axis=0))
        usual = steps.mean(0)
        jumps = (steps[:, usual > 0] / usual[usual > 0]).sum(1)
        if jumps.max() > _JUMP * np.median(jumps):
            edges[number] = rows[jumps.argmax() + 1]
    return np.repeat(np.arange(count), [end - start for start, end in pairwise([0, *edges, size])])
