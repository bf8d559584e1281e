"""Batched episodes whose starts and noise depend only on the seed and the episode's index."""

from __future__ import annotations

import multiprocessing
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
from jaxtyping import Int

from gar_gym.policies.base import Actor, require_actor
from gar_gym.rollouts import workers
from gar_gym.rollouts.views import View
from gar_gym.teachers.observations import take
from gar_wrappers.layout import whole_number
from gar_wrappers.nests import leaves
from gar_wrappers.recorder import Episode, EpisodeOptions, MakeEnv, Start, member
from gar_wrappers.stepping import require_factory
from gar_wrappers.traces import Sketch, Trace, look_alike

type Rows = Int[np.ndarray, " rows"]


def rollout(
    policy: Actor,
    make_env: MakeEnv,
    episodes: int | Iterable[int],
    *,
    seed: int = 0,
    num_envs: int = 8,
    parallel: bool = False,
    deterministic: bool = False,
    record: bool = False,
    official_starts: bool = True,
) -> Iterator[Episode]:
    """Yield episodes as they finish. Two policies given one seed meet the same starts.

    Args:
        make_env: Returns a new plain, single-action environment.
        episodes: How many to run, or which indices. The next is taken only when an environment is free.
        num_envs: How many environments share each call of the policy.
        parallel: Give each environment its own process. The script needs a ``__main__`` guard.
        record: Keep every step's observation and action.
        official_starts: Where a benchmark has initial states, start episode ``i`` from the i-th.
    """
    require_actor(policy)
    require_factory(make_env)
    identity_of(policy)
    indices = episodes if isinstance(episodes, Iterable) else range(whole_number("episodes", episodes))
    recording = EpisodeOptions(steps=record, official_starts=official_starts)
    queues = shared_queues(indices, num_envs)
    yield from run_queues(policy, {None: make_env}, queues, recording, seed, parallel, deterministic)


def identity_of(policy: Actor) -> dict[str, Any]:
    """Asking for it refuses a policy whose teacher has changed. One without it is known by what it does."""
    return policy.identity() if hasattr(policy, "identity") else {"kind": type(policy).__name__}


def shared_queues(indices: Iterable[int], num_envs: int) -> list[Iterator[Start]]:
    """Whichever environment is free takes the next episode."""
    waiting = (Start(None, int(index)) for index in indices)
    return [chain([first], waiting) for first in islice(waiting, whole_number("num_envs", num_envs))]


def run_queues(
    policy: Actor,
    tasks: Mapping[Any, MakeEnv],
    queues: Sequence[Iterator[Start]],
    recording: EpisodeOptions,
    seed: int,
    parallel: bool = False,
    deterministic: bool = False,
    steady_batch: bool = False,
) -> Iterator[Episode]:
    """Give each queue an environment, which runs its episodes in turn.

    With ``steady_batch``, the policy always gets a row for each queue, idle or not. Rounding depends on a
    batch's size and on the row, so only then does an episode repeat to the bit, whatever runs beside it.
    """
    seed = whole_number("seed", seed, minimum=0)
    firsts = {slot: first for slot, queue in enumerate(queues) if (first := next(queue, None))}
    if not firsts:
        return
    members = [partial(member, tasks, start, recording, policy.wrapper) for start in firsts.values()]
    with workers.processes(members) if parallel else workers.in_process(members) as envs:
        width = len(queues) if steady_batch else None
        run = _Run(policy, envs, firsts, recording, seed, deterministic, width)
        run.begin(np.arange(len(firsts)))
        if recording.traces:
            run.require_independent_starts()
        while run.busy.any():
            ended = run.decide()
            yield from ended.values()
            for row in ended:
                following = next(queues[run.slots[row]], None)
                run.busy[row], run.running[row] = following is not None, following or run.running[row]
            run.begin(np.array([row for row in ended if run.busy[row]], dtype=int))


def decision_seed(seed: int, start: Start, decision: int) -> int:
    """A task counts by its name, so that other tasks do not matter."""
    task = () if start.task is None else (zlib.crc32(start.task.encode()),)
    sequence = np.random.SeedSequence(seed, spawn_key=(start.number, int(decision), *task))
    return int(sequence.generate_state(1, np.uint64)[0] >> np.uint64(1))


def reset_seed(seed: int, start: Start) -> int:
    return decision_seed(seed, start, 0) % 2**31


