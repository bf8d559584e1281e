"""Action channels that share a physical unit."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor

from gar_wrappers import ActionLayout


@dataclass(frozen=True)
class ActionGroup:
    """The controller clips these channels to ``±clip``, if given, and multiplies them by ``scale``."""

    name: str
    channels: Sequence[int]
    unit: str = "action units"
    scale: float = 1.0
    clip: float | None = None

    def __post_init__(self) -> None:
        if not all(0 < size < math.inf for size in (self.scale, 1 if self.clip is None else self.clip)):
            raise ValueError(f"The group {self.name!r} needs a positive scale and clip.")

    def of(self, chunks: Float[Tensor, "... execute dim"]) -> Float[Tensor, "... coordinates"]:
        """This group's coordinates of each chunk, flattened."""
        return chunks[..., list(self.channels)].flatten(-2)

    def physical(self, values: Tensor) -> Tensor:
        """From the environment's units to ``unit``."""
        return self.scale * (values if self.clip is None else values.clamp(-self.clip, self.clip))


# robosuite's operational-space controller, which LIBERO and RoboCasa use too.
ARM_GROUPS = (
    ActionGroup("translation", (0, 1, 2), "mm", 50.0, 1.0),
    ActionGroup("rotation", (3, 4, 5), "degrees", math.degrees(0.5), 1.0),
)


def groups_for(
    layout: ActionLayout, groups: Sequence[ActionGroup] | None, chunks: Float[Tensor, "samples execute dim"]
) -> Sequence[ActionGroup]:
    """By default all the motion; but an arm's two where the layout, and these chunks, fit its controller."""
    commands = [command.index for command in layout.commands]
    motion = [channel for channel in range(layout.dim) if channel not in commands]
    if groups is None:
        is_arm = (layout.dim, commands) in ((7, [6]), (12, [6, 11])) and chunks[..., :6].abs().max() < 2
        groups = ARM_GROUPS if is_arm else [ActionGroup("motion", motion)]
    if not groups or len({group.name for group in groups}) < len(groups):
        raise ValueError("There must be at least one group, and each needs its own name.")
    for group in groups:
        if not group.channels or not set(group.channels) <= set(motion):
            raise ValueError(
                f"The group {group.name!r} needs some of the continuous channels, which are {motion}."
            )
    return groups
