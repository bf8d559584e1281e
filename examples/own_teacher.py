"""Distil your own flow policy. Also: gar collect --teacher examples/own_teacher.py:make_teacher ..."""

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from gar_gym import ActionLayout, FlowTeacher, TeacherPolicy, distill, evaluate


class MyPolicy(nn.Module):
    """An MLP that plans four actions. It stands in for your model."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 32))
        self.trunk = nn.Sequential(nn.Linear(32 + 8 + 1, 128), nn.GELU(), nn.Linear(128, 128), nn.GELU())
        self.head = nn.Linear(128, 8)

    def velocity(self, condition, x, t):
        return self.head(self.trunk(torch.cat([condition, x.flatten(1), t[:, None]], dim=1))).view_as(x)


def make_env():
    return gym.make("gar/Planar-v0", start_spread=0.5)


def make_observations(count=3000):
    return np.random.default_rng(0).uniform([-3.5, -1], [3.5, 1.5], (count, 2)).astype(np.float32)


def load_model():
    """Load your checkpoint here. This one takes seconds to learn an arc over the obstacle."""
    torch.manual_seed(0)
    model, positions = MyPolicy(), torch.from_numpy(make_observations())
    ahead = (positions[:, 0] + 1).clamp(max=3)
    heading = torch.stack([ahead, 1.2 * torch.cos(torch.pi * ahead / 6)], dim=1) - positions
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for rows in torch.randint(len(positions), (1500, 128)):
        chunk = heading[rows, None] + 0.2 * torch.randn(128, 4, 2)
        noise, t = torch.randn_like(chunk), torch.rand(128)
        velocity = model.velocity(model.encoder(positions[rows]), noise.lerp(chunk, t[:, None, None]), t)
        optimizer.zero_grad()
        nn.functional.mse_loss(velocity, chunk - noise).backward()
        optimizer.step()
    return model


def make_teacher():
    model = load_model()
    return FlowTeacher(
        model,
        encode=model.encoder,
        velocity=model.velocity,
        projection=model.head,
        num_steps=5,
        observation_space=make_env().observation_space,
        layout=ActionLayout(horizon=4, dim=2),
        scale=0.12,
    )


if __name__ == "__main__":
    teacher = make_teacher()
    policy = distill(teacher, make_observations(500), samples=8, seed=0)
    print("teacher success:", evaluate(TeacherPolicy(teacher), make_env).success.estimate)
    print("GAR success:", evaluate(policy, make_env).success.estimate)
