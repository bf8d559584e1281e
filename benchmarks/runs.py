"""Folders under ``runs/`` that a benchmark resumes from, while nothing that made them has changed."""

from __future__ import annotations

from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from gar_gym.support.jobs import Job
from gar_wrappers.contents import file_digest

ROOT = Path(__file__).parents[1]
_LIBRARIES = (
    "torch",
    "numpy",
    "gymnasium",
    "mujoco",
    "robosuite",
    "metaworld",
    "gym-pusht",
    "pymunk",
    "lerobot",
    "stable-baselines3",
)


def claim(folder: Path, libraries: bool = True, **inputs: Any) -> Path:
    """Refuse the folder if other code, libraries or ``inputs`` filled it.

    Args:
        libraries: False to read what another environment wrote.
    """
    job = Job(
        folder, "benchmark", {"code": code(), **({"libraries": _versions()} if libraries else {}), **inputs}
    )
    job.resume()
    job.begin()
    return folder


@cache
def code() -> dict[str, str]:
    """The library, the benchmarks, and the reference teachers."""
    patterns = (
        "gar_gym/**/*.py",
        "wrappers/gar_wrappers/*.py",
        "benchmarks/**/*.py",
        "benchmarks/teachers/*/*",
    )
    paths = sorted(path for pattern in patterns for path in ROOT.glob(pattern))
    return {path.relative_to(ROOT).as_posix(): file_digest(path) for path in paths}


def _versions() -> dict[str, str]:
    installed = {
        each.name.lower().replace("_", "-"): each.version for each in metadata.distributions() if each.name
    }
    return {name: installed[name] for name in _LIBRARIES if name in installed}
