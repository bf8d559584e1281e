"""Time and peak memory of collection and fitting, on random weights.

Run ``python -m benchmarks.speed.scaling``.
"""

from __future__ import annotations

import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import rich
import torch
import tyro
from gymnasium import spaces
from torch import Tensor, nn

from gar_gym import ActionLayout, Command, FlowTeacher, collect, fit
from gar_gym.cli.tables import table


class Pictures:
    """A dataset that makes each 128 × 128 image when asked, as a video reader would."""

    def __init__(self, count: int) -> None:
        self.count = count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, row: int) -> np.ndarray:
        return np.tile(np.random.default_rng(row).integers(256, size=(2, 2, 3), dtype=np.uint8), (64, 64, 1))


class WideFlow(nn.Module):
    """Cheap to run, but with features and chunks of a chosen size."""

    def __init__(self, horizon: int, dim: int, features: int) -> None:
        super().__init__()
        self.context, self.embed = nn.Linear(12, features), nn.Linear(dim, features)
        self.position, self.out = nn.Parameter(torch.randn(horizon, features)), nn.Linear(features, dim)

    def encode(self, images: Tensor) -> Tensor:
        return self.context(images[:, :2, :2].flatten(1) / 64 - 2)

    def velocity(self, condition: Tensor, x: Tensor, t: Tensor) -> Tensor:
        hidden = (
            condition[:, None] + self.embed(x + x.mean(1, keepdim=True)) + self.position + t[:, None, None]
        )
        return 4 * self.out(hidden.tanh_()) - x


def collect_bank(
    folder: Path, contexts: int, samples: int, shape: tuple[int, int, int], components: int
) -> None:
    torch.manual_seed(0)
    model = WideFlow(*shape)
    teacher = FlowTeacher(
        model,
        encode=model.encode,
        velocity=model.velocity,
        projection=model.out,
        num_steps=2,
        observation_space=spaces.Box(0, 255, (128, 128, 3), np.uint8),
        layout=ActionLayout(*shape[:2], commands=[Command(0)]),
    )
    options = {"recipe": "paper"} if samples > 30 else {"components": components}
    collect(teacher, Pictures(contexts * 6 // 5), folder, contexts=contexts, samples=samples, **options)


def fit_bank(folder: Path) -> None:
    fit(folder)


def _timed(function, *arguments) -> list[str]:
    start = time.perf_counter()
    function(*arguments)
    return [
        f"{time.perf_counter() - start:.1f}",
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f}",
    ]


def measured(function, *arguments) -> list[str]:
    """Seconds and peak gigabytes, in a process of its own."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_timed, function, *arguments).result()


def main(components: int = 1) -> None:
    rows = []
    for contexts, samples, shape in (
        (600, 384, (16, 7, 32)),
        (6000, 384, (16, 7, 32)),
        (60_000, 384, (16, 7, 32)),
        (200, 30, (50, 32, 1024)),
        (6000, 30, (16, 12, 1024)),
        (24_000, 30, (8, 7, 1024)),
    ):
        with TemporaryDirectory() as folder:
            collection = measured(collect_bank, Path(folder), contexts, samples, shape, components)
            fitting = measured(fit_bank, Path(folder)) if samples <= 30 else ["", ""]
        rows.append([f"{contexts:,}", str(samples), " × ".join(map(str, shape)), *collection, *fitting])
    headers = ["contexts", "samples", "horizon × dim × features", "collect s", "GB", "default fit s", "GB"]
    rich.print(table("Random weights, with image observations", headers, rows))


if __name__ == "__main__":
    tyro.cli(main)
