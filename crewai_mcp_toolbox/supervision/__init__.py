"""Keeps servers up: states, respawn policies, health checks, replicas, and the fleet of a client's servers."""

from .active import ActiveConnection
from .fleet import Fleet
from .server import MOST_CALLS, Server, Unsent
from .supervisor import Supervisor

__all__ = ["MOST_CALLS", "ActiveConnection", "Fleet", "Server", "Supervisor", "Unsent"]
