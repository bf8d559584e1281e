"""From the teacher's features to the parameters of a chunk distribution."""

from gar_gym.readouts.readouts import Readouts

__all__ = ["Readouts"]
