"""Collection and fitting in one call, with rounds in an environment."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from gar_gym.acting import Policy
from gar_gym.distillation.bank import Bank
from gar_gym.distillation.collection import collect
from gar_gym.distillation.fitting import fit
from gar_gym.distillation.recipes import Recipe, resolve
from gar_gym.distillation.visits import Visits
from gar_gym.policy import GARPolicy, TeacherPolicy
from gar_gym.rollouts.loop import MakeEnv, require_factory
from gar_gym.teachers.flow import FlowTeacher, require_teacher
from gar_wrappers.layout import whole_number

# The share of the sample budget for the first contexts, when rounds follow.
_FIRST_SHARE = 0.35


def distill(
    teacher: FlowTeacher,
    observations: Any = None,
    *,
    recipe: str | Recipe = "default",
    covariance: str | None = None,
    episodes: Any = None,
    env: MakeEnv | None = None,
    contexts: int | None = None,
    samples: int | None = None,
    seed: int = 0,
    bank: str | Path | None = None,
    batch_size: int | None = None,
    num_envs: int = 4,
    progress: bool = True,
) -> GARPolicy:
    """Make a one-pass policy with exact likelihoods from a flow teacher. A seed fixes the result.

    Args:
        observations: An array ``[N, ...]``, a dict of them, or a dataset. With ``env`` they may be left out,
            and the first contexts then come from the teacher's own episodes.
        recipe: ``"default"``, ``"paper"``, or a ``Recipe``.
        covariance, contexts, samples: Override the recipe's.
        episodes: Each observation's demonstration, so that tuning contexts come from other ones.
        env: Makes a plain environment. The student is rolled out in it, and fitted again with the states that
            it reached: as many in all as ``contexts``, from twice as many simulator steps.
        bank: A folder in which to keep the teacher's samples. The same call then resumes or reuses them.
        batch_size: The most chunks in one call of the teacher's ``velocity``.
        num_envs: How many environments run side by side.
    """
    require_teacher(teacher)
    recipe = resolve(recipe, covariance=covariance, contexts=contexts, samples=samples)
    recipe.require_tractable(teacher.layout)
    seed = whole_number("seed", seed, minimum=0)
    if observations is None and env is None:
        raise ValueError("There are no contexts: pass observations, env=make_env, or both.")
    collector = partial(collect, teacher, batch_size=batch_size, progress=progress)
    fitter = partial(fit, seed=seed, device=teacher.device, progress=progress)
    with TemporaryDirectory(prefix="gar-") as scratch:
        folder = Path(bank or Path(scratch, "bank"))
        if env is None:
            banks = [collector(observations, folder, recipe=recipe, episodes=episodes, seed=seed)]
            return GARPolicy(teacher, fitter(banks, recipe=recipe), seed)

        require_factory(env)
        if recipe.budget is None:
            raise ValueError(
                f"The {recipe.name} recipe fits on given observations alone; env= needs the default."
            )
        teacher_policy = TeacherPolicy(teacher)
        teacher_policy.wrap(env()).close()  # a wrong environment fails before any sampling
        budget, rolled_out = recipe.budget, 0
        banks: list[Bank] = []
        # The students in between only have to find the states, so their fits are cut short.
        brief = replace(
            recipe,
            schedule=replace(recipe.schedule, max_updates=(recipe.schedule.max_updates or 0) // 6 or None),
        )
        for number in range(recipe.rounds + 1):
            share = _FIRST_SHARE if number == 0 else 1 / (recipe.rounds + 1 - number)
            step, source, ids, round_seed = recipe, observations, episodes, seed
            with TemporaryDirectory(dir=scratch) as spool:
                if number or observations is None:
                    policy: Policy = (
                        GARPolicy(teacher, fitter(banks, recipe=brief)) if number else teacher_policy
                    )
                    # Not `seed` itself: users evaluate with that, on starts that must be new.
                    round_seed = int(np.random.SeedSequence([seed, number + 1]).generate_state(1)[0])
                    step = replace(recipe, contexts=max(recipe.contexts // recipe.rounds, 1))
                    visits = Visits(policy, env, step.contexts, Path(spool), round_seed, num_envs, progress)
                    source, ids = visits.observations, visits.episodes
                    rolled_out += 0 if number else visits.decisions
                step = replace(step, budget=max(int(share * (budget - rolled_out)), 1))
                banks.append(
                    collector(source, folder / f"round-{number}", recipe=step, episodes=ids, seed=round_seed)
                )
            budget -= banks[-1].teacher_samples
        readouts = fitter(banks, recipe=recipe)
    readouts.summary["teacher_samples"] += rolled_out
    return GARPolicy(teacher, readouts, seed)
