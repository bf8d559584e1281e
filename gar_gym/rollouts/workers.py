"""Environments side by side: in this process, or each in its own."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from multiprocessing import connection
from typing import Any

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from gar_wrappers.recorder import Start
from gar_wrappers.traces import Trace

PATIENCE_SECONDS = 900


class WorkerDiedError(ChildProcessError):
    """A simulator's process died or hung.

    Attributes:
        running: The episodes that were under way.
        traces: How far those got whose own process died.
    """

    def __init__(self, running: list[Start], traces: Mapping[Start, Trace | None], hung: bool) -> None:
        fate = f"gave no answer in {PATIENCE_SECONDS} s" if hung else "died"
        super().__init__(f"The simulator's process {fate}.")
        self.running, self.traces = running, traces


@contextmanager
def in_process(members: list[Any]) -> Iterator[Any]:
    with closing(SyncVectorEnv(members)) as envs:
        if len({id(env.unwrapped) for env in envs.envs}) < len(members):
            raise ValueError(
                "make_env returned the same environment twice. It must make a new one at each call."
            )
        yield envs


@contextmanager
def processes(members: list[Any]) -> Iterator[Any]:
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


def dead_rows(envs: Any) -> list[int]:
    """A pipe can close a moment before its process is seen to end."""
    ended = connection.wait([process.sentinel for process in envs.processes], timeout=1)
    return [row for row, process in enumerate(envs.processes) if process.sentinel in ended]
