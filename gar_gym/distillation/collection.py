"""Running the teacher over contexts, into a bank."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from gar_gym import storage
from gar_gym.distillation.bank import Bank, Shard, by_name, shard_path
from gar_gym.distillation.contexts import Split, select_contexts
from gar_gym.distillation.recipes import Recipe, resolve
from gar_gym.distillation.selections import Selection, require_one_choice, selected_rows
from gar_gym.distillation.sources import Source
from gar_gym.progress import progress_bar
from gar_gym.teachers.fingerprint import differences, fingerprint
from gar_gym.teachers.flow import FlowTeacher, require_teacher
from gar_gym.teachers.verification import require_verified, verify
from gar_gym.teachers.vla.base import VLATeacher
from gar_wrappers.layout import whole_number

_SHARD_CONTEXTS, _SHARD_FLOATS = 256, 4_000_000
_CONTEXTS_IN_MEMORY = 64
# Independent random streams under one seed.
_SELECTION, _PROBE, _SAMPLES = range(3)


def collect(
    teacher: FlowTeacher,
    observations: Any,
    out: str | Path,
    *,
    recipe: str | Recipe = "default",
    episodes: Any = None,
    selection: str | Selection | None = None,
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
        selection: Take the paper's contexts, ``"libero"`` or ``"robocasa"``, from ``read_demonstrations``.
        contexts, samples: Override the recipe's.
        batch_size: The most chunks in one call of ``velocity``. By default 256, or 4,096 on a GPU.
    """
    require_teacher(teacher)
    recipe, out = resolve(recipe, contexts=contexts, samples=samples), Path(out)
    source = Source(teacher, observations, episodes)
    collector = _Collector(teacher, source, recipe, whole_number("seed", seed, minimum=0), batch_size)
    if selection is None:
        margins, rng = recipe.network == "paper", _stream(seed, _SELECTION)
        rows = select_contexts(source.size, source.episodes, recipe.context_limits, margins, rng)
    else:
        require_one_choice(selection, contexts)
        rows = selected_rows(selection, observations)
    if isinstance(teacher, VLATeacher):  # our adapter stands between the user and their model
        require_verified(verify(teacher, source.read(rows[Split.FITTING][[0, -1]])))
    counts = {split: len(rows[split]) for split in Split}
    draws, chunk_floats = recipe.samples_for(counts), teacher.layout.horizon * teacher.layout.dim
    sizes = {s: min(max(_SHARD_FLOATS // (draws[s] * chunk_floats), 1), _SHARD_CONTEXTS) for s in Split}
    settings = {
        "observations": _check(source, np.concatenate(list(rows.values())), progress),
        "teacher": _fingerprint_for(out, teacher),
        "contexts": by_name(counts),
        "samples": by_name(draws),
        "shard_size": by_name(sizes),
        "noise_scheme": recipe.noise_scheme,
        "probe_time": collector.probe_time,
        "seed": collector.seed,
    }
    storage.require_resumable(out, "bank", settings)
    with progress_bar("Sampling the teacher", sum(counts.values()), progress) as advance:
        for split in Split:
            for first in range(0, counts[split], sizes[split]):
                part, path = rows[split][first : first + sizes[split]], shard_path(out, split, first)
                if path.exists():
                    advance(len(part))
                    continue
                shard = collector.shard(part, draws[split], advance)
                storage.start_or_resume(out, "bank", settings)
                storage.write_tensors(path, vars(shard))
    return Bank(out)


def _fingerprint_for(out: Path, teacher: FlowTeacher) -> dict[str, Any]:
    """The one already in ``out`` if it is this teacher's, so that another device can resume."""
    current = fingerprint(teacher)
    earlier = Bank(out).teacher if (out / "bank.json").is_file() else current
    return current if differences(current, earlier) else earlier


def _stream(seed: int, *key: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))


def _groups(rows: np.ndarray, size: int) -> list[np.ndarray]:
    return np.split(rows, range(size, len(rows), size))


def _check(source: Source, rows: np.ndarray, progress: bool) -> str:
    """Read every context once, so that a bad one fails before any sampling, and hash them."""
    hasher = hashlib.sha256(rows.astype(np.int64).tobytes())
    with progress_bar("Checking observations", len(rows), progress) as advance:
        for group in _groups(rows, _CONTEXTS_IN_MEMORY):
            for part in source.sketch(group):
                hasher.update(part.tobytes() if isinstance(part, np.ndarray) else repr(part).encode())
            advance(len(group))
    return hasher.hexdigest()


class _Collector:
    def __init__(
        self, teacher: FlowTeacher, source: Source, recipe: Recipe, seed: int, batch_size: int | None
    ) -> None:
        self.teacher, self.source, self.seed = teacher, source, seed
        self.batch_size = whole_number("batch_size", teacher.usual_rows if batch_size is None else batch_size)
        self.antithetic = recipe.noise_scheme == "antithetic"
        self.probe_time = (
            min(round(recipe.probe_time * teacher.num_steps), teacher.num_steps - 1) / teacher.num_steps
        )
        probe = torch.from_numpy(_stream(seed, _PROBE).standard_normal(teacher.noise_shape, np.float32))
        self.probe = torch.zeros_like(probe) if self.antithetic else probe

    def shard(
        self, rows: Int[np.ndarray, " contexts"], samples: int, advance: Callable[[int], None]
    ) -> Shard:
        teacher, parts = self.teacher, []
        for group in _groups(rows, min(max(self.batch_size // samples, 1), _CONTEXTS_IN_MEMORY)):
            batch, noise = self.source.read(group), self._noise(group, samples)
            condition = teacher.condition(batch)
            features, one_step = teacher.probe(batch, self.probe, self.probe_time, condition)
            if not features.isfinite().all():
                raise ValueError("The teacher's features, the projection's input, contain NaN or infinity.")
            chunks = teacher.sample(batch, noise, condition, self.batch_size)
            scale, offset = teacher.units(batch)
            draws = noise[:, : samples // 2 if self.antithetic else 0, :, : teacher.layout.dim]
            outputs = features, one_step, chunks, draws, offset.expand(len(group), -1, -1)
            parts.append([output.to("cpu", copy=True) for output in outputs])
            advance(len(group))
        episodes = rows if self.source.episodes is None else self.source.episodes[rows]
        labels = (torch.tensor(label, dtype=torch.int64) for label in (rows, episodes))
        return Shard(*(*map(torch.cat, zip(*parts, strict=True)), *labels, scale, self.probe))

    def _noise(self, rows: np.ndarray, samples: int) -> Float[Tensor, "contexts samples horizon noise_dim"]:
        """Each context has its own stream, so its noise does not depend on batching or resuming."""
        shape = (samples // 2 if self.antithetic else samples, *self.teacher.noise_shape)
        draws = [
            _stream(self.seed, _SAMPLES, row).standard_normal(shape, np.float32) for row in rows.tolist()
        ]
        noise = torch.from_numpy(np.stack(draws))
        return torch.cat([noise, -noise], dim=1) if self.antithetic else noise
