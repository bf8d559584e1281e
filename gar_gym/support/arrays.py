"""Turning whatever users pass into NumPy arrays, and tensors into a hash."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch


def as_numbers(value: Any, name: str) -> np.ndarray:
    """View an array, tensor, list or number as a numeric array; ``name`` is for the error."""
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)
    if isinstance(value, list | tuple) and value and isinstance(value[0], torch.Tensor):
        value = [as_numbers(part, name) for part in value]
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is ragged: its parts differ in shape.") from error
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must be an array of numbers, got {type(value).__name__}: {value!r:.80}")
    return array


def digest(tensors: Iterable[torch.Tensor]) -> str:
    """SHA-256 of the tensors' shapes, types and values."""
    hasher = hashlib.sha256()
    for tensor in tensors:
        hasher.update(f"{tuple(tensor.shape)}{tensor.dtype}".encode())
        flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu").copy_(tensor.detach().flatten())
        hasher.update(flat.view(torch.uint8).numpy().data)
    return hasher.hexdigest()
