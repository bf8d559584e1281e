"""The simulator side of gar-gym. Importing it registers the ``gar/`` environments."""

import gymnasium as gym

from gar_wrappers.chunks import ActionChunks, chunk_env
from gar_wrappers.client import RemotePolicy
from gar_wrappers.history import History, ObservationHistory, VectorObservationHistory
from gar_wrappers.layout import ActionLayout, Command

__all__ = [
    "ActionChunks",
    "ActionLayout",
    "Command",
    "History",
    "ObservationHistory",
    "RemotePolicy",
    "VectorObservationHistory",
    "chunk_env",
]

gym.register("gar/Planar-v0", "gar_wrappers.planar:PlanarEnv", max_episode_steps=110)
gym.register("gar/Robosuite-v0", "gar_wrappers.robosuite:RobosuiteEnv")
gym.register("gar/Libero-v0", "gar_wrappers.libero:LiberoEnv")
gym.register("gar/RoboCasa-v0", "gar_wrappers.robocasa:RoboCasaEnv")
