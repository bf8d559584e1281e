"""Rules from observations to chunks: GAR, the teacher's own, and the controls between them."""

from gar_gym.policies.base import BasePolicy
from gar_gym.policies.gar import GARPolicy
from gar_gym.policies.native import OneStepPolicy, TeacherPolicy

__all__ = ["BasePolicy", "GARPolicy", "OneStepPolicy", "TeacherPolicy"]
