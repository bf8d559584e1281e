"""Success rates with intervals, and latency."""

from gar_gym.evaluation.comparison import Evaluation, compare, evaluate
from gar_gym.evaluation.intervals import Interval, success_difference
from gar_gym.evaluation.latency import measure_latency

__all__ = ["Evaluation", "Interval", "compare", "evaluate", "measure_latency", "success_difference"]
