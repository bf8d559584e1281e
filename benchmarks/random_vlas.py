"""Checkpoints of LeRobot's real classes with random weights, made without any download."""

from __future__ import annotations

from pathlib import Path
from unittest import mock

import numpy as np
import torch
from lerobot.policies.factory import get_policy_class, make_policy_config, make_pre_post_processors
from transformers import AutoTokenizer, SmolVLMConfig, SmolVLMForConditionalGeneration

from benchmarks.small_smolvla import WORDS, features, small_config, word_tokenizer

# The sizes of SmolVLM2-500M, of whose 32 layers SmolVLA keeps 16.
_TEXT = {"hidden_size": 960, "intermediate_size": 2560, "num_attention_heads": 15, "num_key_value_heads": 5}
_VISION = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}


def statistics(state, action):
    rng, found = np.random.default_rng(0), {}
    for key, size in (("observation.state", state), ("action", action)):
        mean, std = (
            torch.tensor(rng.normal(0, 0.3, size)).float(),
            torch.tensor(rng.uniform(0.3, 1, size)).float(),
        )
        found[key] = {
            "mean": mean,
            "std": std,
            "q01": mean - 2 * std,
            "q99": mean + 2 * std,
            "min": mean - 3 * std,
            "max": mean + 3 * std,
        }
    return found


def save_checkpoint(folder: Path, policy, stats: dict, renames: dict | None = None) -> Path:
    """Save it with its processors, by their own ``save_pretrained``, and return the checkpoint's folder."""
    load, words = AutoTokenizer.from_pretrained, word_tokenizer([*WORDS.split(), *map(str, range(256))])

    def ungated(name, **options):  # pi0's processors name a gated repository
        return words if "paligemma" in name else load(name, **options)

    with mock.patch.object(AutoTokenizer, "from_pretrained", ungated):
        pre, post = make_pre_post_processors(policy.config, dataset_stats=stats)
    for step in pre.steps:
        if hasattr(step, "model_name"):
            step.model_name = str(folder / "qwen")
        if renames and hasattr(step, "rename_map"):
            step.rename_map = renames
    for part in (pre, post, policy):
        part.save_pretrained(folder / "checkpoint")
    return folder / "checkpoint"


def save_full_size(folder: Path, kind: str) -> None:
    """smolvla, pi0 or pi05, for LIBERO's two cameras, in bfloat16 and with LeRobot's defaults otherwise."""
    torch.manual_seed(0)
    robot = features(["image", "image2"], 256, state=8, action=7)
    if kind == "smolvla":
        config = small_config(folder / "backbone", 960, 16, load_vlm_weights=True, **robot)
        config.resize_imgs_with_padding = 512, 512
        backbone = SmolVLMConfig(
            text_config={
                **_TEXT,
                "model_type": "llama",
                "num_hidden_layers": 16,
                "vocab_size": 49280,
                "pad_token_id": 0,
            },
            vision_config={**_VISION, "image_size": 512, "patch_size": 16},
            scale_factor=4,
            pad_token_id=0,
        )
        SmolVLMForConditionalGeneration(backbone).bfloat16().save_pretrained(folder / "backbone")
    else:
        config = make_policy_config(kind, dtype=torch.bfloat16, **robot)
    save_checkpoint(folder, get_policy_class(kind)(config), statistics(8, 7))
