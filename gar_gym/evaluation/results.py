"""A comparison's scores and latencies, as JSON."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import closing
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from gar_gym.evaluation.episode_log import EPISODES, EpisodeLog
from gar_gym.evaluation.latency import time_calls
from gar_gym.evaluation.scores import Evaluation
from gar_gym.policies.base import Actor, Policy
from gar_gym.rollouts.loop import identity_of, reset_seed
from gar_gym.support import storage
from gar_wrappers.contents import file_digest
from gar_wrappers.recorder import MakeEnv, Start
from gar_wrappers.stepping import Seeded

RESULTS = "results.json"


def summarize(
    policies: Mapping[str, Actor], evaluations: Mapping[str, Evaluation], make_env: MakeEnv, seed: int = 0
) -> dict[str, Any]:
    """Each policy's ``Evaluation.summary``, its success less the first's, and the latency of one ``act``."""
    sound = next(each.episodes[0].start for each in evaluations.values() if each.episodes)
    with closing(Seeded(make_env())) as env:  # each policy sees that start with its own history
        seen = {
            name: policy.wrapper(env).reset(seed=reset_seed(seed, sound))[0]
            for name, policy in policies.items()
        }
    timings = time_calls(
        {name: partial(_act, policy, name) for name, policy in policies.items()}, [seen], 64, 30.0
    )
    kinds = {
        name: type(p).__name__ if isinstance(p, Policy) else identity_of(p)["kind"]
        for name, p in policies.items()
    }
    devices = {
        str(policy.teacher.device) if isinstance(policy, Policy) else "served" for policy in policies.values()
    }
    return {
        "device": ", ".join(sorted(devices)) + ", busy with other work" * timings.is_busy,
        "policies": _rows(evaluations, kinds, timings.typical()),
    }


def write_results(folder: Path, results: Mapping[str, Any]) -> None:
    """Beside a log, they gain the policies that only the log has, and a hash of that log."""
    if (folder / EPISODES).exists():
        rows, recorded = results["policies"], storage.read_manifest(folder, "evaluation")
        own = [recorded.get("aliases", {}).get(name, name) for name in rows]
        logged = _logged(folder)
        others = {name: logged[name] for name in (own[0], *logged) if name not in own[1:]}
        kinds = {name: recorded["policies"][name].get("kind") for name in others}
        rows = rows | {name: row for name, row in _rows(others, kinds, {}).items() if name not in own}
        results = {**results, "policies": rows, "log": file_digest(folder / EPISODES)}
    storage.write_manifest(folder, "results", results)


def read_results(folder: Path) -> dict[str, Any]:
    """From ``results.json``; or from the log, wherever that has more to say."""
    saved = storage.read_manifest(folder, "results") if (folder / RESULTS).exists() else {}
    if not (folder / EPISODES).exists() and saved:
        return saved
    if saved and saved.pop("log", None) == file_digest(folder / EPISODES):
        return saved
    manifest, evaluations = storage.read_manifest(folder, "evaluation"), _logged(folder)
    with storage.reading(folder):
        kinds = {name: manifest["policies"][name].get("kind") for name in evaluations}
        latency = {name: row["latency_ms"] for name, row in saved.get("policies", {}).items()}
        sizes = {name: _episodes_a_task(each) for name, each in evaluations.items()}
        planned = manifest.get("episodes") or dict.fromkeys(
            manifest["policies"], max(sizes.values(), default=1)
        )
        unfinished = {
            name: f"{sizes.get(name, 0)} of {n}" for name, n in planned.items() if sizes.get(name, 0) < n
        }
    return {
        **saved,
        **({"unfinished": unfinished} if unfinished else {}),
        "policies": _rows(evaluations, kinds, latency),
    }


def _logged(folder: Path) -> dict[str, Evaluation]:
    """Each policy's episodes, up to the first index that some task lacks.

    Short episodes end first, so all that an interrupted run has recorded would not be a fair sample.
    """
    manifest, log, found = storage.read_manifest(folder, "evaluation"), EpisodeLog(folder), {}
    tasks = list(dict.fromkeys(start.task for each in log.episodes.values() for start in each))
    with storage.reading(folder):
        groups = dict(manifest.get("groups") or {task: "all" for task in tasks if task is not None})
        for name in manifest["policies"]:
            own, tasks = log.episodes[name], list(groups) or [None]
            whole = next(n for n in count() if not all(Start(task, n) in own for task in tasks))
            if whole:
                found[name] = Evaluation.of(
                    [own[Start(task, n)] for task in tasks for n in range(whole)], groups
                )
    return found


def _rows(
    evaluations: Mapping[str, Evaluation], kinds: Mapping[str, Any], latency: Mapping[str, float]
) -> dict[str, Any]:
    rows, baseline = {}, next(iter(evaluations.values()), None)
    for name, evaluation in evaluations.items():
        gain = None if baseline is None or evaluation is baseline else evaluation.minus(baseline)
        rows[name] = {
            "kind": kinds[name],
            **evaluation.summary(),
            "difference": gain and gain._asdict(),
            "paired": baseline is not None and evaluation.is_paired_with(baseline),
            "latency_ms": latency.get(name),
        }
    return rows


def _episodes_a_task(evaluation: Evaluation) -> int:
    return 1 + max(episode.index for episode in (*evaluation.episodes, *evaluation.crashes))


def _act(policy: Actor, name: str, observations: Mapping[str, Any]) -> Any:
    return policy.act(observations[name])
