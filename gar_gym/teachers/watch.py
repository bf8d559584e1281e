"""Noticing that weights or settings may have changed, at a cost that does not grow with the model."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Mapping
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

_GLANCE, _PEEKED_BYTES = 12, 64
# Where a value is kept, its name there, the value, and how often torch had seen it edited.
type _Slot = tuple[Mapping[str, Any], str, Any, int | None]


class Watch:
    """The modules' children and saved tensors, and the ``settings`` of an object, as they are now.

    It misses most edits through ``tensor.data``, and to a function's variables. A fingerprint does not.
    """

    def __init__(
        self, modules: Iterable[nn.Module] = (), owner: Any = None, settings: Iterable[str] = ()
    ) -> None:
        places: list[tuple[Any, str]] = [(vars(owner), name) for name in settings]
        for module in dict.fromkeys(each for root in modules for each in root.modules()):
            for kind in (module._parameters, module._buffers, module._modules):
                if isinstance(kind, dict):  # TorchScript makes a new tensor for each look
                    places += [
                        (kind, name) for name in kind if name not in module._non_persistent_buffers_set
                    ]
        slots = [(place, name, place[name], _edits(place[name])) for place, name in places]
        # Each share spans the whole model, so that training or loading shows at the first glance.
        shares = len(slots) // _GLANCE + 1
        self._shares, self._turn = [slots[first::shares] for first in range(shares)], count()
        # A fused optimiser counts no edits, so the first bytes of each weight are kept too.
        weights = [value for *_, value, _ in slots if type(value) is nn.Parameter and not value.is_meta]
        self._peeks = [(weight, _first_bytes(weight)) for weight in weights]
        self._likely_peeks = [peek for peek in self._peeks if peek[0].requires_grad] or self._peeks
        self._has_changed = False

    def __deepcopy__(self, memo: dict) -> Watch:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """In another process it has seen nothing."""
        return type(None), ()

    def is_quiet(self) -> bool:
        is_untouched = all(map(_unchanged, self._shares))
        return is_untouched and all(_first_bytes(weight) == earlier for weight, earlier in self._peeks)

    def seems_quiet(self) -> bool:
        """Look at one share and one weight, others each time. It takes microseconds, for any model."""
        turn = next(self._turn)
        if not _unchanged(self._shares[turn % len(self._shares)]):
            self._has_changed = True  # so that no later glance forgets it
        elif peeks := self._likely_peeks:
            weight, earlier = peeks[turn % len(peeks)]
            self._has_changed |= _first_bytes(weight) != earlier
        return not self._has_changed


def _unchanged(slots: list[_Slot]) -> bool:
    for place, name, value, edits in slots:
        if (edits is not None and value._version != edits) or place.get(name) is not value:
            return False
    return True


def _first_bytes(weight: Tensor) -> bytes:
    if weight.is_cpu and weight.is_contiguous() and (address := weight.data_ptr()):
        return ctypes.string_at(address, min(weight.nbytes, _PEEKED_BYTES))  # ten times quicker than torch
    first = weight.detach().reshape(-1)[: _PEEKED_BYTES // weight.itemsize]
    return first.cpu().contiguous().view(torch.uint8).numpy().tobytes()


def _edits(value: Any) -> int | None:
    return value._version if isinstance(value, Tensor) and not value.is_inference() else None
