"""What differs between the kinds of readouts, from how their contexts are drawn to how they are trained."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from gar_gym.distillation import paper, residual


@dataclass(frozen=True)
class Head:
    """Its network has the same name in ``readouts.NETWORKS``.

    Attributes:
        summarize: What it keeps of a shard's samples.
        train: Fits the network to that.
        probe_time: How far along a flow its one pass is made.
        antithetic: Whether it takes any number of pairs ``ε, -ε``, or so many independent samples.
        mixes: Whether narrow components can be added to it.
        margins: Whether contexts keep away from the ends of their episodes.
        dense: The covariances that it fits as whole matrices.
        other_losses: For a covariance, the losses beside the original one.
    """

    summarize: Callable[..., dict[str, Tensor]]
    train: Callable[..., dict[str, Any]]
    probe_time: float
    antithetic: bool = True
    mixes: bool = True
    margins: bool = False
    dense: Collection[str] = ("full",)
    other_losses: Mapping[str, Collection[str]] = field(default_factory=dict)


HEADS = {
    "residual": Head(residual.summarize, residual.train, probe_time=0.2),
    "paper": Head(
        paper.summarize,
        paper.train,
        probe_time=0.0,
        antithetic=False,
        mixes=False,
        margins=True,
        dense=("full", "markov"),
        other_losses={"diagonal": paper.LOSSES},
    ),
}
