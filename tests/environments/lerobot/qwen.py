"""A tiny Qwen3-VL, the backbone of GR00T N1.7 and of Xiaomi's models, under transformers 4.57 or 5."""

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    Qwen2TokenizerFast,
    Qwen2VLImageProcessor,
    Qwen3VLConfig,
    Qwen3VLProcessor,
    Qwen3VLVideoProcessor,
)

SPECIAL = [
    f"<|{name}|>"
    for name in ("endoftext", "im_start", "im_end", "vision_start", "vision_end", "image_pad", "video_pad")
]
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}"
    "<|vision_start|><|{{ part.type }}_pad|><|vision_end|>"
    "{% endif %}{% endfor %}<|im_end|>\n{% endfor %}"
)


def qwen_processor(kind=Qwen3VLProcessor):
    """Its tokens are single bytes."""
    vocabulary = {
        token: number for number, token in enumerate([*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())])
    }
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer = Qwen2TokenizerFast(
        tokenizer_object=backend, additional_special_tokens=SPECIAL[1:], chat_template=TEMPLATE
    )
    size = {"patch_size": 16, "size": {"shortest_edge": 32**2, "longest_edge": 256**2}}
    return kind(
        Qwen2VLImageProcessor(**size),
        tokenizer,
        Qwen3VLVideoProcessor(**size, do_sample_frames=False),
        chat_template=TEMPLATE,
    )


def qwen_config(processor):
    rope = {"rope_type": "default", "mrope_section": [4, 2, 2], "mrope_interleaved": True}
    text = {
        "vocab_size": 300,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 3,
        "head_dim": 16,
    }
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    names = {
        "image": "image_pad",
        "video": "video_pad",
        "vision_start": "vision_start",
        "vision_end": "vision_end",
    }
    return Qwen3VLConfig(
        text_config={**text, "num_attention_heads": 2, "num_key_value_heads": 1, "rope_scaling": rope},
        vision_config={**vision, "deepstack_visual_indexes": [0], "num_position_embeddings": 16},
        **{
            f"{key}_token_id": processor.tokenizer.convert_tokens_to_ids(f"<|{name}|>")
            for key, name in names.items()
        },
    )
