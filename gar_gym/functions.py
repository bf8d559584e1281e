"""Finding the function that a name such as ``file.py:make`` stands for."""

from __future__ import annotations

import runpy
import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

_run_file = cache(runpy.run_path)


def names_function(name: str) -> bool:
    return ":" in name and name.rpartition(":")[2].isidentifier()


def load_function(name: str) -> Callable[..., Any]:
    """``module:function`` or ``file.py:function``. Imports resolve as if that file were run by Python."""
    source, _, attribute = name.rpartition(":")
    is_file = source.endswith(".py")
    if is_file and not Path(source).is_file():
        raise FileNotFoundError(f"No file {source}, named in {name}.")
    home = str(Path(source).resolve().parent if is_file else Path.cwd())
    if home not in sys.path:
        sys.path.insert(0, home)
    members = _run_file(str(Path(source).resolve())) if is_file else vars(import_module(source))
    if not callable(members.get(attribute)):
        raise ValueError(f"{source} has no function {attribute!r}.")
    return members[attribute]
