"""The paper's timing protocol: from an observation in memory to a decoded action, against two baselines."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import nn

from gar_gym.evaluation.intervals import percentile_interval
from gar_gym.evaluation.latency import time_calls
from gar_gym.policies import GARPolicy, TeacherPolicy
from gar_gym.support.arrays import as_numbers
from gar_gym.teachers import Teacher
from gar_gym.teachers.observations import Batch, batch_size, take, to_tensors

SHIPPED, OPTIMISED = "teacher as shipped", "teacher optimised"
STAGES = "preprocessing", "prefix", "action transformer", "readout"
_FEWEST_FOR_INTERVALS = 15


def as_shipped(teacher: Teacher) -> Callable[[Batch], Any]:
    """Its ``reference``, which is a published model's own inference; or else a loop that checks nothing."""
    (device, dtype), sampler = teacher.placement(), teacher.sampler

    @torch.no_grad()
    def own(batch: Batch) -> list[Any]:
        assert teacher.reference is not None
        rows = np.arange(batch_size(batch))
        parts = [batch] if teacher.own_takes_batches else [take(batch, row) for row in rows[:, None]]
        noise = torch.randn(len(rows) // len(parts), *teacher.own_noise_shape, device=device, dtype=dtype)
        chunks = (teacher.reference(to_tensors(part, device, dtype), noise) for part in parts)
        return [as_numbers(each, "What reference returned") for each in chunks]

    @torch.no_grad()
    def bare(batch: Batch) -> np.ndarray:
        observations, clock = to_tensors(batch, device, dtype), torch.long if sampler.integer_times else dtype
        condition = teacher.encode(observations)
        noise = torch.randn(batch_size(batch), sampler.draws, *teacher.x_shape, device=device, dtype=dtype)
        x = sampler.sample(
            lambda x, t: teacher.network(condition, x, x.new_full((len(x),), t, dtype=clock)), noise
        )
        x = teacher.decode(x, observations) if teacher.decode else x
        (scale, offset), layout = teacher.units(batch), teacher.layout
        return (offset + scale * x[:, layout.executed_steps(x.shape[1]), : layout.dim]).cpu().numpy()

    return bare if teacher.reference is None else own


def speed_ups(
    policy: GARPolicy,
    batches: Sequence[Batch],
    others: Mapping[str, Callable[[Batch], Any]] | None = None,
    compiled: bool = False,
    repeats: int = 192,
    patience: float = 60.0,
) -> list[dict[str, Any]]:
    """A row for each baseline, for ``act`` and for each of ``others``: median ``ms``, and the speed-ups.

    ``TeacherPolicy`` is the optimised teacher: it has every shortcut that GAR has, but for the single pass.
    Intervals are 95%, from resampling whole rounds; there are none from a few rounds, or on a busy machine.
    Put a model of your own in evaluation mode first.
    """
    policies = {OPTIMISED: TeacherPolicy(policy.teacher), "raw one-step": policy.one_step(), "act": policy}
    calls = {name: (each.compile() if compiled else each).act for name, each in policies.items()}
    timings = time_calls(
        {SHIPPED: as_shipped(policy.teacher), **calls, **(others or {})}, batches, repeats, patience
    )
    typical, rounds = timings.typical(), len(timings.elapsed)
    draws = np.random.default_rng(0).integers(rounds, size=(2000, rounds))
    resampled = dict(zip(timings.names, np.median(timings.elapsed[draws], axis=1).T, strict=True))

    def figure(estimate: float, resamples: np.ndarray) -> dict[str, Any]:
        if timings.is_busy or rounds < _FEWEST_FOR_INTERVALS:
            return {"estimate": estimate, "low": None, "high": None}
        return percentile_interval(estimate, resamples)._asdict()

    return [
        {
            "call": name,
            "rounds": rounds,
            "busy": timings.is_busy,
            "ms": figure(ms, resampled[name]),
            **{
                base: figure(typical[base] / ms, resampled[base] / resampled[name])
                for base in (SHIPPED, OPTIMISED)
            },
        }
        for name, ms in typical.items()
    ]


def stages(
    policy: GARPolicy, batches: Sequence[Batch], repeats: int, patience: float
) -> dict[str, dict[str, float]]:
    """Median milliseconds in each of ``STAGES``, uncompiled, for the shipped teacher and for ``act``.

    The prefix starts at the model's first module, and the action transformer at the first of those that only
    the network runs. It ends with the last projection; what follows is the readout, or the teacher's
    decoding. A model that ships without batching is split for one observation.
    """
    teacher, marks = policy.teacher, dict[int, float]()

    def mark(stage: int, again: bool = False) -> None:
        if again or stage not in marks:
            if teacher.device.type == "cuda":
                torch.cuda.synchronize(teacher.device)
            marks[stage] = time.perf_counter()

    def timed(call: Callable[[Batch], Any], spans: list[Any]) -> Callable[[Batch], None]:
        def run(batch: Batch) -> None:
            marks.clear()
            mark(0)
            call(batch)
            mark(4)
            spans.append(np.diff([marks[0], marks.get(1, marks[2]), marks[2], marks[3], marks[4]]))

        return run

    if not teacher.own_takes_batches:  # its stages would interleave
        batches = [take(batch, np.arange(1)) for batch in batches]
    condition = []
    prefix = _leaves_run_by(teacher, lambda: condition.append(teacher.condition(batches[0])))
    step = _leaves_run_by(
        teacher, lambda: teacher.probe(batches[0], policy.readouts.noise, 0.0, condition[0])
    )
    first = next((module for module in step if module not in prefix), teacher.tap.projection)
    calls, spans = (
        {SHIPPED: as_shipped(teacher), "act": policy.act},
        {SHIPPED: list[Any](), "act": list[Any]()},
    )
    with ExitStack() as hooks:
        for module in prefix[:1]:
            hooks.enter_context(module.register_forward_pre_hook(lambda *_: mark(1)))
        hooks.enter_context(first.register_forward_pre_hook(lambda *_: mark(2)))
        hooks.enter_context(teacher.tap.projection.register_forward_hook(lambda *_: mark(3, again=True)))
        timings = time_calls(
            {name: timed(call, spans[name]) for name, call in calls.items()}, batches, repeats, patience
        )
    typical: Any = np.min if timings.is_busy else np.median
    return {
        name: dict(zip(STAGES, (1000 * typical(each[-len(timings.elapsed) :], axis=0)).tolist(), strict=True))
        for name, each in spans.items()
    }


def _leaves_run_by(teacher: Teacher, run: Callable[[], Any]) -> list[nn.Module]:
    """The model's innermost modules, in the order in which they ran."""
    ran: list[nn.Module] = []
    with ExitStack() as hooks:
        for module in teacher.model.modules():
            if not any(module.children()):
                hooks.enter_context(module.register_forward_pre_hook(lambda module, _: ran.append(module)))
        run()
    return ran
