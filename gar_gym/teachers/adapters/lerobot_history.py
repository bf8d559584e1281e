"""What LeRobot's Diffusion Policy and Multi-Task DiT share: a history, and a chunk that begins with it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gar_gym.teachers.adapters.adapter import Options
from gar_gym.teachers.adapters.lerobot_checkpoint import ACTION, Checkpoint
from gar_gym.teachers.teacher import Teacher
from gar_wrappers import History

IMAGES = "observation.images"


class HistoryPolicy:
    """``condition`` is the model's own encoder, of a batch ``[B, frames, ...]`` under LeRobot's keys."""

    def __init__(
        self, checkpoint: Checkpoint, options: Options, condition: Callable[[dict[str, Any]], Tensor]
    ) -> None:
        config, self._checkpoint, self._condition = checkpoint.config, checkpoint, condition
        self._frames = config.n_obs_steps
        self._layout = options.layout(config.horizon, checkpoint.default_layout, start=self._frames - 1)
        config.n_action_steps = self._layout.execute  # as many as its own inference then returns

    def teacher(self, kind: Callable[..., Teacher], projection: nn.Module, **sampling: Any) -> Teacher:
        checkpoint = self._checkpoint
        teacher = kind(
            checkpoint.policy,
            encode=self._encode,
            projection=projection,
            observation_space=checkpoint.observation_space,
            layout=self._layout,
            history=History(self._frames) if self._frames > 1 else None,
            reference=self._own_inference,
            **checkpoint.units(self._layout.horizon),
            **sampling,
        )
        teacher.statistics, teacher.encoder_compiles = checkpoint.all_statistics(), False
        return teacher

    def _encode(self, observations: dict[str, Any]) -> Tensor:
        if self._frames == 1:
            observations = _each_tensor(observations, lambda part: part[:, None])
        return self._condition(self._prepared(observations))

    def _own_inference(self, observations: dict[str, Any], noise: Tensor) -> Tensor:
        """As on a robot: one frame after another, through the processors and into the policy's queues."""
        from lerobot.policies.utils import populate_queues

        policy, frames = self._checkpoint.policy, [observations]
        if self._frames > 1:
            frames = [_each_tensor(observations, lambda part, n=n: part[:, n]) for n in range(self._frames)]
        try:
            for frame in frames:
                populate_queues(policy._queues, batch := self._prepared(frame))
            actions = policy.predict_action_chunk(batch, noise=noise)
        finally:
            policy.reset()
        return self._checkpoint.post(actions)[..., self._checkpoint.order]

    def _prepared(self, observations: dict[str, Any]) -> dict[str, Any]:
        batch = self._checkpoint.preprocess(observations)
        batch.pop(ACTION, None)
        if cameras := self._checkpoint.config.image_features:
            batch[IMAGES] = torch.stack([batch[name] for name in cameras], dim=-4)
        return batch


def _each_tensor(observations: dict[str, Any], change: Callable[..., Tensor]) -> dict[str, Any]:
    return {key: change(part) if isinstance(part, Tensor) else part for key, part in observations.items()}
