"""``dx/dt = v(x, t)``, by explicit Runge-Kutta methods."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from jaxtyping import Float
from torch import Tensor

from gar_gym.support.arrays import as_numbers
from gar_gym.teachers.samplers.base import Network, Rows, Sampler
from gar_wrappers.layout import whole_number
from gar_wrappers.names import require_known

# For each stage: how far into the step it looks, along the slope of the stage before; and its weight.
SOLVERS = {
    "euler": ((0, 1),),
    "midpoint": ((0, 0), (1 / 2, 1)),
    "heun": ((0, 1 / 2), (1, 1 / 2)),
    "rk4": ((0, 1 / 6), (1 / 2, 1 / 3), (1 / 2, 1 / 3), (1, 1 / 6)),
}
_MOST_UNROLLED = 20


class FlowSampler(Sampler):
    """``FlowTeacher`` describes the arguments."""

    is_flow = True

    def __init__(
        self,
        num_steps: int | None = None,
        solver: str = "euler",
        times: Sequence[float] | None = None,
        noise_at: int = 0,
    ) -> None:
        require_known("solver", solver, SOLVERS)
        if noise_at not in (0, 1):
            raise ValueError(f"noise_at must be 0 or 1, the time at which x is pure noise; got {noise_at!r}.")
        self.solver, self.times, self.noise_at = solver, _grid(num_steps, times), noise_at
        self.probe_times = self.times[:-1]
        self.passes = len(self.probe_times) * len(SOLVERS[solver])
        self.unrolls = self.passes <= _MOST_UNROLLED

    def sample(self, network: Network, noise: Float[Tensor, "rows 1 horizon noise_dim"]) -> Rows:
        x = noise[:, 0]
        for start, end in pairwise(self.times):
            point, following = x, x
            for stage, (ahead, weight) in enumerate(stages := SOLVERS[self.solver]):
                slope = network(point, self._clock(start + ahead * (end - start)))
                if weight:
                    following = self._moved(following, slope, weight * (end - start))
                if stage + 1 < len(stages):
                    point = self._moved(x, slope, stages[stage + 1][0] * (end - start))
            x = following
        return x

    def predict(self, network: Network, x: Rows, time: float) -> Rows:
        return self._moved(x, network(x, self._clock(time)), 1 - time)

    def field(self, network: Network, x: Rows, time: float) -> Rows:
        """The velocity towards the action, whichever way the model counts."""
        return network(x, self._clock(time)) * (-1 if self.noise_at else 1)

    def identity(self) -> dict[str, Any]:
        return {
            "sampler": f"{self.solver} flow",
            "num_steps": len(self.probe_times),
            "times": [round(time, 6) for time in self.times],
            "noise_at": self.noise_at,
        }

    def _clock(self, time: float) -> float:
        return 1 - time if self.noise_at else time

    def _moved(self, x: Rows, slope: Rows, span: float) -> Rows:
        return x.add(slope, alpha=-span if self.noise_at else span)


def _grid(num_steps: int | None, times: Sequence[float] | None) -> tuple[float, ...]:
    if times is None:
        if num_steps is None:
            raise TypeError("Give num_steps for equal steps, or their times.")
        return tuple(step / num_steps for step in range(whole_number("num_steps", num_steps) + 1))
    grid = as_numbers(times, "times").astype(float)
    rises = grid.ndim == 1 and len(grid) > 1 and (grid[1:] > grid[:-1]).all()
    if not (rises and abs(grid[0]) < 1e-6 and abs(grid[-1] - 1) < 1e-6):
        raise ValueError(
            f"times must rise from 0 at the noise to 1 at the action, whatever noise_at is; got {grid}."
        )
    if num_steps not in (None, len(grid) - 1):
        raise ValueError(f"times has {len(grid) - 1} steps, and num_steps is {num_steps}. Give only one.")
    return (0.0, *grid[1:-1].tolist(), 1.0)
