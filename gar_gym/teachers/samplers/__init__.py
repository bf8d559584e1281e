"""How a network turns noise into a chunk."""

from gar_gym.teachers.samplers.base import Network, Sampler
from gar_gym.teachers.samplers.diffusion import DiffusionSampler
from gar_gym.teachers.samplers.flow import FlowSampler

__all__ = ["DiffusionSampler", "FlowSampler", "Network", "Sampler"]
