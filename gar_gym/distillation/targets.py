"""Reading banks into the columns that a fit needs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from gar_gym.distillation.bank import Bank, Shard
from gar_gym.distillation.contexts import Split
from gar_gym.distributions import Coordinates
from gar_gym.teachers.thresholds import require_clear_thresholds


@dataclass
class Targets:
    """Fitting contexts, then tuning contexts. ``columns`` holds what the recipe made of the samples."""

    features: Float[Tensor, "contexts execute features"]
    one_step: Float[Tensor, "contexts execute dim"]
    columns: dict[str, Tensor]
    fitting: Int[Tensor, " fitting"]
    tuning: Int[Tensor, " tuning"]


def find_coordinates(banks: Sequence[Bank]) -> Coordinates:
    """A coordinate is constant if its scale is zero, or if it never varies beyond float32 rounding."""
    layout = banks[0].layout
    low, high = (torch.full(layout.shape, end, dtype=torch.float32) for end in (torch.inf, -torch.inf))
    firsts = []
    for bank in banks:
        for shard in bank.shards():
            low, high = low.minimum(shard.samples.amin((0, 1))), high.maximum(shard.samples.amax((0, 1)))
            firsts.append((shard.offset + shard.scale * shard.samples[:, 0])[:, 0])
    require_clear_thresholds(layout, torch.cat(firsts).numpy(), "The teacher's outputs")
    middle = (low + high) / 2
    return Coordinates(layout, (high - low <= 4e-6 + 1e-6 * middle.abs()) | (shard.scale == 0), middle)


def gather(
    banks: Sequence[Bank], summarize: Callable[[Shard], dict[str, Tensor]], device: torch.device
) -> Targets:
    """Read one shard at a time, and keep of its samples only what ``summarize`` returns."""
    counts = [sum(bank.counts[split] for bank in banks) for split in (Split.FITTING, Split.TUNING)]
    shards = (
        shard for split in (Split.FITTING, Split.TUNING) for bank in banks for shard in bank.shards(split)
    )
    parts, first = defaultdict(list), 0
    for shard in shards:
        if not first:  # filled in place, since joining the largest column would briefly double it
            features = shard.features.new_empty(sum(counts), *shard.features.shape[1:], device=device)
        features[first : first + len(shard.row)] = shard.features
        first += len(shard.row)
        for name, part in {"one_step": shard.one_step, **summarize(shard)}.items():
            parts[name].append(part.to(device, copy=True))
    columns = {name: torch.cat(parts.pop(name)) for name in list(parts)}
    return Targets(
        features, columns.pop("one_step"), columns, *torch.arange(first, device=device).split(counts)
    )
