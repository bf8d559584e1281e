"""Any PyTorch generative policy, as a teacher."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import partial
from typing import Any, Self

import gymnasium as gym
import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from gar_gym.teachers.features import FeatureTap
from gar_gym.teachers.frozen import Freezer
from gar_gym.teachers.inspection import Inspection, reachable_modules
from gar_gym.teachers.observations import Batch, batch_size, readers, take, to_tensors
from gar_gym.teachers.samplers import Network, Sampler
from gar_gym.teachers.units import executed_offset, per_coordinate
from gar_gym.teachers.watch import Watch
from gar_wrappers.history import History
from gar_wrappers.layout import ActionLayout, whole_number

# Made-up observations may well overflow, and one that does should not fail its batch.
ALLOWS_NAN = ContextVar("allows_nan", default=False)


class Teacher:
    """A frozen policy: ``action = offset + scale * x``, where ``sampler`` makes ``x`` from noise.

    ``x`` is said to be in *teacher units*, and the action in *environment units*. ``FlowTeacher`` and
    ``DiffusionTeacher`` bring their own samplers.

    Args:
        model: The module that holds the weights. Its weights, mode and hooks are left as they are, and so
            are those of any other module that the functions use.
        encode: A batch of observations (a tensor, or a dict of tensors and lists of strings) to the
            condition: a tensor, or a nest of tensors, with a leading batch axis.
        network: ``(condition, x [B, horizon, noise_dim], t [B])`` to an output shaped like ``x``.
        sampler: What calls ``network``.
        projection: The module whose input is the features, normally the last linear layer.
        observation_space: The plain environment's space. It gives keys and shapes; bounds are not enforced.
        layout: The shape of a chunk, and its commands.
        scale: A number, ``[dim]`` or ``[horizon, dim]``. Zero makes a coordinate constant.
        offset: The same, or for delta actions a function from observations to ``[B, dim]`` or
            ``[B, horizon, dim]``.
        noise_dim: The width of ``x``, where it is padded beyond ``layout.dim``.
        feature_axes: The order of Batch, Token and Feature axes at ``projection``. By default ``"BFT"``
            if that starts with a ``Conv1d``, else ``"BTF"``. The last ``horizon`` tokens are the actions'.
            An input ``[B, F]`` serves every position.
        history: ``History(frames, stride)``, if ``encode`` takes stacked frames ``[B, frames, ...]``.
        decode: ``(x, observations)`` to ``[B, horizon, dim]``, for decoding that is not affine. It runs
            before ``scale`` and ``offset``, and the Gaussian is fitted to its output.
        dtype: The type of the floats that ``encode`` and ``network`` receive; by default the model's.
        reference: ``(observations, noise [B, horizon, noise_dim])`` to ``[B, horizon, dim]`` in environment
            units: your own sampler, which ``verify`` compares with this one. The draws that it makes
            on the way, from torch's normal distribution, are answered with the sampler's.
    """

    NETWORK = "network"  # as its constructor calls it
    FUNCTIONS = "encode", "network", "offset", "decode"
    _SETTINGS = "model", "tap", "scale", "sampler", "layout", "history", "reference"
    # Tensors outside the model that its preprocessing depends on, and whether it runs under autocast.
    statistics: Sequence[Tensor] = ()
    autocasts = False
    _own_noise_shape: tuple[int, int] | None = None
    # The name and options that open it again, if it was opened by name.
    origin: dict[str, Any] | None = None
    # What another process receives in its place, as ``__reduce__`` gives it.
    stand_in: Callable[[Teacher], tuple[Any, ...]] | None = None
    # Whether ``reference`` takes several observations at once, and whether ``encode`` can be compiled.
    own_takes_batches = encoder_compiles = True

    def __init__(
        self,
        model: nn.Module,
        *,
        encode: Callable[[Any], Any],
        network: Callable[[Any, Tensor, Tensor], Tensor],
        sampler: Sampler,
        projection: nn.Module,
        observation_space: gym.Space,
        layout: ActionLayout,
        scale: Any = 1.0,
        offset: Any = 0.0,
        noise_dim: int | None = None,
        feature_axes: str | None = None,
        history: History | tuple[int, int] | None = None,
        decode: Callable[[Tensor, Any], Tensor] | None = None,
        dtype: torch.dtype | None = None,
        reference: Callable[[Any, Tensor], Any] | None = None,
    ) -> None:
        for name, value, kind in (
            ("model", model, nn.Module),
            ("projection", projection, nn.Module),
            ("layout", layout, ActionLayout),
            ("sampler", sampler, Sampler),
        ):
            if not isinstance(value, kind):
                raise TypeError(f"{name} must be an instance of {kind.__name__}, got {type(value).__name__}.")
        for name, function in (
            ("encode", encode),
            (self.NETWORK, network),
            ("decode", decode),
            ("reference", reference),
        ):
            if not callable(function) and (function is not None or name in ("encode", self.NETWORK)):
                raise TypeError(f"{name} must be a function, got {type(function).__name__}.")
        for name in ("passes", "draws"):
            whole_number(f"The sampler's {name}", getattr(sampler, name, None))
        try:
            json.dumps(sampler.identity())
        except TypeError as error:
            raise TypeError(f"The sampler's identity() must be JSON: {error}.") from error
        if not len(sampler.probe_times) or not all(0 <= time < 1 for time in sampler.probe_times):
            raise ValueError(f"The sampler's probe_times must lie in [0, 1), got {sampler.probe_times}.")
        self.model, self.layout, self.tap = model, layout, FeatureTap(projection, feature_axes, layout)
        self.encode, self.network, self.decode, self.reference = encode, network, decode, reference
        self.sampler = sampler
        width = layout.dim if noise_dim is None else noise_dim
        self.x_shape = (layout.horizon, whole_number("noise_dim", width, 1 if decode else layout.dim))
        self.history = History(*history) if isinstance(history, tuple | list) else history
        self.observation_space = observation_space
        self.frame_reader, self.reader = readers(observation_space, self.history)
        self.scale = per_coordinate("scale", scale, layout)
        self.offset = offset if callable(offset) else per_coordinate("offset", offset, layout)
        self._dtype = dtype
        self.inspection: Inspection | None = None
        self.freezer = Freezer(reachable_modules(self))
        self.unchecked: list[Tensor] = []  # sums that a compiled graph leaves for its caller to check
        # Parameters first: a buffer of statistics may well be float64 in a float32 model.
        self._weight_home = next(
            (
                (tensors, name)
                for kind in ("_parameters", "_buffers")
                for tensors in (getattr(module, kind) for module in model.modules())
                for name, tensor in tensors.items()
                if tensor is not None and tensor.is_floating_point()
            ),
            None,
        )

    def __deepcopy__(self, memo: dict) -> Teacher:
        """Copies of a policy share their teacher: its functions cannot follow a copied model."""
        return self

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.stand_in(self) if self.stand_in else super().__reduce_ex__(protocol)

    def placement(self) -> tuple[torch.device, torch.dtype]:
        """Where the model is now, and the type of its floats."""
        if self._weight_home is None:
            return self.scale.device, self._dtype or torch.float32
        tensors, name = self._weight_home
        weight = tensors[name]
        return weight.device, self._dtype or weight.dtype

    @property
    def device(self) -> torch.device:
        """Where the model is now."""
        return self.placement()[0]

    @property
    def is_precise(self) -> bool:
        """Whether it computes in float32 or better throughout."""
        sizes = (weight.dtype.itemsize for weight in self.model.parameters() if weight.is_floating_point())
        is_coarse = self.autocasts or (self.inspection is not None and self.inspection.is_coarse)
        return not is_coarse and self.placement()[1].itemsize >= 4 and all(size >= 4 for size in sizes)

    @property
    def noise_shape(self) -> tuple[int, ...]:
        """The noise of one sample: shaped like ``x``, after an axis of draws if the sampler takes several."""
        return self.x_shape if (draws := self.sampler.draws) == 1 else (draws, *self.x_shape)

    @property
    def own_noise_shape(self) -> tuple[int, int]:
        """The noise that ``reference`` starts from, of which ours is the first steps."""
        return self._own_noise_shape or self.x_shape

    @property
    def default_rows(self) -> int:
        """How many chunks one call of ``network`` takes, unless the user says otherwise."""
        return 4096 if self.device.type == "cuda" else 256

    @property
    def max_draws(self) -> int | None:
        """The most draws of one context in one call of ``network``, if there is a limit."""
        return None

    def to(self, device: str | torch.device) -> Self:
        """Move the model, and the other modules that it uses, in place as ``nn.Module.to`` does."""
        for module in self._used_modules():
            module.to(torch.device(device))
        self.scale = self.scale.to(device)
        return self

    def frozen(self) -> AbstractContextManager[None]:
        """Evaluation mode without gradients, leaving no trace on the model."""
        return self.freezer.frozen()

    def watch(self, *others: nn.Module) -> Watch:
        """A cheap way to ask, later, whether it or these other modules may have changed."""
        return Watch([*self._used_modules(), *others], self, (*self.FUNCTIONS, *self._SETTINGS))

    def _used_modules(self) -> list[nn.Module]:
        return self.inspection.used if self.inspection else self.freezer.roots

    def probe(
        self,
        batch: Batch,
        noise: Float[Tensor, "horizon noise_dim"],
        time: float = 0.0,
        condition: Any = None,
    ) -> tuple[Float[Tensor, "batch execute features"], Float[Tensor, "batch execute dim"]]:
        """One pass, ``time`` of the way from noise: features, and its prediction in teacher units."""
        device, dtype = self.placement()
        x = noise.to(device, torch.float32).expand(batch_size(batch), -1, -1).clone()
        with self.frozen():
            if condition is None:
                condition = self.encode(to_tensors(batch, device, dtype))
            network = partial(self._query, condition, dtype)
            features, end = self.tap.during(lambda: self.sampler.predict(network, x, time))
            return features, self.executed(end, batch)

    def passes(
        self,
        batch: Batch,
        starts: Float[Tensor, "batch draws passes horizon noise_dim"],
        times: Sequence[float],
        condition: Any = None,
        max_rows: int | None = None,
    ) -> tuple[Float[Tensor, "batch draws execute features"], Float[Tensor, "batch draws execute ends"]]:
        """A pass at each of ``times``, whose features and predictions are laid side by side.

        Each begins from its own noise in ``starts``, plus the due share of the last prediction.
        """

        def run(network: Network, starts: Tensor, rows: np.ndarray | None) -> Tensor:
            features, ends, end = [], [], None
            for x, time in zip(starts.unbind(1), times, strict=True):
                x = x if end is None else x.add(end, alpha=self.sampler.signal_weight(time))
                heard, end = self.tap.during(partial(self.sampler.predict, network, x, time))
                features.append(heard)
                ends.append(self.executed(end, batch, rows))
            return torch.cat([*features, *ends], -1)

        both, ends = self._in_blocks(run, batch, starts, condition, max_rows), len(times) * self.layout.dim
        return both[..., :-ends], both[..., -ends:]

    def condition(self, batch: Batch) -> Any:
        """Encode a batch, to share between ``probe`` and ``sample``."""
        device, dtype = self.placement()
        with self.frozen():
            return self.encode(to_tensors(batch, device, dtype))

    def sample(
        self,
        batch: Batch,
        noise: Float[Tensor, "batch draws *noise_shape"],
        condition: Any = None,
        max_rows: int | None = None,
    ) -> Float[Tensor, "batch draws execute dim"]:
        """Turn each noise draw into a chunk in teacher units, at most ``max_rows`` at a time."""

        def integrate(network: Network, noise: Tensor, rows: np.ndarray | None) -> Tensor:
            x = self.sampler.sample(network, noise.reshape(len(noise), self.sampler.draws, *self.x_shape))
            return self.executed(_shaped(x, (len(noise), *self.x_shape), "The sampler"), batch, rows)

        return self._in_blocks(integrate, batch, noise, condition, max_rows)

    def field(
        self,
        batch: Batch,
        x: Float[Tensor, "batch draws horizon noise_dim"],
        time: float,
        condition: Any = None,
    ) -> Float[Tensor, "batch draws horizon noise_dim"]:
        """Which way one pass points, ``time`` of the way from noise. For a flow, that is its velocity."""

        def query(network: Network, x: Tensor, _: Any) -> Tensor:
            return self._finite(self.sampler.field(network, x, time), self.NETWORK)

        return self._in_blocks(query, batch, x, condition, self.default_rows)

    def _in_blocks(
        self, compute: Callable[..., Tensor], batch: Batch, x: Tensor, condition: Any, max_rows: int | None
    ) -> Tensor:
        """Each call of ``compute`` takes contexts with equally many draws, one context after another."""
        device, dtype = self.placement()
        contexts, draws = x.shape[:2]
        x = x.to(device, torch.float32, copy=True)  # a sampler may edit it in place
        max_rows = max_rows or contexts * draws
        width = math.ceil(draws / math.ceil(draws / min(max_rows, self.max_draws or draws)))
        bands = []
        with self.frozen():
            if condition is None:
                condition = self.encode(to_tensors(batch, device, dtype))
            if draws == 1 and contexts <= max_rows:  # as in every decision
                return compute(partial(self._query, condition, dtype), x[:, 0], None)[:, None]
            for top in range(0, contexts, max_rows // width):
                blocks = []
                for block in x[top : top + max_rows // width].split(width, dim=1):
                    rows = np.arange(top, top + len(block)).repeat(block.shape[1])
                    shared = self.select(condition, torch.from_numpy(rows).to(device), contexts)
                    result = compute(partial(self._query, shared, dtype), block.flatten(0, 1), rows)
                    blocks.append(result.unflatten(0, block.shape[:2]))
                bands.append(torch.cat(blocks, dim=1))
        return torch.cat(bands)

    def select(self, condition: Any, rows: Int[Tensor, " rows"], contexts: int) -> Any:
        """The condition of each row, given its context's index. Override it to share without copying."""

        def pick(tensor: Any) -> Any:
            if not isinstance(tensor, Tensor):
                if any(isinstance(part, Tensor) for part in getattr(tensor, "__dict__", {}).values()):
                    raise TypeError(
                        f"encode must return tensors, or dicts of them, not {type(tensor).__name__}."
                    )
                return tensor
            if tensor.ndim == 0 or len(tensor) != contexts:
                raise ValueError(
                    f"Each tensor that encode returns needs a leading batch axis: got shape "
                    f"{tuple(tensor.shape)} for {contexts} observations."
                )
            return tensor[rows.to(tensor.device)]

        return tree_map(pick, condition)

    def units(
        self, batch: Batch
    ) -> tuple[Float[Tensor, "execute dim"], Float[Tensor, "#batch #execute dim"]]:
        """The ``scale`` and ``offset`` that take this batch's chunks to environment units."""
        device = self.device
        if self.scale.device != device:
            self.scale = self.scale.to(device)
        if isinstance(self.offset, Tensor):
            if self.offset.device != device:
                self.offset = self.offset.to(device)
            return self.scale, self.offset[None]
        # Always float32: a position rounded to bfloat16 would move every action.
        with self.frozen():
            offset = torch.as_tensor(
                self.offset(to_tensors(self._for_decoding(batch), device, torch.float32))
            )
        offset = executed_offset(offset, batch_size(batch), self.layout)
        return self.scale, self._finite(offset.detach().to(device, torch.float32), "offset")

    def _query(self, condition: Any, dtype: torch.dtype, x: Tensor, time: float) -> Tensor:
        """The network as a sampler sees it: in float32, with one time for all rows."""
        times = x.new_full(x.shape[:1], time, dtype=torch.long if self.sampler.integer_times else dtype)
        given = x.to(dtype, copy=True, memory_format=torch.contiguous_format)  # some models edit it in place
        output = _shaped(self.network(condition, given, times), x.shape, self.NETWORK)
        return output if output.dtype is torch.float32 else output.float()

    def _for_decoding(self, batch: Batch) -> Batch:
        """What ``offset`` and ``decode`` read, and so what is copied for them."""
        return batch

    def executed(self, x: Tensor, batch: Batch, rows: np.ndarray | None = None) -> Tensor:
        """The executed part of finished ``x``, in teacher units. ``rows`` gives each one's context."""
        execute, dim = self.layout.shape
        if self.decode is not None:
            batch = self._for_decoding(batch)
            batch = batch if rows is None else take(batch, rows)
            count, x = len(x), self.decode(x, to_tensors(batch, x.device, torch.float32)).float()
            if x.ndim != 3 or len(x) != count or x.shape[1] < execute or x.shape[2] < dim:
                expected = (count, self.layout.horizon, dim)
                raise ValueError(f"decode returned shape {tuple(x.shape)}; expected {expected}.")
        x = x.narrow(1, self.layout.executed_steps(x.shape[1]).start, execute)
        source = self.NETWORK if self.decode is None else f"{self.NETWORK} or decode"
        return self._finite(x if x.shape[2] == dim else x[..., :dim], source)

    def _finite(self, tensor: Tensor, source: str) -> Tensor:
        if torch.compiler.is_dynamo_compiling():
            self.unchecked.append(tensor.sum())
        elif not math.isfinite(tensor.sum().item()) and not ALLOWS_NAN.get():
            raise ValueError(f"The teacher's {source} returned NaN or infinity for finite observations.")
        return tensor


def _shaped(output: Any, shape: Sequence[int], source: str) -> Tensor:
    if not isinstance(output, Tensor) or output.shape != shape:
        found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise ValueError(f"{source} must return a tensor shaped like x, {tuple(shape)}; got {found}.")
    return output


def require_teacher(teacher: Any) -> None:
    if not isinstance(teacher, Teacher):
        raise TypeError(
            f"teacher must be a FlowTeacher, a DiffusionTeacher or a Teacher, got {type(teacher).__name__}."
        )
