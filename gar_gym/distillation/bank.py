"""The teacher's features and samples, on disk in shards."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxtyping import Float, Int
from torch import Tensor

from gar_gym import storage
from gar_gym.distillation.contexts import Split
from gar_wrappers import ActionLayout


@dataclass(frozen=True)
class Shard:
    """Consecutive contexts. ``offset + scale * samples`` is in environment units; ``noise`` is ε★."""

    features: Float[Tensor, "contexts execute features"]
    one_step: Float[Tensor, "contexts execute dim"]
    samples: Float[Tensor, "contexts samples execute dim"]
    offset: Float[Tensor, "contexts #execute dim"]
    row: Int[Tensor, " contexts"]
    episode: Int[Tensor, " contexts"]
    split: Int[Tensor, " contexts"]
    scale: Float[Tensor, "execute dim"]
    noise: Float[Tensor, "horizon noise_dim"]

    def decoded(self) -> Float[Tensor, "contexts samples execute dim"]:
        return self.offset[:, None] + self.scale * self.samples


def shard_path(folder: Path, index: int) -> Path:
    return folder / f"shard-{index:05d}.safetensors"


class Bank:
    """A folder that ``collect`` wrote. Iterating reads its shards one at a time."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self.manifest = manifest = storage.read_manifest(self.folder, "bank")
        with storage.reading(self.folder / "bank.json"):
            self.teacher: dict[str, Any] = manifest["teacher"]
            self.layout = ActionLayout.from_dict(self.teacher["layout"])
            self.samples: int = int(manifest["samples"])
            self.noise_scheme: str = manifest["noise_scheme"]
            self.counts = {split: int(manifest["contexts"][split.name.lower()]) for split in Split}
            self._shard_size = int(manifest["shard_size"])
            self.shard_count = math.ceil(len(self) / max(self._shard_size, 1))

    def __len__(self) -> int:
        return sum(self.counts.values())

    def shards_present(self) -> int:
        return len(list(self.folder.glob("shard-*.safetensors")))

    def __iter__(self) -> Iterator[Shard]:
        if (present := self.shards_present()) < self.shard_count:
            raise ValueError(
                f"The bank at {self.folder} is incomplete: it has {present} of {self.shard_count} shards. "
                "Run the same collection again to finish it."
            )
        for index in range(self.shard_count):
            path = shard_path(self.folder, index)
            tensors = storage.read_tensors(path)
            with storage.reading(path):
                shard, contexts = (
                    Shard(**tensors),
                    min(self._shard_size, len(self) - index * self._shard_size),
                )
                if shard.samples.shape != (contexts, self.samples, *self.layout.shape):
                    raise ValueError(f"its samples, {tuple(shard.samples.shape)}, do not match bank.json")
            yield shard
