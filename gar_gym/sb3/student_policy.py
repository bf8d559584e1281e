"""The actor that is a small network of its own, and runs without the teacher."""

from __future__ import annotations

import math
from copy import deepcopy
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from jaxtyping import Float
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor
from torch import Tensor, nn
from torch.distributions import kl_divergence

from gar_gym.distributions import ChunkDistribution, Coordinates
from gar_gym.policies.base import BasePolicy
from gar_gym.policies.gar import GARPolicy, own_gaussian
from gar_gym.readouts import Readouts
from gar_gym.readouts.correlations import ChainGrid
from gar_gym.readouts.residual import ResidualNetwork
from gar_gym.sb3.environments import Interface, channel_axis
from gar_gym.sb3.policies import (
    ClippedStandardizer,
    Inputs,
    PriorPolicy,
    flat_vectors,
    floats,
    vector_sizes,
)
from gar_gym.support.arrays import digest
from gar_gym.support.modules import mlp
from gar_gym.teachers.observations import Batch, batch_size
from gar_gym.teachers.small.encoders import WORD_BUCKETS, word_counts
from gar_wrappers.nests import flatten

_IMITATION_EPOCHS, _IMITATION_BATCH, _MOST_IMITATION_UPDATES = 150, 128, 1500
_LATENT_UNIT = 2.5
_SMALLEST_PICTURE = 36


class StudentPolicy(PriorPolicy):
    """A trunk over the prior's observations, with a Markov Gaussian and command chains as its head.

    The features extractor gets a dict: ``state`` (every vector, standardised, and each text's word counts),
    and each picture, channels first and from 0 to 1. It is held near ``prior.gaussian()``.

    Args:
        sizes: The prior's feature width, the size of its readouts' input, and its constant coordinates.
    """

    HIDDEN, KL_COEF = (256, 256), 0.02
    PPO_DEFAULTS: ClassVar = {"learning_rate": 5e-5, "n_epochs": 5, "gae_lambda": 0.5}
    centre: Float[Tensor, "execute dim"]
    slope: Float[Tensor, "state execute*dim"]
    unit: Float[Tensor, "execute dim"]
    spread: Float[Tensor, "execute dim"]

    def __init__(
        self,
        interface: Interface,
        prior: GARPolicy | None,
        learning_rate: float,
        sizes: tuple[int, int, np.ndarray],
        features_extractor_class: type[BaseFeaturesExtractor] = CombinedExtractor,
        features_extractor_kwargs: dict[str, Any] | None = None,
        activation_fn: type[nn.Module] = nn.SiLU,
        **options: Any,
    ) -> None:
        super().__init__(interface, prior and own_gaussian(prior), **options)
        (width, summary, constant), shape, parts = sizes, interface.layout.shape, flatten(interface.space)
        self._own_vectors = vector_sizes(interface.space, self.frames)
        self._texts = [key for key, part in parts.items() if part.shape is None]
        state = sum(self._own_vectors.values()) + len(self._texts) * WORD_BUCKETS
        self._pictures = {
            f"picture {key}": _picture_space(key, part, self.frames, features_extractor_class)
            for key, part in parts.items()
            if channel_axis(part.shape)
        }
        seen: dict[str, Any] = {"state": floats(state), **self._pictures}
        self.trunk = features_extractor_class(spaces.Dict(seen), **(features_extractor_kwargs or {}))
        self.own_standardize = ClippedStandardizer(state)
        self.coordinates = Coordinates(interface.layout, torch.from_numpy(constant))
        self.grid = ChainGrid(self.coordinates.free)
        self._sizes = [math.prod(shape), math.prod(shape), self.grid.inputs]
        self.head = mlp([self.trunk.features_dim, *self.widths["pi"], sum(self._sizes)], activation_fn)
        self.register_buffer("slope", torch.zeros(state, math.prod(shape)))
        for name in ("centre", "unit", "spread"):
            self.register_buffer(name, torch.ones(shape))
        teacher = {"features": floats(shape[0], width), "one_step": floats(*shape), "offset": floats(*shape)}
        self._finish(summary, {**seen, **teacher}, learning_rate)

    def get_distribution(self, inputs: Inputs) -> ChunkDistribution:
        """In the environment's units."""
        coordinates, state = self.coordinates, self.own_standardize(inputs["state"])
        hidden = self.trunk({"state": state, **{key: inputs[key] / 255 for key in self._pictures}})
        shift, log_spread, rest = self.head(hidden).split_with_sizes(self._sizes, -1)
        location = self.centre + self._chunks(state @ self.slope) + self.unit * self._chunks(shift)
        spread = self.spread * self._chunks(log_spread).clamp(-8, 4).exp()
        gaussian = self.grid.gaussian(coordinates.motion(location), coordinates.motion(spread), rest)
        commands, one = ResidualNetwork.commands(location, spread, coordinates), torch.ones_like(self.unit)
        return ChunkDistribution(
            gaussian, commands, coordinates, one, self.centre * coordinates.constant, False
        )

    def prior_kl(self, inputs: Inputs, distribution: ChunkDistribution) -> Float[Tensor, " rows"]:
        return kl_divergence(distribution, self._prior_distribution(inputs))

    def seen(self, batch: Batch) -> Inputs:
        """What the student itself reads."""
        rows, parts = batch_size(batch), flatten(batch)
        state = [
            flat_vectors(batch, list(self._own_vectors), rows),
            *(word_counts(parts[key]) for key in self._texts),
        ]
        inputs = {"state": torch.cat(state, dim=1)}
        for key, space in self._pictures.items():
            own = flatten(self.interface.space)[key.removeprefix("picture ")]
            pictures = torch.from_numpy(parts[key.removeprefix("picture ")])
            if pictures.dtype != torch.uint8:
                low, high = float(own.low.min()), float(own.high.max())
                pictures = (255 * (pictures - low) / (high - low)).round().clamp(0, 255).byte()
            inputs[key] = pictures.movedim(channel_axis(own.shape) or -1, -3).reshape(rows, *space.shape)
        return inputs

    def calibrate(self, inputs: Inputs) -> None:
        """Start as the best linear guess of the prior's mean, with about its width."""
        super().calibrate(inputs)
        self.own_standardize.calibrate(inputs["state"])
        coordinates, prior, state = (
            self.coordinates,
            self._prior_distribution(inputs),
            self.own_standardize(inputs["state"]),
        )
        mean = prior.mean
        if (mean.amax(0) - mean.amin(0))[coordinates.constant].abs().sum() > 0:
            raise ValueError(
                "A constant coordinate of this prior follows the state, which a student cannot copy."
            )
        self.centre.copy_(mean[0].where(coordinates.constant, mean.mean(0) * coordinates.free))
        motion = ((mean - self.centre) * coordinates.free).flatten(1)
        ridge = 1e-3 * len(state) * torch.eye(state.shape[1]).to(state)
        self.slope.copy_(torch.linalg.solve(state.T @ state + ridge, state.T @ motion))
        spread = prior.variance.mean(0).sqrt()
        missed = self._chunks(motion - state @ self.slope).square().mean(0).sqrt().maximum(spread)
        self.unit.copy_(missed.where(coordinates.free, _LATENT_UNIT))
        self.spread.copy_(missed.where(coordinates.free, 1.0))

    def imitate(self, inputs: Inputs) -> None:
        """Fit ``KL(prior ‖ student)``, which unlike its reverse lets a poor student stay wide."""
        rows = len(inputs["state"])
        updates = min(_IMITATION_EPOCHS * math.ceil(rows / _IMITATION_BATCH), _MOST_IMITATION_UPDATES)
        optimizer = torch.optim.AdamW([*self.trunk.parameters(), *self.head.parameters()], fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, updates, cycle_momentum=False)
        for _ in range(updates):
            chosen = torch.randint(rows, (min(rows, _IMITATION_BATCH),))
            batch = {key: part[chosen].to(self.device) for key, part in inputs.items()}
            optimizer.zero_grad()
            kl_divergence(self._prior_distribution(batch), self.get_distribution(batch)).mean().backward()
            nn.utils.clip_grad_norm_(self.parameters(), 1.0)
            optimizer.step()
            schedule.step()
        optimizer.zero_grad()

    def _actor_inputs(self, batch: Batch, read: Batch) -> tuple[Inputs, ChunkDistribution]:
        assert self.prior is not None
        features, one_step, _, offset = passed = self.prior.teacher_pass(read)
        readouts = self.prior.readouts
        inputs = {
            **self.seen(batch),
            "summary": readouts.network.inputs(readouts.standardize(features)),
            "features": features,
            "one_step": one_step,
            "offset": offset.expand_as(one_step),
        }
        return inputs, self.prior.read_out(*passed)

    @torch.no_grad()
    def _prior_distribution(self, inputs: Inputs) -> ChunkDistribution:
        assert self.prior is not None
        readouts = self._readouts_in_float32(self.prior)
        gaussian, commands = readouts(inputs["features"], inputs["one_step"])
        return ChunkDistribution(
            gaussian, commands, readouts.coordinates, self.prior.teacher.scale, inputs["offset"]
        )

    @staticmethod
    def _readouts_in_float32(prior: GARPolicy) -> Readouts:
        is_wide = prior.readouts.feature_mean.dtype is torch.float64
        return deepcopy(prior.readouts).float() if is_wide else prior.readouts


