"""Collection and fitting by each recipe, from the same contexts.

Run ``python -m benchmarks.speed.preparation``.
"""

from __future__ import annotations

import time
from pathlib import Path
from tempfile import TemporaryDirectory

import rich
import tyro

from benchmarks.tasks import TASKS
from gar_gym import collect, fit
from gar_gym.cli.tables import table


def main(tasks: tuple[str, ...] = ("lift",), pusht_zarr: Path | None = None, device: str = "cpu") -> None:
    rows = []
    for name in tasks:
        teacher, demonstrations, totals = (
            TASKS[name].teacher().to(device),
            TASKS[name].demonstrations(pusht_zarr),
            [],
        )
        for recipe in ("paper", "default"):
            with TemporaryDirectory() as folder:
                start = time.perf_counter()
                bank = collect(teacher, demonstrations, folder, recipe=recipe, contexts=6000, components=1)
                collected = time.perf_counter()
                fit(bank, recipe=recipe, device=device)
                totals.append((end := time.perf_counter()) - start)
            seconds = (f"{each:.1f}" for each in (collected - start, end - collected))
            rows.append([name, recipe, *seconds, f"{totals[0] / totals[-1]:.1f}x"])
    rich.print(table("6,000 contexts", ["teacher", "recipe", "collect, s", "fit, s", "speed"], rows))


if __name__ == "__main__":
    tyro.cli(main)
