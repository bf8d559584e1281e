"""A small flow transformer over action chunks."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional

from gar_gym.support import storage
from gar_gym.support.randomness import PrivateGenerator
from gar_gym.teachers.flow import FlowTeacher
from gar_gym.teachers.small.encoders import ObservationEncoder, is_image, word_counts
from gar_wrappers import ActionLayout, History
from gar_wrappers.simulator import instruction_space


@dataclass(frozen=True)
class TransformerConfig:
    """What fixes a ``FlowTransformer``'s shape. See ``train_flow_transformer`` for the fields.

    ``shapes`` gives one frame of each observation key but the ``texts``. If not ``keyed``, observations are
    bare arrays, known here as ``"state"``. ``ranges`` gives the range of each picture that it was trained on.
    """

    shapes: dict[str, list[int]]
    keyed: bool
    layout: ActionLayout
    history: History | None
    relative_to: list[int]
    angles: list[int]
    width: int
    depth: int
    num_steps: int
    texts: list[str] = field(default_factory=list)
    ranges: dict[str, list[int]] | None = None


class _Block(nn.Module):
    """Self-attention and an MLP, each with its input scaled and shifted by the context."""

    HEADS = 4

    def __init__(self, width: int) -> None:
        super().__init__()
        self.modulation = nn.Linear(width, 4 * width)
        self.qkv = nn.Linear(width, 3 * width)
        self.merge = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))

    def forward(
        self, tokens: Float[Tensor, "batch horizon width"], context: Float[Tensor, "batch 1 width"]
    ) -> Float[Tensor, "batch horizon width"]:
        gain, shift, mlp_gain, mlp_shift = self.modulation(context).chunk(4, dim=-1)
        normed = torch.addcmul(shift, functional.layer_norm(tokens, tokens.shape[-1:]), 1 + gain)
        query, key, value = self.qkv(normed).unflatten(-1, (3, self.HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value)
        tokens = tokens + self.merge(attended.transpose(1, 2).flatten(2))
        normed = torch.addcmul(mlp_shift, functional.layer_norm(tokens, tokens.shape[-1:]), 1 + mlp_gain)
        return tokens + self.mlp(normed)


class FlowTransformer(nn.Module):
    """A flow policy with noise at t = 0. ``train_flow_transformer`` makes one, and ``teacher`` wraps it."""

    action_scale: Float[Tensor, " dim"]
    action_offset: Float[Tensor, " dim"]

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config, width, layout = config, config.width, config.layout
        if width % _Block.HEADS:
            raise ValueError(f"width must be a multiple of {_Block.HEADS}, the number of heads; got {width}.")
        frames = config.history.frames if config.history else 1
        self.position = nn.Parameter(0.5 * torch.randn(layout.horizon, width))
        self.encoder = ObservationEncoder(
            config.shapes, config.texts, config.angles, frames, 4 * width, width
        )
        self.time = nn.Sequential(nn.Linear(1, width), nn.GELU(), nn.Linear(width, width))
        self.embed = nn.Linear(layout.dim, width)
        self.blocks = nn.ModuleList(_Block(width) for _ in range(config.depth))
        self.norm = nn.LayerNorm(width)
        self.out = nn.Linear(width, layout.dim)
        self.register_buffer("action_scale", torch.ones(layout.dim))
        self.register_buffer("action_offset", torch.zeros(layout.dim))

    def encode(self, observations: Tensor | Mapping[str, Any]) -> Float[Tensor, "batch width"]:
        """Batched observations, in the environment's units, to the condition."""
        named = _named(observations)
        return self.encoder({**named, **{key: word_counts(named[key]) for key in self.config.texts}})

    def velocity(
        self,
        condition: Float[Tensor, "batch width"],
        x: Float[Tensor, "batch horizon dim"],
        t: Float[Tensor, " batch"],
    ) -> Float[Tensor, "batch horizon dim"]:
        """Towards the normalised chunk, at times from 0 (noise) to 1."""
        context = (condition + self.time(4 * t[:, None] - 2))[:, None]
        tokens = self.embed(x) + self.position + context
        for block in self.blocks:
            tokens = block(tokens, context)
        return self.out(self.norm(tokens))

    def offset(self, observations: Tensor | Mapping[str, Tensor]) -> Float[Tensor, "batch dim"]:
        """For relative actions: the action that ``x = 0`` stands for."""
        state = _named(observations)["state"]
        newest = state[:, -1] if self.config.history else state
        return newest[:, self.config.relative_to] + self.action_offset

    def teacher(self) -> FlowTeacher:
        """This model as a teacher. It takes images in the range that it was trained on."""
        config = self.config
        ranges = self.encoder.pixel_ranges() if config.ranges is None else config.ranges
        bounds = {key: ranges.get(key, (-np.inf, np.inf)) for key in config.shapes}
        boxes = {key: spaces.Box(low, high, tuple(config.shapes[key])) for key, (low, high) in bounds.items()}
        texts = {key: instruction_space() for key in config.texts}
        return FlowTeacher(
            self,
            encode=self.encode,
            velocity=self.velocity,
            projection=self.out,
            num_steps=config.num_steps,
            observation_space=spaces.Dict({**boxes, **texts}) if config.keyed else boxes["state"],
            layout=config.layout,
            scale=self.action_scale,
            offset=self.offset if config.relative_to else self.action_offset,
            history=config.history,
        )

    def save(self, folder: str | Path) -> None:
        """Write ``teacher.json`` and ``weights.safetensors`` to a new or empty folder."""
        with storage.new_folder(Path(folder)) as scratch:
            storage.write_manifest(scratch, "teacher", asdict(self.config))
            storage.write_tensors(scratch / "weights.safetensors", self.state_dict())

    @classmethod
    def load(cls, folder: str | Path) -> FlowTransformer:
        """Open a folder that ``save`` wrote."""
        folder = Path(folder)
        fields: dict[str, Any] = storage.read_manifest(folder, "teacher")
        weights = storage.read_tensors(folder / "weights.safetensors")
        with storage.reading(folder), PrivateGenerator():
            fields["layout"] = ActionLayout.from_dict(fields["layout"])
            fields["history"] = fields["history"] and History(**fields["history"])
            config = TransformerConfig(**fields)
            if not _fits(config, weights):
                raise ValueError("the sizes in teacher.json are not those of the weights")
            model = cls(config).float()
            model.load_state_dict(weights)
        return model.eval()


def _fits(config: TransformerConfig, weights: Mapping[str, Tensor]) -> bool:
    """Checked before anything is built: a damaged manifest could ask for any amount of memory."""
    frames = config.history.frames if config.history else 1
    inputs = frames * sum(1 if is_image(shape) else math.prod(shape) for shape in config.shapes.values())
    return (
        weights["position"].shape == (config.layout.horizon, config.width)
        and len(weights["out.bias"]) == config.layout.dim
        and config.depth < len(weights)
        and inputs <= weights["encoder.mix.0.weight"].shape[1]
    )


def _named(observations: Tensor | Mapping[str, Any]) -> Mapping[str, Any]:
    return {"state": observations} if isinstance(observations, Tensor) else observations
