"""Running policies on the same starts, through crashes and interruptions."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any

from gar_gym.evaluation.resuming import EvaluationFolder
from gar_gym.evaluation.retries import HopelessError, with_retries
from gar_gym.evaluation.scores import Evaluation
from gar_gym.policies.base import Actor, BasePolicy, Policy, require_actor
from gar_gym.rollouts.loop import identity_of, run_queues
from gar_gym.support import storage
from gar_gym.support.cluster import Cluster, on_own_gpu
from gar_gym.support.progress import progress_bar
from gar_wrappers.layout import whole_number
from gar_wrappers.recorder import Episode, EpisodeOptions, MakeEnv, Start, video_path
from gar_wrappers.stepping import require_factory
from gar_wrappers.suites import Task

# Episodes for each environment in a cluster's shard, over which its start-up is shared.
_SHARD_ROUNDS = 4
type ByPolicy = Mapping[str, Mapping[Start, Episode]]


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

    An episode whose simulator raises an error or returns NaN, or whose process dies, gets three attempts.
    It is then reported as a crash, and counts as a failure.

    Args:
        make_env: Returns a plain environment; or a suite, which is a list of ``Task``.
        episodes: How many of each task.
        out: A folder to which each episode is written as it ends. The same call again resumes it, and
            more episodes or policies extend it. Replays first check that the environment is the same.
        videos: Film each episode, into ``out/videos``.
        cluster: Spread the episodes over Ray, where each worker runs ``num_envs`` environments.
    """
    if (
        not isinstance(policies, Mapping)
        or not policies
        or not all(isinstance(name, str) for name in policies)
    ):
        raise TypeError(f"policies must be a dict from names to policies, got {policies!r:.200}")
    for policy in policies.values():
        require_actor(policy)
    tasks, groups = _tasks(make_env)
    episodes, seed = whole_number("episodes", episodes), whole_number("seed", seed, minimum=0)
    starts = [Start(task, number) for task in tasks for number in range(episodes)]
    width = min(whole_number("num_envs", num_envs), len(starts))
    if videos and out is None:
        raise ValueError("Videos need an output folder.")
    if cluster and not all(isinstance(policy, BasePolicy) for policy in policies.values()):
        raise ValueError("A cluster runs policies in its own workers, so it takes no served ones.")
    identities = {name: identity_of(policy) for name, policy in policies.items()}
    slots = {start: place % width for place, start in enumerate(starts)}
    runner = _Runner(
        policies, tasks, slots, seed, parallel, deterministic, is_logged=out is not None, videos={}
    )
    done: dict[str, dict[Start, Episode]] = {name: {} for name in policies}

    with ExitStack() as stack:
        folder = None
        if out is not None:
            stack.enter_context(storage.sole_writer(out := Path(out).absolute()))
            folder = EvaluationFolder(out, policies, identities, groups, episodes, seed, bool(deterministic))
            done = _reusable(folder, runner, cluster, progress)
            if videos:
                folder.claim()
                runner = replace(runner, videos={name: folder.videos(name) for name in policies})
        left = {
            name: [start for start in starts if runner.lacks(name, done[name].get(start))]
            for name in policies
        }
        advance = stack.enter_context(progress_bar("Running episodes", len(policies) * len(starts), progress))
        advance(sum(len(starts) - len(each) for each in left.values()))
        for name, episode in stack.enter_context(closing(runner.episodes(left, done, cluster))):
            if folder:
                folder.append(name, episode)
            done[name][episode.start] = replace(
                episode, trace=episode.trace and episode.trace.first(1), contents=None
            )
            advance(1)
        if folder:
            folder.close()
    results = {name: Evaluation.of([done[name][start] for start in starts], groups) for name in policies}
    first = next(iter(results.values()))
    if not any(each.episodes for each in results.values()):
        raise ValueError(
            f"The simulator crashed in every episode of the run. The first: {first.crashes[0].crash}"
        )
    if not all(each.is_paired_with(first) for each in results.values()):
        warnings.warn(
            "The environment ignores reset(seed=), so the policies met different starts and are not paired.",
            stacklevel=2,
        )
    return results


def evaluate(
    policy: Actor, make_env: MakeEnv | Sequence[Task], episodes: int = 100, **options: Any
) -> Evaluation:
    """``compare``, for one policy."""
    return compare({"policy": policy}, make_env, episodes, **options)["policy"]


@dataclass(frozen=True)
class _Runner:
    """``slots`` gives each start its row of the policy's batch, and ``videos`` each policy a folder."""

    policies: Mapping[str, Actor]
    tasks: Mapping[Any, MakeEnv]
    slots: Mapping[Start, int]
    seed: int
    parallel: bool
    deterministic: bool
    is_logged: bool
    videos: Mapping[str, Path]

    def lacks(self, name: str, earlier: Episode | None) -> bool:
        if earlier is None or earlier.crash:
            return True
        return name in self.videos and not video_path(self.videos[name], earlier.start).exists()

    def episodes(
        self, left: Mapping[str, list[Start]], earlier: ByPolicy, cluster: Cluster | None
    ) -> Generator[tuple[str, Episode]]:
        crashes = {name: {start: e for start, e in each.items() if e.crash} for name, each in earlier.items()}
        if cluster is None:
            turns = [(name, dict.fromkeys(starts)) for name, starts in left.items()]
            for turn, (name, waiting) in enumerate(turns):
                worked = any(not episode.crash for each in earlier.values() for episode in each.values())
                try:
                    for episode in with_retries(partial(self._run, name), [*waiting], crashes[name], worked):
                        del waiting[episode.start]
                        yield name, episode
                except HopelessError:
                    if turn >= len(left) - 1:
                        raise
                    turns.append((name, waiting))  # another policy may show that the simulator works
            return

        def shard(piece: tuple[str, tuple[Start, ...]]) -> list[Episode]:
            return list(with_retries(partial(self._run, piece[0]), piece[1], crashes[piece[0]], worked=True))

        size = _SHARD_ROUNDS * (max(self.slots.values()) + 1)
        teachers = [policy.teacher for policy in self.policies.values() if isinstance(policy, Policy)]
        pieces = [
            (name, tuple(each[n : n + size]))
            for name, each in left.items()
            for n in range(0, len(each), size)
        ]
        for (name, _), finished in cluster.map_unordered(on_own_gpu(shard, teachers), pieces):
            yield from zip(repeat(name), finished)

    def _run(self, name: str, starts: Collection[Start]) -> Iterator[Episode]:
        slots = range(max(self.slots.values()) + 1)
        queues = [iter([start for start in starts if self.slots.get(start, 0) == slot]) for slot in slots]
        recording = EpisodeOptions(
            report_crashes=True, videos=self.videos.get(name), traces=True, contents=self.is_logged
        )
        options = self.seed, self.parallel, self.deterministic
        return run_queues(self.policies[name], self.tasks, queues, recording, *options, steady_batch=True)


def _reusable(
    folder: EvaluationFolder, runner: _Runner, cluster: Cluster | None, progress: bool
) -> dict[str, dict[Start, Episode]]:
    """Each policy's recorded episodes, once they are known to be what this run would give."""
    folder.require_same_environments(runner.tasks, progress)
    untraced, done = folder.untraced(), {name: folder.episodes(name) for name in runner.policies}
    count = sum(map(len, untraced.values()))
    with (
        progress_bar("Checking episodes of format 1", count, progress and count > 0) as advance,
        closing(runner.episodes(untraced, done, cluster)) as episodes,
    ):
        for name, episode in episodes:
            folder.confirm(name, episode)
            done[name][episode.start] = episode
            advance(1)
    return done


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
