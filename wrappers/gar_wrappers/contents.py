"""What a Python object is made of: the code and the values that it can reach."""

from __future__ import annotations

import dis
import hashlib
import inspect
import os
import sys
import sysconfig
import time
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from gymnasium import Space

# A simulator can reach a great deal. The nearest objects are the ones that users change.
_MOST_OBJECTS, _MOST_ITEMS, _MOST_VALUES, _LARGEST_FILE = 4000, 256, 2**20, 2**26
_SCALARS = (bool, bytes, complex, float, int, str, range, type(None), Enum, np.generic)
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_MONTH = 30 * 24 * 3600
type Parts = Iterable[tuple[str, Any]]


def reachable(
    roots: Mapping[str, Any], opaque: Callable[[Any], bool] = lambda _: False
) -> Iterator[tuple[str, Any]]:
    """Each object with its path, nearest first: attributes, items, closures and the globals that code names.

    Installed libraries' globals are not followed, and neither is anything within an ``opaque`` object.
    """
    waiting, seen = deque(roots.items()), dict[int, Any]()
    for _ in range(_MOST_OBJECTS):
        if not waiting:
            return
        path, value = waiting.popleft()
        yield path, value
        if id(value) not in seen and not _is_plain(value) and not opaque(value):
            seen[id(value)] = value  # kept, so that its id is not used again
            waiting.extend((f"{path}.{name}", part) for name, part in _parts(value))


def describe(**roots: Any) -> dict[str, str]:
    """A short hash of each reachable object's own content. Comments, names of files and addresses are not."""
    return {path: content_hash(value) for path, value in reachable(roots)}


def strings_in(value: Any) -> list[str]:
    """Those that it holds itself: as keys, as items, or written in a user's function."""
    kind = type(value)
    if kind is FunctionType:
        constants = (each for code in _nested(value.__code__) for each in code.co_consts)
        return [text for each in constants for text in strings_in(each)] if _is_users(value) else []
    is_collection = issubclass(kind, dict | frozenset | list | set | tuple)
    return sorted(
        each for each in (islice(value, _MOST_ITEMS) if is_collection else [value]) if type(each) is str
    )


def content_hash(value: Any) -> str:
    return hashlib.sha256(repr(_content(value)).encode(errors="replace")).hexdigest()[:12]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _parts(value: Any) -> Parts:
    kind = type(value)  # not isinstance, which a proxy may answer by running code
    if kind is partial:
        return [("func", value.func), ("args", value.args), *sorted(value.keywords.items())]
    if kind is MethodType:
        return [("self", value.__self__), ("function", value.__func__)]
    if kind is FunctionType:
        return _function_parts(value)
    if issubclass(kind, type):
        return [part for base in value.__mro__ if _is_users(base) for part in _members(base)]
    if issubclass(kind, dict):
        items = islice(dict.items(value), _MOST_ITEMS)
        return [(str(key) if _is_plain(key) else str(n), part) for n, (key, part) in enumerate(items)]
    if issubclass(kind, list | tuple | deque):
        return [(str(number), part) for number, part in enumerate(islice(value, _MOST_ITEMS))]
    return (
        [*sorted(_attributes(value).items()), ("class", kind)]
        if _has_own_state(kind) and not issubclass(kind, Space)
        else []
    )


def _function_parts(function: FunctionType) -> Parts:
    code, parts = function.__code__, dict(function.__kwdefaults__ or {})
    parts |= zip(
        reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()), strict=False
    )
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not yet assigned
            parts[name] = cell.cell_contents
    if _is_users(function):
        names = sorted({name for each in _nested(code) for name in each.co_names})
        parts |= {name: function.__globals__[name] for name in names if name in function.__globals__}
        # An import within the function leaves only the module's name.
        modules = {name: sys.modules[name] for name in names if name in sys.modules} | parts
        for owner, module in modules.items():
            if type(module) is ModuleType and _is_users(module):
                parts |= {f"{owner}.{name}": vars(module)[name] for name in names if name in vars(module)}
        if "environ" in names or "getenv" in names:
            parts |= {
                f"${text}": os.environ.get(text) for text in strings_in(function) if text.isidentifier()
            }
        for name, part in list(parts.items()):
            if read := _options_read(code, name, part):
                del parts[name]
                parts |= {f"{name}.{option}": _attributes(part)[option] for option in read}
    return sorted(parts.items())


def _options_read(code: CodeType, name: str, value: Any) -> set[str]:
    """If code only reads single options from ``args``, the script's other options are not its own."""
    if not (type(value) in (Namespace, SimpleNamespace) or is_dataclass(type(value))):
        return set()
    read = {
        then.argval if then.opname == "LOAD_ATTR" else ""
        for each in _nested(code)
        for load, then in pairwise(dis.get_instructions(each))
        if load.opname in ("LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME") and load.argval == name
    }
    return read if read <= _attributes(value).keys() else set()


