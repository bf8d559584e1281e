"""A stand-in for the code in Xiaomi's checkpoints, which no package holds.

The network and its sampler are OpenTau's port of Xiaomi-Robotics-1. The calls around it follow Xiaomi's
server and clients. For Xiaomi-Robotics-0, the port gets that model's local attention window and narrow head.
"""

import sys
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import torch
from transformers import PretrainedConfig, PreTrainedModel, Qwen3VLConfig, Qwen3VLProcessor

# The packages' own __init__ files would import every other policy, and their dependencies.
if "opentau" not in sys.modules:
    _site = Path(find_spec("opentau").origin).parents[1]
    for _name in ("opentau", "opentau.policies"):
        sys.modules[_name] = ModuleType(_name)
        sys.modules[_name].__path__ = [str(_site / _name.replace(".", "/"))]

from opentau.policies.xr1.configuration_xr1 import XR1Config
from opentau.policies.xr1.modeling_xr1 import XR1FlowMatching

# The chunk, its padded width, and the channels in use.
ROBOTS = {"libero_all": (30, 32, 7), "robocasa365": (16, 60, 12)}


class Config(PretrainedConfig):
    model_type = "mibot"


class MiBoTForActionGeneration(PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        horizon, width, _ = ROBOTS[config.robot]
        sizes = {
            "dit_num_hidden_layers": 2,
            "dit_hidden_size": 32,
            "dit_intermediate_size": 32,
            "dit_head_dim": 16,
        }
        port = XR1Config(
            **sizes,
            dit_num_key_value_heads=1,
            chunk_size=horizon,
            n_action_steps=horizon,
            max_action_dim=width,
            state_token_dim=width,
            suffix_position_offset=10 if config.robot == "libero_all" else 0,
            load_pretrained_backbone=False,
            enable_choice_heads=False,
            attention_implementation="eager",
        )
        self.port = XR1FlowMatching(port, Qwen3VLConfig(**config.backbone))
        if config.robot == "libero_all":
            self.action_output_layer.layers[0] = torch.nn.Linear(32, 8, bias=False)
            self.action_output_layer.layers[2] = torch.nn.Linear(8, width, bias=False)

    @property
    def action_output_layer(self):
        return self.port.action_output_layer

    def dit_forward(
        self, noisy_action, t, action_mask, state_embed, position_embeds, past_key_values, attn_mask
    ):
        arguments = noisy_action, t, action_mask, state_embed, position_embeds, past_key_values, attn_mask
        return XR1FlowMatching.dit_forward(self.port, *arguments)

    def forward(self, input_ids, attention_mask, state, action_mask, seed, task_id, **pictures):
        torch.manual_seed(seed)
        backbone, masks = self.port.vlm.config, self.port.dit_attention_mask

        def windowed(prefix, length):
            mask = masks(prefix, length).clone()
            if task_id == "libero_all":
                mask[..., -30:, -30:] &= torch.ones(30, 30, dtype=torch.bool, device=mask.device).triu(-4)
            return mask

        input_ids = input_ids.where(input_ids != backbone.image_token_id, backbone.video_token_id)
        with mock.patch.multiple(self.port, dit_forward=self.dit_forward, dit_attention_mask=windowed):
            return SimpleNamespace(
                actions=self.port.sample_actions(
                    input_ids, attention_mask, *pictures.values(), state, action_mask
                )
            )


class Processor(Qwen3VLProcessor):
    def list_robot_types(self):
        return [self.tokenizer.init_kwargs["robot"]]

    def get_action_mask(self, robot_type):
        horizon, width, used = ROBOTS[robot_type]
        return (torch.arange(width) < used).float().expand(1, horizon, width)

    def decode_action(self, actions, robot_type):
        steps = torch.linspace(0.5, 1.5, actions.shape[1])[:, None]
        return actions * steps * self.get_action_mask(robot_type) + 0.1 * steps

    def apply_chat_template(self, messages, state, robot_type, **options):
        inputs = super().apply_chat_template(messages, **options)
        return {**inputs, "state": torch.from_numpy(state), "action_mask": self.get_action_mask(robot_type)}
