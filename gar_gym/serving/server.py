"""The websocket server, and whom it lets in."""

from __future__ import annotations

import hmac
import ipaddress
import logging
import os
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from http import HTTPStatus
from typing import Any

from gymnasium import spaces

from gar_gym.policies.base import BasePolicy, require_actor
from gar_gym.serving.batching import Batcher
from gar_gym.serving.requests import read_request
from gar_wrappers import wire
from gar_wrappers.extras import import_extra
from gar_wrappers.layout import whole_number

MAX_MESSAGE_BYTES = 64 * 2**20
_HEARTBEAT_SECONDS, _LEAST_LOAD = 0.5, 0.1
_log = logging.getLogger(__name__)


class PolicyServer:
    """Listens from the start. ``serve_forever`` answers in this thread, and ``with`` in another.

    Args:
        host: Any address but loopback needs a key.
        port: 0 picks a free one.
        api_key: What clients must send; by default the variable ``GAR_API_KEY``.
        origins: The web pages that may connect, such as ``"http://localhost:3000"``. By default none may.
        max_batch: The most observations in one pass, and so in one request.

    Attributes:
        url: Where it listens.
    """

    def __init__(
        self,
        policy: BasePolicy,
        host: str = "127.0.0.1",
        port: int = 8000,
        *,
        api_key: str | None = None,
        origins: Sequence[str] = (),
        max_batch: int = 64,
    ) -> None:
        import_extra("websockets", "serve", "Serving a policy")
        from websockets.sync.server import serve

        require_actor(policy)
        self._key = api_key or os.environ.get(wire.KEY_VARIABLE)
        family, address = listening_address(host, port, self._key)
        self._policy, self._batcher = policy, Batcher(policy, whole_number("max_batch", max_batch))
        space, history = policy.observation_space, policy.history
        about = {
            # A client needs no start, and those of 0.2 know none.
            "layout": {key: part for key, part in asdict(policy.layout).items() if key != "start"},
            "history": history and asdict(history),
            "keys": list(space) if isinstance(space, spaces.Dict) else None,
            "identity": policy.identity(),
        }
        self._greeting = wire.pack({wire.EXTENSION: about})
        self._clients: set[Any] = set()
        self._server = serve(
            self._converse,
            sock=socket.create_server(address, family=family),
            origins=[None, *([origins] if isinstance(origins, str) else origins)],  # type: ignore[list-item]
            process_request=self._admit,
            compression=None,
            max_size=MAX_MESSAGE_BYTES,
            max_queue=2,
            ping_timeout=600,  # a client's simulator can hold its interpreter for long
        )
        name, port = self._server.socket.getsockname()[:2]
        self.url = f"ws://[{name}]:{port}" if ":" in name else f"ws://{name}:{port}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def serve_forever(self) -> None:
        """Answer clients until ``close``."""
        while not self._batcher.stopped.is_set():
            self.serve_once()

    def serve_once(self) -> bool:
        """Run one pass for the clients that are waiting. False if none came in a short while."""
        return self._batcher.work()

    def close(self) -> None:
        """Stop listening, and hang up on every client."""
        self._batcher.stopped.set()
        self._server.shutdown()
        for connection in list(self._clients):
            connection.close(1001)

    def __enter__(self) -> PolicyServer:
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _admit(self, connection: Any, request: Any) -> Any:
        if request.path == "/healthz":
            return connection.respond(HTTPStatus.OK, "OK\n")
        given = ",".join(request.headers.get_all("Authorization")).encode(errors="surrogateescape")
        if self._key and not hmac.compare_digest(given, f"Api-Key {self._key}".encode()):
            return connection.respond(
                HTTPStatus.UNAUTHORIZED, f"This server needs its key, in {wire.KEY_VARIABLE}.\n"
            )
        return None

    def _converse(self, connection: Any) -> None:
        from websockets import ConnectionClosed

        self._clients.add(connection)
        with suppress(ConnectionClosed):
            connection.send(self._greeting)
            timing: dict[str, float] = {}
            wants_heartbeats = wire.HEARTBEAT_HEADER in connection.request.headers
            for message in connection:
                start = time.perf_counter()
                try:
                    request = read_request(message, self._policy.reader)
                    reply = self._batcher.answer(request, *[_Heartbeat(connection)] * wants_heartbeats)
                except Exception as error:
                    # As openpi does: the cause as text, and then the end. The traceback stays here.
                    _log.warning(
                        "A request failed: %s", error, exc_info=not isinstance(error, ValueError | TypeError)
                    )
                    connection.send(f"{type(error).__name__}: {error!s:.2000}")
                    connection.close(1011, "See the last message.")
                    break
                timing["infer_ms"] = 1000 * (time.perf_counter() - start)
                connection.send(wire.pack({**reply, "server_timing": timing}))
                timing["prev_total_ms"] = 1000 * (time.perf_counter() - start)
        self._clients.discard(connection)


class _Heartbeat:
    """Tells a waiting client that this process is still computing. A stalled one uses no processor time."""

    def __init__(self, connection: Any) -> None:
        self._connection, self._checked, self._used = connection, time.monotonic(), sum(os.times()[:4])

    def __call__(self) -> None:
        if (now := time.monotonic()) - self._checked >= _HEARTBEAT_SECONDS:
            if (used := sum(os.times()[:4])) - self._used > _LEAST_LOAD * (now - self._checked):
                self._connection.send(wire.HEARTBEAT)
            self._checked, self._used = now, used


def listening_address(host: str, port: int, key: str | None) -> tuple[socket.AddressFamily, Any]:
    """The very address to bind, which without a key must be loopback."""
    if whole_number("port", port, minimum=0) > 65535:
        raise ValueError(f"A port is at most 65535, got {port}.")
    try:
        found = socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        raise ValueError(f"The host {host!r} is not known: {error}") from error
    family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    if not key and not ipaddress.ip_address(address[0]).is_loopback:
        raise ValueError(
            f"Other machines could reach {host or '0.0.0.0'}, so it needs a key: set {wire.KEY_VARIABLE}, "
            "here and for the clients."
        )
    return family, address
