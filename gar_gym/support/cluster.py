"""Spreading independent pieces of work over a Ray cluster."""

from __future__ import annotations

import os
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import cloudpickle
import torch

from gar_wrappers.extras import import_extra
from gar_wrappers.layout import whole_number

_MOST_DEATHS = 3


@dataclass(frozen=True)
class Cluster:
    """Where ``collect`` and ``evaluate`` send their shards.

    Args:
        address: ``"local"`` starts Ray on this machine, bound to loopback. ``"auto"`` or ``"HOST:PORT"``
            joins a running cluster. If the program has called ``ray.init``, that connection is used.
        workers: By default one for each GPU, or without any, for each CPU.
    """

    address: str = "local"
    workers: int | None = None

    def __post_init__(self) -> None:
        if self.workers is not None:
            whole_number("workers", self.workers)

    def map_unordered[Piece, Result](
        self, work: Callable[[Piece], Result], pieces: Iterable[Piece]
    ) -> Iterator[tuple[Piece, Result]]:
        """Yield each piece with its result, as they finish.

        A dead worker is replaced, and its piece redone.
        """
        if not (waiting := deque(pieces)):
            return
        with self._connected() as ray:
            has = ray.cluster_resources()
            count = min(self.workers or int(has.get("GPU") or has.get("CPU", 1)), len(waiting))
            shares = {f"num_{kind.lower()}s": _share(has.get(kind, 0), count) for kind in ("CPU", "GPU")}
            kind, packed = ray.remote(**shares)(_Worker), ray.put(cloudpickle.dumps(work))
            left, idle, busy, deaths = len(waiting), [], dict[Any, Any](), Counter[Any]()

            def hire() -> None:
                worker = kind.remote()  # it gets work only once it has a machine, and has loaded
                busy[worker.load.remote(packed)] = worker, None

            for _ in range(count):
                hire()
            while left:
                (done,), _ = ray.wait(list(busy))
                worker, piece = busy.pop(done)
                try:
                    result = ray.get(done)
                except ray.exceptions.RayTaskError as error:
                    raise error.cause from error
                except ray.exceptions.RayError as error:
                    deaths[piece] += 1
                    if deaths[piece] > _MOST_DEATHS * (count if piece is None else 1):
                        raise ChildProcessError(f"Workers keep dying. The last: {error}") from error
                    waiting.extendleft([piece] * (piece is not None))
                    hire()
                    piece = None
                else:
                    idle.append(worker)
                while idle and waiting:
                    worker, following = idle.pop(), waiting.popleft()
                    busy[worker.run.remote(following)] = worker, following
                if piece is not None:
                    left -= 1
                    yield piece, result

    @contextmanager
    def _connected(self) -> Iterator[Any]:
        if self.address == "local":  # anyone who reaches Ray's ports can run code; it reads this at import
            os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        ray = import_extra("ray", "ray", "Running on a cluster")
        if ray.is_initialized():
            yield ray
            return
        if self.address == "local" and ray.util.get_node_ip_address() not in ("127.0.0.1", "::1"):
            raise ValueError(
                "Ray was imported first, and would listen on the network. Call ray.init yourself."
            )
        # Even when it is turned off, the dashboard's process would ask cloud metadata services where it runs.
        with mock.patch("ray._private.node.Node.start_api_server"):
            connection = ray.init(self.address, logging_level="error", log_to_driver=False)
        with connection:
            yield ray


def on_own_gpu[Piece, Result](
    work: Callable[[Piece], Result], teachers: Iterable[Any]
) -> Callable[[Piece], Result]:
    """``work``, after moving these teachers to the worker's GPU if it has one."""
    movable = list(teachers)

    def moved(piece: Piece) -> Result:
        while movable and torch.cuda.is_available():
            movable.pop().to("cuda")
        return work(piece)

    return moved


class _Worker:
    def load(self, packed: bytes) -> None:
        self._work = cloudpickle.loads(packed)

    def run(self, piece: Any) -> Any:
        return self._work(piece)


def _share(total: float, workers: int) -> float:
    """One each, or a part of one where there are more workers than that."""
    return min(int(100 * total / workers) / 100, 1)
