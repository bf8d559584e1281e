"""LeRobot's ``DiffusionPolicy``, small, trained by its own loss on the human PushT demonstrations.

Run ``.venvs/lerobot/bin/python -m benchmarks.training.pusht_diffusion --pusht-zarr PATH --out FOLDER``.
"""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np
import torch
import tyro
from lerobot.configs import FeatureType, PolicyFeature
from lerobot.policies.factory import get_policy_class, make_policy_config, make_pre_post_processors
from lerobot.processor import AbsoluteActionsProcessorStep, RelativeActionsProcessorStep
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from benchmarks.pusht_features import observed
from gar_gym.support import storage
from gar_gym.support.progress import progress_bar
from gar_gym.teachers import Demonstrations, read_zarr

STATE, WORLD, ACTION = "observation.state", "observation.environment_state", "action"
# Pixels: how far a target may lie from the agent, and how far the training states are jittered.
REACH, JITTER = 160.0, 3.0
BATCH, LEARNING_RATE, COPIES = 128, 2e-3, 16


def examples(demonstrations: Demonstrations) -> dict[str, torch.Tensor]:
    """Two frames, and the 16 targets from the first of them on, relative to the agent."""
    rows = np.tile(demonstrations.neighbours(range(-1, 15)), (COPIES, 1))
    shift = JITTER * np.random.default_rng(0).normal(size=(len(rows), 1, 5)) * [1, 1, 1, 1, 0.01]
    seen = observed(demonstrations.observations[rows[:, :2]] + shift)
    targets = (demonstrations.actions[rows] - seen["state"][:, 1:]).clip(-REACH, REACH)
    columns = {STATE: seen["state"], WORLD: seen["environment_state"], ACTION: targets}
    return {key: torch.from_numpy(part) for key, part in columns.items()}


def main(pusht_zarr: Path, out: Path, updates: int = 12_000) -> None:
    storage.require_vacant(out)
    torch.manual_seed(0)
    config = make_policy_config(
        "diffusion",
        horizon=16,
        n_action_steps=8,
        down_dims=(32, 64, 64),
        diffusion_step_embed_dim=32,
        prediction_type="sample",
        input_features={
            STATE: PolicyFeature(FeatureType.STATE, (2,)),
            WORLD: PolicyFeature(FeatureType.ENV, (8,)),
        },
        output_features={ACTION: PolicyFeature(FeatureType.ACTION, (2,))},
        device="cpu",
    )
    config.normalization_mapping["ENV"] = config.normalization_mapping["STATE"]
    columns = examples(read_zarr(pusht_zarr))
    ranges = {key: {"min": part.amin((0, 1)), "max": part.amax((0, 1))} for key, part in columns.items()}
    pre, post = make_pre_post_processors(config, dataset_stats=ranges)
    columns = {key: part for key, part in pre(columns).items() if key in columns}
    pre.steps.insert(-1, relative := RelativeActionsProcessorStep(enabled=True))
    post.steps.insert(1, AbsoluteActionsProcessorStep(True, relative))

    policy = get_policy_class("diffusion")(config)
    average = AveragedModel(policy, multi_avg_fn=get_ema_multi_avg_fn(0.995))
    optimizer = torch.optim.AdamW(policy.parameters(), LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda update: min((update + 1) / 200, (1 + math.cos(math.pi * update / updates)) / 2)
    )
    with progress_bar("Training", updates) as advance:
        for _ in range(updates):
            rows = torch.randint(len(columns[ACTION]), (BATCH,))
            loss, _ = policy({**{key: part[rows] for key, part in columns.items()}, "action_is_pad": None})
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0, foreach=True)
            optimizer.step()
            schedule.step()
            average.update_parameters(policy)
            advance(1)
    for part in (pre, post, average.module):
        part.save_pretrained(out)


if __name__ == "__main__":
    tyro.cli(main)
