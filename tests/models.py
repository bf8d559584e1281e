"""Teachers and environments with known answers."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from gar_gym import ActionLayout, Command, FlowTeacher
from gar_gym.distillation import RECIPES
from gar_gym.distillation.optimization import Schedule

LAYOUT = ActionLayout(horizon=4, dim=2, execute=3)
GRIPPER_LAYOUT = ActionLayout(
    horizon=4, dim=3, execute=3, commands=[Command(1, threshold=0.2, off=1.0, on=-1.0)]
)
SPACE = spaces.Box(-1, 1, (3,), np.float32)
QUICK = replace(RECIPES["paper"], samples=16, schedule=Schedule(evaluate_every=50, max_updates=100))
BRIEF = replace(RECIPES["default"], samples=4, rounds=1, schedule=QUICK.schedule)
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def contexts(count, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, (count, 3)).astype(np.float32)


class GaussianFlow(nn.Module):
    """The exact flow to N(μ(c), σ(c)² R), where R correlates each channel over time."""

    def __init__(self, horizon, dim, seed=0):
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        self.shape = horizon, dim
        self.slope = nn.Parameter(0.6 * torch.randn(3, 1, dim, generator=generator).repeat(1, horizon, 1))
        self.intercept = nn.Parameter(0.3 * torch.randn(horizon, dim, generator=generator))
        lags = (torch.arange(horizon)[:, None] - torch.arange(horizon)).abs()
        values, vectors = torch.linalg.eigh(torch.kron(0.8**lags, torch.eye(dim)))
        self.register_buffer("values", values)
        self.register_buffer("vectors", vectors)
        self.out = nn.Linear(dim + 3, dim, bias=False)
        self.out.weight.data = torch.eye(dim, dim + 3)
        self.encoded = self.evaluations = 0

    def encode(self, observations):
        self.encoded += len(observations)
        return observations

    def target(self, c):
        mean = self.intercept + torch.einsum("bc,cha->bha", c, self.slope)
        return mean.flatten(1), (0.4 * torch.exp(0.5 * c[:, :1])) ** 2 * self.values

    def velocity(self, c, x, t):
        self.evaluations += 1
        (mean, variances), t = self.target(c), t[:, None]
        gain = (t * variances - (1 - t)) / (t**2 * variances + (1 - t) ** 2)
        velocity = mean + ((x.flatten(1) - t * mean) @ self.vectors * gain) @ self.vectors.T
        return self.out(torch.cat([velocity.view(x.shape), c[:, None].expand(-1, x.shape[1], -1)], dim=-1))

    @torch.no_grad()
    def deployed(self, observations, steps, execute):
        """The mean and covariance of the first actions after Euler steps, in closed form."""
        mean, variances = self.target(torch.as_tensor(observations))
        times = [step / steps for step in range(steps)]
        gain = np.prod(
            [1 + (t * variances - 1 + t) / (t**2 * variances + (1 - t) ** 2) / steps for t in times], 0
        )
        covariance = self.vectors * torch.tensor(gain)[:, None] ** 2 @ self.vectors.T
        size = execute * self.shape[1]
        return mean[:, :size], covariance[:, :size, :size]


def analytic_teacher(layout=LAYOUT, seed=0, model=None, **options):
    model = model or GaussianFlow(layout.horizon, options.get("noise_dim", layout.dim), seed)
    defaults = {"encode": model.encode, "velocity": model.velocity, "projection": model.out, "num_steps": 5}
    return FlowTeacher(model, **{**defaults, "observation_space": SPACE, "layout": layout, **options})


class Counter(gym.Env):
    """Observes (episode, step, a draw that the seed fixes), and logs the actions of each episode."""

    def __init__(self, length=5, dim=2, truncate=False, success_at=None):
        self.observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float32)
        self.action_space = spaces.Box(-100, 100, (dim,), np.float32)
        self.length, self.truncate, self.success_at = length, truncate, success_at
        self.log = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.log.append([])
        self._observation = np.float32([len(self.log), 0, self.np_random.uniform(-1, 1)])
        return self._observation, {"is_success": False}  # one array, reused as some simulators do

    def step(self, action):
        self.log[-1].append(np.array(action))
        self._observation[1] += 1
        steps = len(self.log[-1])
        ended = steps >= self.length
        info = {"is_success": steps == self.success_at}
        return self._observation, float(steps), ended and not self.truncate, ended and self.truncate, info


class Drift(gym.Env):
    """A point that actions nudge. The start sets the episode's length, and whether it succeeds."""

    def __init__(self, dim=2):
        self.observation_space, self.action_space = SPACE, spaces.Box(-100, 100, (dim,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.left = self.np_random.uniform(-1, 1, 3), self.np_random.integers(2, 12)
        return self.state.astype(np.float32), {}

    def step(self, action):
        self.state[:2] = (self.state[:2] + 0.05 * action[:2]).clip(-1, 1)
        self.left -= 1
        info = {"is_success": self.left == 0 and self.state[2] > 0}
        return self.state.astype(np.float32), float(action[0]), bool(self.left == 0), False, info


def some_contexts():
    return contexts(60)
