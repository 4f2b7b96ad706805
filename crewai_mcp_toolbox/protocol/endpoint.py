"""Opens connections to one server: finds its transport, agrees on a revision, and remembers both for the next time.

The handshake begins with ``initialize``, because some older servers die of ``server/discover``. A server that takes it
is moved on to revision 2026-07-28 only where that shows to be needed, since the move has a price: a tool that asks its
question in the older way fails there.
"""

import asyncio
import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

from ..exceptions import MCPConnectionError, MCPToolError
from ..helpers.log import alert
from ..helpers.text import shorten
from ..runtime.deadline import Deadline
from ..settings.config import REVISIONS
from ..transports.base import Exchange, NotSent
from ..values.results import ToolSpec
from . import operations, payloads, revision_2026, task_calls
from .connection import Connection, Listener
from .connectors import Connector
from .errors import Refusal
from .server_requests import METHOD_NOT_FOUND, client_capabilities

_LATER_TRY = 5.0  # seconds for each offer after the first; a server that does not know it may never answer
_INITIALIZED = REVISIONS[1:]  # those that open with ``initialize``


class Endpoint:
    def __init__(self, connector: Connector) -> None:
        self.connector = connector
        self.spec = connector.spec
        self._kinds = connector.kinds
        self._version: str | None = None

    async def connect(
        self, listener: Listener, made: Callable[[Connection], None]
    ) -> tuple[Connection, list[ToolSpec]]:
        """A ready connection and its tools. ``made`` is given each connection that is tried, and must close it."""
        deadline = Deadline(self.spec.config.worker_startup_timeout, "worker_startup_timeout")
        connector = self.connector
        await connector.prepare(deadline)
        failures: list[MCPToolError] = []
        versions = _offers(self.spec.config.protocol_version, self._version)
        tries = [(kind, versions) for kind in self._kinds]
        while tries:
            kind, versions = tries.pop(0)
            connection = None
            try:
                connection = Connection(self.spec, listener, connector.redact, partial(connector.transport, kind))
                made(connection)
                tools = await self._within(deadline, connection, versions)
            except Exception as error:
                failures.append(connector.explain(error.error if isinstance(error, NotSent) else error, connection))
                status = getattr(error, "status_code", None)
                if connection and (older := _older(connection, versions)):
                    tries = [(kind, older)]
                    continue
                if connection and connection.transport.recognized:
                    raise failures[-1] from None
                if status in (200, 400, 404, 405, 406) and connection and connection.version is None:
                    continue  # it may speak the other transport
                if len(failures) == 1 or status in (401, 403):
                    raise failures[-1] from None
            else:
                if versions[0] != revision_2026.VERSION and _must_relaunch(connection):
                    await connection.close(gently=True)  # first, since it may hold a lock or a port
                    deadline = Deadline(self.spec.config.worker_startup_timeout, "worker_startup_timeout")
                    tries = [(kind, list(REVISIONS))]
                    continue
                if self._version is None:
                    _point_out_no_tools(connection, tools)
                self._kinds, self._version = sorted(self._kinds, key=kind.__ne__), connection.version
                return connection, tools
        raise failures[0]

    async def _within(self, deadline: Deadline, connection: Connection, versions: list[str]) -> list[ToolSpec]:
        connection.opening = deadline
        opening = asyncio.ensure_future(self._open(deadline, connection, versions))
        try:
            while not opening.done() and deadline.remaining() > 0:
                await asyncio.wait([opening], timeout=deadline.remaining())
            if not opening.done():
                raise deadline.error(self.spec.name, "did not start", "Check that it is an MCP server.")
            return opening.result()
        finally:
            if opening.cancel():  # a launch must be over before its process can be stopped
                while not opening.done():
                    with contextlib.suppress(asyncio.CancelledError):  # we are on our way out already
                        await asyncio.wait([opening])
            if not opening.cancelled():
                opening.exception()

    async def _open(self, deadline: Deadline, connection: Connection, versions: list[str]) -> list[ToolSpec]:
        await connection.open(deadline)
        await _shake_hands(connection, deadline, versions)
        tools = await operations.list_tools(connection, deadline)
        connection.opening = None
        return tools


def _must_relaunch(connection: Connection) -> bool:
    """Whether a process has tools that run only under the tasks extension, which it refuses after ``initialize``."""
    extensions = connection.capabilities.get("extensions")
    return (
        connection.transport.kind == "stdio"
        and connection.spec.config.protocol_version is None
        and connection.version != revision_2026.VERSION
        and bool(connection.listing.task_tools)
        and isinstance(extensions, dict)
        and revision_2026.TASKS in extensions
        and not task_calls.are_offered(connection)
    )


