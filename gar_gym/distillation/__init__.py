"""Contexts → ``collect`` → bank → ``fit`` → readouts. ``distill`` does it all."""

from gar_gym.distillation.bank import Bank
from gar_gym.distillation.collection import collect
from gar_gym.distillation.fitting import fit
from gar_gym.distillation.pipeline import distill
from gar_gym.distillation.recipes import RECIPES, Recipe

__all__ = ["RECIPES", "Bank", "Recipe", "collect", "distill", "fit"]
