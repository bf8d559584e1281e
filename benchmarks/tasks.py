"""The reference tasks: their environments, demonstrations and trained teachers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch

from benchmarks.experts import metaworld, robosuite
from benchmarks.runs import claim
from gar_gym import ActionLayout, Command, FlowTeacher, History
from gar_gym.evaluation import Evaluation
from gar_gym.support import storage
from gar_gym.teachers import Demonstrations, FlowTransformer, read_zarr

TEACHERS = Path(__file__).parent / "teachers"
RECORDINGS = Path("runs/demonstrations")
ARM = ActionLayout(horizon=16, dim=7, execute=8, commands=[Command(index=6)])


@dataclass(frozen=True)
class Task:
    """``record`` scripts the demonstrations; without it they are the human PushT ones."""

    name: str
    make_env: Callable[[], gym.Env]
    layout: ActionLayout
    record: Callable[[], Demonstrations] | None = None
    training: dict[str, Any] = field(default_factory=dict)
    num_envs: int = 4

    def teacher(self) -> FlowTeacher:
        return FlowTransformer.load(TEACHERS / self.name).teacher()

    def scores(self, evaluation: Evaluation) -> list[float]:
        """Success; but the human PushT demonstrations stop short of it, so there the best reward."""
        scores = evaluation.outcomes(lambda e: 0 if e.crash else e.success if self.record else e.best_reward)
        return [float(each) for each in scores[None]]

    def demonstrations(self, pusht_zarr: Path | None = None) -> Demonstrations:
        """Scripted ones are recorded once, and then kept under ``runs/``."""
        if self.record is None:
            if pusht_zarr is None:
                raise ValueError("PushT needs --pusht-zarr, Diffusion Policy's pusht_cchi_v7_replay.zarr.")
            return read_zarr(pusht_zarr)
        path = claim(RECORDINGS / self.name) / "demonstrations.safetensors"
        if not path.exists():
            storage.write_tensors(
                path, {key: torch.tensor(part) for key, part in vars(self.record()).items()}
            )
        return Demonstrations(**{key: part.numpy() for key, part in storage.read_tensors(path).items()})


def _robosuite(task: str, horizon: int) -> Callable[[], gym.Env]:
    return partial(gym.make, "gar_wrappers:gar/Robosuite-v0", task=task, horizon=horizon)


TASKS = {
    task.name: task
    for task in (
        Task("lift", _robosuite("Lift", 150), ARM, partial(robosuite.record, "Lift", robosuite.lift, 300)),
        Task(
            "can",
            _robosuite("PickPlaceCan", 300),
            ARM,
            partial(robosuite.record, "PickPlaceCan", robosuite.pick_place_can, 240),
        ),
        Task(
            "metaworld",
            metaworld.make_env,
            ActionLayout(horizon=16, dim=4, execute=8, commands=[Command(3, threshold=0.5, off=0.0, on=1.0)]),
            partial(metaworld.record, 400),
            training={"updates": 12_000, "state_noise": 0.1},
        ),
        Task(
            "pusht",
            partial(gym.make, "gym_pusht:gym_pusht/PushT-v0"),
            ActionLayout(horizon=16, dim=2, execute=8),
            training={"relative_to": (0, 1), "angles": (4,), "history": History(2), "state_noise": 0.1},
            num_envs=50,
        ),
    )
}
