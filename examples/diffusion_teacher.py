"""Distil your own diffusion policy, from 50 passes to one. It needs the `diffusion` extra."""

import gymnasium as gym
import numpy as np
import torch
from diffusers import DDPMScheduler
from torch import nn

from gar_gym import ActionLayout, DiffusionTeacher, TeacherPolicy, distill, evaluate


class MyPolicy(nn.Module):
    """An MLP that predicts the noise in four actions. It stands in for your model."""

    def __init__(self):
        super().__init__()
        self.scheduler = DDPMScheduler(50, beta_schedule="squaredcos_cap_v2")
        self.encoder, self.clock = nn.Linear(2, 32), nn.Embedding(50, 32)
        self.trunk = nn.Sequential(nn.Linear(32 + 8, 128), nn.GELU(), nn.Linear(128, 128), nn.GELU())
        self.head = nn.Linear(128, 8)

    def denoise(self, condition, x, timesteps):
        inputs = torch.cat([condition + self.clock(timesteps), x.flatten(1)], dim=1)
        return self.head(self.trunk(inputs)).view_as(x)

    def sample(self, observations, x):
        for timestep in self.scheduler.timesteps:
            noise = self.denoise(self.encoder(observations), x, timestep.expand(len(x)))
            x = self.scheduler.step(noise, timestep, x).prev_sample
        return 0.3 * x


def make_env():
    return gym.make("gar/Planar-v0", start_spread=0.5)


def load_model(observations):
    """Load your checkpoint here. This one takes seconds to learn an arc over the obstacle."""
    torch.manual_seed(0)
    model, positions = MyPolicy(), torch.from_numpy(observations)
    ahead = (positions[:, 0] + 1).clamp(max=3)
    heading = torch.stack([ahead, 1.2 * torch.cos(torch.pi * ahead / 6)], dim=1) - positions
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for rows in torch.randint(len(positions), (2500, 128)):
        chunk = 0.4 * heading[rows, None] + 0.08 * torch.randn(128, 4, 2)
        noise, timesteps = torch.randn_like(chunk), torch.randint(50, (128,))
        noisy = model.scheduler.add_noise(chunk, noise, timesteps)
        optimizer.zero_grad()
        nn.functional.mse_loss(
            model.denoise(model.encoder(positions[rows]), noisy, timesteps), noise
        ).backward()
        optimizer.step()
    return model


if __name__ == "__main__":
    observations = np.random.default_rng(0).uniform([-3.5, -1], [3.5, 1.5], (3000, 2)).astype(np.float32)
    model = load_model(observations)
    teacher = DiffusionTeacher(
        model,
        encode=model.encoder,
        denoise=model.denoise,
        scheduler=model.scheduler,
        projection=model.head,
        observation_space=make_env().observation_space,
        layout=ActionLayout(horizon=4, dim=2),
        scale=0.3,
        reference=model.sample,
    )
    policy = distill(teacher, observations[:400], samples=8)
    print("teacher success:", evaluate(TeacherPolicy(teacher), make_env, 50).success.estimate)
    print("GAR success:", evaluate(policy, make_env, 50).success.estimate)
