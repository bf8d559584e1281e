"""The one loop that runs any policy in any environment."""

from gar_gym.rollouts.loop import rollout
from gar_wrappers.recorder import Episode

__all__ = ["Episode", "rollout"]
