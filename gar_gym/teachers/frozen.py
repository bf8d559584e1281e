"""Running a user's model without leaving a trace on it."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import torch
from torch import nn

_LOCKS: WeakKeyDictionary[nn.Module, threading.RLock] = WeakKeyDictionary()


@contextmanager
def frozen(modules: list[nn.Module], device: torch.device) -> Iterator[None]:
    """Evaluation mode without gradients; modes and torch's random state are put back afterwards.

    ``modules`` is ``list(model.modules())``. Threads that share the model take turns.
    """
    with _LOCKS.get(modules[0]) or _LOCKS.setdefault(modules[0], threading.RLock()):
        generators = [torch.default_generator]
        if device.type == "cuda":
            generators.append(torch.cuda.default_generators[device.index])
        states = [generator.get_state() for generator in generators]
        training = [module for module in modules if module.training]
        _set_mode(training, False)
        # Not inference mode: a tensor that the model cached under it would break later training.
        gradients = torch.is_grad_enabled()
        torch.set_grad_enabled(False)
        try:
            yield
        finally:
            torch.set_grad_enabled(gradients)
            _set_mode(training, True)
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)


def _set_mode(modules: list[nn.Module], training: bool) -> None:
    """Flags, not ``train()``: that is slow, and some modules merge weights in it."""
    for module in modules:
        if "training" in vars(module):
            vars(module)["training"] = training
        else:  # TorchScript keeps its own
            module.training = training
