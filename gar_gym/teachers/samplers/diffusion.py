"""Denoising, by the steps of a scheduler from diffusers."""

from __future__ import annotations

from copy import deepcopy
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from gar_gym.support.arrays import digest
from gar_gym.support.randomness import GivenNoise
from gar_gym.teachers.samplers.base import Network, Rows, Sampler
from gar_wrappers.extras import import_extra
from gar_wrappers.layout import whole_number
from gar_wrappers.names import require_known

_VARIANCES = "fixed_small", "fixed_small_log", "fixed_large"


class DiffusionSampler(Sampler):
    """``DiffusionTeacher`` describes the arguments. It steps a copy of the scheduler."""

    integer_times = True

    def __init__(self, scheduler: Any, num_steps: int | None = None, eta: float = 0.0) -> None:
        self._is_ddim = _require_served(scheduler, eta)
        config, self._scheduler = scheduler.config, deepcopy(scheduler)
        self._options = {"eta": float(eta)} if self._is_ddim else {}
        if num_steps is not None:
            if whole_number("num_steps", num_steps) > config.num_train_timesteps:
                raise ValueError(
                    f"num_steps={num_steps} exceeds the {config.num_train_timesteps} steps of training."
                )
            self._scheduler.set_timesteps(int(num_steps))
        elif scheduler.num_inference_steps is None and not getattr(scheduler, "custom_timesteps", False):
            self._scheduler.set_timesteps(config.num_train_timesteps)
        self._scheduler.timesteps = self._scheduler.timesteps.cpu()
        self._timesteps: list[int] = self._scheduler.timesteps.tolist()
        if max(self._timesteps) >= config.num_train_timesteps:
            raise ValueError(
                f"With steps_offset={config.steps_offset}, the first of {len(self._timesteps)} timesteps "
                f"lies beyond the {config.num_train_timesteps} of training. Give a smaller num_steps."
            )
        self._signals: list[float] = self._scheduler.alphas_cumprod[self._timesteps].tolist()
        self._prediction = config.prediction_type
        self._limit = config.clip_sample_range if config.clip_sample else None
        if not self._signals[0] and self._prediction == "epsilon":
            raise ValueError("With zero signal at the first step, prediction_type cannot be epsilon.")
        self.passes = len(self._timesteps)
        self.probe_times = tuple(step / self.passes for step in range(self.passes))
        with GivenNoise() as asked:
            for timestep in self._timesteps:
                self._step(torch.zeros(1, 1, 1), timestep, torch.zeros(1, 1, 1))
        self.draws = 1 + asked.count

    def sample(self, network: Network, noise: Float[Tensor, "rows draws horizon noise_dim"]) -> Rows:
        x, *later = noise.unbind(1)
        given = GivenNoise(later)
        for timestep in self._timesteps:
            output = network(x, timestep)
            with given:
                x = self._step(output, timestep, x)
        return x

    def predict(self, network: Network, x: Rows, time: float) -> Rows:
        """The clean chunk ``x₀``, where ``x = √ᾱ x₀ + √(1 - ᾱ) ε``."""
        step = self._step_at(time)
        clean = network(x, self._timesteps[step])
        signal, noise = self._signals[step] ** 0.5, (1 - self._signals[step]) ** 0.5
        if self._prediction == "epsilon":
            clean = (x - noise * clean) / signal
        elif self._prediction == "v_prediction":
            clean = signal * x - noise * clean
        return clean if self._limit is None else clean.clamp(-self._limit, self._limit)

    def noise_weights(self, time: float) -> list[float]:
        """The steps are linear in the draws, if the network always says that the clean chunk is zero."""
        x, *later = torch.eye(self.draws)[..., None, None]
        with GivenNoise(later):
            for timestep, signal in zip(self._timesteps[: self._step_at(time)], self._signals, strict=False):
                gain = {"epsilon": 1, "sample": 0, "v_prediction": signal**0.5}[self._prediction]
                x = self._step(gain * x / (1 - signal) ** 0.5, timestep, x)
        return x.flatten().tolist()

    def signal_weight(self, time: float) -> float:
        return self._signals[self._step_at(time)] ** 0.5

    def identity(self) -> dict[str, Any]:
        return {
            "sampler": "DDIM" if self._is_ddim else "DDPM",
            "num_steps": self.passes,
            "timesteps": digest([torch.tensor(self._timesteps)]),
            "prediction_type": self._prediction,
            "clip_sample_range": self._limit,
            **self._options,
        }

    def _step_at(self, time: float) -> int:
        return min(round(time * self.passes), self.passes - 1)

    def _step(self, output: Rows, timestep: int, x: Rows) -> Rows:
        return self._scheduler.step(output, timestep, x, **self._options).prev_sample


def _require_served(scheduler: Any, eta: float) -> bool:
    """Returns whether it is DDIM."""
    diffusers = import_extra("diffusers", "diffusion", "A diffusion teacher")
    if not isinstance(scheduler, diffusers.DDPMScheduler | diffusers.DDIMScheduler):
        raise ValueError(
            f"The scheduler {type(scheduler).__name__} is not supported; diffusers' DDPMScheduler and "
            "DDIMScheduler are. For any other, write a Sampler and pass it to Teacher."
        )
    config, is_ddim = scheduler.config, isinstance(scheduler, diffusers.DDIMScheduler)
    require_known("prediction_type", config.prediction_type, ("epsilon", "sample", "v_prediction"))
    if not is_ddim:
        require_known("variance_type", config.variance_type, _VARIANCES)
    if not 0 <= eta <= is_ddim:
        raise ValueError(f"eta must lie from 0 to 1, and only DDIMScheduler takes it; got {eta!r}.")
    return is_ddim
