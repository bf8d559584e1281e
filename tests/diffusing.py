"""A diffusion teacher whose answer is known, and a sampler of a user's own."""

import torch
from diffusers import DDPMScheduler
from torch import nn

from gar_gym import ActionLayout, DiffusionTeacher, Sampler, Teacher
from tests.models import SPACE, GaussianFlow

LAYOUT = ActionLayout(horizon=4, dim=2, execute=2, start=1)
SD = 0.15


def ddpm(**options):
    return DDPMScheduler(**{"num_train_timesteps": 20, "beta_schedule": "squaredcos_cap_v2", **options})


class GaussianDenoiser(nn.Module):
    """The exact denoiser of N(μ(c), SD² I), with another mean at each position."""

    def __init__(self, scheduler):
        super().__init__()
        self.register_buffer("signals", scheduler.alphas_cumprod.clone())
        self.slope = nn.Parameter(0.2 * torch.randn(3, 4, 2, generator=torch.Generator().manual_seed(0)))
        self.out, self.prediction = nn.Linear(2, 2, False), scheduler.config.prediction_type
        self.out.weight.data = torch.eye(2)

    def mean(self, observations):
        return torch.einsum("bc,cha->bha", observations, self.slope)

    def denoise(self, mean, x, timesteps):
        assert timesteps.dtype is torch.long
        signal, noise = (each.sqrt()[timesteps, None, None] for each in (self.signals, 1 - self.signals))
        scaled = (x - signal * mean) / ((signal * SD) ** 2 + noise**2)
        clean, epsilon = mean + signal * SD**2 * scaled, noise * scaled
        outputs = {"epsilon": epsilon, "sample": clean, "v_prediction": signal * epsilon - noise * clean}
        return self.out(outputs[self.prediction])


def diffusion_teacher(scheduler=None, **options):
    model = GaussianDenoiser(scheduler := scheduler or ddpm())
    defaults = {"encode": model.mean, "denoise": model.denoise, "observation_space": SPACE, "layout": LAYOUT}
    return DiffusionTeacher(model, scheduler=scheduler, projection=model.out, **defaults | options)


class Restarting(Sampler):
    """A jump to the end, fresh noise back to halfway, and another jump."""

    passes, draws, probe_times = 2, 2, (0.0, 0.5)

    def sample(self, network, noise):
        return self.predict(network, noise[:, 1].lerp(self.predict(network, noise[:, 0], 0), 0.5), 0.5)

    def predict(self, network, x, time):
        return x + (1 - time) * network(x, time)


def restarting_teacher(sampler=None):
    model = GaussianFlow(4, 2)
    parts = {"encode": model.encode, "network": model.velocity, "projection": model.out}
    return Teacher(model, sampler=sampler or Restarting(), observation_space=SPACE, layout=LAYOUT, **parts)
