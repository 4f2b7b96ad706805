"""MCP itself: ``ClientSession`` and its transports. The only code that imports the SDK."""

from . import operations
from .connection import Connection, Listener
from .endpoint import Endpoint
from .link import NotSent

__all__ = ["Connection", "Endpoint", "Listener", "NotSent", "operations"]
