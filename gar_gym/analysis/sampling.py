"""Contexts to analyse, and fresh teacher samples at them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from gar_gym.distillation import Bank
from gar_gym.distillation.contexts import Split
from gar_gym.distillation.sources import Source
from gar_gym.support.progress import progress_bar
from gar_gym.teachers import Teacher
from gar_gym.teachers.fingerprint import fingerprint, probe_count
from gar_gym.teachers.observations import Batch
from gar_gym.teachers.responses import responses
from gar_gym.teachers.teacher import require_teacher
from gar_gym.teachers.verification import require_verified
from gar_wrappers.identity import differences
from gar_wrappers.layout import whole_number

_FRESH_STREAM = 7  # apart from those that collection draws from


class Contexts:
    """Up to ``count`` of the observations, drawn at random; with ``bank``, of those that it held out.

    Attributes:
        rows: Their places in the observations.
        held_out: Whether they are known not to have been fitted to.
    """

    def __init__(
        self,
        teacher: Teacher,
        observations: Any,
        count: int,
        *,
        episodes: Any = None,
        bank: Bank | None = None,
        seed: int = 0,
    ) -> None:
        require_teacher(teacher)
        self.teacher, self.seed = teacher, whole_number("seed", seed, minimum=0)
        self._source, self.held_out = Source(teacher, observations, episodes), bank is not None
        pool = np.arange(self._source.size) if bank is None else self._held_out(bank)
        chosen = np.random.default_rng(seed).choice(
            pool, min(whole_number("contexts", count), len(pool)), False
        )
        self.rows: Int[np.ndarray, " contexts"] = np.sort(chosen)
        require_verified(teacher, self._source.read(self.rows[[0, -1]]))

    def __len__(self) -> int:
        return len(self.rows)

    def identity(self) -> dict[str, Any]:
        """What they hold, and what the teacher does at a few of them."""
        few = self._source.read(self.rows[:: len(self) // probe_count(self.teacher) + 1])
        return {
            **self._source.identity(self.rows, False),
            "the teacher's actions at them": responses(self.teacher, few),
        }

    def each(self, description: str, progress: bool) -> Iterator[tuple[int, Batch]]:
        """Each one's row, and a batch of it alone."""
        with progress_bar(description, len(self), progress) as advance:
            for row in self.rows.tolist():
                yield row, self._source.read(np.array([row]))
                advance(1)

    def samples(self, row: int, batch: Batch, count: int) -> Float[Tensor, "count execute dim"]:
        """Independent chunks in teacher units, which depend only on the seed and the row."""
        rng = np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=(_FRESH_STREAM, row)))
        noise = torch.from_numpy(rng.standard_normal((1, count, *self.teacher.noise_shape), np.float32))
        return self.teacher.sample(batch, noise, max_rows=self.teacher.default_rows)[0]

    def decoded(self, row: int, batch: Batch, count: int) -> Float[Tensor, "count execute dim"]:
        """The same in the environment's units, on the CPU."""
        scale, offset = self.teacher.units(batch)
        return (offset.double() + scale * self.samples(row, batch, count).double()).cpu()

    def _held_out(self, bank: Bank) -> Int[np.ndarray, " rows"]:
        if changed := differences(bank.teacher, fingerprint(self.teacher)):
            raise ValueError(
                f"The bank at {bank.folder} is of another teacher: this one differs in {', '.join(changed)}."
            )
        split = Split.EVALUATION if bank.counts[Split.EVALUATION] else Split.TUNING
        parts = [(shard.row, shard.one_step, shard.noise) for shard in bank.shards(split)]
        (rows, expected), noise = (torch.cat([part[n] for part in parts]) for n in (0, 1)), parts[0][2]
        few = slice(None, None, len(rows) // probe_count(self.teacher) + 1)
        if rows.max() < self._source.size:
            found = self.teacher.probe(self._source.read(rows[few].numpy()), noise, bank.probe_time)[1].cpu()
            is_exact = self.teacher.is_precise and self.teacher.device.type == "cpu"
            if (found - expected[few]).norm() <= (1e-3 if is_exact else 0.05) * (1 + expected[few].norm()):
                return rows.numpy()
        raise ValueError(f"The bank at {bank.folder} was collected from other observations.")


def percentiles(values: Any, levels: tuple[int, ...] = (25, 50, 75, 90)) -> list[float] | None:
    """Of the values that are defined; None if none is."""
    defined = np.array(
        [value for value in np.ravel(values) if value is not None and np.isfinite(value)], float
    )
    return np.percentile(defined, levels).tolist() if defined.size else None
