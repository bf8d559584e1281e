"""Least squares for readouts that share weights between positions."""

from __future__ import annotations

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from gar_gym.readouts.paper import PositionAffine


@torch.no_grad()
def fit_affine(
    affine: PositionAffine,
    features: Float[Tensor, "contexts execute features"],
    targets: Float[Tensor, "contexts execute outputs"],
    rows: Int[Tensor, " fitting"],
    used: Bool[Tensor, "execute outputs"] | None = None,
) -> None:
    """Solve ``W u_h + w_h ≈ target`` over ``rows``, at the ``used`` coordinates.

    The features must have zero mean over ``rows`` at each position, which makes the bias the mean target.
    """
    affine.bias.copy_(targets[rows].mean(0))
    used = torch.ones_like(affine.bias, dtype=torch.bool) if used is None else used
    width = features.shape[-1]
    for positions in used.T.unique(dim=0):
        outputs = (positions == used.T).all(1)
        gram = features.new_zeros(width, width, dtype=torch.float64)
        moment = features.new_zeros(width, int(outputs.sum()), dtype=torch.float64)
        for part in rows.split(256):
            inputs = features[part][:, positions].flatten(0, 1).double()
            gram += inputs.T @ inputs
            moment += (
                inputs.T @ (targets[part] - affine.bias)[:, positions][..., outputs].flatten(0, 1).double()
            )
        # Directions this weak hold only float32 rounding, as LayerNorm's missing one does.
        affine.weight[:, outputs] = (torch.linalg.pinv(gram, rtol=1e-10, hermitian=True) @ moment).float()
