"""The default recipe's Gaussian against the paper's: ``python -m benchmarks.quality.default_recipe``."""

from __future__ import annotations

from pathlib import Path

import rich
import tyro

from benchmarks.quality.stages import Stages
from benchmarks.tasks import TASKS
from gar_gym import GARPolicy, TeacherPolicy
from gar_gym.cli import tables
from gar_gym.evaluation import success_difference
from gar_gym.report.tables import interval
from gar_gym.support import storage

FIDELITY = ["mean error %", "SD error %", "tail ratio", "jitter", "flips"]


def fidelity(stages: Stages, policy: GARPolicy) -> list[str]:
    errors, ratios = stages.errors(policy), stages.smoothness(policy).values()
    figures = errors["mean_error"][1], errors["sd_error"][1], errors["tail_ratio"], *ratios
    return ["n/a" if figure is None else f"{figure:.2f}" for figure in figures]


def main(
    tasks: tuple[str, ...] = tuple(TASKS),
    episodes: int = 1000,
    pusht_zarr: Path | None = None,
    out: Path = Path("runs/reference"),
    device: str = "cpu",
) -> None:
    """A score is the success rate, or for PushT the mean best reward, in points."""
    rows, scores = [], {"teacher": {}, "diagonal": {}, "gaussian": {}}
    for name in tasks:
        stages = Stages(TASKS[name], out, pusht_zarr, device)
        fitted = {"diagonal": stages.paper("diagonal"), "gaussian": stages.fitted("one-gaussian")}
        for policy in fitted.values():
            summary = policy.readouts.summary
            rows.append(
                [name, summary["recipe"], f"{summary['teacher_samples']:,}", *fidelity(stages, policy)]
            )
        for key, policy in {"teacher": TeacherPolicy(stages.teacher), **fitted}.items():
            scores[key][name] = stages.task.scores(stages.evaluation(key, policy, episodes))

    closed_loop = []
    for label, names in {**{name: [name] for name in tasks}, "pooled": tasks}.items():
        teacher, *students = ({name: by_task[name] for name in names} for by_task in scores.values())
        differences = (success_difference(student, teacher, paired=True)._asdict() for student in students)
        score = 100 * sum(map(sum, teacher.values())) / (episodes * len(names))
        closed_loop.append([label, f"{score:.1f}", *(interval(each, "+.1f") for each in differences)])
    storage.write_json(
        out / f"default-recipe-{episodes}.json", {"fidelity": rows, "closed_loop": closed_loop}
    )
    rich.print(tables.table("Held-out contexts", ["teacher", "recipe", "samples", *FIDELITY], rows))
    headers = ["teacher", "its score", "paper - teacher", "components=1 - teacher"]
    rich.print(tables.table(f"{episodes} paired episodes, with 95% intervals", headers, closed_loop))


if __name__ == "__main__":
    tyro.cli(main)
