"""Running a user's model without leaving a trace on it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

Forwards = Mapping[nn.Module, Callable[..., Any]]
_LOCKS: WeakKeyDictionary[nn.Module, threading.RLock] = WeakKeyDictionary()


@contextmanager
def frozen(modules: list[nn.Module], device: torch.device) -> Iterator[None]:
    """Evaluation mode without gradients; modes and torch's random state are put back afterwards.

    ``modules`` is ``list(model.modules())``. Threads that share the model take turns.
    """
    if is_dynamo_compiling():  # whoever calls the graph has done it
        yield
        return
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


@contextmanager
def overridden(forwards: Forwards) -> Iterator[None]:
    """Give these modules another ``forward`` for a while. Unlike a passing hook, it can be compiled."""
    own = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, earlier in own.items():
            if earlier is None:
                del vars(module)["forward"]
            else:
                vars(module)["forward"] = earlier


def _set_mode(modules: list[nn.Module], training: bool) -> None:
    """Flags, not ``train()``: that is slow, and some modules merge weights in it."""
    for module in modules:
        if "training" in vars(module):
            vars(module)["training"] = training
        else:  # TorchScript keeps its own
            module.training = training