def _content(value: Any) -> Any:
    kind = type(value)
    if issubclass(kind, str | Path):
        return _path_content(value) or str(value)
    if kind is float and not value.is_integer() and abs(time.time() - value) < _MONTH:
        return "a time"
    if issubclass(kind, (*_SCALARS, Space)):  # a space also holds a generator and caches
        return value
    if kind is FunctionType:
        return _code(value.__code__, value.__doc__)
    if issubclass(kind, type):
        members = [member for base in value.__mro__ for member in _members(base)]
        return [(name, _content(each)) for name, each in members if type(each) is FunctionType]
    if issubclass(kind, np.ndarray) or hasattr(kind, "__torch_function__"):
        return _array_content(value)
    if issubclass(kind, set | frozenset):
        return sorted(repr(each) for each in value if _is_plain(each))
    if issubclass(kind, dict):
        return [(key if _is_plain(key) else None, _if_plain(part)) for key, part in dict.items(value)]
    if issubclass(kind, list | tuple | deque):
        return [_if_plain(part) for part in value]
    return kind.__qualname__, sorted(_attributes(value)) if _has_own_state(kind) else None


def _if_plain(value: Any) -> Any:
    return _content(value) if _is_plain(value) else None


def _path_content(name: str | Path) -> str | None:
    """A file counts by its bytes, and a folder not at all, so that a project can be moved."""
    path = Path(name)
    with suppress(OSError, ValueError):  # most strings are no path
        if path.is_absolute() and path.is_dir():
            return "a folder"
        if (path.suffix or path.is_absolute()) and path.is_file():
            return file_digest(path) if (size := path.stat().st_size) <= _LARGEST_FILE else f"{size} bytes"
    return None


def _array_content(array: Any) -> Any:
    with suppress(AttributeError, RuntimeError, TypeError):  # such as a tensor that holds no data
        flat = array.reshape(-1)
        sample = flat[:: len(flat) // _MOST_VALUES + 1]
        sample = sample if isinstance(sample, np.ndarray) else sample.detach().cpu().double().numpy()
        return tuple(array.shape), sample.dtype.hasobject or hashlib.sha256(sample.tobytes()).hexdigest()
    return None


def _code(code: CodeType, docstring: str | None = None) -> Any:
    constants = (each for each in code.co_consts if each is not None and each is not docstring)
    return code.co_code, code.co_names, [_constant(each) for each in constants]


def _constant(value: Any) -> Any:
    if isinstance(value, CodeType):
        return _code(value)
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value


def _nested(code: CodeType) -> list[CodeType]:
    return [
        code,
        *(inner for each in code.co_consts if isinstance(each, CodeType) for inner in _nested(each)),
    ]


def _members(kind: type) -> Iterator[tuple[str, Any]]:
    """Its methods and constants, without what Python and pickle keep there."""
    for name, member in sorted(vars(kind).items()) if _has_own_state(kind) else ():
        if type(member) in (classmethod, property, staticmethod):
            member = member.fget if type(member) is property else member.__func__
        is_method = type(member) is FunctionType and not name.startswith("__annotate")  # it sees line numbers
        if is_method or not name.startswith(("__", "_abc_", "_is_protocol")):
            yield name, member


def _attributes(value: Any) -> dict[str, Any]:
    found = {}
    with suppress(AttributeError):  # not getattr: wrappers forward it
        found = {str(name): part for name, part in object.__getattribute__(value, "__dict__").items()}
    for base in (base for base in type(value).__mro__ if "__slots__" in vars(base)):
        for name, slot in vars(base).items():
            if type(slot) is MemberDescriptorType:
                with suppress(AttributeError):  # not yet assigned
                    found[name] = slot.__get__(value)
    return found


def _has_own_state(kind: type) -> bool:
    """The standard library's objects, such as loggers and locks, belong to the process."""
    if kind in (Namespace, SimpleNamespace):
        return True
    is_standard = str(kind.__module__).partition(".")[0] in sys.stdlib_module_names
    return not (
        is_standard or issubclass(kind, ModuleType | np.ndarray) or hasattr(kind, "__torch_function__")
    )


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(issubclass(type(part), _SCALARS) for part in value)
    return issubclass(type(value), _SCALARS)


def _is_users(code: Any) -> bool:
    """Whether a function, class or module is neither an installed library's nor ours."""
    package = str(code.__name__ if type(code) is ModuleType else code.__module__).partition(".")[0]
    if package in ("gar_gym", "gar_wrappers") or package in sys.stdlib_module_names:
        return False
    try:
        return not os.fspath(inspect.getfile(code)).startswith(_LIBRARIES)
    except (OSError, TypeError):  # typed at a prompt, or sent to this process by value
        return True
