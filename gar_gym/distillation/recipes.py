"""The settings of collection and fitting."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from gar_gym.distillation.optimization import Schedule
from gar_gym.readouts.readouts import NETWORKS
from gar_wrappers.layout import whole_number


@dataclass(frozen=True)
class Recipe:
    """Use ``dataclasses.replace`` on one of ``RECIPES`` to make your own.

    Attributes:
        contexts: The most fitting contexts. A tenth as many are added for tuning, and again for evaluation.
        samples: Teacher chunks at each context.
        schedule: How the covariance readout is optimised.
    """

    name: str
    contexts: int = 6000
    samples: int = 384
    covariance: str = "diagonal"
    schedule: Schedule = field(default_factory=Schedule)

    def __post_init__(self) -> None:
        object.__setattr__(self, "contexts", whole_number("contexts", self.contexts))
        object.__setattr__(self, "samples", whole_number("samples", self.samples, minimum=2))
        choices = NETWORKS["paper"].COVARIANCES
        if self.covariance not in choices:
            raise ValueError(f"Unknown covariance {self.covariance!r}. Choose from: {', '.join(choices)}.")


RECIPES = {
    "paper": Recipe("paper"),
    "default": Recipe("default", schedule=Schedule(evaluate_every=100, hold=1200, max_updates=6000)),
}


def resolve(recipe: str | Recipe, **overrides: Any) -> Recipe:
    """The named recipe, with each override that is not None."""
    if not isinstance(recipe, Recipe):
        if recipe not in RECIPES:
            raise ValueError(f"Unknown recipe {recipe!r}. Choose from: {', '.join(RECIPES)}.")
        recipe = RECIPES[recipe]
    return replace(recipe, **{name: value for name, value in overrides.items() if value is not None})
