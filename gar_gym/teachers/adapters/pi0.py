"""LeRobot's pi0 and pi0.5."""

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


class Pi0Teacher(ExpertTeacher):
    """Every action token sees all the others.

    pi0 puts a state token before them; pi0.5 has it in the prompt.
    """

    def __init__(self, folder: Path, options: Options) -> None:
        checkpoint = Checkpoint(folder, options)
        language_model = checkpoint.policy.model.paligemma_with_expert.paligemma.model.language_model
        super().__init__(checkpoint, options, checkpoint.config.num_inference_steps, False, language_model)

    def _step(self, prefix: dict[str, Any], x: Tensor, t: Tensor) -> Float[Tensor, "rows horizon noise_dim"]:
        from lerobot.policies.common.vla_utils import prepare_attention_masks_4d

        valid, (rows, horizon, _) = prefix["valid"], x.shape
        draws = rows // len(valid)
        state = [prefix["state"].repeat_interleave(draws, 0)] if "state" in prefix else []
        embedded, _, blocks, modulation = self.flow.embed_suffix(*state, x, t)
        lead, block = len(state), blocks[0].cumsum(0)
        tokens, mask = fold(block <= block[:, None], valid, lead, draws)
        actions = embedded[:, lead:].reshape(len(valid), draws * horizon, -1)
        expert = self.flow.paligemma_with_expert
        expert.gemma_expert.model.config._attn_implementation = "eager"  # as its own step sets it
        (_, hidden), _ = expert.forward(
            attention_mask=prepare_attention_masks_4d(mask),
            position_ids=valid.sum(1, keepdim=True) + tokens,
            past_key_values=self._as_cache(prefix["layers"]),
            inputs_embeds=[None, torch.cat([embedded[::draws, :lead], actions], dim=1)],
            use_cache=False,
            adarms_cond=[None, None if modulation is None else modulation[::draws]],
        )
        return self.flow.action_out_proj(hidden[:, lead:].reshape(rows, horizon, -1).to(torch.float32))


ADAPTER = Adapter(Pi0Teacher, OPTIONS, "lerobot")
