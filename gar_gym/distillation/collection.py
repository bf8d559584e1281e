"""Running the teacher over contexts, into a bank."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from gar_gym.distillation.bank import (
    Bank,
    Shard,
    bank_job,
    by_name,
    is_whole,
    passes_each,
    passes_path,
    shard_path,
)
from gar_gym.distillation.collector import SELECTION, Collector, stream
from gar_gym.distillation.contexts import Split, select_contexts
from gar_gym.distillation.passes import Passes
from gar_gym.distillation.recipes import Recipe, resolve
from gar_gym.distillation.selections import Selection, require_one_choice, selected_rows
from gar_gym.distillation.sources import Source
from gar_gym.support import storage
from gar_gym.support.cluster import Cluster, on_own_gpu
from gar_gym.support.jobs import Job, OtherJobError
from gar_gym.support.progress import progress_bar
from gar_gym.teachers.fingerprint import fingerprint
from gar_gym.teachers.teacher import Teacher, require_teacher
from gar_gym.teachers.thresholds import require_clear_thresholds
from gar_wrappers.identity import differences
from gar_wrappers.layout import whole_number

_SHARD_CONTEXTS, _SHARD_FLOATS, _SHARD_POSITIONS = 256, 4_000_000, 32_768
_RANDOM_DATASET = (
    "The dataset gives other values each time that a row is read. To resume, seed its augmentation in "
    "the same way before each run, or turn it off."
)


def collect(
    teacher: Teacher,
    observations: Any,
    out: str | Path,
    *,
    recipe: str | Recipe = "default",
    episodes: Any = None,
    selection: str | Selection | None = None,
    contexts: int | None = None,
    samples: int | None = None,
    probe_time: float | None = None,
    components: int | None = None,
    passes: int | None = None,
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
        contexts, samples, probe_time, passes: Override the recipe's.
        components: 1 leaves out the passes that only a mixture needs. Any other count serves every mixture.
        batch_size: The most chunks in one call of the network. By default 256, or 4,096 on a GPU. It is
            halved whenever memory runs out.
        cluster: Spread the shards over Ray. Its workers must see the teacher's and the observations' files.
        action_extent: How far each action channel can range. By default, as in the demonstrations.
        notes: JSON to keep in ``bank.json``.
    """
    require_teacher(teacher)
    overrides = {"contexts": contexts, "samples": samples, "components": components, "passes": passes}
    recipe, out = resolve(recipe, teacher.sampler.passes, probe_time=probe_time, **overrides), Path(out)
    recipe = as_begun(recipe, out)
    if recipe.components == 1 and (out / "bank.json").is_file() and (begun := Bank(out).pass_plan):
        recipe = replace(recipe, components=None, passes=len(begun.times))  # it serves a Gaussian too
    source = Source(teacher, observations, episodes)
    collector = Collector(teacher, source, recipe, whole_number("seed", seed, minimum=0), batch_size)
    if selection is None:
        rng = stream(seed, SELECTION)
        rows = select_contexts(source.groups(), recipe.context_limits, recipe.head.margins, rng)
    else:
        require_one_choice(selection, contexts)
        rows = selected_rows(selection, observations)
    counts = {split: len(rows[split]) for split in Split}
    draws, chunk_floats = recipe.samples_for(counts), teacher.layout.horizon * teacher.layout.dim
    sizes = {s: min(max(_SHARD_FLOATS // (draws[s] * chunk_floats), 1), _SHARD_CONTEXTS) for s in Split}
    for split in (Split.FITTING, Split.TUNING) if collector.passes else ():
        positions = collector.passes * passes_each(split, draws[split]) * teacher.layout.execute
        sizes[split] = min(sizes[split], max(_SHARD_POSITIONS // positions, 1))
    observed = source.identity(np.concatenate(list(rows.values())), progress)
    pieces = [(split, first) for split in Split for first in range(0, counts[split], sizes[split])]

    def is_done(split: Split, first: int) -> bool:
        return is_whole(
            shard_path(out, split, first), bool(collector.passes * passes_each(split, draws[split]))
        )

    def left(weights: Mapping[Split, int]) -> int:
        lacking = (piece for piece in pieces if not is_done(*piece))
        return sum(weights[split] * min(sizes[split], counts[split] - first) for split, first in lacking)

    if progress and (contexts_left := left(dict.fromkeys(Split, 1))):
        collector.forecast(rows[Split.FITTING], contexts_left, left(draws))
    collector.require_sound_teacher(rows[Split.FITTING], action_extent)
    identity: dict[str, Any] = {
        **observed,
        "teacher": fingerprint(teacher),
        "contexts": by_name(counts),
        "samples": by_name(draws),
        "shard_size": by_name(sizes),
        "noise_scheme": recipe.noise_scheme,
        **({} if collector.chooses else {"probe_time": collector.probe_time}),
        "probe_is_chosen": collector.chooses,
        "mixture_passes": collector.passes,
        "seed": collector.seed,
    }
    job = bank_job(out, identity)

    watch = teacher.watch()

    def make(
        piece: tuple[Split, int], advance: Callable[[int], None] = lambda _: None
    ) -> tuple[Shard, Passes | None]:
        split, first = piece
        return collector.shard(rows[split][first : first + sizes[split]], draws[split], advance, split)

    with storage.sole_writer(out):
        earlier = _resumed(job, collector, rows[Split.FITTING], [shard_path(out, *piece) for piece in pieces])
        pieces = [piece for piece in pieces if not is_done(*piece)]
        trial = (
            collector.choose_probe(rows, left(draws), progress) if collector.chooses and not earlier else {}
        )
        plan = {"pass_plan": asdict(collector.plan(collector.probe_time))} if collector.passes else {}
        with progress_bar("Sampling the teacher", sum(counts.values()), progress) as advance:
            advance(sum(counts.values()) - left(dict.fromkeys(Split, 1)))
            made = (
                cluster.map_unordered(on_own_gpu(make, [teacher]), pieces)
                if cluster
                else ((p, make(p, advance)) for p in pieces)
            )
            for piece, (shard, own_passes) in made:
                if not watch.is_quiet() and differences(identity["teacher"], fingerprint(teacher)):
                    raise ValueError("The teacher changed while it was being sampled. Is it being trained?")
                if not job.has_begun:
                    require_clear_thresholds(teacher.layout, shard.decoded().numpy(), "The teacher's outputs")
                job.begin(origin=teacher.origin, **trial, **plan, **(notes or {}))
                if own_passes is not None:
                    storage.write_tensors(passes_path(shard_path(out, *piece)), vars(own_passes))
                storage.write_tensors(shard_path(out, *piece), vars(shard))
                advance(len(shard.row) if cluster else 0)
    return Bank(out)


def as_begun(recipe: Recipe, bank: Path) -> Recipe:
    """A bank from before there were mixtures goes on as a single Gaussian's, unless one is asked for."""
    is_old = (bank / "bank.json").is_file() and "mixture_passes" not in Bank(bank).manifest
    return (
        replace(recipe, components=1)
        if is_old and recipe.components is None and recipe.passes == 1
        else recipe
    )


def _resumed(job: Job, collector: Collector, rows: np.ndarray, paths: list[Path]) -> bool:
    """Whether the folder holds the start of this very collection. The collector then takes its probe."""
    try:
        earlier = job.resume()
    except OtherJobError as error:
        if collector.source.is_random(rows):
            raise OtherJobError(f"{error} {_RANDOM_DATASET}") from None
        raise
    if earlier is None:
        return False
    collector.probe_time = Bank(job.folder).probe_time
    if not collector.repeats([path for path in paths if path.exists()]) and not collector.source.is_random(
        rows
    ):
        job.refuse(["teacher (its samples at these very observations)"])
    return True
