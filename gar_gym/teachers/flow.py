"""Any PyTorch flow policy, as a teacher."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from gar_gym.teachers.samplers import FlowSampler
from gar_gym.teachers.teacher import Teacher


class FlowTeacher(Teacher):
    """A frozen flow policy, whose ``x`` integrates ``velocity`` from noise.

    Args:
        velocity: ``(condition, x [B, horizon, noise_dim], t [B])`` to a velocity shaped like ``x``.
        num_steps: Equal steps of the deployed sampler.
        solver: ``"euler"``, ``"midpoint"``, ``"heun"`` or ``"rk4"``.
        times: The ends of the steps, in place of ``num_steps``. They rise from 0 at the noise to 1 at the
            action, whatever ``noise_at`` is.
        noise_at: 0 if the model's time runs from noise at t = 0 to the action. 1 if noise is at t = 1 and
            the velocity points from action to noise.
        options: The other arguments of ``Teacher``, which needs ``encode``, ``projection``,
            ``observation_space`` and ``layout``.
    """

    NETWORK = "velocity"
    sampler: FlowSampler

    def __init__(
        self,
        model: nn.Module,
        *,
        velocity: Callable[[Any, Tensor, Tensor], Tensor],
        num_steps: int | None = None,
        solver: str = "euler",
        times: Sequence[float] | None = None,
        noise_at: int = 0,
        **options: Any,
    ) -> None:
        super().__init__(
            model, network=velocity, sampler=FlowSampler(num_steps, solver, times, noise_at), **options
        )

    @property
    def velocity(self) -> Callable[[Any, Tensor, Tensor], Tensor]:
        return self.network

    @velocity.setter
    def velocity(self, function: Callable[[Any, Tensor, Tensor], Tensor]) -> None:
        self.network = function

    @property
    def num_steps(self) -> int:
        """Setting it gives the same solver that many equal steps."""
        return len(self.sampler.probe_times)

    @num_steps.setter
    def num_steps(self, count: int) -> None:
        self.sampler = FlowSampler(count, self.sampler.solver, None, self.noise_at)

    @property
    def noise_at(self) -> int:
        return self.sampler.noise_at
