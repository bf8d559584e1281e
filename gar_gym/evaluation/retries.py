"""Trying a crashed episode again, without giving its policy a second chance."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from gar_gym.rollouts.replay import ATTEMPTS
from gar_gym.rollouts.workers import WorkerDiedError
from gar_wrappers.recorder import Episode, Start

# If the first so many crash before a single step, over three tasks if there are three, nothing works.
HOPELESS = 8


class HopelessError(ValueError):
    pass


def with_retries(
    run: Callable[[Collection[Start]], Iterator[Episode]],
    starts: Sequence[Start],
    earlier: Mapping[Start, Episode],
    worked: bool,
) -> Iterator[Episode]:
    """Yield each start's episode once.

    A policy can cause a crash. So a further attempt counts only if it retraces the one that crashed, in
    this run or an ``earlier`` one. Where the environment does not repeat itself, the crash stands.
    """
    waiting, suspects, attempts = dict.fromkeys(starts), set[Start](), Counter[Start]()
    crashes = {start: each for start, each in earlier.items() if each.crash and each.trace}
    tasks = min(len({start.task for start in starts}), 3)

    def settle(episode: Episode) -> Iterator[Episode]:
        nonlocal worked
        attempts[start := episode.start] += 1
        worked = worked or not episode.crash or episode.steps > 0
        tried_enough = len(attempts) >= HOPELESS and all(start in attempts for start in starts[:HOPELESS])
        if not worked and tried_enough and len({start.task for start in attempts}) >= tasks:
            raise HopelessError(f"The simulator crashed in every episode so far. The last: {episode.crash}")
        if episode.crash and episode.trace:
            crashes.setdefault(start, episode)
        if not episode.crash or attempts[start] == ATTEMPTS:
            del waiting[start]
            first = crashes.get(start)
            retraced = not (first and first.trace) or (
                episode.trace and episode.trace.begins_with(first.trace)
            )
            yield episode if retraced or not first else first

    while waiting:
        # A dead worker takes the others' episodes with it. Only running each alone shows which is to blame.
        alone = [start for start in waiting if start in suspects][:1]
        try:
            for episode in run(alone or list(waiting)):
                yield from settle(episode)
        except WorkerDiedError as error:
            suspects.update(error.running)
            lost = {
                start: replace(Episode.begun(start).crashed(str(error)), trace=error.traces.get(start))
                for start in error.running
            }
            crashes = {start: each for start, each in lost.items() if each.trace} | crashes
            if len(lost) == 1:
                yield from settle(*lost.values())
