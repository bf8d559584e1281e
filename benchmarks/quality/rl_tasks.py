"""Sparse-reward tasks for reinforcement learning, and their imperfect priors."""

from __future__ import annotations

from functools import partial
from pathlib import Path

import gymnasium as gym

from benchmarks.experts import metaworld
from benchmarks.quality.stages import Stages
from benchmarks.runs import claim
from benchmarks.tasks import TASKS, Task
from gar_gym import ActionLayout, GARPolicy, distill
from gar_gym.teachers import Demonstrations, FlowTransformer, train_flow_transformer

# No setting was tuned on this one.
PUSH = Task(
    "push",
    partial(metaworld.make_env, "push-v3"),
    ActionLayout(horizon=16, dim=4, execute=8),
    partial(metaworld.record, 40, "push-v3"),
    training={"state_noise": 0.1},
)
RL_TASKS = {**TASKS, "push": PUSH}
# Few enough for a prior that often fails. PushT's does with all of its demonstrations.
DEMONSTRATIONS = {"lift": 10, "metaworld": 40, "push": 8}


class Sparse(gym.Wrapper):
    """The only reward is 1 at success, which ends the episode."""

    def __init__(self, name: str) -> None:
        super().__init__(RL_TASKS[name].make_env())

    def step(self, action):
        observation, _, terminated, truncated, info = self.env.step(action)
        success = bool(info["is_success"])
        return observation, float(success), terminated or success, truncated, info


def make_env(name: str):
    return partial(Sparse, name)


def prior(name: str, out: Path, pusht_zarr: Path | None = None) -> GARPolicy:
    task, folder = RL_TASKS[name], out / name
    if name not in DEMONSTRATIONS:
        stages = Stages(task, out.with_name("reference"), pusht_zarr)
        claim(folder, demonstrations=stages.data)
        return stages.fitted("one-gaussian")
    if not (claim(folder) / "teacher").exists():
        every = task.demonstrations()
        ends = every.episode_ends[: DEMONSTRATIONS[name]]
        few = Demonstrations(every.observations[: ends[-1]], every.actions[: ends[-1]], ends)
        train_flow_transformer(few, task.layout, **{**task.training, "updates": 1500}).save(
            folder / "teacher"
        )
    teacher = FlowTransformer.load(folder / "teacher").teacher()
    if not (folder / "prior").exists():
        distill(teacher, env=task.make_env, contexts=3000, samples=8, components=1).save(folder / "prior")
    return GARPolicy.load(folder / "prior", teacher)
