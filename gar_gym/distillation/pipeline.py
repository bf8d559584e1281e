"""Collection and fitting in one call, with rounds in an environment."""

from __future__ import annotations

import math
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from gar_gym.distillation.bank import Bank, bank_job
from gar_gym.distillation.collection import as_begun, collect
from gar_gym.distillation.contexts import Split
from gar_gym.distillation.fitting import fit
from gar_gym.distillation.forecast import forecast
from gar_gym.distillation.recipes import BUDGET_PASSES, Recipe, resolve
from gar_gym.distillation.selections import Selection, require_one_choice
from gar_gym.distillation.temperature import try_temperatures
from gar_gym.distillation.visits import Visits
from gar_gym.policies import GARPolicy, TeacherPolicy
from gar_gym.policies.base import Policy
from gar_gym.rollouts.witness import check_witness
from gar_gym.support import storage
from gar_gym.support.jobs import OtherJobError
from gar_gym.teachers.probes import INSTRUCTIONS, made_up
from gar_gym.teachers.teacher import Teacher, require_teacher
from gar_wrappers import chunk_env
from gar_wrappers.layout import whole_number
from gar_wrappers.recorder import MakeEnv
from gar_wrappers.stepping import require_factory

# The share of the sample budget for the first contexts, when rounds follow.
_FIRST_SHARE = 0.35
# The students in between only have to find the states.
_UPDATES_BETWEEN_ROUNDS = 2000
# Simulator steps at each temperature, for each context of the recipe.
_TRIAL_STEPS = 0.75


def distill(
    teacher: Teacher,
    observations: Any = None,
    *,
    recipe: str | Recipe = "default",
    components: int | None = None,
    passes: int | None = None,
    covariance: str | None = None,
    episodes: Any = None,
    selection: str | Selection | None = None,
    env: MakeEnv | None = None,
    contexts: int | None = None,
    samples: int | None = None,
    probe_time: float | None = None,
    seed: int = 0,
    bank: str | Path | None = None,
    batch_size: int | None = None,
    num_envs: int = 4,
    progress: bool = True,
) -> GARPolicy:
    """Make a one-pass policy with exact likelihoods from a teacher. A seed fixes the result.

    Args:
        observations: An array ``[N, ...]``, a dict of them, or a dataset. With ``env`` they may be left out,
            and the first contexts then come from the teacher's own episodes.
        recipe: ``"default"``, ``"paper"``, or a ``Recipe``.
        components: How many fixed noises the mixture has; 1 gives a single Gaussian. By default 64, or a
            single Gaussian if the contexts are too few to fit them.
        passes: 2 runs the teacher's network a second time, which halves the components' error.
        covariance, contexts, samples, probe_time: Override the recipe's. A ``covariance`` alone asks for a
            single Gaussian.
        episodes: Each observation's demonstration, so that tuning contexts come from other ones.
        selection: Take the paper's contexts, ``"libero"`` or ``"robocasa"``, from ``read_demonstrations``.
        env: Makes a plain environment. The student is rolled out in it, and fitted again with the states that
            it reached: as many in all as ``contexts``, from twice as many simulator steps. About
            as many steps again choose a mixture's temperature.
        bank: A folder in which to keep the teacher's samples. The same call then resumes or reuses them.
        batch_size: The most chunks in one call of the teacher's network.
        num_envs: How many environments run side by side.
    """
    require_teacher(teacher)
    recipe = resolve(
        recipe,
        teacher.sampler.passes,
        components=components,
        passes=passes,
        covariance=covariance,
        contexts=contexts,
        samples=samples,
        probe_time=probe_time,
    )
    recipe.require_tractable(teacher.layout)
    seed = whole_number("seed", seed, minimum=0)
    if observations is None and env is None:
        raise ValueError("There are no contexts: pass observations, env=make_env, or both.")
    if observations is None and (episodes is not None or selection is not None):
        raise ValueError("episodes and selection describe observations, and there are none.")
    extent = None
    if env is None:
        require_one_choice(selection, contexts)
    else:
        require_factory(env)
        if recipe.budget is None:
            raise ValueError(
                f"The {recipe.name} recipe uses given observations alone; env= needs the default."
            )
        if bank is not None:
            storage.require_vacant(Path(bank), ours="round-*")
            recipe = as_begun(recipe, Path(bank) / "round-0")
        with closing(chunk_env(env(), teacher.layout, teacher.history)) as probe:  # a wrong one fails early
            bounds: Any = probe.action_space
            extent = bounds.high[0].astype(float) - bounds.low[0] if bounds.is_bounded() else None
    with TemporaryDirectory(prefix="gar-") as scratch:
        run = _Run(teacher, recipe, seed, Path(bank or scratch), batch_size, progress, extent)
        given = {"observations": observations, "episodes": episodes, "selection": selection}
        if env is None:
            run.add(recipe, seed, run.folder, **given)
            return run.student(recipe)
        run.rounds(given, env, num_envs)
        return run.tempered(run.student(recipe), env, num_envs)


