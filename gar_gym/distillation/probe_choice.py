"""Choosing the step of the one pass, by the held-out error of an affine readout of the mean."""

from __future__ import annotations

import torch
from jaxtyping import Float
from torch import Tensor

from gar_gym.distillation.regression import fit_affine
from gar_gym.readouts.paper import PositionAffine
from gar_gym.support.randomness import PrivateGenerator

MOST_CANDIDATES = 10
# The trial takes this share of the samples; and, as it keeps every candidate's features, so many positions.
_SHARE, _MOST_POSITIONS, _FEWEST_CONTEXTS = 1 / 12, 8192, 128


def trial_contexts(samples: int, execute: int) -> int:
    """How many fitting contexts the trial takes, with two samples each, in a collection of ``samples``."""
    return max(min(int(_SHARE * samples) // 2, _MOST_POSITIONS // execute), _FEWEST_CONTEXTS)


def held_out_error(
    features: Float[Tensor, "contexts execute features"],
    missed: Float[Tensor, "contexts execute dim"],
    fitting: int,
) -> float:
    """The mean RMS of what remains of ``missed``, at the contexts after the first ``fitting``."""
    rows, held_out = torch.arange(len(features)).split([fitting, len(features) - fitting])
    features = features - features[rows].mean(0)
    with PrivateGenerator(), torch.no_grad():
        affine = PositionAffine(features.shape[-1], *missed.shape[1:]).float()
        fit_affine(affine, features, missed, rows, tuning=held_out)
        return (missed[held_out] - affine(features[held_out])).square().mean((1, 2)).sqrt().mean().item()
