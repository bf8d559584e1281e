"""Demonstration files, read lazily, as the ``gar/`` environments would have shown them."""

from gar_gym.datasets.discovery import read_demonstrations
from gar_gym.datasets.trajectories import Trajectories

__all__ = ["Trajectories", "read_demonstrations"]
