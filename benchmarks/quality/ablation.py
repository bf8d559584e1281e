"""What each part of the default's Gaussian buys: ``python -m benchmarks.quality.ablation``."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path

import rich
import tyro

from benchmarks.quality.default_recipe import FIDELITY, fidelity
from benchmarks.quality.stages import Stages
from benchmarks.tasks import TASKS
from gar_gym import GARPolicy, TeacherPolicy, distill
from gar_gym.cli.tables import table
from gar_gym.distillation import RECIPES

# Each takes one part away from the recipe without env=.
VARIANTS = {
    "without env=": {},
    "6,000 contexts × 28 samples": {"contexts": 6000},
    "pass at t = 0": {"probe_time": 0.0},
    "no control variate": {"control_variate": False},
    "independent commands": {"command_chain": False},
    "diagonal": {"covariance": "diagonal"},
    "full": {"covariance": "full"},
}


def main(
    tasks: tuple[str, ...] = ("can", "pusht"),
    pusht_zarr: Path | None = None,
    out: Path = Path("runs/reference"),
    device: str = "cpu",
) -> None:
    """Fidelity at held-out contexts, and the mean log density of the teacher's chunks there."""
    for name in tasks:
        stages, rows = Stages(TASKS[name], out, pusht_zarr, device), []
        contexts = stages.held_out().repeat(4, axis=0)
        chunks = TeacherPolicy(stages.teacher).act(contexts, seed=0)

        def row(label: str, policy: GARPolicy, stages=stages, contexts=contexts, chunks=chunks) -> list[str]:
            return [label, *fidelity(stages, policy), f"{policy.log_prob(contexts, chunks).mean():.1f}"]

        rows += [row("paper", stages.paper("diagonal")), row("default", stages.fitted("one-gaussian"))]
        for number, (label, changes) in enumerate(VARIANTS.items()):
            recipe = replace(RECIPES["default"], components=1, **changes)
            bank = stages.folder / f"bank-{recipe.contexts}-{recipe.probe_time}"
            make = partial(distill, stages.teacher, stages.demonstrations, recipe=recipe, bank=bank)
            rows.append(row(label, stages.policy(f"ablation-{number}", make)))
        rich.print(table(f"{name} teacher", ["variant", *FIDELITY, "log density"], rows))


if __name__ == "__main__":
    tyro.cli(main)
