"""Opening checkpoints without running their code, and without overlooking missing weights."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NoReturn
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode


class RemoteCodeError(ValueError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"This checkpoint would run code of its own ({what}). If you trust it, pass "
            "trust_remote_code=True, or --trust-remote-code."
        )


@contextmanager
def remote_code(trusted: bool) -> Iterator[None]:
    """Some loaders trust remote code unasked, so it is refused where transformers would import it."""

    def refuse(class_name: str, module_path: Any, **_: Any) -> NoReturn:
        raise RemoteCodeError(f"{class_name} in {Path(module_path).name}")

    with (
        nullcontext()
        if trusted
        else mock.patch("transformers.dynamic_module_utils.get_class_in_module", refuse)
    ):
        yield


def require_loaded(missing: Collection[str], unexpected: Collection[str] = ()) -> None:
    for names, fault in (
        (missing, "lacks {} of the model's weights"),
        (unexpected, "has {} weights too many"),
    ):
        # No policy reads the vocabulary's logits.
        if names := sorted(name for name in names if "lm_head" not in name):
            raise ValueError(f"The checkpoint {fault.format(len(names))}, such as {', '.join(names[:3])}.")


class Unrandomised(TorchDispatchMode):
    """For building a model whose weights will all be loaded: drawing billions of them takes minutes."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.ops.aten.normal_.default, torch.ops.aten.uniform_.default):
            return args[0].zero_()
        return func(*args, **(kwargs or {}))


def load_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Load every weight or raise. Of tied weights, a file holds only one."""
    try:
        result = model.load_state_dict(weights, strict=False)
    except RuntimeError as error:
        raise ValueError(f"The checkpoint's weights do not fit its configuration: {error!s:.600}") from error
    own = model.state_dict()
    loaded = {own[name].data_ptr() for name in weights.keys() & own.keys()}
    require_loaded(
        [name for name in result.missing_keys if own[name].data_ptr() not in loaded], result.unexpected_keys
    )


@contextmanager
def complete_loading() -> Iterator[None]:
    """Make transformers raise where it would fill missing weights with random ones."""
    from transformers import PreTrainedModel

    original = PreTrainedModel.from_pretrained.__func__

    def from_pretrained(cls: type, *args: Any, **kwargs: Any) -> nn.Module:
        model, report = original(cls, *args, **{**kwargs, "output_loading_info": True})
        require_loaded(report["missing_keys"])
        return model

    with mock.patch.object(PreTrainedModel, "from_pretrained", classmethod(from_pretrained)):
        yield
