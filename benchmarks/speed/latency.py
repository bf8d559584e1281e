"""``gar bench`` on small teachers, eager and compiled: ``python -m benchmarks.speed.latency``."""

from __future__ import annotations

from dataclasses import replace

import rich
import tyro

from benchmarks.tasks import TASKS
from gar_gym.cli.arguments import Bench
from gar_gym.cli.bench import time_teacher
from gar_gym.cli.tables import table
from gar_gym.evaluation.speed import SHIPPED
from gar_gym.teachers import FlowTransformer


def main(device: str = "cpu", components: int = 1) -> None:
    """The trained Lift teacher (64 × 3), and the same design wider and deeper, with random weights."""
    lift, columns = TASKS["lift"].teacher().model, {}
    wider, widest = (
        FlowTransformer(replace(lift.config, width=w, depth=d)) for w, d in ((128, 6), (512, 12))
    )
    cases = (
        (lift, 1, False),
        (lift, 1, True),
        (lift, 64, False),
        (lift, 64, True),
        (wider, 1, False),
        (wider, 1, True),
    )
    for model, batch, compiled in (*cases, (widest, 1, False)):
        arguments = Bench(components=components, batches=(batch,), compile=compiled, repeats=400, seconds=10)
        (timing,) = time_teacher(model.teacher().to(device), arguments)["timings"]
        name = f"{model.config.width} × {model.config.depth}, batch {batch}" + ", compiled" * compiled
        shipped, *others = timing["calls"]
        columns[name] = {f"{SHIPPED}, ms": f"{shipped['ms']['estimate']:.2f}"}
        columns[name] |= {row["call"]: f"{row[SHIPPED]['estimate']:.1f}x" for row in others}
    rows = [[call, *(column[call] for column in columns.values())] for call in next(iter(columns.values()))]
    rich.print(table(f"Speed-up over five Euler steps, on {device}", ["width × depth", *columns], rows))


if __name__ == "__main__":
    tyro.cli(main)
