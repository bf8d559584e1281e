"""An evaluation's folder: what may extend it, and the checks before its episodes are used again."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from gar_gym.evaluation.episode_log import EpisodeLog
from gar_gym.policies.base import Actor
from gar_gym.rollouts.replay import Recorded, Replayer, outcome_difference
from gar_gym.rollouts.views import View
from gar_gym.support import storage
from gar_gym.support.jobs import Job
from gar_gym.support.progress import progress_bar
from gar_gym.teachers.format_1 import migrated
from gar_wrappers.identity import differences
from gar_wrappers.names import file_name
from gar_wrappers.recorder import Episode, MakeEnv, Start

KIND = "evaluation"
# Of each policy and task: its longest success and failure, and one episode in so many.
_REPLAY_EVERY = 25


class EvaluationFolder:
    """More policies, and more episodes, extend it. Anything else that would change an episode is refused.

    Args:
        identities: Each policy's. One that the folder knows under another name goes on under that one.
        groups: Each task's; empty for a lone environment.
    """

    def __init__(
        self,
        folder: Path,
        policies: Mapping[str, Actor],
        identities: Mapping[str, dict[str, Any]],
        groups: Mapping[str, str],
        episodes: int,
        seed: int,
        deterministic: bool,
    ) -> None:
        identity = {
            "policies": identities,
            "tasks": sorted(groups),
            "seed": seed,
            "deterministic": deterministic,
        }
        job = Job(folder, KIND, identity, _migrated)
        earlier = job.resume() or {"policies": {}}
        with storage.reading(folder / f"{KIND}.json"):
            self._names = _names(identities, earlier["policies"])
            self._views = {name: View.from_dict(view) for name, view in earlier.get("views", {}).items()}
        self._policies = {self._names[name]: policy for name, policy in policies.items()}
        self._views = {name: View.of(policy) for name, policy in self._policies.items()} | self._views
        known = {self._names[name]: each for name, each in identities.items()}
        self._job = replace(job, identity={**identity, "policies": {**earlier["policies"], **known}})
        planned = earlier.get("episodes", {})
        self._notes = {
            "groups": groups,
            "aliases": {name: own for name, own in self._names.items() if name != own},
            "episodes": planned | {name: max(planned.get(name, 0), episodes) for name in known},
            "views": {name: asdict(view) for name, view in self._views.items()},
        }
        self._log, self._is_claimed = EpisodeLog(folder), False

    def videos(self, name: str) -> Path:
        return self._job.folder / "videos" / file_name(self._names[name])

    def episodes(self, name: str) -> dict[Start, Episode]:
        """A policy's, crashed ones included."""
        return dict(self._log.episodes[self._names[name]])

    def untraced(self) -> dict[str, list[Start]]:
        """Episodes that format 1 recorded. Only running them again shows whether they still hold."""
        found = {
            name: [start for start, each in episodes.items() if not each.crash and not each.trace]
            for name, episodes in self._log.episodes.items()
        }
        if absent := [name for name, starts in found.items() if starts and name not in self._policies]:
            self._job.refuse(
                [f"policies (it lacks {absent[0]}, whose episodes cannot be checked without it)"]
            )
        return {name: found.get(own, []) for name, own in self._names.items()}

    def confirm(self, name: str, episode: Episode) -> None:
        """Take an untraced episode's second run, which rounding in the policy may have moved a little."""
        earlier = self._log.episodes[self._names[name]][episode.start]
        now = (
            replace(episode, success=None) if earlier.success is None else episode
        )  # format 1 read fewer keys
        if difference := episode.crash or outcome_difference(earlier, now, tolerance=1e-3):
            self._job.refuse([f"environment or policy (run again by {name}, {difference})"])
        self._log.append(self._names[name], episode)

    def require_same_environments(self, tasks: Mapping[Any, MakeEnv], progress: bool) -> None:
        """Of every policy in the folder, since its episodes will be compared with the new ones."""
        recorded: dict[Any, dict[str, list[Recorded]]] = {}
        for name, episodes in self._log.episodes.items():
            if unknown := {start.task for start in episodes} - tasks.keys():
                self._job.refuse([f"tasks ({unknown.pop() or 'its lone environment'} is missing)"])
            for episode in (each for _, each in sorted(episodes.items()) if each.trace and not each.crash):
                view = self._views.get(name) or View.of(self._policies[name])
                own = recorded.setdefault(episode.task, {}).setdefault(name, [])
                own.append(Recorded(name, episode, view, self._policies.get(name)))
        contents, identity = {}, self._job.identity
        with progress_bar("Replaying recorded episodes", None, progress and bool(recorded)) as advance:
            for task, by_policy in recorded.items():
                sample = [each for own in by_policy.values() for each in _sample(own)]
                chosen = set(map(id, sample))
                rest = [each for own in by_policy.values() for each in own if id(each) not in chosen]
                replayer = Replayer(tasks[task], identity["seed"], identity["deterministic"])
                changes, _, contents[task] = replayer.check(
                    self._log.contents.get(task, {}), sample, rest, advance
                )
                if changes:
                    self._job.refuse(changes)
        earlier, self._log.contents = self._log.contents, {}
        for task, now in contents.items():
            self._log.contents[task] = now
            if now != earlier.get(task):
                self._log.describe(task, now)

    def claim(self) -> None:
        """Call it before anything is written to the folder."""
        if not self._is_claimed:
            self._job.write(**self._notes)
            self._is_claimed = True

    def append(self, name: str, episode: Episode) -> None:
        self.claim()
        self._log.append(self._names[name], episode)

    def close(self) -> None:
        self.claim()
        self._log.compact()


def _names(identities: Mapping[str, Any], recorded: Mapping[str, Any]) -> dict[str, str]:
    """A policy's name may be a path, which differs from one directory to another."""
    free, names = [name for name in recorded if name not in identities], {}
    for name, identity in identities.items():
        is_known = name not in recorded and "teacher" in identity
        twins = [each for each in free if is_known and not differences(recorded[each], identity)]
        names[name] = free.pop(free.index(twins[0])) if twins else name
    return names


def _sample(recorded: list[Recorded]) -> list[Recorded]:
    by_length = sorted(recorded, key=lambda each: each.episode.steps)
    longest = {bool(each.episode.success): each for each in by_length}.values()
    return list({id(each): each for each in (*longest, *recorded[::_REPLAY_EVERY])}.values())


def _migrated(manifest: dict[str, Any]) -> dict[str, Any]:
    policies = {
        name: {**each, "teacher": migrated(each["teacher"])} if "teacher" in each else each
        for name, each in manifest["policies"].items()
    }
    return {**manifest, "policies": policies}
