"""The distribution of an action chunk: a Gaussian and binary commands, or a mixture of those."""

from gar_gym.distributions.chunk import ChunkDistribution
from gar_gym.distributions.commands import Commands
from gar_gym.distributions.coordinates import Coordinates
from gar_gym.distributions.gaussians import DiagonalGaussian, FullGaussian, Gaussian, SharedGaussian
from gar_gym.distributions.markov import MarkovGaussian
from gar_gym.distributions.mixture import MixtureDistribution

__all__ = [
    "ChunkDistribution",
    "Commands",
    "Coordinates",
    "DiagonalGaussian",
    "FullGaussian",
    "Gaussian",
    "MarkovGaussian",
    "MixtureDistribution",
    "SharedGaussian",
]
