"""What LeRobot's SmolVLA, pi0 and pi0.5 share: an action expert that reads a key-value cache."""

from __future__ import annotations

from copy import copy
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from gar_gym.teachers.adapters.adapter import Options
from gar_gym.teachers.adapters.base import VLATeacher, arguments_of
from gar_gym.teachers.adapters.lerobot_checkpoint import Checkpoint


class ExpertTeacher(VLATeacher):
    def __init__(
        self, checkpoint: Checkpoint, options: Options, num_steps: int, causal: bool, language_model: Any
    ) -> None:
        self.checkpoint, self.flow, config = checkpoint, checkpoint.policy.model, checkpoint.config
        layout = options.layout(config.chunk_size, checkpoint.default_layout, causal)
        self._own_noise_shape = config.chunk_size, config.max_action_dim
        self._cache: Any = None  # the model's own cache object, emptied, as a pattern
        super().__init__(
            checkpoint.policy,
            encode=self._prefix,
            unread=[language_model.layers[-1].mlp],  # the expert reads keys and values, which come before it
            velocity=self._step,
            projection=self.flow.action_out_proj,
            num_steps=num_steps,
            observation_space=checkpoint.observation_space,
            layout=layout,
            noise_at=1,
            noise_dim=config.max_action_dim,
            dtype=torch.float32,
            **checkpoint.units(layout.horizon),
        )
        self.statistics = checkpoint.all_statistics()

    def own_inference(self, observations: Any, noise: Tensor) -> Tensor:
        checkpoint = self.checkpoint
        actions = checkpoint.policy.predict_action_chunk(checkpoint.preprocess(observations), noise=noise)
        return checkpoint.post(actions)[..., checkpoint.order]

    def _step(self, prefix: dict[str, Any], x: Tensor, t: Tensor) -> Float[Tensor, "rows horizon noise_dim"]:
        raise NotImplementedError

    def _prefix(self, observations: dict[str, Any]) -> dict[str, Any]:
        batch = self.checkpoint.preprocess(observations)
        inputs = arguments_of(
            self.flow, "sample_actions", lambda: self.checkpoint.policy.predict_action_chunk(batch)
        )
        images, present, tokens, is_text, *state = (
            part for name, part in inputs.items() if name not in ("noise", "kwargs")
        )
        # Positions count only unmasked tokens, so absent cameras and padding can go.
        cameras, used = [index for index, mask in enumerate(present) if mask.any()], is_text.any(0)
        images, present = ([parts[index] for index in cameras] for parts in (images, present))
        parts = images, present, tokens[:, used], is_text[:, used], *state
        noise = images[0].new_zeros(len(tokens), *self.own_noise_shape)  # or it would draw some
        step = arguments_of(self.flow, "denoise_step", lambda: self.flow.sample_actions(*parts, noise=noise))
        self._cache = step["past_key_values"]
        layers = [(layer.keys, layer.values) for layer in self._cache.layers]
        for layer in self._cache.layers:
            layer.keys = layer.values = None
        extra = {"state": step["state"]} if "state" in step else {}
        return {"layers": layers, "valid": step["prefix_pad_masks"], **extra}

    def _as_cache(self, layers: list[tuple[Tensor, Tensor]]) -> Any:
        """A cache of its own for each step, which appends to it, around the same tensors."""
        cache = copy(self._cache)
        cache.layers = [copy(layer) for layer in cache.layers]
        for layer, (keys, values) in zip(cache.layers, layers, strict=True):
            layer.keys, layer.values, layer.device = keys, values, keys.device
        return cache
