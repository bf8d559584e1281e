"""Sampling the teacher at given rows of the observations."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from gar_gym.distillation import probe_choice
from gar_gym.distillation.bank import Shard
from gar_gym.distillation.contexts import Split
from gar_gym.distillation.forecast import forecast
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
SELECTION, _PROBE, _SAMPLES = range(3)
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
        times = _evenly(np.array(teacher.sampler.probe_times, float), probe_choice.MOST_CANDIDATES).tolist()
        fitting = _evenly(rows[Split.FITTING], count)
        tried = np.concatenate([fitting, _evenly(rows[Split.TUNING], count // 4)])

        def outputs(batch: Batch, noise: Tensor, max_rows: int) -> list[Tensor]:
            condition = teacher.condition(batch)
            mean = teacher.sample(batch, noise, condition, max_rows).mean(1)
            passes = (teacher.probe(batch, self.probe, time, condition) for time in times)
            return [part.cpu() for features, end in passes for part in (features, mean - end)]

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
            now = self.shard(earlier.row[at, None].numpy(), samples, lambda _: None)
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
        self, rows: Int[np.ndarray, " contexts"], samples: int, advance: Callable[[int], None]
    ) -> Shard:
        columns = self._columns(self._outputs, rows, samples, advance)
        episodes = rows if self.source.episodes is None else self.source.episodes[rows]
        labels = (torch.tensor(label, dtype=torch.int64) for label in (rows, episodes))
        return Shard(*(*columns, *labels, self.teacher.scale.cpu(), self.probe))

    def _columns(
        self,
        outputs: Callable[[Batch, Tensor, int], list[Tensor]],
        rows: Int[np.ndarray, " contexts"],
        samples: int,
        advance: Callable[[int], None],
    ) -> Iterator[Tensor]:
        """Each of ``outputs(batch, noise, max_rows)``, over all the rows, a few at a time."""
        parts: list[list[Tensor]] = []

        def remaining(most: int) -> None:
            done = sum(len(part[0]) for part in parts)
            groups = groups_of(rows[done:], min(max(most // samples, 1), CONTEXTS_IN_MEMORY))
            for group, batch in zip(groups, self.source.prefetched(groups), strict=True):
                parts.append(outputs(batch, self._noise(group, samples), most))
                advance(len(group))

        self._within_memory(remaining)
        return map(torch.cat, zip(*parts, strict=True))

    def _outputs(self, batch: Batch, noise: Tensor, max_rows: int) -> list[Tensor]:
        teacher, (contexts, samples) = self.teacher, noise.shape[:2]
        condition = teacher.condition(batch)
        features, one_step = teacher.probe(batch, self.probe, self.probe_time, condition)
        if not features.isfinite().all():
            raise ValueError("The teacher's features, the projection's input, contain NaN or infinity.")
        chunks, offset = teacher.sample(batch, noise, condition, max_rows), teacher.units(batch)[1]
        starts = noise.reshape(contexts, samples, -1, *teacher.x_shape)[:, :, 0]
        draws = starts[:, : samples // 2 if self.antithetic else 0, :, : teacher.layout.dim]
        outputs = features, one_step, chunks, draws, offset.expand(contexts, -1, -1)
        return [output.to("cpu", copy=True) for output in outputs]

    def _noise(self, rows: np.ndarray, samples: int) -> Float[Tensor, "contexts samples *noise_shape"]:
        """Each context has its own stream, so its noise does not depend on batching or resuming."""
        shape = (samples // 2 if self.antithetic else samples, *self.teacher.noise_shape)
        draws = [stream(self.seed, _SAMPLES, row).standard_normal(shape, np.float32) for row in rows.tolist()]
        noise = torch.from_numpy(np.stack(draws))
        return torch.cat([noise, -noise], dim=1) if self.antithetic else noise
