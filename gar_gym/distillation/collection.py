"""Running the teacher over contexts, into a bank."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from gar_gym import storage
from gar_gym.distillation.bank import Bank, Shard, shard_path
from gar_gym.distillation.contexts import Split, select_contexts
from gar_gym.distillation.recipes import Recipe, resolve
from gar_gym.distillation.sources import Source
from gar_gym.progress import progress_bar
from gar_gym.teachers import FlowTeacher
from gar_gym.teachers.fingerprint import fingerprint
from gar_wrappers.layout import whole_number
from gar_wrappers.nests import leaves

_SHARD_CONTEXTS, _SHARD_FLOATS = 256, 4_000_000
_CONTEXTS_IN_MEMORY = 32
# Independent random streams under one seed.
_SELECTION, _PROBE, _SAMPLES = range(3)


def collect(
    teacher: FlowTeacher,
    observations: Any,
    out: str | Path,
    *,
    recipe: str | Recipe = "default",
    episodes: Any = None,
    contexts: int | None = None,
    samples: int | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool = True,
) -> Bank:
    """Write the teacher's features and samples to the folder ``out``. The same call again resumes it.

    Args:
        observations: An array ``[N, ...]``, a dict of them, or a dataset. Only a few are read at a time.
        episodes: Each observation's demonstration, so that none supplies both fitting and held-out contexts.
        contexts, samples: Override the recipe's.
        batch_size: The most chunks in one call of ``velocity``. By default 512, or 4,096 on a GPU.
    """
    if not isinstance(teacher, FlowTeacher):
        raise TypeError(f"teacher must be a FlowTeacher, got {type(teacher).__name__}.")
    recipe, out = resolve(recipe, contexts=contexts, samples=samples), Path(out)
    seed = whole_number("seed", seed, minimum=0)
    if batch_size is None:
        batch_size = 4096 if teacher.device.type == "cuda" else 512
    collector = _Collector(teacher, Source(teacher, observations, episodes), recipe, seed, batch_size)
    rows, splits = select_contexts(
        collector.source.size, collector.source.episodes, recipe.contexts, _stream(seed, _SELECTION)
    )
    chunk_floats = teacher.layout.execute * teacher.layout.dim
    shard_size = min(max(_SHARD_FLOATS // (recipe.samples * chunk_floats), 1), _SHARD_CONTEXTS)
    settings = {
        "teacher": fingerprint(teacher),
        "observations": collector.check(rows, splits, progress),
        "contexts": {split.name.lower(): int((splits == split).sum()) for split in Split},
        "samples": recipe.samples,
        "noise_scheme": "independent",
        "seed": seed,
        "shard_size": shard_size,
    }
    storage.require_resumable(out, "bank", settings)
    with progress_bar("Sampling the teacher", len(rows), progress) as advance:
        for index, first in enumerate(range(0, len(rows), shard_size)):
            part = slice(first, first + shard_size)
            if shard_path(out, index).exists():
                advance(len(rows[part]))
                continue
            shard = collector.shard(rows[part], splits[part], advance)
            storage.start_or_resume(out, "bank", settings)
            storage.write_tensors(shard_path(out, index), vars(shard))
    return Bank(out)


def _stream(seed: int, *key: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))


def _groups(rows: np.ndarray, size: int) -> list[np.ndarray]:
    return np.split(rows, range(size, len(rows), size))


class _Collector:
    def __init__(
        self, teacher: FlowTeacher, source: Source, recipe: Recipe, seed: int, batch_size: int
    ) -> None:
        self.teacher, self.source, self.recipe, self.seed = teacher, source, recipe, seed
        self.batch_size = whole_number("batch_size", batch_size)
        self.probe = torch.from_numpy(_stream(seed, _PROBE).standard_normal(teacher.noise_shape, np.float32))

    def check(self, rows: np.ndarray, splits: np.ndarray, progress: bool) -> str:
        """Read every context once, so that a bad one fails before any sampling, and hash them."""
        hasher = hashlib.sha256(np.stack([rows, splits]).astype(np.int64).tobytes())
        with progress_bar("Checking observations", len(rows), progress) as advance:
            for group in _groups(rows, _CONTEXTS_IN_MEMORY):
                for part in leaves(self.source.read(group)):
                    hasher.update(repr(part).encode() if isinstance(part, list) else part.tobytes())
                advance(len(group))
        return hasher.hexdigest()

    def shard(self, rows: Int[np.ndarray, " contexts"], splits: np.ndarray, advance: Any) -> Shard:
        teacher, parts = self.teacher, []
        for group in _groups(rows, min(max(self.batch_size // self.recipe.samples, 1), _CONTEXTS_IN_MEMORY)):
            batch = self.source.read(group)
            condition = teacher.condition(batch)
            features, one_step = teacher.probe(batch, self.probe, condition)
            if not features.isfinite().all():
                raise ValueError("The teacher's features, the projection's input, contain NaN or infinity.")
            samples = teacher.sample(batch, self._noise(group), condition, self.batch_size)
            scale, offset = teacher.units(batch)
            outputs = features, one_step, samples, offset.expand(len(group), -1, -1)
            parts.append([output.to("cpu", copy=True) for output in outputs])
            advance(len(group))
        episodes = rows if self.source.episodes is None else self.source.episodes[rows]
        labels = (torch.tensor(label, dtype=torch.int64) for label in (rows, episodes, splits))
        return Shard(*(*map(torch.cat, zip(*parts, strict=True)), *labels, scale, self.probe))

    def _noise(self, rows: np.ndarray) -> Float[Tensor, "contexts samples horizon noise_dim"]:
        """Each context has its own stream, so its noise does not depend on batching or resuming."""
        shape = (self.recipe.samples, *self.teacher.noise_shape)
        draws = [
            _stream(self.seed, _SAMPLES, row).standard_normal(shape, np.float32) for row in rows.tolist()
        ]
        return torch.from_numpy(np.stack(draws))
