"""Train one teacher on three LIBERO tasks: ``python -m benchmarks.training.libero_teacher``."""

from __future__ import annotations

from pathlib import Path

import gymnasium as gym
import numpy as np
import tyro

from benchmarks.experts.libero import EXPERTS, LiberoHand
from benchmarks.experts.robosuite import successes
from benchmarks.runs import claim
from benchmarks.tasks import RECORDINGS
from gar_gym import ActionLayout
from gar_gym.support.storage import require_vacant
from gar_gym.teachers import Demonstrations, train_flow_transformer
from gar_wrappers.libero import LAYOUT

EPISODES = 100
# Positions in place of cameras: drawing the demonstrations in software would take hours.
STATE_ONLY = {"cameras": (), "objects": 3}


def demonstrations() -> Demonstrations:
    """From new placements, never the official initial states. Each task's are kept under ``runs/``."""
    episodes = []
    for name, script in EXPERTS.items():
        suite, task = name.split("/")
        path = claim(RECORDINGS / f"{suite}-{task}") / "demonstrations.npz"
        if not path.exists():
            env = gym.make(
                "gar_wrappers:gar/Libero-v0", suite=suite, task=task, terminate_on_success=False, **STATE_ONLY
            )
            fresh = Demonstrations.from_episodes(successes(name, env, LiberoHand, script, EPISODES))
            np.savez(path, actions=fresh.actions, ends=fresh.episode_ends, **fresh.observations)
        arrays = dict(np.load(path))
        actions, ends = arrays.pop("actions"), arrays.pop("ends")
        for rows in np.split(np.arange(len(actions)), ends[:-1]):
            episodes.append(({key: part[rows] for key, part in arrays.items()}, actions[rows]))
    return Demonstrations.from_episodes(episodes)


def main(out: Path) -> None:
    require_vacant(out)
    layout = ActionLayout(horizon=16, dim=7, execute=LAYOUT.execute, commands=LAYOUT.commands)
    train_flow_transformer(demonstrations(), layout, updates=16_000).save(out)


if __name__ == "__main__":
    tyro.cli(main)
