"""Fitting a bank again, with fewer contexts, fewer samples or another loss."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from gar_gym.analysis.moments import Reference
from gar_gym.distillation import Bank, Recipe, fit
from gar_gym.distillation.contexts import Split
from gar_gym.distillation.paper import LOSSES
from gar_gym.distillation.recipes import resolve

_KEPT = "mean_error", "sd_error", "tail_ratio"


def sweep(
    bank: Bank,
    reference: Reference,
    *,
    contexts: Sequence[int] | None = None,
    samples: Sequence[int] | None = None,
    recipe: str | Recipe | None = None,
    seed: int = 0,
    progress: bool = True,
) -> dict[str, Any]:
    """Errors against the number of fitting contexts, and of samples at each, from subsets of one bank.

    By default each goes down to a quarter and a sixteenth, with the recipe that the bank was collected for.
    """
    most, deepest = bank.counts[Split.FITTING], bank.samples[Split.FITTING]
    contexts = {max(most // share, 1) for share in (16, 4, 1)} if contexts is None else contexts  # type: ignore[assignment]
    samples = {max(deepest // share // 2 * 2, 2) for share in (16, 4)} if samples is None else samples  # type: ignore[assignment]
    recipe = resolve(recipe or ("paper" if bank.noise_scheme == "independent" else "default"))
    rows = []
    for count, depth in sorted({*product(contexts or (), [deepest]), *product([most], samples or ())}):
        readouts = fit(
            bank.subset(count, depth),
            recipe=recipe,
            components=1,
            samples=depth,
            seed=seed,
            progress=progress,
        )
        rows.append({"contexts": count, "samples": depth, **_errors(reference, readouts)})
    return {"recipe": recipe.name, "rows": rows}


def loss_ablation(
    bank: Bank,
    reference: Reference,
    *,
    seeds: Sequence[int] = (0, 12),
    recipe: str | Recipe = "paper",
    progress: bool = True,
) -> dict[str, Any]:
    """The paper's diagonal readouts under its four variance losses. Our seeds 0 and 12 are its 17 and 29."""
    recipe = resolve(recipe, covariance="diagonal")
    if bank.noise_scheme != "independent":
        raise ValueError(
            f"The losses are the paper's, so they need a bank of its recipe; {bank.folder} is not."
        )
    rows = []
    for loss, seed in product(LOSSES, seeds):
        chosen = replace(recipe, loss=loss, samples=bank.samples[Split.FITTING])
        readouts = fit(bank, recipe=chosen, seed=seed, progress=progress)
        rows.append({"loss": loss, "seed": seed, **_errors(reference, readouts)})
    return {"rows": rows}


def _errors(reference: Reference, readouts: Any) -> dict[str, Any]:
    judged = reference.judge(readouts)
    return {key: judged[key] for key in _KEPT}