def _point_out_no_tools(connection: Connection, tools: list[ToolSpec]) -> None:
    offers = connection.capabilities.keys() & {"tools", "resources", "prompts"}
    if not tools and ("tools" in offers or not offers):
        words = "Server {server!r} lists no tools. If it should have some, check its own settings and its credentials."
        alert(words, server=connection.name)


def _older(connection: Connection, versions: list[str]) -> list[str]:
    """The older revisions to try, if the server agreed on one and then answered 400 to the header that names it."""
    if connection.version is None or connection.transport.last_status != 400:
        return []
    return [version for version in versions[1:] if version < connection.version]


def _offers(pinned: str | None, last_version: str | None) -> list[str]:
    """The revisions to offer, in order. ``last_version`` is what this server spoke before, if it has been up."""
    if pinned is not None:
        return [pinned]
    return list(REVISIONS) if last_version == revision_2026.VERSION else [*_INITIALIZED, revision_2026.VERSION]


async def _shake_hands(connection: Connection, deadline: Deadline, versions: list[str]) -> None:
    """Offer each revision until one is taken. If none is, the first refusal is raised."""
    first: Exception | None = None
    while versions:
        version, *versions = versions
        limit = deadline if first is None else deadline.narrowed(_LATER_TRY, "")
        try:
            if version == revision_2026.VERSION:
                return await _discover(connection, limit)
            return await _initialize(connection, limit, version)
        except (Refusal, MCPConnectionError, TimeoutError, NotSent) as failure:
            if first is None and not isinstance(failure, Refusal) and getattr(failure, "status_code", None) != 400:
                raise
            first = first or failure
            versions = _worth_offering(versions, version, failure)
    assert first is not None
    raise _refused(connection, first) from None


def _worth_offering(versions: list[str], refused: str, failure: Exception) -> list[str]:
    if isinstance(failure, Refusal):
        supported = failure.data.get("supported") if isinstance(failure.data, dict) else None
        if isinstance(supported, list) and (named := [version for version in versions if version in supported]):
            return named
    unknown_method = isinstance(failure, Refusal) and failure.code == METHOD_NOT_FOUND
    if refused in _INITIALIZED and (unknown_method or isinstance(failure, TimeoutError)):
        return [version for version in versions if version not in _INITIALIZED]
    return versions


def _refused(connection: Connection, refusal: Exception) -> Exception:
    if not isinstance(refusal, Refusal):
        return refusal
    said = connection.redact(f"{refusal} {refusal.data or ''}".strip())
    return MCPConnectionError(
        f"Server {connection.name!r} refused the handshake ({refusal.code}: {shorten(said, 500)}). "
        f"Check its settings, and that it speaks an MCP revision up to {revision_2026.VERSION}.",
        server=connection.name,
    )


async def _initialize(connection: Connection, deadline: Deadline, offered: str) -> None:
    params = {
        "protocolVersion": offered,
        "capabilities": client_capabilities(connection.spec),
        "clientInfo": revision_2026.CLIENT_INFO,
    }
    result = await connection.exchange("initialize", params, Exchange(deadline, "initialize"))
    version = result.get("protocolVersion")
    if version not in _INITIALIZED:
        raise Refusal(0, "it chose an unknown revision", version)
    # With no session, a server has no way to ask in an older revision. The oldest ones are spared the unknown method.
    cannot_ask = connection.spec.on_elicit and version == _INITIALIZED[0] and not connection.transport.has_session
    if cannot_ask and await revision_2026.is_spoken(connection, deadline):
        return await _discover(connection, deadline)
    _agree(connection, version, result)
    connection.notify("notifications/initialized")
    await connection.transport.begin_session(version)


async def _discover(connection: Connection, deadline: Deadline) -> None:
    result = await revision_2026.discover(connection, deadline)
    if not revision_2026.is_listed(result):
        raise Refusal(0, "it speaks only", result.get("supportedVersions"))
    _agree(connection, revision_2026.VERSION, result)
    tools = connection.capabilities.get("tools")
    if isinstance(tools, dict) and tools.get("listChanged"):
        connection.listing.is_announced = True
        connection.tasks.start(revision_2026.listen(connection))


def _agree(connection: Connection, version: str, result: dict[str, Any]) -> None:
    connection.version = version
    connection.server_name, connection.server_version = (
        shorten(connection.redact(each), 200) if each else None for each in payloads.server_info(result)
    )
    if isinstance(instructions := result.get("instructions"), str):
        connection.instructions = instructions
    capabilities = result.get("capabilities")
    if isinstance(capabilities, dict):
        connection.capabilities = {name: value for name, value in capabilities.items() if value is not None}
