"""Observations are an array, a string, or a (nested) dict of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any


def map_leaves(function: Callable[..., Any], nest: Any, *others: Any) -> Any:
    """Apply ``function`` to each leaf of ``nest`` and to the matching leaves of ``others``."""
    if isinstance(nest, Mapping):
        return {key: map_leaves(function, nest[key], *(other[key] for other in others)) for key in nest}
    return function(nest, *others)


def leaves(nest: Any) -> Iterator[Any]:
    """The leaves of ``nest``, in the order of its keys."""
    if isinstance(nest, Mapping):
        for value in nest.values():
            yield from leaves(value)
    else:
        yield nest


def flatten(nest: Any) -> dict[str, Any]:
    """The leaves by their keys, joined with ``/``. A bare leaf has the key ``""``."""
    if not isinstance(nest, Mapping):
        return {"": nest}
    return {
        f"{key}/{inner}" if inner else key: leaf for key in nest for inner, leaf in flatten(nest[key]).items()
    }
