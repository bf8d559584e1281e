"""Whether an environment, and a policy, are still those that some episodes were recorded with.

An environment is known in two ways. Its *contents* are the code and values that it can reach; they show most
edits, and some that change nothing. Replaying a recorded episode shows any change that touches that episode.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from gar_gym.policies.base import Actor
from gar_gym.rollouts.loop import decision_seed, reset_seed
from gar_gym.rollouts.views import View
from gar_wrappers.contents import describe
from gar_wrappers.identity import listed
from gar_wrappers.nests import map_leaves
from gar_wrappers.recorder import Episode, EpisodeOptions, MakeEnv, Recorder
from gar_wrappers.traces import Sketch, look_alike

ATTEMPTS = 3
# How far rounding may move a chunk, as a share of how much the episode's actions vary.
_PRECISE, _COARSE = 0.01, 0.3


@dataclass(frozen=True)
class Recorded:
    """A finished episode with its trace. If ``policy`` is given, it must still answer as it did."""

    name: str
    episode: Episode
    view: View
    policy: Actor | None = None


class Verdict(NamedTuple):
    """What has changed, in words; whether the environment repeats an episode at all; and its contents now."""

    changes: list[str]
    repeats: bool
    contents: dict[str, str]


@dataclass(frozen=True)
class Replayer:
    """For episodes of one task, which were run with this seed."""

    make_env: MakeEnv
    seed: int
    deterministic: bool = False
    official_starts: bool = True

    def check(
        self,
        contents: Mapping[str, str],
        sample: Sequence[Recorded],
        rest: Sequence[Recorded] | None = None,
        advance: Callable[[int], None] = lambda _: None,
    ) -> Verdict:
        """Replay ``sample``, and after an edit ``rest`` too. Without ``rest``, any edit is a change."""
        with self._recorder(sample[0], contents=True) as recorder:
            now = recorder.contents or {}
            edited = [key for key in now if contents.get(key, now[key]) != now[key]]
            failure = self._first_failure(recorder, sample, advance)
            if not edited and not failure:
                return Verdict([], True, now)
            repeats = failure is None or self._repeats(recorder, *failure)
        # What differs from one build to the next, such as a clock or a counter, is no edit.
        with closing(self.make_env()) as env:
            again = describe(env=env, make_env=self.make_env)
        edited = [key for key in edited if again.get(key) == now[key]]
        if edited and not failure and rest is not None:
            with self._recorder(sample[0]) as recorder:
                failure = self._first_failure(
                    recorder, [replace(each, policy=None) for each in rest], advance
                )
            edited = edited if failure else []
        if failure and failure[1].blames_policy:
            return Verdict([f"policies ({failure[0].name}: {failure[1].fault})"], repeats, now)
        signs = [f"replayed, {failure[1].fault}"] if failure and repeats else []
        signs += [
            f"{key} has changed" for key in edited if not any(each.startswith(f"{key}.") for each in edited)
        ]
        return Verdict([f"environment ({listed(signs)})"] if signs else [], repeats, now)

    @contextmanager
    def _recorder(self, first: Recorded, contents: bool = False) -> Iterator[Recorder]:
        recording = EpisodeOptions(
            official_starts=self.official_starts, report_crashes=True, contents=contents
        )
        start = first.episode.start
        with closing(Recorder({start.task: self.make_env}, start, recording)) as recorder:
            yield recorder

    def _first_failure(
        self, recorder: Recorder, episodes: Sequence[Recorded], advance: Callable[[int], None]
    ) -> tuple[Recorded, _Attempt] | None:
        for recorded in episodes:
            if (attempt := self._attempt(recorder, recorded)).fault:
                return recorded, attempt
            advance(1)
        return None

    def _repeats(self, recorder: Recorder, recorded: Recorded, first: _Attempt) -> bool:
        """Whether a replay that failed fails again in the very same way."""
        second = self._attempt(recorder, recorded)
        return first.fault == second.fault and all(map(look_alike, first.seen, second.seen))

    def _attempt(self, recorder: Recorder, recorded: Recorded) -> _Attempt:
        for _ in range(ATTEMPTS):
            if not (attempt := self._replay(recorder, recorded)).crashed:
                break
        return attempt

    def _replay(self, recorder: Recorder, recorded: Recorded) -> _Attempt:
        """It stops before it would act on anything new, so a real robot is reset but never driven blind."""
        episode, trace, view, policy = (
            recorded.episode,
            recorded.episode.trace,
            recorded.view,
            recorded.policy,
        )
        assert trace is not None
        env, seen = policy.wrapper(recorder) if policy else view.wrap(recorder), list[Sketch]()
        start = recorder.start = episode.start
        observation, info = env.reset(seed=reset_seed(self.seed, start))
        while "record" not in info:
            if len(seen) == len(trace):
                return _Attempt(seen, f"{start} lasts longer than its {episode.steps} steps")
            batch = map_leaves(
                lambda part: [part] if isinstance(part, str) else np.asarray(part)[None], observation
            )
            decision = len(seen)
            seen.append({key: part[0] for key, part in view.sketch(batch).items()})
            if not look_alike(seen[-1], trace.at(decision)):
                return _Attempt(seen, f"{start} shows something else at decision {decision + 1}")
            if policy and self._answers_otherwise(recorded, batch, decision):
                return _Attempt(
                    seen, f"it acts otherwise at decision {decision + 1} of {start}", blames_policy=True
                )
            observation, *_, info = env.step(trace.chunks[decision])
        if crash := info["record"].crash:
            return _Attempt(seen, f"{start} crashes: {crash}", crashed=True)
        return _Attempt(seen, outcome_difference(episode, info["record"]))

    def _answers_otherwise(self, recorded: Recorded, batch: Any, decision: int) -> bool:
        policy, trace, layout = recorded.policy, recorded.episode.trace, recorded.view.layout
        assert policy is not None and trace is not None
        is_precise = recorded.view.is_precise and View.of(policy).is_precise
        margin = (_PRECISE if is_precise else _COARSE) * (
            trace.chunks.std((0, 1)) + 0.01 * np.abs(trace.chunks).max()
        )
        if not is_precise:  # a command near its threshold may flip
            margin[[command.index for command in layout.commands]] = np.inf
        seeds = [decision_seed(self.seed, recorded.episode.start, decision + 1)]

        def is_near(chunk: np.ndarray, other: np.ndarray) -> bool:
            return bool((np.abs(chunk - other).mean(0) <= margin).all())

        if is_near(chunk := policy.act(batch, self.deterministic, seeds)[0], trace.chunks[decision]):
            return False
        # A policy that ignores its seed cannot be checked in this way.
        return np.array_equal(chunk, policy.act(batch, self.deterministic, seeds)[0])


class _Attempt(NamedTuple):
    seen: list[Sketch]
    fault: str | None
    crashed: bool = False
    blames_policy: bool = False


def outcome_difference(earlier: Episode, now: Episode, tolerance: float = 1e-5) -> str | None:
    """How two runs of one episode ended differently, in words."""
    for name in ("success", "steps", "total_reward", "best_reward"):
        was, found = getattr(earlier, name), getattr(now, name)
        if was != found and not (
            "reward" in name and math.isclose(was, found, rel_tol=tolerance, abs_tol=tolerance / 10)
        ):
            return f"{earlier.start} has {name} {found} instead of {was}"
    return None
