"""Saying how long a collection will take, before it begins."""

from __future__ import annotations

import sys
import time

import numpy as np
import torch

from gar_gym.teachers import Teacher
from gar_gym.teachers.inspection import inspect
from gar_gym.teachers.observations import Batch, batch_size, take

LONG_SECONDS = 30


def forecast(teacher: Teacher, batch: Batch, contexts: int, samples: int, max_rows: int) -> None:
    """Print the time, if it is long. It comes from encoding this batch, and one pass of ``max_rows``."""
    inspect(teacher, take(batch, np.arange(1)))
    count, passes = batch_size(batch), teacher.sampler.passes
    x = torch.zeros(count, max(max_rows // count, 1), *teacher.x_shape)
    began = time.perf_counter()
    condition = teacher.condition(batch)
    encoded = time.perf_counter()
    teacher.field(batch, x, 0.0, condition)
    per_pass = (time.perf_counter() - encoded) / x.shape[1]
    if (seconds := (contexts * (encoded - began) + samples * passes * per_pass) / count) >= LONG_SECONDS:
        span = f"{seconds / 3600:.1f} hours" if seconds > 7200 else f"{max(round(seconds / 60), 1)} min"
        print(f"{samples:,} samples of {passes} passes each should take about {span} here.", file=sys.stderr)
