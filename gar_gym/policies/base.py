"""What every policy shares: ``act``, its noise, ``wrap`` and ``stepwise``."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import copy, deepcopy
from functools import partial
from typing import Any, Protocol, Self

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import VectorEnv
from jaxtyping import Float
from torch import Tensor, nn

from gar_gym.policies.compiled import Backend, PartGraphs, WholeGraphs, compiles_whole
from gar_gym.policies.stepwise import StepwiseActor
from gar_gym.teachers.fingerprint import fingerprint
from gar_gym.teachers.observations import Batch, batch_size, readers
from gar_gym.teachers.teacher import Teacher, require_teacher
from gar_gym.teachers.verification import require_verified
from gar_wrappers import chunk_env
from gar_wrappers.history import History
from gar_wrappers.layout import ActionLayout, whole_number


class Actor(Protocol):
    """What rollouts need of a policy, whether it is here or served elsewhere."""

    layout: ActionLayout

    @property
    def wrapper(self) -> Callable[[Any], Any]: ...
    def act(self, observation: Any, deterministic: bool = False, seed: Any = None) -> np.ndarray: ...
    def identity(self) -> dict[str, Any]: ...


def require_actor(policy: Any) -> None:
    if not all(hasattr(policy, name) for name in ("act", "layout", "wrapper")):
        hint = (
            "To run a teacher, pass TeacherPolicy(teacher)."
            if isinstance(policy, Teacher)
            else "For a function or a model of your own, subclass gar_gym.policies.BasePolicy."
        )
        raise TypeError(
            f"Expected a policy, such as a GARPolicy or a RemotePolicy; got {type(policy).__name__}, "
            f"which does not say what chunks it makes. {hint}"
        )


class BasePolicy(ABC):
    """A rule from observations to chunks. It draws from its own random stream.

    Args:
        observation_space: The plain environment's, or the part of it that the policy reads.
    """

    def __init__(
        self, layout: ActionLayout, observation_space: gym.Space, history: History | None, seed: int | None
    ) -> None:
        self._backend = Backend()
        self.layout, self.observation_space, self.history = layout, observation_space, history
        self.frame_reader, self.reader = readers(observation_space, history)
        self._noise_shape: tuple[int, ...] = layout.shape
        self.seed(seed)

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """JSON that differs between any two policies that act differently.

        It is worked out afresh, and refuses a policy that its teacher no longer suits.
        """

    def glance(self, batch: Batch) -> None:  # noqa: B027
        """The little of that check which each call can afford."""

    @abstractmethod
    def _chunks(self, batch: Batch, noise: Tensor | None) -> Float[Tensor, "batch execute dim"]:
        """Chunks in environment units, from standard normal noise; without it, the deterministic ones.

        It is a pure function, which eager and compiled policies share.
        """

    def act(self, observation: Any, deterministic: bool = False, seed: Any = None) -> np.ndarray:
        """A chunk ``[execute, dim]`` in the environment's units, unclipped. A batch gives a batch.

        Args:
            deterministic: Return the mode instead of a sample.
            seed: One seed for each row, whose noise then does not depend on the other rows; or one for the
                whole call. Without it, the policy's own stream is used.
        """
        batch, single = self.reader.read(observation)
        chunks = self.act_from_noise(
            batch, None if deterministic else self.draw_noise(batch_size(batch), seed)
        )
        return chunks[0] if single else chunks

    def act_from_noise(
        self, batch: Batch, noise: np.ndarray | None
    ) -> Float[np.ndarray, "batch execute dim"]:
        """``act``, for a batch that ``reader`` returned and what ``draw_noise`` did."""
        self.glance(batch)
        given = None if noise is None else torch.from_numpy(noise)
        chunks = self._backend.of_batch(self._chunks)(batch, given).numpy(force=True)
        if not np.isfinite(chunks).all():
            raise ValueError(
                "The action overflowed to NaN or infinity. Is the observation in the right units?"
            )
        return chunks

    def seed(self, seed: int | None) -> None:
        """Restart the policy's own random stream."""
        self._rng = np.random.default_rng(seed)

    @property
    def wrapper(self) -> Callable[[Any], Any]:
        """``wrap`` as a function that holds no model, to send to worker processes."""
        return partial(chunk_env, layout=self.layout, history=self.history)

    def wrap[Env: (gym.Env, VectorEnv)](self, env: Env) -> Env:
        """Make a plain environment, or a ``SyncVectorEnv`` of them, take chunks and supply history."""
        return self.wrapper(env)

    def stepwise(self) -> StepwiseActor:
        """An actor that returns one action a call, for an unwrapped environment."""
        return StepwiseActor(self)

    def draw_noise(self, rows: int, seed: Any = None) -> Float[np.ndarray, "rows ..."]:
        """The standard normal noise that ``act`` would use."""
        if seed is None:
            return self._rng.standard_normal((rows, *self._noise_shape), dtype=np.float32)
        seeds = seed.tolist() if isinstance(seed, Tensor | np.ndarray) else seed
        if np.ndim(seeds) == 0:
            return _generator(seeds).standard_normal((rows, *self._noise_shape), dtype=np.float32)
        if len(seeds) != rows:
            raise ValueError(f"Got {len(seeds)} seeds for {rows} observations; give one seed for each row.")
        return np.stack(
            [_generator(each).standard_normal(self._noise_shape, dtype=np.float32) for each in seeds]
        )


class Policy(BasePolicy):
    """A policy that is built on a teacher."""

    _runs_sampler = False

    def __init__(self, teacher: Teacher, seed: int | None = None) -> None:
        require_teacher(teacher)
        super().__init__(teacher.layout, teacher.observation_space, teacher.history, seed)
        self.teacher = teacher
        self._eager: Any = None  # the policy that this one was compiled from

    def compile(self) -> Self:
        """A copy that acts the same, to rounding, with less latency: ``torch.compile`` and CUDA graphs.

        It compiles at its first call, and once more when the batch size or a prompt's length first changes.
        The weights must not change after that. On a CPU it needs a C++ compiler.
        """
        eager = self._eager or self
        other = copy(eager)
        other._eager, other._rng = eager, deepcopy(self._rng)
        if compiles_whole(eager.teacher, self._runs_sampler):
            other._backend = WholeGraphs(eager.teacher, eager._own_modules())
        else:
            other._compile_parts()
        return other

    def _compile_parts(self) -> None:
        self._backend = graphs = PartGraphs(self.teacher)
        self.teacher = graphs.teacher

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Graphs cannot be copied or sent, so they are made again."""
        if self._eager is None:
            return super().__reduce_ex__(protocol)
        return Policy.compile, (self._eager,), {"_rng": self._rng}

    def to(self, device: str | torch.device) -> Self:
        """Move the policy, and with it the teacher's model."""
        self.teacher.to(device)
        return self

    def identity(self) -> dict[str, Any]:
        teacher = self.eager_teacher
        require_verified(teacher)
        return {"kind": type(self).__name__, "teacher": fingerprint(teacher)}

    def glance(self, batch: Batch) -> None:
        """A teacher that rejects made-up observations is verified on the first real ones."""
        if not ((last := self.eager_teacher.inspection) and last.is_verified):
            require_verified(self.eager_teacher, batch)

    @property
    def eager_teacher(self) -> Teacher:
        """The teacher as it was given, with nothing compiled."""
        return (self._eager or self).teacher

    def _own_modules(self) -> list[nn.Module]:
        """What it adds to the teacher."""
        return []


def _generator(seed: Any) -> np.random.Generator:
    return np.random.default_rng(whole_number("seed", seed, minimum=0))
