"""Running a user's model without leaving a trace on it, or on the process."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from gar_gym.support.randomness import PrivateGenerator, isolated

type Forwards = Mapping[nn.Module, Callable[..., Any]]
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
        self._entered: list[tuple[Any, ...]] = []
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

    def frozen(self) -> AbstractContextManager[None]:
        # Whoever calls a compiled graph has done it.
        return nullcontext() if is_dynamo_compiling() or _ACTIVE.get() is self else self

    # Written out, as generators and exit stacks cost a small teacher several per cent of a call.
    def __enter__(self) -> None:
        locks = self._locks
        for number, lock in enumerate(locks):
            try:
                lock.acquire()
            except BaseException:  # Ctrl-C, while another thread has it
                _release(locks[:number])
                raise
        self._entered.append(
            (locks, torch.is_grad_enabled(), _ACTIVE.set(self), self._off_torchs_generator())
        )
        # Not inference mode: a tensor that the model cached under it would break later training.
        torch._C._set_grad_enabled(False)
        self._pause()

    def __exit__(self, *_: object) -> None:
        locks, gradients, token, diversion = self._entered.pop()
        if not self._entered:
            _set_mode(self._paused, True)
            self._paused = []
        torch._C._set_grad_enabled(gradients)
        _ACTIVE.reset(token)
        if diversion:
            diversion.close()
        _release(locks)

    def _off_torchs_generator(self) -> ExitStack | None:
        if self.generator is None and not self.rewinds:
            return None
        diversion = ExitStack()
        if self.rewinds:
            diversion.callback(torch.set_rng_state, torch.get_rng_state())
        if self.generator is not None:
            diversion.enter_context(isolated(self.generator))
        return diversion

    def _pause(self) -> None:
        training = [module for module in self.modules if module.training]
        self._paused += training
        _set_mode(training, False)


class Overrides:
    """Within it, and while frozen, these modules have another ``forward``. Unlike a hook, it can be compiled.

    Keep it between calls: a compiled graph holds only while it meets the very same functions.
    """

    def __init__(self, forwards: Forwards) -> None:
        self._forwards = forwards
        self._switches: dict[nn.Module, partial[Any]] = {}
        self._entered: list[list[tuple[dict[str, Any], Any]]] = []

    def __enter__(self) -> None:
        self._entered.append([(vars(module), vars(module).get("forward")) for module in self._forwards])
        for module, forward in self._forwards.items():
            if module not in self._switches or self._switches[module].args[1] != module.forward:
                self._switches[module] = partial(_if_frozen, forward, module.forward)
            vars(module)["forward"] = self._switches[module]

    def __exit__(self, *_: object) -> None:
        for attributes, earlier in self._entered.pop():
            if earlier is None:
                del attributes["forward"]
            else:
                attributes["forward"] = earlier


def _release(locks: list[threading.RLock]) -> None:
    for lock in locks:
        lock.release()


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
