"""What ``load_teacher`` finds in the entry-point group ``gar_gym.adapters``."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from gar_gym.teachers.teacher import Teacher
from gar_wrappers import ActionLayout, Command

# The options that every adapter of ours takes.
COMMON_OPTIONS = "execute", "commands", "image_size"


@dataclass(frozen=True)
class Options:
    """What a user may choose about a checkpoint; ``load_teacher`` describes each."""

    execute: int | None = None
    commands: Sequence[Command] | None = None
    cameras: Sequence[str] | None = None
    image_size: int | None = None
    embodiment: str | None = None
    features: str = "projection"
    trust_remote_code: bool = False
    device: torch.device | None = None

    def layout(
        self, horizon: int, default_layout: ActionLayout, causal: bool = False, start: int = 0
    ) -> ActionLayout:
        """Where attention is causal, later actions cannot change the executed ones, and are left out."""
        execute = min(default_layout.execute, horizon - start) if self.execute is None else self.execute
        commands = default_layout.commands if self.commands is None else self.commands
        whole = ActionLayout(horizon, default_layout.dim, execute, commands, start)
        return ActionLayout(start + execute, whole.dim, execute, commands, start) if causal else whole


@dataclass(frozen=True)
class Adapter:
    """It opens the checkpoints whose ``config.json`` has its entry point's name as ``type``.

    Attributes:
        load: Makes the teacher from a folder. Other processes call it too, rather than receive the weights.
        options: The names of the ``Options`` that it honours. Any other is refused.
        extra: For a model that runs on transformers, the extra of gar-gym that installs it. The
            checkpoint's own code is then refused unless the user trusts it.
    """

    load: Callable[[Path, Options], Teacher]
    options: Collection[str] = ()
    extra: str | None = None
