"""Networks for policies that other people trained, written from their descriptions.

The PushT flow is from Kqp1227/homework_spring2026 (MIT licence). The Diffusion-QL actors are from
RDG0818/Diffusion-Policies-for-Offline-RL (Apache-2.0). Their weights are read from a folder that you give.
"""

from __future__ import annotations

from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from diffusers import DDPMScheduler
from gymnasium import spaces
from safetensors.torch import load_file
from torch import Tensor, nn

from gar_gym import ActionLayout, DiffusionTeacher, FlowTeacher


def pusht_flow(path: Path) -> FlowTeacher:
    weights = load_file(path)
    model = nn.ModuleDict({"layers": nn.ModuleList(nn.Linear(*n) for n in pairwise((22, 256, 256, 256, 16)))})
    model.load_state_dict({name: part for name, part in weights.items() if name.startswith("layers.")})
    for name in ("state_mean", "state_sd"):
        model.register_buffer(name, weights[name])

    def velocity(state: Tensor, x: Tensor, t: Tensor) -> Tensor:
        hidden = torch.cat([state, x.flatten(1), t[:, None]], 1)
        for layer in model.layers[:-1]:
            hidden = layer(hidden).relu()
        return model.layers[-1](hidden).view_as(x)

    return FlowTeacher(
        model,
        encode=lambda state: (state - model.state_mean) / model.state_sd,
        velocity=velocity,
        projection=model.layers[-1],
        num_steps=10,
        observation_space=spaces.Box(-np.inf, np.inf, (5,)),
        layout=ActionLayout(horizon=8, dim=2),
        scale=weights["action_sd"],
        offset=weights["action_mean"],
    )


class Actor(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.time_mlp = nn.Sequential(nn.Identity(), nn.Linear(16, 32), nn.Mish(), nn.Linear(32, 16))
        widths = pairwise((39, 256, 256, 256))
        self.mid_layer = nn.Sequential(*(part for n in widths for part in (nn.Linear(*n), nn.Mish())))
        self.final_layer = nn.Linear(256, 6)
        self.register_buffer("frequencies", 10000 ** (-torch.arange(8) / 7), persistent=False)

    def forward(self, observation: Tensor, x: Tensor, timesteps: Tensor) -> Tensor:
        angles = timesteps[:, None] * self.frequencies
        time = self.time_mlp(torch.cat([angles.sin(), angles.cos()], 1))
        return self.final_layer(self.mid_layer(torch.cat([x[:, 0], time, observation], 1)))[:, None]


def diffusion_ql(path: Path) -> DiffusionTeacher:
    """Its reference is the posterior that its authors stored, and so owes nothing to diffusers."""
    stored, model = load_file(path), Actor()
    model.load_state_dict({name[6:]: part for name, part in stored.items() if name.startswith("model.")})

    def reference(observation: Tensor, x: Tensor) -> Tensor:
        for k in range(4, -1, -1):
            noise = model(observation, x, torch.full((len(x),), k, device=x.device))
            clean = (
                stored["sqrt_recip_alphas_cumprod"][k] * x - stored["sqrt_recipm1_alphas_cumprod"][k] * noise
            )
            x = stored["posterior_mean_coef1"][k] * clean.clamp(-1, 1) + stored["posterior_mean_coef2"][k] * x
            x = x + stored["posterior_variance"][k].sqrt() * torch.randn_like(x)
        return x

    return DiffusionTeacher(
        model,
        encode=lambda observation: observation,
        denoise=model,
        scheduler=DDPMScheduler(5, trained_betas=stored["betas"].tolist()),
        projection=model.final_layer,
        observation_space=spaces.Box(-np.inf, np.inf, (17,)),
        layout=ActionLayout(horizon=1, dim=6),
        reference=reference,
    )
