"""The two responses by which files of format 1 know their teacher."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from gar_gym.teachers.observations import Batch, to_tensors
from gar_gym.teachers.samplers import FlowSampler
from gar_gym.teachers.teacher import Teacher
from gar_wrappers import ActionLayout
from gar_wrappers.identity import measurement

_PASS = "its response to a test input (encode, velocity)"
_DECODING = "normalisation (offset and decode functions)"
_MOST_STEPS = 10_000  # a damaged file may ask for any number


def responses(teacher: Teacher) -> dict[str, Any]:
    """As ``migrated`` gives them. One that the model rejects is left out."""
    batch, found = _ramp(teacher.reader.space), dict[str, Any]()
    with suppress(Exception):
        found[_DECODING] = _decoding(teacher, batch)
    with suppress(Exception):
        features, one_step = teacher.probe(batch, torch.zeros(teacher.x_shape, dtype=torch.float32))
        outputs = features[..., -teacher.tap.width :], one_step  # the projection's last run alone
        values = torch.cat([output[0].mean(0)[:16] for output in outputs]).nan_to_num().tolist()
        found[_PASS] = {"exact": teacher.is_precise, "values": values}
    return migrated(found)


def migrated(recorded: Mapping[str, Any]) -> dict[str, Any]:
    """A fingerprint of any format, with those responses as measurements."""
    found = {key: value for key, value in recorded.items() if key != _PASS or value}
    if "noise_at" in found and "sampler" not in found:  # then all took equal Euler steps, and had no start
        found = FlowSampler(min(found["num_steps"], _MOST_STEPS)).identity() | found
        found["layout"] = {"start": 0, **found["layout"]}
    if isinstance(means := found.get(_DECODING), list):
        found[_DECODING] = measurement(([mean], 1e-4 * abs(mean) + 1e-7) for mean in means)
    if "values" in (response := found.get(_PASS, {})):
        margin = (0.01 if response["exact"] else 0.1) * float(np.linalg.norm(response["values"]))
        found[_PASS] = measurement([(response["values"], margin)])
    return found


def moved_thresholds(recorded: Mapping[str, Any], layout: ActionLayout) -> list[int]:
    """The commands whose default threshold was 0 and is now their midpoint, if nothing else differs."""
    earlier = ActionLayout.from_dict(recorded)
    if replace(earlier, commands=()) != replace(layout, commands=()) or len(earlier.commands) != len(
        layout.commands
    ):
        return []
    changed = [(old, new) for old, new in zip(earlier.commands, layout.commands, strict=True) if old != new]
    by_default = all(
        not old.threshold and new == type(old)(old.index, None, old.off, old.on) for old, new in changed
    )
    return [old.index for old, _ in changed] if by_default else []


def _decoding(teacher: Teacher, batch: Batch) -> list[float]:
    """The channel means of what ``offset`` and ``decode`` return."""
    outputs, device = [], teacher.device
    with teacher.frozen():
        if callable(teacher.offset):
            outputs.append(torch.as_tensor(teacher.offset(to_tensors(batch, device, torch.float32))))
        if teacher.decode is not None:
            x = torch.linspace(-1.5, 2.5, int(np.prod(teacher.x_shape)), dtype=torch.float32, device=device)
            outputs.append(teacher.decode(x.view(1, *teacher.x_shape), to_tensors(batch, device, x.dtype)))
    means = [torch.atleast_2d(output).float().nan_to_num().flatten(0, -2).mean(0) for output in outputs]
    return [value for mean in means for value in mean.tolist()]


def _ramp(space: gym.Space) -> Batch:
    if isinstance(space, spaces.Dict):
        return {key: _ramp(part) for key, part in space.items()}
    if space.shape is None or space.dtype is None:
        return ["text"]
    ramp = np.linspace(0.1, 0.9, int(np.prod(space.shape))).reshape(1, *space.shape)
    return (255 * ramp if space.dtype == np.uint8 else ramp).astype(
        np.float32 if space.dtype.kind == "f" else space.dtype
    )
