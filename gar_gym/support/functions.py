"""Finding the function that a name such as ``file.py:make`` stands for."""

from __future__ import annotations

import os
import sys
import zlib
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle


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
    members = vars(_import_file(Path(source).resolve()) if is_file else import_module(source))
    if not callable(members.get(attribute)):
        raise ValueError(f"{source} has no function {attribute!r}.")
    return members[attribute]


@cache
def _import_file(path: Path) -> ModuleType:
    spec = spec_from_file_location(f"_file_{zlib.crc32(os.fsencode(path)):08x}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    cloudpickle.register_pickle_by_value(module)  # worker processes could not import it by that name
    return module
