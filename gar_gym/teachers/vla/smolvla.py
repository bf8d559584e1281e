"""LeRobot's SmolVLA."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from gar_gym.teachers.vla.base import Options, fold
from gar_gym.teachers.vla.lerobot_checkpoint import Checkpoint
from gar_gym.teachers.vla.lerobot_expert import ExpertTeacher


class SmolVLATeacher(ExpertTeacher):
    """Its action tokens attend causally, so only the executed ones are computed."""

    def __init__(self, folder: Path, options: Options) -> None:
        checkpoint = Checkpoint(folder, options)
        if checkpoint.config.adapt_to_pi_aloha:
            raise ValueError("SmolVLA checkpoints with adapt_to_pi_aloha are not supported.")
        super().__init__(checkpoint, options, checkpoint.config.num_steps, causal=True)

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
