"""The passes that a mixture is fitted to: one for each sample, from that sample's own noise."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from jaxtyping import Float
from scipy.special import ndtri
from torch import Tensor

from gar_gym.teachers import Teacher
from gar_gym.teachers.observations import Batch

type Noise = Float[Tensor, "*leading draws horizon noise_dim"]

# The most samples of one context that get a pass; and how many sums stand for a sampler's draws.
MOST_PASSES, _MOST_SUMS = 32, 4


@dataclass(frozen=True)
class PassPlan:
    """How a noise becomes the input of each pass, and what the readouts are told of it.

    Attributes:
        times: Of the passes.
        weights: For each pass, how much of each of the sampler's draws is in ``x`` at its time.
        channels: How many of the noise's are used. Padding is left at zero, where it disturbs no feature.
        is_precise: Whether the teacher computes in float32 or better.
    """

    times: list[float]
    weights: list[list[float]]
    channels: int
    is_precise: bool = True

    @classmethod
    def of(cls, teacher: Teacher, probe_time: float, passes: int, channels: int) -> PassPlan:
        """A second pass is made halfway from the first to the action."""
        sampler, times = teacher.sampler, [probe_time]
        if passes == 2:
            if not (later := [time for time in sampler.probe_times if time > probe_time]):
                raise ValueError(
                    f"passes=2 needs a step of the sampler after probe_time={probe_time}, and it has none."
                )
            times.append(max(sampler.nearest_probe_time((1 + probe_time) / 2), float(min(later))))
        return cls(
            times,
            [list(map(float, sampler.noise_weights(time))) for time in times],
            channels,
            teacher.is_precise,
        )

    @property
    def draws(self) -> int:
        return len(self.weights[0])

    def starts(self, noise: Noise) -> Float[Tensor, "*leading passes horizon noise_dim"]:
        starts = torch.einsum("pd,...dha->...pha", noise.new_tensor(self.weights), noise)
        starts[..., self.channels :] = 0
        return starts

    @property
    def runs(self) -> list[tuple[int, int]]:
        """Of consecutive draws. The late runs are short, as late draws matter most."""
        from_the_end = np.geomspace(1, self.draws, _MOST_SUMS).round().astype(int)
        return list(pairwise(np.unique([self.draws, *(self.draws - from_the_end)]).tolist()))

    def sums(self, noise: Noise) -> Float[Tensor, "*leading horizon runs*channels"]:
        """The sum of each run, with unit variance."""
        return torch.cat(
            [noise[..., a:b, :, : self.channels].sum(-3) / (b - a) ** 0.5 for a, b in self.runs], -1
        )

    def cues(self, noise: Noise, temperature: Float[Tensor, "*leading"]) -> Float[Tensor, "*leading cues"]:
        """``noise`` has been multiplied by its temperature."""
        return torch.cat([self.sums(noise).flatten(-2), temperature[..., None]], -1)

    def fixed_noises(
        self, count: int, x_shape: Sequence[int], response: Float[Tensor, "cues-1 d"], seed: int
    ) -> Noise:
        """Antithetic noises that stand for all others as well as so few can.

        ``response`` is the chunk's linear response to the sums. Along the directions that move it most,
        the noises are evenly spread over the normal's quantiles, and exactly uncorrelated.
        """
        pairs, rng = -(-count // 2), np.random.default_rng(seed)
        directions = np.linalg.svd(response.double().numpy(force=True)).U
        blocks = [_stratified(pairs, rng) for _ in range(0, len(directions), pairs)]
        sums = np.hstack(blocks)[:, : len(directions)] @ directions.T
        sums = sums.reshape(pairs, 1, x_shape[0], len(self.runs), self.channels)
        noise = np.zeros((pairs, self.draws, *x_shape), np.float32)
        for run, (a, b) in enumerate(self.runs):
            free = rng.standard_normal((pairs, b - a, x_shape[0], self.channels))
            free -= free.mean(1, keepdims=True)
            noise[:, a:b, :, : self.channels] = free + sums[..., run, :] / (b - a) ** 0.5
        return torch.from_numpy(np.stack([noise, -noise], 1)).flatten(0, 1)[:count]


def used_channels(teacher: Teacher, batch: Batch) -> int:
    """How many of ``x``'s channels come before its padding: those that ``decode`` never reads."""
    if teacher.decode is None:
        return teacher.layout.dim
    (horizon, width), generator = teacher.x_shape, torch.Generator().manual_seed(0)
    x = 0.2 * torch.randn(horizon, width, generator=generator, dtype=torch.float32)
    moved = x + 0.3 * torch.eye(width + 1, width, dtype=torch.float32)[:, None]  # the last row is not
    with teacher.frozen():
        chunks = teacher.executed(moved.to(teacher.device), batch, np.zeros(width + 1, int))
    is_read = ~torch.isclose(chunks[:-1], chunks[-1]).flatten(1).all(1)
    return int(is_read.nonzero().max()) + 1 if is_read.any() else width


def _stratified(size: int, rng: np.random.Generator) -> Float[np.ndarray, "size size"]:
    """Orthogonal columns of unit variance. With their negatives, the first are normal quantiles."""
    quantiles, columns = (
        ndtri(0.5 + np.arange(1, size + 1) / (2 * size + 2)),
        rng.standard_normal((size, size)),
    )
    for _ in range(10):
        columns = np.linalg.qr(np.copysign(quantiles[np.abs(columns).argsort(0).argsort(0)], columns)).Q
    return columns * size**0.5


@dataclass(frozen=True)
class Passes:
    """What a bank keeps of them, beside a shard. The features are ``centre + unit * deviation``.

    That split lets the largest part be stored in float16. ``end`` is the last pass's prediction.
    """

    centre: Float[Tensor, "contexts 1 execute features"]
    unit: Float[Tensor, "contexts 1 1 features"]
    deviation: Float[Tensor, "contexts samples execute features"]
    end: Float[Tensor, "contexts samples execute dim"]
    cues: Float[Tensor, "contexts samples cues"]
    samples: Float[Tensor, "contexts samples execute dim"]
    offset: Float[Tensor, "contexts 1 execute_or_1 dim"]
    scale: Float[Tensor, "execute dim"]

    def features(self) -> Float[Tensor, "contexts samples execute features"]:
        return torch.addcmul(self.centre, self.unit, self.deviation)


def packed(features: Float[Tensor, "contexts samples execute features"]) -> tuple[Tensor, Tensor, Tensor]:
    """The first three fields of ``Passes``."""
    centre = features.mean(1, keepdim=True)
    unit = (deviation := features - centre).abs().amax((1, 2), keepdim=True).clamp_min(1e-30)
    return centre, unit, (deviation / unit).half()
