"""Fitting the critic to many rollouts."""

from __future__ import annotations

from collections import deque

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from gar_gym.sb3.collection import DecisionBuffer, advantages
from gar_gym.sb3.policies import PriorPolicy

_MOST_DECISIONS, _TRACE = 65_536, 0.7
_ROUNDS, _MOST_UPDATES, _BATCH = 2, 100, 256


class CriticReplay:
    """One rollout holds a few dozen sparse rewards, which a critic memorises. Over many it learns how the
    value changes from one decision to the next, and that is a far quieter advantage than the outcome."""

    def __init__(self, policy: PriorPolicy, buffer: DecisionBuffer) -> None:
        self._policy, self._buffer = policy, buffer
        self._optimizer = torch.optim.Adam(policy.critic.parameters(), fused=True)
        self._rollouts: deque = deque(maxlen=max(_MOST_DECISIONS // buffer.rewards.size, 1))

    def refit(self) -> None:
        """Add the buffer's rollout, fit the critic, and give that rollout the new critic's advantages."""
        buffer, critic = self._buffer, self._policy.critic
        newest = self._policy.critic_inputs(buffer.inputs()).unflatten(0, buffer.rewards.shape)
        self._rollouts.append((newest, torch.tensor(buffer.rewards), torch.tensor(buffer.discounts)))
        inputs, rewards, discounts = (torch.cat(parts, dim=1) for parts in zip(*self._rollouts, strict=True))
        rows = inputs[:-1].flatten(0, 1)  # each column's last decision only bootstraps the others
        for _ in range(_ROUNDS):
            values = self._values(inputs)
            gains = advantages(rewards[:-1].numpy(), discounts[:-1].numpy(), values[:-1], values[-1], _TRACE)
            targets = torch.from_numpy(values[:-1] + gains).flatten().to(rows)
            for _ in range(min(_MOST_UPDATES, 2 * len(rows) // _BATCH)):
                chosen = torch.randint(len(rows), (_BATCH,))
                self._optimizer.zero_grad()
                (critic(rows[chosen])[:, 0] - targets[chosen]).square().mean().backward()
                self._optimizer.step()
        before, buffer.values = buffer.values, self._values(newest)
        buffer.last_values += buffer.values[-1] - before[-1]  # their inputs are gone; these are the nearest
        buffer.compute_returns_and_advantage()

    @torch.no_grad()
    def _values(self, inputs: Float[Tensor, "steps envs size"]) -> Float[np.ndarray, "steps envs"]:
        return self._policy.critic(inputs)[..., 0].numpy(force=True)
