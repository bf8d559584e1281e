"""What the checks against silent faults cost: ``python -m benchmarks.speed.checks``."""

from __future__ import annotations

import time
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from tempfile import TemporaryDirectory

import numpy as np
import rich
import tyro

from benchmarks.tasks import TASKS
from gar_gym import TeacherPolicy, distill, evaluate, verify
from gar_gym.cli.tables import table
from gar_gym.evaluation import measure_latency
from gar_gym.teachers import FlowTransformer
from gar_gym.teachers.fingerprint import fingerprint


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def main(episodes: int = 100) -> None:
    """The trained Lift teacher, and the same design at 512 × 12 with random weights."""
    lift, rows = TASKS["lift"].teacher().model, []
    for model in (lift, FlowTransformer(replace(lift.config, width=512, depth=12))):
        teacher = model.teacher()
        states = np.random.default_rng(0).normal(size=(64, *teacher.observation_space.shape))
        policy = distill(teacher, states, samples=2, components=1, progress=False)
        unchecked = copy(policy)
        unchecked.glance = lambda _: None
        ms = measure_latency(
            {"checked": policy.act, "unchecked": unchecked.act}, states, repeats=4000, patience=20
        )
        rows.append(
            [
                f"{model.config.width} × {model.config.depth}",
                f"{ms['checked']:.2f}",
                f"{ms['checked'] / ms['unchecked'] - 1:+.1%}",
                *(
                    f"{seconds(lambda each=each, teacher=teacher: each(teacher)):.2f}"
                    for each in (fingerprint, verify)
                ),
            ]
        )
    rich.print(
        table("Teachers", ["width × depth", "act, ms", "its check", "fingerprint, s", "verify, s"], rows)
    )
    rows = []
    for name in ("pusht", "lift"):
        task = TASKS[name]
        with TemporaryDirectory() as out:

            def run(task=task, out=out) -> None:
                evaluate(TeacherPolicy(task.teacher()), task.make_env, episodes, out=out, progress=False)

            fresh, again = seconds(run), seconds(run)
        rows.append([name, f"{fresh:.1f}", f"{again:.1f}", f"{again / fresh:.0%}"])
    rich.print(table(f"{episodes} episodes", ["task", "fresh, s", "checked on resuming, s", "share"], rows))


if __name__ == "__main__":
    tyro.cli(main)
