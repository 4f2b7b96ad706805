"""Tells CrewAI's event bus of connections and calls, so that its console and tracing show them.

An event costs as much CPU as the call itself, so none is made unless somebody listens. Outside a kickoff CrewAI's own
console does not count, or it would print a panel for each event into a program that has asked for none.
"""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import Context, copy_context
from dataclasses import dataclass
from datetime import datetime, timedelta
from time import monotonic
from typing import Any

from crewai.events import crewai_event_bus
from crewai.events.event_context import get_current_parent_id
from crewai.events.types import mcp_events as crewai

from ... import exceptions
from ...core.readers import Subscriber
from ...core.source import Request
from ...helpers.log import log
from ...helpers.redaction import Redactor, safe_url
from ...helpers.text import encodable, shorten
from ...schema.values import is_small
from ...settings import Program, ServerSpec
from ...values.events import AttemptBegan, AttemptFailed, Event, ServerRespawned, ServerStarted, ServerStopped
from ...values.results import ToolResult
from ...view import MCPView
from ..base import ServerEvents, subscriber
from .gates import ToolUse
from .private import after_fork, is_heard

_MOST_SHOWN = 4000  # characters of a result, so that an event costs the same whatever its size
_MOST_MASKED = 4 * _MOST_SHOWN  # more, so that the cut leaves no half of a secret
_TOO_LARGE = "(too large to show)"
_OF_CONNECTIONS = (
    crewai.MCPConnectionStartedEvent,
    crewai.MCPConnectionCompletedEvent,
    crewai.MCPConnectionFailedEvent,
)
_OF_CALLS = (
    crewai.MCPToolExecutionStartedEvent,
    crewai.MCPToolExecutionCompletedEvent,
    crewai.MCPToolExecutionFailedEvent,
)
_ERROR_TYPES: dict[type[BaseException], str] = {
    exceptions.MCPTimeoutError: "timeout",
    exceptions.MCPToolInputError: "validation",
    exceptions.MCPToolDeniedError: "denied",
    exceptions.MCPToolExecutionError: "tool_error",
    exceptions.MCPConnectionError: "connection_error",
    exceptions.MCPProcessError: "connection_error",
}


def announce(view: MCPView) -> "Announcer":
    """From now on, for the whole client. Asking again changes nothing."""
    gateway = view.__gateway__()
    announcer = subscriber(gateway, Announcer)
    subscriber(gateway, ServerEvents).pass_on(announcer.connection_event)
    return announcer


@dataclass
class _Connecting:
    began: datetime
    is_reconnect: bool
    context: Context  # CrewAI pairs a start with its end through context variables


