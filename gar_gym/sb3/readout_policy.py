"""The actor that fine-tunes a prior's readouts."""

from __future__ import annotations

from copy import deepcopy
from typing import Any, ClassVar

import torch
from jaxtyping import Float
from torch import Tensor

from gar_gym.distributions import ChunkDistribution, Commands, Coordinates, DiagonalGaussian
from gar_gym.policies.gar import GARPolicy
from gar_gym.readouts.adjustment import Adjustment
from gar_gym.sb3.environments import Interface
from gar_gym.sb3.policies import Inputs, PriorPolicy, floats
from gar_gym.teachers.observations import Batch

# With all of the principal components, the actor memorises each decision's noise.
_LEADING_COMPONENTS = 64


class ReadoutPolicy(PriorPolicy):
    """The prior plus an ``Adjustment``, which starts at zero.

    Its motion is measured in the prior's own noise, ``z = L⁻¹(a - μ)``, where the prior is ``N(0, I)`` and
    the student ``N(δ, s² I)``. Ratios and KLs are the same there, and the epochs need not even run the
    readouts.

    It explores with ``w`` times its noise, and its actions are in that unit too: ``N(δ / w, s² I)``. So ``w``
    can change within a rollout, and ``δ`` learns at the pace of the noise that reveals it.

    Under a mixture, each decision first draws a narrow component, as the prior would. So the ratio and the KL
    are those of the pair (component, chunk).
    """

    HIDDEN, KL_COEF = (64, 64), 1e-4
    PPO_DEFAULTS: ClassVar = {
        "learning_rate": 2e-3,
        "n_epochs": 10,
        "clip_range": 0.4,
        "gae_lambda": 0.0,
        "vf_coef": 0.0,  # CriticReplay fits the critic, and epochs on one rollout would undo that
    }

    def __init__(self, interface: Interface, prior: GARPolicy, learning_rate: float, **options: Any) -> None:
        super().__init__(interface, prior, **options)
        readouts, layout = prior.readouts, interface.layout
        self.coordinates = Coordinates(layout, readouts.coordinates.constant.cpu())
        inputs = readouts.network.input_size
        if readouts.architecture["network"] == "residual":
            inputs = min(inputs, _LEADING_COMPONENTS)
        self.adjustment = Adjustment(self.coordinates, [inputs, *self.widths["pi"]])
        self._unit = self.noise_unit(prior)
        self.widen(1)
        latents = floats(2, layout.execute, len(layout.commands))
        self._finish((readouts.mixture or readouts.network).input_size, {"latents": latents}, learning_rate)

    def get_distribution(self, inputs: Inputs) -> ChunkDistribution:
        shift, scale, commands = self.adjustment(inputs["summary"], self._prior_commands(inputs))
        gaussian, unit = (
            DiagonalGaussian(shift / self.adjustment.exploration_scale, scale.expand_as(shift)),
            shift.new_ones(self.interface.layout.shape),
        )
        return ChunkDistribution(gaussian, commands, self.coordinates, unit, 0 * unit, validate_args=False)

    def prior_kl(self, inputs: Inputs, distribution: ChunkDistribution) -> Float[Tensor, " rows"]:
        """Of the policy that ``to_gar`` gives, whose noise is not widened."""
        explored = distribution.gaussian
        assert isinstance(explored, DiagonalGaussian)
        shift = self.adjustment.exploration_scale * explored.loc
        own = DiagonalGaussian(shift, explored.scale)
        motion = own.kl(DiagonalGaussian(torch.zeros_like(shift), torch.ones_like(shift)))
        return motion + distribution.commands.kl(self._prior_commands(inputs))

    def executed(self, actions: Tensor, prior: ChunkDistribution) -> Float[Tensor, "rows execute dim"]:
        whitened = self._chunks(actions).to(prior.scale.device)
        return prior.coordinates.with_commands(
            prior.from_noise(self.adjustment.exploration_scale * whitened),
            prior.coordinates.commands(whitened),
        )

    @staticmethod
    def noise_unit(prior: GARPolicy) -> float:
        """A component's own noise would teach nothing, so a mixture explores from half of the teacher's."""
        mixture = prior.readouts.mixture
        return 1.0 if mixture is None else max(float(mixture.narrowness) / 2, 1.0)

    @classmethod
    def default_kl_coef(cls, prior: GARPolicy | None) -> float:
        """The same move costs more nats beside narrower noise."""
        return cls.KL_COEF / (cls.noise_unit(prior) ** 2 if isinstance(prior, GARPolicy) else 1)

    @property
    def widening(self) -> float:
        return float(self.adjustment.exploration_scale) / self._unit

    def widen(self, factor: float) -> None:
        self.adjustment.exploration_scale.fill_(factor * self._unit)

    def to_gar(self, seed: int | None = None, copy: bool = True) -> GARPolicy:
        """Without ``copy``, it follows this actor as it learns."""
        assert self.prior is not None
        readouts = deepcopy(self.prior.readouts).to(self.device)
        readouts.adjust(deepcopy(self.adjustment).requires_grad_(False) if copy else self.adjustment)
        return self.prior.with_readouts(readouts, seed)

    def _actor_inputs(self, batch: Batch, read: Batch) -> tuple[Inputs, ChunkDistribution]:
        assert self.prior is not None
        prior, summary = self.prior.decision(read)
        latents = torch.stack([prior.commands.eta, prior.commands.eta_after_on], dim=1)
        return {"summary": summary, "latents": latents}, prior

    @staticmethod
    def _prior_commands(inputs: Inputs) -> Commands:
        return Commands(*inputs["latents"].unbind(1))
