"""Running policies on the same starts, through crashes and interruptions."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any

from gar_gym import storage
from gar_gym.acting import Actor, BasePolicy, Policy
from gar_gym.cluster import Cluster, on_own_gpu
from gar_gym.evaluation.episode_log import EpisodeLog
from gar_gym.evaluation.scores import Evaluation
from gar_gym.progress import progress_bar
from gar_gym.rollouts.loop import WorkerDiedError, require_factory, run_queues
from gar_wrappers.layout import whole_number
from gar_wrappers.names import file_name
from gar_wrappers.recorder import Episode, MakeEnv, Recording, Start
from gar_wrappers.suites import Task

ATTEMPTS = 3
# So many crashes before any episode ends, over three tasks if there are three, mean that nothing works.
_HOPELESS = 8
# Episodes for each environment in a cluster's shard, over which its start-up is shared.
_SHARD_ROUNDS = 4


def compare(
    policies: Mapping[str, Actor],
    make_env: MakeEnv | Sequence[Task],
    episodes: int = 100,
    *,
    seed: int = 0,
    num_envs: int = 8,
    parallel: bool = False,
    deterministic: bool = False,
    out: str | Path | None = None,
    videos: bool = False,
    cluster: Cluster | None = None,
    progress: bool = True,
) -> dict[str, Evaluation]:
    """Evaluate each named policy on the same starts. See ``rollout`` for the other options.

    An episode whose simulator raises an error, or whose process dies, gets three attempts, and is then
    reported as a crash.

    Args:
        make_env: Returns a plain environment; or a suite, which is a list of ``Task``.
        episodes: How many of each task.
        out: A folder to which each episode is written as it ends. The same call again resumes, or extends
            it to more episodes.
        videos: Film each episode, into ``out/videos``.
        cluster: Spread the episodes over Ray, where each worker runs ``num_envs`` environments.
    """
    tasks, groups = _tasks(make_env)
    starts = [Start(task, number) for task in tasks for number in range(whole_number("episodes", episodes))]
    width = min(whole_number("num_envs", num_envs), len(starts))
    slots, log = {start: place % width for place, start in enumerate(starts)}, None
    if videos and out is None:
        raise ValueError("Videos need an output folder.")
    if cluster and not all(isinstance(policy, BasePolicy) for policy in policies.values()):
        raise ValueError("A cluster runs policies in its own workers, so it takes no served ones.")

    def run(name: str, chosen: Collection[Start]) -> Iterator[Episode]:
        queues = [iter([start for start in chosen if slots[start] == slot]) for slot in range(width)]
        folder = Path(out, "videos", file_name(name)) if out and videos else None
        recording = Recording(report_crashes=True, videos=folder)
        return run_queues(policies[name], tasks, queues, recording, seed, parallel, deterministic, True)

    def shard(piece: tuple[str, tuple[Start, ...]]) -> list[Episode]:
        return list(_with_retries(partial(run, piece[0]), list(piece[1]), worked=True))

    def unfinished() -> Generator[tuple[str, Episode]]:
        remaining = {name: [start for start in starts if start not in done[name]] for name in policies}
        if cluster is None:
            for name, left in remaining.items():
                yield from zip(repeat(name), _with_retries(partial(run, name), left, bool(done[name])))
            return
        size, teachers = (
            _SHARD_ROUNDS * width,
            [p.teacher for p in policies.values() if isinstance(p, Policy)],
        )
        pieces = [
            (name, tuple(left[n : n + size]))
            for name, left in remaining.items()
            for n in range(0, len(left), size)
        ]
        for (name, _), finished in cluster.spread(on_own_gpu(shard, teachers), pieces):
            yield from zip(repeat(name), finished)

    with ExitStack() as stack:
        if out is not None:
            out = Path(out).absolute()
            stack.enter_context(storage.sole_writer(out))
            settings = {
                "policies": {name: policy.identity() for name, policy in policies.items()},
                "environment": _describe(make_env),
                "seed": seed,
                "deterministic": deterministic,
            }
            log = EpisodeLog(out, settings)
            if videos:
                log.open()
        done = {name: log.finished(name) if log else {} for name in policies}
        advance = stack.enter_context(progress_bar("Running episodes", len(policies) * len(starts), progress))
        advance(sum(start in each for each in done.values() for start in starts))
        for name, episode in stack.enter_context(closing(unfinished())):
            done[name][episode.start] = episode
            if log:
                log.append(name, episode)
            advance(1)
    return {name: _evaluation(name, [done[name][start] for start in starts], groups) for name in policies}


def _evaluation(name: str, episodes: list[Episode], groups: dict[str, str]) -> Evaluation:
    finished, crashes = ([each for each in episodes if bool(each.crash) == kind] for kind in (False, True))
    if not finished:
        raise ValueError(f"The simulator crashed in every episode of {name}. The first: {crashes[0].crash}")
    return Evaluation(finished, crashes, groups)


def evaluate(
    policy: Actor, make_env: MakeEnv | Sequence[Task], episodes: int = 100, **options: Any
) -> Evaluation:
    """``compare``, for one policy."""
    return compare({"policy": policy}, make_env, episodes, **options)["policy"]


def _with_retries(
    run: Callable[[Collection[Start]], Iterator[Episode]], starts: list[Start], worked: bool
) -> Iterator[Episode]:
    waiting, suspects, attempts = dict.fromkeys(starts), set[Start](), Counter[Start]()
    tasks = min(len({start.task for start in starts}), 3)

    def settle(episode: Episode) -> Iterator[Episode]:
        nonlocal worked
        attempts[episode.start] += 1
        worked = worked or not episode.crash
        if not worked and len(attempts) >= _HOPELESS and len({start.task for start in attempts}) >= tasks:
            raise ValueError(f"The simulator crashed in every episode so far. The last: {episode.crash}")
        if not episode.crash or attempts[episode.start] == ATTEMPTS:
            del waiting[episode.start]
            yield episode

    while waiting:
        # A dead worker takes the others' episodes with it. Only running each alone shows which is to blame.
        alone = [start for start in waiting if start in suspects][:1]
        try:
            for episode in run(alone or list(waiting)):
                yield from settle(episode)
        except WorkerDiedError as error:
            suspects.update(error.running)
            if len(error.running) == 1:
                yield from settle(Episode.crashed(error.running[0], str(error)))


def _tasks(make_env: MakeEnv | Sequence[Task]) -> tuple[dict[Any, MakeEnv], dict[str, str]]:
    """Each task's environment, and its group."""
    if not isinstance(make_env, list | tuple):
        require_factory(make_env)
        return {None: make_env}, {}  # type: ignore[dict-item]
    if not make_env or not all(isinstance(task, Task) for task in make_env):
        raise TypeError(f"A suite is a non-empty list of Task, got {make_env!r:.200}")
    if len({task.name for task in make_env}) < len(make_env):
        raise ValueError("Each task of a suite needs its own name.")
    for task in make_env:
        require_factory(task.make_env)
    return {task.name: task.make_env for task in make_env}, {task.name: task.group for task in make_env}


def _describe(make_env: MakeEnv | Sequence[Task]) -> str:
    """The factory with its arguments, and what it makes. A suite's many environments are not built."""
    text = repr(make_env)
    if callable(make_env):
        env = make_env()
        env.close()
        text += f": {env} {env.spec.kwargs} {env.spec.max_episode_steps}" if env.spec else f": {env}"
    return re.sub(r" at 0x\w+", "", text)
