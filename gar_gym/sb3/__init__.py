"""Stable-Baselines3's PPO, with a KL term to a GAR policy."""

from gar_wrappers.extras import import_extra

import_extra("stable_baselines3", "sb3", "Reinforcement learning")

from gar_gym.sb3.environments import make_vec_env  # noqa: E402
from gar_gym.sb3.ppo import PriorPPO  # noqa: E402

__all__ = ["PriorPPO", "make_vec_env"]
