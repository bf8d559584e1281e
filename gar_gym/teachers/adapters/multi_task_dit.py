"""LeRobot's Multi-Task DiT, with its diffusion objective or its flow."""

from __future__ import annotations

from functools import partial
from pathlib import Path

from torch import Tensor

from gar_gym.teachers.adapters.adapter import COMMON_OPTIONS, Adapter, Options
from gar_gym.teachers.adapters.lerobot_checkpoint import Checkpoint
from gar_gym.teachers.adapters.lerobot_history import HistoryPolicy
from gar_gym.teachers.diffusion import DiffusionTeacher
from gar_gym.teachers.flow import FlowTeacher
from gar_gym.teachers.teacher import Teacher


def load(folder: Path, options: Options) -> Teacher:
    checkpoint = Checkpoint(folder, options)
    config, policy = checkpoint.config, checkpoint.policy

    def network(condition: Tensor, x: Tensor, t: Tensor) -> Tensor:
        return policy.noise_predictor(x, t, conditioning_vec=condition)

    wrapped = HistoryPolicy(checkpoint, options, policy.observation_encoder.encode)
    teacher = partial(wrapped.teacher, projection=policy.noise_predictor.output_proj)
    if config.is_diffusion:
        scheduler, steps = policy.objective.noise_scheduler, policy.objective.num_inference_steps
        return teacher(DiffusionTeacher, denoise=network, scheduler=scheduler, num_steps=steps)
    steps = config.num_integration_steps
    return teacher(FlowTeacher, velocity=network, solver=config.integration_method, num_steps=steps)


ADAPTER = Adapter(load, COMMON_OPTIONS, "lerobot")
