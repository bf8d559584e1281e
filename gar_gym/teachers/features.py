"""Catching the features on their way into the final projection."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from gar_gym.teachers.frozen import Overrides
from gar_wrappers.layout import ActionLayout


class FeatureTap:
    """Reads the input of ``projection``, whose Batch, Token and Feature axes are in the order ``axes``.

    Under guidance the projection runs several times, or once on several copies of the batch. The features of
    each are then laid side by side, in order.

    Attributes:
        width: How many features each of those had, in the last step.
        folds: Whether the draws of one context may lie end to end, as the last tokens of one row.
    """

    folds = False

    def __init__(self, projection: nn.Module, axes: str | None, layout: ActionLayout) -> None:
        layers = [module for module in projection.modules() if isinstance(module, nn.Linear | nn.Conv1d)]
        self.axes = axes or ("BFT" if layers and isinstance(layers[0], nn.Conv1d) else "BTF")
        if sorted(self.axes) != sorted("BTF"):
            raise ValueError(f"feature_axes must be an order of B, T and F, got {axes!r}.")
        self.projection, self._layout, self.width = projection, layout, 0
        self._heard: tuple[Tensor, ...] = ()
        self._forward: Any = None
        self._recording = Overrides({projection: self._record})

    def listening(self) -> AbstractContextManager[None]:
        """``during`` enters it by itself, except within a compiled graph."""
        forward = self.projection.forward
        if isinstance(forward, partial) and self._record in forward.args:
            return nullcontext()
        self._forward = forward
        return self._recording

    def during(self, step: Callable[[], Tensor]) -> tuple[Float[Tensor, "batch execute features"], Tensor]:
        """Run ``step`` on a frozen teacher, and return the executed positions' features and its result."""
        self._heard = ()
        if is_dynamo_compiling():
            result = step()
        else:
            with self.listening():
                result = step()
        heard, self._heard = self._heard, ()
        if not heard:
            raise ValueError(
                f"The projection ({type(self.projection).__name__}) never ran in the network's pass. Pass "
                "the module that the network calls last, as module(features) rather than through its weights."
            )
        alike = heard if len(heard) == 1 else [each for each in heard if each.shape == heard[-1].shape]
        parts = [part for each in alike for part in self._arrange(each, result.shape[0])]
        if not is_dynamo_compiling():
            self.width = parts[-1].shape[-1]
        features = parts[0] if len(parts) == 1 else torch.cat(parts, -1)
        # On a GPU they may lie in a CUDA graph's memory, which its next run writes over.
        if features.is_cuda or features.dtype is not torch.float32:
            features = features.to(torch.float32, copy=True)
        return features, result

    def _record(self, *args: Any, **kwargs: Any) -> Any:
        self._heard += (args[0] if args else next(iter(kwargs.values())),)
        return self._forward(*args, **kwargs)

    def _arrange(self, given: Tensor, count: int) -> tuple[Tensor, ...]:
        """For each copy of the batch."""
        features, horizon, execute = given, self._layout.horizon, self._layout.execute
        if self.folds and len(given) < count:
            features = given[:, -(count // len(given)) * horizon :].reshape(count, horizon, -1)
        elif given.ndim == 2 and len(given) != count and len(given) % (count * horizon) == 0:
            features = given.reshape(-1, horizon, given.shape[1])
        elif given.ndim == 2:
            features = given[:, None].expand(-1, horizon, -1)
        elif given.ndim == 3 and self.axes != "BTF":
            features = given.permute([self.axes.index(axis) for axis in "BTF"])
        if features.ndim != 3 or features.shape[0] % count or features.shape[1] < horizon:
            raise ValueError(
                f"The projection's input has shape {tuple(given.shape)}, which as {self.axes} is not "
                f"{count} rows of at least {horizon} tokens. Check projection and feature_axes."
            )
        features = features.narrow(1, self._layout.start - horizon, execute)
        return (features,) if features.shape[0] == count else features.split(count)
