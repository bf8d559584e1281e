"""Noticing that weights or settings may have changed, without reading a single weight."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import count
from typing import Any

from torch import Tensor, nn

_GLANCE = 32
# Where a value is kept, its name there, the value, and how often torch had seen it edited.
_Slot = tuple[Mapping[str, Any], str, Any, int | None]


class Watch:
    """The modules' children and saved tensors, and the ``settings`` of an object, as they are now.

    It misses edits through ``tensor.data``, and to a function's variables. A fingerprint does not.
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

    def __deepcopy__(self, memo: dict) -> Watch:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """In another process it has seen nothing."""
        return type(None), ()

    def is_quiet(self) -> bool:
        return all(map(_unchanged, self._shares))

    def seems_quiet(self) -> bool:
        """Look at one share, another each time. It takes microseconds, however large the model is."""
        if not _unchanged(share := self._shares[next(self._turn) % len(self._shares)]):
            self._shares = [share]  # so that no later glance forgets it
            return False
        return True


def _unchanged(slots: list[_Slot]) -> bool:
    for place, name, value, edits in slots:
        if (edits is not None and value._version != edits) or place.get(name) is not value:
            return False
    return True


def _edits(value: Any) -> int | None:
    return value._version if isinstance(value, Tensor) and not value.is_inference() else None
