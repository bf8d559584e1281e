"""Serving a policy over openpi's websocket protocol."""

from gar_gym.serving.server import PolicyServer

__all__ = ["PolicyServer"]
