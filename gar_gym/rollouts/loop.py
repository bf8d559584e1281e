"""Batched episodes whose starts and noise depend only on the seed and the episode's index."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import islice

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from gar_gym.acting import Policy
from gar_gym.rollouts.recorder import Episode, Recorder
from gar_gym.teachers.observations import take
from gar_wrappers.layout import whole_number

MakeEnv = Callable[[], gym.Env]


def rollout(
    policy: Policy,
    make_env: MakeEnv,
    episodes: int | Iterable[int],
    *,
    seed: int = 0,
    num_envs: int = 8,
    parallel: bool = False,
    deterministic: bool = False,
    record: bool = False,
) -> Iterator[Episode]:
    """Yield episodes as they finish. Two policies given one seed meet the same starts.

    Args:
        make_env: Returns a new plain, single-action environment.
        episodes: How many to run, or which indices. The next is taken only when an environment is free.
        num_envs: How many environments share each call of the policy.
        parallel: Give each environment its own process. The script needs a ``__main__`` guard.
        record: Keep every step's observation and action.
    """
    waiting = iter(episodes if isinstance(episodes, Iterable) else range(whole_number("episodes", episodes)))
    seed = whole_number("seed", seed, minimum=0)
    upcoming = list(islice(waiting, whole_number("num_envs", num_envs)))
    count = len(upcoming)
    if not count:
        return
    with closing(_vectorize(make_env, policy.wrapper, count, parallel, record)) as envs:
        running, decisions = np.zeros(count, dtype=int), np.zeros(count, dtype=int)
        idle = np.ones(count, dtype=bool)
        chunks = np.zeros((count, *policy.layout.shape), dtype=np.float32)
        while upcoming or not idle.all():
            if upcoming:
                starting = idle & (np.cumsum(idle) <= len(upcoming))
                running[starting] = upcoming
                decisions[starting], idle[starting] = 0, False
                starts = [_seed(seed, index, 0) % 2**31 for index in running]
                observations, _ = envs.reset(seed=starts, options={"reset_mask": starting})  # type: ignore[arg-type]
            rows = np.flatnonzero(~idle)
            decisions += 1
            seeds = [_seed(seed, running[row], decisions[row]) for row in rows]
            chunks[rows] = policy.act(take(observations, rows), deterministic, seeds)
            observations, *_, info = envs.step(chunks)
            for row in rows:
                if "record" in info and info["_record"][row]:
                    idle[row] = True
                    yield replace(info["record"][row], index=int(running[row]))
            upcoming = list(islice(waiting, int(idle.sum())))


def require_factory(make_env: MakeEnv) -> None:
    if not callable(make_env):
        raise TypeError(
            f"Expected a function that makes an environment, such as lambda: gym.make(...); got {make_env!r}."
        )


def _seed(seed: int, episode: int, decision: int) -> int:
    """Decision 0 is the episode's start."""
    sequence = np.random.SeedSequence(seed, spawn_key=(int(episode), int(decision)))
    return int(sequence.generate_state(1, np.uint64)[0] >> np.uint64(1))


def _member(make_env: MakeEnv, wrapper: Callable[[gym.Env], gym.Env], record: bool) -> gym.Env:
    return wrapper(Recorder(make_env(), record))


def _vectorize(make_env: MakeEnv, wrapper: Callable, count: int, parallel: bool, record: bool) -> VectorEnv:
    require_factory(make_env)
    members = [partial(_member, make_env, wrapper, record)] * count
    if parallel:
        # Not fork: GL and CUDA contexts do not survive it.
        return AsyncVectorEnv(members, shared_memory=False, context="spawn")
    envs = SyncVectorEnv(members)
    if len({id(env.unwrapped) for env in envs.envs}) < count:
        raise ValueError("make_env returned the same environment twice. It must make a new one at each call.")
    return envs
