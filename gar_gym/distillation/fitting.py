"""From a bank to readouts, without the teacher."""

from __future__ import annotations

from functools import partial
from pathlib import Path

import torch
from jaxtyping import Float, Int
from torch import Tensor

from gar_gym.distillation import paper
from gar_gym.distillation.accuracy import held_out_errors
from gar_gym.distillation.bank import Bank
from gar_gym.distillation.contexts import Split
from gar_gym.distillation.recipes import Recipe, resolve
from gar_gym.distillation.targets import find_coordinates, gather
from gar_gym.readouts import Readouts
from gar_wrappers.layout import ActionLayout, whole_number

MAX_FULL_COORDINATES = 384


@torch.inference_mode(False)
def fit(
    bank: Bank | str | Path,
    *,
    recipe: str | Recipe = "default",
    covariance: str | None = None,
    samples: int | None = None,
    seed: int = 0,
    device: str | torch.device = "cpu",
    progress: bool = True,
) -> Readouts:
    """Fit readouts to a bank. ``GARPolicy(teacher, readouts)`` acts with them; ``save`` writes a policy.

    ``covariance`` and ``samples`` override the recipe's. The result is on the CPU.
    """
    bank = bank if isinstance(bank, Bank) else Bank(bank)
    recipe, seed = (
        resolve(recipe, covariance=covariance, samples=samples),
        whole_number("seed", seed, minimum=0),
    )
    require_tractable(recipe, bank.layout)
    if bank.samples < recipe.samples:
        raise ValueError(
            f"The {recipe.name} recipe needs {recipe.samples} samples a context, and the bank at {bank.folder} "
            f"has {bank.samples}. Collect with that recipe, or fit with samples={bank.samples}."
        )
    coordinates = find_coordinates(bank)
    data = gather(
        bank, partial(paper.summarize, coordinates=coordinates, recipe=recipe), torch.device(device)
    )
    fitting, tuning = ((data["split"] == split).nonzero()[:, 0] for split in (Split.FITTING, Split.TUNING))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(paper.SEED + seed)
        noise, width = next(iter(bank)).noise, data["features"].shape[-1]
        readouts = Readouts(coordinates, noise, bank.teacher, "paper", width, recipe.covariance).to(device)
    _standardize(readouts, data["features"], fitting)
    report = paper.train(readouts.network, coordinates, data, fitting, tuning, recipe, seed, progress)
    readouts.requires_grad_(False).cpu()
    readouts.summary = {
        "recipe": recipe.name,
        "seed": seed,
        "fitting_contexts": len(fitting),
        "teacher_samples": len(bank) * recipe.samples,
        "held_out": held_out_errors(readouts, bank),
        "optimization": report,
    }
    return readouts


def require_tractable(recipe: Recipe, layout: ActionLayout) -> None:
    size = layout.execute * (layout.dim - len(layout.commands))
    if recipe.covariance == "full" and size > MAX_FULL_COORDINATES:
        raise ValueError(
            f"Full covariance is limited to {MAX_FULL_COORDINATES} executed continuous coordinates, and this "
            f"layout has {size}. Choose another covariance."
        )


def _standardize(
    readouts: Readouts, features: Float[Tensor, "contexts execute features"], fitting: Int[Tensor, " fitting"]
) -> None:
    """Take the readouts' feature statistics from the fitting rows, and apply them in place."""
    parts = fitting.split(256)
    mean = torch.stack([features[rows].double().sum(0) for rows in parts]).sum(0) / len(fitting)
    features -= readouts.feature_mean.copy_(mean)
    spread = (
        torch.stack([features[rows].square().mean(1).sum(0) for rows in parts]).sum(0) / len(fitting)
    ).sqrt()
    # A feature that barely varies here may still move at other states, so it is not magnified.
    varies = spread > 1e-6 * mean.abs().amax(0)
    floor = 0.1 * spread[varies].median() if varies.any() else 1.0
    features *= readouts.feature_gain.copy_(varies / spread.clamp_min(floor))
