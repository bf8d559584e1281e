"""From banks to readouts, without the teacher."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch

from gar_gym.distillation import paper
from gar_gym.distillation.accuracy import held_out_summary, needs_float64
from gar_gym.distillation.bank import Bank
from gar_gym.distillation.components import add_mixture
from gar_gym.distillation.contexts import Split
from gar_gym.distillation.plausibility import require_plausible_fit
from gar_gym.distillation.recipes import MAX_FULL_COORDINATES, Recipe, resolve
from gar_gym.distillation.regression import standardize
from gar_gym.distillation.targets import Targets, find_coordinates, gather
from gar_gym.distributions import Gaussian
from gar_gym.readouts import Readouts
from gar_gym.support.randomness import PrivateGenerator
from gar_wrappers.identity import differences
from gar_wrappers.layout import whole_number
from gar_wrappers.names import require_known

_PAPER_SEED = 17
_ROWS_FOR_CORRELATIONS = 256


@torch.inference_mode(False)
def fit(
    bank: Bank | str | Path | Sequence[Bank | str | Path],
    *,
    recipe: str | Recipe = "default",
    covariance: str | None = None,
    components: int | None = None,
    samples: int | None = None,
    seed: int = 0,
    device: str | torch.device = "cpu",
    progress: bool = True,
) -> Readouts:
    """Fit readouts to a bank, or to several of one teacher. The result is on the CPU.

    ``GARPolicy(teacher, readouts)`` acts with them, and ``readouts.save`` writes a policy. ``covariance``
    and ``components`` override the recipe's, and ``samples`` how many the Gaussian uses at each context.
    """
    given = [bank] if isinstance(bank, Bank | str | Path) else bank
    banks = [each if isinstance(each, Bank) else Bank(each) for each in given]
    recipe = resolve(recipe, covariance=covariance, components=components, samples=samples)
    seed, device = whole_number("seed", seed, minimum=0), torch.device(device)
    require_known("loss", recipe.loss, paper.LOSSES)
    if recipe.loss != "original" and recipe.loss not in recipe.head.other_losses.get(recipe.covariance, ()):
        raise ValueError(f"The loss {recipe.loss!r} is for the paper recipe's diagonal covariance only.")
    noise = _require_suitable(banks, recipe)
    whole = banks if recipe.components != 1 and _has_passes(banks, recipe) else []
    if samples and recipe.head.antithetic:
        banks = [
            each.subset(each.counts[Split.FITTING], min(samples // 2 * 2, each.samples[Split.FITTING]))
            for each in banks
        ]
    head, coordinates = recipe.head, find_coordinates(banks)
    targets = gather(banks, partial(head.summarize, coordinates=coordinates, recipe=recipe), device)
    architecture = recipe.network, targets.features.shape[-1], recipe.covariance, banks[0].probe_time
    with PrivateGenerator(_PAPER_SEED + seed) as generator:
        readouts = Readouts(coordinates, noise, banks[0].teacher, *architecture).to(device)
    standardize(targets.features, len(targets.fitting), readouts.feature_mean, readouts.feature_gain)
    report = head.train(
        readouts.network, coordinates, targets, recipe, _PAPER_SEED + seed, generator, progress
    )
    factor, contexts = _average_factor(readouts, targets), len(targets.fitting)
    del targets
    readouts.requires_grad_(False).cpu()
    require_plausible_fit(readouts, banks)
    mixed = {"component_fit": add_mixture(readouts, whole, recipe, seed, device, progress)} if whole else {}
    if needs_float64(readouts, whole or banks):
        readouts.double()
    readouts.origin = banks[0].manifest.get("origin")
    summary = {
        "recipe": recipe.name,
        "seed": seed,
        "fitting_contexts": contexts,
        "teacher_samples": sum(each.teacher_samples for each in banks),
        "held_out": held_out_summary(readouts, banks),
        "optimization": report,
        **mixed,
    }
    readouts.record_fit(summary, factor)
    return readouts


def _require_suitable(banks: list[Bank], recipe: Recipe) -> torch.Tensor:
    """Refuse banks that do not suit the recipe or each other, and return their ε★."""
    if not banks:
        raise ValueError("There is no bank to fit to.")
    first = banks[0]
    recipe.require_tractable(first.layout)
    noise = next(first.shards()).noise
    for bank in banks:
        if bank.noise_scheme != recipe.noise_scheme:
            raise ValueError(
                f"The {recipe.name} recipe needs {recipe.noise_scheme} noise, and the bank at "
                f"{bank.folder} has {bank.noise_scheme} noise. Collect and fit with the same recipe."
            )
        if not recipe.head.antithetic and (has := bank.samples[Split.FITTING]) < recipe.samples:
            raise ValueError(
                f"The {recipe.name} recipe needs {recipe.samples} samples a context, and the bank at "
                f"{bank.folder} has {has}. Collect that many, or fit with samples={has}."
            )
    for bank in banks[1:]:
        if bank.probe_time != first.probe_time:
            raise ValueError(
                f"The banks at {first.folder} and {bank.folder} differ in their probe_time, "
                f"{first.probe_time} and {bank.probe_time}. Collect again with probe_time={first.probe_time}."
            )
        same_pass = torch.equal(next(bank.shards()).noise, noise)
        if differences(bank.teacher, first.teacher) or not same_pass:
            raise ValueError(
                f"The banks at {first.folder} and {bank.folder} differ in their teacher or probe."
            )
    return noise


def _has_passes(banks: list[Bank], recipe: Recipe) -> bool:
    """Whether a mixture can be fitted. It refuses banks that cannot give one that was asked for."""
    plans = [bank.pass_plan for bank in banks]
    if plans[0] and plans.count(plans[0]) == len(plans) and len(plans[0].times) >= recipe.passes:
        return True
    if recipe.components or recipe.passes > 1 or any(plan and len(plan.times) > 1 for plan in plans):
        raise ValueError(
            "A mixture needs whole banks that were all collected for one, with the same passes=. Collect "
            "again without components=1, or fit with components=1."
        )
    return False


@torch.no_grad()
def _average_factor(readouts: Readouts, targets: Targets) -> torch.Tensor | None:
    """The Cholesky factor of the fitting contexts' average covariance; correlations from a sample."""
    if not 0 < readouts.coordinates.size <= MAX_FULL_COORDINATES:
        return None

    def gaussian(rows: torch.Tensor) -> Gaussian:
        return readouts.network(targets.features[rows], targets.one_step[rows], readouts.coordinates)[0]

    fitting = targets.fitting
    variance = torch.cat([gaussian(rows).variance() for rows in fitting.split(256)]).double().mean(0)
    factors = (
        gaussian(rows).factor().double()
        for rows in fitting[:: len(fitting) // _ROWS_FOR_CORRELATIONS + 1].split(32)
    )
    covariance = torch.stack([(factor @ factor.mT).sum(0) for factor in factors]).sum(0)
    rescale = (variance / covariance.diagonal()).sqrt()
    return (
        torch.linalg.cholesky(rescale[:, None] * covariance * rescale + 1e-9 * variance.diag()).float().cpu()
    )
