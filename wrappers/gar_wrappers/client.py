"""A policy that ``gar serve`` runs elsewhere."""

from __future__ import annotations

import math
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np

from gar_wrappers import wire
from gar_wrappers.chunks import chunk_env
from gar_wrappers.extras import import_extra
from gar_wrappers.history import History
from gar_wrappers.identity import differences
from gar_wrappers.layout import ActionLayout

PATIENCE = 30


class RemotePolicy:
    """``act``, ``log_prob``, ``distribution`` and ``wrap``, as on the server's policy, in NumPy.

    Args:
        url: Such as ``ws://localhost:8000``.
        api_key: By default the variable ``GAR_API_KEY``.
        timeout: Seconds to wait for a server that shows no sign of working. One that is still computing, as
            when it compiles, gets ``PATIENCE`` times as long.
    """

    def __init__(self, url: str, api_key: str | None = None, timeout: float = 60.0) -> None:
        if not timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds, got {timeout}.")
        self.timeout = timeout
        self.url, self._key = url, api_key or os.environ.get(wire.KEY_VARIABLE)
        self._lock = threading.Lock()
        self._socket: Any = None
        self._about = self._connect()
        self.layout = ActionLayout.from_dict(self._about["layout"])
        self.history = self._about["history"] and History(**self._about["history"])
        self.observation_keys: list[str] | None = self._about["keys"]

    def act(self, observation: Any, deterministic: bool = False, seed: Any = None) -> np.ndarray:
        """A chunk ``[execute, dim]``, or a batch of them.

        ``seed`` is one for the call, or one for each row.
        """
        return self._call(observation, deterministic=bool(deterministic), seed=seed)["actions"].copy()

    def log_prob(self, observation: Any, chunk: Any) -> np.ndarray:
        """The log density, in nats, of a chunk ``[execute, dim]`` or of one for each row."""
        return self._call(observation, method="log_prob", chunk=np.asarray(chunk))["log_prob"].copy()

    def distribution(self, observation: Any, covariance: bool = False) -> dict[str, np.ndarray]:
        """``mean``, ``variance`` and ``mode`` ``[execute, dim]``, and ``entropy``.

        With ``covariance``, also that of the motion ``[execute, dim, execute, dim]``, zero at commands.
        """
        reply = self._call(observation, method="distribution", covariance=bool(covariance))
        return {key: part.copy() for key, part in reply.items() if isinstance(part, np.ndarray)}

    @property
    def wrapper(self) -> Callable[[Any], Any]:
        """``wrap`` as a function that holds no connection, to send to worker processes."""
        return partial(chunk_env, layout=self.layout, history=self.history)

    def wrap(self, env: Any) -> Any:
        """Make a plain environment take chunks and supply history."""
        return self.wrapper(env)

    def identity(self) -> dict[str, Any]:
        """The served policy's, wherever it is served."""
        return self._about["identity"]

    def close(self) -> None:
        """Hang up. A later call connects again."""
        connection, self._socket = self._socket, None
        if connection is not None:
            with self._watchdog.waiting(2):
                connection.close()

    def __enter__(self) -> RemotePolicy:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _connect(self) -> dict[str, Any]:
        websockets = import_extra("websockets", "serve", "Calling a served policy")
        from websockets.sync.client import connect

        headers = {wire.HEARTBEAT_HEADER: "1"} | (
            {"Authorization": f"Api-Key {self._key}"} if self._key else {}
        )
        try:
            # No pings: a simulator can hold the interpreter for longer than they would wait.
            self._socket = connect(
                self.url,
                compression=None,
                max_size=None,
                additional_headers=headers,
                proxy=None,
                ping_interval=None,
                open_timeout=min(self.timeout, 10),
                close_timeout=1,
            ).__enter__()  # websockets wants a `with`, but the connection lasts until `close`
            self._watchdog = _Watchdog(self._socket.socket)
            with self._watchdog.waiting(self.timeout):
                greeting = wire.unpack(self._socket.recv())
        except websockets.InvalidStatus as error:
            raise ConnectionError(
                f"{self.url} refused: {bytes(error.response.body or b'').decode(errors='replace')}"
            ) from error
        except (OSError, websockets.WebSocketException) as error:
            self.close()
            raise ConnectionError(
                f"No policy answers at {self.url} ({error}). Start one with `gar serve`."
            ) from error
        if not isinstance(greeting, dict) or wire.EXTENSION not in greeting:
            self.close()
            raise ValueError(f"The server at {self.url} does not describe its policy, as `gar serve` does.")
        return greeting[wire.EXTENSION]

    def _call(self, observation: Any, **request: Any) -> dict[str, Any]:
        from websockets import ConnectionClosed

        keys = self.observation_keys
        if isinstance(observation, Mapping):
            parts = {key: observation[key] for key in keys or observation if key in observation}
        else:
            parts = {"state": observation}
        message = wire.pack({**parts, wire.EXTENSION: request})
        with self._lock:
            if self._socket is None and differences(self.identity(), self._connect()["identity"]):
                self.close()
                raise ConnectionError(f"The server at {self.url} now serves another policy.")
            reply = None
            try:
                reply = self._exchange(message)
            except ConnectionClosed as error:
                if self._watchdog.has_fired:
                    raise ConnectionError(
                        f"The server at {self.url} has stalled: it gave no answer within the timeout of "
                        f"{self.timeout:g} s. If it is only slow, raise timeout=, or --timeout."
                    ) from error
                raise ConnectionError(f"The connection to {self.url} ended: {error}") from error
            finally:
                # The server hangs up after an error; and after Ctrl-C its answer would go to the next call.
                if not isinstance(reply, bytes):
                    self.close()
        if isinstance(reply, str):
            raise ValueError(f"{self.url}: {reply}")
        return wire.unpack(reply)

    def _exchange(self, message: bytes) -> bytes | str:
        from websockets import ConnectionClosed

        last = time.monotonic() + PATIENCE * self.timeout
        # If the server has hung up, its refusal may be waiting to be read.
        with self._watchdog.waiting(self.timeout), suppress(ConnectionClosed):
            self._socket.send(message)
        while True:
            with self._watchdog.waiting(min(self.timeout, last - time.monotonic())):
                if (reply := self._socket.recv()) != wire.HEARTBEAT:
                    return reply


class _Watchdog:
    """Shuts a socket that is waited on for too long. That ends a blocked send too, which has no timeout."""

    def __init__(self, watched: socket.socket) -> None:
        self.has_fired, self._deadline = False, math.inf
        threading.Thread(target=self._watch, args=(watched,), daemon=True).start()

    @contextmanager
    def waiting(self, seconds: float) -> Iterator[None]:
        self._deadline = time.monotonic() + seconds
        try:
            yield
        finally:
            self._deadline = math.inf

    def _watch(self, watched: socket.socket) -> None:
        while watched.fileno() >= 0 and time.monotonic() < self._deadline:
            time.sleep(0.1)
        self.has_fired = watched.fileno() >= 0
        with suppress(OSError):
            watched.shutdown(socket.SHUT_RDWR)
