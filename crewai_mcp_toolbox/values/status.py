"""What ``status()`` reports."""

from dataclasses import dataclass
from enum import Enum


class ServerState(str, Enum):
    """docs/guarantees.md has the diagram. An ``IDLE`` server is stopped on purpose, and a call sets it ``WAKING``."""

    STOPPED = "STOPPED"
    STARTING = "STARTING"
    READY = "READY"
    RESTARTING = "RESTARTING"
    FAILED = "FAILED"
    IDLE = "IDLE"
    WAKING = "WAKING"

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True)
class ServerStatus:
    """A snapshot of one process or connection. Counts run from the client's start."""

    name: str
    state: ServerState
    replica: int = 0
    pid: int | None = None
    transport: str | None = None
    protocol_version: str | None = None
    uptime: float | None = None
    startup_time: float | None = None
    respawns: int = 0
    last_error: str | None = None
    stderr_tail: str = ""
    junk_lines: int = 0
    calls: int = 0
    failed_calls: int = 0
    in_flight: int = 0
    memory_bytes: int | None = None
    server_name: str | None = None  # as the server reports it, whereas ``name`` is the user's
    server_version: str | None = None
