"""Flow policies as teachers, and a small one that anyone with demonstrations can train."""

from gar_gym.teachers.demonstrations import Demonstrations, read_zarr
from gar_gym.teachers.flow import FlowTeacher
from gar_gym.teachers.images import center_crop
from gar_gym.teachers.training import train_flow_transformer
from gar_gym.teachers.transformer import FlowTransformer

__all__ = [
    "Demonstrations",
    "FlowTeacher",
    "FlowTransformer",
    "center_crop",
    "read_zarr",
    "train_flow_transformer",
]
