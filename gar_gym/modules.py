"""A module for code that runs at every decision."""

from __future__ import annotations

from typing import Any

from torch import nn


class LeanModule(nn.Module):
    """Keeps its buffers, parameters and children in ``__dict__`` once they have been read.

    ``nn.Module`` finds them through ``__getattr__``, which costs about as much as a small tensor operation.
    ``torch.func.functional_call`` swaps tensors behind this cache, so it does not work on these modules.
    """

    def __getattr__(self, name: str) -> Any:
        value = self.__dict__[name] = super().__getattr__(name)
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        self.__dict__.pop(name, None)
        super().__setattr__(name, value)

    def register_buffer(self, name: str, tensor: Any, persistent: bool = True) -> None:
        super().register_buffer(name, tensor, persistent)
        self.__dict__.pop(name, None)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)
        for name in (*self._buffers, *self._parameters):
            self.__dict__.pop(name, None)
        return self
