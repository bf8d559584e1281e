"""Success rates with intervals, and latency."""

from gar_gym.evaluation.comparison import compare, evaluate
from gar_gym.evaluation.intervals import Interval, success_difference
from gar_gym.evaluation.latency import measure_latency
from gar_gym.evaluation.scores import Evaluation
from gar_gym.policies.controls import CONTROLS, control
from gar_wrappers.suites import Task, suite

__all__ = [
    "CONTROLS",
    "Evaluation",
    "Interval",
    "Task",
    "compare",
    "control",
    "evaluate",
    "measure_latency",
    "success_difference",
    "suite",
]
