"""Telling one teacher from another."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from gar_gym.teachers.flow import FlowTeacher
from gar_gym.teachers.observations import to_tensors

_RESPONSE = "its response to a test input (encode, velocity)"


def digest(tensors: Iterable[Tensor]) -> str:
    """SHA-256 of the tensors' shapes, types and values."""
    hasher = hashlib.sha256()
    for tensor in tensors:
        hasher.update(f"{tuple(tensor.shape)}{tensor.dtype}".encode())
        hasher.update(
            torch.empty(tensor.numel(), dtype=tensor.dtype)
            .copy_(tensor.detach().flatten())
            .view(torch.uint8)
            .numpy()
            .data
        )
    return hasher.hexdigest()


def fingerprint(teacher: FlowTeacher) -> dict[str, Any]:
    """What readouts depend on, as JSON. Its keys are worded for an error message."""
    model = teacher.model
    path = next((name for name, module in model.named_modules() if module is teacher.tap.projection), "")
    fixed = [teacher.scale, teacher.offset] if isinstance(teacher.offset, Tensor) else [teacher.scale]
    layout = asdict(teacher.layout)
    return {
        "weights": digest(value for value in model.state_dict().values() if isinstance(value, Tensor)),
        "normalisation (scale, offset)": digest(fixed),
        "normalisation (offset and decode functions)": _function_outputs(teacher),
        **({"normalisation (statistics)": digest(teacher.statistics)} if teacher.statistics else {}),
        _RESPONSE: _response(teacher),
        "projection": path.replace("_orig_mod.", ""),  # torch.compile's prefix
        "feature_axes": teacher.tap.axes,
        "num_steps": teacher.num_steps,
        "noise_at": teacher.noise_at,
        "noise_dim": teacher.noise_shape[1],
        "history": teacher.history and asdict(teacher.history),
        "layout": {**layout, "commands": list(layout["commands"])},
    }


def differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """The keys at which two fingerprints differ by more than devices round."""

    def same(key: str, ours: Any, theirs: Any) -> bool:
        if key == _RESPONSE and ours and theirs:
            tolerance = 0.01 if ours["exact"] else 0.1
            ours, theirs = np.array(ours["values"]), np.array(theirs["values"])
            return ours.shape == theirs.shape and bool(
                np.linalg.norm(ours - theirs) <= tolerance * np.linalg.norm(ours)
            )
        if isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
            return np.allclose(ours, theirs, rtol=1e-4, atol=1e-7)
        return key == _RESPONSE or bool(ours == theirs)

    return [key for key, value in first.items() if not same(key, value, second.get(key))]


def require_same_teacher(teacher: FlowTeacher, recorded: Mapping[str, Any]) -> None:
    """Refuse a teacher whose fingerprint is not ``recorded``."""
    changed = differences(fingerprint(teacher), recorded)
    if changed:
        raise ValueError(
            f"These readouts were fitted to another teacher: this one differs in {', '.join(changed)}. "
            "Load their own teacher, in the same dtype, or distil this one."
        )


def _response(teacher: FlowTeacher) -> dict[str, Any] | None:
    """This shows what the weights cannot, such as a normalisation written into ``encode``."""
    try:
        outputs = teacher.probe(
            teacher.reader.read_one(_made_up(teacher.reader.space)), torch.zeros(teacher.noise_shape)
        )
    except Exception:  # a model may well reject a made-up input; real faults show on real ones
        return None
    values = torch.cat([output[0].mean(0)[:16] for output in outputs]).nan_to_num().tolist()
    return {
        "exact": teacher.is_precise,
        "values": [float(f"{value:.4g}") for value in values],
    }


def _function_outputs(teacher: FlowTeacher) -> list[float]:
    """Functions cannot be hashed, so each is known by its channel means on one made-up input."""
    batch, outputs = teacher.reader.read_one(_made_up(teacher.reader.space)), []
    with teacher.frozen():
        if callable(teacher.offset):
            outputs.append(torch.as_tensor(teacher.offset(to_tensors(batch, teacher.device, torch.float32))))
        if teacher.decode is not None:
            x = torch.linspace(-1.5, 2.5, int(np.prod(teacher.noise_shape)), device=teacher.device)
            observations = to_tensors(batch, teacher.device, torch.float32)
            outputs.append(teacher.decode(x.view(1, *teacher.noise_shape), observations))
    means = [torch.atleast_2d(output).float().nan_to_num().flatten(0, -2).mean(0) for output in outputs]
    return [float(f"{value:.6g}") for mean in means for value in mean.tolist()]


def _made_up(space: gym.Space) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _made_up(part) for key, part in space.items()}
    if space.shape is None:
        return "text"
    ramp = np.linspace(0.1, 0.9, int(np.prod(space.shape))).reshape(space.shape)
    return (255 * ramp if space.dtype == np.uint8 else ramp).astype(space.dtype)