class Announcer(Subscriber):
    def __init__(self) -> None:
        self._opener: Context | None = None
        self._in_kickoff = False  # the latest call was made in one
        self._connecting: dict[tuple[str, int], _Connecting] = {}
        self._calls: dict[str, tuple[dict[str, Any], Context]] = {}  # by id, the fields of both its events

    @contextmanager
    def opening(self) -> Iterator[None]:
        """Connections that begin meanwhile belong to the caller's trace."""
        self._opener = copy_context()
        try:
            yield
        finally:
            self._opener = None  # it may hold a crew

    def connection_event(self, spec: ServerSpec, event: Event, at: datetime) -> None:
        if not isinstance(event, AttemptBegan | AttemptFailed | ServerStarted | ServerRespawned | ServerStopped):
            return
        key = (event.server, event.replica)
        if (attempt := self._connecting.pop(key, None)) is not None:
            self._emit(attempt.context, _connection_ended(spec, attempt, event, at))
        if not isinstance(event, AttemptBegan):
            return
        context = (self._opener or copy_context()).copy()
        if self._in_kickoff or context.run(get_current_parent_id) or is_heard(_OF_CONNECTIONS, in_kickoff=False):
            attempt = self._connecting[key] = _Connecting(at, event.is_respawn, context)
            limit = spec.config.worker_startup_timeout
            started = crewai.MCPConnectionStartedEvent(
                **_server(spec), is_reconnect=event.is_respawn, connect_timeout=math.ceil(limit)
            )
            self._emit(attempt.context, started)

    def call_began(self, request: Request) -> None:
        self._in_kickoff = get_current_parent_id() is not None
        settings = request.call.settings
        if not isinstance(settings, ServerSpec) or not is_heard(_OF_CALLS, in_kickoff=self._in_kickoff):
            return
        mask = _redactor(request)
        shown = {
            name: mask.within(value) if is_small(value) else _TOO_LARGE for name, value in request.arguments.items()
        }
        fields = {**_server(settings), "tool_name": request.tool.listed.name, "tool_args": shown}
        _, context = self._calls[request.call.id] = (fields, copy_context())
        self._emit(context, crewai.MCPToolExecutionStartedEvent(**fields))

    def call_ended(self, request: Request, outcome: ToolResult | BaseException) -> None:
        if request.call.id not in self._calls:
            return
        (fields, context), mask = self._calls.pop(request.call.id), _redactor(request)
        now, seconds = datetime.now(), monotonic() - request.call.deadline.began
        fields["started_at"] = now - timedelta(seconds=seconds)
        kind: Callable[..., crewai.MCPEvent]
        if isinstance(outcome, ToolResult):
            kind, key, text = crewai.MCPToolExecutionCompletedEvent, "result", outcome.text
            fields.update(completed_at=now, execution_duration_ms=seconds * 1000)
        else:
            ours = isinstance(outcome, exceptions.MCPToolError)  # any other's text could hold anything
            kind, key, text = (
                crewai.MCPToolExecutionFailedEvent,
                "error",
                str(outcome) if ours else type(outcome).__name__,
            )
            error_type = next((name for cls, name in _ERROR_TYPES.items() if isinstance(outcome, cls)), None)
            fields.update(failed_at=now, error_type=error_type)

        def emit(replacement: str | None) -> None:
            shown = mask((text if replacement is None else replacement)[:_MOST_MASKED])
            fields[key] = encodable(shorten(shown, _MOST_SHOWN))
            self._emit(context, kind(**fields))

        if isinstance(use := request.call.requester, ToolUse) and use.after_hooks is not None:
            use.after_hooks.append(emit)
        else:
            emit(None)

    def _emit(self, context: Context, event: crewai.MCPEvent) -> None:
        try:
            context.run(crewai_event_bus.emit, self, event)
        except Exception as error:  # such as a pool that takes no more work once the interpreter is exiting
            log.debug("An event did not reach CrewAI", error=type(error).__name__)


def _redactor(request: Request) -> Redactor:
    """The running server's, which has also learned the tokens and pins that came later."""
    assert request.tool.server is not None
    return request.tool.server.redact


def _server(spec: ServerSpec) -> dict[str, Any]:
    target = spec.target
    if isinstance(target, Program):
        return {"server_name": spec.name, "transport_type": "stdio"}
    kind = "sse" if target.transport == "sse" else "streamable-http"
    return {"server_name": spec.name, "transport_type": kind, "server_url": safe_url(target.url)}


def _connection_ended(spec: ServerSpec, attempt: _Connecting, event: Event, at: datetime) -> crewai.MCPEvent:
    if isinstance(event, ServerStarted | ServerRespawned):
        return crewai.MCPConnectionCompletedEvent(
            **_server(spec),
            started_at=attempt.began,
            completed_at=at,
            connection_duration_ms=(at - attempt.began).total_seconds() * 1000,
            is_reconnect=attempt.is_reconnect,
        )
    reason = event.reason if isinstance(event, AttemptFailed) else "It was stopped before it was ready."
    return crewai.MCPConnectionFailedEvent(**_server(spec), error=reason, started_at=attempt.began, failed_at=at)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=after_fork)
