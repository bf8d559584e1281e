"""The settings of collection and fitting."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from gar_gym.distillation.contexts import Split
from gar_gym.distillation.heads import HEADS, Head
from gar_gym.distillation.optimization import Schedule
from gar_gym.readouts.readouts import NETWORKS
from gar_wrappers.layout import ActionLayout, whole_number

MAX_FULL_COORDINATES = 384
DEFAULT_COMPONENTS, MAX_COMPONENTS = 64, 1024
_FEWEST_HELD_OUT, _MOST_EVALUATION = 30, 300
# A budget is for samplers of up to so many passes. Dearer ones get as many passes in all.
BUDGET_PASSES, _SMALLEST_BUDGET = 20, 12_000


@dataclass(frozen=True)
class Recipe:
    """Use ``dataclasses.replace`` on one of ``RECIPES`` to make your own.

    Attributes:
        network: ``"paper"`` or ``"residual"``. It also decides how contexts and noise are drawn.
        contexts: The most fitting contexts, as far as ``budget`` goes. Held-out contexts come on top.
        samples: Teacher chunks at a context. There are fewer where ``budget`` calls for that.
        budget: The most teacher chunks in all, if there is a limit.
        probe_time: How far from the noise the one pass is made, rounded to one of the teacher's steps.
            By default a flow has its head's, and for any other teacher held-out error chooses.
        components: How many fixed noises; 1 for a single Gaussian. None gives 64, or a single Gaussian if
            they come no nearer to held-out samples than its mean does.
        passes: How many times a mixture runs the teacher's network at a decision, 1 or 2.
        control_variate, command_chain: Parts of the residual readouts' fit, which an ablation turns off.
        rounds: How many times the student is rolled out, given an environment.
        loss: For the paper's diagonal readouts, also ``"variance Huber"``, ``"log MSE"`` or ``"log Huber"``.
        schedule: How the network is optimised.
    """

    name: str
    network: str
    contexts: int
    samples: int
    covariance: str
    schedule: Schedule
    budget: int | None = None
    probe_time: float | None = None
    rounds: int = 3
    loss: str = "original"
    control_variate: bool = True
    command_chain: bool = True
    components: int | None = 1
    passes: int = 1

    def __post_init__(self) -> None:
        for name, minimum in (("contexts", 1), ("samples", 2), ("rounds", 1), ("passes", 1)):
            object.__setattr__(self, name, whole_number(name, getattr(self, name), minimum))
        if self.probe_time is not None and not 0 <= self.probe_time <= 1:
            raise ValueError(f"probe_time must lie from 0 at the noise to 1, got {self.probe_time}.")
        self._require_sound_mixture()
        choices = NETWORKS[self.network].COVARIANCES
        if self.covariance not in choices:
            raise ValueError(
                f"The {self.name} recipe has no covariance {self.covariance!r}. "
                f"Choose from: {', '.join(choices)}."
            )

    def _require_sound_mixture(self) -> None:
        if self.components is not None:
            object.__setattr__(self, "components", count := whole_number("components", self.components))
            if count > MAX_COMPONENTS:
                raise ValueError(f"components must be at most {MAX_COMPONENTS:,}, got {count:,}.")
        if self.passes > 2:
            raise ValueError(f"passes must be 1 or 2, got {self.passes}.")
        if not self.head.mixes and (self.components not in (1, None) or self.passes > 1):
            raise ValueError(
                f"The {self.name} recipe is one Gaussian in one pass; a mixture needs the default."
            )
        if self.components == 1 and self.passes > 1:
            raise ValueError(
                "passes=2 refines the components of a mixture, so it cannot go with components=1."
            )
        if not self.head.mixes:
            object.__setattr__(self, "components", 1)

    @property
    def cool_samples(self) -> int:
        """How many more samples a fitting context gets, from less noise than the teacher's."""
        return int(self.components != 1)

    @property
    def head(self) -> Head:
        return HEADS[self.network]

    @property
    def noise_scheme(self) -> str:
        """Antithetic draws come in pairs ``ε, -ε``: the first half of the samples, then the second."""
        return "antithetic" if self.head.antithetic else "independent"

    @property
    def context_limits(self) -> dict[Split, int]:
        """The most contexts of each split."""
        if not self.budget:
            held_out = max(self.contexts // 10, _FEWEST_HELD_OUT)
            return {Split.FITTING: self.contexts, Split.TUNING: held_out, Split.EVALUATION: held_out}
        # Evaluation contexts take the full number of samples, so there are few. The others need a pair.
        wanted = min(max(self.contexts // 80, _FEWEST_HELD_OUT), _MOST_EVALUATION)
        evaluation = max(min(wanted, self.budget // (4 * self.samples)), 1)
        pairs = (self.budget - evaluation * self.samples) // 2
        tuning = max(min(max(self.contexts // 10, _FEWEST_HELD_OUT), pairs // 11), 1)
        fitting = max(min(self.contexts, 2 * (pairs - tuning) // (2 + self.cool_samples)), 1)
        return {Split.FITTING: fitting, Split.TUNING: tuning, Split.EVALUATION: evaluation}

    def samples_for(self, counts: dict[Split, int]) -> dict[Split, int]:
        """How many samples the contexts of each split get, given how many contexts there are."""
        step = 2 if self.head.antithetic else 1
        full = learning = self.samples // step * step
        if self.budget:
            spare = self.budget - full * counts[Split.EVALUATION] - self.cool_samples * counts[Split.FITTING]
            learning = min(full, spare // (counts[Split.FITTING] + counts[Split.TUNING]) // step * step)
            if learning < 2:
                raise ValueError(
                    f"{sum(counts.values()):,} contexts need more than the budget of {self.budget:,} teacher "
                    "samples. Raise samples=, which raises the budget with it, or the recipe's budget."
                )
        return {Split.FITTING: learning, Split.TUNING: learning, Split.EVALUATION: full}

    def require_tractable(self, layout: ActionLayout) -> None:
        """Refuse a dense covariance over more coordinates than can be fitted."""
        size = layout.execute * (layout.dim - len(layout.commands))
        if self.covariance in self.head.dense and size > MAX_FULL_COORDINATES:
            raise ValueError(
                f"The {self.name} recipe's {self.covariance} covariance is limited to {MAX_FULL_COORDINATES} "
                f"executed continuous coordinates, and this layout has {size}. Choose another covariance."
            )


RECIPES = {
    "default": Recipe(
        "default",
        "residual",
        contexts=24_000,
        samples=30,
        covariance="markov",
        budget=192_000,
        components=None,
        schedule=Schedule(
            learning_rate=2e-3,
            weight_decay=0.5,
            batch_size=128,
            evaluate_every=200,
            hold=0,
            patience=3,
            min_learning_rate=6e-4,
            final_patience=2,
            max_updates=12_000,
            tolerance=3e-4,
            average=0.998,
        ),
    ),
    "paper": Recipe("paper", "paper", contexts=6000, samples=384, covariance="diagonal", schedule=Schedule()),
}


def resolve(recipe: str | Recipe, steps: int = 1, **overrides: Any) -> Recipe:
    """The recipe, with each override that is not None. A named one's budget shrinks for many ``steps``.

    Whoever names a covariance, and no mixture, means a single Gaussian.
    """
    if not isinstance(recipe, Recipe):
        if recipe not in RECIPES:
            raise ValueError(f"Unknown recipe {recipe!r}. Choose from: {', '.join(RECIPES)}.")
        recipe = RECIPES[recipe]
        if recipe.budget and steps > BUDGET_PASSES:
            budget = max(recipe.budget * BUDGET_PASSES // steps, _SMALLEST_BUDGET)
            recipe = replace(recipe, budget=budget, contexts=min(recipe.contexts, budget // 3))
    if recipe.budget and (samples := overrides.get("samples")):  # asking for more raises the limit with it
        overrides["budget"] = (
            recipe.budget * max(whole_number("samples", samples), recipe.samples) // recipe.samples
        )
    overrides = {name: value for name, value in overrides.items() if value is not None}
    if (
        "covariance" in overrides
        and recipe.components is None
        and overrides.get("passes", recipe.passes) == 1
    ):
        overrides.setdefault("components", 1)
    return replace(recipe, **overrides)
