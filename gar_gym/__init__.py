"""Gaussian Action Readouts: one-pass policies with exact likelihoods, distilled from flow policies."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gar_gym.cluster import Cluster as Cluster
    from gar_gym.datasets import read_demonstrations as read_demonstrations
    from gar_gym.distillation import Bank as Bank
    from gar_gym.distillation import collect as collect
    from gar_gym.distillation import distill as distill
    from gar_gym.distillation import fit as fit
    from gar_gym.evaluation import evaluate as evaluate
    from gar_gym.policy import GARPolicy as GARPolicy
    from gar_gym.policy import OneStepPolicy as OneStepPolicy
    from gar_gym.policy import TeacherPolicy as TeacherPolicy
    from gar_gym.teachers import FlowTeacher as FlowTeacher
    from gar_gym.teachers import load_teacher as load_teacher
    from gar_gym.teachers import verify as verify
    from gar_wrappers import ActionLayout as ActionLayout
    from gar_wrappers import Command as Command
    from gar_wrappers import History as History

# Imported on first use, so that `gar --help` and simulator workers do not wait for torch.
_HOMES = {
    "ActionLayout": "gar_wrappers",
    "Bank": "gar_gym.distillation",
    "Cluster": "gar_gym.cluster",
    "Command": "gar_wrappers",
    "FlowTeacher": "gar_gym.teachers",
    "GARPolicy": "gar_gym.policy",
    "History": "gar_wrappers",
    "OneStepPolicy": "gar_gym.policy",
    "TeacherPolicy": "gar_gym.policy",
    "collect": "gar_gym.distillation",
    "distill": "gar_gym.distillation",
    "evaluate": "gar_gym.evaluation",
    "fit": "gar_gym.distillation",
    "load_teacher": "gar_gym.teachers",
    "read_demonstrations": "gar_gym.datasets",
    "verify": "gar_gym.teachers",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'gar_gym' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
