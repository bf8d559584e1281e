"""Tiny instances of LeRobot's real classes, with random weights, saved by their own ``save_pretrained``."""

import json
from contextlib import ExitStack, contextmanager
from importlib import import_module
from unittest import mock

import numpy as np
import torch
from lerobot.policies.factory import get_policy_class, make_policy_config

from benchmarks.random_vlas import save_checkpoint, statistics
from benchmarks.small_smolvla import features, small_config
from tests.environments.lerobot.qwen import qwen_config, qwen_processor

LIBERO = {"cameras": ["image", "image2"], "image_size": 64, "state": 8, "action": 7}
ROBOCASA = {
    "cameras": ["robot0_agentview_left", "robot0_eye_in_hand"],
    "image_size": 64,
    "state": 16,
    "action": 12,
}


@contextmanager
def small_gemmas():
    """pi0's configuration has only two large variants, and its vision tower's size is fixed in the code."""
    with ExitStack() as patches:
        for name in ("pi0", "pi05"):
            module = import_module(f"lerobot.policies.{name}.modeling_{name}")

            def gemma(variant, module=module):
                return module.GemmaConfig(32 if variant == "gemma_2b" else 16, 2, 32, 8, 1, 8)

            def shrunk(real):
                def build(config):
                    text = getattr(config, "text_config", config)
                    text.vocab_size = 320
                    if hasattr(config, "vision_config"):
                        sizes = {
                            "hidden_size": 16,
                            "intermediate_size": 16,
                            "num_hidden_layers": 1,
                            "num_attention_heads": 2,
                            "projection_dim": 32,
                        }
                        config.vision_config.update(sizes)
                    return real(config=config)

                return build

            patches.enter_context(mock.patch.object(module, "get_gemma_config", gemma))
            for kind in ("PaliGemmaForConditionalGenerationWithPiGemma", "PiGemmaForCausalLM"):
                patches.enter_context(mock.patch.object(module, kind, shrunk(getattr(module, kind))))
        yield


def groot_base(folder):
    from lerobot.policies.groot.groot_n1_7 import GR00TN17, GR00TN17Config

    processor = qwen_processor()
    for part in (
        processor.tokenizer,
        processor.image_processor,
        processor.video_processor,
        qwen_config(processor),
    ):
        part.save_pretrained(folder / "qwen")
    attention = {
        "positional_embeddings": None,
        "num_attention_heads": 2,
        "attention_head_dim": 16,
        "dropout": 0.2,
        "final_dropout": True,
    }
    config = GR00TN17Config(
        model_name=str(folder / "qwen"),
        dtype="float32",
        select_layer=2,
        backbone_embedding_dim=32,
        hidden_size=24,
        input_embedding_dim=32,
        diffusion_model_cfg={
            **attention,
            "num_layers": 4,
            "norm_type": "ada_norm",
            "output_dim": 24,
            "interleave_self_attention": True,
        },
        vl_self_attention_cfg={**attention, "num_layers": 1},
    )
    GR00TN17(config, load_backbone_weights=False).save_pretrained(folder / "base")


def groot_relative_assets(base):
    """As in NVIDIA's base checkpoints: joints in degrees, relative to the state, with per-step ranges."""
    ranges = {"arm": {"min": [-90.0] * 5, "max": [90.0] * 5}, "hand": {"min": [0.0], "max": [50.0]}}
    ranges = {name: {**ends, "mean": ends["max"], "std": ends["max"]} for name, ends in ranges.items()}
    steps = [[1.0 + step] * 5 for step in range(20)]
    moves = {"arm": {"min": (-np.array(steps)).tolist(), "max": steps, "mean": steps, "std": steps}}
    kinds = [{"rep": rep, "type": "NON_EEF", "format": "DEFAULT"} for rep in ("RELATIVE", "ABSOLUTE")]
    modalities = {
        "video": {"modality_keys": ["top", "side"], "delta_indices": [0]},
        "state": {"modality_keys": list(ranges), "delta_indices": [0]},
        "action": {"modality_keys": list(ranges), "delta_indices": list(range(20)), "action_configs": kinds},
    }
    processor = {"use_relative_action": True, "modality_configs": {"new_embodiment": modalities}}
    found = {"new_embodiment": {"state": ranges, "action": ranges, "relative_action": moves}}
    (base / "processor_config.json").write_text(json.dumps({"processor_kwargs": processor}))
    (base / "statistics.json").write_text(json.dumps(found))


def save_tiny(folder, kind, robot=LIBERO, stats=None, renames=None, **options):
    """Return the checkpoint's folder."""
    torch.manual_seed(0)
    options |= features(**robot)
    if kind == "smolvla":
        config = small_config(folder / "backbone", 32, 4, **options)
    elif kind == "groot":
        groot_base(folder)
        if options.get("use_relative_actions"):
            groot_relative_assets(folder / "base")
        config = make_policy_config(kind, base_model_path=str(folder / "base"), **options)
    else:
        config = make_policy_config(
            kind, image_resolution=(28, 28), chunk_size=20, n_action_steps=20, **options
        )
    stats = statistics(robot["state"], robot["action"]) if stats is None else stats
    return save_random(folder, config, stats, renames)


def save_random(folder, config, stats, renames=None):
    policy = get_policy_class(config.type)(config)
    with torch.no_grad():  # initial weights are so small that every input would give nearly the same actions
        for weight in policy.parameters():
            weight.add_(torch.randn_like(weight) * (weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.1) / 2)
    return save_checkpoint(folder, policy, stats, renames)
