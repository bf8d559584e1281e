"""The shape of an action chunk, and which of its channels are binary commands."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any


def whole_number(name: str, value: Any, minimum: int = 1) -> int:
    """Return ``value`` as an int, or raise an error that names the setting."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number, got {value!r}.")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}.")
    return int(value)


@dataclass(frozen=True, init=False)
class Command:
    """A binary channel, such as a gripper.

    It is on where the teacher's decoded output at ``index`` is at least ``threshold``, by default the
    midpoint of ``off`` and ``on``. The environment then receives ``on``, and otherwise ``off``; either may be
    the larger.
    """

    index: int
    threshold: float
    off: float
    on: float

    def __init__(
        self, index: int, threshold: float | None = None, off: float = -1.0, on: float = 1.0
    ) -> None:
        object.__setattr__(self, "index", whole_number("A command's index", index, minimum=0))
        threshold = (float(off) + float(on)) / 2 if threshold is None else threshold
        for name, value in (("off", off), ("on", on), ("threshold", threshold)):
            object.__setattr__(self, name, float(value))
            if not math.isfinite(getattr(self, name)):
                raise ValueError(f"The command at index {self.index} needs a finite {name}.")
        if self.off == self.on:
            raise ValueError(
                f"The command at index {self.index} has off == on == {self.on}; they must differ."
            )


@dataclass(frozen=True, init=False)
class ActionLayout:
    """The teacher plans ``horizon`` actions of ``dim`` channels, and ``execute`` of them run from ``start``.

    By default all of them from there on run.
    """

    horizon: int
    dim: int
    execute: int
    commands: tuple[Command, ...]
    start: int = 0

    def __init__(
        self,
        horizon: int,
        dim: int,
        execute: int | None = None,
        commands: Sequence[Command] = (),
        start: int = 0,
    ) -> None:
        object.__setattr__(self, "horizon", whole_number("horizon", horizon))
        object.__setattr__(self, "dim", whole_number("dim", dim))
        object.__setattr__(self, "start", whole_number("start", start, minimum=0))
        execute = max(horizon - start, 1) if execute is None else execute
        object.__setattr__(self, "execute", whole_number("execute", execute))
        if start + execute > horizon:
            raise ValueError(
                f"{f'start={start} plus ' if start else ''}execute={execute} exceeds horizon={horizon}, "
                "the number of actions planned."
            )
        if not isinstance(commands, Sequence) or not all(isinstance(each, Command) for each in commands):
            raise TypeError(f"commands must be a list such as [Command(index=6)], got {commands!r}.")
        object.__setattr__(self, "commands", tuple(sorted(commands, key=lambda command: command.index)))
        indices = [command.index for command in self.commands]
        if len(set(indices)) != len(indices) or any(index >= dim for index in indices):
            raise ValueError(f"Each command needs its own index from 0 to {dim - 1}, got {indices}.")

    @property
    def shape(self) -> tuple[int, int]:
        """``(execute, dim)``: the shape of the chunk that a policy returns."""
        return self.execute, self.dim

    def executed_steps(self, length: int) -> slice:
        """Of so many steps: the whole horizon, or the executed ones; without a ``start``, any number."""
        if self.start and length not in (self.horizon, self.execute):
            raise ValueError(
                f"With start={self.start}, a chunk must hold all {self.horizon} steps or only the "
                f"{self.execute} executed ones; got {length}."
            )
        first = self.start if length == self.horizon else 0
        return slice(first, first + self.execute)

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> ActionLayout:
        """The inverse of ``dataclasses.asdict``."""
        return cls(**{**fields, "commands": [Command(**command) for command in fields["commands"]]})
