"""``gar diagnose`` and ``gar analyze``."""

from __future__ import annotations

import inspect
import json
from dataclasses import asdict
from functools import cached_property
from typing import Any

from gar_gym import analysis
from gar_gym.analysis.identities import require_flow
from gar_gym.analysis.moments import Reference, recovery
from gar_gym.analysis.sampling import Contexts
from gar_gym.cli import analysis_jobs, loading
from gar_gym.cli.arguments import Analyze, Diagnose
from gar_gym.distillation import Bank
from gar_gym.policies.gar import GARPolicy
from gar_gym.rollouts.witness import check_witness, record_witness
from gar_gym.support import storage
from gar_gym.support.jobs import Job
from gar_gym.teachers.fingerprint import fingerprint
from gar_wrappers.recorder import MakeEnv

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
# What chooses each one's contexts. The others take the teacher's reference moments.
_SAMPLERS: dict[str, Any] = {
    "diagnosis": analysis.diagnose,
    "identities": analysis.flow_identities,
    "features": analysis.feature_similarity,
    "covariance": analysis.covariance_fit,
}


def analyze(arguments: Diagnose | Analyze) -> dict[str, Any]:
    """Each named analysis. One that the run already has, of these very inputs, is not done again."""
    names, out = arguments.names if isinstance(arguments, Analyze) else ("diagnosis",), arguments.out
    if not names:
        raise ValueError(f"Name at least one analysis: {', '.join(list(_NEEDS)[1:])}.")
    for name in names:
        if missing := [f"--{flag}" for flag in _NEEDS[name] if not getattr(arguments, flag)]:
            raise ValueError(f"The analysis {name} needs {' and '.join(missing)}.")
    session = _Session(arguments)
    if out is None:
        return {name: getattr(session, name)() for name in names}
    if out.is_file():
        storage.require_vacant(out)
    jobs = {name: Job(out, name, session.identity(name)) for name in names}
    results = {name: found for name, job in jobs.items() if (found := session.earlier(job)) is not None}
    analysis_jobs.require_one_teacher(out, session.fingerprint)
    for name in (name for name in names if name not in results):
        results[name] = getattr(session, name)()
        analysis_jobs.write(jobs[name], results[name], **session.notes(name))
    return {name: results[name] for name in names}


class _Session:
    """A method for each analysis, over what they share."""

    def __init__(self, arguments: Any) -> None:
        self._arguments, self._teacher = arguments, loading.load_teacher(arguments)
        if "identities" in getattr(arguments, "names", ()):  # before the others have taken their time
            require_flow(self._teacher)
        self._policies = {
            name: loading.load_policy(name, self._teacher) for name in getattr(arguments, "policy", ())
        }
        self._bank = Bank(arguments.bank) if getattr(arguments, "bank", None) else None

    def identity(self, name: str) -> dict[str, Any]:
        """What this analysis depends on: not the names of its inputs, but what they hold."""
        arguments, needs = self._arguments, _NEEDS[name]
        found = {"teacher": self.fingerprint, "seed": arguments.seed}
        if "policy" in needs:
            found["policies"] = [each.identity() for each in self._policies_of(name).values()]
        if "env" in needs:
            return found | {"scenes": arguments.scenes, "runs": arguments.runs}
        parameters = inspect.signature(_SAMPLERS.get(name, analysis.teacher_reference)).parameters
        bank = self._bank if "bank" in parameters else None
        count = parameters["contexts"].default if arguments.contexts is None else arguments.contexts
        contexts = Contexts(self._teacher, self._observations, count, bank=bank, seed=arguments.seed)
        found |= {"contexts": arguments.contexts, "samples": arguments.samples, **contexts.identity()}
        groups = self._groups() if "groups" in parameters else None
        return found | {
            "bank": bank and analysis_jobs.bank_identity(bank),
            "groups": [asdict(group) for group in groups or ()],
        }

    def notes(self, name: str) -> dict[str, Any]:
        notes: dict[str, Any] = {"names": list(self._policies_of(name))}
        if "env" in _NEEDS[name]:
            notes["witness"] = record_witness(
                next(iter(self._policies.values())), self._make_env, self._arguments.seed
            )
        return notes

    def earlier(self, job: Job) -> dict[str, Any] | None:
        """Its result, if the run has it."""
        if (manifest := analysis_jobs.recorded(job)) is None:
            return None
        if "env" in _NEEDS[job.kind]:
            policy = next(iter(self._policies.values()))
            if changes := check_witness(manifest["witness"], policy, self._make_env).changes:
                job.refuse(changes)
        return analysis_jobs.renamed(manifest["result"], manifest["names"], list(self._policies_of(job.kind)))

    @cached_property
    def fingerprint(self) -> dict[str, Any]:
        return fingerprint(self._teacher)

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
        return analysis.order_diversity(
            self._policies, self._make_env, arguments.scenes, arguments.runs, seed=arguments.seed
        )

    @cached_property
    def _reference(self) -> Reference:
        return analysis.teacher_reference(self._teacher, bank=self._bank, **self._data("contexts", "samples"))

    @cached_property
    def _make_env(self) -> MakeEnv:
        return loading.load_env(
            self._arguments.env, loading.load_options("--env-kwargs", self._arguments.env_kwargs)
        )

    @cached_property
    def _observations(self) -> Any:
        return loading.load_observations(self._arguments.observations, self._teacher)

    def _data(self, *sizes: str) -> dict[str, Any]:
        chosen = {
            name: value for name in (*sizes, "seed") if (value := getattr(self._arguments, name)) is not None
        }
        return {"observations": self._observations, **chosen}

    def _policies_of(self, name: str) -> dict[str, Any]:
        return (
            {}
            if "policy" not in _NEEDS[name]
            else self._policies
            if "env" in _NEEDS[name]
            else self._fitted()
        )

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
