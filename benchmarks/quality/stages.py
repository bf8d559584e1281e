"""The slow steps of the reference benchmark. Each keeps its result, so a run resumes where it stopped."""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks.runs import claim
from benchmarks.tasks import Task
from gar_gym import GARPolicy, TeacherPolicy, collect, distill
from gar_gym.distillation.accuracy import moment_errors
from gar_gym.distillation.contexts import Split
from gar_gym.distillation.sources import Source
from gar_gym.evaluation import Evaluation, compare
from gar_gym.policies.base import Policy
from gar_gym.support import storage
from gar_gym.support.arrays import digest
from gar_gym.support.progress import progress_bar

FRESH_SAMPLES = 1024
EVALUATION_SEED = 2027  # never used while choosing teachers or recipes
# The arguments of ``distill``, beside the demonstrations and the environment.
FITS = {
    "default": {},
    "two-passes": {"passes": 2},
    "one-gaussian": {"components": 1},
    "no-env": {"env": None},
    "no-env-one-gaussian": {"env": None, "components": 1},
}


class Stages:
    def __init__(self, task: Task, out: Path, pusht_zarr: Path | None = None, device: str = "cpu") -> None:
        self.teacher, self.demonstrations = task.teacher().to(device), task.demonstrations(pusht_zarr)
        self.data = digest(torch.tensor(part) for part in vars(self.demonstrations).values())
        self.task, self.folder = task, claim(out / task.name, demonstrations=self.data, device=device)
        self.source = Source(self.teacher, self.demonstrations)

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

    def fitted(self, name: str = "default") -> GARPolicy:
        options = {"env": self.task.make_env, **FITS[name]}
        return self.policy(name, lambda: distill(self.teacher, self.demonstrations, **options))

    def evaluation(self, name: str, policy: Policy, episodes: int) -> Evaluation:
        options = {
            "seed": EVALUATION_SEED,
            "num_envs": self.task.num_envs,
            "out": self.folder / "episodes" / name,
        }
        return compare({name: policy}, self.task.make_env, episodes, **options)[name]

    def truth(self) -> dict[str, Tensor]:
        """Moments of fresh teacher samples at the paper recipe's evaluation contexts."""
        path = self.folder / "truth.safetensors"
        if not path.exists():
            bank = collect(self.teacher, self.demonstrations, self.folder / "paper-bank", recipe="paper")
            rows = torch.cat([shard.row for shard in bank.shards(Split.EVALUATION)])
            generator, moments = torch.Generator().manual_seed(1), []
            with progress_bar("Sampling held-out contexts", len(rows)) as advance:
                for row in rows.tolist():
                    noise = torch.randn(1, FRESH_SAMPLES, *self.teacher.noise_shape, generator=generator)
                    samples = self.teacher.sample(self.source.read(np.array([row])), noise)[0]
                    moments.append(torch.stack([samples.mean(0), samples.var(0)]))
                    advance(1)
            mean, variance = torch.stack(moments, dim=1)
            storage.write_tensors(path, {"rows": rows, "mean": mean.clone(), "variance": variance.clone()})
        return storage.read_tensors(path)

    def held_out(self) -> np.ndarray:
        return self.source.read(self.truth()["rows"].numpy())

    def errors(self, policy: GARPolicy) -> dict:
        """The paper's Table 1, in the teacher's normalised units."""
        truth, distribution = self.truth(), policy.gaussian().distribution(self.held_out())
        true = (
            distribution.coordinates.motion(truth[key].to(distribution.scale)) for key in ("mean", "variance")
        )
        return moment_errors(distribution.gaussian.loc, distribution.gaussian.variance(), *true)

    def smoothness(self, policy: Policy) -> dict[str, float | None]:
        """Mean absolute second difference of the motion, and command flips, as ratios to the teacher's."""
        contexts = self.held_out().repeat(16, axis=0)
        is_command = np.isin(range(policy.layout.dim), [command.index for command in policy.layout.commands])
        ours, theirs = policy.act(contexts, seed=0), TeacherPolicy(self.teacher).act(contexts, seed=1)

        def ratio(channels: np.ndarray, order: int) -> float | None:
            sizes = [np.abs(np.diff(chunks[..., channels], order, axis=1)).sum() for chunks in (ours, theirs)]
            return float(sizes[0] / sizes[1]) if sizes[1] else None

        return {"jitter": ratio(~is_command, 2), "flips": ratio(is_command, 1)}
