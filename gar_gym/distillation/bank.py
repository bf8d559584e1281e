"""The teacher's features and samples, on disk in shards."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from gar_gym.distillation.contexts import Split
from gar_gym.distillation.passes import MOST_PASSES, Passes, PassPlan
from gar_gym.support import storage
from gar_gym.support.jobs import Job
from gar_gym.teachers.format_1 import migrated
from gar_wrappers import ActionLayout
from gar_wrappers.layout import whole_number


@dataclass(frozen=True)
class Shard:
    """Contexts of one split. ``offset + scale * samples`` is in environment units.

    ``row`` is a context's index in the observations, and ``noise`` is ε★. In an antithetic bank, ``draws``
    is the starting noise of the first half of the samples, without padding channels; otherwise it is empty.
    """

    features: Float[Tensor, "contexts execute features"]
    one_step: Float[Tensor, "contexts execute dim"]
    samples: Float[Tensor, "contexts samples execute dim"]
    draws: Float[Tensor, "contexts pairs horizon dim"]
    offset: Float[Tensor, "contexts execute_or_1 dim"]
    row: Int[Tensor, " contexts"]
    episode: Int[Tensor, " contexts"]
    scale: Float[Tensor, "execute dim"]
    noise: Float[Tensor, "horizon noise_dim"]

    def decoded(self) -> Float[Tensor, "contexts samples execute dim"]:
        return self.offset[:, None] + self.scale * self.samples


def by_name(values: Mapping[Split, int]) -> dict[str, int]:
    return {split.name.lower(): int(value) for split, value in values.items()}


def shard_path(folder: Path, split: Split, first: int) -> Path:
    """The shard that starts at this context of the split."""
    return folder / f"{split.name.lower()}-{first:07d}.safetensors"


def passes_path(shard: Path) -> Path:
    """Where a mixture's passes lie, beside a shard."""
    return shard.with_suffix(".passes.safetensors")


def is_whole(shard: Path, has_passes: bool) -> bool:
    return shard.exists() and (not has_passes or passes_path(shard).exists())


def passes_each(split: Split, samples: int) -> int:
    """How many passes a context of a mixture's bank has. A fitting one's last is that of a cool sample."""
    return 0 if split is Split.EVALUATION else min(samples, MOST_PASSES) + (split is Split.FITTING)


def bank_job(folder: Path, identity: Mapping[str, Any]) -> Job:
    def migrate(earlier: dict[str, Any]) -> dict[str, Any]:
        return {"mixture_passes": 0, **earlier, "teacher": migrated(earlier["teacher"])}

    return Job(folder, "bank", identity, migrate)


