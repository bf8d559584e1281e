"""Train a reference teacher again.

Run ``python -m benchmarks.training.train_teacher lift --out runs/lift-teacher``.
"""

from __future__ import annotations

from pathlib import Path

import tyro

from benchmarks.tasks import TASKS
from gar_gym.support.storage import require_vacant
from gar_gym.teachers import train_flow_transformer


def main(task: str, /, out: Path, pusht_zarr: Path | None = None) -> None:
    """Record or read the task's demonstrations, train a flow transformer on them, and save it."""
    require_vacant(out)
    chosen = TASKS[task]
    train_flow_transformer(chosen.demonstrations(pusht_zarr), chosen.layout, **chosen.training).save(out)


if __name__ == "__main__":
    tyro.cli(main)
