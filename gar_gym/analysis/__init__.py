"""The paper's analyses, for any teacher. Each returns JSON, which ``gar report`` draws."""

from gar_gym.analysis.diversity import entropy_difference, movement_order, order_diversity
from gar_gym.analysis.features import feature_similarity
from gar_gym.analysis.gaussianity import covariance_fit, diagnose
from gar_gym.analysis.groups import ActionGroup
from gar_gym.analysis.identities import field_covariance, field_mean, field_variance, flow_identities
from gar_gym.analysis.moments import moment_recovery, teacher_reference
from gar_gym.analysis.sweeps import loss_ablation, sweep

__all__ = [
    "ActionGroup",
    "covariance_fit",
    "diagnose",
    "entropy_difference",
    "feature_similarity",
    "field_covariance",
    "field_mean",
    "field_variance",
    "flow_identities",
    "loss_ablation",
    "moment_recovery",
    "movement_order",
    "order_diversity",
    "sweep",
    "teacher_reference",
]
