"""What the adapters share: a prefix computed once a context, and read by all of that context's draws."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from inspect import signature
from typing import Any
from unittest import mock

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map

from gar_gym.support.randomness import own_function, redirected
from gar_gym.teachers.flow import FlowTeacher
from gar_gym.teachers.frozen import Overrides
from gar_gym.teachers.observations import Batch

# Draws laid side by side attend through one mask, whose size grows with the square of their tokens.
_MOST_FOLDED_TOKENS = 320


class VLATeacher(FlowTeacher, ABC):
    """A teacher whose ``velocity`` takes the prefix of ``C`` contexts, and ``C × draws`` rows of ``x``.

    Attributes:
        shortcuts: What stands in for modules during a step, such as projections that the prefix holds.
    """

    shortcuts = Overrides({})

    def __init__(
        self,
        model: nn.Module,
        *,
        encode: Callable[[Any], Any],
        unread: Sequence[nn.Module] = (),
        **options: Any,
    ) -> None:
        """``unread`` are modules of the prefix whose outputs no action depends on."""
        heads = [module for name, module in model.named_modules() if name.endswith("lm_head")]
        skipped = Overrides(dict.fromkeys(heads, _no_logits) | dict.fromkeys(unread, torch.zeros_like))

        def trimmed(observations: Any) -> Any:
            with skipped:
                return encode(observations)

        super().__init__(model, encode=trimmed, reference=self.own_inference, **options)
        self.tap.folds = True

    @abstractmethod
    def own_inference(
        self, observations: Any, noise: Float[Tensor, "batch own_horizon noise_dim"]
    ) -> Float[Tensor, "batch steps dim"]:
        """Observations through its makers' code alone, decoded, in the environment's order."""

    @property
    def max_draws(self) -> int:
        return max(_MOST_FOLDED_TOKENS // self.layout.horizon, 1)

    def select(self, condition: Any, rows: Int[Tensor, " rows"], contexts: int) -> Any:
        """Views of the contexts that these rows belong to, each once."""
        return tree_map(lambda part: part[int(rows[0]) : int(rows[-1]) + 1], condition)

    def _for_decoding(self, batch: Batch) -> Batch:
        return {"state": batch["state"]}

    def _query(self, *step: Any) -> Tensor:
        with self.shortcuts:
            return super()._query(*step)


def _no_logits(hidden: Tensor) -> Tensor:
    return hidden[..., :0]


class _Reached(BaseException):
    """Not an ``Exception``, which a model's own code might swallow."""


def arguments_of(owner: Any, method: str, run: Callable[[], Any]) -> dict[str, Any]:
    """Stop ``run`` at its first call of ``owner.method``, and return that call's arguments by name."""
    parameters = signature(getattr(owner, method))

    def stop(*args: Any, **kwargs: Any) -> None:
        raise _Reached(parameters.bind(*args, **kwargs).arguments)

    try:
        with mock.patch.object(owner, method, stop):
            run()
    except _Reached as reached:
        return reached.args[0]
    raise ValueError(f"This {type(owner).__name__} never calls {method}, so it is not the model we know.")


@contextmanager
def given_noise(noise: Tensor) -> Iterator[None]:
    """For a model that takes no noise: answer its draw of this shape with ``noise``."""
    used = []

    def answer(draw: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        drawn = draw(*args, **kwargs)
        used.append(drawn.shape == noise.shape)
        return noise.to(drawn) if used[-1] else drawn

    with redirected(**{name: partial(answer, own_function(name)) for name in ("randn", "randn_like")}):
        yield
    if sum(used) != 1:
        raise ValueError(f"The model drew noise of shape {tuple(noise.shape)} {sum(used)} times, not once.")


def without_noise() -> AbstractContextManager[None]:
    """For a model that reseeds torch and draws its noise on the way to a step that we make ourselves."""
    return redirected(
        manual_seed=lambda _: None,
        randn=lambda *size, generator=None, **options: torch.zeros(*size, **options),
        randn_like=torch.zeros_like,
    )


def fold(
    own: Bool[Tensor, "tokens tokens"], prefix: Bool[Tensor, "contexts prefix"], lead: int, draws: int
) -> tuple[Int[Tensor, " folded"], Bool[Tensor, "contexts folded prefix+folded"]]:
    """Lay a context's draws side by side in one sequence, so that one copy of its prefix serves them all.

    ``own`` says which of a draw's tokens each of them sees. Its first ``lead`` see no actions, so the draws
    share them too. Returns which token each place holds, and the mask over the prefix and the places.
    """
    actions = torch.arange(lead, len(own), device=own.device)
    tokens = torch.cat([torch.arange(lead, device=own.device), actions.repeat(draws)])
    draw = (torch.arange(len(tokens), device=own.device) - lead) // len(actions)
    visible = own[tokens][:, tokens] & ((draw[:, None] == draw) | (draw < 0))
    mask = [prefix[:, None].expand(-1, len(tokens), -1), visible.expand(len(prefix), -1, -1)]
    return tokens, torch.cat(mask, dim=-1)


def each_context(observations: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Batches of one, for a model whose results padding would change."""
    for row in range(len(observations["state"])):
        yield {key: part[row : row + 1] for key, part in observations.items()}


def join_padded(parts: Sequence[Tensor], axis: int) -> Tensor:
    """Concatenate batches of one, with zeros after the shorter along ``axis``, which counts from the end."""
    longest = max(part.shape[axis] for part in parts)
    padding = [[0, 0] * (-1 - axis) + [0, longest - part.shape[axis]] for part in parts]
    return parts[0] if len(parts) == 1 else torch.cat(list(map(functional.pad, parts, padding)))


def affine_parts(
    decode: Callable[[Tensor], Tensor], shape: Sequence[int]
) -> tuple[Float[Tensor, "steps dim"], Float[Tensor, "steps dim"]]:
    """The scale and offset of a model's own decoding, read off its answers."""
    offset, one, other = (decode(torch.full((1, *shape), x))[0].float().cpu() for x in (0.0, 1.0, -2.5))
    if not torch.allclose(
        other, offset - 2.5 * (one - offset), rtol=1e-3, atol=1e-4 * (1 + float(offset.abs().max()))
    ):
        raise ValueError("The checkpoint does not decode its actions by a scale and an offset, as we expect.")
    return one - offset, offset
