"""Training the small flow transformer on demonstrations."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from gar_gym.datasets.demonstrations import Demonstrations
from gar_gym.support.arrays import as_numbers
from gar_gym.support.images import PIXEL_RANGES, pixel_range
from gar_gym.support.progress import progress_bar
from gar_gym.support.randomness import PrivateGenerator
from gar_gym.teachers.small.encoders import word_counts
from gar_gym.teachers.small.transformer import FlowTransformer, TransformerConfig
from gar_gym.teachers.thresholds import require_clear_thresholds
from gar_wrappers.history import History
from gar_wrappers.layout import ActionLayout, whole_number


def train_flow_transformer(
    demonstrations: Demonstrations,
    layout: ActionLayout,
    *,
    updates: int = 20_000,
    history: History | None = None,
    relative_to: Sequence[int] = (),
    angles: Sequence[int] = (),
    state_noise: float = 0.0,
    width: int = 64,
    depth: int = 3,
    num_steps: int = 5,
    batch_size: int = 128,
    learning_rate: float = 2e-3,
    seed: int = 0,
    device: str | torch.device = "cpu",
    progress: bool = True,
) -> FlowTransformer:
    """Minimise ``|v(c, (1 - t) noise + t chunk, t) - (chunk - noise)|²`` over the demonstrations' chunks.

    Observations are vectors, channels-last images or text, bare or in a flat dict, and are held in memory.
    The *state* is the bare observation, or its ``"state"`` key.

    Args:
        history: Stacked frames, if the policy needs more than the newest.
        relative_to: For each action channel, the state entry that it is learned relative to.
        angles: State entries in radians, which the model sees as sine and cosine.
        state_noise: Shift each training state by up to this fraction of each entry's spread, keeping its
            actions. It stops the model from memorising a few demonstrations.
        width, depth: The transformer's size.
        num_steps: Euler steps of its sampler.
    """
    given = demonstrations.observations
    keyed = isinstance(given, Mapping)
    named = given if keyed else {"state": given}
    words = {key: word_counts(part) for key, part in named.items() if keyed and isinstance(part[0], str)}
    frames = {key: _frames(part, key) for key, part in named.items() if key not in words}
    actions = torch.from_numpy(demonstrations.actions)
    if actions.shape[1] != layout.dim:
        raise ValueError(
            f"The layout has dim={layout.dim}, but the actions have {actions.shape[1]} channels."
        )
    require_clear_thresholds(layout, demonstrations.actions, "The demonstrations' actions")
    if relative_to and len(relative_to) != layout.dim:
        raise ValueError(f"relative_to needs one state index for each of the {layout.dim} action channels.")
    entries = frames["state"].shape[1] if "state" in frames and frames["state"].ndim == 2 else 0
    if any(not 0 <= index < entries for index in (*relative_to, *angles)) or (state_noise and not entries):
        raise ValueError(
            f"relative_to, angles and state_noise need a state vector, which here has {entries} entries."
        )

    shapes = {key: list(part.shape[1:]) for key, part in frames.items()}
    ranges = {key: list(found) for key, part in frames.items() if (found := _pixel_range(part))}
    sizes = list(relative_to), list(angles), width, depth, num_steps
    with PrivateGenerator(seed):
        model = FlowTransformer(
            TransformerConfig(shapes, keyed, layout, history, *sizes, list(words), ranges)
        ).float()
    generator = torch.Generator().manual_seed(seed)
    draws: dict[str, Any] = {"generator": generator, "dtype": torch.float32}
    sample = torch.randperm(len(actions), generator=generator)[:2048]
    model.encoder.calibrate({key: part[sample] for key, part in frames.items()})

    chunks = actions[demonstrations.neighbours(range(-layout.start, layout.horizon - layout.start))]
    if relative_to:
        chunks = chunks - frames["state"][:, None, list(relative_to)].float()
    scale, offset = torch.std_mean(chunks.double(), dim=(0, 1), correction=0)
    model.action_scale.copy_(scale)
    model.action_offset.copy_(offset)
    unit = scale.where(scale > 0, 1.0).float()
    chunks = (chunks - offset.float()) / unit
    spread = frames["state"].float().std(0) if state_noise else torch.zeros(0)
    seen = torch.from_numpy(demonstrations.neighbours([-lag for lag in history.lags] if history else [0]))

    model.to(device)
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate, weight_decay=0.01, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, learning_rate, whole_number("updates", updates, 40), pct_start=0.05, cycle_momentum=False
    )
    with progress_bar("Training the teacher", updates, progress) as advance, torch.enable_grad():
        for _ in range(updates):
            rows = torch.randint(len(chunks), (batch_size,), generator=generator)
            noise = torch.randn(batch_size, *chunks.shape[1:], **draws).to(device)
            t = torch.rand(batch_size, **draws).to(device)
            inputs, target = {key: part[seen[rows]] for key, part in frames.items()}, chunks[rows]
            inputs |= {key: part[rows] for key, part in words.items()}
            if state_noise:
                # Mostly small shifts keep it precise; a few large ones teach it to find its way back.
                size = state_noise * torch.rand(batch_size, 1, 1, **draws) ** 3
                shift = size * spread * torch.randn(batch_size, 1, entries, **draws)
                inputs["state"] = inputs["state"] + shift
                target = target - shift[..., list(relative_to)] / unit if relative_to else target
            condition = model.encoder({key: part.to(device) for key, part in inputs.items()})
            target = target.to(device)
            velocity = model.velocity(condition, noise.lerp(target, t[:, None, None]), t)
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(velocity, target - noise).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
            optimizer.step()
            schedule.step()
            advance(1)
    optimizer.zero_grad()
    return model.eval()


def _frames(part: object, key: str) -> Tensor:
    array = as_numbers(part, f"The observation {key!r}")
    if not np.isfinite(array).all():
        raise ValueError(f"The demonstrations' observation {key!r} contains NaN or infinity.")
    return torch.from_numpy(np.require(array, requirements=["C", "W"]))


def _pixel_range(frames: Tensor) -> tuple[int, int] | None:
    """The narrowest usual range that holds these frames, if they are pictures. Depth in metres has none."""
    low, high, shape = frames.min().item(), frames.max().item(), tuple(frames.shape[1:])
    is_bytes = frames.dtype is torch.uint8
    if len(shape) < 2 or not (is_bytes or (len(shape) == 3 and 3 in (shape[0], shape[2]))):
        return None
    fits = (each for each in PIXEL_RANGES if each[0] <= low and high <= each[1])
    found = (0, 255) if is_bytes else next(fits, None)
    return found and pixel_range(spaces.Box(*found, shape)) if high > 1 or not is_bytes else None