class _Run:
    """Environments side by side, each a row. ``width`` is the size of a steady batch."""

    def __init__(
        self,
        policy: Actor,
        envs: Any,
        firsts: Mapping[int, Start],
        recording: EpisodeOptions,
        seed: int,
        deterministic: bool,
        width: int | None,
    ) -> None:
        self.slots, self.running, count = np.array(list(firsts)), list(firsts.values()), len(firsts)
        self.busy, self._crashed = np.ones(count, dtype=bool), np.zeros(count, dtype=bool)
        self._policy, self._envs, self._recording, self._view = policy, envs, recording, View.of(policy)
        self._seed, self._deterministic, self._width = seed, deterministic, width
        self._decisions = np.zeros(count, dtype=int)
        self._traces: list[list[tuple[Sketch, np.ndarray]]] = [[] for _ in range(count)]
        self._observations: Any = None

    def begin(self, rows: Rows) -> None:
        if not len(rows):
            return
        seeds, mask = [reset_seed(self._seed, start) for start in self.running], np.zeros_like(self.busy)
        mask[rows], self._decisions[rows] = True, 0
        for row in rows:
            self._traces[row] = []
        with self._simulating():
            self._envs.set_attr("start", self.running)
            self._observations, info = self._envs.reset(seed=seeds, options={"reset_mask": mask})
        self._crashed[rows] = info.get("_record", np.zeros_like(mask))[rows]

    def require_independent_starts(self) -> None:
        """Copies that ignore the seed, and share a sequence of starts, would repeat each other."""
        rows = np.flatnonzero(~self._crashed)[:2]
        if len(rows) < 2:
            return
        before = self._view.sketch(take(self._observations, rows))
        if all(np.array_equal(*part) for part in before.values()):
            self.begin(rows[:1])
            if not self._crashed[rows[0]] and not look_alike(
                before, self._view.sketch(take(self._observations, rows))
            ):
                raise ValueError(
                    "The environment ignores reset(seed=), and every copy of it goes through the same "
                    "starts, so episodes would be counted several times. Make its reset use the seed."
                )

    def decide(self) -> dict[int, Episode]:
        """One chunk in each busy environment. Returns the episodes that ended, by row."""
        self._decisions += 1
        chunks = np.zeros((len(self.busy), *self._policy.layout.shape))
        rows = np.flatnonzero(self.busy & ~self._crashed)
        try:
            planned = self._plan(rows, self._width)
        except ValueError:
            if not (faults := self._faults(rows)):
                raise
            rows = np.setdiff1d(rows, list(faults))
            planned = self._plan(rows, self._width)
            with self._simulating():
                self._envs.set_attr("fault", [faults.get(row) for row in range(len(chunks))])
        chunks[rows] = planned
        if self._recording.traces and len(rows):
            seen = self._view.sketch(take(self._observations, rows))
            for place, row in enumerate(rows.tolist()):
                self._traces[row].append(({key: part[place] for key, part in seen.items()}, planned[place]))
        with self._simulating():
            self._observations, *_, info = self._envs.step(chunks)
        finished = np.flatnonzero(self.busy & info.get("_record", False)).tolist()
        ended = {row: info["record"][row] for row in finished}
        for row, episode in ended.items():
            episode.trace = self._trace(row)
        return {row: self._unless_diverged(row, episode) for row, episode in ended.items()}

    def _unless_diverged(self, row: int, episode: Episode) -> Episode:
        """The policy never sees the last observation, and NaN passes many a test of success."""
        last = self._view.sketch(take(self._observations, np.array([row])))
        if episode.crash or all(np.isfinite(part).all() for part in last.values()):
            return episode
        cause = f"The last observation of {episode.start} contains NaN or infinity."
        if not self._recording.report_crashes:
            raise ValueError(cause)
        return episode.crashed(cause)

    def _plan(self, rows: Rows, width: int | None) -> np.ndarray:
        if not len(rows):
            return np.zeros((0, *self._policy.layout.shape))
        asked, places = rows, np.arange(len(rows))
        if width:
            asked, places = np.full(width, rows[0]), self.slots[rows]
            asked[places] = rows
        seeds = [
            decision_seed(self._seed, self.running[row], decision)
            for row, decision in zip(asked, self._decisions[asked].tolist(), strict=True)
        ]
        planned = np.asarray(self._policy.act(take(self._observations, asked), self._deterministic, seeds))
        if not np.isfinite(planned).all():
            raise ValueError("The policy's chunk contains NaN or infinity.")
        return planned[places]

    def _faults(self, rows: Rows) -> dict[int, str]:
        """Why the policy refuses each row that it does. At a sound first observation, that is no crash."""
        faults = {}
        for row in rows[:, None]:
            try:
                self._plan(row, None)
            except ValueError as error:
                numbers = [
                    part for part in leaves(take(self._observations, row)) if isinstance(part, np.ndarray)
                ]
                decision, start = self._decisions[row[0]], self.running[row[0]]
                is_mistake = decision == 1 and all(np.isfinite(part).all() for part in numbers)
                if is_mistake or not self._recording.report_crashes:
                    raise ValueError(f"{error} That was decision {decision} of {start}.") from error
                faults[int(row[0])] = f"At decision {decision}: {error}"
        return faults

    def _trace(self, row: int) -> Trace | None:
        return Trace.of(self._traces[row]) if self._traces[row] else None

    @contextmanager
    def _simulating(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, ConnectionError, multiprocessing.TimeoutError) as error:
            if not hasattr(self._envs, "processes"):
                raise
            busy, dead = np.flatnonzero(self.busy).tolist(), workers.dead_rows(self._envs)
            traces = {self.running[row]: self._trace(row) for row in busy if row in dead}
            hung = isinstance(error, multiprocessing.TimeoutError)
            raise workers.WorkerDiedError([self.running[row] for row in busy], traces, hung) from error
