"""What the callbacks receive: events for ``on_event``, and questions for ``approve`` and ``on_elicit``."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from typing_extensions import Self

from .results import Growable, ToolSpec


@dataclass(frozen=True, kw_only=True)
class Event:
    server: str
    replica: int = 0


@dataclass(frozen=True, kw_only=True)
class ServerStarted(Event):
    """Ready after ``start()`` or ``restart()``."""

    pid: int | None


@dataclass(frozen=True, kw_only=True)
class ServerLost(Event):
    reason: str


@dataclass(frozen=True, kw_only=True)
class ServerRespawned(Event):
    """Ready again after a loss."""

    pid: int | None


@dataclass(frozen=True, kw_only=True)
class ServerGaveUp(Event):
    """It failed to start, or its respawn budget is spent."""

    reason: str


@dataclass(frozen=True, kw_only=True)
class ServerStopped(Event):
    pass


@dataclass(frozen=True, kw_only=True)
class ToolsChanged(Event):
    added: tuple[str, ...]
    removed: tuple[str, ...]
    changed: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class LockMismatch(Event):
    """A tool differs from the lock file, and is withheld. ``tool`` is ``None`` for the server's instructions."""

    tool: str | None
    reason: str


@dataclass(frozen=True, kw_only=True)
class Progress(Event):
    tool: str
    progress: float
    total: float | None
    message: str | None


@dataclass(frozen=True, kw_only=True)
class ServerLog(Event):
    """A log message that the server sent through the protocol."""

    level: str
    logger: str | None
    data: Any = field(hash=False)


@dataclass(frozen=True, kw_only=True)
class CallFinished(Event):
    """One attempt at a call has ended, or was refused.

    ``error`` is the name of the exception's class, or ``None`` for a success. ``id`` is the ``ToolCall``'s, and
    ``sent`` says whether it may have reached a server. ``server`` is empty for a tool that no one server has.
    """

    tool: str
    duration: float
    error: str | None
    id: str = ""
    sent: bool = True


@dataclass(frozen=True)
class ToolCall(Growable):
    """A call on its way, as ``approve`` and middleware see it.

    ``headers`` and ``meta`` go with this request alone. ``timeout`` is in seconds, or ``None`` for the config's.
    ``agent`` and ``task`` are CrewAI's objects, or ``None`` outside a crew.
    """

    tool: ToolSpec
    arguments: dict[str, Any] = field(repr=False, hash=False)
    id: str = field(default="", compare=False)
    headers: dict[str, str] = field(default_factory=dict, repr=False, hash=False)
    meta: dict[str, Any] = field(default_factory=dict, repr=False, hash=False)
    timeout: float | None = None
    agent: Any = field(default=None, repr=False, compare=False)
    task: Any = field(default=None, repr=False, compare=False)

    def replace(self, **changes: Any) -> Self:
        """A copy with other ``arguments``, ``headers``, ``meta`` or ``timeout``. Each is replaced whole.

        Raises:
            TypeError: A name is not one of the fields.
        """
        return dataclasses.replace(self, **changes)


@dataclass(frozen=True)
class Elicitation:
    """A server's question. ``on_elicit`` returns a dict that fits ``schema``, or ``None`` to decline."""

    server: str
    message: str
    schema: dict[str, Any] = field(hash=False)


@dataclass(frozen=True, kw_only=True)
class AttemptBegan(Event):
    """Internal: a launch or a connection has begun. ``on_event`` does not get it."""

    is_respawn: bool


@dataclass(frozen=True, kw_only=True)
class AttemptFailed(Event):
    """Internal, as ``AttemptBegan`` is."""

    reason: str


@dataclass(frozen=True, kw_only=True)
class ServerNotified(Event):
    """Internal: the server says that its prompts or resources have changed."""

    method: str
    params: dict[str, Any] = field(hash=False)
