"""Everything that GAR adds to a teacher, and its files."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from copy import deepcopy
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from gar_gym.distributions import ChunkDistribution, Commands, Coordinates, Gaussian
from gar_gym.readouts.adjustment import Adjustment
from gar_gym.readouts.mixture import Mixture
from gar_gym.readouts.paper import PaperNetwork
from gar_gym.readouts.residual import ResidualNetwork
from gar_gym.support import storage
from gar_gym.support.arrays import digest
from gar_gym.support.randomness import PrivateGenerator
from gar_gym.teachers.format_1 import migrated
from gar_wrappers import ActionLayout

NETWORKS: dict[str, Any] = {"paper": PaperNetwork, "residual": ResidualNetwork}
_WEIGHTS = "readouts.safetensors"


class _Fit(NamedTuple):
    weights: str
    summary: dict[str, Any]
    average_factor: Tensor | None


class Readouts(nn.Module):
    """Maps the features of one pass to a Gaussian over the motion, in teacher units, and to commands.

    Attributes:
        noise: The fixed input ε★ of that pass.
        probe_time: How far along the flow that pass is made, from 0 at the noise.
        teacher: The fingerprint of the teacher that they were fitted to.
        origin: That teacher's name and options, if it was opened by name.
        mixture: The narrow components, if there are any. The Gaussian is then the broad one.
    """

    noise: Float[Tensor, "horizon noise_dim"]
    feature_mean: Float[Tensor, "execute features"]
    feature_gain: Float[Tensor, " features"]
    adjustments: Any

    def __init__(
        self,
        coordinates: Coordinates,
        noise: Float[Tensor, "horizon noise_dim"],
        teacher: dict[str, Any],
        network: str,
        features: int,
        covariance: str,
        probe_time: float,
        adjustments: Sequence[Sequence[int]] = (),
        mixture: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.coordinates, self.teacher, self.probe_time = coordinates, dict(teacher), probe_time
        self.architecture: dict[str, Any] = {
            "network": network,
            "features": features,
            "covariance": covariance,
            "probe_time": probe_time,
        }
        self.origin: dict[str, Any] | None = None
        self._fit = _Fit("", {}, None)
        self.network = NETWORKS[network](coordinates, features, covariance)
        self.register_buffer("noise", noise)
        self.register_buffer("feature_mean", torch.zeros(coordinates.layout.execute, features))
        self.register_buffer("feature_gain", torch.ones(features))
        self.mixture: Mixture | None = None
        if mixture:
            self.mix(Mixture(coordinates, features, noise.shape, **mixture))
        self.adjustments = nn.ModuleList()
        for widths in adjustments:
            self.adjust(Adjustment(coordinates, widths))
        self.float()  # whatever torch's default type is

    @property
    def summary(self) -> dict[str, Any]:
        """How they were fitted, and how well, as JSON. Its figures go once the weights change."""
        return self._present_fit().summary

    @summary.setter
    def summary(self, summary: dict[str, Any]) -> None:
        self.record_fit(summary, self.average_factor)

    @property
    def average_factor(self) -> Float[Tensor, "d d"] | None:
        """The Cholesky factor of their mean covariance at the fitting contexts, until the weights change."""
        return self._present_fit().average_factor

    @property
    def acting(self) -> dict[str, Any]:
        """The ``components``, ``passes`` and ``temperature`` with which they act."""
        if (mixture := self.mixture) is None:
            return {"components": 1, "passes": 1, "temperature": 1.0}
        counts = {"components": mixture.architecture["components"], "passes": len(mixture.times)}
        return {**counts, "temperature": round(float(mixture.temperature), 6)}

    @property
    def is_tuned_mixture(self) -> bool:
        return self.mixture is not None and len(self.adjustments) > 0

    def record_fit(self, summary: dict[str, Any], average_factor: Float[Tensor, "d d"] | None) -> None:
        """Say what is known of the weights as they are now."""
        self._fit = _Fit(self._weights_digest(), summary, average_factor)

    def mix(self, mixture: Mixture) -> None:
        """Add narrow components."""
        self.mixture, self.architecture["mixture"] = mixture, mixture.architecture

    def without_mixture(self) -> Readouts:
        """A copy that has the Gaussian alone. What fine-tuning learned belongs to the narrow components."""
        other, (_, summary, factor) = deepcopy(self), self._present_fit()
        summary = {"recipe": "the untuned Gaussian of a tuned mixture"} if self.adjustments else summary
        other.mixture, other.adjustments = None, nn.ModuleList()
        for key in ("mixture", "adjustments"):
            other.architecture.pop(key, None)
        other.record_fit(
            {k: v for k, v in summary.items() if k not in ("component_fit", "temperature_trial")}, factor
        )
        return other

    def with_temperature(self, temperature: float) -> Readouts:
        """A copy whose fixed noises are so many times the teacher's."""
        if self.mixture is None:
            raise ValueError("A single Gaussian has no temperature. Distil with components=64 for a mixture.")
        if not 0 <= temperature <= 1:
            raise ValueError(f"temperature must lie from 0 to 1, the teacher's own; got {temperature}.")
        other, (_, summary, factor) = deepcopy(self), self._present_fit()
        assert other.mixture is not None
        other.mixture.temperature.fill_(temperature)
        other.record_fit(deepcopy(summary), factor)
        return other

    def adjust(self, adjustment: Adjustment) -> None:
        """Add what fine-tuning learned. In a mixture, it moves the narrow components."""
        self.adjustments.append(adjustment)
        self.architecture["adjustments"] = [each.widths for each in self.adjustments]

    def standardize(self, features: Float[Tensor, "... execute features"]) -> Tensor:
        """By the fitting contexts' mean and spread."""
        return (features - self.feature_mean) * self.feature_gain

    def forward(
        self, features: Float[Tensor, "... execute features"], one_step: Float[Tensor, "... execute dim"]
    ) -> tuple[Gaussian, Commands]:
        features = self.standardize(features)
        if one_step.dtype is not features.dtype:
            features, one_step = features.to(self.feature_mean), one_step.to(self.feature_mean)
        gaussian, commands = self.network(features, one_step, self.coordinates)
        if self.adjustments and self.mixture is None:
            return self._adjusted(gaussian, commands, self.network.inputs(features))
        return gaussian, commands

    def narrow(
        self,
        features: Float[Tensor, "... execute features"],
        end: Float[Tensor, "... execute dim"],
        component: Int[Tensor, "..."],
    ) -> tuple[Gaussian, Commands, Float[Tensor, "... inputs"]]:
        """Those components, from their own passes; and the inputs of their network."""
        mixture = self.mixture
        assert mixture is not None
        cues = mixture.cues_of(component)
        if cues.dtype is not features.dtype:
            features, end = features.to(cues), end.to(cues)
        inputs, base = mixture.prepare(features, end, cues)
        gaussian, commands = mixture(inputs, base, self.coordinates)
        return *self._adjusted(gaussian, commands, inputs), inputs

    def in_units(
        self, gaussian: Gaussian, commands: Commands, scale: Tensor, offset: Tensor
    ) -> ChunkDistribution:
        """The distribution in the environment's units."""
        if (dtype := gaussian.loc.dtype) is torch.float64:
            scale, offset = scale.to(dtype), offset.to(dtype)
        return ChunkDistribution(gaussian, commands, self.coordinates, scale, offset)

    def _adjusted(self, gaussian: Gaussian, commands: Commands, inputs: Tensor) -> tuple[Gaussian, Commands]:
        for adjustment in self.adjustments:
            shift, scale, commands = adjustment(inputs.to(adjustment.exploration_scale), commands)
            shift, scale = shift.to(inputs), scale.to(inputs)
            gaussian = gaussian.affine(scale, (1 - scale) * gaussian.loc + gaussian.color(shift))
        return gaussian, commands

    def save(self, folder: str | Path) -> None:
        """Write a policy to a new or empty folder."""
        with storage.new_folder(Path(folder)) as scratch:
            self.write(scratch, self.origin)

    def write(self, folder: Path, origin: dict[str, Any] | None) -> None:
        """Write the two files, into a folder that ``storage.new_folder`` gave."""
        (_, summary, factor), weights = self._present_fit(), self.state_dict()
        with PrivateGenerator():
            plain = Readouts(
                Coordinates(self.coordinates.layout, self.coordinates.constant.cpu()),
                self.noise.cpu(),
                self.teacher,
                **self.architecture,
            )
        if odd := sorted(weights.keys() ^ plain.state_dict().keys()):
            raise ValueError(
                f"These readouts could not be opened again, as their tensors are unusual ({odd[0]}). "
                "Make pruning or a parametrisation permanent first, as torch's prune.remove does."
            )
        storage.write_tensors(
            folder / _WEIGHTS, weights | ({} if factor is None else {"average_factor": factor})
        )
        manifest = {"readouts": self.architecture, "teacher": self.teacher, "summary": summary}
        storage.write_manifest(folder, "policy", {**manifest, "origin": origin})

    @classmethod
    def load(cls, folder: str | Path) -> Readouts:
        """Open a policy's folder without its teacher."""
        folder = Path(folder)
        manifest = storage.read_manifest(folder, "policy")
        weights = storage.read_tensors(folder / _WEIGHTS)
        with storage.reading(folder), PrivateGenerator():
            layout = ActionLayout.from_dict(manifest["teacher"]["layout"])
            _require_sizes(layout, manifest["readouts"], weights)
            coordinates = Coordinates(layout, weights["coordinates.constant"], weights["coordinates.values"])
            readouts = cls(
                coordinates, weights["noise"], migrated(manifest["teacher"]), **manifest["readouts"]
            )
            factor = weights.pop("average_factor", None)
            if weights["feature_mean"].dtype is torch.float64:
                readouts.double()
            readouts.load_state_dict(weights)
            readouts.record_fit(dict(manifest["summary"]), factor)
            readouts.origin = manifest.get("origin")
        return readouts.requires_grad_(False)

    def _weights_digest(self) -> str:
        return digest(part.float() for part in self.state_dict().values() if isinstance(part, Tensor))

    def _present_fit(self) -> _Fit:
        is_current = self._fit.weights == self._weights_digest()
        return self._fit if is_current else _Fit("", {"recipe": "trained further after its fit"}, None)


def _require_sizes(layout: ActionLayout, architecture: dict[str, Any], weights: dict[str, Tensor]) -> None:
    """Before anything is built: a damaged manifest could otherwise ask for any amount of memory."""
    wanted: dict[str, tuple[int, ...]] = {
        "coordinates.constant": layout.shape,
        "feature_mean": (layout.execute, architecture["features"]),
    }
    if mixture := architecture.get("mixture"):
        rows = mixture["components"] + 2
        wanted["mixture.cues"] = rows, mixture["cues"]
        wanted["mixture.starts"] = rows, len(mixture["times"]), *weights["noise"].shape
    for number, widths in enumerate(architecture.get("adjustments", ())):
        for layer, (inputs, outputs) in enumerate(pairwise(widths)):
            wanted[f"adjustments.{number}.mlp.{2 * layer}.weight"] = outputs, inputs
    if any(weights[name].shape != shape for name, shape in wanted.items()):
        raise ValueError("the sizes in policy.json are not those of the weights")
    if (
        weights["noise"].ndim != 2
        or len(weights["noise"]) != layout.horizon
        or not 0 <= architecture["probe_time"] < 1
    ):
        raise ValueError("its noise or probe_time does not fit the layout")
