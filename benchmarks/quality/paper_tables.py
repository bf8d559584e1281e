"""The paper's Tables 1 and 2 on the reference teachers: ``python -m benchmarks.quality.paper_tables``."""

from __future__ import annotations

from pathlib import Path

import rich
import tyro

from benchmarks.quality.stages import FRESH_SAMPLES, Stages
from benchmarks.tasks import TASKS
from gar_gym import TeacherPolicy
from gar_gym.cli import tables
from gar_gym.evaluation.results import summarize
from gar_gym.support import storage


def main(
    tasks: tuple[str, ...] = ("lift", "can", "pusht"),
    episodes: int = 200,
    pusht_zarr: Path | None = None,
    out: Path = Path("runs/reference"),
    device: str = "cpu",
) -> None:
    """Distil each teacher with the paper's recipe, and compare the paper's five policies."""
    for name in tasks:
        stages = Stages(TASKS[name], out, pusht_zarr, device)
        fitted = {covariance: stages.paper(covariance) for covariance in ("diagonal", "full")}
        errors = {covariance: stages.errors(policy) for covariance, policy in fitted.items()}
        policies = {
            "teacher": TeacherPolicy(stages.teacher),
            "raw one-step": fitted["diagonal"].one_step(),
            "mean-only": fitted["diagonal"].mean_only(),
            **fitted,
        }
        evaluations = {key: stages.evaluation(key, policy, episodes) for key, policy in policies.items()}
        results = summarize(policies, evaluations, stages.task.make_env)
        storage.write_json(stages.folder / f"paper-tables-{episodes}.json", {"errors": errors, **results})
        rich.print(tables.errors(f"Table 1, {name} teacher, against {FRESH_SAMPLES} fresh samples", errors))
        rich.print(f"Table 2, {name} teacher", *tables.describe(results))


if __name__ == "__main__":
    tyro.cli(main)
