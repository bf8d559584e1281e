"""``gar diagnose`` and ``gar analyze``."""

from __future__ import annotations

import json
from functools import cached_property
from typing import Any

import numpy as np

from gar_gym import analysis, storage
from gar_gym.analysis.moments import Reference, recovery
from gar_gym.cli import loading
from gar_gym.cli.arguments import Analyze, Diagnose
from gar_gym.distillation import Bank
from gar_gym.distillation.sources import Source
from gar_gym.policy import GARPolicy
from gar_gym.report.runs import write_analysis
from gar_gym.teachers.fingerprint import fingerprint

_NEEDS = {
    "diagnosis": ("observations",),
    "identities": ("observations",),
    "features": ("observations",),
    "moments": ("observations", "policy"),
    "covariance": ("observations", "policy"),
    "sweep": ("observations", "bank"),
    "losses": ("observations", "bank"),
    "diversity": ("policy", "env"),
}
_OF_CONTEXTS, _OF_SCENES = ("contexts", "samples", "groups"), ("env", "env_kwargs", "scenes", "runs")


def analyze(arguments: Diagnose | Analyze) -> dict[str, Any]:
    """Each named analysis. One that the run already has, with these settings, is not done again."""
    names, out = arguments.names if isinstance(arguments, Analyze) else ("diagnosis",), arguments.out
    if not names:
        raise ValueError(f"Name at least one analysis: {', '.join(list(_NEEDS)[1:])}.")
    for name in names:
        if missing := [f"--{flag}" for flag in _NEEDS[name] if not getattr(arguments, flag)]:
            raise ValueError(f"The analysis {name} needs {' and '.join(missing)}.")
    session, results = _Session(arguments), {}
    settings = {name: session.settings(name) for name in names}
    for name in names:
        if out and (out / f"{name}.json").exists():
            storage.require_resumable(out, name, {"settings": settings[name]})
            results[name] = storage.read_manifest(out, name)["result"]
    for name in (name for name in names if name not in results):
        results[name] = getattr(session, name)()
        if out:
            write_analysis(out, name, results[name], settings[name])
    return {name: results[name] for name in names}


class _Session:
    """A method for each analysis, over what they share."""

    def __init__(self, arguments: Any) -> None:
        self._arguments, self._teacher = arguments, loading.load_teacher(arguments)
        self._policies = {
            name: loading.load_policy(name, self._teacher) for name in getattr(arguments, "policy", ())
        }
        self._bank = Bank(arguments.bank) if getattr(arguments, "bank", None) else None

    def settings(self, name: str) -> dict[str, Any]:
        """What this analysis depends on: not the names of its inputs, but what they hold."""
        needs = _NEEDS[name]
        flags = ("seed", *(_OF_SCENES if "env" in needs else _OF_CONTEXTS))
        found = {flag: getattr(self._arguments, flag) for flag in flags} | {"teacher": self._weights}
        if "policy" in needs:
            found["policies"] = {key: each.identity().get("readouts") for key, each in self._policies.items()}
        if "observations" in needs:
            source = Source(self._teacher, *self._observations)
            found["observations"] = source.digest(np.linspace(0, source.size - 1, 64).astype(int), False)
        if self._bank and name in ("moments", "covariance", "sweep", "losses"):
            found["bank"] = self._bank.manifest
        return found

    @cached_property
    def _weights(self) -> str:
        return fingerprint(self._teacher)["weights"]

    def diagnosis(self) -> dict[str, Any]:
        return analysis.diagnose(self._teacher, groups=self._groups(), **self._data("contexts", "samples"))

    def identities(self) -> dict[str, Any]:
        return analysis.flow_identities(self._teacher, **self._data("contexts", "samples"))

    def features(self) -> dict[str, Any]:
        return analysis.feature_similarity(self._teacher, **self._data("contexts"))

    def moments(self) -> dict[str, Any]:
        return recovery(self._reference, {name: policy.readouts for name, policy in self._fitted().items()})

    def covariance(self) -> dict[str, Any]:
        policy, options = next(iter(self._fitted().values())), self._data("contexts", "samples")
        return analysis.covariance_fit(policy, bank=self._bank, groups=self._groups(), **options)

    def sweep(self) -> dict[str, Any]:
        assert self._bank is not None
        return analysis.sweep(self._bank, self._reference, seed=self._arguments.seed)

    def losses(self) -> dict[str, Any]:
        assert self._bank is not None
        return analysis.loss_ablation(self._bank, self._reference)

    def diversity(self) -> dict[str, Any]:
        arguments = self._arguments
        make_env = loading.load_env(arguments.env, loading.load_options("--env-kwargs", arguments.env_kwargs))
        return analysis.order_diversity(
            self._policies, make_env, arguments.scenes, arguments.runs, seed=arguments.seed
        )

    @cached_property
    def _reference(self) -> Reference:
        return analysis.teacher_reference(self._teacher, bank=self._bank, **self._data("contexts", "samples"))

    @cached_property
    def _observations(self) -> tuple[Any, Any]:
        return loading.load_observations(self._arguments.observations, self._teacher)

    def _data(self, *sizes: str) -> dict[str, Any]:
        chosen = {
            name: value for name in (*sizes, "seed") if (value := getattr(self._arguments, name)) is not None
        }
        return {"observations": self._observations[0], "episodes": self._observations[1], **chosen}

    def _fitted(self) -> dict[str, GARPolicy]:
        if fitted := {
            name: policy for name, policy in self._policies.items() if isinstance(policy, GARPolicy)
        }:
            return fitted
        raise ValueError("This analysis needs a fitted policy's folder in --policy.")

    def _groups(self) -> list[analysis.ActionGroup] | None:
        try:
            return self._arguments.groups and [
                analysis.ActionGroup(**each) for each in json.loads(self._arguments.groups)
            ]
        except (TypeError, ValueError) as error:
            raise ValueError(
                f'--groups must be a JSON list such as [{{"name": "hand", "channels": [0, 1]}}]: {error}'
            ) from error
