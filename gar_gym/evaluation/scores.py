"""What a policy's episodes add up to."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from gar_gym.evaluation.intervals import Interval, mean_interval, success_difference, success_rate
from gar_wrappers.recorder import Episode


@dataclass(frozen=True)
class Evaluation:
    """One policy's episodes, by task and index. In each measure, tasks weigh equally.

    Attributes:
        episodes: Those that ran to their end.
        crashes: Those that the simulator could not finish, even when tried again. No measure counts them.
        groups: The group of each task of a suite.
    """

    episodes: list[Episode]
    crashes: list[Episode] = field(default_factory=list)
    groups: Mapping[Any, str] = field(default_factory=dict)

    @property
    def success(self) -> Interval | None:
        """The success rate, from 0 to 1; None if the environment never sets ``info["is_success"]``."""
        if all(episode.success is None for episode in self.episodes):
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
        """``{task: each episode's success}``, or its ``score``, as ``success_difference`` takes them."""
        outcomes = defaultdict(list)
        for episode in self.episodes:
            outcomes[episode.task].append(score(episode))
        return dict(outcomes)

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

    def minus(self, other: Evaluation) -> Interval | None:
        """The paired difference in success, in points, over the starts that both finished."""
        shared = {episode.start for episode in self.episodes} & {episode.start for episode in other.episodes}
        ours, theirs = (side.where(lambda episode: episode.start in shared) for side in (self, other))
        return ours.success and success_difference(ours.outcomes(), theirs.outcomes(), paired=True)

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
        return mean_interval(*self.outcomes(score).values()) if self.episodes else None
