"""The LIBERO teacher, raw one-step and GAR, from official initial states.

Run ``python -m benchmarks.quality.libero_success``.
"""

from __future__ import annotations

from pathlib import Path

import rich
import tyro

from benchmarks.experts.libero import EXPERTS
from benchmarks.runs import claim
from benchmarks.tasks import TEACHERS
from benchmarks.training.libero_teacher import STATE_ONLY, demonstrations
from gar_gym import GARPolicy, TeacherPolicy, distill
from gar_gym.cli import tables
from gar_gym.evaluation import compare, suite
from gar_gym.evaluation.results import summarize
from gar_gym.teachers import FlowTransformer


def distilled(out: Path) -> GARPolicy:
    teacher = FlowTransformer.load(TEACHERS / "libero").teacher()
    if not (claim(out) / "default").exists():
        distill(teacher, demonstrations(), components=1, bank=out / "bank").save(out / "default")
    return GARPolicy.load(out / "default", teacher)


def main(out: Path = Path("runs/reference/libero"), episodes: int = 50) -> None:
    policy, tasks = distilled(out), suite(*EXPERTS, **STATE_ONLY)
    policies = {"teacher": TeacherPolicy(policy.teacher), "raw one-step": policy.one_step(), "GAR": policy}
    evaluations = compare(policies, tasks, episodes, num_envs=2, parallel=True, out=out / "episodes")
    rich.print(*tables.describe(summarize(policies, evaluations, tasks[0].make_env)))


if __name__ == "__main__":
    tyro.cli(main)
