"""Benchmarks as lists of tasks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium as gym

from gar_wrappers import libero, robocasa
from gar_wrappers.names import require_known


@dataclass(frozen=True)
class Task:
    """``make_env`` returns a new plain environment. Results are also pooled by ``group``."""

    name: str
    make_env: Callable[[], gym.Env]
    group: str = "all"


def suite(*names: str, **options: Any) -> list[Task]:
    """The tasks that these names select, each once. ``options`` go to every environment.

    A name is a LIBERO suite (``libero_10``), one of its tasks (``libero_10/3``, or by name), ``robocasa``
    (the 50 target tasks), a RoboCasa task set (``robocasa/atomic_seen``) or task (``robocasa/OpenDrawer``).
    """
    tasks: dict[str, Task] = {}
    for name in names:
        family, _, part = name.partition("/")
        require_known("suite", family, [*libero.HORIZONS, "robocasa"])
        found = _robocasa(part, options) if family == "robocasa" else _libero(family, part, options)
        tasks |= {task.name: task for task in found}
    return list(tasks.values())


def _libero(family: str, part: str, options: dict[str, Any]) -> list[Task]:
    make = partial(gym.make, "gar_wrappers:gar/Libero-v0", suite=family, **options)
    names = [libero.find_task(family, part)] if part else libero.task_names(family)
    return [Task(name, partial(make, task=name), family) for name in names]


def _robocasa(part: str, options: dict[str, Any]) -> list[Task]:
    sets, make = robocasa.task_sets(), partial(gym.make, "gar_wrappers:gar/RoboCasa-v0", **options)
    require_known("RoboCasa task or set", part or "target50", [*sets, *robocasa.task_names()])
    groups = {name: group for group in robocasa.TARGET_GROUPS for name in sets[group]}
    names = sets.get(part or "target50", [part])
    return [Task(name, partial(make, task=name), groups.get(name, "other")) for name in names]
