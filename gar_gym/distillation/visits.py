"""Contexts from the states that a policy visits, kept on disk."""

from __future__ import annotations

from dataclasses import replace
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from gar_gym.distillation.sources import Source
from gar_gym.policies.base import Policy
from gar_gym.rollouts.loop import run_queues, shared_queues
from gar_gym.rollouts.witness import EPISODES, witness_of
from gar_gym.support.progress import progress_bar
from gar_wrappers.nests import map_leaves
from gar_wrappers.recorder import Episode, EpisodeOptions, MakeEnv

# Neighbouring steps are nearly the same context, so simulator time buys more as further episodes.
STEPS_PER_CONTEXT = 2
_MIN_EPISODES = 12


class Visits:
    """``observations`` ``[contexts, ...]`` are memory-mapped from ``folder``; ``episodes`` labels each.

    An episode in which the simulator crashes is left out. ``witness`` knows the environment again.
    """

    def __init__(
        self,
        policy: Policy,
        make_env: MakeEnv,
        contexts: int,
        folder: Path,
        seed: int,
        num_envs: int,
        progress: bool,
    ) -> None:
        self.episodes: list[int] = []
        self.decisions, witnesses, outcomes = 0, list[Episode](), [0, 0]
        teacher, paths = policy.teacher, (folder / f"{number}.bin" for number in count())
        columns = map_leaves(lambda _: _Column(next(paths)), teacher.observation_space)
        # Started episodes run to their end: cutting them off would lose the long ones, the failures.
        indices = takewhile(lambda index: index < _MIN_EPISODES or len(self.episodes) < contexts, count())
        with progress_bar("Visiting states", contexts, progress) as advance:
            # Never a benchmark's official starts, on which the student will be judged.
            recording = EpisodeOptions(
                steps=True, official_starts=False, report_crashes=True, traces=True, contents=True
            )
            for episode in run_queues(
                policy, {None: make_env}, shared_queues(indices, num_envs), recording, seed
            ):
                outcomes[bool(episode.crash)] += 1
                if episode.crash:
                    if outcomes[True] >= _MIN_EPISODES + outcomes[False]:
                        raise ValueError(f"The simulator crashes in most episodes. The last: {episode.crash}")
                    continue
                witnesses += [replace(episode, observations=None)] * (len(witnesses) < EPISODES)
                source = Source(teacher, episode.observations, np.zeros(episode.steps, dtype=int))
                rows = np.arange(
                    episode.index % min(STEPS_PER_CONTEXT, episode.steps), episode.steps, STEPS_PER_CONTEXT
                )
                map_leaves(_Column.append, columns, source.read(rows))
                self.episodes += [episode.index] * len(rows)
                self.decisions += -(-episode.steps // teacher.layout.execute)
                advance(len(rows))
        self.witness = witness_of(witnesses, policy, seed)
        self.observations = map_leaves(_Column.whole, columns)


class _Column:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._texts: list[str] = []

    def append(self, part: Any) -> None:
        if isinstance(part, list):
            self._texts += part
            return
        self._row = np.dtype((part.dtype, part.shape[1:]))
        with self._path.open("ab") as file:
            part.tofile(file)

    def whole(self) -> Any:
        return self._texts or np.memmap(self._path, self._row, mode="r")