class Bank:
    """A folder that ``collect`` wrote. For each split, ``counts`` contexts have ``samples`` each."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self.manifest = manifest = storage.read_manifest(self.folder, "bank")
        with storage.reading(self.folder / "bank.json"):
            self.teacher: dict[str, Any] = migrated(manifest["teacher"])
            self.layout = ActionLayout.from_dict(self.teacher["layout"])
            self.noise_scheme: str = manifest["noise_scheme"]
            self.probe_time = float(manifest["probe_time"])
            self.pass_plan = PassPlan(**manifest["pass_plan"]) if manifest.get("mixture_passes") else None
            self.counts, self.samples, self._shard_sizes = (
                {split: whole_number(key, manifest[key][split.name.lower()], minimum) for split in Split}
                for key, minimum in (("contexts", 0), ("samples", 2), ("shard_size", 1))
            )

    def __len__(self) -> int:
        return sum(self.counts.values())

    @property
    def teacher_samples(self) -> int:
        """How many chunks the teacher drew for it, in all."""
        kept = sum(self.counts[split] * self.samples[split] for split in Split)
        cool = self.counts[Split.FITTING] if self.pass_plan else 0
        return kept + cool + self.manifest.get("trial_samples", 0)

    def subset(self, contexts: int, samples: int) -> Bank:
        """A view with so many evenly spaced fitting contexts, and only the first samples at each.

        It serves a single Gaussian.
        """
        return _Subset(self, contexts, samples)

    def missing_shards(self) -> int:
        """How many shards an interrupted collection has yet to write."""
        missing = 0
        for split in Split:  # by the files that are there, since a damaged manifest may list any number
            firsts, paths = self._firsts(split), self.folder.glob(f"{split.name.lower()}-*.safetensors")
            has_passes = bool(self.pass_plan and self.passes_each(split))
            stems = (path.stem.partition("-")[2] for path in paths if is_whole(path, has_passes))
            missing += -(-firsts.stop // firsts.step) - sum(
                stem.isdecimal() and int(stem) in firsts for stem in stems
            )
        return missing

    def shards(self, *splits: Split) -> Iterator[Shard]:
        """Read the shards of these splits (by default all), one at a time."""
        if missing := self.missing_shards():
            raise ValueError(
                f"The bank at {self.folder} is incomplete: it lacks {missing} of its shards. "
                "Run the same collection again to finish it."
            )
        for split in splits or Split:
            for first in self._firsts(split):
                path = shard_path(self.folder, split, first)
                contexts = min(self._shard_sizes[split], self.counts[split] - first)
                tensors = storage.read_tensors(path)
                with storage.reading(path):
                    shard = Shard(**tensors)
                    if shard.samples.shape != (contexts, self.samples[split], *self.layout.shape):
                        raise ValueError(f"its samples, {tuple(shard.samples.shape)}, do not match bank.json")
                    own = (part for name, part in tensors.items() if name not in ("scale", "noise"))
                    if any(len(part) != contexts for part in own) or shard.scale.shape != self.layout.shape:
                        raise ValueError("its tensors differ in size")
                yield shard

    def passes_each(self, split: Split) -> int:
        return passes_each(split, self.samples[split])

    def passes(self, split: Split) -> Iterator[Passes]:
        """Read what a mixture is fitted to, a shard at a time."""
        for first in self._firsts(split):
            tensors = storage.read_tensors(path := passes_path(shard_path(self.folder, split, first)))
            shape = min(self._shard_sizes[split], self.counts[split] - first), self.passes_each(split)
            with storage.reading(path):
                passes = Passes(**tensors)
                parts = passes.deviation, passes.end, passes.cues, passes.samples
                if any(part.shape[:2] != shape for part in parts):
                    raise ValueError("its tensors do not match bank.json")
            yield passes

    def _firsts(self, split: Split) -> range:
        return range(0, self.counts[split], self._shard_sizes[split])


class _Subset(Bank):
    def __init__(self, whole: Bank, contexts: int, samples: int) -> None:
        vars(self).update(vars(whole))
        most, deepest, paired = (
            whole.counts[Split.FITTING],
            whole.samples[Split.FITTING],
            whole.noise_scheme == "antithetic",
        )
        if (
            whole_number("contexts", contexts) > most
            or whole_number("samples", samples, 2) > deepest
            or (paired and samples % 2)
        ):
            raise ValueError(
                f"The bank has {most} fitting contexts with {deepest} samples{', in pairs' * paired}; "
                f"it cannot give {contexts} with {samples}."
            )
        self.pass_plan = None
        self._whole, self._kept = whole, torch.arange(contexts) * most // contexts
        self._columns = torch.arange(samples)
        if paired:
            self._columns = torch.cat([torch.arange(samples // 2), deepest // 2 + torch.arange(samples // 2)])
        self.counts = {**whole.counts, Split.FITTING: contexts}
        self.samples = {**whole.samples, Split.FITTING: samples, Split.TUNING: samples}

    def missing_shards(self) -> int:
        return self._whole.missing_shards()

    def shards(self, *splits: Split) -> Iterator[Shard]:
        for split in splits or Split:
            first = 0
            for shard in self._whole.shards(split):
                rows, first = torch.arange(len(shard.row)), first + len(shard.row)
                if split is Split.FITTING:
                    rows = rows[torch.isin(rows + first - len(rows), self._kept)]
                parts = {
                    name: part if name in ("scale", "noise") else part[rows]
                    for name, part in vars(shard).items()
                }
                if split is not Split.EVALUATION:
                    parts["samples"] = parts["samples"][:, self._columns]
                    parts["draws"] = parts["draws"][:, : len(self._columns) // 2]
                if len(rows):
                    yield Shard(**parts)
