"""LeRobot's real SmolVLA, with a backbone small enough to train on a CPU."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lerobot.configs import FeatureType, PolicyFeature
from lerobot.policies.smolvla.configuration_smolvla import SmolVLAConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    PreTrainedTokenizerFast,
    SmolVLMConfig,
    SmolVLMImageProcessor,
    SmolVLMProcessor,
    SmolVLMVideoProcessor,
)

WORDS = "pick up the alphabet soup and place it in basket put both tomato sauce open drawer bowl on plate"


def word_tokenizer(words: Iterable[str], **special: str) -> PreTrainedTokenizerFast:
    vocabulary = {
        word: number
        for number, word in enumerate(dict.fromkeys(["<pad>", "<unk>", *special.values(), *words]))
    }
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", unk_token="<unk>", extra_special_tokens=special
    )


def features(cameras: Iterable[str], image_size: int, state: int, action: int) -> dict[str, Any]:
    images = {
        f"observation.images.{name}": PolicyFeature(FeatureType.VISUAL, (3, image_size, image_size))
        for name in cameras
    }
    return {
        "input_features": {**images, "observation.state": PolicyFeature(FeatureType.STATE, (state,))},
        "output_features": {"action": PolicyFeature(FeatureType.ACTION, (action,))},
        "device": "cpu",
    }


def small_config(backbone: Path, width: int, layers: int, **options: Any) -> SmolVLAConfig:
    """Write a backbone's configuration and processor, and return SmolVLA's configuration on it."""
    special = {
        "image_token": "<image>",
        "fake_image_token": "<fake>",
        "global_image_token": "<global>",
        "end_of_utterance_token": "<end>",
    }
    tokenizer = word_tokenizer(WORDS.split(), **special)
    SmolVLMProcessor(SmolVLMImageProcessor(), tokenizer, SmolVLMVideoProcessor()).save_pretrained(backbone)
    text = {
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "num_hidden_layers": layers,
        "head_dim": width // 4,
    }
    text |= {
        "model_type": "llama",
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "vocab_size": 64,
        "pad_token_id": 0,
    }
    vision = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 64, "patch_size": 16}
    SmolVLMConfig(text_config=text, vision_config=vision, scale_factor=2, pad_token_id=0).save_pretrained(
        backbone
    )
    return SmolVLAConfig(
        vlm_model_name=str(backbone.resolve()),
        num_vlm_layers=layers,
        resize_imgs_with_padding=(64, 64),
        **options,
    )
