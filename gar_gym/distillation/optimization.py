"""AdamW with checkpoints chosen, and the fit stopped, by the loss on tuning contexts."""

from __future__ import annotations

import math
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor, nn

from gar_gym.progress import progress_bar


@dataclass(frozen=True)
class Schedule:
    """The defaults are the paper's, for its covariance readouts.

    From update ``hold`` on, ``patience`` evaluations without improvement multiply the learning rate by
    ``decay``. At ``min_learning_rate``, ``final_patience`` of them end the fit.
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


class Plateau:
    """The learning rate and stopping rule of a ``Schedule``."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self.learning_rate = schedule, schedule.learning_rate
        self._reference, self._stale = math.inf, 0

    def finished(self, update: int, loss: float) -> bool:
        """Take in a tuning loss, lower ``learning_rate`` if that is due, and say whether to stop."""
        schedule = self.schedule
        if self._reference - loss > max(1e-4 * abs(loss), 1e-7):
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

    def tuning_loss() -> float:
        with torch.no_grad():
            return sum(float(loss(rows)) * len(rows) for rows in tuning.split(256)) / len(tuning)

    parameters = list(module.parameters())
    optimizer = torch.optim.AdamW(
        parameters, schedule.learning_rate, weight_decay=schedule.weight_decay, fused=True
    )
    generator, plateau = torch.Generator().manual_seed(seed), Plateau(schedule)
    curve = [(0, tuning_loss())]
    best, best_state = curve[0], deepcopy(module.state_dict())
    with progress_bar(description, schedule.max_updates, progress) as advance, torch.enable_grad():
        for update in count(schedule.evaluate_every, schedule.evaluate_every):
            draws = torch.randint(
                len(fitting), (schedule.evaluate_every, schedule.batch_size), generator=generator
            )
            for rows in fitting[draws.to(fitting.device)]:
                optimizer.zero_grad()
                loss(rows).backward()
                nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
                optimizer.step()
                advance(1)
            current = tuning_loss()
            if not math.isfinite(current):
                raise ValueError(f"{description} diverged at update {update}: the tuning loss is {current}.")
            curve.append((update, current))
            if current < best[1]:
                best, best_state = curve[-1], deepcopy(module.state_dict())
            if plateau.finished(update, current):
                break
            optimizer.param_groups[0]["lr"] = plateau.learning_rate
    optimizer.zero_grad()
    module.load_state_dict(best_state)
    return {"updates": update, "selected_update": best[0], "tuning_losses": [value for _, value in curve]}
