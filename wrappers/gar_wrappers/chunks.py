"""Environments that take a chunk of actions at each step."""

from __future__ import annotations

from functools import partial
from typing import Any, overload

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import batch_space

from gar_wrappers import stepping
from gar_wrappers.drawing import announce_step
from gar_wrappers.history import History, ObservationHistory
from gar_wrappers.layout import ActionLayout


class ActionChunks(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Run a chunk ``[execute, dim]``, clipped to the action space, and stop where the episode ends.

    The reward is the sum over the steps that ran. The info is the last step's, with ``chunk_steps`` (how
    many ran), ``chunk_rewards`` (``[execute]``, zero after those) and ``is_success`` if any step succeeded.
    """

    def __init__(self, env: gym.Env, layout: ActionLayout) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, layout=layout)
        super().__init__(env)
        single = env.action_space
        if not isinstance(single, spaces.Box) or single.shape != (layout.dim,):
            raise ValueError(
                f"The policy's actions have {layout.dim} channels, but the environment takes {single}. "
                f"Pass a plain environment whose action space is a Box of shape ({layout.dim},), "
                "not one that is already wrapped for chunks."
            )
        self._single = single
        self._shape = layout.shape
        self.action_space = batch_space(single, layout.execute)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        return stepping.reset(self.env, seed, options)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        chunk = np.asarray(action, dtype=np.float64)
        if chunk.shape != self._shape:
            hint = " Single actions need the plain environment." * (chunk.shape == self._shape[1:])
            raise ValueError(
                f"A chunk must have shape {self._shape} (execute, dim), got {chunk.shape}.{hint}"
            )
        if not np.isfinite(chunk).all():
            raise ValueError("The chunk contains NaN or infinity; none of it was executed.")
        rewards, successes, steps = np.zeros(len(chunk)), [], 0
        for single in chunk.clip(self._single.low, self._single.high).astype(self._single.dtype):
            announce_step(self.env, len(chunk) - steps - 1, len(chunk))
            observation, rewards[steps], terminated, truncated, info = stepping.step(self.env, single)
            steps += 1
            if (success := stepping.success_in(info)) is not None:
                successes.append(success)
            if terminated or truncated:
                break
        info = {**info, "chunk_steps": steps, "chunk_rewards": rewards}
        if successes:
            info["is_success"] = any(successes)
        return observation, float(rewards.sum()), terminated, truncated, info


class _ChunkedMembers(SyncVectorEnv):
    def __init__(self, plain: SyncVectorEnv, layout: ActionLayout, history: History | None) -> None:
        members = [partial(chunk_env, member, layout, history) for member in plain.envs]
        mode = "different" if plain.observation_mode == "different" else "same"
        super().__init__(members, plain.copy, mode, plain.autoreset_mode)
        self._plain = plain  # older Gymnasium closes the members when this is collected


@overload
def chunk_env(env: gym.Env, layout: ActionLayout, history: History | None = None) -> gym.Env: ...
@overload
def chunk_env(env: VectorEnv, layout: ActionLayout, history: History | None = None) -> VectorEnv: ...
def chunk_env(
    env: gym.Env | VectorEnv, layout: ActionLayout, history: History | None = None
) -> gym.Env | VectorEnv:
    """Make a plain environment, or a ``SyncVectorEnv`` of them, take chunks, with history beneath.

    A vector environment steps all its members together, so one whose episode ends mid-chunk would run
    the leftover actions in its next episode. Its members are therefore chunked one by one.
    """
    if type(env) in (SyncVectorEnv, _ChunkedMembers) and isinstance(env, SyncVectorEnv):
        return _ChunkedMembers(env, layout, history)
    if isinstance(env, VectorEnv):
        raise ValueError(
            f"{type(env).__name__} cannot pause one member while the others finish their chunks, so leftover "
            "actions would reach a new episode. Chunk each environment before vectorising: "
            "gym.make_vec(..., wrappers=[policy.wrapper]). Add vector wrappers afterwards."
        )
    plain = stepping.require_gymnasium(env)
    return ActionChunks(ObservationHistory(plain, history) if history else plain, layout)
