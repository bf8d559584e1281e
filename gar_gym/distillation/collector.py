"""Sampling the teacher at given rows of the observations."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from gar_gym.distillation import probe_choice
from gar_gym.distillation.bank import Shard, passes_each
from gar_gym.distillation.contexts import Split
from gar_gym.distillation.forecast import forecast
from gar_gym.distillation.passes import MOST_PASSES, Passes, PassPlan, packed, used_channels
from gar_gym.distillation.plausibility import require_plausible_teacher
from gar_gym.distillation.recipes import Recipe
from gar_gym.distillation.sources import CONTEXTS_IN_MEMORY, Source, groups_of
from gar_gym.support import storage
from gar_gym.support.progress import progress_bar
from gar_gym.teachers.fingerprint import probe_count
from gar_gym.teachers.observations import Batch
from gar_gym.teachers.responses import is_out_of_memory
from gar_gym.teachers.teacher import Teacher
from gar_gym.teachers.verification import require_passed, verify
from gar_wrappers.layout import whole_number

# Independent random streams under one seed.
SELECTION, _PROBE, _SAMPLES, _COOL = range(4)
# The most contexts on which a teacher is checked before it is sampled, and a bank before it is resumed.
_CHECKED = 8


def _evenly(items: np.ndarray, count: int, repeat: bool = False) -> np.ndarray:
    """So many, from the first to the last; or unless ``repeat``, all of them if there are fewer."""
    return items[np.linspace(0, len(items) - 1, count if repeat else min(count, len(items))).astype(int)]


def stream(seed: int, *key: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))


class Collector:
    def __init__(
        self, teacher: Teacher, source: Source, recipe: Recipe, seed: int, batch_size: int | None
    ) -> None:
        self.teacher, self.source, self.seed = teacher, source, seed
        self.batch_size = batch_size if batch_size is None else whole_number("batch_size", batch_size)
        self.antithetic, sampler = recipe.head.antithetic, teacher.sampler
        wanted = recipe.head.probe_time if recipe.probe_time is None else recipe.probe_time
        self.probe_time = sampler.nearest_probe_time(wanted)
        self.chooses = recipe.probe_time is None and not sampler.is_flow and len(sampler.probe_times) > 1
        probe = torch.from_numpy(stream(seed, _PROBE).standard_normal(teacher.x_shape, np.float32))
        self.probe = torch.zeros_like(probe) if self.antithetic else probe
        self.passes = 0 if recipe.components == 1 else recipe.passes
        if self.passes > 1 and not self.chooses:
            PassPlan.of(teacher, self.probe_time, self.passes, 1)  # it refuses a sampler with no later step

    def plan(self, time: float, passes: int | None = None) -> PassPlan:
        return PassPlan.of(self.teacher, time, passes or self.passes, self._channels)

    @cached_property
    def _channels(self) -> int:
        return used_channels(self.teacher, self.source.read(np.zeros(1, int)))

    def require_sound_teacher(self, rows: Int[np.ndarray, " contexts"], extent: np.ndarray | None) -> None:
        """Verify it on pairs of these contexts, and see that its spread is not absurd."""
        pairs = _evenly(rows, self._checked, repeat=True).reshape(2, -1).T
        for number, pair in enumerate(pairs):
            require_passed(verify(self.teacher, self.source.read(pair), seed=number))
        extent = self.source.action_extent() if extent is None else extent
        extent = extent if extent is not None and len(extent) == self.teacher.layout.dim else None
        self._within_memory(
            lambda most: require_plausible_teacher(
                self.teacher, self.source.read(pairs.ravel()), extent, most
            )
        )

    def forecast(self, rows: Int[np.ndarray, " contexts"], contexts: int, samples: int) -> None:
        """Print how long so many will take, if that is long."""
        teacher, batch = self.teacher, self.source.read(_evenly(rows, self._checked))
        self._within_memory(lambda most: forecast(teacher, batch, contexts, samples, most))

    def choose_probe(self, rows: Mapping[Split, np.ndarray], samples: int, progress: bool) -> dict[str, Any]:
        """Set ``probe_time`` by a trial, and return what the bank records of that."""
        teacher, count = self.teacher, probe_choice.trial_contexts(samples, self.teacher.layout.execute)
        steps = np.sort(np.array(teacher.sampler.probe_times, float))[: -1 if self.passes > 1 else None]
        times = _evenly(steps, probe_choice.MOST_CANDIDATES).tolist()
        plans = [self.plan(time, 1) for time in times] if self.passes else []
        fitting = _evenly(rows[Split.FITTING], count)
        tried = np.concatenate([fitting, _evenly(rows[Split.TUNING], count // 4)])

        def outputs(batch: Batch, group: np.ndarray, max_rows: int) -> list[Tensor]:
            """For each candidate, what a readout would read, and what it would have to add."""
            condition, noise, columns = teacher.condition(batch), self._noise(group, 2), []
            chunks = teacher.sample(batch, noise, condition, max_rows)
            for plan in plans:  # a mixture's readouts aim at one sample, and are told its noise
                features, end = teacher.passes(batch, plan.starts(noise[:, :1]), plan.times, condition)
                told = plan.sums(noise[:, 0])[:, teacher.layout.executed_steps(teacher.x_shape[0])]
                columns += [torch.cat([features[:, 0], told.to(features)], -1), chunks[:, 0] - end[:, 0]]
            for time in () if plans else times:
                features, end = teacher.probe(batch, self.probe, time, condition)
                columns += [features, chunks.mean(1) - end]
            return [column.cpu() for column in columns]

        with progress_bar("Choosing the step", len(tried), progress) as advance:
            columns = batched(self._columns(outputs, tried, 2, advance), 2)
        errors = [probe_choice.held_out_error(features, missed, len(fitting)) for features, missed in columns]
        self.probe_time = times[int(np.nanargmin(errors))]
        return {
            "probe_time": self.probe_time,
            "probe_errors": list(zip(times, errors, strict=True)),
            "trial_samples": 2 * len(tried),
        }

    def repeats(self, paths: list[Path]) -> bool:
        """Whether the teacher still gives what these shards hold, at a context of each of a few."""
        for number, place in enumerate(_evenly(np.arange(len(paths)), self._checked).tolist()):
            tensors = storage.read_tensors(paths[place])
            with storage.reading(paths[place]):
                earlier = Shard(**tensors)
                at, samples = (number * 37) % len(earlier.row), earlier.samples.shape[1]
            now, _ = self.shard(earlier.row[at, None].numpy(), samples, lambda _: None)
            share = 1e-3 if self.teacher.is_precise and self.teacher.device.type == "cpu" else 0.05
            for name in ("features", "samples", "offset"):
                ours, theirs = getattr(now, name)[0], getattr(earlier, name)[at]
                if ours.shape != theirs.shape or (ours - theirs).norm() > share * theirs.norm() + 1e-5:
                    return False
        return True

    @property
    def _checked(self) -> int:
        return min(probe_count(self.teacher) // 2 * 2, _CHECKED)

    def _within_memory(self, work: Callable[[int], None]) -> None:
        """Call it with the most rows for one pass, and with half as many whenever memory runs out."""
        while True:
            most = self.batch_size or self.teacher.default_rows
            try:
                return work(most)
            except (MemoryError, RuntimeError) as error:
                if most == 1 or not is_out_of_memory(error):
                    raise
                self.batch_size = most // 2

    def shard(
        self,
        rows: Int[np.ndarray, " contexts"],
        samples: int,
        advance: Callable[[int], None],
        split: Split | None = None,
    ) -> tuple[Shard, Passes | None]:
        """Given the ``split``, a mixture's passes come with it."""
        count = passes_each(split, samples) if self.passes and split is not None else 0
        outputs = partial(self._outputs, samples, self.plan(self.probe_time) if count else None, count)
        columns, scale = (
            list(self._columns(outputs, rows, samples + (count > samples), advance)),
            self.teacher.scale.cpu(),
        )
        episodes = rows if self.source.episodes is None else self.source.episodes[rows]
        labels = (torch.tensor(label, dtype=torch.int64) for label in (rows, episodes))
        shard = Shard(*(*columns[:5], *labels, scale, self.probe))
        return shard, Passes(*(*columns[5:], shard.offset[:, None], scale)) if count else None

    def _columns(
        self,
        outputs: Callable[[Batch, np.ndarray, int], list[Tensor]],
        rows: Int[np.ndarray, " contexts"],
        samples: int,
        advance: Callable[[int], None],
    ) -> Iterator[Tensor]:
        """Each of ``outputs(batch, its rows, max_rows)``, over all the rows, a few at a time."""
        parts: list[list[Tensor]] = []

        def remaining(most: int) -> None:
            done = sum(len(part[0]) for part in parts)
            groups = groups_of(rows[done:], min(max(most // samples, 1), CONTEXTS_IN_MEMORY))
            for group, batch in zip(groups, self.source.prefetched(groups), strict=True):
                parts.append(outputs(batch, group, most))
                advance(len(group))

        self._within_memory(remaining)
        return map(torch.cat, zip(*parts, strict=True))

    def _outputs(
        self, samples: int, plan: PassPlan | None, count: int, batch: Batch, rows: np.ndarray, max_rows: int
    ) -> list[Tensor]:
        """A shard's columns; and with a ``plan``, those of ``count`` passes at each context."""
        teacher, noise = self.teacher, self._noise(rows, samples)
        temperature = noise.new_ones(noise.shape[:2])
        if count > (warm := min(samples, MOST_PASSES)):
            cool, own = self._cool_noise(rows)
            noise, temperature = torch.cat([noise, own], 1), torch.cat([temperature, cool], 1)
        condition = teacher.condition(batch)
        features, one_step = teacher.probe(batch, self.probe, self.probe_time, condition)
        chunks, offset = teacher.sample(batch, noise, condition, max_rows), teacher.units(batch)[1]
        draws = noise[:, : samples // 2 if self.antithetic else 0, 0, :, : teacher.layout.dim]
        outputs = [features, one_step, chunks[:, :samples], draws, offset.expand(len(rows), -1, -1)]
        if plan is not None:
            kept = [*range(warm), *range(samples, noise.shape[1])]
            features, ends = teacher.passes(
                batch, plan.starts(noise[:, kept]), plan.times, condition, max_rows
            )
            cues = plan.cues(noise[:, kept], temperature[:, kept])
            outputs += [*packed(features), ends[..., -teacher.layout.dim :], cues, chunks[:, kept]]
        if not (outputs[0].isfinite().all() and features.isfinite().all()):
            raise ValueError("The teacher's features, the projection's input, contain NaN or infinity.")
        return [output.to("cpu", copy=True) for output in outputs]

    def _cool_noise(self, rows: np.ndarray) -> tuple[Float[Tensor, "contexts 1"], Tensor]:
        """A temperature for each context, and one noise at it. Half are zero, which gives the mode."""
        streams = [stream(self.seed, _COOL, row) for row in rows.tolist()]
        cool = torch.tensor([[max(rng.uniform(-1, 1), 0)] for rng in streams], dtype=torch.float32)
        return cool, cool[..., None, None, None] * self._draw(streams, 1)

    def _noise(
        self, rows: np.ndarray, samples: int
    ) -> Float[Tensor, "contexts samples draws horizon noise_dim"]:
        """Each context has its own stream, so its noise does not depend on batching or resuming."""
        streams = [stream(self.seed, _SAMPLES, row) for row in rows.tolist()]
        noise = self._draw(streams, samples // 2 if self.antithetic else samples)
        return torch.cat([noise, -noise], dim=1) if self.antithetic else noise

    def _draw(
        self, streams: list[np.random.Generator], count: int
    ) -> Float[Tensor, "contexts count draws horizon noise_dim"]:
        shape = count, self.teacher.sampler.draws, *self.teacher.x_shape
        return torch.from_numpy(np.stack([rng.standard_normal(shape, np.float32) for rng in streams]))
