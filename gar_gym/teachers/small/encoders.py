"""The small flow transformer's observation encoder."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping, Sequence
from itertools import pairwise

import torch
from jaxtyping import Float, Shaped
from torch import Tensor, nn

from gar_gym.support.modules import Standardizer


def is_image(shape: Sequence[int]) -> bool:
    """Whether one frame of this shape is a channels-last picture."""
    return len(shape) == 3 and shape[2] in (1, 3) and min(shape[:2]) >= 16


WORD_BUCKETS = 128


def word_counts(texts: Sequence[str]) -> Float[Tensor, "texts buckets"]:
    """How often each word, and each pair of neighbouring words, occurs; hashed, so with no vocabulary."""
    counts = {text: torch.zeros(WORD_BUCKETS, dtype=torch.float32) for text in texts}
    for text, row in counts.items():
        words = text.lower().split()
        for term in (*words, *map(" ".join, pairwise(words))):
            row[zlib.crc32(term.encode()) % WORD_BUCKETS] += 1
    return torch.stack([counts[text] for text in texts])


class _Vector(nn.Module):
    def __init__(self, shape: Sequence[int], angles: Sequence[int]) -> None:
        super().__init__()
        self.angles = list(angles)
        self.plain = [index for index in range(math.prod(shape)) if index not in angles]
        self.size = len(self.plain) + 2 * len(angles)
        self.standardize = Standardizer(self.size)

    def rows(self, frames: Shaped[Tensor, "frames ..."]) -> Float[Tensor, "frames size"]:
        flat = frames.reshape(len(frames), -1).to(self.standardize.mean.dtype)
        if not self.angles:
            return flat
        angles = flat[:, self.angles]
        return torch.cat([flat[:, self.plain], angles.sin(), angles.cos()], dim=1)

    def forward(self, frames: Shaped[Tensor, "frames ..."]) -> Float[Tensor, "frames size"]:
        return self.standardize(self.rows(frames))


class _Words(nn.Module):
    """A few numbers for a text, so that its many buckets do not drown the state."""

    size = 8

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Linear(WORD_BUCKETS, self.size)

    def forward(self, counts: Float[Tensor, "frames buckets"]) -> Float[Tensor, "frames size"]:
        return self.embed(counts.to(self.embed.weight))


class _Image(nn.Module):
    """Convolutions, then the expected position of each channel's activation (a spatial softmax)."""

    size = 64

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.standardize = Standardizer(channels)
        self.convolutions = nn.Sequential(
            nn.Conv2d(channels, 16, 5, stride=2, padding=2),
            nn.GELU(),
            nn.Conv2d(16, 32, 3, stride=2, padding=1),
            nn.GELU(),
            nn.Conv2d(32, self.size // 2, 3, padding=1),
        )

    def rows(self, frames: Shaped[Tensor, "frames h w c"]) -> Float[Tensor, "pixels c"]:
        return frames.flatten(0, 2).to(self.standardize.mean.dtype)

    def forward(self, frames: Shaped[Tensor, "frames h w c"]) -> Float[Tensor, "frames size"]:
        maps = self.convolutions(self.standardize(self.rows(frames)).view(frames.shape).permute(0, 3, 1, 2))
        weights = maps.flatten(2).softmax(-1).view(maps.shape)
        marginals = weights.sum(2), weights.sum(3)
        return torch.cat([m @ torch.linspace(-2, 2, m.shape[-1]).to(m) for m in marginals], dim=1)


class ObservationEncoder(nn.Module):
    """Named arrays, each ``[batch, (frames,) ...]``, to one vector ``[batch, width]``.

    The keys in ``texts`` hold ``word_counts``, which have no history.
    """

    def __init__(
        self,
        shapes: Mapping[str, Sequence[int]],
        texts: Sequence[str],
        angles: Sequence[int],
        frames: int,
        hidden: int,
        width: int,
    ) -> None:
        super().__init__()
        self.shapes, self.texts = shapes, texts
        self._parts = [
            _Image(shape[2]) if is_image(shape) else _Vector(shape, angles if key == "state" else ())
            for key, shape in shapes.items()
        ]
        self._words = [_Words() for _ in texts]
        self.words = nn.ModuleList(self._words)
        self.parts = nn.ModuleList(self._parts)
        self.mix = nn.Sequential(
            nn.Linear(frames * sum(part.size for part in self._parts) + len(texts) * _Words.size, hidden),
            nn.GELU(),
            nn.Linear(hidden, hidden),
            nn.GELU(),
            nn.Linear(hidden, width),
        )

    def calibrate(self, frames: Mapping[str, Tensor]) -> None:
        """Take input statistics from a sample of single frames."""
        for key, part in zip(self.shapes, self._parts, strict=True):
            part.standardize.calibrate(part.rows(frames[key]))

    def pixel_ranges(self) -> dict[str, list[int]]:
        """Of the colour pictures, as their statistics show. Teachers of format 1 do not record them."""
        ranges = {}
        for (key, shape), part in zip(self.shapes.items(), self._parts, strict=True):
            if len(shape) == 3 and 3 in (shape[0], shape[2]):
                mean, spread = part.standardize.mean, part.standardize.spread
                if mean.min() >= 0 and 4 < mean.mean() <= 255:
                    ranges[key] = [0, 255]
                elif mean.abs().max() <= 1 and spread.max() < 1:
                    ranges[key] = [-1, 1]
        return ranges

    def forward(self, observations: Mapping[str, Tensor]) -> Float[Tensor, "batch width"]:
        codes = [
            part(observations[key].reshape(-1, *shape)).reshape(len(observations[key]), -1)
            for (key, shape), part in zip(self.shapes.items(), self._parts, strict=True)
        ]
        codes += [words(observations[key]) for key, words in zip(self.texts, self._words, strict=True)]
        return self.mix(torch.cat(codes, dim=1))
