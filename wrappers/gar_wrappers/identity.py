"""Comparing identities: JSON that says what a teacher, a policy or a job is, by content and not by name."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

type Row = tuple[Sequence[float], float]
_MOST_NAMED = 6


def measurement(rows: Iterable[Row | None]) -> dict[str, Any]:
    """Vectors that rounding may move, each by up to its margin. A row that is None is never compared."""
    return {
        "measured": [row and [*(float(f"{x:.8g}") for x in row[0]), float(f"{row[1]:.3g}")] for row in rows]
    }


def differences(earlier: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """What changed, in words. A key that only one side has is passed over: older files record less."""
    found = []
    for key in (key for key in current if key in earlier):
        if changes := list(_changes(earlier[key], current[key], ())):
            details = listed([detail for detail in changes if detail])
            found.append(f"{key} ({details})" if details else key)
    return found


def listed(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMED
    return "; ".join(names[:_MOST_NAMED]) + (f"; and {more} more" if more > 0 else "")


def _changes(earlier: Any, current: Any, path: tuple[str, ...]) -> Iterator[str]:
    name = ".".join(path)
    if isinstance(earlier, Mapping) and isinstance(current, Mapping):
        if "measured" in current:
            yield from [] if _agree(earlier.get("measured"), current["measured"]) else [name]
            return
        for key in (key for key in current if key in earlier):
            yield from _changes(earlier[key], current[key], (*path, key))
    elif isinstance(earlier, list) and isinstance(current, list | tuple) and len(earlier) == len(current):
        for number, pair in enumerate(zip(earlier, current, strict=True)):
            yield from _changes(*pair, (*path, str(number)))
    elif earlier != current:
        is_short = max(len(str(earlier)), len(str(current))) <= 24
        yield f"{name} was {earlier}, now {current}".strip() if is_short else name


def _agree(earlier: Any, current: list[Any]) -> bool:
    try:
        return all(
            not (ours and theirs) or math.dist(ours[:-1], theirs[:-1]) <= max(ours[-1], theirs[-1])
            for ours, theirs in zip(current, earlier, strict=True)
        )
    except (KeyError, TypeError, ValueError):  # they differ in size, or the file is damaged
        return False
