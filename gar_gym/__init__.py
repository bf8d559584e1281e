"""Gaussian Action Readouts: one-pass policies with exact likelihoods, distilled from generative policies."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gar_gym.datasets import read_demonstrations as read_demonstrations
    from gar_gym.distillation import Bank as Bank
    from gar_gym.distillation import collect as collect
    from gar_gym.distillation import distill as distill
    from gar_gym.distillation import fit as fit
    from gar_gym.evaluation import evaluate as evaluate
    from gar_gym.policies import OneStepPolicy as OneStepPolicy
    from gar_gym.policies import TeacherPolicy as TeacherPolicy
    from gar_gym.policies.gar import GARPolicy as GARPolicy
    from gar_gym.support.cluster import Cluster as Cluster
    from gar_gym.teachers import DiffusionTeacher as DiffusionTeacher
    from gar_gym.teachers import FlowTeacher as FlowTeacher
    from gar_gym.teachers import Sampler as Sampler
    from gar_gym.teachers import Teacher as Teacher
    from gar_gym.teachers import load_teacher as load_teacher
    from gar_gym.teachers import verify as verify
    from gar_wrappers import ActionLayout as ActionLayout
    from gar_wrappers import Command as Command
    from gar_wrappers import History as History

# Imported on first use, so that `gar --help` and simulator workers do not wait for torch.
_HOMES = {
    "ActionLayout": "gar_wrappers",
    "Bank": "gar_gym.distillation",
    "Cluster": "gar_gym.support.cluster",
    "Command": "gar_wrappers",
    "DiffusionTeacher": "gar_gym.teachers",
    "FlowTeacher": "gar_gym.teachers",
    "GARPolicy": "gar_gym.policies",
    "History": "gar_wrappers",
    "OneStepPolicy": "gar_gym.policies",
    "Sampler": "gar_gym.teachers",
    "Teacher": "gar_gym.teachers",
    "TeacherPolicy": "gar_gym.policies",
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
