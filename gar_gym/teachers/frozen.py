"""Running a user's model without leaving a trace on it, or on the process."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from gar_gym.randomness import PrivateGenerator, isolated

Forwards = Mapping[nn.Module, Callable[..., Any]]
_LOCKS: WeakKeyDictionary[nn.Module, threading.RLock] = WeakKeyDictionary()
_ACTIVE: ContextVar[Freezer | None] = ContextVar("active", default=None)


class Freezer:
    """Evaluation mode without gradients, for every module that a teacher can reach.

    Teachers that share a module take turns.

    Attributes:
        roots: The model, and the modules outside it.
        generator: What the teacher draws from and reseeds, in place of torch's; None once it is known to do
            neither, since standing in for torch's slows every operation.
        rewinds: Whether it reaches torch's generator by a way that cannot be diverted, so that putting the
            state back is all that is left.
    """

    def __init__(self, roots: Iterable[nn.Module]) -> None:
        self.generator: PrivateGenerator | None = PrivateGenerator()
        self.rewinds = False
        self._paused: list[nn.Module] = []
        self.cover(roots)

    def __reduce__(self) -> tuple[Any, ...]:
        return Freezer, (self.roots,)

    def cover(self, roots: Iterable[nn.Module]) -> None:
        """Freeze these from now on, with the children that they now have."""
        self.roots = list(dict.fromkeys(roots))
        self.modules = list(dict.fromkeys(module for root in self.roots for module in root.modules()))
        own = threading.RLock()
        self._locks = sorted({_LOCKS.setdefault(module, own) for module in self.modules}, key=id)
        if self.is_active:
            self._pause()

    @property
    def is_active(self) -> bool:
        """Whether this thread is within ``frozen``."""
        return _ACTIVE.get() is self

    @contextmanager
    def frozen(self) -> Iterator[None]:
        if is_dynamo_compiling() or self.is_active:  # whoever calls the graph has done it
            yield
            return
        with ExitStack() as stack:
            for lock in self._locks:
                stack.enter_context(lock)
            if self.generator is not None:
                stack.enter_context(isolated(self.generator))
            if self.rewinds:
                stack.callback(torch.set_rng_state, torch.get_rng_state())
            # Not inference mode: a tensor that the model cached under it would break later training.
            gradients, token = torch.is_grad_enabled(), _ACTIVE.set(self)
            try:
                torch.set_grad_enabled(False)
                self._pause()
                yield
            finally:
                _set_mode(self._paused, True)
                self._paused = []
                torch.set_grad_enabled(gradients)
                _ACTIVE.reset(token)

    def _pause(self) -> None:
        training = [module for module in self.modules if module.training]
        self._paused += training
        _set_mode(training, False)


@contextmanager
def overridden(forwards: Forwards) -> Iterator[None]:
    """Give these modules another ``forward`` while frozen. Unlike a passing hook, it can be compiled."""
    own = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        vars(module)["forward"] = partial(_if_frozen, forward, module.forward)
    try:
        yield
    finally:
        for module, earlier in own.items():
            if earlier is None:
                del vars(module)["forward"]
            else:
                vars(module)["forward"] = earlier


def _if_frozen(ours: Callable[..., Any], usual: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The user's own code may be running the same module, in another thread."""
    return (ours if is_dynamo_compiling() or _ACTIVE.get() else usual)(*args, **kwargs)


def _set_mode(modules: list[nn.Module], training: bool) -> None:
    """Flags, not ``train()``: that is slow, and some modules merge weights in it."""
    for module in modules:
        if "training" in vars(module):
            vars(module)["training"] = training
        else:  # TorchScript keeps its own
            module.training = training
