"""PriorPPO with default settings and sparse rewards. Run ``python -m benchmarks.quality.reinforcement``.

Each run keeps its result, so the command resumes. Names after it choose experiments, and ``--seeds`` their
seeds.
"""

from __future__ import annotations

import json
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import rich
import tyro
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback

from benchmarks.quality import rl_tasks
from gar_gym import TeacherPolicy, evaluate
from gar_gym.cli.tables import table
from gar_gym.report.figures import COLOURS, GREY, panels
from gar_gym.sb3 import PriorPPO, make_vec_env
from gar_gym.support import storage

EVALUATION_SEED = 2027
CURVE_POINTS = 12


@dataclass(frozen=True)
class Experiment:
    task: str
    policy: str | None  # None is plain PPO
    steps: int
    episodes: int
    envs: int = 16
    kl_coef: float | None = None
    seeds: tuple[int, ...] = (0, 1, 2)


EXPERIMENTS = {
    "pusht": Experiment("pusht", "ReadoutPolicy", 1_000_000, 400),
    "pusht-no-kl": Experiment("pusht", "ReadoutPolicy", 1_000_000, 400, kl_coef=0.0, seeds=(0,)),
    "pusht-large-kl": Experiment("pusht", "ReadoutPolicy", 1_000_000, 400, kl_coef=0.5, seeds=(0,)),
    "lift": Experiment("lift", "ReadoutPolicy", 240_000, 150, envs=4),
    "push": Experiment("push", "ReadoutPolicy", 300_000, 300),
    "student": Experiment("metaworld", "MlpPolicy", 120_000, 300),
    "plain-ppo": Experiment("metaworld", None, 240_000, 0),
}


class Episodes(BaseCallback):
    """The step at which each training episode ended, and whether it succeeded."""

    def __init__(self) -> None:
        super().__init__()
        self.ends: list[tuple[int, float]] = []

    def _on_step(self) -> bool:
        self.ends += [
            (self.num_timesteps, info["episode"]["r"]) for info in self.locals["infos"] if "episode" in info
        ]
        return True


def kept(path: Path, compute: Any) -> Any:
    if not path.exists():
        storage.write_json(path, compute())
    return json.loads(path.read_text())


def success(policy: Any, experiment: Experiment) -> float:
    make_env = rl_tasks.make_env(experiment.task)
    return evaluate(
        policy, make_env, experiment.episodes, seed=EVALUATION_SEED, num_envs=experiment.envs
    ).success.estimate


def train(experiment: Experiment, prior: Any, seed: int) -> dict[str, Any]:
    make_env, episodes, start = rl_tasks.make_env(experiment.task), Episodes(), time.perf_counter()
    env = make_vec_env(make_env, experiment.envs, chunks=prior if experiment.policy else None)
    if experiment.policy:
        weight = {} if experiment.kl_coef is None else {"kl_coef": experiment.kl_coef}
        model = PriorPPO(experiment.policy, env, prior=prior, seed=1000 * seed, **weight)
    else:
        model = PPO("MlpPolicy", env, n_steps=2048 // experiment.envs, seed=1000 * seed)
    model.learn(experiment.steps, episodes)
    env.close()
    result = {"minutes": (time.perf_counter() - start) / 60, "episodes": episodes.ends}
    if experiment.policy:
        learned = {"kl": model.prior_kl, "widening": model.widening.factor}
        return {**result, **learned, "success": success(model.to_policy(), experiment)}
    return {**result, "kl": None, "success": float(np.mean([won for _, won in episodes.ends[-300:]]))}


def curve(run: dict[str, Any], steps: int) -> tuple[np.ndarray, np.ndarray]:
    ends, won = np.transpose(run["episodes"])
    counts, edges = np.histogram(ends, CURVE_POINTS, (0, steps))
    return (edges[1:] + edges[:-1]) / 2000, 100 * np.histogram(ends, edges, weights=won)[0] / counts


def main(
    names: tuple[str, ...] = tuple(EXPERIMENTS),
    /,
    seeds: tuple[int, ...] = (),
    out: Path = Path("runs/rl"),
    pusht_zarr: Path | None = None,
) -> None:
    tasks, rows = list(dict.fromkeys(EXPERIMENTS[name].task for name in names)), []
    figure, grid = panels(len(tasks))
    for name in names:
        experiment = EXPERIMENTS[name]
        prior, folder = rl_tasks.prior(experiment.task, out, pusht_zarr), out / experiment.task
        runs = [
            kept(folder / f"{name}-{seed}.json", partial(train, experiment, prior, seed))
            for seed in seeds or experiment.seeds
        ]
        starts = {"teacher": TeacherPolicy(prior.teacher), "prior": prior}
        before = {
            key: kept(folder / f"{key}.json", partial(success, each, experiment))
            for key, each in starts.items()
        }
        after = [run["success"] for run in runs]
        figures = (
            [f"{100 * before[key]:.1f}" for key in starts],
            ", ".join(f"{100 * each:.1f}" for each in after),
        )
        gain = (np.mean(after) - before["prior"]) / (1 - before["prior"])
        removed = f"{gain:.0%}" if experiment.policy == "ReadoutPolicy" else ""
        kl = f"{np.mean([run['kl'] for run in runs]):.2f}" if experiment.policy else ""
        rows.append(
            [
                name,
                f"{experiment.steps:,}",
                *figures[0],
                figures[1],
                removed,
                kl,
                ", ".join(f"{run['widening']:g}" for run in runs) if removed else "",
                f"{max(run['minutes'] for run in runs):.0f}",
            ]
        )
        axes = grid[tasks.index(experiment.task)]
        siblings = [each for each in names if EXPERIMENTS[each].task == experiment.task]
        for number, run in enumerate(runs):
            colour = COLOURS[siblings.index(name)]
            axes.plot(*curve(run, experiment.steps), color=colour, label=None if number else name)
            axes.plot(experiment.steps / 1000, 100 * run["success"], "o", color=colour, markersize=4)
        if name == siblings[-1]:
            for key, style in (("teacher", "--"), ("prior", ":")):
                axes.axhline(100 * before[key], color=GREY, linestyle=style, label=key)
            axes.set(
                title=experiment.task,
                xlabel="thousands of simulator steps",
                ylabel="success (%)",
                ylim=(-3, 103),
            )
            axes.legend(frameon=False, fontsize="small", ncols=2)
    figure.savefig(out / "learning.png", dpi=110)
    headers = [
        "experiment",
        "steps",
        "teacher %",
        "prior %",
        "after, by seed %",
        "failures removed",
        "KL",
        "widening",
        "minutes",
    ]
    rich.print(table("Sparse rewards", headers, rows))


if __name__ == "__main__":
    tyro.cli(main)
