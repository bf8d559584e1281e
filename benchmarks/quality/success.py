"""The mixture against its teacher, in closed loop: ``python -m benchmarks.quality.success``."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path

import rich
import tyro

from benchmarks.quality.default_recipe import FIDELITY, fidelity
from benchmarks.quality.stages import FITS, Stages
from benchmarks.tasks import TASKS
from gar_gym import GARPolicy, OneStepPolicy, TeacherPolicy
from gar_gym.cli.tables import table
from gar_gym.policies.base import Policy
from gar_gym.report.tables import interval

POLICIES: dict[str, Callable[[Stages], Policy]] = {
    "teacher": lambda stages: TeacherPolicy(stages.teacher),
    "raw": lambda stages: OneStepPolicy(stages.teacher),
    **{name: partial(Stages.fitted, name=name) for name in FITS},
    "temperature-1": lambda stages: stages.fitted().with_temperature(1),
    "temperature-0": lambda stages: stages.fitted().with_temperature(0),
}


def main(
    tasks: tuple[str, ...] = tuple(TASKS),
    policies: tuple[str, ...] = tuple(POLICIES),
    episodes: int = 1000,
    errors: bool = False,
    pusht_zarr: Path | None = None,
    out: Path = Path("runs/reference"),
) -> None:
    """``--errors`` adds each fit's jitter and flips, and the errors of its ``gaussian()``."""
    for task in tasks:
        stages, rows, accuracy = Stages(TASKS[task], out, pusht_zarr), [], []
        teacher = stages.evaluation("teacher", POLICIES["teacher"](stages), episodes)
        for name in policies:
            policy = POLICIES[name](stages)
            result = teacher if name == "teacher" else stages.evaluation(name, policy, episodes)
            row = [
                name,
                f"{100 * result.success.estimate:.1f}",
                interval(result.minus(teacher)._asdict(), "+.1f"),
            ]
            row.append(interval(result.best_reward._asdict(), ".3f"))
            if isinstance(policy, GARPolicy):
                row += [f"{policy.temperature:g}", f"{policy.readouts.summary['seconds'] / 60:.1f}"]
                accuracy += [[name, *fidelity(stages, policy)]] if errors and name in FITS else []
            rows.append(row)
        headers = [
            "policy",
            "success %",
            "minus the teacher",
            "best reward",
            "temperature",
            "distilling, min",
        ]
        rich.print(table(f"{task}: {episodes} paired episodes, with 95% intervals", headers, rows))
        if accuracy:
            rich.print(table(f"{task}: held-out contexts", ["policy", *FIDELITY], accuracy))


if __name__ == "__main__":
    tyro.cli(main)
