"""The teacher as a policy: its whole sampler, or one raw pass."""

from __future__ import annotations

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from gar_gym.distributions import Coordinates
from gar_gym.policies.base import Policy
from gar_gym.support.arrays import digest
from gar_gym.teachers import Teacher
from gar_gym.teachers.observations import Batch, batch_size
from gar_gym.teachers.verification import require_verified


class _NativePolicy(Policy):
    """A policy that decodes the teacher's output as the teacher does: commands by their thresholds."""

    def __init__(self, teacher: Teacher, seed: int | None = None) -> None:
        super().__init__(teacher, seed)
        require_verified(teacher)
        self._noise_shape = teacher.noise_shape
        self._coordinates = Coordinates(self.layout)

    def _decode(self, x: Float[Tensor, "batch execute dim"], batch: Batch) -> Tensor:
        scale, offset = self.teacher.units(batch)
        chunks, coordinates = torch.addcmul(offset, scale, x).cpu(), self._coordinates
        return coordinates.with_commands(chunks, coordinates.levels(coordinates.is_on(chunks)))


class TeacherPolicy(_NativePolicy):
    """The teacher's own sampler. It has no mode: ``deterministic=True`` samples with zero noise."""

    _runs_sampler = True

    def _chunks(self, batch: Batch, noise: Tensor | None) -> Tensor:
        if noise is None:
            noise = torch.zeros(batch_size(batch), *self.teacher.noise_shape)
        return self._decode(self.teacher.sample(batch, noise[:, None])[:, 0], batch)


class OneStepPolicy(_NativePolicy):
    """The teacher's prediction from one pass at a fixed ``noise`` (by default zero), ``time`` from it.

    For a flow at time 0, that is ``ε★ + v(c, ε★, 0)``, and the default. Any other sampler's is halfway,
    since a prediction of the noise says next to nothing at the noisiest step.
    """

    def __init__(
        self,
        teacher: Teacher,
        noise: Float[Tensor, "horizon noise_dim"] | None = None,
        time: float | None = None,
    ) -> None:
        super().__init__(teacher)
        self.noise = torch.zeros(teacher.x_shape, dtype=torch.float32) if noise is None else noise
        time = (0.0 if teacher.sampler.is_flow else 0.5) if time is None else time
        self.time, self._noise_shape = teacher.sampler.nearest_probe_time(time), (0,)

    def identity(self) -> dict[str, Any]:
        return {**super().identity(), "noise": digest([self.noise]), "time": self.time}

    def _chunks(self, batch: Batch, noise: Tensor | None) -> Tensor:
        return self._decode(self.teacher.probe(batch, self.noise, self.time)[1], batch)
