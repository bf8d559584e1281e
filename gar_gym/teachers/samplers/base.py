"""What GAR needs to know of any sampler."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from jaxtyping import Float
from torch import Tensor

type Rows = Float[Tensor, "rows horizon noise_dim"]
# The teacher's network with its condition filled in. It takes x, and the time in the model's own terms.
type Network = Callable[[Rows, float], Rows]


class Sampler(ABC):
    """A fixed function from standard normal noise to a finished ``x``, through calls of a network.

    Attributes:
        passes: How many times ``sample`` calls the network.
        draws: How many arrays of noise it takes: one to start from, and one for each that it adds later.
        probe_times: The times at which ``predict`` may make GAR's one pass, from 0 at the noise towards 1.
        integer_times: Whether the network takes whole timesteps.
        is_flow: Whether ``field`` is the velocity of a straight flow. Otherwise held-out error chooses
            among the ``probe_times``.
        unrolls: Whether ``torch.compile`` should take the whole of ``sample`` as one graph.
    """

    passes: int
    draws: int = 1
    probe_times: Sequence[float] = (0.0,)
    integer_times = is_flow = unrolls = False

    @abstractmethod
    def sample(self, network: Network, noise: Float[Tensor, "rows draws horizon noise_dim"]) -> Rows:
        """The finished ``x``. All of its randomness must come from ``noise``."""

    @abstractmethod
    def predict(self, network: Network, x: Rows, time: float) -> Rows:
        """An estimate of the finished ``x`` from one call of the network, ``time`` of the way from noise."""

    def field(self, network: Network, x: Rows, time: float) -> Rows:
        """Which way one pass points."""
        return self.predict(network, x, time) - x

    def noise_weights(self, time: float) -> Sequence[float]:
        """How much of each draw ``x`` holds at ``time``. By default it moves straight from the first."""
        return [1 - time, *[0.0] * (self.draws - 1)]

    def signal_weight(self, time: float) -> float:
        """How much of the finished ``x`` it holds then."""
        return time

    def identity(self) -> dict[str, Any]:
        """Its settings, as JSON. They name a change that the teacher's actions would show anyway."""
        return {"passes": self.passes, "draws": self.draws}

    def nearest_probe_time(self, time: float) -> float:
        """Of two that are equally near, the even one, as in rounding."""
        steps = range(len(times := self.probe_times))
        return float(times[min(steps, key=lambda step: (round(abs(times[step] - time), 9), step % 2))])
