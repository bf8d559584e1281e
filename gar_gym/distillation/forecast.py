"""Saying how long a collection will take, before it begins."""

from __future__ import annotations

import sys
import time

import torch

from gar_gym.teachers import Teacher
from gar_gym.teachers.observations import Batch, batch_size

LONG_SECONDS = 30


def expected_seconds(teacher: Teacher, batch: Batch, contexts: int, samples: int, max_rows: int) -> float:
    """From encoding this batch, and one pass of ``max_rows`` chunks."""
    draws = max(max_rows // batch_size(batch), 1)
    began = time.perf_counter()
    condition = teacher.condition(batch)
    encoded = time.perf_counter()
    teacher.field(batch, torch.zeros(batch_size(batch), draws, *teacher.x_shape), 0.0, condition)
    per_pass = (time.perf_counter() - encoded) / draws
    return (contexts * (encoded - began) + samples * teacher.sampler.passes * per_pass) / batch_size(batch)


def announce(seconds: float, samples: int, passes: int) -> None:
    if seconds >= LONG_SECONDS:
        minutes = seconds / 60
        span = f"{minutes / 60:.1f} hours" if minutes > 120 else f"{max(round(minutes), 1)} min"
        print(f"{samples:,} samples of {passes} passes each should take about {span}.", file=sys.stderr)
