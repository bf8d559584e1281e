"""Teachers that others trained or designed, with raw one-step beside GAR.

Run ``python -m benchmarks.quality.outside --weights FOLDER``; and in LeRobot's environment,
``python -m benchmarks.quality.outside --names pusht_diffusion``. The table holds every finished teacher.
"""

from __future__ import annotations

import json
import time
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import rich
import torch
import tyro

from benchmarks import outside_teachers, pusht_features
from benchmarks.quality.stages import EVALUATION_SEED
from benchmarks.runs import claim
from benchmarks.tasks import TASKS, TEACHERS
from gar_gym import GARPolicy, OneStepPolicy, Teacher, TeacherPolicy, distill, load_teacher
from gar_gym.cli.tables import table
from gar_gym.evaluation import evaluate
from gar_gym.evaluation.speed import SHIPPED, speed_ups
from gar_gym.support import storage
from gar_gym.teachers.fingerprint import contents

# Each one's environment, its score, and the episodes of the teacher and of GAR.
CASES = {
    "walker2d_ddpm": (partial(gym.make, "Walker2d-v5"), "total_reward", 200),
    "halfcheetah_ddpm": (partial(gym.make, "HalfCheetah-v5"), "total_reward", 1000),
    "pusht_flow": (TASKS["pusht"].make_env, "best_reward", 1000),
    "pusht_diffusion": (pusht_features.make_env, "best_reward", 100),
}
RAW_EPISODES, RAW_TIMES = 100, (0, 0.2, 0.4, 0.6, 0.8)


def open_teacher(name: str, weights: Path | None) -> Teacher:
    if name == "pusht_diffusion":
        return load_teacher(TEACHERS / name, device="cpu")
    if weights is None:
        raise ValueError(f"{name} needs --weights, the folder that holds {name}.safetensors.")
    wrap = outside_teachers.pusht_flow if name == "pusht_flow" else outside_teachers.diffusion_ql
    return wrap(weights / f"{name}.safetensors")


def measure(name: str, teacher: Teacher, folder: Path) -> dict[str, Any]:
    make_env, score, episodes = CASES[name]
    if not (folder / "policy").exists():  # without a bank, so that the time is that of the whole job
        began = time.perf_counter()
        policy = distill(teacher, env=make_env)
        policy.readouts.summary |= {"seconds": time.perf_counter() - began}
        policy.save(folder / "policy")
    policy = GARPolicy.load(folder / "policy", teacher)
    policies = {
        "teacher": (TeacherPolicy(teacher), episodes),
        "GAR": (policy, episodes),
        **{f"{time:g}": (OneStepPolicy(teacher, time=time), RAW_EPISODES) for time in RAW_TIMES},
    }
    scores = {}
    for number, (key, (each, count)) in enumerate(policies.items()):
        options = {"seed": EVALUATION_SEED, "num_envs": 100, "out": folder / f"episodes-{number}"}
        scores[key] = getattr(evaluate(each, make_env, count, **options), score)
    raw = {time: scores.pop(f"{time:g}") for time in RAW_TIMES}
    best = max(raw, key=lambda time: raw[time].estimate)
    scores |= {"raw, first step": raw[0], "raw, best step": raw[best]}
    with policy.wrap(make_env()) as env:
        batches = [teacher.reader.read_one(env.reset(seed=seed)[0]) for seed in range(16)]
    act = next(row for row in speed_ups(policy, batches, patience=30) if row["call"] == "act")
    form = ",.0f" if score == "total_reward" else ".3f"
    return {
        "name": name,
        **{key: f"{mean:{form}} [{low:{form}}, {high:{form}}]" for key, (mean, low, high) in scores.items()},
        "that step": f"{best:g}",
        "share": f"{scores['GAR'].estimate / scores['teacher'].estimate:.1%}",
        "passes": str(teacher.sampler.passes),
        "step": f"{policy.readouts.probe_time:g}",
        "temperature": f"{policy.temperature:g}",
        "act, ms": f"{act['ms']['estimate']:.2f}",
        "speed-up": f"{act[SHIPPED]['estimate']:.1f}x",
        "distilling, min": f"{policy.readouts.summary['seconds'] / 60:.1f}",
        "threads": str(torch.get_num_threads()),
    }


def main(
    names: tuple[str, ...] = tuple(CASES)[:3],
    weights: Path | None = None,
    out: Path = Path("runs/outside"),
) -> None:
    for name in names:
        teacher = open_teacher(name, weights)
        folder = claim(out / name, weights=contents(teacher)[0])
        storage.write_bytes(folder / "row.json", json.dumps(measure(name, teacher, folder)).encode())
    rows = [json.loads(path.read_bytes()) for name in CASES if (path := out / name / "row.json").exists()]
    rich.print(table("Outside teachers", list(rows[0]), [list(row.values()) for row in rows]))


if __name__ == "__main__":
    tyro.cli(main)
