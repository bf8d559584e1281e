"""Each interface's latency against a teacher's own sampler: ``python -m benchmarks.latency``."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import rich
import torch
import tyro

from benchmarks.tasks import TASKS
from gar_gym import distill
from gar_gym.cli.tables import table
from gar_gym.distillation import RECIPES
from gar_gym.distillation.optimization import Schedule
from gar_gym.evaluation import measure_latency
from gar_gym.teachers import FlowTransformer

# Latency depends on the readouts' shapes, not on how well they were fitted.
BRIEF = {"samples": 4, "schedule": Schedule(evaluate_every=10, max_updates=10)}


@torch.no_grad()
def own_sampler(model: FlowTransformer, observations: np.ndarray) -> np.ndarray:
    """The bare Euler loop that a model would ship with: no checks, and no thresholds."""
    device, layout, steps = model.action_scale.device, model.config.layout, model.config.num_steps
    condition = model.encode(torch.as_tensor(observations, device=device))
    x = torch.randn(len(observations), layout.horizon, layout.dim, device=device)
    for step in range(steps):
        x = x + model.velocity(condition, x, torch.full((len(x),), step / steps, device=device)) / steps
    return (model.action_offset + model.action_scale * x[:, : layout.execute]).cpu().numpy()


def speed_ups(model: FlowTransformer, contexts: np.ndarray, batch: int, repeats: int) -> dict[str, str]:
    teacher, observations = model.teacher(), contexts[:batch]
    diagonal, full, default = (
        distill(teacher, contexts, recipe=replace(RECIPES[name], **BRIEF), covariance=kind, progress=False)
        for name, kind in (("paper", "diagonal"), ("paper", "full"), ("default", "markov"))
    )
    chunk, actor = default.act(observations), default.stepwise()
    calls = {
        "act, raw one-step": diagonal.one_step().act,
        "act, paper diagonal": diagonal.act,
        "act, paper full": full.act,
        "act, default": default.act,
        "act, default, mode": lambda batch: default.act(batch, deterministic=True),
        "distribution": lambda batch: default.distribution(batch).gaussian.loc.cpu(),
        "log_prob": lambda batch: default.log_prob(batch, chunk).cpu(),
        "stepwise, a chunk": lambda batch: [actor.act(batch) for _ in range(teacher.layout.execute)],
    }
    column = {}
    for name, call in calls.items():  # in pairs, as a controller runs one policy and not eight
        ms = measure_latency(
            {"own": lambda batch: own_sampler(model, batch), name: call}, [observations], repeats
        )
        column |= {"own sampler, ms": f"{ms['own']:.2f}", name: f"{ms['own'] / ms[name]:.1f}x"}
    return column


def main(device: str = "cpu", repeats: int = 200) -> None:
    """The trained Lift teacher (64 × 3), and the same design wider and deeper, with random weights."""
    lift = TASKS["lift"].teacher().model
    larger = [
        FlowTransformer(replace(lift.config, width=w, depth=d)).eval() for w, d in ((128, 6), (512, 12))
    ]
    contexts, columns = np.random.default_rng(0).normal(size=(64, 19)).astype(np.float32), {}
    for model, batch in ((lift, 1), (lift, 64), (larger[0], 1), (larger[0], 64), (larger[1], 1)):
        name = f"{model.config.width} × {model.config.depth}, batch {batch}"
        cost = max(model.config.width**2 * model.config.depth * batch // 400_000, 1) if device == "cpu" else 1
        columns[name] = speed_ups(model.to(device), contexts, batch, max(repeats // cost, 10))
    rows = [[call, *(column[call] for column in columns.values())] for call in next(iter(columns.values()))]
    rich.print(table(f"Speed-up over five Euler steps, on {device}", ["width × depth", *columns], rows))


if __name__ == "__main__":
    tyro.cli(main)
