"""Train a small SmolVLA on ``benchmarks.training.libero_frames``, and distil it.

Run ``python -m benchmarks.training.smolvla_teacher``.
"""

from __future__ import annotations

from pathlib import Path

import numpy as np
import torch
import tyro
from lerobot.policies.factory import make_pre_post_processors
from lerobot.policies.smolvla.modeling_smolvla import SmolVLAPolicy

from benchmarks.runs import claim
from benchmarks.small_smolvla import features, small_config
from benchmarks.training.libero_frames import FRAMES, IMAGE_SIZE
from gar_gym import distill, load_teacher
from gar_gym.support.progress import progress_bar
from gar_wrappers.contents import file_digest

BATCH_SIZE = 64


def train(frames: dict[str, np.ndarray], out: Path, updates: int) -> None:
    torch.manual_seed(0)
    shapes = features(["image", "image2"], IMAGE_SIZE, state=8, action=7)
    everything = {"freeze_vision_encoder": False, "train_expert_only": False}
    config = small_config(
        out / "backbone", 96, 4, chunk_size=10, n_action_steps=10, max_action_dim=7, **shapes, **everything
    )
    data = {
        "observation.state": torch.from_numpy(frames["state"]),
        "action": torch.from_numpy(frames["chunks"]),
    }
    statistics = {
        key: dict(zip(("std", "mean"), torch.std_mean(part.flatten(0, -2), 0), strict=True))
        for key, part in data.items()
    }
    for name, key in (("image", "image"), ("image2", "wrist_image")):
        data[f"observation.images.{name}"] = torch.from_numpy(frames[key]).permute(0, 3, 1, 2) / 255
    policy, (pre, post) = (
        SmolVLAPolicy(config).train(),
        make_pre_post_processors(config, dataset_stats=statistics),
    )
    optimizer = torch.optim.AdamW(policy.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 1.5e-3, updates, pct_start=0.05, cycle_momentum=False
    )
    with progress_bar("Training SmolVLA", updates) as advance:
        for _ in range(updates):
            rows = torch.randint(len(data["action"]), (BATCH_SIZE,))
            batch = {key: part[rows] for key, part in data.items()} | {
                "task": frames["instruction"][rows].tolist()
            }
            optimizer.zero_grad()
            policy(pre(batch))[0].backward()
            torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0, foreach=True)
            optimizer.step()
            schedule.step()
            advance(1)
    for part in (pre, post, policy):
        part.save_pretrained(out / "teacher")


def main(out: Path = Path("runs/smolvla"), updates: int = 4000) -> None:
    frames = dict(np.load(FRAMES))
    claim(FRAMES.parent, libraries=False)
    claim(out, frames=file_digest(FRAMES), updates=updates)
    if not (out / "teacher/model.safetensors").exists():
        train(frames, out, updates)
    teacher = load_teacher(out / "teacher", image_size=IMAGE_SIZE)
    if not (out / "policy").exists():
        distill(teacher, frames, samples=16, components=1, bank=out / "bank").save(out / "policy")


if __name__ == "__main__":
    tyro.cli(main)
