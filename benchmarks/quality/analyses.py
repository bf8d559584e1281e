"""The paper's analyses on the reference teachers, with a report each.

Run ``python -m benchmarks.quality.analyses``.

It resumes. Diversity needs LIBERO, so run it in that environment too, with ``--tasks libero``.
"""

from __future__ import annotations

import json
from pathlib import Path

import numpy as np
import tyro

from benchmarks.quality.stages import EVALUATION_SEED, Stages
from benchmarks.tasks import TASKS, TEACHERS
from gar_gym.cli import main as cli
from gar_gym.evaluation import CONTROLS

SELF = "benchmarks.quality.analyses"
TWO_CANS = {"suite": "libero_10", "task": 0, "cameras": [], "objects": 3}


def make_env(name: str):
    return TASKS[name].make_env()


def gar(*arguments: object, unless: Path | None = None) -> None:
    if not (unless and unless.exists()) and (status := cli([str(each) for each in arguments])):
        raise SystemExit(status)


def reference(name: str, out: Path, episodes: int, pusht_zarr: Path | None, device: str) -> None:
    stages = Stages(TASKS[name], out, pusht_zarr, device)
    run, bank, demonstrations = (
        stages.folder / "analyses",
        stages.folder / "paper-bank",
        stages.demonstrations,
    )
    run.mkdir(parents=True, exist_ok=True)
    np.savez(
        run / "contexts.npz", observations=demonstrations.observations, episodes=demonstrations.episode_ids
    )
    teacher = "--teacher", TEACHERS / name, "--device", device
    data = *teacher, "--observations", run / "contexts.npz"
    diagonal, full = run / "diagonal", run / "full"
    gar("diagnose", *data, "--out", run)
    gar("collect", *data, "--recipe", "paper", "--out", bank)
    for policy in (diagonal, full):
        gar(
            "fit",
            "--bank",
            bank,
            "--recipe",
            "paper",
            "--covariance",
            policy.name,
            "--device",
            device,
            "--out",
            policy,
            unless=policy,
        )
    names = "identities", "features", "moments", "covariance", "sweep", "losses"
    gar("analyze", *names, *data, "--bank", bank, "--policy", diagonal, full, "--out", run)
    scene = "--env", f"{SELF}:make_env", "--env-kwargs", json.dumps({"name": name}), "--seed", EVALUATION_SEED
    policies = "teacher", diagonal, full, *(f"{diagonal}:{control}" for control in CONTROLS)
    gar(
        "evaluate",
        *teacher,
        *scene,
        "--episodes",
        episodes,
        "--policy",
        *policies,
        "--out",
        run / "controls",
    )
    gar("report", run)


def two_cans(home: Path) -> None:
    """A can of soup and one of sauce, both to be put in a basket."""
    from benchmarks.quality.libero_success import distilled

    distilled(home)
    scene = "--env", "gar/Libero-v0", "--env-kwargs", json.dumps(TWO_CANS)
    policies = "--teacher", TEACHERS / "libero", "--policy", "teacher", home / "default"
    gar("analyze", "diversity", *policies, *scene, "--runs", 16, "--out", home / "analyses")
    gar("report", home / "analyses")


def main(
    tasks: tuple[str, ...] = ("lift", "pusht"),
    episodes: int = 100,
    pusht_zarr: Path | None = None,
    out: Path = Path("runs/reference"),
    device: str = "cpu",
) -> None:
    for name in tasks:
        if name == "libero":
            two_cans(out / name)
        else:
            reference(name, out, episodes, pusht_zarr, device)


if __name__ == "__main__":
    tyro.cli(main)