@dataclass
class _Run:
    teacher: Teacher
    recipe: Recipe
    seed: int
    folder: Path
    batch_size: int | None
    progress: bool
    action_extent: np.ndarray | None
    banks: list[Bank] = field(default_factory=list)
    teacher_samples: int = 0

    def add(self, recipe: Recipe, seed: int, folder: Path, **contexts: Any) -> None:
        options: dict[str, Any] = {"seed": seed, "batch_size": self.batch_size, "progress": self.progress}
        if self.banks:  # every round reads the same pass
            recipe = replace(recipe, probe_time=self.banks[0].probe_time)
        self.keep(
            collect(
                self.teacher,
                out=folder,
                recipe=recipe,
                action_extent=self.action_extent,
                **contexts,
                **options,
            )
        )

    def keep(self, bank: Bank) -> None:
        self.banks.append(bank)
        self.teacher_samples += bank.teacher_samples

    def student(self, recipe: Recipe) -> GARPolicy:
        readouts = fit(
            self.banks, recipe=recipe, seed=self.seed, device=self.teacher.device, progress=self.progress
        )
        readouts.summary["teacher_samples"] = self.teacher_samples
        return GARPolicy(self.teacher, readouts, self.seed)

    def tempered(self, policy: GARPolicy, env: MakeEnv, num_envs: int) -> GARPolicy:
        """The last round keeps the trial, so that the same fit is never tried twice."""
        if policy.components == 1:
            return policy
        folder, digest = self.banks[-1].folder, policy.readouts_digest()
        steps, seed = int(_TRIAL_STEPS * self.recipe.contexts), self._own_seed(self.recipe.rounds + 1)
        kept = storage.read_manifest(folder, "trial") if (folder / "trial.json").is_file() else {}
        if not (trial := kept.get(digest)):
            trial = try_temperatures(policy, env, steps, seed, num_envs, self.progress)
            storage.write_manifest(folder, "trial", {**kept, digest: trial})
        policy = policy.with_temperature(trial["chosen"])
        policy.readouts.summary["temperature_trial"] = trial
        return policy

    def _own_seed(self, number: int) -> int:
        """Not the seed itself: users evaluate with that, on starts that must be new."""
        return int(np.random.SeedSequence([self.seed, number + 1]).generate_state(1)[0])

    def rounds(self, given: dict[str, Any], env: MakeEnv, num_envs: int) -> None:
        """Round 0 takes the given observations, or the teacher's states. The rest take the student's."""
        recipe, teacher = self.recipe, self.teacher
        if self.progress:  # of all the rounds; each then says its own
            with suppress(Exception):  # the model may reject made-up observations
                batch = teacher.reader.read_one(
                    made_up(teacher.reader.space, INSTRUCTIONS[0], np.random.default_rng(0))
                )
                forecast(
                    teacher,
                    batch,
                    recipe.contexts,
                    recipe.budget or 0,
                    self.batch_size or teacher.default_rows,
                )
        updates = min(recipe.schedule.max_updates or _UPDATES_BETWEEN_ROUNDS, _UPDATES_BETWEEN_ROUNDS)
        brief = replace(
            recipe, components=1, passes=1, schedule=replace(recipe.schedule, max_updates=updates)
        )
        for number in range(recipe.rounds + 1):
            folder = self.folder / f"round-{number}"
            if number == 0 and given["observations"] is not None:
                self.add(self._within_budget(number, recipe.contexts), self.seed, folder, **given)
                continue
            policy = self.student(brief) if number else TeacherPolicy(self.teacher)
            self._visit(number, policy, env, self._own_seed(number), num_envs, folder)

    def _visit(
        self, number: int, policy: Policy, env: MakeEnv, seed: int, num_envs: int, folder: Path
    ) -> None:
        """The states are not kept: a resumed round visits them again, and ``collect`` compares them."""
        contexts = max(self.recipe.contexts // self.recipe.rounds, 1)
        if not number:  # the teacher's own episodes run on few rows at a time, which makes its passes dear
            contexts = max(contexts // math.ceil(self.teacher.sampler.passes / BUDGET_PASSES), 1)
        contexts = min(contexts, self._within_budget(number, contexts).context_limits[Split.FITTING])
        recipe = asdict(self.recipe) | ({} if self.recipe.components == 1 else {"components": None})
        job = bank_job(folder, {"teacher": policy.identity()["teacher"], "recipe": recipe, "seed": seed})
        changes: list[str] = []
        if earlier := job.resume():
            changes, repeats, _ = check_witness(earlier.get("witness"), policy, env)
            if not repeats:  # no second visit could show whether they are the same states
                if changes:
                    job.refuse(changes)
                if not Bank(folder).missing_shards():
                    self.teacher_samples += earlier["decisions"]
                    return self.keep(Bank(folder))
                for path in (*folder.glob("*-*.safetensors"), folder / "bank.json", folder / "trial.json"):
                    path.unlink(missing_ok=True)
        with TemporaryDirectory(prefix="gar-") as spool:
            visits = Visits(policy, env, contexts, Path(spool), seed, num_envs, self.progress)
            self.teacher_samples += (decisions := 0 if number else visits.decisions)
            notes = {"recipe": recipe, "witness": visits.witness, "decisions": decisions}
            share = self._within_budget(number, contexts)
            try:
                self.add(
                    share,
                    seed,
                    folder,
                    observations=visits.observations,
                    episodes=visits.episodes,
                    notes=notes,
                )
            except OtherJobError:
                job.refuse(
                    changes or ["the states that were visited (by the environment, the policy or num_envs)"]
                )

    def _within_budget(self, number: int, contexts: int) -> Recipe:
        share = 1 / (self.recipe.rounds + 1 - number) if number else _FIRST_SHARE
        left = (self.recipe.budget or 0) - self.teacher_samples
        return replace(self.recipe, contexts=contexts, budget=max(int(share * left), 1))
