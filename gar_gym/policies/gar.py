"""GAR itself."""

from __future__ import annotations

from collections.abc import Callable
from copy import copy, deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from gar_gym.distributions import ChunkDistribution
from gar_gym.distributions.mixture import BROAD, NOISELESS, chosen
from gar_gym.policies import components, sharing
from gar_gym.policies.base import Policy
from gar_gym.policies.compiled import WholeGraphs
from gar_gym.policies.components import Passed
from gar_gym.policies.native import OneStepPolicy
from gar_gym.readouts import Readouts
from gar_gym.support import hub
from gar_gym.support.arrays import digest
from gar_gym.teachers import Teacher
from gar_gym.teachers.fingerprint import require_same_teacher
from gar_gym.teachers.inspection import inspect
from gar_gym.teachers.observations import Batch, batch_size
from gar_gym.teachers.origins import BUNDLED, teacher_of


class GARPolicy(Policy):
    """One pass of the frozen teacher, read out as a Gaussian over motion and probabilities for commands.

    In a mixture, that pass starts from one of several fixed noises, and its Gaussian is narrow.

    ``distill`` makes one. The constructor joins a teacher to readouts from ``fit``, and refuses readouts
    that were fitted to another. If the teacher changes later, the policy refuses to run or to be saved.
    """

    def __init__(self, teacher: Teacher, readouts: Readouts, seed: int | None = None) -> None:
        super().__init__(teacher, seed)
        if not isinstance(readouts, Readouts):
            raise TypeError(f"readouts must be what fit returns, got {type(readouts).__name__}.")
        self._read_with(readouts)
        self.require_own_teacher()

    def _read_with(self, readouts: Readouts) -> None:
        execute, dim = self.layout.shape
        self.readouts, self._noise_shape = readouts, (execute + (readouts.mixture is not None), dim)

    @property
    def components(self) -> int:
        """How many fixed noises it draws from."""
        return self.readouts.acting["components"]

    @property
    def passes(self) -> int:
        """How many times ``act`` runs the teacher's network."""
        return self.readouts.acting["passes"]

    @property
    def temperature(self) -> float:
        """How much of the teacher's noise it acts with."""
        return self.readouts.acting["temperature"]

    def require_own_teacher(self) -> None:
        """Refuse to go on if the teacher is no longer the one that the readouts were fitted to."""
        teacher, record = self.eager_teacher, self.readouts.teacher
        record.update(require_same_teacher(teacher, record))
        self._checked = teacher, record, teacher.watch()

    def glance(self, batch: Batch) -> None:
        teacher, record, watch = self._checked
        if not (
            teacher is self.eager_teacher
            and record is self.readouts.teacher
            and watch
            and watch.seems_quiet()
        ):
            self.require_own_teacher()
        if teacher.inspection is None:  # it rejects made-up observations
            inspect(teacher, batch)

    def distribution(self, observation: Any) -> ChunkDistribution:
        """The distribution of the chunk ``[execute, dim]``, in the environment's units."""
        batch, single = self.reader.read(observation)
        self.glance(batch)
        if self.readouts.mixture is None:
            return self.read_out(*self.teacher_pass(batch, single))
        return components.distribution(self.teacher, self.readouts, batch, single)

    def log_prob(self, observation: Any, chunk: Any) -> Float[Tensor, "..."]:
        """``distribution(observation).log_prob(chunk)``."""
        return self.distribution(observation).log_prob(chunk)

    def with_readouts(self, readouts: Readouts, seed: int | None = None) -> GARPolicy:
        """An uncompiled policy on the same teacher, from readouts that were derived from ours."""
        other = copy(self._eager or self)
        other._read_with(readouts)
        other.seed(seed)
        return other

    def gaussian(self) -> GARPolicy:
        """The calibrated single Gaussian of the same fit, in one pass. A mixture has it as its broad part.

        Fine-tuning a mixture leaves that part as it was fitted.
        """
        return self if self.readouts.mixture is None else self._alike(self.readouts.without_mixture())

    def with_temperature(self, temperature: float) -> GARPolicy:
        """The same mixture with less of the teacher's noise: from 1 for all of it, to 0 for none."""
        return self._alike(self.readouts.with_temperature(temperature))

    def _alike(self, readouts: Readouts) -> GARPolicy:
        other = self.with_readouts(readouts)
        other._rng = deepcopy(self._rng)
        return other if self._eager is None else other.compile()

    def mean_only(self) -> MeanOnlyPolicy:
        """The Gaussian without motion noise."""
        return MeanOnlyPolicy(self)

    def one_step(self) -> OneStepPolicy:
        """The teacher's own prediction from the same fixed noise, without readouts.

        A flow makes it at t = 0, and any other sampler at the step that the readouts use.
        """
        time = 0.0 if self.teacher.sampler.is_flow else self.readouts.probe_time
        return OneStepPolicy(self.teacher, self.readouts.noise, time)

    def to(self, device: str | torch.device) -> GARPolicy:
        self.readouts.to(device)
        return super().to(device)

    def save(self, folder: str | Path) -> None:
        """Write the readouts, without the teacher, to a new or empty folder."""
        self.require_own_teacher()
        self.readouts.save(folder)

    @classmethod
    def load(cls, folder: str | Path, teacher: Teacher, seed: int | None = None) -> GARPolicy:
        """Open a saved policy on the teacher that it was distilled from."""
        return cls(teacher, Readouts.load(folder), seed)

    def save_pretrained(self, folder: str | Path, teacher: str | None = None) -> None:
        """``save``, with a model card, and with the teacher itself if that is a ``FlowTransformer``.

        Args:
            teacher: The name that opens the teacher, if not the one that it was opened by: a folder, a Hub
                name, ``module:function`` or ``file.py:function``.
        """
        self.require_own_teacher()
        sharing.save_pretrained(self.teacher, self.readouts, Path(folder), teacher, public=False)

    def push_to_hub(
        self, repo_id: str, teacher: str | None = None, *, private: bool = True, token: str | None = None
    ) -> str:
        """Upload what ``save_pretrained`` writes to ``owner/name``, and return the commit's address."""
        from huggingface_hub import HfApi  # slow to import

        self.require_own_teacher()
        with TemporaryDirectory() as scratch:
            sharing.save_pretrained(self.teacher, self.readouts, Path(scratch), teacher, public=True)
            api = HfApi(token=token)
            repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
            stale = f"{BUNDLED}/*"  # an earlier policy's teacher would be opened in place of this one's
            return str(api.upload_folder(repo_id=repo_id, folder_path=scratch, delete_patterns=stale))

    @classmethod
    def from_pretrained(
        cls,
        name: str | Path,
        teacher: Teacher | None = None,
        *,
        revision: str | None = None,
        device: str | torch.device | None = None,
        trust_remote_code: bool = False,
        seed: int | None = None,
    ) -> GARPolicy:
        """Open a folder or a Hub name, and the teacher that it names.

        Args:
            trust_remote_code: Allow a teacher that is a function, or a checkpoint with code of its own.
        """
        readouts = Readouts.load(folder := hub.fetch("policy", name, revision))
        policy = cls(
            teacher or teacher_of(folder, readouts.origin, device, trust_remote_code), readouts, seed
        )
        return policy.to(device) if device else policy

    def identity(self) -> dict[str, Any]:
        self.require_own_teacher()
        return {
            "kind": type(self).__name__,
            "teacher": self.readouts.teacher,
            "readouts": self.readouts_digest(),
        }

    def readouts_digest(self) -> str:
        """SHA-256 of the readouts' tensors."""
        return digest(part for part in self.readouts.state_dict().values() if isinstance(part, Tensor))

    def _own_modules(self) -> list[nn.Module]:
        return [self.readouts]

    def _chunks(self, batch: Batch, noise: Tensor | None, mean_only: bool = False) -> Tensor:
        draw: Callable[..., Tensor] = self._draw
        given: tuple[Any, ...]
        if (mixture := self.readouts.mixture) is None:
            given = self._pass(batch), noise, mean_only
        else:
            size, edges = batch_size(batch), mixture.edges
            component = (
                torch.full((size,), NOISELESS) if noise is None else chosen(noise.to(edges.device), edges)
            )
            draw, passed = components.draw, self._component_pass(batch, component)
            given = self.readouts, passed, noise, mean_only, not self._leaves_out_broad(size)
        with torch.no_grad() if torch.compiler.is_dynamo_compiling() else torch.inference_mode():
            return self._backend.of_tensors(draw)(*given)

    def act_from_noise(
        self, batch: Batch, noise: np.ndarray | None
    ) -> Float[np.ndarray, "batch execute dim"]:
        mixture = self.readouts.mixture
        if (
            mixture is not None
            and noise is not None
            and self._leaves_out_broad(len(noise))
            and noise[0, -1, 0] <= mixture.edges[BROAD].item()
        ):
            return self._eager.act_from_noise(batch, noise)
        return super().act_from_noise(batch, noise)

    def _leaves_out_broad(self, rows: int) -> bool:
        """A graph cannot skip work, so one row's lacks the broad component. Its rare draws run eagerly."""
        return rows == 1 and isinstance(self._backend, WholeGraphs)

    def decision(self, batch: Batch) -> tuple[ChunkDistribution, Float[Tensor, "batch inputs"]]:
        """What fine-tuning starts from: one Gaussian for each row, and the inputs of the network behind it.

        A mixture draws a narrow component for each row, with torch's generator.
        """
        readouts = self.readouts
        if readouts.mixture is None:
            passed = self.teacher_pass(batch)
            return self.read_out(*passed), readouts.network.inputs(readouts.standardize(passed[0]))
        component = NOISELESS + readouts.mixture.weights[NOISELESS:].multinomial(batch_size(batch), True)
        return components.narrow(readouts, self._backend.of_batch(self._component_pass)(batch, component))

    def _component_pass(self, batch: Batch, component: Int[Tensor, " batch"]) -> Passed:
        return components.run(self.teacher, self.readouts, batch, component)

    def _draw(self, outputs: tuple[Tensor, ...], noise: Tensor | None, mean_only: bool) -> Tensor:
        distribution = self.read_out(*outputs)
        if noise is None:
            return distribution.mode
        return distribution.from_noise(noise, mean_only)

    def teacher_pass(
        self, batch: Batch, single: bool = False, condition: Any = None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The features, the one-step prediction, and the scale and offset: what ``read_out`` takes."""
        return self._backend.of_batch(self._pass, reads_readouts=False)(batch, single, condition)

    def _pass(
        self, batch: Batch, single: bool = False, condition: Any = None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        readouts = self.readouts
        noise, width = readouts.noise, readouts.architecture["features"]
        features, one_step = self.teacher.probe(batch, noise, readouts.probe_time, condition)
        scale, offset = self.teacher.units(batch)
        if noise.device != features.device:
            readouts.to(features.device)
        if features.shape[-1] > width:  # under guidance, format 1 read only the projection's last run
            features = features[..., -width:]
        return (features[0], one_step[0], scale, offset[0]) if single else (features, one_step, scale, offset)

    def read_out(
        self, features: Tensor, one_step: Tensor, scale: Tensor, offset: Tensor
    ) -> ChunkDistribution:
        """The Gaussian, in the environment's units, from what ``teacher_pass`` returned."""
        gaussian, commands = self.readouts(features, one_step)
        return self.readouts.in_units(gaussian, commands, scale, offset)


def require_gar(policy: Any) -> GARPolicy:
    if not isinstance(policy, GARPolicy):
        raise TypeError(f"Expected a GARPolicy, as distill returns; got {type(policy).__name__}.")
    return policy


def own_gaussian(policy: GARPolicy) -> GARPolicy:
    """Its single Gaussian, unless that would drop what fine-tuning learned."""
    if policy.readouts.is_tuned_mixture:
        raise ValueError(
            "This needs a single Gaussian, and fine-tuning moved only the mixture's narrow components. Pass "
            "policy.gaussian() for the Gaussian as it was fitted, or fine-tune that one."
        )
    return policy.gaussian()


class Variant(Policy):
    """Another way to act on a GAR policy's single Gaussian."""

    def __init__(self, policy: GARPolicy, seed: int | None = None) -> None:
        super().__init__(require_gar(policy).teacher, seed)
        self.policy = self._base(policy)

    _base = staticmethod(own_gaussian)

    def identity(self) -> dict[str, Any]:
        return {**self.policy.identity(), "kind": type(self).__name__}

    def glance(self, batch: Batch) -> None:
        self.policy.glance(batch)

    def _own_modules(self) -> list[nn.Module]:
        return self.policy._own_modules()

    def _compile_parts(self) -> None:
        super()._compile_parts()
        self.policy = self.policy.compile()


class MeanOnlyPolicy(Variant):
    """GAR's mean motion. Its commands are still sampled. For a tuned mixture, that is at temperature 0."""

    def __init__(self, policy: GARPolicy, seed: int | None = None) -> None:
        super().__init__(policy, seed)
        self._noise_shape = self.policy._noise_shape

    @staticmethod
    def _base(policy: GARPolicy) -> GARPolicy:
        return policy.with_temperature(0) if policy.readouts.is_tuned_mixture else policy.gaussian()

    def _chunks(self, batch: Batch, noise: Tensor | None) -> Tensor:
        if noise is not None and self.policy.readouts.mixture is not None:  # never the broad component
            noise = torch.cat([noise[:, :-1], torch.zeros_like(noise[:, -1:])], 1)
        return self.policy._chunks(batch, noise, mean_only=True)
