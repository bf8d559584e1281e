"""GAR itself."""

from __future__ import annotations

from copy import copy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from gar_gym.distributions import ChunkDistribution
from gar_gym.policies import sharing
from gar_gym.policies.base import Policy
from gar_gym.policies.native import OneStepPolicy
from gar_gym.readouts import Readouts
from gar_gym.support import hub
from gar_gym.support.arrays import digest
from gar_gym.teachers import Teacher
from gar_gym.teachers.fingerprint import require_same_teacher
from gar_gym.teachers.inspection import inspect
from gar_gym.teachers.observations import Batch
from gar_gym.teachers.origins import BUNDLED, teacher_of


class GARPolicy(Policy):
    """One pass of the frozen teacher, read out as a Gaussian over motion and probabilities for commands.

    ``distill`` makes one. The constructor joins a teacher to readouts from ``fit``, and refuses readouts
    that were fitted to another. If the teacher changes later, the policy refuses to run or to be saved.
    """

    def __init__(self, teacher: Teacher, readouts: Readouts, seed: int | None = None) -> None:
        super().__init__(teacher, seed)
        if not isinstance(readouts, Readouts):
            raise TypeError(f"readouts must be what fit returns, got {type(readouts).__name__}.")
        self.readouts = readouts
        self.require_own_teacher()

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
        return self.read_out(*self.teacher_pass(batch, single))

    def log_prob(self, observation: Any, chunk: Any) -> Float[Tensor, "..."]:
        """``distribution(observation).log_prob(chunk)``."""
        return self.distribution(observation).log_prob(chunk)

    def with_readouts(self, readouts: Readouts, seed: int | None = None) -> GARPolicy:
        """An uncompiled policy on the same teacher, from readouts that were derived from ours."""
        other = copy(self._eager or self)
        other.readouts = readouts
        other.seed(seed)
        return other

    def mean_only(self) -> MeanOnlyPolicy:
        """The same readouts without motion noise."""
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
        outputs = self._pass(batch)
        with torch.no_grad() if torch.compiler.is_dynamo_compiling() else torch.inference_mode():
            return self._backend.of_tensors(self._draw)(outputs, noise, mean_only)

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
        """The distribution, in the environment's units, from what ``teacher_pass`` returned."""
        readouts = self.readouts
        gaussian, commands = readouts(features, one_step)
        if (dtype := gaussian.loc.dtype) is torch.float64:
            scale, offset = scale.to(dtype), offset.to(dtype)
        return ChunkDistribution(gaussian, commands, readouts.coordinates, scale, offset)


def require_gar(policy: Any) -> GARPolicy:
    if not isinstance(policy, GARPolicy):
        raise TypeError(f"Expected a GARPolicy, as distill returns; got {type(policy).__name__}.")
    return policy


class Variant(Policy):
    """Another way to act on a GAR policy's readouts."""

    def __init__(self, policy: GARPolicy, seed: int | None = None) -> None:
        super().__init__(require_gar(policy).teacher, seed)
        self.policy = policy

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
    """GAR's mean motion. Its commands are still sampled."""

    def _chunks(self, batch: Batch, noise: Tensor | None) -> Tensor:
        return self.policy._chunks(batch, noise, mean_only=True)
