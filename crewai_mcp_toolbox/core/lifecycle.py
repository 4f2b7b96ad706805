"""A client's life: opening, closing, forking, and adding, removing and restarting servers."""

import asyncio
import contextlib
import contextvars
import os
import threading
import uuid
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any

from ..exceptions import MCPConfigError, MCPConnectionError
from ..runtime.dispatch import Caller, Loop, user_loop
from ..runtime.worker import MCPWorkerThread
from ..settings import ServerSpec, Setup
from ..settings.config import check_seconds
from ..supervision import Server
from ..supervision.fleet import named
from ..values.status import ServerState, ServerStatus
from .catalog import Catalog
from .engine import Engine, EventQueues
from .readers import Subscriber

Specs = tuple[ServerSpec, ...]

_lock = threading.RLock()  # held only for moments; re-entrant, since a signal handler may close a client
_NO_TOOLS = Catalog()


class Lifecycle:
    """The client, its views and their tools all hold this. When the last of them is gone, the servers stop."""

    def __init__(self, setup: Setup, identity: str | None = None, revision: str = "") -> None:
        self.setup = setup
        self.identity = identity or uuid.uuid4().hex  # the same in its unpickled copies
        self.revision = revision  # it changes whenever a server is added or removed
        self.pool_key: Hashable = None
        self.closed = False
        self.takes_questions = False  # servers are told so even without on_elicit
        self.subscribers: list[Subscriber] = []
        self.engine: Engine | None = None  # the current one, or the last
        self._opener = contextvars.copy_context()  # first use starts the servers in this, and ``open`` replaces it
        self._holders = 0  # open with-blocks, and starts under way

    def __del__(self) -> None:
        # The collector may call this anywhere, so it takes no lock.
        if self.engine is not None:
            self.engine.stop_with(self.setup)

    @property
    def is_up(self) -> bool:
        return self.engine is not None and self.engine.is_up

    @property
    def is_running(self) -> bool:
        """Up, or starting."""
        return self.engine is not None and not self.engine.worker.stopping

    @property
    def is_ready(self) -> bool:
        if (engine := self.engine) is None or not engine.is_up or engine.calls.is_closing:
            return False
        return all(server.can_serve for server in engine.fleet.servers.values() if server.spec.required)

    @property
    def catalog(self) -> Catalog:
        return _NO_TOOLS if self.engine is None else self.engine.listing.catalog

    @property
    def events(self) -> EventQueues:
        return EventQueues(None) if self.engine is None or self.engine.worker.inherited else self.engine.events

    @property
    def loop(self) -> Loop:
        """The loop that opened the client, where async callbacks run if their caller has none. A fork has none."""
        return None if self.engine is None or self.engine.worker.inherited else self.engine.loop

    def running(self, loop: Loop) -> Engine:
        """The engine, which first use makes. Raises MCPConnectionError if the client is closed."""
        if (engine := self.engine) is not None and not engine.worker.stopping:
            return engine
        with _lock:  # it has not begun, failed to start, was inherited through a fork, or is closed
            if self.closed:
                names = ", ".join(repr(spec.name) for spec in self.setup.servers)
                remedy = "Use its tools inside the with block, or open it again."
                raise MCPConnectionError(f"The client of {names} is closed. Nothing was sent. {remedy}")
            if self.engine is None or self.engine.worker.stopping:
                self.engine = Engine(self.setup, self._opener.copy(), loop, self.subscribers, self.takes_questions)
            return self.engine

    async def started(self, caller: Caller) -> Engine:
        """The engine, once its servers are up."""
        engine = self.running(caller.loop)
        if not engine.is_up:
            await engine.start(caller)
        return engine

    # Opening and closing

    async def open(
        self, caller: Caller, verify: Callable[[], None], *, scoped: bool, meanwhile: Callable[[], object] | None = None
    ) -> None:
        """``scoped`` is for a with-block, which holds the client open. ``meanwhile`` runs while the servers boot."""
        try:
            with _lock:
                self.closed = False
                self._holders += 1
                if not self.is_running:
                    self._opener = contextvars.copy_context()
                engine = self.running(user_loop.get() if caller.blocks else caller.loop)
                starting = engine.submit(engine.fleet.start, None)
            if meanwhile is not None:
                await caller.compute(meanwhile)
            await caller.wait(starting)
            verify()
        except BaseException:
            # Stop what this began, unless somebody else is using it or waiting for it.
            if scoped or not self.is_up:
                await _join(self._stop(as_holder=True, for_good=False), caller)
            else:
                self._let_go()
            raise
        if not scoped:
            self._let_go()

    async def close(self, caller: Caller, *, scoped: bool = False, drain: float | None = None) -> None:
        """Leaving one of several with-blocks stops nothing."""
        try:
            if drain and self.is_running and (engine := self.engine) is not None:
                engine.calls.refuse_new()
                with contextlib.suppress(MCPConnectionError):  # somebody else has closed it
                    await engine.run(caller, engine.calls.drain, drain)
        finally:
            await _join(self._stop(as_holder=scoped, for_good=True), caller)

    def status(self) -> Future[list[ServerStatus]]:
        """The status of each replica. It starts nothing, and works after a close."""
        engine, answer = self.engine, Future[list[ServerStatus]]()
        answer.set_running_or_notify_cancel()
        if engine is None or engine.worker.inherited:
            specs = self.setup.servers
            answer.set_result([ServerStatus(s.name, ServerState.STOPPED, i) for s in specs for i in range(s.replicas)])
            return answer
        fleet, worker = engine.fleet, engine.worker

        async def look() -> list[ServerStatus]:
            return fleet.status()

        def pass_on(looked: Future[list[ServerStatus]]) -> None:
            if looked.exception() is None:
                answer.set_result(looked.result())
            else:  # it is stopping; once it has, the state has no other reader or writer
                worker.finished.add_done_callback(lambda _: answer.set_result(fleet.status()))

        worker.submit(look).add_done_callback(pass_on)
        return answer

    # Changing servers

    async def restart(self, name: str | None, drain: float | None, caller: Caller) -> None:
        engine = await self.started(caller)
        server = None if name is None else engine.fleet.server(name)

        async def restart() -> None:
            earlier_calls = asyncio.ensure_future(engine.calls.drain(drain or 0, server))
            try:
                await engine.fleet.restart(server, drain)
                await earlier_calls
            finally:
                earlier_calls.cancel()

        await engine.run(caller, restart)

    async def add_server(self, spec: ServerSpec, problems: Callable[[], Sequence[str]], caller: Caller) -> None:
        """``problems`` lists what is wrong with the catalog, such as a clash. A server that adds one is refused."""
        if not self._change_servers(partial(_with, spec), unless_running=True):
            engine = await self.started(caller)
            await engine.run(caller, self._add, engine, spec, problems)

    async def remove_server(self, name: str, drain: float | None, caller: Caller) -> None:
        spec = named(name, {spec.name: spec for spec in self.setup.servers})
        if not self._change_servers(partial(_without, spec), unless_running=True):
            engine = await self.started(caller)
            await engine.run(caller, self._remove, engine, spec, engine.fleet.server(name), drain or 0)

    # The inside

    def _let_go(self) -> None:
        with _lock:
            self._holders = max(0, self._holders - 1)

    def _stop(self, *, as_holder: bool, for_good: bool) -> MCPWorkerThread | None:
        """Begin to stop, and return the worker to wait for."""
        with _lock:
            self._holders = max(0, self._holders - 1) if as_holder else 0
            if self._holders or (not for_good and self.is_running and self.engine and self.engine.calls.under_way):
                return None
            self.closed |= for_good
            if self.engine is None or self.engine.worker.inherited:
                return None
            self.engine.worker.stop()  # under the lock, or an opening could join an engine that is about to stop
            return self.engine.worker

    def _change_servers(self, change: Callable[[Specs], Specs], *, unless_running: bool = False) -> bool:
        """Returns whether it made the change. While an engine runs only its worker may, to keep the fleet in step."""
        with _lock:
            if unless_running and self.is_running:
                return False
            self.setup, self.revision = replace(self.setup, servers=change(self.setup.servers)), uuid.uuid4().hex
            return True

    async def _add(self, engine: Engine, spec: ServerSpec, problems: Callable[[], Sequence[str]]) -> None:
        self._change_servers(partial(_with, spec))
        server = engine.create_server(spec)
        try:
            failure = await engine.fleet.start_one(server)
            if failure is not None and spec.required:
                raise failure
            before = problems()
            engine.fleet.join(server)
            if new := [problem for problem in problems() if problem not in before]:
                raise MCPConfigError(" ".join(new[:5]), server=spec.name)
        except BaseException:
            engine.fleet.leave(server)  # at once, before a call can reach it
            await self._remove(engine, spec, server, 0)
            raise

    def _remove(self, engine: Engine, spec: ServerSpec, server: Server, drain: float) -> Awaitable[None]:
        """The removal goes on if its caller gives up, since otherwise a process would be left that takes no calls."""

        async def remove(draining: Coroutine[Any, Any, None]) -> None:
            try:
                await draining
                await engine.discard_server(server)
            finally:  # its name is free only now that it has stopped
                self._change_servers(partial(_without, spec))

        engine.calls.refuse_new(server)
        return asyncio.shield(engine.fleet.tasks.start(remove(engine.calls.drain(drain, server))))


def read_drain(drain: float | None) -> float | None:
    """Raises MCPConfigError."""
    return drain if drain is None or (drain == 0 and drain is not False) else check_seconds("drain", drain)


def _with(spec: ServerSpec, servers: Specs) -> Specs:
    if any(other.name == spec.name for other in servers):
        raise MCPConfigError(f"The name {spec.name!r} is taken by another server. Remove that first.", server=spec.name)
    return (*servers, spec)


def _without(spec: ServerSpec, servers: Specs) -> Specs:
    return tuple(each for each in servers if each is not spec)


async def _join(worker: MCPWorkerThread | None, caller: Caller) -> None:
    if worker is not None and threading.current_thread() is not worker:
        await caller.wait_for(worker.finished, worker.stop_timeout)
        worker.wait(0.05)  # the thread has only to return


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
