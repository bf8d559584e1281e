"""``torch.compile``, with CUDA graphs on a GPU, around functions that run a teacher."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from copy import copy
from itertools import count
from threading import current_thread
from types import FunctionType
from typing import Any, ClassVar

import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from gar_gym.teachers.observations import Batch
from gar_gym.teachers.teacher import Teacher
from gar_gym.teachers.watch import Watch
from gar_wrappers.nests import leaves, map_leaves

_NUMBERS = count()
# torch keeps its CUDA graphs by thread, and a server's calls come from many.
_CUDA_THREAD_NAME = "gar-cuda-graphs"
_CUDA_THREAD = ThreadPoolExecutor(1, _CUDA_THREAD_NAME)


class Graph:
    """A function of tensors, compiled at its first call on each kind of device."""

    OPTIONS: ClassVar[dict[str, Any]] = {"cuda": {"triton.cudagraphs": True}}

    def __init__(self, function: Callable[..., Any], teacher: Teacher) -> None:
        self._function, self._teacher = function, teacher
        self._compiled: dict[str, Callable[..., Any]] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # it is part of a larger graph
            return self._function(*args, **kwargs)
        if self._teacher.device.type != "cuda" or current_thread().name.startswith(_CUDA_THREAD_NAME):
            return self._run(*args, **kwargs)
        run = torch.set_grad_enabled(torch.is_grad_enabled())(self._run)
        return _CUDA_THREAD.submit(copy_context().run, run, *args, **kwargs).result()

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        device = self._teacher.device
        if device.type not in self._compiled:
            # torch counts compilations, and remembers shapes, by function. So each graph gets its own.
            call = FunctionType(_call.__code__.replace(co_name=f"graph_{next(_NUMBERS)}"), globals())
            self._compiled[device.type] = torch.compile(call, options=self.OPTIONS.get(device.type))
        if device.type != "cuda":
            return self._compiled[device.type](self._function, args, kwargs)
        # A CUDA graph takes no inputs from the host, and its next run writes over its outputs.
        args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to(device), (args, kwargs))
        torch.compiler.cudagraph_mark_step_begin()
        return tree_map_only(Tensor, Tensor.clone, self._compiled["cuda"](self._function, args, kwargs))


class WholeGraph(Graph):
    """A function of a batch without text. Encoder, passes and readouts become one graph.

    On a CPU it is one call into C++, with the weights packed in, and with what depends only on the fixed
    noise and time worked out beforehand. So it refuses to run once the teacher, or ``modules``, have changed.
    """

    OPTIONS: ClassVar[dict[str, Any]] = {
        **Graph.OPTIONS,
        # Waking a second thread costs more than it saves on fewer elements than this.
        "cpu": {"cpp_wrapper": True, "size_asserts": False, "cpp.min_chunk_size": 16384},
    }

    def __init__(self, function: Callable[..., Any], teacher: Teacher, modules: Sequence[nn.Module]) -> None:
        super().__init__(function, teacher)
        self._modules = modules
        self._watches: dict[torch.device, Watch] = {}

    def _run(self, batch: Batch, *args: Any, **kwargs: Any) -> Any:
        import torch._inductor.config  # slow to import

        teacher = self._teacher
        if (watch := self._watches.get(device := teacher.device)) is None:
            self._compiled.clear()
            self._watches = {device: teacher.watch(*self._modules)}
        elif not watch.seems_quiet():
            raise ValueError("The weights have changed since this policy was compiled. Call compile() again.")
        with teacher.frozen(), teacher.tap.listening():
            teacher.unchecked.clear()
            config = torch._inductor.config  # tracing reads it, so no option of compile can carry it
            usual, config.freezing = config.freezing, device.type == "cpu"
            try:
                result = super()._run(map_leaves(torch.from_numpy, batch), *args, **kwargs)
            finally:
                config.freezing = usual
            if all(math.isfinite(total.item()) for total in teacher.unchecked):
                return result
        return self._function(batch, *args, **kwargs)  # which names the fault


class Backend:
    """How a policy runs its pure functions. This one runs them as they are."""

    def of_batch[F: Callable[..., Any]](self, function: F, reads_readouts: bool = True) -> F:
        """For a method that takes a batch, and runs the teacher."""
        return function

    def of_tensors[F: Callable[..., Any]](self, function: F) -> F:
        """For a method that takes what the teacher's pass gave."""
        return function


class WholeGraphs(Backend):
    def __init__(self, teacher: Teacher, readouts: Sequence[nn.Module]) -> None:
        self._teacher, self._readouts, self._graphs = teacher, readouts, dict[Any, Any]()

    def of_batch[F: Callable[..., Any]](self, function: F, reads_readouts: bool = True) -> F:
        if function not in self._graphs:
            modules = self._readouts if reads_readouts else ()
            self._graphs[function] = WholeGraph(function, self._teacher, modules)
        return self._graphs[function]


class PartGraphs(Backend):
    """The network is one graph, in ``teacher``, and the readouts are another."""

    def __init__(self, teacher: Teacher) -> None:
        self.teacher, self._graphs = copy(teacher), dict[Any, Any]()
        self.teacher.network = Graph(teacher.network, teacher)

    def of_tensors[F: Callable[..., Any]](self, function: F) -> F:
        if function not in self._graphs:
            self._graphs[function] = Graph(function, self.teacher)
        return self._graphs[function]


def compiles_whole(teacher: Teacher, samples: bool) -> bool:
    """A graph would be made anew for each string, so an encoder that reads text stays outside."""
    reads_text = any(isinstance(space, spaces.Text) for space in leaves(teacher.observation_space))
    return teacher.encoder_compiles and not reads_text and (teacher.sampler.unrolls or not samples)


def _call(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)
