"""Keeping our work, and a teacher's, off torch's global generator, which other threads may be using."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_TAKE_A_GENERATOR = {
    *(getattr(torch, name) for name in ("rand", "randn", "randint", "randperm", "normal")),
    *(getattr(owner, name) for owner in (torch, Tensor) for name in ("bernoulli", "multinomial")),
    *(getattr(Tensor, f"{name}_") for name in ("bernoulli", "exponential", "normal", "random", "uniform")),
}
_FILLED_BY = {torch.rand_like: Tensor.uniform_, torch.randn_like: Tensor.normal_}

_REDIRECTS: ContextVar[dict[str, Callable[..., Any]]] = ContextVar("redirects")
_ORIGINALS: dict[str, Callable[..., Any]] = {}
_USERS, _USERS_LOCK = Counter[str](), threading.Lock()


class PrivateGenerator(TorchFunctionMode):
    """Within it, this thread's draws come from a generator of its own. ``used`` says whether any did."""

    def __init__(self, seed: int = 0) -> None:
        super().__init__()
        self._seed, self._generators, self.used = seed, dict[torch.device, torch.Generator](), False

    def manual_seed(self, seed: int) -> torch.Generator:
        self._seed, self._generators = int(seed), {}
        return self._generator(torch.device("cpu"))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _FILLED_BY and "generator" not in kwargs:
            func, args, kwargs = _FILLED_BY[func], (torch.empty_like(*args, **kwargs),), {}
        if kwargs.get("generator") is None and (func in _TAKE_A_GENERATOR or "generator" in kwargs):
            given = (each.device for each in (*args, *kwargs.values()) if isinstance(each, Tensor))
            device = torch.empty(0, device=kwargs.get("device") or next(given, None)).device
            if device.type != "meta":
                kwargs = {**kwargs, "generator": self._generator(device)}
        return func(*args, **kwargs)

    def _generator(self, device: torch.device) -> torch.Generator:
        self.used = True
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(self._seed)
        return self._generators[device]


class GivenNoise(PrivateGenerator):
    """It makes normal draws from these arrays, in turn. ``count`` says how many draws it met.

    Draws of another size, and those after the last array, come from its own generator.
    """

    def __init__(self, arrays: Sequence[Tensor] = ()) -> None:
        super().__init__()
        self._arrays, self.count = arrays, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        if func not in (torch.randn, torch.randn_like, torch.normal, Tensor.normal_):
            return result
        if self.count < len(self._arrays):
            if result.numel() != self._arrays[self.count].numel():
                return result
            result.copy_(self._arrays[self.count].reshape(result.shape))
            if func in (torch.normal, Tensor.normal_):
                given = dict(zip(("mean", "std"), args[func is Tensor.normal_ :], strict=False)) | (
                    kwargs or {}
                )
                result.mul_(given.get("std", 1)).add_(given.get("mean", 0))
        self.count += 1
        return result


@contextmanager
def isolated(generator: PrivateGenerator) -> Iterator[None]:
    """For other people's code, which may call ``torch.manual_seed`` too."""
    with redirected(manual_seed=generator.manual_seed), generator:
        yield


@contextmanager
def redirected(**replacements: Callable[..., Any]) -> Iterator[None]:
    """Replace these functions of ``torch`` for this thread. Every other thread still gets torch's own."""
    with _USERS_LOCK:
        for name in replacements:
            if not _USERS[name]:
                original = _ORIGINALS[name] = getattr(torch, name)
                setattr(torch, name, partial(_dispatch, name, original))
        _USERS.update(list(replacements))
    token = _REDIRECTS.set({**_REDIRECTS.get({}), **replacements})
    try:
        yield
    finally:
        _REDIRECTS.reset(token)
        with _USERS_LOCK:
            _USERS.subtract(list(replacements))
            for name in (name for name in replacements if not _USERS[name]):
                setattr(torch, name, _ORIGINALS.pop(name))


def own_function(name: str) -> Callable[..., Any]:
    """Torch's own, even while it is redirected."""
    with _USERS_LOCK:
        return _ORIGINALS.get(name) or getattr(torch, name)


def _dispatch(name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return _REDIRECTS.get({}).get(name, original)(*args, **kwargs)
