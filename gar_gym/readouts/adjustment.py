"""What fine-tuning adds to readouts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from gar_gym.distributions import Commands, Coordinates
from gar_gym.support.modules import mlp

# How fast each part learns beside the mean. The scale serves d coordinates, and is divided by √d too.
_SCALE_GAIN, _COMMAND_GAIN = 3.0, 2.0


class Adjustment(nn.Module):
    """In the readouts' own noise ``z = L⁻¹(a - μ)``, it turns ``N(0, I)`` into ``N(δ, s² I)``.

    So the mean moves as smoothly as the noise does, and costs ``|δ|² / 2`` nats however narrow the Gaussian
    is. It also adds to the commands' latents. It starts out changing nothing.

    Args:
        widths: How many of the readouts' inputs it reads, and then its hidden layers.

    Attributes:
        exploration_scale: The unit in which the network gives ``δ``.
    """

    exploration_scale: Float[Tensor, ""]
    basis: Float[Tensor, "directions d"]

    def __init__(self, coordinates: Coordinates, widths: Sequence[int]) -> None:
        super().__init__()
        layout = coordinates.layout
        self.widths, self._sizes = list(widths), [coordinates.size, 1, layout.execute * len(layout.commands)]
        self.mlp = mlp([*widths, sum(self._sizes)])
        self.register_buffer("basis", _slow_directions(coordinates), persistent=False)
        self.register_buffer("exploration_scale", torch.ones(()))
        self.float()  # whatever torch's default type is

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if f"{prefix}reach" in state_dict:  # its name in files of format 1
            state_dict[f"{prefix}exploration_scale"] = state_dict.pop(f"{prefix}reach")
        super()._load_from_state_dict(state_dict, prefix, *args)

    def forward(
        self, inputs: Float[Tensor, "... inputs"], commands: Commands
    ) -> tuple[Float[Tensor, "... d"], Float[Tensor, "... 1"], Commands]:
        """``δ``, ``s``, and the new commands."""
        outputs = self.mlp(inputs[..., : self.widths[0]])
        shift, log_scale, push = outputs.split_with_sizes(self._sizes, -1)
        push = _COMMAND_GAIN * push.reshape(commands.eta.shape)
        after_on = None if commands.eta_after_on is commands.eta else commands.eta_after_on + push
        scale = (log_scale * (_SCALE_GAIN / max(self._sizes[0], 1) ** 0.5)).clamp(-5, 2).exp()
        return (
            self.exploration_scale * shift @ self.basis.T @ self.basis,
            scale,
            Commands(commands.eta + push, after_on),
        )


def _slow_directions(coordinates: Coordinates) -> Float[Tensor, "directions d"]:
    """For each channel its first step, a constant and a ramp. Faster wiggles cancel within a chunk, so their
    policy gradient is nearly all noise."""
    channels, rows = coordinates.free.cpu().nonzero()[:, 1], [torch.zeros(0, coordinates.size)]
    for channel in channels.unique():
        steps = torch.arange(float((channels == channel).sum()))
        shapes = torch.linalg.qr(
            torch.stack([(steps == 0).float(), torch.ones_like(steps), steps], dim=1)
        ).Q.T
        rows.append(torch.zeros(len(shapes), coordinates.size).masked_scatter(channels == channel, shapes))
    return torch.cat(rows)