class Student(BasePolicy):
    """A ``StudentPolicy`` as a chunk policy, to evaluate or serve."""

    def __init__(self, policy: StudentPolicy, seed: int | None = None) -> None:
        super().__init__(policy.interface.layout, policy.interface.space, policy.interface.history, seed)
        self._policy = policy

    def identity(self) -> dict[str, Any]:
        return {"kind": "Student", "weights": digest(self._policy.state_dict().values())}

    @torch.no_grad()
    def _chunks(self, batch: Batch, noise: Tensor | None) -> Tensor:
        policy = self._policy
        if policy.training:
            policy.set_training_mode(False)
        distribution = policy.get_distribution(
            {key: part.to(policy.device) for key, part in policy.seen(batch).items()}
        )
        return distribution.mode if noise is None else distribution.from_noise(noise.to(policy.device))


def _picture_space(name: str, frame: spaces.Box, frames: int, extractor: type) -> spaces.Box:
    """Its frames as channels, first."""
    sides = list(frame.shape)
    channels = sides.pop(channel_axis(frame.shape) or -1)
    if not frame.is_bounded():
        raise ValueError(f"A student scales the picture {name!r} by its bounds, and {frame} has none.")
    if extractor is CombinedExtractor and min(sides) < _SMALLEST_PICTURE:
        raise ValueError(
            f"The picture {name!r} is {sides[0]} × {sides[1]}, and the default CNN needs {_SMALLEST_PICTURE} "
            "pixels a side. Give policy_kwargs a features_extractor_class."
        )
    return spaces.Box(0, 255, (channels * frames, *sides), np.uint8)
