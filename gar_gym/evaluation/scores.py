"""What a policy's episodes add up to."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gar_gym.evaluation.intervals import Interval, reward_interval, success_difference, success_rate
from gar_wrappers.recorder import Episode
from gar_wrappers.traces import look_alike


@dataclass(frozen=True)
class Evaluation:
    """One policy's episodes, by task and index. In each measure, tasks weigh equally.

    Attributes:
        episodes: Those that ran to their end.
        crashes: Those that the simulator could not finish, even when tried again. Each counts as a
            failure, whose rewards are no better than those of the worst episode that ended.
        groups: The group of each task of a suite.
    """

    episodes: list[Episode]
    crashes: list[Episode] = field(default_factory=list)
    groups: Mapping[Any, str] = field(default_factory=dict)

    @classmethod
    def of(cls, episodes: Sequence[Episode], groups: Mapping[Any, str]) -> Evaluation:
        finished, crashes = (
            [each for each in episodes if bool(each.crash) == kind] for kind in (False, True)
        )
        return cls(finished, crashes, groups)

    @property
    def success(self) -> Interval | None:
        """The success rate, from 0 to 1; None if the environment never reports on success."""
        if all(episode.success is None for episode in self.episodes) and (self.episodes or not self.crashes):
            return None
        return success_rate(*self.outcomes().values())

    @property
    def total_reward(self) -> Interval | None:
        """The mean over episodes of the undiscounted sum of rewards."""
        return self._mean(lambda episode: episode.total_reward)

    @property
    def best_reward(self) -> Interval | None:
        """The mean over episodes of the best reward of any step."""
        return self._mean(lambda episode: episode.best_reward)

    def outcomes(self, score: Callable[[Episode], Any] = lambda e: bool(e.success)) -> dict[Any, list[Any]]:
        """``{task: each episode's success}``, or its ``score``, as ``success_difference`` takes them.

        Crashes are in their places, so that two policies' lists pair up.
        """
        outcomes: dict[Any, list[Any]] = {task: [] for task in self.groups}
        for episode in sorted((*self.episodes, *self.crashes), key=lambda each: each.index):
            outcomes.setdefault(episode.task, []).append(score(episode))
        return {task: scores for task, scores in outcomes.items() if scores}

    def where(self, keep: Callable[[Episode], bool]) -> Evaluation:
        """The episodes, and the crashes, that ``keep`` accepts."""
        return Evaluation(list(filter(keep, self.episodes)), list(filter(keep, self.crashes)))

    def by_task(self) -> dict[str, Evaluation]:
        """A part for each task of a suite."""
        return {task: self.where(lambda e, task=task: e.task == task) for task in self.groups}  # type: ignore[misc]

    def by_group(self) -> dict[str, Evaluation]:
        """A part for each group of a suite."""
        return {
            group: self.where(lambda e, group=group: self.groups[e.task] == group)  # type: ignore[misc]
            for group in self.groups.values()
        }

    def is_paired_with(self, other: Evaluation) -> bool:
        """Whether episodes of one index began with the same observation, as far as that was recorded."""
        ours, theirs = (
            {e.start: e.trace for e in (*side.episodes, *side.crashes) if e.trace} for side in (self, other)
        )
        return all(
            look_alike(ours[start].at(0), theirs[start].at(0)) for start in ours.keys() & theirs.keys()
        )

    def minus(self, other: Evaluation) -> Interval | None:
        """The difference in success, in points, over the starts that both ran; paired, if they truly are."""
        ours, theirs = ({e.start for e in (*side.episodes, *side.crashes)} for side in (self, other))
        shared = ours & theirs
        first, second = (side.where(lambda episode: episode.start in shared) for side in (self, other))
        if not (first.success and second.success):
            return None
        return success_difference(first.outcomes(), second.outcomes(), paired=self.is_paired_with(other))

    def summary(self) -> dict[str, Any]:
        """The episode count and each measure, as JSON; for a suite, also each task's and group's success."""

        def brief(part: Evaluation, *measures: str) -> dict[str, Any]:
            values = {name: getattr(part, name) for name in measures}
            counts = {"episodes": len(part.episodes), "crashes": len(part.crashes)}
            return {**counts, **{name: value and value._asdict() for name, value in values.items()}}

        summary = brief(self, "success", "total_reward", "best_reward")
        for key, parts in (("tasks", self.by_task()), ("groups", self.by_group())) if self.groups else ():
            summary[key] = {name: brief(part, "success") for name, part in parts.items()}
        if self.crashes:
            summary["crashed"] = [{"task": e.task, "index": e.index, "cause": e.crash} for e in self.crashes]
        return summary

    def _mean(self, score: Callable[[Episode], float]) -> Interval | None:
        if not self.episodes:
            return None
        worst = min(map(score, self.episodes))  # where rewards are costs, stopping early would save some
        scores = self.outcomes(
            lambda episode: min(score(episode), worst) if episode.crash else score(episode)
        )
        return reward_interval(*scores.values())
