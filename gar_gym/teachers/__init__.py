"""Generative policies as teachers, and a small one that anyone with demonstrations can train."""

from gar_gym.datasets.demonstrations import Demonstrations, read_zarr
from gar_gym.support.images import center_crop
from gar_gym.teachers.adapters.adapter import Adapter, Options
from gar_gym.teachers.diffusion import DiffusionTeacher
from gar_gym.teachers.flow import FlowTeacher
from gar_gym.teachers.loading import load_teacher
from gar_gym.teachers.samplers import Sampler
from gar_gym.teachers.small.training import train_flow_transformer
from gar_gym.teachers.small.transformer import FlowTransformer
from gar_gym.teachers.teacher import Teacher
from gar_gym.teachers.verification import verify
from gar_wrappers.extras import load_triton_apart

load_triton_apart()  # the user's own simulator may already be drawing

__all__ = [
    "Adapter",
    "Demonstrations",
    "DiffusionTeacher",
    "FlowTeacher",
    "FlowTransformer",
    "Options",
    "Sampler",
    "Teacher",
    "center_crop",
    "load_teacher",
    "read_zarr",
    "train_flow_transformer",
    "verify",
]
