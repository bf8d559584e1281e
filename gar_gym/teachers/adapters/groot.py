"""LeRobot's GR00T, which is N1.7."""

from __future__ import annotations

from pathlib import Path
from typing import Any
from unittest import mock

import torch
from jaxtyping import Float
from torch import Tensor

from gar_gym.teachers.adapters.adapter import Adapter, Options
from gar_gym.teachers.adapters.base import VLATeacher
from gar_gym.teachers.adapters.groot_head import GrootHead
from gar_gym.teachers.adapters.lerobot_checkpoint import OPTIONS, STATE, Checkpoint
from gar_gym.teachers.frozen import Overrides


class GrootTeacher(VLATeacher):
    """Its decoding clips, and may follow the state, so the Gaussian is fitted to decoded actions."""

    def __init__(self, folder: Path, options: Options) -> None:
        checkpoint = self.checkpoint = Checkpoint(folder, options)
        for step in checkpoint.steps_with("_proc"):
            step.device = None  # with the rest of the batch
            _ = step.proc  # built now, while remote code is refused
        policy, bf16_devices = checkpoint.policy, ("cpu", "cuda") if checkpoint.config.use_bf16 else ()
        head = GrootHead(policy._groot_model.action_head, self._infer, bf16_devices)
        self._own_noise_shape = head.noise_shape
        self._steps = policy._resolve_prediction_horizon(torch.empty(1, *head.noise_shape))
        default_layout = checkpoint.default_layout
        execute = min(default_layout.execute, policy._action_queue_steps, self._steps)
        layout = options.layout(
            head.noise_shape[0],
            type(default_layout)(execute, default_layout.dim, commands=default_layout.commands),
        )
        if layout.execute > self._steps:
            raise ValueError(
                f"execute={layout.execute} exceeds the {self._steps} actions that this model predicts."
            )
        self.shortcuts = Overrides(head.shortcuts)
        super().__init__(
            policy,
            encode=head.encode,
            velocity=head.velocity,
            projection=head.head.action_decoder.layer2,
            num_steps=head.head.num_inference_timesteps,
            observation_space=checkpoint.observation_space,
            layout=layout,
            noise_dim=head.noise_shape[1],
            decode=self._decode,
            dtype=torch.float32,
        )
        self.autocasts = bool(bf16_devices)
        self.statistics = checkpoint.all_statistics()

    def own_inference(self, observations: Any, noise: Tensor) -> Tensor:
        return self.checkpoint.post(self._infer(observations, noise).float())[..., self.checkpoint.order]

    def _infer(self, observations: Any, noise: Tensor | None = None) -> Tensor:
        return self.checkpoint.policy.predict_action_chunk(
            self.checkpoint.preprocess(observations), noise=noise
        )

    def _decode(self, x: Tensor, observations: dict[str, Tensor]) -> Float[Tensor, "rows steps dim"]:
        from lerobot.processor import batch_to_transition

        checkpoint = self.checkpoint
        # Relative actions are decoded against the state that these steps saw last.
        for step in (*checkpoint.steps_with("_last_state"), *checkpoint.steps_with("_last_raw_state")):
            with mock.patch.object(step, "_warned_image_keys", True, create=True):  # no images are meant here
                step(batch_to_transition({STATE: observations["state"]}))
        return checkpoint.post(x[:, : self._steps, : checkpoint.default_layout.dim])[..., checkpoint.order]


ADAPTER = Adapter(GrootTeacher, OPTIONS, "lerobot")
