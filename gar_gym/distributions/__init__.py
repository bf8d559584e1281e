"""The distribution of an action chunk: a Gaussian over its motion, and binary commands."""

from gar_gym.distributions.chunk import ChunkDistribution
from gar_gym.distributions.commands import Commands
from gar_gym.distributions.coordinates import Coordinates
from gar_gym.distributions.gaussians import DiagonalGaussian, FullGaussian, Gaussian
from gar_gym.distributions.markov import MarkovGaussian

__all__ = [
    "ChunkDistribution",
    "Commands",
    "Coordinates",
    "DiagonalGaussian",
    "FullGaussian",
    "Gaussian",
    "MarkovGaussian",
]
