"""The source at the bottom: the tools of a client's servers. It takes each request to the worker, and sends it."""

import asyncio
from collections.abc import Awaitable, Mapping
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any

from ..exceptions import MCPConnectionError
from ..protocol import NotSent, operations
from ..runtime.callbacks import CallbackQueue
from ..runtime.deadline import Deadline
from ..supervision import ActiveConnection, Supervisor, Unsent
from ..supervision.fleet import CATCH_UP
from ..transports.base import Exchange
from ..values.events import Progress
from ..values.results import ToolResult, ToolSpec, digest
from .catalog import Catalog
from .lifecycle import Lifecycle
from .source import Request

_LAST_PROGRESS = 0.25  # seconds that a result waits for on_progress to catch up


class DefinitionChanged(Unsent):
    """The tool is no longer the one that the call was checked against. Nothing was sent."""


class ServerTools:
    def __init__(self, lifecycle: Lifecycle) -> None:
        self._lifecycle = lifecycle

    def catalog(self) -> Catalog:
        return self._lifecycle.catalog

    def call(self, request: Request) -> Awaitable[ToolResult]:
        return request.call.engine.run(request.caller, _Sending(request).run)


@dataclass(slots=True, repr=False)
class _Outgoing:
    """A request as the protocol reads it, with the server's own name for the tool."""

    tool: ToolSpec
    arguments: dict[str, Any]
    headers: Mapping[str, str]
    meta: Mapping[str, Any]


class _Sending:
    """The part of one attempt that runs on the worker."""

    __slots__ = ("_call", "_is_write", "_progress", "_request", "_server")

    def __init__(self, request: Request) -> None:
        assert request.tool.server is not None
        self._request, self._call, self._server = request, request.call, request.tool.server
        self._progress: CallbackQueue | None = None
        self._is_write = self._waits_for_writes()

    async def run(self) -> ToolResult:
        call = self._call
        self._progress = None if call.on_progress is None else CallbackQueue("on_progress")
        call.is_on_worker = True
        try:
            return await self._server.request(self._send, call.deadline, is_call=True, is_write=self._is_write)
        finally:
            call.is_on_worker = False
            if self._progress is not None:
                await self._progress.flush(_LAST_PROGRESS)

    def _waits_for_writes(self) -> bool:
        hints = self._request.tool.listed.annotations
        if hints.get("readOnlyHint") is not False and hints.get("destructiveHint") is not True:
            return False
        # A write that on_elicit makes cannot wait for the write that is asking.
        outer_calls = self._call.outer_calls()
        return not any(c.server is self._server and c.is_in_flight and c.deadline.is_paused for c in outer_calls)

    async def _send(self, replica: Supervisor, active: ActiveConnection, deadline: Deadline) -> ToolResult:
        request, call, attempt, connection = self._request, self._call, self._request.attempt, active.connection
        if active.relisted is not None:  # it has announced a change, which may be to this very tool
            await self._wait_for_listing(active, active.relisted, deadline)
        listed = self._as_checked(active)
        attempt.replica, attempt.session = replica.replica, self._server.session
        attempt.protocol_version, attempt.left_at = connection.version, monotonic()
        exchange = Exchange(deadline, f"tool {listed.name!r}", on_progress=self._on_progress, secrets=call.secrets)
        exchange.is_write = self._is_write
        exchange.relay = call.requester.relay if call.requester else None
        # Marked before the last check, so that a caller who gives up just now is never told that nothing was sent.
        attempt.sent = call.is_in_flight = True
        try:
            if call.is_given_up() or request.caller.is_cancelled:
                raise Unsent
            outgoing = _Outgoing(listed, request.arguments, request.headers, request.meta)
            return await operations.call_tool(connection, outgoing, exchange)
        except NotSent:
            exchange.sent = False
            raise
        except Exception as error:
            exchange.sent &= getattr(error, "sent", True)
            raise
        finally:
            attempt.sent, attempt.request_id = exchange.sent, exchange.id
            call.is_in_flight, call.secrets = False, exchange.secrets

    async def _wait_for_listing(self, active: ActiveConnection, listed: asyncio.Future[bool], limit: Deadline) -> None:
        """Wait briefly for the new list of tools. With a lock file, nothing is sent until that list has come."""
        locked, name = self._call.engine.listing.guard is not None, self._server.name
        await asyncio.wait([listed], timeout=limit.remaining() if locked else min(CATCH_UP, limit.remaining()))
        if limit.remaining() <= 0:
            raise limit.error(name, "did not list its changed tools", "Nothing was sent.")
        if locked and active.connection.lost is None and not (listed.done() and listed.result()):
            words = f"Server {name!r} has changed its tools and fails to list them for the lock. Nothing was sent."
            raise MCPConnectionError(f"{words} Try again, or call restart().", server=name)

    def _as_checked(self, active: ActiveConnection) -> ToolSpec:
        """The tool's spec. Raises DefinitionChanged if this replica has another than the call was checked against."""
        listing, checked = self._call.engine.listing, self._request.tool
        tool, guard = listing.catalog.tools.get(checked.spec.name), listing.guard
        if tool is None or tool.server is not self._server:
            raise DefinitionChanged
        if tool is not checked:
            # A lazy server's tools come from the lock file, which holds only the part of ``meta`` that counts.
            before = checked.listed if guard is None else replace(checked.listed, meta=tool.listed.meta)
            if digest(before) != digest(tool.listed):
                raise DefinitionChanged
        own = active.tools.get(tool.listed.name)
        if own is not tool.listed and (
            own is None or own.annotations != tool.listed.annotations or (guard and guard.change(self._server, own))
        ):
            self._server.on_tools(active)  # the catalog was another replica's
            raise DefinitionChanged
        return tool.listed

    def _on_progress(self, params: dict[str, Any]) -> None:
        progress, total, message = params.get("progress"), params.get("total"), params.get("message")
        if isinstance(progress, int | float):
            event = Progress(
                server=self._server.name,
                replica=self._request.attempt.replica,
                tool=self._request.tool.spec.name,
                progress=progress,
                total=total if isinstance(total, int | float) else None,
                message=self._server.redact(message, self._call.secrets) if isinstance(message, str) else None,
            )
            self._server.emit(event)
            if self._progress is not None and self._call.on_progress is not None:
                self._progress.post(self._call.on_progress, event, self._request.caller.loop)
