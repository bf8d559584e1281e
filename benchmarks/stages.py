"""The slow steps of the reference benchmark. Each keeps its result, so a run resumes where it stopped."""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks.tasks import Task
from gar_gym import GARPolicy, collect, distill, storage
from gar_gym.distillation.accuracy import moment_errors
from gar_gym.distillation.contexts import Split
from gar_gym.progress import progress_bar

FRESH_SAMPLES = 1024


class Stages:
    def __init__(self, task: Task, out: Path, pusht_zarr: Path | None = None, device: str = "cpu") -> None:
        self.task, self.folder = task, out / task.name
        self.teacher, self.demonstrations = task.teacher().to(device), task.demonstrations(pusht_zarr)

    def policy(self, name: str, make: Callable[[], GARPolicy]) -> GARPolicy:
        if not (self.folder / name).exists():
            start = time.perf_counter()
            policy = make()
            policy.readouts.summary |= {
                "seconds": time.perf_counter() - start,
                "device": str(self.teacher.device),
            }
            policy.save(self.folder / name)
        return GARPolicy.load(self.folder / name, self.teacher)

    def paper(self, covariance: str) -> GARPolicy:
        options = {"recipe": "paper", "covariance": covariance, "bank": self.folder / "paper-bank"}
        return self.policy(
            f"paper-{covariance}", lambda: distill(self.teacher, self.demonstrations, **options)
        )

    def truth(self) -> dict[str, Tensor]:
        """Moments of fresh teacher samples at the paper recipe's evaluation contexts."""
        path = self.folder / "truth.safetensors"
        if not path.exists():
            bank = collect(self.teacher, self.demonstrations, self.folder / "paper-bank", recipe="paper")
            rows = torch.cat([shard.row[shard.split == Split.EVALUATION] for shard in bank])
            generator, moments = torch.Generator().manual_seed(1), []
            with progress_bar("Sampling held-out contexts", len(rows)) as advance:
                for row in rows.tolist():
                    noise = torch.randn(1, FRESH_SAMPLES, *self.teacher.noise_shape, generator=generator)
                    samples = self.teacher.sample(self.demonstrations[row][None], noise)[0]
                    moments.append(torch.stack([samples.mean(0), samples.var(0)]))
                    advance(1)
            mean, variance = torch.stack(moments, dim=1)
            storage.write_tensors(path, {"rows": rows, "mean": mean.clone(), "variance": variance.clone()})
        return storage.read_tensors(path)

    def held_out(self) -> np.ndarray:
        return self.demonstrations.observations[self.truth()["rows"].numpy()]

    def errors(self, policy: GARPolicy) -> dict:
        """The paper's Table 1, in the teacher's normalised units."""
        truth, distribution = self.truth(), policy.distribution(self.held_out())
        true = (
            distribution.coordinates.motion(truth[key].to(distribution.scale)) for key in ("mean", "variance")
        )
        return moment_errors(distribution.gaussian.loc, distribution.gaussian.variance(), *true)
