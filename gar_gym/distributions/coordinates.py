"""Which coordinates of a chunk are motion, commands or constants."""

from __future__ import annotations

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from gar_wrappers import ActionLayout


class Coordinates(nn.Module):
    """Splits a chunk ``[execute, dim]`` into its parts, and puts them back.

    *Motion* is the ``d`` coordinates that are neither commands nor constant, in row-major order.

    Args:
        constant: Where the teacher holds a continuous coordinate constant. By default nowhere.
        values: Those constants, in teacher units.
    """

    constant: Bool[Tensor, "execute dim"]
    values: Float[Tensor, "execute dim"]
    free: Bool[Tensor, "execute dim"]
    free_index: Int[Tensor, " d"]
    command_index: Int[Tensor, " commands"]
    threshold: Float[Tensor, " commands"]
    off: Float[Tensor, " commands"]
    on: Float[Tensor, " commands"]

    def __init__(
        self, layout: ActionLayout, constant: Tensor | None = None, values: Tensor | None = None
    ) -> None:
        super().__init__()
        self.layout = layout
        command_index = torch.tensor([command.index for command in layout.commands], dtype=torch.long)
        continuous = torch.ones(layout.shape, dtype=torch.bool).index_fill(1, command_index, False)
        constant = continuous & (False if constant is None else constant)
        self.register_buffer("constant", constant)
        self.register_buffer("values", torch.where(constant, 0.0 if values is None else values, 0.0).float())
        derived = {"free": continuous & ~constant, "command_index": command_index}
        derived["free_index"] = derived["free"].flatten().nonzero()[:, 0]
        for name in ("threshold", "off", "on"):
            derived[name] = torch.tensor([getattr(command, name) for command in layout.commands]).float()
        for name, tensor in derived.items():
            self.register_buffer(name, tensor, persistent=False)
        self.size = len(self.free_index)
        self._all_free = bool(self.free.all())

    def motion(self, chunk: Float[Tensor, "... execute dim"]) -> Float[Tensor, "... d"]:
        """The coordinates that the Gaussian is over."""
        flat = chunk.flatten(-2)
        return flat if self._all_free else flat.index_select(-1, self.free_index)

    def scatter(
        self, motion: Float[Tensor, "... d"], constants: bool = True
    ) -> Float[Tensor, "... execute dim"]:
        """The inverse of ``motion``. Commands are zero, and so are constants if not ``constants``."""
        leading = motion.shape[:-1]
        if not self._all_free:
            rest = self.values if constants else torch.zeros_like(self.values)
            motion = (
                rest.view(-1).to(motion.dtype).expand(*leading, -1).index_copy(-1, self.free_index, motion)
            )
        return motion.reshape(*leading, *self.layout.shape)

    def commands(self, chunk: Float[Tensor, "... execute dim"]) -> Float[Tensor, "... execute commands"]:
        """The commands' channels."""
        return chunk.index_select(-1, self.command_index)

    def is_on(self, decoded: Float[Tensor, "... execute dim"]) -> Bool[Tensor, "... execute commands"]:
        """The commands that the teacher's output, in environment units, stands for."""
        return self.commands(decoded) >= self.threshold

    def levels(self, bits: Bool[Tensor, "... commands"]) -> Float[Tensor, "... commands"]:
        """What the environment receives."""
        return torch.where(bits, self.on, self.off)

    def with_commands(
        self, chunk: Float[Tensor, "... execute dim"], commands: Float[Tensor, "... execute commands"]
    ) -> Float[Tensor, "... execute dim"]:
        """A copy of ``chunk`` with these values in those channels."""
        if commands.dtype is not chunk.dtype or commands.shape[:-1] != chunk.shape[:-1]:
            commands = commands.to(chunk.dtype).expand(*chunk.shape[:-1], -1)
        return chunk.index_copy(-1, self.command_index, commands)
