"""Starts and stops a client's servers together."""

import asyncio
import contextlib
import contextvars
import copy
import os
from collections.abc import Callable, Mapping
from time import monotonic
from typing import Protocol, TypeVar

from ..exceptions import MCPConfigError, MCPConnectionError, MCPProcessError, MCPToolError
from ..helpers.text import suggest
from ..process import reaper
from ..protocol import operations
from ..runtime.tasks import Tasks
from ..settings import ServerSpec
from ..values.events import Event
from ..values.status import ServerState, ServerStatus
from .server import Server

T = TypeVar("T")

_OTHER_FAILURES = 2.0  # seconds after a required server fails for the rest to report as well
CATCH_UP = 2.0  # seconds to wait for a listing or a respawn that may bring other tools


class Observer(Protocol):
    async def on_started(self) -> None: ...
    def on_failed_start(self) -> None: ...
    def on_changed(self, server: Server) -> None: ...


class Fleet:
    def __init__(self, opener: contextvars.Context, observer: Observer) -> None:
        self.servers: dict[str, Server] = {}  # replaced whole, so that other threads may read it
        self.is_up = False
        self.tasks = Tasks(opener)  # supervision never runs in some caller's context
        self._opener, self._observer = opener, observer
        self._all: set[Server] = set()  # with those that are joining or leaving
        self._starting: asyncio.Task[MCPToolError | None] | None = None
        self._listed = self._stopping = False
        self._cwd = None
        with contextlib.suppress(OSError):  # it has been deleted
            self._cwd = os.getcwd()

    def create(self, spec: ServerSpec, emit: Callable[[Event], None]) -> Server:
        """A new server, which is stopped with the fleet. It takes calls only after ``join``."""
        server = Server(spec, self._cwd, self._opener, emit, self._on_changed)
        self._all.add(server)
        return server

    def join(self, server: Server) -> None:
        self.servers = {**self.servers, server.name: server}
        self._on_changed(server)

    def leave(self, server: Server) -> None:
        if self.servers.get(server.name) is server:
            self.servers = {name: other for name, other in self.servers.items() if other is not server}
            self._observer.on_changed(server)

    async def discard(self, server: Server) -> None:
        await server.stop("it was removed")
        self._all.discard(server)

    async def start(self) -> None:
        """One start serves all who wait for it, and outlives any that is cancelled."""
        if self._starting is None:
            self._starting = self.tasks.start(self._start())
        if failure := await asyncio.shield(self._starting):
            raise copy.copy(failure)

    async def stop(self) -> None:
        self._stopping = True
        try:
            await asyncio.gather(*(server.stop("the client is closed") for server in self._all))
        finally:
            reaper.release(self)

    async def restart(self, only: Server | None, drain: float | None) -> None:
        servers = list(self.servers.values()) if only is None else [only]
        results = await asyncio.gather(*(server.restart(drain) for server in servers))
        # Restarting them all is no more demanding than starting them was.
        if failures := [f for s, f in zip(servers, results, strict=True) if f and (only or s.spec.required)]:
            raise _together(failures, [])

    async def refresh(self) -> None:
        servers = [server for server in self.servers.values() if server.has_been_up]
        results = await asyncio.gather(*(self.tasks.start(each.refresh()) for each in servers), return_exceptions=True)
        for server, result in zip(servers, results, strict=True):
            if isinstance(result, BaseException) and server.spec.required:
                raise result

    async def catch_up(self, timeout: float | None = None) -> None:
        """Wait briefly for any listing or respawn that is under way."""
        if changes := [change for server in self.servers.values() for change in server.pending_changes()]:
            await asyncio.wait(changes, timeout=min(timeout or CATCH_UP, CATCH_UP))

    async def probe(self, name: str) -> float:
        """Seconds that the server takes to answer a health check."""
        server, began = self.server(name), monotonic()
        await server.request(
            lambda _, active, limit: operations.probe(active.connection, limit, use_ping=True),
            server.deadline(server.spec.config.health_check_timeout),
        )
        return monotonic() - began

    def server(self, name: str) -> Server:
        return named(name, self.servers)

    def status(self) -> list[ServerStatus]:
        return [replica.status() for server in self.servers.values() for replica in server.replicas]

    async def start_one(self, server: Server) -> MCPToolError | None:
        """Returns the failure. A lazy server is not started, but left to its first call."""
        return None if server.replicas[0].state is ServerState.IDLE else await server.start()

    async def _start(self) -> MCPToolError | None:
        if not self._stopping:
            reaper.hold(self)
        tasks = {asyncio.ensure_future(self.start_one(server)): server for server in self.servers.values()}

        def failures() -> list[MCPToolError]:
            return [
                f for task, server in tasks.items() if server.spec.required and task.done() and (f := task.result())
            ]

        waiting = set(tasks)
        while waiting and not failures():
            _, waiting = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
        if waiting:
            _, waiting = await asyncio.wait(waiting, timeout=_OTHER_FAILURES)
        if (found := failures()) and not self._stopping:
            await self.stop()
            self._observer.on_failed_start()
            return _together(found, [tasks[task].name for task in tasks if task in waiting])
        if not self._stopping:
            self._listed = True
            await self._observer.on_started()
        if self._stopping:
            return MCPConnectionError("The client was closed while its servers were starting. Nothing was sent.")
        self.is_up = True
        return None

    def _on_changed(self, server: Server) -> None:
        # The start has the catalog built once, when all have answered.
        if self._listed and self.servers.get(server.name) is server:
            self._observer.on_changed(server)


def named(name: object, servers: Mapping[str, T]) -> T:
    """Raises MCPConfigError if there is no server of that name."""
    if not isinstance(name, str) or name not in servers:
        raise MCPConfigError(f"There is no server {name!r}. {suggest(name, servers)}")
    return servers[name]


def _together(failures: list[MCPToolError], unfinished: list[str]) -> MCPToolError:
    if len(failures) == 1:
        return failures[0]
    lines = [f"{len(failures)} servers failed to start:", *(f"- {failure}" for failure in failures)]
    if unfinished:
        lines.append(f"Stopped while still starting: {', '.join(unfinished)}.")
    remote = all(isinstance(failure, MCPConnectionError) for failure in failures)
    error = (MCPConnectionError if remote else MCPProcessError)("\n".join(lines))
    error.errors = tuple(failures)
    return error
