"""Catching the features on their way into the final projection."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from gar_gym.teachers.frozen import overridden
from gar_wrappers.layout import ActionLayout


class FeatureTap:
    """Reads the input of ``projection``, whose Batch, Token and Feature axes are in the order ``axes``."""

    def __init__(self, projection: nn.Module, axes: str | None, layout: ActionLayout) -> None:
        layers = [module for module in projection.modules() if isinstance(module, nn.Linear | nn.Conv1d)]
        self.axes = axes or ("BFT" if layers and isinstance(layers[0], nn.Conv1d) else "BTF")
        if sorted(self.axes) != sorted("BTF"):
            raise ValueError(f"feature_axes must be an order of B, T and F, got {axes!r}.")
        self.projection, self._layout = projection, layout
        self._heard: Any = None

    def listening(self) -> AbstractContextManager[None]:
        """``during`` enters it by itself, except within a compiled graph."""
        if self.projection.forward == self._record:
            return nullcontext()
        self._forward = self.projection.forward
        return overridden({self.projection: self._record})

    def during(self, step: Callable[[], Tensor]) -> tuple[Float[Tensor, "batch execute features"], Tensor]:
        """Run ``step``, and return the executed positions' features and its result."""
        self._heard = None
        if is_dynamo_compiling():
            result = step()
        else:
            with self.listening():
                result = step()
        heard, self._heard = self._heard, None
        if heard is None:
            raise ValueError(
                f"The projection ({type(self.projection).__name__}) never ran during velocity(). Pass the "
                "module that velocity() calls last, as module(features) rather than through its weights."
            )
        # On a GPU they may lie in a CUDA graph's memory, which its next run writes over.
        return self._arrange(heard, len(result)).to(torch.float32, copy=heard.is_cuda), result

    def _record(self, *args: Any, **kwargs: Any) -> Any:
        self._heard = args[0] if args else next(iter(kwargs.values()))
        return self._forward(*args, **kwargs)

    def _arrange(self, given: Tensor, count: int) -> Tensor:
        features, horizon, execute = given, self._layout.horizon, self._layout.execute
        if given.ndim == 2 and len(given) == count:
            return given[:, None].expand(-1, execute, -1)
        if given.ndim == 2 and len(given) == count * horizon:
            features = given.reshape(count, horizon, -1)
        elif given.ndim == 3 and self.axes != "BTF":
            features = given.permute([self.axes.index(axis) for axis in "BTF"])
        if features.ndim != 3 or len(features) != count or features.shape[1] < horizon:
            raise ValueError(
                f"The projection's input has shape {tuple(given.shape)}, which as {self.axes} is not "
                f"{count} rows of at least {horizon} tokens. Check projection and feature_axes."
            )
        return features.narrow(1, -horizon, execute)
