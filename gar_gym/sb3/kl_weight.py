"""The weight of the KL term."""

from __future__ import annotations

import math
from typing import Any

# A KL beyond this factor of its target changes the weight by the same factor.
_BAND, _LEAST, _MOST = 1.5, 1e-6, 1e3


def require_weight(kl_coef: Any, kl_target: float | None) -> None:
    if not callable(kl_coef) and not 0 <= kl_coef < math.inf:
        raise ValueError(f"kl_coef must be at least 0, got {kl_coef}.")
    if kl_target is not None and (callable(kl_coef) or not kl_coef or not kl_target > 0):
        raise ValueError("kl_target must be positive, and needs a positive number as the first kl_coef.")


def adapted(weight: float, kl: float, target: float) -> float:
    if kl > target * _BAND:
        return min(weight * _BAND, _MOST)
    return max(weight / _BAND, _LEAST) if kl < target / _BAND else weight
