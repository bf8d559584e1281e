"""Names that users give: refusing unknown ones, and making any of them a file's."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

_MOST_LISTED = 40


def require_known(kind: str, name: Any, known: Iterable[str]) -> None:
    """Raise a ``ValueError`` that suggests near names, and lists the choices if they are few."""
    choices = sorted(known)
    if name in choices:
        return
    by_lower = {choice.lower(): choice for choice in choices}
    near = [by_lower[match] for match in get_close_matches(str(name).lower(), by_lower, cutoff=0.5)]
    message = f"Unknown {kind} {name!r}."
    if near:
        message += f" Did you mean {' or '.join(near)}?"
    if len(choices) <= _MOST_LISTED or not near:
        more = ", ..." if len(choices) > _MOST_LISTED else "."
        message += f" Choose from: {', '.join(choices[:_MOST_LISTED])}{more}"
    raise ValueError(message)


def file_name(name: str) -> str:
    """``name`` if it is safe as one part of a path; otherwise a safe likeness that no other name shares."""
    safe = re.sub(r"[^\w-]+", "-", name)[:120].strip("-")
    return name if safe == name else f"{safe}-{zlib.crc32(name.encode()):08x}"
