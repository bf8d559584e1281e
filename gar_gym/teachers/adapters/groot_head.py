"""GR00T's action head, N1.5's or N1.7's. It has no method for one step, so this is its loop's body."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from gar_gym.teachers.adapters.base import arguments_of, each_context, join_padded
from gar_gym.teachers.frozen import Forwards


class GrootHead:
    """``infer`` runs the model's own inference on observations.

    It autocasts to bfloat16 on ``bf16_devices``.
    """

    def __init__(self, head: Any, infer: Callable[[Any], Any], bf16_devices: tuple[str, ...]) -> None:
        self.head, self._infer, self._bf16_devices = head, infer, bf16_devices
        self.noise_shape = head.config.action_horizon, head.action_dim
        crossing = [block.attn1 for block in head.model.transformer_blocks if block.attn1.is_cross_attention]
        self._projections = [projection for each in crossing for projection in (each.to_k, each.to_v)]
        # Keys and values are projected once a context, and all of its draws query them at once.
        self.shortcuts: Forwards = {
            **{each: partial(self._attend_together, each.forward) for each in crossing},
            **{each: partial(self._projected, number) for number, each in enumerate(self._projections)},
        }
        self._present: dict[str, Tensor] = {}

    def encode(self, observations: dict[str, Any]) -> dict[str, Tensor]:
        """One context at a time: the head's own layers would attend to a shorter prompt's padding."""
        prefixes = [self._prefix(each) for each in each_context(observations)]
        return {
            key: join_padded([prefix[key] for prefix in prefixes], 1 - part.ndim or -1)
            for key, part in prefixes[0].items()
        }

    def velocity(self, prefix: dict[str, Tensor], x: Tensor, t: Tensor) -> Float[Tensor, "rows horizon dim"]:
        head, embodiment, (rows, horizon, _) = self.head, prefix["embodiment"], x.shape
        contexts, draws = len(embodiment), rows // len(embodiment)
        bucket = (t.double() * head.num_timestep_buckets + 1e-4).long()
        masks = {
            key: prefix[key] for key in ("image_mask", "backbone_attention_mask") if "image_mask" in prefix
        }
        self._present = prefix
        with self._autocast(x):
            # A context's draws go side by side through the layers that copy their weights for each row.
            folded = x.reshape(contexts, draws * horizon, -1).to(prefix["features"].dtype)
            actions = head.action_encoder(folded, bucket[::draws], embodiment).reshape(rows, horizon, -1)
            if head.config.add_pos_embed:
                actions = actions + head.position_embedding.weight[:horizon]
            tokens = [prefix["state"].repeat_interleave(draws, 0), actions]
            if hasattr(head, "future_tokens"):
                tokens.insert(1, head.future_tokens.weight.expand(rows, -1, -1))
            hidden = head.model(torch.cat(tokens, 1), prefix["features"], timestep=bucket, **masks)
            decoded = head.action_decoder(
                hidden[:, -horizon:].reshape(contexts, draws * horizon, -1), embodiment
            )
        self._present = {}
        return decoded.reshape(x.shape)

    def _prefix(self, observation: dict[str, Any]) -> dict[str, Tensor]:
        given = arguments_of(self.head, "get_action", lambda: self._infer(observation))
        backbone, inputs = given["backbone_output"], given["action_input"]
        with self._autocast(inputs["state"]):
            features = self.head.process_backbone_output(backbone)["backbone_features"]
            state = self.head.state_encoder(inputs["state"].reshape(1, 1, -1), inputs["embodiment_id"])
            prefix = {
                f"projected {n}": projection(features) for n, projection in enumerate(self._projections)
            }
        prefix |= {"features": features, "state": state, "embodiment": inputs["embodiment_id"]}
        if getattr(self.head.config, "use_alternate_vl_dit", False):
            return prefix | {key: backbone[key] for key in ("image_mask", "backbone_attention_mask")}
        return prefix | {"backbone_attention_mask": torch.ones_like(features[..., 0], dtype=torch.bool)}

    def _autocast(self, tensor: Tensor) -> Any:
        kind = tensor.device.type
        return torch.autocast(kind, torch.bfloat16, enabled=kind in self._bf16_devices)

    def _attend_together(self, attend: Callable[..., Tensor], queries: Tensor, **inputs: Any) -> Tensor:
        valid = self._present["backbone_attention_mask"]
        inputs["attention_mask"] = valid if inputs["attention_mask"] is None else inputs["attention_mask"]
        folded = queries.reshape(len(valid), -1, queries.shape[-1])
        return attend(folded, **inputs).reshape(queries.shape)

    def _projected(self, number: int, _: Tensor) -> Tensor:
        return self._present[f"projected {number}"]
