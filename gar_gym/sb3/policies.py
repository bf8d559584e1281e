"""What ``PriorPPO``'s actors share: a critic, and the KL in the place where PPO expects an entropy."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from jaxtyping import Float
from stable_baselines3.common import policies
from torch import Tensor

from gar_gym.distributions import ChunkDistribution
from gar_gym.policies.gar import GARPolicy
from gar_gym.sb3.environments import Interface, channel_axis
from gar_gym.support.modules import Standardizer, mlp
from gar_gym.teachers.observations import Batch
from gar_wrappers.nests import flatten

# What a decision's observation becomes in the rollout buffer. The epochs read nothing else.
type Inputs = dict[str, Tensor]


class ClippedStandardizer(Standardizer):
    """For the first rollout's statistics, which later states may be far outside."""

    def forward(self, rows: Float[Tensor, "... size"]) -> Float[Tensor, "... size"]:
        return super().forward(rows).clamp(-10, 10)

    def _floored(self, spread: Tensor) -> Tensor:
        return spread.where(spread > 1e-4 * (1 + self.mean.abs()), 1.0)


def vector_sizes(space: Any, frames: int) -> dict[str, int]:
    """The flat size, with history, of each part that is neither text nor a picture."""
    return {
        key: frames * int(np.prod(part.shape))
        for key, part in flatten(space).items()
        if part.shape is not None and not channel_axis(part.shape)
    }


def flat_vectors(batch: Batch, keys: Sequence[str], rows: int) -> Float[Tensor, "rows size"]:
    parts = [flatten(batch)[key].reshape(rows, -1) for key in keys]
    return torch.from_numpy(np.hstack([np.empty((rows, 0)), *parts], dtype=np.float32))


class PriorPolicy(policies.BasePolicy):
    """Its actions, in the rollout buffer, are flattened chunks of ``get_distribution``.

    Attributes:
        kl_coef, ent_coef: The weights in what ``evaluate_actions`` returns as the entropy.
        measures: The mean KL and entropy of each minibatch since it was last cleared.
    """

    HIDDEN: tuple[int, ...]
    KL_COEF: float
    PPO_DEFAULTS: ClassVar[dict[str, float]]

    def __init__(
        self,
        interface: Interface,
        prior: GARPolicy | None,
        net_arch: Sequence[int] | dict[str, Sequence[int]] | None = None,
        optimizer_class: type[torch.optim.Optimizer] = torch.optim.Adam,
        optimizer_kwargs: dict[str, Any] | None = None,
        **others: Any,
    ) -> None:
        if others:
            raise ValueError(
                f"These policy_kwargs do not apply: {', '.join(others)}. There are net_arch, optimizer_class "
                "and optimizer_kwargs; for a student, also activation_fn and the features extractor's."
            )
        chunks = spaces.Box(-np.inf, np.inf, (int(np.prod(interface.layout.shape)),))
        usual = {"eps": 1e-5, "fused": True} if optimizer_class is torch.optim.Adam else {}
        super().__init__(
            spaces.Dict(), chunks, optimizer_class=optimizer_class, optimizer_kwargs=optimizer_kwargs or usual
        )
        self.interface, self.prior = interface, prior
        given = {"pi": net_arch, "vf": net_arch} if isinstance(net_arch, Sequence) else net_arch or {}
        self.widths = {"pi": self.HIDDEN, "vf": (256, 256), **given}
        self.frames = interface.history.frames if interface.history else 1
        self._vectors = vector_sizes(interface.whole_space, self.frames)
        self.standardize = ClippedStandardizer(sum(self._vectors.values()))
        self.kl_coef = self.ent_coef = 0.0
        self.measures: list[Tensor] = []

    @classmethod
    def default_kl_coef(cls, prior: GARPolicy | None) -> float:
        return cls.KL_COEF

    @abstractmethod
    def get_distribution(self, inputs: Inputs) -> ChunkDistribution: ...

    @abstractmethod
    def prior_kl(self, inputs: Inputs, distribution: ChunkDistribution) -> Float[Tensor, " rows"]:
        """``KL(student ‖ prior)``, commands included."""

    @abstractmethod
    def _actor_inputs(self, batch: Batch, read: Batch) -> tuple[Inputs, ChunkDistribution]:
        """Its own inputs and the ``summary``, and the prior's Gaussian. ``read`` is the prior's ``batch``."""

    def observe(self, batch: Batch) -> tuple[Inputs, ChunkDistribution]:
        """The one pass of the teacher for these decisions: their inputs, and the prior's distribution."""
        assert self.prior is not None
        self.prior.glance(read := self.prior.reader.read(batch)[0])
        inputs, distribution = self._actor_inputs(batch, read)
        inputs["vectors"] = flat_vectors(batch, list(self._vectors), len(inputs["summary"]))
        narrowed = {key: part.float() if part.is_floating_point() else part for key, part in inputs.items()}
        return {key: part.to(self.device) for key, part in narrowed.items()}, distribution

    def executed(self, actions: Tensor, prior: ChunkDistribution) -> Float[Tensor, "rows execute dim"]:
        """The environment's chunks for these actions."""
        return self._chunks(actions)

    def calibrate(self, inputs: Inputs) -> None:
        self.standardize.calibrate(inputs["vectors"])

    def forward(self, inputs: Inputs, deterministic: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        distribution = self.get_distribution(inputs)
        chunks = distribution.mode if deterministic else distribution.sample()
        return chunks.flatten(1), self.predict_values(inputs), distribution.log_prob(chunks)

    def evaluate_actions(self, inputs: Inputs, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        distribution = self.get_distribution(inputs)
        kl, entropy = self.prior_kl(inputs, distribution), distribution.entropy()
        self.measures.append(torch.stack([kl.mean(), entropy.mean()]).detach())
        bonus = self.ent_coef * entropy - self.kl_coef * kl
        return self.predict_values(inputs), distribution.log_prob(self._chunks(actions)), bonus

    def predict_values(self, inputs: Inputs) -> Float[Tensor, "rows 1"]:
        return self.critic(self.critic_inputs(inputs))

    def critic_inputs(self, inputs: Inputs) -> Float[Tensor, "rows size"]:
        return torch.cat([inputs["summary"], self.standardize(inputs["vectors"])], dim=1)

    def _predict(self, observation: Any, deterministic: bool = False) -> Tensor:
        raise TypeError("Call the model's predict, which keeps each environment's queue of actions.")

    def _finish(self, summary: int, inputs: dict[str, spaces.Space], learning_rate: float) -> None:
        """Call it once the actor is built, with the size of the readouts' input and the actor's inputs."""
        vectors = len(self.standardize.mean)
        self.critic = mlp([summary + vectors, *self.widths["vf"], 1])
        self.observation_space = spaces.Dict(
            {"summary": floats(summary), "vectors": floats(vectors), **inputs}
        )
        self.float()  # whatever torch's default type is
        self.optimizer = self.optimizer_class(self.parameters(), lr=learning_rate, **self.optimizer_kwargs)  # type: ignore[call-arg]

    def _chunks(self, actions: Tensor) -> Tensor:
        return actions.unflatten(-1, self.interface.layout.shape)


def floats(*shape: int) -> spaces.Box:
    return spaces.Box(-np.inf, np.inf, shape)
