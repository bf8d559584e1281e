"""Any PyTorch diffusion policy, as a teacher."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from gar_gym.teachers.samplers import DiffusionSampler
from gar_gym.teachers.teacher import Teacher


class DiffusionTeacher(Teacher):
    """A frozen diffusion policy, whose ``x`` is denoised by a scheduler from diffusers.

    Args:
        denoise: ``(condition, x [B, horizon, noise_dim], integer timesteps [B])`` to what the scheduler
            expects: the noise, the sample or v.
        scheduler: A ``DDPMScheduler`` or a ``DDIMScheduler``. It is copied, and left as it is.
        num_steps: The steps of the deployed sampler. By default those that ``set_timesteps`` gave the
            scheduler, or else all the steps of training.
        eta: DDIM's share of fresh noise at each step.
        options: The other arguments of ``Teacher``, which needs ``encode``, ``projection``,
            ``observation_space`` and ``layout``.
    """

    NETWORK = "denoise"

    def __init__(
        self,
        model: nn.Module,
        *,
        denoise: Callable[[Any, Tensor, Tensor], Tensor],
        scheduler: Any,
        num_steps: int | None = None,
        eta: float = 0.0,
        **options: Any,
    ) -> None:
        sampler = DiffusionSampler(scheduler, num_steps, eta)
        super().__init__(model, network=denoise, sampler=sampler, **options)

    @property
    def num_steps(self) -> int:
        return self.sampler.passes
