"""Demonstration files, read lazily, as the ``gar/`` environments would have shown them."""

from gar_gym.datasets.discovery import read_demonstrations
from gar_gym.datasets.recordings import Recordings

__all__ = ["Recordings", "read_demonstrations"]
