"""Batched episodes whose starts and noise depend only on the seed and the episode's index."""

from __future__ import annotations

import multiprocessing
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from gar_gym.acting import Actor
from gar_gym.teachers.observations import take
from gar_wrappers.layout import whole_number
from gar_wrappers.recorder import Episode, MakeEnv, Recording, Start, member

PATIENCE_SECONDS = 900


class WorkerDiedError(ChildProcessError):
    """A simulator's process died or hung. ``running`` are the episodes that were under way."""

    def __init__(self, running: list[Start], hung: bool) -> None:
        fate = f"gave no answer in {PATIENCE_SECONDS} s" if hung else "died"
        super().__init__(f"The simulator's process {fate}.")
        self.running = running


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
    require_factory(make_env)
    indices = episodes if isinstance(episodes, Iterable) else range(whole_number("episodes", episodes))
    waiting = (Start(None, int(index)) for index in indices)
    queues = [chain([first], waiting) for first in islice(waiting, whole_number("num_envs", num_envs))]
    recording = Recording(steps=record, official_starts=official_starts)
    yield from run_queues(policy, {None: make_env}, queues, recording, seed, parallel, deterministic)


def run_queues(
    policy: Actor,
    tasks: Mapping[Any, MakeEnv],
    queues: Sequence[Iterator[Start]],
    recording: Recording,
    seed: int,
    parallel: bool,
    deterministic: bool,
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
    slots, running = list(firsts), list(firsts.values())
    rows_of_slots = np.zeros(len(queues), dtype=int)
    rows_of_slots[slots] = range(len(slots))
    members = [partial(member, tasks, start, recording, policy.wrapper) for start in running]
    busy, starting = np.ones(len(slots), dtype=bool), np.ones(len(slots), dtype=bool)
    decisions = np.zeros(len(slots), dtype=int)
    chunks = np.zeros((len(slots), *policy.layout.shape), dtype=np.float32)

    @contextmanager
    def simulating() -> Iterator[None]:
        try:
            yield
        except (EOFError, ConnectionError, multiprocessing.TimeoutError) as error:
            if not parallel:
                raise
            hung = isinstance(error, multiprocessing.TimeoutError)
            raise WorkerDiedError([running[row] for row in np.flatnonzero(busy)], hung) from error

    with _processes(members) if parallel else closing(_in_process(members)) as envs:
        while busy.any():
            if starting.any():
                seeds = [_seed(seed, start, 0) % 2**31 for start in running]
                with simulating():
                    envs.set_attr("start", running)
                    observations, _ = envs.reset(seed=seeds, options={"reset_mask": starting.copy()})
                decisions[starting], starting[:] = 0, False
            decisions += 1
            active = np.flatnonzero(busy)
            rows = rows_of_slots if steady_batch else active
            seeds = [_seed(seed, running[row], decisions[row]) for row in rows]
            planned = policy.act(take(observations, rows), deterministic, seeds)
            chunks[active] = planned[np.array(slots)[active]] if steady_batch else planned
            with simulating():
                observations, *_, info = envs.step(chunks)
            ended = np.flatnonzero(busy & info.get("_record", False))
            yield from (info["record"][row] for row in ended)
            for row in ended:
                following = next(queues[slots[row]], None)
                busy[row] = starting[row] = following is not None
                running[row] = following or running[row]


def require_factory(make_env: Any) -> None:
    if not callable(make_env):
        raise TypeError(
            f"Expected a function that makes an environment, such as lambda: gym.make(...); got {make_env!r}."
        )


def _seed(seed: int, start: Start, decision: int) -> int:
    """Decision 0 is the episode's start. A task counts by its name, so that other tasks do not matter."""
    task = () if start.task is None else (zlib.crc32(start.task.encode()),)
    sequence = np.random.SeedSequence(seed, spawn_key=(start.number, int(decision), *task))
    return int(sequence.generate_state(1, np.uint64)[0] >> np.uint64(1))


def _in_process(members: list[Any]) -> Any:
    envs = SyncVectorEnv(members)
    if len({id(env.unwrapped) for env in envs.envs}) < len(members):
        raise ValueError("make_env returned the same environment twice. It must make a new one at each call.")
    return envs


@contextmanager
def _processes(members: list[Any]) -> Iterator[Any]:
    try:
        # Not fork: GL and CUDA contexts do not survive it.
        envs = AsyncVectorEnv(members, shared_memory=False, context="spawn")
    except (EOFError, ConnectionError) as error:
        raise ChildProcessError(
            "A worker process ended while it made its environment; its own message is above. A script that "
            'starts workers needs an `if __name__ == "__main__":` guard.'
        ) from error
    for wait in ("reset_wait", "step_wait"):
        setattr(envs, wait, partial(getattr(envs, wait), timeout=PATIENCE_SECONDS))
    try:
        yield envs
        envs.close()
    finally:
        # After an error, closing would wait for an answer from workers that may be dead.
        envs.closed = True
        for process in envs.processes:
            process.kill()
            process.join()
