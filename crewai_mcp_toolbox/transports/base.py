"""What a connection and its transport know of each other."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager
from contextvars import Context, copy_context
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from ..exceptions import MCPConnectionError, MCPToolError
from ..helpers.redaction import Secret
from ..process import Child
from ..runtime.deadline import Deadline
from .wire import Wire

TOOLS_CHANGED = {"jsonrpc": "2.0", "method": "notifications/tools/list_changed"}
"""Dispatch it to have the tools listed again."""


class NotSent(Exception):
    """The request provably never ran, so the next connection may take it. ``error`` is for when none does."""

    def __init__(self, error: MCPConnectionError) -> None:
        super().__init__(str(error))
        self.error = error


class Relay(Protocol):
    """Takes what a server says about a call to the front's client that made it. It is called on the worker."""

    client: object  # the same for all calls of one client

    def on_question(self, key: str, params: dict[str, Any]) -> Future[dict[str, Any]]:
        """``key`` is the name that the question has in revision 2026-07-28."""

    def on_log(self, params: dict[str, Any]) -> None: ...


@dataclass(slots=True, eq=False)
class Exchange:
    """One request, from the moment that it is made until it ends."""

    deadline: Deadline
    label: str
    background: bool = False  # a probe or a subscription, which no caller waits for
    is_write: bool = False  # the next write must not overlap it, even after it was given up
    headers: Mapping[str, str] | None = None  # for this request alone, on top of the connection's
    stateless: bool = False  # it is made in revision 2026-07-28, outside any session
    on_progress: Callable[[dict[str, Any]], None] | None = None
    context: Context = field(default_factory=copy_context)  # of whoever asked
    sent: bool = False  # set by the transport, from the moment that any of it may have left the client
    ended: bool = False  # it was answered, failed or given up
    id: int = -1
    error: BaseException | None = None
    timer: Any = None
    begun: bool = False  # an earlier request of the same call has run, so the call is never "not sent"
    cut: bool = False  # its HTTP response ended before the reply
    task_id: str | None = None  # of the server's task that it waits for
    on_give_up: Callable[[], None] | None = None
    secrets: tuple[Secret, ...] = ()  # what its headers held, to be masked in its answer
    remark: str = ""  # what may explain a timeout
    relay: Relay | None = None

    def another(self, **changes: Any) -> "Exchange":
        """A further request for the same caller, within the same deadline."""
        return replace(self, sent=False, ended=False, cut=False, id=-1, error=None, timer=None, **changes)


class Receiver(Protocol):
    """The connection, as its transport sees it."""

    name: str
    pending: dict[int, Exchange]
    wire: Wire

    def receive(self, data: bytes, origin: Exchange | None = None) -> None:
        """``origin`` is the request whose response carried it, where the transport can tell."""

    def dispatch(self, message: object, origin: Exchange | None = None) -> bool: ...
    def dispatch_own(self, notification: dict[str, Any]) -> None: ...
    def fail(self, request_id: object, error: MCPToolError | NotSent) -> None: ...
    def too_large(self) -> MCPConnectionError: ...
    def lose(self, reason: str, *, drain: bool = False) -> None: ...
    def deadlines_paused(self) -> AbstractContextManager[object]: ...


class Transport(ABC):
    kind: str
    child: Child | None = None
    has_session = False  # the server keeps a session for this connection, which may expire
    recognized = False  # the server has shown that it speaks this transport, whatever fails later
    last_status: int | None = None  # of the latest HTTP response to a request that somebody waits for

    @abstractmethod
    async def open(self) -> None:
        """Whether or not this succeeds, ``close`` must follow."""

    @abstractmethod
    def send(self, message: dict[str, Any], exchange: Exchange | None = None) -> None:
        """Never waits. A failure comes back through the receiver."""

    def send_about(self, message: dict[str, Any], origin: Exchange) -> None:
        """Send a message that belongs to a request, such as its cancellation, with that request's credentials."""
        self.send(message)

    @abstractmethod
    async def close(self, *, gently: bool) -> None:
        """Ends within about ``shutdown_timeout``."""

    async def begin_session(self, version: str) -> None:
        """The handshake is done, and its last notification must arrive before any other request."""
        return None

    def finish(self, request_id: int, *, answered: bool) -> None:
        """Forget a request. One that is not yet marked ``sent`` must never be sent."""
        return None

    def cut_off(self) -> Collection[int]:
        """Stop sending for good. Returns the pending requests that provably never reached the server."""
        return ()
