"""Importing what only an extra installs."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from importlib import import_module
from typing import Any


def import_extra(module: str, extra: str, purpose: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(f"{purpose} needs gar-gym's `{extra}` extra ({error}).") from error


def load_triton_apart() -> None:
    """torch's optimisers import Triton, whose LLVM ends the process if it binds to a software renderer's."""
    if hasattr(os, "RTLD_DEEPBIND"):
        sys.setdlopenflags((flags := sys.getdlopenflags()) | os.RTLD_DEEPBIND)
        try:
            with suppress(ImportError):  # only torch's GPU builds bring it
                import_module("triton")
        finally:
            sys.setdlopenflags(flags)
