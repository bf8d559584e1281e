"""Least squares for readouts that share weights between positions."""

from __future__ import annotations

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from gar_gym.readouts.paper import PositionAffine

# Directions weaker than this, relative to the strongest, hold only float32 rounding.
_RANK_TOLERANCE = 1e-10
_RIDGES = [10.0**power for power in range(-6, 3)]


@torch.no_grad()
def standardize(
    features: Float[Tensor, "rows execute features"],
    count: int,
    mean: Float[Tensor, "execute features"],
    gain: Float[Tensor, " features"],
) -> None:
    """Set ``mean`` and ``gain`` from the first ``count`` rows, and apply them in place."""
    parts = features[:count].split(256)
    features -= mean.copy_(torch.stack([part.double().sum(0) for part in parts]).sum(0) / count)
    sd = (torch.stack([part.square().mean(1).sum(0) for part in parts]).sum(0) / count).sqrt()
    # A feature that barely varies here may still move at other states, so it is not magnified.
    varies = sd > 1e-6 * mean.abs().amax(0)
    floor = 0.1 * sd[varies].median() if varies.any() else 1.0
    features *= gain.copy_(varies / sd.clamp_min(floor))


def ridge(
    inputs: Float[Tensor, "rows inputs"], targets: Float[Tensor, "rows outputs"], count: int
) -> Float[Tensor, "inputs outputs"]:
    """Solve over the first ``count`` rows, with the penalty that does best on the others."""
    ours, theirs = inputs[:count].double(), inputs[count:].double()
    values, vectors = torch.linalg.eigh(ours.T @ ours)
    moment, values = vectors.T @ (ours.T @ targets[:count].double()), values.clamp_min(0)[:, None]
    slopes = (vectors @ (moment / (values + r * values.mean() + 1e-30)) for r in _RIDGES[2:])
    return min(slopes, key=lambda slope: float((theirs @ slope - targets[count:]).square().sum())).float()


@torch.no_grad()
def fit_affine(
    affine: PositionAffine,
    features: Float[Tensor, "contexts execute features"],
    targets: Float[Tensor, "contexts execute outputs"],
    fitting: Int[Tensor, " fitting"],
    used: Bool[Tensor, "execute outputs"] | None = None,
    tuning: Int[Tensor, " tuning"] | None = None,
) -> None:
    """Solve ``W u_h + w_h ≈ target`` over the fitting rows, at the ``used`` coordinates.

    The features must have zero mean over those rows at each position, which makes the bias the mean target.
    With ``tuning`` rows, each output gets the ridge penalty that does best on them.
    """
    affine.bias.copy_(targets[fitting].mean(0))
    used = torch.ones_like(affine.bias, dtype=torch.bool) if used is None else used

    def design(rows: Tensor, positions: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
        centred = (targets[rows] - affine.bias)[:, positions][..., outputs]
        return features[rows][:, positions].flatten(0, 1).double(), centred.flatten(0, 1).double()

    for positions in used.T.unique(dim=0):
        if not positions.any():
            continue
        outputs, gram, moment = (positions == used.T).all(1), torch.tensor(0.0), torch.tensor(0.0)
        for rows in fitting.split(256):
            inputs, wanted = design(rows, positions, outputs)
            gram, moment = gram + inputs.T @ inputs, moment + inputs.T @ wanted
        values, vectors = torch.linalg.eigh(gram)
        kept = values > _RANK_TOLERANCE * values[-1]
        values, vectors = values[kept, None], vectors[:, kept]
        ridges = [0.0] if tuning is None else _RIDGES
        weights = torch.stack(
            [vectors @ (vectors.T @ moment / (values + r * values.mean())) for r in ridges], -1
        )
        errors = torch.zeros_like(weights[0])
        for rows in () if tuning is None else tuning.split(256):
            inputs, wanted = design(rows, positions, outputs)
            errors += (torch.tensordot(inputs, weights, 1) - wanted[..., None]).square().sum(0)
        affine.weight[:, outputs] = weights.take_along_dim(errors.argmin(1)[None, :, None], -1)[
            ..., 0
        ].float()
