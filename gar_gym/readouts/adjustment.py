"""What fine-tuning adds to readouts."""

from __future__ import annotations

from collections.abc import Sequence

from jaxtyping import Float
from torch import Tensor

from gar_gym.distributions import Commands, Coordinates
from gar_gym.modules import LeanModule, mlp


class Adjustment(LeanModule):
    """Moves the mean by ``L δ``, where ``L Lᵀ`` is the covariance, and adds to the commands' latents.

    The move is then as smooth as the noise is, and costs ``|δ|² / 2`` nats however narrow the Gaussian.
    """

    def __init__(self, inputs: int, coordinates: Coordinates, hidden: Sequence[int]) -> None:
        super().__init__()
        layout = coordinates.layout
        self.hidden, self._sizes = list(hidden), [coordinates.size, layout.execute * len(layout.commands)]
        self.mlp = mlp([inputs, *hidden, sum(self._sizes)])

    def forward(
        self, inputs: Float[Tensor, "... inputs"], commands: Commands
    ) -> tuple[Float[Tensor, "... d"], Commands]:
        """``δ``, and the new commands."""
        shift, push = self.mlp.forward(inputs).split_with_sizes(self._sizes, -1)
        push = push.reshape(commands.eta.shape)
        after_on = None if commands.eta_after_on is commands.eta else commands.eta_after_on + push
        return shift, Commands(commands.eta + push, after_on)
