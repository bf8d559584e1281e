"""AdamW with checkpoints chosen, and the fit stopped, by the loss on tuning contexts."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

import torch
from jaxtyping import Int
from torch import Tensor, nn

from gar_gym.support.progress import progress_bar


@dataclass(frozen=True)
class Schedule:
    """The defaults are the paper's, for its covariance readouts.

    From update ``hold`` on, ``patience`` evaluations without improvement multiply the learning rate by
    ``decay``. At ``min_learning_rate``, ``final_patience`` of them end the fit. An improvement must exceed
    ``tolerance`` times the loss. With ``average``, what is evaluated and kept is a moving average of the
    weights, which decays by that factor at each update. A tuning loss below ``enough`` ends the fit too.
    """

    learning_rate: float = 1e-3
    weight_decay: float = 1e-2
    batch_size: int = 64
    evaluate_every: int = 1000
    hold: int = 12_000
    patience: int = 4
    decay: float = 0.3
    min_learning_rate: float = 1e-6
    final_patience: int = 8
    max_updates: int | None = None
    tolerance: float = 1e-4
    average: float | None = None
    enough: float | None = None


class Plateau:
    """The learning rate and stopping rule of a ``Schedule``."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self.learning_rate = schedule, schedule.learning_rate
        self._reference, self._stale = math.inf, 0

    def finished(self, update: int, loss: float) -> bool:
        """Take in a tuning loss, lower ``learning_rate`` if that is due, and say whether to stop."""
        schedule = self.schedule
        if schedule.enough is not None and loss < schedule.enough:
            return True
        if self._reference - loss > max(schedule.tolerance * abs(loss), 1e-7):
            self._reference, self._stale = loss, 0
        else:
            self._stale += 1
        if update >= schedule.hold:
            if self.learning_rate <= schedule.min_learning_rate:
                if self._stale >= schedule.final_patience:
                    return True
            elif self._stale >= schedule.patience:
                self.learning_rate = max(self.learning_rate * schedule.decay, schedule.min_learning_rate)
                self._stale = 0
        return schedule.max_updates is not None and update >= schedule.max_updates


class _Checkpoint(NamedTuple):
    loss: float
    update: int
    weights: list[Tensor]


def optimize(
    module: nn.Module,
    loss: Callable[[Int[Tensor, " rows"]], Tensor],
    fitting: Int[Tensor, " fitting"],
    tuning: Int[Tensor, " tuning"],
    schedule: Schedule,
    seed: int,
    description: str,
    progress: bool,
) -> dict[str, Any]:
    """Minimise ``loss`` over the fitting rows, leave ``module`` at its best tuning loss, and report."""

    parameters: list[Tensor] = list(module.parameters())
    kept = [
        parameter.detach().clone() if schedule.average else parameter.detach() for parameter in parameters
    ]

    @torch.no_grad()
    def evaluate(update: int) -> _Checkpoint:
        weights, live = [tensor.clone() for tensor in kept], [tensor.clone() for tensor in parameters]
        torch._foreach_copy_(parameters, weights)
        value = sum(float(loss(rows)) * len(rows) for rows in tuning.split(512)) / len(tuning)
        torch._foreach_copy_(parameters, live)
        if not math.isfinite(value):
            raise ValueError(f"{description} diverged at update {update}: the tuning loss is {value}.")
        curve.append(value)
        return _Checkpoint(value, update, weights)

    optimizer = torch.optim.AdamW(
        parameters, schedule.learning_rate, weight_decay=schedule.weight_decay, fused=True
    )
    generator, plateau = torch.Generator().manual_seed(seed), Plateau(schedule)
    curve: list[float] = []
    best = evaluate(0)
    with progress_bar(description, schedule.max_updates, progress) as advance, torch.enable_grad():
        for update in count(1):
            draws = torch.randint(len(fitting), (schedule.batch_size,), generator=generator)
            optimizer.zero_grad()
            loss(fitting[draws.to(fitting.device)]).backward()
            nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
            optimizer.step()
            if schedule.average:  # over a short window at first, to forget the initial weights
                torch._foreach_lerp_(
                    kept, [p.detach() for p in parameters], max(1 - schedule.average, 9 / (update + 8))
                )
            advance(1)
            if update % schedule.evaluate_every == 0 or update == schedule.max_updates:
                best = min(best, evaluate(update))
                if plateau.finished(update, curve[-1]):
                    break
                optimizer.param_groups[0]["lr"] = plateau.learning_rate
    optimizer.zero_grad()
    with torch.no_grad():
        torch._foreach_copy_(parameters, best.weights)
    return {"updates": update, "selected_update": best.update, "tuning_losses": curve}
