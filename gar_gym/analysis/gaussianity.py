"""How Gaussian a teacher is, and how near a fitted policy's Gaussian is to it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from itertools import islice, product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gar_gym.analysis.groups import ActionGroup, groups_for
from gar_gym.analysis.sampling import Contexts, percentiles
from gar_gym.analysis.sliced import Slicer, colored, fitted, symmetric_root
from gar_gym.distillation import Bank
from gar_gym.distillation.accuracy import hollow
from gar_gym.evaluation.intervals import mean_interval
from gar_gym.policies.controls import FixedCovariancePolicy
from gar_gym.policies.gar import GARPolicy
from gar_gym.teachers import Teacher
from gar_wrappers.layout import whole_number

MIN_SAMPLES = 64
# A context is flagged where the full Gaussian's error is this many times what sampling alone explains.
FLAG_RATIO = 2.5
_MOST_FLAGGED = 0.1


def diagnose(
    teacher: Teacher,
    observations: Any,
    *,
    groups: Sequence[ActionGroup] | None = None,
    contexts: int = 300,
    samples: int = 1024,
    controls: int = 8,
    episodes: Any = None,
    seed: int = 0,
    progress: bool = True,
) -> dict[str, Any]:
    """Fit a Gaussian to half of the teacher's samples at each context, and measure it against the other half.

    It needs no readouts. ``verdict`` is ``"near Gaussian"`` unless over a tenth of the contexts are flagged.
    Each of ``rows`` is a group and a covariance, with the 25th, 50th, 75th and 90th percentiles over contexts
    of ``distance`` (in the group's unit), ``error`` (as a percentage of the commands' size) and ``control``
    (the error that a true Gaussian would show).

    Args:
        groups: Channels that share a unit; ``groups_for`` has the default.
        controls: How many true Gaussians are put through the same procedure at each context.
    """
    half, controls = whole_number("samples", samples, MIN_SAMPLES) // 2, whole_number("controls", controls)
    chosen = Contexts(teacher, observations, contexts, episodes=episodes, seed=seed)
    slicers = _slicers(chosen, groups)
    generator, measured, flagged, hollows = torch.Generator().manual_seed(seed), defaultdict(list), [], []
    for row, batch in chosen.each("Comparing with Gaussians", progress):
        chunks, excess = chosen.decoded(row, batch, 2 * half), False
        for (number, slicer), covariance in product(enumerate(slicers), ("full", "diagonal")):
            points = slicer.group.of(chunks)
            distance, control = _distance_and_control(slicer, points, covariance, controls, generator)
            size = slicer.magnitude(points[half:])
            measured[number, covariance].append((distance, control, size or np.nan))
            excess |= covariance == "full" and distance > FLAG_RATIO * control + 1e-6 * size
        # In many dimensions, slices dilute two modes of one channel; the gap between them still shows.
        is_hollow = any(hollow(slicer.group.of(chunks)[None, :128]).item() for slicer in slicers)
        flagged += [row] * (excess or is_hollow)
        hollows += [row] * is_hollow
    rows = []
    for (number, covariance), values in measured.items():
        distance, control, size = np.transpose(values)
        relative = {"error": 100 * distance / size, "control": 100 * control / size}
        rows.append(
            {
                "group": slicers[number].group.name,
                "unit": slicers[number].group.unit,
                "covariance": covariance,
                "distance": percentiles(distance),
                **{name: percentiles(each) for name, each in relative.items()},
                "contexts": {name: each[size > 0].round(4).tolist() for name, each in relative.items()},
            }
        )
    return {
        "verdict": "not Gaussian" if len(flagged) > _MOST_FLAGGED * len(chosen) else "near Gaussian",
        "contexts": len(chosen),
        "samples": 2 * half,
        "flagged": flagged,
        "hollow": hollows,
        "groups": [asdict(slicer.group) for slicer in slicers],
        "rows": rows,
    }


def covariance_fit(
    policy: GARPolicy,
    observations: Any,
    *,
    bank: Bank | None = None,
    groups: Sequence[ActionGroup] | None = None,
    contexts: int = 143,
    samples: int = 512,
    episodes: Any = None,
    seed: int = 0,
    progress: bool = True,
) -> dict[str, Any]:
    """The mean sliced distance to the teacher's samples, of GAR and of its fixed-covariance control.

    Each of ``rows`` is a group, with the ``reduction`` (fixed less GAR) and its paired interval.
    With ``bank``, the contexts are those that it held out; otherwise ``observations`` should be held out.
    """
    samples, fixed = whole_number("samples", samples, MIN_SAMPLES), FixedCovariancePolicy(policy)
    chosen = Contexts(policy.teacher, observations, contexts, episodes=episodes, bank=bank, seed=seed)
    slicers, distances = _slicers(chosen, groups), []
    if len(chosen) < 2:
        raise ValueError("An interval over contexts needs at least 2 of them.")
    cells = torch.arange(int(np.prod(policy.layout.shape))).view(policy.layout.shape)
    for row, batch in chosen.each("Comparing covariances", progress):
        chunks, distribution = chosen.decoded(row, batch, samples), fixed.policy.distribution(batch)
        mean = distribution.mean[0].double().cpu()
        for slicer, each in product(slicers, (distribution, fixed.with_fixed_covariance(distribution))):
            index = slicer.group.of(cells)
            covariance = each.motion_covariance().reshape(cells.numel(), -1).double().cpu()[index][:, index]
            distances.append(
                slicer.distance(slicer.group.of(chunks), slicer.group.of(mean), symmetric_root(covariance))
            )
    rows = [
        {
            "group": slicer.group.name,
            "unit": slicer.group.unit,
            "gar": float(gar.mean()),
            "fixed": float(control.mean()),
            "reduction": mean_interval(control - gar)._asdict(),
        }
        for slicer, (gar, control) in zip(
            slicers, np.reshape(distances, (-1, len(slicers), 2)).transpose(1, 2, 0), strict=True
        )
    ]
    return {"contexts": len(chosen), "held_out": chosen.held_out, "samples": samples, "rows": rows}


def _slicers(contexts: Contexts, groups: Sequence[ActionGroup] | None) -> list[Slicer]:
    layout, few = contexts.teacher.layout, islice(contexts.each("", progress=False), 8)
    groups = groups_for(layout, groups, torch.cat([contexts.decoded(*each, 2) for each in few]))
    return [Slicer(group, layout.execute * len(group.channels), contexts.seed) for group in groups]


def _distance_and_control(
    slicer: Slicer, points: Tensor, covariance: str, controls: int, generator: torch.Generator
) -> tuple[float, float]:
    def split_distance(samples: Tensor) -> float:
        first, second = samples.chunk(2)
        return slicer.distance(second, *fitted(first, covariance))

    mean, root = fitted(points[: len(points) // 2], covariance)
    draws = (
        torch.randn(len(points), root.shape[-1], generator=generator, dtype=torch.float32)
        for _ in range(controls)
    )
    return split_distance(points), float(
        np.mean([split_distance(mean + colored(z, root.float())) for z in draws])
    )
