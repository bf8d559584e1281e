"""A comparison's scores and latencies, as JSON."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from gar_gym import storage
from gar_gym.acting import Actor, Policy
from gar_gym.evaluation.latency import measure_latency
from gar_gym.evaluation.scores import Evaluation
from gar_wrappers.recorder import MakeEnv

RESULTS = "results.json"


def summarize(
    policies: Mapping[str, Actor], evaluations: Mapping[str, Evaluation], make_env: MakeEnv
) -> dict[str, Any]:
    """Each policy's ``Evaluation.summary``, its success less the first's, and the latency of one ``act``."""
    baseline, seen = next(iter(evaluations.values())), {}
    with make_env() as env:
        for name, policy in policies.items():  # each with its own history
            seen[name] = policy.wrapper(env).reset(seed=0)[0]
    latency = measure_latency(
        {name: partial(_act, policy, name) for name, policy in policies.items()}, [seen]
    )
    rows = {}
    for name, evaluation in evaluations.items():
        gain = None if evaluation is baseline else evaluation.minus(baseline)
        rows[name] = {
            "kind": _kind(policies[name]),
            **evaluation.summary(),
            "difference": gain and gain._asdict(),
            "latency_ms": latency[name],
        }
    devices = {
        str(policy.teacher.device) if isinstance(policy, Policy) else "served" for policy in policies.values()
    }
    return {"device": ", ".join(sorted(devices)), "policies": rows}


def _kind(policy: Actor) -> str:
    return type(policy).__name__ if isinstance(policy, Policy) else policy.identity()["kind"]


def _act(policy: Actor, name: str, observations: Mapping[str, Any]) -> Any:
    return policy.act(observations[name])


def write_results(folder: Path, results: Mapping[str, Any]) -> None:
    storage.write_manifest(folder, "results", results)


def read_results(folder: Path) -> dict[str, Any]:
    return storage.read_manifest(folder, "results")
