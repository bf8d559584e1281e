"""Flow policies as teachers, and a small one that anyone with demonstrations can train."""

from gar_gym.teachers.demonstrations import Demonstrations, read_zarr
from gar_gym.teachers.flow import FlowTeacher
from gar_gym.teachers.images import center_crop
from gar_gym.teachers.loading import load_teacher
from gar_gym.teachers.training import train_flow_transformer
from gar_gym.teachers.transformer import FlowTransformer
from gar_gym.teachers.verification import verify
from gar_wrappers.extras import load_triton_apart

load_triton_apart()  # the user's own simulator may already be drawing

__all__ = [
    "Demonstrations",
    "FlowTeacher",
    "FlowTransformer",
    "center_crop",
    "load_teacher",
    "read_zarr",
    "train_flow_transformer",
    "verify",
]
