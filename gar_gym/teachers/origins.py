"""Opening a teacher by its name, as a user gives it or as a saved policy records it."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from gar_gym.support import storage
from gar_gym.support.functions import load_function, names_function
from gar_gym.teachers.adapters.checkpoints import RemoteCodeError
from gar_gym.teachers.loading import load_teacher
from gar_gym.teachers.teacher import Teacher

BUNDLED = "teacher"  # the folder, within a policy's, of a small teacher that travels with it
_RECORDED_OPTIONS = {"execute", "commands", "cameras", "image_size", "embodiment", "features", "revision"}


def is_code(name: str) -> bool:
    return names_function(name) and not Path(name).is_dir()


def open_teacher(
    name: str, options: Mapping[str, Any], device: str | torch.device | None, trust_remote_code: bool
) -> Teacher:
    """``name`` is a checkpoint; or ``module:function`` or ``file.py:function``, which is then run."""
    if not is_code(name):
        if "/" not in name and not Path(name).is_dir():
            raise ValueError(
                f"The teacher {name!r} is neither module:function, file.py:function, a folder nor a Hub name."
            )
        return load_teacher(name, device=device, trust_remote_code=trust_remote_code, **options)
    teacher = load_function(name)(**options)
    if not isinstance(teacher, Teacher):
        raise TypeError(f"{name} must return a Teacher, got {type(teacher).__name__}.")
    teacher.origin = {"name": name, "options": dict(options)}
    return teacher.to(device) if device else teacher


def teacher_of(
    folder: Path,
    origin: Any,
    device: str | torch.device | None,
    trust_remote_code: bool,
    overrides: Mapping[str, Any] | None = None,
) -> Teacher:
    """The teacher that the policy in ``folder`` names. Its files cannot give themselves the user's trust."""
    if (folder / BUNDLED / "teacher.json").is_file():
        return load_teacher(folder / BUNDLED, device=device, **(overrides or {}))
    if origin is None:
        raise ValueError(f"The policy at {folder} does not name its teacher. Pass teacher=, or --teacher.")
    with storage.reading(folder / "policy.json"):
        name, options = origin["name"], dict(origin["options"])
        if not is_code(name) and (unknown := options.keys() - _RECORDED_OPTIONS):
            raise ValueError(f"its teacher has the options {sorted(unknown)}")
    if is_code(name) and not trust_remote_code:
        raise RemoteCodeError(f"its teacher is the function {name}")
    return open_teacher(name, {**options, **(overrides or {})}, device, trust_remote_code)
