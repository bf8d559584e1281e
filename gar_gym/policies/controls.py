"""The paper's controls: GAR's commands, with its motion replaced in one way or another."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from gar_gym.distributions import ChunkDistribution, FullGaussian
from gar_gym.policies.base import Policy
from gar_gym.policies.gar import GARPolicy, Variant, require_gar
from gar_gym.teachers.observations import Batch
from gar_gym.teachers.verification import require_verified
from gar_wrappers.layout import whole_number
from gar_wrappers.names import require_known

BANK_SAMPLES = 256


class FixedCovariancePolicy(Variant):
    """GAR's mean and commands, with its covariance averaged over the fitting contexts."""

    def __init__(self, policy: GARPolicy, seed: int | None = None) -> None:
        super().__init__(policy, seed)
        if (factor := self.policy.readouts.average_factor) is None:
            raise ValueError(
                "These readouts do not hold their average covariance: they were trained further, fitted by "
                "gar-gym 0.1, or have too many coordinates. Fit them again for the fixed-covariance control."
            )
        self._factor = factor

    def with_fixed_covariance(self, own: ChunkDistribution) -> ChunkDistribution:
        gaussian = FullGaussian(own.gaussian.loc, self._factor.to(own.gaussian.loc))
        return ChunkDistribution(gaussian, own.commands, own.coordinates, own.scale, own.offset)

    @torch.no_grad()
    def _chunks(self, batch: Batch, noise: Tensor | None) -> Tensor:
        distribution = self.with_fixed_covariance(self.policy.read_out(*self.policy.teacher_pass(batch)))
        return distribution.mode if noise is None else distribution.from_noise(noise.to(distribution.scale))


class TeacherMomentsPolicy(Variant):
    """At each decision it draws ``samples`` chunks from the teacher, and makes the motion from those.

    Args:
        motion: ``"full"`` or ``"diagonal"``, a Gaussian with their moments; ``"sample"``, one of them;
            ``"mean"``, their mean; or ``"mean-gar-noise"``, their mean with GAR's covariance.
    """

    _runs_sampler = True

    def __init__(
        self, policy: GARPolicy, motion: str, samples: int = BANK_SAMPLES, seed: int | None = None
    ) -> None:
        super().__init__(policy, seed)
        require_verified(policy.eager_teacher)
        require_known("motion", motion, ("full", "diagonal", "sample", "mean", "mean-gar-noise"))
        self.motion = motion
        # One of many independent samples is one sample.
        self.samples = 1 if motion == "sample" else whole_number("samples", samples, minimum=2)
        each = math.prod(self.teacher.noise_shape)
        self._sizes = [self.samples * each, self.samples, math.prod(self.layout.shape)]
        self._noise_shape = (sum(self._sizes),)

    def identity(self) -> dict[str, Any]:
        return {**super().identity(), "motion": self.motion, "samples": self.samples}

    @torch.no_grad()
    def _chunks(self, batch: Batch, noise: Tensor | None) -> Tensor:
        if noise is None:
            raise ValueError("A control that samples the teacher has no deterministic form.")
        teacher, condition = self.teacher, self.teacher.condition(batch)
        gar = self.policy.read_out(*self.policy.teacher_pass(batch, condition=condition))
        starts, weights, own = noise.to(gar.scale).split(self._sizes, -1)
        own, coordinates = own.unflatten(-1, self.layout.shape), gar.coordinates
        draws = teacher.sample(
            batch, starts.unflatten(-1, (self.samples, *teacher.noise_shape)), condition, teacher.default_rows
        )
        bank: Float[Tensor, "rows samples d"] = coordinates.motion(draws)
        mean = bank.mean(1)
        if self.motion == "full":  # a random sum of the deviations has their covariance, even a singular one
            mean = mean + (weights[..., None] * (bank - mean[:, None])).sum(1) / self.samples**0.5
        elif self.motion == "diagonal":
            mean = mean + bank.std(1, correction=0) * coordinates.motion(own)
        elif self.motion == "mean-gar-noise":
            mean = mean + gar.gaussian.color(coordinates.motion(own))
        chunks = torch.addcmul(gar.offset, gar.scale, coordinates.scatter(mean))
        return coordinates.with_commands(chunks, coordinates.commands(gar.from_noise(own)))


CONTROLS: dict[str, Callable[[GARPolicy], Policy]] = {
    "mean-only": GARPolicy.mean_only,
    "one-step": GARPolicy.one_step,
    "fixed-covariance": FixedCovariancePolicy,
    "teacher-full": partial(TeacherMomentsPolicy, motion="full"),
    "teacher-diagonal": partial(TeacherMomentsPolicy, motion="diagonal"),
    "teacher-sample": partial(TeacherMomentsPolicy, motion="sample"),
    "teacher-mean": partial(TeacherMomentsPolicy, motion="mean"),
    "teacher-mean-gar-noise": partial(TeacherMomentsPolicy, motion="mean-gar-noise"),
}


def control(name: str, policy: GARPolicy) -> Policy:
    """One of ``CONTROLS``, built on this policy."""
    require_known("control", name, CONTROLS)
    return CONTROLS[name](require_gar(policy))
