"""Importing what only an extra installs."""

from __future__ import annotations

from importlib import import_module
from typing import Any


def import_extra(module: str, extra: str, purpose: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(f"{purpose} needs gar-gym's `{extra}` extra ({error}).") from error
