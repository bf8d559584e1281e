"""Telling one teacher from another: by its weights and settings, and by what it does."""

from __future__ import annotations

import json
import math
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import asdict
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gar_gym.support.arrays import digest
from gar_gym.teachers import format_1, probes
from gar_gym.teachers.inspection import arithmetic
from gar_gym.teachers.observations import take
from gar_gym.teachers.responses import responses
from gar_gym.teachers.teacher import Teacher
from gar_wrappers import identity
from gar_wrappers.contents import content_hash, reachable, strings_in
from gar_wrappers.nests import leaves, map_leaves

_ACTIONS = "its actions on test inputs"
_FEWEST_PROBES, _MOST_PROBES, _MOST_TEXTS = 2, 33, 64
# A large model, or large pictures, get fewer probes: so many weights, or numbers, over all of them.
_WEIGHT_BUDGET, _INPUT_BUDGET = 1_400_000_000, 4_000_000


def fingerprint(teacher: Teacher) -> dict[str, Any]:
    """What readouts depend on, as JSON. Its keys are worded for an error message."""
    device, autocasts = arithmetic(teacher)
    with torch.autocast(device, enabled=False) if autocasts else nullcontext():  # that is the caller's
        behaviour, model = {**_behaviour(teacher), **format_1.responses(teacher)}, teacher.model
    path = next((name for name, module in model.named_modules() if module is teacher.tap.projection), "")
    fixed = [teacher.scale, teacher.offset] if isinstance(teacher.offset, Tensor) else [teacher.scale]
    layout = asdict(teacher.layout)
    return {
        "weights": _weights(model),
        "weights outside the model": _outside_weights(teacher),
        "normalisation (scale, offset)": digest(fixed),
        **({"normalisation (statistics)": digest(teacher.statistics)} if teacher.statistics else {}),
        "projection": path.replace("_orig_mod.", ""),  # torch.compile's prefix
        "feature_axes": teacher.tap.axes,
        "sampler": "custom",
        **json.loads(json.dumps(teacher.sampler.identity())),
        "noise_dim": teacher.x_shape[1],
        "history": teacher.history and asdict(teacher.history),
        "layout": {**layout, "commands": list(layout["commands"])},
        **behaviour,
    }


def require_same_teacher(teacher: Teacher, recorded: Mapping[str, Any]) -> dict[str, Any]:
    """Refuse a teacher that is not the ``recorded`` one. Returns that record, with what format 1 left out."""
    current = fingerprint(teacher)
    if _ACTIONS not in recorded and (moved := format_1.moved_thresholds(recorded["layout"], teacher.layout)):
        warnings.warn(
            f"This policy's commands at {moved} were fitted to a threshold of 0, gar-gym 0.2's default, "
            "and it acts as it did there. If the teacher outputs off and on themselves, distil it again.",
            stacklevel=2,
        )
        recorded = {**recorded, "layout": current["layout"]}
    if changed := identity.differences(recorded, current):
        raise ValueError(
            f"These readouts were fitted to another teacher: this one differs in {', '.join(changed)}. "
            "Restore or load their own teacher, in the same dtype, or distil this one."
        )
    return {**current, **recorded}


def contents(teacher: Teacher) -> tuple[str, str]:
    """Its weights and code, which show a change without running it. Not every change moves an action."""
    return _weights(teacher.model), repr(_code(teacher))


