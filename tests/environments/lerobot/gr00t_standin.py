"""A stand-in for the ``gr00t`` package, which is on no index. The action head is LeRobot 0.5.1's port of it.

The backbone and the transforms are ours; the calls and their keys follow RoboCasa's fork of Isaac-GR00T.
"""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from lerobot.policies.groot import action_head
from transformers import BatchFeature, PretrainedConfig, PreTrainedModel

from tests.formats import LEROBOT

action_head.__path__.append(str(LEROBOT / "n15/lerobot/policies/groot/action_head"))

from lerobot.policies.groot.action_head.flow_matching_action_head import FlowmatchingActionHead  # noqa: E402

CAMERAS = "robot0_agentview_left", "robot0_agentview_right", "robot0_eye_in_hand"
STATE = {
    "end_effector_position_relative": 3,
    "end_effector_rotation_relative": 4,
    "gripper_qpos": 2,
    "base_position": 3,
    "base_rotation": 4,
}
ACTION = {
    "end_effector_position": 3,
    "end_effector_rotation": 3,
    "gripper_close": 1,
    "base_motion": 4,
    "control_mode": 1,
}
DATA_CONFIG_MAP = {
    "panda_omron": SimpleNamespace(action_indices=range(16), modality_config=dict, transform=dict)
}


class Config(PretrainedConfig):
    model_type = "gr00t_n1_5"


class Model(PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.words, self.pixels = torch.nn.Embedding(256, 32), torch.nn.Linear(3, 32)
        attention = {
            "num_attention_heads": 2,
            "attention_head_dim": 16,
            "positional_embeddings": None,
            "dropout": 0.2,
        }
        head = SimpleNamespace(
            **dict.fromkeys(
                ("input_embedding_dim", "backbone_embedding_dim", "action_dim", "max_seq_len"), 32
            ),
            **dict.fromkeys(("add_pos_embed", "use_vlln", "tune_projector", "tune_diffusion_model"), True),
            hidden_size=24,
            action_horizon=config.action_horizon,
            max_state_dim=16,
            max_num_embodiments=4,
            num_target_vision_tokens=3,
            num_inference_timesteps=4,
            num_timestep_buckets=1000,
            noise_beta_alpha=torch.tensor(1.5, device="cpu"),
            noise_beta_beta=torch.tensor(1.0, device="cpu"),
            diffusion_model_cfg={
                **attention,
                "num_layers": 4,
                "output_dim": 24,
                "interleave_self_attention": True,
                "cross_attention_dim": 32,
            },
            vl_self_attention_cfg={**attention, "num_layers": 1},
        )
        self.action_head = FlowmatchingActionHead(head)
        self.post_init()


class Gr00tPolicy:
    def __init__(self, model_path, embodiment_tag, modality_config, modality_transform, device):
        self.model = Model.from_pretrained(model_path).eval()
        metadata = json.loads(Path(model_path, "experiment_cfg/metadata.json").read_text())
        self.statistics = metadata[embodiment_tag]["statistics"]["action"]

    def get_action(self, observations):
        model, (text,) = self.model, observations["annotation.human.task_description"]
        videos = torch.from_numpy(np.concatenate([observations[f"video.{camera}"] for camera in CAMERAS], 1))
        state = torch.from_numpy(
            np.concatenate([observations[f"state.{name}"] for name in STATE], -1)
        ).float()
        with torch.inference_mode():
            tokens = [model.pixels(videos[:, :, 0, 0] / 64), model.words(torch.tensor([list(text.encode())]))]
            inputs = BatchFeature({"state": state, "embodiment_id": torch.tensor([2])})
            actions = model.action_head.get_action(
                BatchFeature({"backbone_features": torch.cat(tokens, 1)}), inputs
            )
        return self._get_unnormalized_action(actions["action_pred"])

    def _get_unnormalized_action(self, normalized):
        decoded = {}
        for name, part in zip(ACTION, normalized[..., :12].split(list(ACTION.values()), -1), strict=True):
            low, high = (np.array(self.statistics[name][end]) for end in ("min", "max"))
            part = part.numpy()
            decoded[f"action.{name}"] = (
                1.0 * (part > 0.5) if len(low) == 1 else (part + 1) / 2 * (high - low) + low
            )
        return decoded


def save_tiny(folder, horizon=16):
    torch.manual_seed(0)
    model = Model(Config(action_horizon=horizon))
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * weight.shape[-1] ** -0.5 / 2)
    model.save_pretrained(folder)
    ranges = {
        kind: {name: {"min": [-0.5] * size, "max": [2.0] * size} for name, size in parts.items()}
        for kind, parts in (("state", STATE), ("action", ACTION))
    }
    ranges["action"]["base_motion"] = {"min": [-1, -1, -1, 0], "max": [1, 1, 1, 0]}
    (folder / "experiment_cfg").mkdir()
    (folder / "experiment_cfg/metadata.json").write_text(
        json.dumps({"new_embodiment": {"statistics": ranges}})
    )
    return folder
