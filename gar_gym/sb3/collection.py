"""Filling a rollout buffer with decisions, each a chunk of simulator steps."""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from stable_baselines3.common.buffers import DictRolloutBuffer
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor

from gar_gym.policies.stepwise import with_history
from gar_gym.sb3.environments import takes_chunks
from gar_gym.sb3.policies import Inputs, PriorPolicy
from gar_gym.teachers.observations import Batch, join, readers, take
from gar_wrappers.flat import restored
from gar_wrappers.history import FrameBuffer

type Columns = Float[np.ndarray, "steps envs"]


def advantages(
    rewards: Columns, discounts: Columns, values: Columns, following: Float[np.ndarray, " envs"], trace: float
) -> Columns:
    """Generalised advantage estimates. ``following`` is the value after the last step."""
    estimates, advantage = np.zeros_like(values), np.zeros_like(following)
    for step in reversed(range(len(values))):
        surprise = rewards[step] + discounts[step] * following - values[step]
        advantage = estimates[step] = surprise + trace * discounts[step] * advantage
        following = values[step]
    return estimates


class DecisionBuffer(DictRolloutBuffer):
    """Each environment fills its column at its own pace.

    Attributes:
        discounts: ``γ`` to the power of the steps that a decision took; zero where its episode ended.
        last_values: The value at the decision after each column's last.
    """

    def reset(self) -> None:
        super().reset()
        self.discounts = np.zeros_like(self.rewards)
        self.last_values = np.zeros(self.n_envs, np.float32)

    def compute_returns_and_advantage(self, *_: Any, **__: Any) -> None:
        self.advantages = advantages(
            self.rewards, self.discounts, self.values, self.last_values, self.gae_lambda
        )
        self.returns, self.full = self.advantages + self.values, True

    def inputs(self) -> Inputs:
        return {key: self.to_torch(part).flatten(0, 1) for key, part in self.observations.items()}


class Collector:
    """Steps a vector environment that takes single actions or chunks.

    With single actions, a member whose episode ends mid-chunk decides again at once, while the others go on
    with theirs. A decision that a rollout has no place for is still executed, but not learned from.
    """

    def __init__(self, env: VecEnv, policy: PriorPolicy, gamma: float, observations: Any) -> None:
        interface, count = policy.interface, env.num_envs
        self._env, self._policy, self._gamma, self._layout = env, policy, gamma, interface.layout
        self._chunked = takes_chunks(env.action_space, self._layout)
        frame_reader, reader = readers(interface.whole_space, interface.history)
        self._reader = reader if self._chunked else frame_reader
        history = None if self._chunked else interface.history
        self._buffers = [FrameBuffer(history) for _ in range(count)] if history else []
        self._queue = np.zeros((count, *self._layout.shape), np.float32)
        self._taken = np.zeros(count, int)  # of the present chunk's actions
        self._due, self._starts = np.ones(count, bool), np.ones(count, bool)
        self._seen = self._read(observations, self._buffers, self._starts)

    def fill(self, buffer: DecisionBuffer, on_step: Callable[..., bool], by_prior: bool = False) -> bool:
        """Call ``on_step(steps, **locals)`` after each ``env.step``; False stops."""
        buffer.reset()
        columns, size = np.arange(self._env.num_envs), buffer.buffer_size
        place = np.full(len(columns), -1)  # of each one's present decision; -1 is the last rollout's
        while True:
            if (rows := np.flatnonzero(self._due)).size:
                place[rows] += 1
                self._decide(buffer, rows, place[rows], by_prior)
            if (place >= size).all():
                buffer.compute_returns_and_advantage()
                return True
            low, high = self._policy.interface.low, self._policy.interface.high
            actions = (self._queue if self._chunked else self._queue[columns, self._taken]).clip(low, high)
            observations, rewards, dones, infos = self._env.step(actions)
            if not np.isfinite(rewards).all():
                raise ValueError(
                    f"The reward is NaN or infinite, in environment {np.isfinite(rewards).argmin()}."
                )
            steps, earned = self._earned(rewards, infos)
            self._taken += steps
            self._due, self._starts = dones | (self._taken == self._layout.execute), dones
            kept, discounts = (place >= 0) & (place < size), self._gamma**self._taken
            cut = np.flatnonzero(kept & dones & [info.get("TimeLimit.truncated", False) for info in infos])
            if cut.size:
                earned[cut] += discounts[cut] * self._final_values(cut, infos)
            buffer.rewards[place[kept], columns[kept]] += earned[kept]
            buffer.discounts[place[kept], columns[kept]] = (discounts * ~dones)[kept]
            self._seen = self._read(observations, self._buffers, dones)
            usual = {"rewards": rewards, "dones": dones, "infos": infos, "clipped_actions": actions}
            if not on_step(int(steps.sum()), new_obs=observations, actions=actions, **usual):
                return False

    @torch.no_grad()
    def _decide(self, buffer: DecisionBuffer, rows: np.ndarray, places: np.ndarray, by_prior: bool) -> None:
        inputs, prior = self._policy.observe(take(self._seen, rows))
        actions, values, log_probs = self._policy(inputs)
        chunks = prior.sample() if by_prior else self._policy.executed(actions, prior)
        self._queue[rows], self._taken[rows], self._due[rows] = chunks.numpy(force=True), 0, False
        after, kept = places == buffer.buffer_size, places < buffer.buffer_size
        buffer.last_values[rows[after]] = values[:, 0].numpy(force=True)[after]
        cells = places[kept], rows[kept]
        buffer.episode_starts[cells] = self._starts[rows[kept]]
        stores = [(buffer.actions, actions), (buffer.values, values[:, 0]), (buffer.log_probs, log_probs)]
        for store, part in (*stores, *((buffer.observations[key], part) for key, part in inputs.items())):
            store[cells] = part.numpy(force=True)[kept]

    def _earned(self, rewards: np.ndarray, infos: Any) -> tuple[np.ndarray, Float[np.ndarray, " envs"]]:
        """The steps that each member took, and its reward, discounted to its decision."""
        if not self._chunked:
            return np.ones(len(rewards), int), self._gamma**self._taken * rewards
        if any("chunk_rewards" not in info for info in infos):
            raise ValueError(
                "An environment that takes chunks must be wrapped by the prior: prior.wrap(env)."
            )
        each = np.stack([info["chunk_rewards"] for info in infos])
        if not np.allclose(each.sum(1), rewards, rtol=1e-4, atol=1e-6):
            raise ValueError("A wrapper changes the rewards of whole chunks. Put it beneath prior.wrap.")
        return np.array([info["chunk_steps"] for info in infos]), each @ self._gamma ** np.arange(
            each.shape[1]
        )

    @torch.no_grad()
    def _final_values(self, rows: np.ndarray, infos: Any) -> Float[np.ndarray, " rows"]:
        finals = []
        for row in rows:
            buffers = [copy(self._buffers[row])] if self._buffers else []
            finals.append(self._read(infos[row]["terminal_observation"], buffers, np.array([False])))
        values: Tensor = self._policy.predict_values(self._policy.observe(join(finals))[0])
        return values[:, 0].numpy(force=True)

    def _read(
        self, observations: Any, buffers: list[FrameBuffer], starts: Bool[np.ndarray, " rows"]
    ) -> Batch:
        batch, _ = self._reader.read(restored(observations, self._reader.space))
        return with_history(buffers, batch, starts) if buffers else batch
