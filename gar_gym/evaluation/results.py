"""A comparison's scores and latencies, as JSON."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gar_gym import storage
from gar_gym.acting import Policy
from gar_gym.evaluation.comparison import Evaluation
from gar_gym.evaluation.latency import measure_latency
from gar_gym.rollouts.loop import MakeEnv

RESULTS = "results.json"


def summarize(
    policies: Mapping[str, Policy], evaluations: Mapping[str, Evaluation], make_env: MakeEnv
) -> dict[str, Any]:
    """Each policy's ``Evaluation.summary``, with the latency of ``act`` on one observation."""
    first = next(iter(policies.values()))
    with first.wrap(make_env()) as env:
        observations = [env.reset(seed=seed)[0] for seed in range(4)]
    latency = measure_latency({name: policy.act for name, policy in policies.items()}, observations)
    rows = {name: {**evaluations[name].summary(), "latency_ms": latency[name]} for name in policies}
    return {"device": str(first.teacher.device), "policies": rows}


def write_results(folder: Path, results: Mapping[str, Any]) -> None:
    storage.write_manifest(folder, "results", results)


def read_results(folder: Path) -> dict[str, Any]:
    return storage.read_manifest(folder, "results")
