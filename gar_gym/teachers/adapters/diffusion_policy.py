"""LeRobot's Diffusion Policy."""

from __future__ import annotations

from pathlib import Path

from gar_gym.teachers.adapters.adapter import COMMON_OPTIONS, Adapter, Options
from gar_gym.teachers.adapters.lerobot_checkpoint import Checkpoint
from gar_gym.teachers.adapters.lerobot_history import HistoryPolicy
from gar_gym.teachers.diffusion import DiffusionTeacher
from gar_gym.teachers.teacher import Teacher


def load(folder: Path, options: Options) -> Teacher:
    checkpoint = Checkpoint(folder, options, reads_text=False)
    model = checkpoint.policy.diffusion
    return HistoryPolicy(checkpoint, options, model._prepare_global_conditioning).teacher(
        DiffusionTeacher,
        projection=model.unet.final_conv[-1],
        denoise=lambda condition, x, timesteps: model.unet(x, timesteps, global_cond=condition),
        scheduler=model.noise_scheduler,
        num_steps=model.num_inference_steps,
    )


ADAPTER = Adapter(load, COMMON_OPTIONS, "lerobot")
