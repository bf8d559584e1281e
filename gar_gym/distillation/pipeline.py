"""Collection and fitting in one call."""

from __future__ import annotations

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from gar_gym.distillation.collection import collect
from gar_gym.distillation.fitting import fit, require_tractable
from gar_gym.distillation.recipes import Recipe, resolve
from gar_gym.policy import GARPolicy
from gar_gym.teachers import FlowTeacher


def distill(
    teacher: FlowTeacher,
    observations: Any,
    *,
    recipe: str | Recipe = "default",
    covariance: str | None = None,
    episodes: Any = None,
    contexts: int | None = None,
    samples: int | None = None,
    seed: int = 0,
    bank: str | Path | None = None,
    batch_size: int | None = None,
    progress: bool = True,
) -> GARPolicy:
    """Make a one-pass policy with exact likelihoods from a flow teacher. A seed fixes the result.

    Args:
        observations: An array ``[N, ...]``, a dict of them, or a dataset.
        recipe: ``"default"``, ``"paper"``, or a ``Recipe``.
        covariance, contexts, samples: Override the recipe's.
        episodes: Each observation's demonstration, so that tuning contexts come from other ones.
        bank: A folder in which to keep the teacher's samples. The same call then resumes or reuses them.
        batch_size: The most chunks in one call of the teacher's ``velocity``.
    """
    recipe = resolve(recipe, covariance=covariance, contexts=contexts, samples=samples)
    if isinstance(teacher, FlowTeacher):
        require_tractable(recipe, teacher.layout)
    with TemporaryDirectory(prefix="gar-bank-") as scratch:
        collected = collect(
            teacher,
            observations,
            bank or scratch,
            recipe=recipe,
            episodes=episodes,
            seed=seed,
            batch_size=batch_size,
            progress=progress,
        )
        readouts = fit(collected, recipe=recipe, seed=seed, device=teacher.device, progress=progress)
    return GARPolicy(teacher, readouts, seed)
