"""A comparison's scores and latencies, as JSON."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gar_gym import storage
from gar_gym.acting import Policy
from gar_gym.evaluation.latency import measure_latency
from gar_gym.evaluation.scores import Evaluation
from gar_wrappers.recorder import MakeEnv

RESULTS = "results.json"


def summarize(
    policies: Mapping[str, Policy], evaluations: Mapping[str, Evaluation], make_env: MakeEnv
) -> dict[str, Any]:
    """Each policy's ``Evaluation.summary``, its success less the first's, and the latency of one ``act``."""
    first, baseline = next(iter(policies.values())), next(iter(evaluations.values()))
    with first.wrap(make_env()) as env:
        observations = [env.reset(seed=0)[0]]
    latency = measure_latency({name: policy.act for name, policy in policies.items()}, observations)
    rows = {}
    for name, evaluation in evaluations.items():
        gain = None if evaluation is baseline else evaluation.minus(baseline)
        rows[name] = {
            **evaluation.summary(),
            "difference": gain and gain._asdict(),
            "latency_ms": latency[name],
        }
    return {"device": str(first.teacher.device), "policies": rows}


def write_results(folder: Path, results: Mapping[str, Any]) -> None:
    storage.write_manifest(folder, "results", results)


def read_results(folder: Path) -> dict[str, Any]:
    return storage.read_manifest(folder, "results")
