"""The paper's choice of contexts on each benchmark."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Int

from gar_gym.datasets import Trajectories
from gar_gym.distillation.contexts import Split, interior_frames, shortest_for
from gar_wrappers.names import require_known

_CHOICE_SEED, _ASSIGNMENT_SEED = 66017, 11717


@dataclass(frozen=True)
class Selection:
    """For each task, evenly spaced interior frames of demonstrations drawn from its first ``pool``.

    ``fitting`` and ``held_out`` are ``(demonstrations, frames of each)``. Tuning and evaluation each get
    ``held_out``. More fitting demonstrations keep all those that fewer would have chosen.
    """

    fitting: tuple[int, int]
    held_out: tuple[int, int]
    pool: int | None = None

    def rows(self, recordings: Trajectories) -> dict[Split, Int[np.ndarray, " chosen"]]:
        by_task = defaultdict(list)
        for episode, trajectory in enumerate(recordings.trajectories):
            if trajectory.is_original:
                by_task[trajectory.task].append(episode)
        if not by_task:
            raise ValueError("A selection takes human demonstrations, and these are generated or re-filmed.")
        held, assignment = self.held_out[0], np.random.default_rng(_ASSIGNMENT_SEED)
        needed, rows = 2 * held + self.fitting[0], defaultdict[Split, list[np.ndarray]](list)
        for number, (task, episodes) in enumerate(by_task.items()):
            drawn = np.random.default_rng(_CHOICE_SEED + number).permutation(episodes[: self.pool])
            if len(drawn) < needed:
                raise ValueError(
                    f"This selection takes {needed} demonstrations of each task, and {task!r} has "
                    f"{len(drawn)}. LIBERO's own HDF5 files have 50, and its LeRobot copies fewer. "
                    "Without a selection, any number will do."
                )
            tuning, evaluation = np.split(assignment.permutation(drawn[: 2 * held]), 2)
            for split, chosen in zip(Split, (drawn[2 * held : needed], tuning, evaluation), strict=True):
                count = (self.fitting if split is Split.FITTING else self.held_out)[1]
                rows[split] += [_interior_rows(recordings, episode, count) for episode in chosen]
        return {split: np.sort(np.concatenate(rows[split])) for split in Split}


SELECTIONS = {
    "libero": Selection(fitting=(30, 20), held_out=(5, 12)),
    "robocasa": Selection(fitting=(5, 4), held_out=(1, 2), pool=100),
    "robocasa-24k": Selection(fitting=(20, 4), held_out=(1, 2), pool=100),
}


def require_one_choice(selection: str | Selection | None, contexts: int | None) -> None:
    if selection is not None and contexts is not None:
        raise ValueError("A selection fixes the contexts, so their number cannot be given too.")


def selected_rows(selection: str | Selection, observations: Any) -> dict[Split, Int[np.ndarray, " chosen"]]:
    if not isinstance(selection, Selection):
        require_known("selection", selection, SELECTIONS)
        selection = SELECTIONS[selection]
    if not isinstance(observations, Trajectories):
        raise TypeError("A selection needs each demonstration's task: pass what read_demonstrations returns.")
    return selection.rows(observations)


def _interior_rows(recordings: Trajectories, episode: int, count: int) -> Int[np.ndarray, " count"]:
    trajectory = recordings.trajectories[episode]
    if trajectory.length < shortest_for(count):
        raise ValueError(
            f"{trajectory.name} is too short: it has {trajectory.length} frames, and {count} interior "
            f"contexts need {shortest_for(count)}. Without a selection, any length will do."
        )
    return recordings.episode_ends[episode] - trajectory.length + interior_frames(trajectory.length, count)
