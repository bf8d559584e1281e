"""Running policies on the same starts, with a record that survives interruption."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from gar_gym import storage
from gar_gym.acting import Policy
from gar_gym.evaluation.intervals import Interval, mean_interval, success_rate
from gar_gym.progress import progress_bar
from gar_gym.rollouts import Episode, rollout
from gar_gym.rollouts.loop import MakeEnv, require_factory
from gar_wrappers.layout import whole_number


@dataclass(frozen=True)
class Evaluation:
    """One policy's episodes, in index order."""

    episodes: list[Episode]

    @property
    def success(self) -> Interval | None:
        """The success rate, from 0 to 1; None if the environment never sets ``info["is_success"]``."""
        if all(episode.success is None for episode in self.episodes):
            return None
        return success_rate([bool(episode.success) for episode in self.episodes])

    @property
    def total_reward(self) -> Interval:
        return mean_interval([episode.total_reward for episode in self.episodes])

    @property
    def best_reward(self) -> Interval:
        """The mean over episodes of the best reward of any step."""
        return mean_interval([episode.best_reward for episode in self.episodes])

    def summary(self) -> dict[str, Any]:
        """The episode count and each measure, as JSON."""
        measures = {
            "success": self.success,
            "total_reward": self.total_reward,
            "best_reward": self.best_reward,
        }
        return {"episodes": len(self.episodes), **{k: v and v._asdict() for k, v in measures.items()}}


def compare(
    policies: Mapping[str, Policy],
    make_env: MakeEnv,
    episodes: int = 100,
    *,
    seed: int = 0,
    num_envs: int = 8,
    parallel: bool = False,
    deterministic: bool = False,
    out: str | Path | None = None,
    progress: bool = True,
) -> dict[str, Evaluation]:
    """Evaluate each named policy on the same starts. See ``rollout`` for the options.

    With ``out``, each episode is written to that folder as it ends, and the same call again resumes,
    or extends it to more episodes.
    """
    require_factory(make_env)
    episodes, log = whole_number("episodes", episodes), None
    if out is not None:
        settings = {
            "policies": {name: policy.identity() for name, policy in policies.items()},
            "environment": _describe(make_env),
            "seed": seed,
            "deterministic": deterministic,
        }
        log = _EpisodeLog(Path(out), settings)
    results = {}
    for name, policy in policies.items():
        done = log.read(name) if log else {}
        remaining = [index for index in range(episodes) if index not in done]
        with progress_bar(f"Running {name}", episodes, progress) as advance:
            advance(episodes - len(remaining))
            for episode in rollout(
                policy,
                make_env,
                remaining,
                seed=seed,
                num_envs=num_envs,
                parallel=parallel,
                deterministic=deterministic,
            ):
                done[episode.index] = episode
                if log:
                    log.append(name, episode)
                advance(1)
        results[name] = Evaluation([done[index] for index in range(episodes)])
    return results


def evaluate(policy: Policy, make_env: MakeEnv, episodes: int = 100, **options: Any) -> Evaluation:
    """``compare``, for one policy."""
    return compare({"policy": policy}, make_env, episodes, **options)["policy"]


def _describe(make_env: MakeEnv) -> str:
    """The factory with its arguments, and what it makes."""
    env = make_env()
    env.close()
    made = f"{env} {env.spec.kwargs} {env.spec.max_episode_steps}" if env.spec else str(env)
    return re.sub(r" at 0x\w+", "", f"{make_env!r}: {made}")


class _EpisodeLog:
    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        storage.require_resumable(folder, "evaluation", settings)
        self._folder, self._settings, self._path = folder, settings, folder / "episodes.jsonl"

    def read(self, name: str) -> dict[int, Episode]:
        if not self._path.exists():
            return {}
        with self._path.open("r+b") as file:
            whole_lines = file.read().rpartition(b"\n")
            file.truncate(len(whole_lines[0] + whole_lines[1]))  # a kill can leave half a line
        with storage.reading(self._path):
            records = [json.loads(line) for line in whole_lines[0].splitlines()]
            return {record["index"]: Episode(**record) for record in records if record.pop("policy") == name}

    def append(self, name: str, episode: Episode) -> None:
        if not self._path.exists():
            storage.start_or_resume(self._folder, "evaluation", self._settings)
        fields = {
            key: value for key, value in asdict(episode).items() if key not in ("observations", "actions")
        }
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"policy": name, **fields}) + "\n")
