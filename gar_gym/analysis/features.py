"""How the teacher's features and velocity change with time, at a fixed context and noisy input."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from gar_gym.analysis.sampling import Contexts
from gar_gym.teachers import Teacher
from gar_gym.teachers.features import FeatureTap


def feature_similarity(
    teacher: Teacher,
    observations: Any,
    *,
    times: Sequence[float] = (0.01, 0.1, 0.2, 0.5, 0.8),
    contexts: int = 32,
    draws: int = 3,
    hidden: nn.Module | None = None,
    episodes: Any = None,
    seed: int = 0,
    progress: bool = True,
) -> dict[str, Any]:
    """Compare each time with t = 0, over the flattened executed positions, averaged over contexts and draws.

    Each of ``rows`` has the ``cosine``, the ``centred_cosine`` (after removing the mean over contexts), and
    the ``change`` and ``norm_change`` in percent. A measure that a zero norm leaves undefined is None.

    Args:
        hidden: A module whose input is also compared, such as the head that follows the action transformer.
    """
    if not all(0 < time < 1 for time in times):
        raise ValueError(f"Times must lie between 0 and 1, got {list(times)}.")
    chosen = Contexts(teacher, observations, contexts, episodes=episodes, seed=seed)
    noises = torch.randn(
        draws, *teacher.x_shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32
    )
    taps = {"features": teacher.tap} | (
        {"hidden": FeatureTap(hidden, None, teacher.layout)} if hidden else {}
    )
    output, layout = "velocity" if teacher.sampler.is_flow else "predicted move", teacher.layout
    seen: dict[str, list[Tensor]] = {name: [] for name in (*taps, output)}
    for _, batch in chosen.each("Reading features", progress):
        condition = teacher.condition(batch)
        for time in (0.0, *times):
            for noise in noises:
                for name, tap in taps.items():
                    with teacher.frozen():
                        features, velocity = tap.during(
                            partial(teacher.field, batch, noise[None, None], time, condition)
                        )
                    seen[name].append(features.flatten().cpu())
                executed = velocity[0, 0, layout.executed_steps(layout.horizon), : layout.dim]
                seen[output].append(executed.flatten().cpu())
    rows = []
    for name, vectors in seen.items():
        start, *later = torch.stack(vectors).view(len(chosen), 1 + len(times), draws, -1).double().unbind(1)
        rows += [
            {"of": name, "t": time, **_compare(start, each)} for time, each in zip(times, later, strict=True)
        ]
    return {"contexts": len(chosen), "draws": draws, "rows": rows}


def _compare(start: Float[Tensor, "contexts draws size"], later: Tensor) -> dict[str, float | None]:
    def cosine(first: Tensor, second: Tensor) -> Tensor:
        return (first * second).sum(-1) / (first.norm(dim=-1) * second.norm(dim=-1))

    size = start.norm(dim=-1)
    measures = {
        "cosine": cosine(start, later),
        "centred_cosine": cosine(start - start.mean(0), later - later.mean(0)),
        "change": 100 * (later - start).norm(dim=-1) / size,
        "norm_change": 100 * (later.norm(dim=-1) / size - 1),
    }
    return {
        name: each[each.isfinite()].mean().item() if each.isfinite().any() else None
        for name, each in measures.items()
    }