def probe_count(teacher: Teacher) -> int:
    """How many observations a check of this teacher can afford."""
    weights = sum(parameter.numel() for parameter in teacher.model.parameters())
    weights *= max(teacher.sampler.passes // 10, 1)
    inputs = sum(math.prod(part.shape or ()) for part in leaves(teacher.reader.space))
    return max(min(_MOST_PROBES, _WEIGHT_BUDGET // max(weights, 1), _INPUT_BUDGET // inputs), _FEWEST_PROBES)


def _weights(model: nn.Module) -> str:
    return digest(value for value in model.state_dict().values() if isinstance(value, Tensor))


def _outside_weights(teacher: Teacher) -> dict[str, list[str]]:
    """By class and size, since such modules have no names."""
    own, found = set(map(id, teacher.model.state_dict(keep_vars=True).values())), defaultdict(list)
    for module in teacher.inspection.used if teacher.inspection else ():
        saved = module.state_dict(keep_vars=True).values()
        if tensors := [each for each in saved if isinstance(each, Tensor) and id(each) not in own]:
            found[f"{type(module).__name__} of {sum(map(Tensor.numel, tensors))}"].append(digest(tensors))
    return {name: sorted(set(digests)) for name, digests in found.items()}


def _behaviour(teacher: Teacher) -> dict[str, Any]:
    """This shows what the weights cannot: preprocessing, the sampler, and modules outside the model."""
    space, count = teacher.reader.space, probe_count(teacher)
    batch, rows = probes.varied(space, count), None
    if teacher.device.type != "cpu":  # there, an index that is out of range ends the process
        rows = np.flatnonzero([probes.is_mild(row) for row in range(count)])
        responses(teacher, batch, rows[:1])
        rows = None if teacher.inspection and not teacher.inspection.indexes_by_floats else rows
    found = {_ACTIONS: responses(teacher, batch, rows)}
    if _is_bounded(space) and (count == _MOST_PROBES or not any(found[_ACTIONS]["measured"])):
        # Keyed by the bounds, so that the same teacher under other bounds is judged without these.
        bounded = probes.varied(space, count // 2, within_bounds=True)
        key = digest(torch.from_numpy(part) for part in leaves(bounded) if isinstance(part, np.ndarray))
        found[f"its actions within its bounds ({key[:8]})"] = responses(
            teacher, bounded, rows if rows is None else rows[rows < count // 2]
        )
    accepts = any(any(each["measured"]) for each in found.values())
    if count == _MOST_PROBES or not accepts:
        found["its actions for the instructions that it knows"] = _known_instructions(teacher, count)
    # A model that rejects every made-up observation can only be known by its code.
    code = {} if accepts else {f"its code, in Python 3.{sys.version_info.minor}": _code(teacher)}
    return {**found, "whether it accepts test inputs": accepts, **code}


def _known_instructions(teacher: Teacher, rows: int) -> dict[str, Any]:
    """A table of tasks answers only its own strings, so those within the teacher's reach are tried."""
    mild = probes.varied(teacher.reader.space, 2)
    if not any(isinstance(part, list) for part in leaves(mild)):
        return {}
    held = (each for _, each in _reachable(teacher) if not isinstance(each, nn.Module))
    if not (texts := list(dict.fromkeys(text for each in held for text in strings_in(each)))[:_MOST_TEXTS]):
        return {}
    batch = map_leaves(
        lambda part: texts if isinstance(part, list) else part, take(mild, np.ones(len(texts), int))
    )
    found: dict[str, Any] = {}
    for part in np.array_split(np.arange(len(texts)), math.ceil(len(texts) / rows)):
        measured = responses(teacher, batch, part, same_noise=True)["measured"]
        found |= {content_hash([texts[row]]): {"measured": measured[2 * row : 2 * row + 2]} for row in part}
    return {key: each for key, each in found.items() if any(each["measured"])}


def _is_bounded(space: Any) -> bool:
    return any(
        part.dtype is not None and part.dtype.kind == "f" and (part.bounded_below & part.bounded_above).any()
        for part in leaves(space)
    )


def _reachable(teacher: Teacher) -> Iterator[tuple[str, Any]]:
    """What its functions can reach. Of a module, that is what its author set, and not torch's own records."""

    def is_opaque(each: Any) -> bool:
        return each is teacher or isinstance(each, nn.Module)

    roots = {name: getattr(teacher, name) for name in teacher.FUNCTIONS} | {"class": type(teacher)}
    found = dict(reachable(roots | {"model": teacher.model}, is_opaque))
    yield from found.items()
    modules = {
        id(each): (path, each) for path, each in reversed(found.items()) if isinstance(each, nn.Module)
    }
    settings = {
        f"{name}.{key}": part
        for path, root in modules.values()
        for name, module in root.named_modules(prefix=path)
        for key, part in vars(module).items()
        if not key.startswith("_") and not isinstance(part, int | None)
    }
    yield from reachable(settings, is_opaque)


def _code(teacher: Teacher) -> dict[str, Any]:
    """Its functions and values, by path, so that a cache may fill. Whole numbers may be counters."""
    return {
        path: _weights(each) if isinstance(each, nn.Module) else content_hash(each)
        for path, each in _reachable(teacher)
        if isinstance(each, FunctionType | float | np.ndarray | Tensor | nn.Module)
        and each is not teacher.model
    }
