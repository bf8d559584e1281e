"""Success rates with intervals, and latency."""

from gar_gym.evaluation.comparison import compare, evaluate
from gar_gym.evaluation.intervals import Interval, success_difference
from gar_gym.evaluation.latency import measure_latency
from gar_gym.evaluation.scores import Evaluation
from gar_wrappers.suites import Task, suite

__all__ = [
    "Evaluation",
    "Interval",
    "Task",
    "compare",
    "evaluate",
    "measure_latency",
    "success_difference",
    "suite",
]
