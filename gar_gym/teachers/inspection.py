"""Finding out what a teacher's functions touch: which modules, which precision, and torch's generator."""

from __future__ import annotations

import threading
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from gar_gym.support.randomness import PrivateGenerator
from gar_gym.teachers.frozen import Freezer
from gar_gym.teachers.observations import Batch
from gar_gym.teachers.watch import Watch
from gar_wrappers.contents import reachable

if TYPE_CHECKING:
    from gar_gym.teachers.teacher import Teacher

_CASTS = Tensor.to, Tensor.type, Tensor.long, Tensor.int


@dataclass
class Inspection:
    """What one pass of a teacher showed.

    Attributes:
        used: The model, and the modules outside it that ran or whose weights were read.
        arithmetic: The kind of device, and whether the caller had turned autocast on.
        is_coarse: Whether anything was computed in less than float32.
        indexes_by_floats: Whether a float was made an integer, and so may have served as an index.
        is_verified: Whether the teacher has since passed ``verify``.
    """

    used: list[nn.Module]
    arithmetic: tuple[str, bool]
    watch: Watch | None
    is_coarse: bool
    indexes_by_floats: bool
    is_verified: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process looks for itself."""
        return type(None), ()

    def holds(self, teacher: Teacher) -> bool:
        return self.arithmetic == arithmetic(teacher) and self.watch is not None and self.watch.is_quiet()


def arithmetic(teacher: Teacher) -> tuple[str, bool]:
    return teacher.device.type, torch._C._is_any_autocast_enabled()


def reachable_modules(teacher: Teacher) -> list[nn.Module]:
    """The model, and every other module that the teacher's functions or attributes can reach."""
    roots = {"teacher": teacher, **{name: getattr(teacher, name) for name in teacher.FUNCTIONS}}
    found = reachable(roots, lambda each: issubclass(type(each), nn.Module | Freezer | Inspection))
    return [teacher.model, *(each for _, each in found if issubclass(type(each), nn.Module))]


def inspect(teacher: Teacher, batch: Batch) -> Inspection:
    """Run one pass, unless the last inspection still holds. Refuse a teacher that edits its own buffers."""
    last, freezer = teacher.inspection, teacher.freezer
    if last and last.holds(teacher):
        return last
    ran, buffers, operations = set[nn.Module](), dict[Tensor, tuple[str, Tensor]](), _Operations()

    def remember(root: nn.Module) -> None:
        saved = root.state_dict(keep_vars=True)
        buffers.update({part: (name, part.clone()) for name, part in root.named_buffers() if name in saved})

    def meet(module: nn.Module, _: Any) -> None:
        """Before it runs: a module may be reached in ways that reading the code does not show."""
        if not torch.compiler.is_dynamo_compiling() and freezer.is_active and module not in ran:
            ran.add(module)
            if module not in known:
                freezer.cover([*freezer.roots, module])
                known.update(module.modules())
                remember(module)

    freezer.cover(reachable_modules(teacher))
    known, generator = set(freezer.modules), PrivateGenerator()
    freezer.generator = generator
    with teacher.frozen():
        state = torch.get_rng_state()
        for root in freezer.roots:
            remember(root)
        with ExitStack() as stack:
            stack.callback(_restore, buffers)
            stack.enter_context(nn.modules.module.register_module_forward_pre_hook(meet))
            with operations:
                teacher.probe(batch, torch.zeros(teacher.x_shape, dtype=torch.float32))
                teacher.units(batch)
        # Beside another thread, a change of state may be that thread's own.
        if threading.active_count() == 1 and not torch.equal(state, torch.get_rng_state()):
            freezer.rewinds = True
            torch.set_rng_state(state)
    freezer.generator = generator if generator.used else None
    owners = {id(getattr(getattr(teacher, name), "__self__", None)) for name in teacher.FUNCTIONS}
    used = [
        root
        for root in freezer.roots
        if root is teacher.model
        or id(root) in owners
        or not ran.isdisjoint(root.modules())
        or not operations.read.isdisjoint(map(id, (*root.parameters(), *root.buffers())))
    ]
    teacher.inspection = Inspection(
        used, arithmetic(teacher), None, operations.is_coarse, operations.indexes_by_floats
    )
    teacher.inspection.watch = teacher.watch()
    return teacher.inspection


class ChangesItselfError(ValueError):
    pass


def _restore(buffers: dict[Tensor, tuple[str, Tensor]]) -> None:
    edited = {
        part: (name, earlier)
        for part, (name, earlier) in buffers.items()
        if part.shape == earlier.shape and not torch.equal(part.nan_to_num(), earlier.nan_to_num())
    }
    for part, (_, earlier) in edited.items():
        part.copy_(earlier)
    if edited:
        raise ChangesItselfError(
            f"The teacher changes its own {', '.join(name for name, _ in edited.values())} when it runs, "
            "even in evaluation mode, so it is no fixed policy. They were put back. Turn that update off."
        )


class _Operations(TorchFunctionMode):
    def __init__(self) -> None:
        self.is_coarse = self.indexes_by_floats = False
        self.read: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and not torch.compiler.is_dynamo_compiling():
            self.read.update(map(id, tree_leaves((args, kwargs))))
            is_float = result.is_floating_point()
            self.is_coarse |= (is_float and result.dtype.itemsize < 4) or "quantized" in str(func)
            self.indexes_by_floats |= func in _CASTS and args[0].is_floating_point() and not is_float
        return result
