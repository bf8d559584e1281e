"""Running the teacher over contexts, into a bank."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from gar_gym import storage
from gar_gym.cluster import Cluster, on_own_gpu
from gar_gym.distillation.bank import Bank, Shard, bank_job, by_name, shard_path
from gar_gym.distillation.contexts import Split, select_contexts
from gar_gym.distillation.plausibility import require_plausible_teacher
from gar_gym.distillation.recipes import Recipe, resolve
from gar_gym.distillation.selections import Selection, require_one_choice, selected_rows
from gar_gym.distillation.sources import CONTEXTS_IN_MEMORY, Source, groups_of
from gar_gym.jobs import OtherJobError
from gar_gym.progress import progress_bar
from gar_gym.teachers.fingerprint import fingerprint, probe_count
from gar_gym.teachers.flow import FlowTeacher, require_teacher
from gar_gym.teachers.observations import Batch
from gar_gym.teachers.responses import is_out_of_memory
from gar_gym.teachers.thresholds import require_clear_thresholds
from gar_gym.teachers.verification import require_passed, verify
from gar_wrappers.identity import differences
from gar_wrappers.layout import whole_number

_SHARD_CONTEXTS, _SHARD_FLOATS = 256, 4_000_000
# Independent random streams under one seed.
_SELECTION, _PROBE, _SAMPLES = range(3)
# The most contexts on which a teacher is checked before it is sampled, and a bank before it is resumed.
_CHECKED = 8
_RANDOM_DATASET = (
    "The dataset gives other values each time that a row is read. To resume, seed its augmentation in "
    "the same way before each run, or turn it off."
)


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
    cluster: Cluster | None = None,
    progress: bool = True,
    action_extent: Float[np.ndarray, " dim"] | None = None,
    notes: Mapping[str, Any] | None = None,
) -> Bank:
    """Write the teacher's features and samples to the folder ``out``. The same call again resumes it.

    Args:
        observations: An array ``[N, ...]``, a dict of them, or a dataset. Only a few are read at a time.
        episodes: Each observation's demonstration, so that none supplies both fitting and held-out contexts.
            Without it, contiguous blocks of observations are held out.
        selection: Take the paper's contexts, ``"libero"`` or ``"robocasa"``, from ``read_demonstrations``.
        contexts, samples: Override the recipe's.
        batch_size: The most chunks in one call of ``velocity``. By default 256, or 4,096 on a GPU. It is
            halved whenever memory runs out.
        cluster: Spread the shards over Ray. Its workers must see the teacher's and the observations' files.
        action_extent: How far each action channel can range. By default, as in the demonstrations.
        notes: JSON to keep in ``bank.json``.
    """
    require_teacher(teacher)
    recipe, out = resolve(recipe, contexts=contexts, samples=samples), Path(out)
    source = Source(teacher, observations, episodes)
    collector = _Collector(teacher, source, recipe, whole_number("seed", seed, minimum=0), batch_size)
    if selection is None:
        margins, rng = recipe.network == "paper", _stream(seed, _SELECTION)
        rows = select_contexts(source.groups(), recipe.context_limits, margins, rng)
    else:
        require_one_choice(selection, contexts)
        rows = selected_rows(selection, observations)
    counts = {split: len(rows[split]) for split in Split}
    draws, chunk_floats = recipe.samples_for(counts), teacher.layout.horizon * teacher.layout.dim
    sizes = {s: min(max(_SHARD_FLOATS // (draws[s] * chunk_floats), 1), _SHARD_CONTEXTS) for s in Split}
    observed = source.identity(np.concatenate(list(rows.values())), progress)
    collector.require_sound_teacher(rows[Split.FITTING], action_extent)
    identity: dict[str, Any] = {
        **observed,
        "teacher": fingerprint(teacher),
        "contexts": by_name(counts),
        "samples": by_name(draws),
        "shard_size": by_name(sizes),
        "noise_scheme": recipe.noise_scheme,
        "probe_time": collector.probe_time,
        "seed": collector.seed,
    }
    job = bank_job(out, identity)
    pieces = [(split, first) for split in Split for first in range(0, counts[split], sizes[split])]

    watch = teacher.watch()

    def make(piece: tuple[Split, int], advance: Callable[[int], None] = lambda _: None) -> Shard:
        split, first = piece
        return collector.shard(rows[split][first : first + sizes[split]], draws[split], advance)

    with (
        storage.sole_writer(out),
        progress_bar("Sampling the teacher", sum(counts.values()), progress) as advance,
    ):
        try:
            job.resume()
        except OtherJobError as error:
            if source.is_random(rows[Split.FITTING]):
                raise OtherJobError(f"{error} {_RANDOM_DATASET}") from None
            raise
        recorded = [path for piece in pieces if (path := shard_path(out, *piece)).exists()]
        if not collector.repeats(recorded) and not source.is_random(rows[Split.FITTING]):
            job.refuse(["teacher (its samples at these very observations)"])
        pieces = [piece for piece in pieces if not shard_path(out, *piece).exists()]
        advance(sum(counts.values()) - sum(min(sizes[s], counts[s] - first) for s, first in pieces))
        made = (
            cluster.spread(on_own_gpu(make, [teacher]), pieces)
            if cluster
            else ((p, make(p, advance)) for p in pieces)
        )
        for piece, shard in made:
            if not watch.is_quiet() and differences(identity["teacher"], fingerprint(teacher)):
                raise ValueError("The teacher changed while it was being sampled. Is it still being trained?")
            if not job.has_begun:
                require_clear_thresholds(teacher.layout, shard.decoded().numpy(), "The teacher's outputs")
            job.begin(origin=teacher.origin, **(notes or {}))
            storage.write_tensors(shard_path(out, *piece), vars(shard))
            advance(len(shard.row) if cluster else 0)
    return Bank(out)


def _evenly(items: np.ndarray, count: int, repeat: bool = False) -> np.ndarray:
    """So many, from the first to the last; or unless ``repeat``, all of them if there are fewer."""
    return items[np.linspace(0, len(items) - 1, count if repeat else min(count, len(items))).astype(int)]


def _stream(seed: int, *key: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))


class _Collector:
    def __init__(
        self, teacher: FlowTeacher, source: Source, recipe: Recipe, seed: int, batch_size: int | None
    ) -> None:
        self.teacher, self.source, self.seed = teacher, source, seed
        self.batch_size = batch_size if batch_size is None else whole_number("batch_size", batch_size)
        self.antithetic = recipe.noise_scheme == "antithetic"
        self.probe_time = (
            min(round(recipe.probe_time * teacher.num_steps), teacher.num_steps - 1) / teacher.num_steps
        )
        probe = torch.from_numpy(_stream(seed, _PROBE).standard_normal(teacher.noise_shape, np.float32))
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
            most = self.batch_size or self.teacher.usual_rows
            try:
                return work(most)
            except (MemoryError, RuntimeError) as error:
                if most == 1 or not is_out_of_memory(error):
                    raise
                self.batch_size = most // 2

    def shard(
        self, rows: Int[np.ndarray, " contexts"], samples: int, advance: Callable[[int], None]
    ) -> Shard:
        parts: list[list[Tensor]] = []

        def remaining(most: int) -> None:
            done = sum(len(part[0]) for part in parts)
            groups = groups_of(rows[done:], min(max(most // samples, 1), CONTEXTS_IN_MEMORY))
            for group, batch in zip(groups, self.source.prefetched(groups), strict=True):
                parts.append(self._outputs(batch, self._noise(group, samples), most))
                advance(len(group))

        self._within_memory(remaining)
        episodes = rows if self.source.episodes is None else self.source.episodes[rows]
        labels = (torch.tensor(label, dtype=torch.int64) for label in (rows, episodes))
        columns = map(torch.cat, zip(*parts, strict=True))
        return Shard(*(*columns, *labels, self.teacher.scale.cpu(), self.probe))

    def _outputs(self, batch: Batch, noise: Tensor, max_rows: int) -> list[Tensor]:
        teacher, (contexts, samples) = self.teacher, noise.shape[:2]
        condition = teacher.condition(batch)
        features, one_step = teacher.probe(batch, self.probe, self.probe_time, condition)
        if not features.isfinite().all():
            raise ValueError("The teacher's features, the projection's input, contain NaN or infinity.")
        chunks, offset = teacher.sample(batch, noise, condition, max_rows), teacher.units(batch)[1]
        draws = noise[:, : samples // 2 if self.antithetic else 0, :, : teacher.layout.dim]
        outputs = features, one_step, chunks, draws, offset.expand(contexts, -1, -1)
        return [output.to("cpu", copy=True) for output in outputs]

    def _noise(self, rows: np.ndarray, samples: int) -> Float[Tensor, "contexts samples horizon noise_dim"]:
        """Each context has its own stream, so its noise does not depend on batching or resuming."""
        shape = (samples // 2 if self.antithetic else samples, *self.teacher.noise_shape)
        draws = [
            _stream(self.seed, _SAMPLES, row).standard_normal(shape, np.float32) for row in rows.tolist()
        ]
        noise = torch.from_numpy(np.stack(draws))
        return torch.cat([noise, -noise], dim=1) if self.antithetic else noise
