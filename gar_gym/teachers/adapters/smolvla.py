"""LeRobot's SmolVLA."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from gar_gym.teachers.adapters.adapter import Adapter, Options
from gar_gym.teachers.adapters.base import fold
from gar_gym.teachers.adapters.lerobot_checkpoint import OPTIONS, Checkpoint
from gar_gym.teachers.adapters.lerobot_expert import ExpertTeacher
from gar_gym.teachers.frozen import Overrides


class SmolVLATeacher(ExpertTeacher):
    """Its action tokens attend causally, so only the executed ones are computed."""

    def __init__(self, folder: Path, options: Options) -> None:
        checkpoint = Checkpoint(folder, options)
        if checkpoint.config.adapt_to_pi_aloha:
            raise ValueError("SmolVLA checkpoints with adapt_to_pi_aloha are not supported.")
        both = checkpoint.policy.model.vlm_with_expert
        language_model, every = both.get_vlm_model().text_model, both.self_attn_every_n_layers
        # The layers that project the prefix's keys and values again, at every step.
        self._crossing = {
            number: (layer.self_attn.k_proj, layer.self_attn.v_proj)
            for number, layer in enumerate(both.get_model_layers([language_model, both.lm_expert])[1])
            if layer is not None and "cross" in both.attention_mode and (every <= 0 or number % every)
        }
        self.shortcuts = Overrides({each: _unchanged for pair in self._crossing.values() for each in pair})
        super().__init__(checkpoint, options, checkpoint.config.num_steps, True, language_model)

    def _prefix(self, observations: dict[str, Any]) -> dict[str, Any]:
        prefix = super()._prefix(observations)
        for number, projections in self._crossing.items():
            prefix["layers"][number] = tuple(map(_projected, projections, prefix["layers"][number]))
        return prefix

    def _step(self, prefix: dict[str, Any], x: Tensor, t: Tensor) -> Float[Tensor, "rows horizon noise_dim"]:
        valid, (rows, horizon, _) = prefix["valid"], x.shape
        causal = valid.new_ones(horizon, horizon).tril()
        tokens, mask = fold(causal, valid, lead=0, draws=rows // len(valid))
        embedded = self.flow.embed_suffix(x, t)[0]
        (_, hidden), _ = self.flow.vlm_with_expert.forward(
            attention_mask=mask,
            position_ids=valid.sum(1, keepdim=True) + tokens,
            past_key_values=self._as_cache(prefix["layers"]),
            inputs_embeds=[None, embedded.reshape(len(valid), len(tokens), -1)],
            use_cache=True,
        )
        return self.flow.action_out_proj(hidden.reshape(rows, horizon, -1).to(torch.float32))


def _projected(projection: Any, cached: Float[Tensor, "contexts heads tokens size"]) -> Tensor:
    tokens = cached.transpose(1, 2).flatten(2).to(projection.weight.dtype)
    return projection(tokens).unflatten(2, (-1, cached.shape[-1])).transpose(1, 2)


def _unchanged(tokens: Tensor) -> Tensor:
    return tokens


ADAPTER = Adapter(SmolVLATeacher, OPTIONS, "lerobot")
