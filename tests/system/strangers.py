"""Two flow policies of other shapes than ours, as a new user would write them.

Only the public API is used.
"""

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from gar_gym import ActionLayout, FlowTeacher, OneStepPolicy


class UNet(nn.Module):
    """One-dimensional and channels first, with the condition added at each level, as in Diffusion Policy."""

    def __init__(self):
        super().__init__()
        self.encoder, self.film = nn.Linear(2, 16), nn.Linear(17, 32)
        self.first, self.down = nn.Conv1d(2, 32, 3, padding=1), nn.Conv1d(32, 32, 3, 2, 1)
        self.up = nn.ConvTranspose1d(32, 32, 4, 2, 1)
        self.final = nn.Sequential(nn.Conv1d(64, 32, 3, padding=1), nn.Mish(), nn.Conv1d(32, 2, 1))

    def forward(self, condition, x, t):
        film = self.film(torch.cat([condition, t[:, None]], 1))[..., None]
        skip = nn.functional.mish(self.first(x.mT) + film)
        return self.final(torch.cat([skip, self.up(nn.functional.mish(self.down(skip) + film))], 1)).mT


class OneAction(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(2, 16)
        self.final = nn.Sequential(
            nn.Linear(19, 64), nn.Mish(), nn.Linear(64, 64), nn.Mish(), nn.Linear(64, 2)
        )

    def forward(self, condition, x, t):
        return self.final(torch.cat([condition, x[:, 0], t[:, None]], 1))[:, None]


def observations():
    return np.random.default_rng(0).uniform([-3.5, -1], [3.5, 1.5], (400, 2)).astype(np.float32)


def make_env():
    return gym.make("gar/Planar-v0", start_spread=0.5)


def train(kind, horizon):
    torch.manual_seed(0)
    model, positions = globals()[kind](), torch.from_numpy(observations())
    ahead = (positions[:, 0] + 1).clamp(max=3)
    heading = torch.stack([ahead, 1.2 * torch.cos(torch.pi * ahead / 6)], 1) - positions
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for rows in torch.randint(len(positions), (900, 64)):
        chunk = heading[rows, None] + 0.2 * torch.randn(64, horizon, 2)
        noise, t = torch.randn_like(chunk), torch.rand(64)
        velocity = model(model.encoder(positions[rows]), noise.lerp(chunk, t[:, None, None]), t)
        optimizer.zero_grad()
        nn.functional.mse_loss(velocity, chunk - noise).backward()
        optimizer.step()
    torch.save(model.state_dict(), f"{kind}.pt")


def teacher(kind, horizon, **options):
    model = globals()[kind]()
    model.load_state_dict(torch.load(f"{kind}.pt", weights_only=True))
    return FlowTeacher(
        model,
        encode=model.encoder,
        velocity=model,
        projection=model.final[-1],
        num_steps=5,
        observation_space=make_env().observation_space,
        layout=ActionLayout(horizon, dim=2, execute=min(horizon, 4)),
        scale=0.12,
        **options,
    )


def use_a_scripted_offset():
    offset = torch.jit.script(nn.BatchNorm1d(2))
    OneStepPolicy(teacher("UNet", 8, offset=offset)).act(observations())
    assert offset.training and offset.num_batches_tracked == 0
