"""Keeps one process or connection up. Its policy says when to connect, and its endpoint knows how."""

import asyncio
import contextvars
import copy
from collections.abc import Callable
from time import monotonic
from typing import Any, Protocol

from ..exceptions import MCPConnectionError, MCPToolError
from ..helpers.log import log
from ..helpers.metrics import SERVER, instruments
from ..protocol import Connection, Endpoint
from ..runtime.tasks import Tasks
from ..values.events import AttemptBegan, AttemptFailed, Event, ServerLog, ServerNotified
from ..values.results import ToolSpec
from ..values.status import ServerState, ServerStatus
from .active import ActiveConnection, Retired
from .health import HealthCheck
from .respawn import Healing, policy_for
from .states import TRANSITIONS, Trigger

_HEAD_START = 1.0  # seconds for an oversized process to go before its successor starts; it may hold a lock or a port


class Owner(Protocol):
    tools: list[ToolSpec] | None
    emit: Callable[[Event], None]

    def on_tools(self, active: ActiveConnection) -> None: ...
    def on_replaced(self) -> None: ...
    def on_availability(self) -> None: ...


class Supervisor:
    def __init__(self, endpoint: Endpoint, replica: int, owner: Owner, opener: contextvars.Context) -> None:
        self.state = ServerState.STOPPED
        self.active: ActiveConnection | None = None  # set only while READY
        self.attempt: asyncio.Task[MCPToolError | None] | None = None
        self.error: MCPToolError | None = None  # why the last attempt failed, until one works
        self.replica = replica
        self.is_writing = False  # it outlasts a connection, since the old one may still be draining
        self.sessions = self.calls = self.failed_calls = self.in_flight = 0
        self._endpoint, self._connector, self._owner = endpoint, endpoint.connector, owner
        self._name, self._config = endpoint.spec.name, endpoint.spec.config
        self._log = log.bind(server=self._name)
        self._policy = policy_for(endpoint.spec)
        self._latest: Connection | None = None
        self._attempts, self._retired = Tasks(opener), Retired(opener)
        self._healing = Healing(self, self._policy, opener)
        self._last_error: str | None = None
        self._respawns = 0
        self._startup_time = 0.0
        self._announced = False
        self._stopping = ""  # the reason

    @property
    def is_down(self) -> bool:
        """Whether it was lost or failed to start. One that is idle or stopped is not down."""
        return self.state in (ServerState.RESTARTING, ServerState.FAILED)

    @property
    def has_tools(self) -> bool:
        return self._owner.tools is not None

    async def start(self) -> MCPToolError | None:
        """Start, or restart, with a renewed respawn budget. Returns the failure."""
        if not self._stopping and (self.attempt is None or self.state is not ServerState.STARTING):
            self._move(Trigger.START)
            self._policy.renew()
            self._release("the server was restarted")
            self._begin_attempt(wait_for_old=None)
        if self.attempt is not None:
            await asyncio.wait([self.attempt])
        is_fine = self.active or self.attempt or (self.state is ServerState.IDLE and not self._stopping)
        return None if is_fine else self.unavailable()

    async def replace(self, drain: float) -> MCPToolError | None:
        """Bring a new one up while the old one serves, which stays if that fails. Returns the failure."""
        if self.active is None:
            await self._retired.wait(drain)  # a start would fail the calls that a former one still carries
        if self.active is None:
            return await self.start()
        self._policy.renew()
        attempt = self._begin_attempt(drain=drain)
        await asyncio.wait([attempt])
        await self._retired.wait()
        return self.unavailable() if attempt.cancelled() else attempt.result()

    def rest(self) -> None:
        """Stay down until a call comes."""
        self._move(Trigger.IDLE)

    def revive(self, reason: str | None = None, *, wait_for_old: float = 0) -> None:
        """Begin an attempt, if it is down and the policy allows."""
        if self.attempt is not None or self.active is not None or self._stopping:
            return
        if self.state is ServerState.IDLE:
            self._move(Trigger.WAKE)
            self._begin_attempt(wait_for_old=None)
        elif self._policy.take_attempt(reason):
            if self.state is ServerState.FAILED:
                self._move(Trigger.RETRY)
            self._respawns += 1
            self._begin_attempt(wait_for_old=wait_for_old)
        else:
            self._give_up_if_spent()

    async def stop(self, reason: str) -> None:
        self._stopping = reason
        self._release(reason)
        self.attempt = None
        self._healing.cancel()
        self._attempts.cancel()
        self._owner.on_availability()
        await self._attempts.wait()
        await self._retired.wait()
        if self.state is not ServerState.STOPPED:
            self._move(Trigger.STOP)

    def unavailable(self) -> MCPToolError:
        """Why a call cannot be served now."""
        name = self._name
        if self._stopping:
            return MCPConnectionError(f"Server {name!r} is stopped: {self._stopping}. Nothing was sent.", server=name)
        if self.error is not None and not (self._config.max_respawns and self._policy.is_spent):
            return copy.copy(self.error)
        window = self._config.respawn_window
        words = (
            f"Server {name!r} is down and its respawn budget is spent (max_respawns={self._config.max_respawns}). "
            f"Nothing was sent. Call restart(){f', or wait out respawn_window ({window:g} s)' if window else ''}. "
            f"Last error: {self._last_error}"
        )
        return self._connector.process_error(words, self._latest)

    def status(self) -> ServerStatus:
        active = self.active
        latest = active.connection if active else self._latest
        child = latest.transport.child if latest else None
        return ServerStatus(
            name=self._name,
            state=self.state,
            replica=self.replica,
            pid=child.pid if child and latest and latest.lost is None and (active or self.attempt) else None,
            transport=latest.transport.kind if latest else None,
            protocol_version=latest.version if latest else None,
            server_name=latest.server_name if latest else None,
            server_version=latest.server_version if latest else None,
            uptime=monotonic() - active.since if active else None,
            startup_time=self._startup_time if active else None,
            respawns=self._respawns,
            last_error=self._last_error,
            stderr_tail=self._connector.stderr_tail(latest),
            junk_lines=latest.junk_lines if latest else 0,
            calls=self.calls,
            failed_calls=self.failed_calls,
            in_flight=self.in_flight,
        )

    # What a connection tells us

    def on_lost(self, connection: Connection, reason: str) -> None:
        if self.active is not None and connection is self.active.connection:
            self._lose(reason)
            self._retired.close(connection, gently=False)

    def on_notification(self, connection: Connection, method: str, params: dict[str, Any]) -> None:
        # Changes from before a subscription began were announced to nobody.
        if method in ("notifications/tools/list_changed", "notifications/subscriptions/acknowledged"):
            if self.active is not None and connection is self.active.connection:
                self.active.tools_changed()
            elif connection is self._latest:
                self._announced = True
        elif method.startswith(("notifications/resources/", "notifications/prompts/")):
            self._owner.emit(ServerNotified(server=self._name, method=method, params=params))
        elif method == "notifications/message" and self._endpoint.spec.on_event:
            level, logger = str(params.get("level", "info")), params.get("logger")
            data = self._connector.redact.within(params.get("data"))
            self._owner.emit(ServerLog(server=self._name, replica=self.replica, level=level, logger=logger, data=data))

    # The inside

    def _move(self, trigger: Trigger, **details: Any) -> None:
        """The only place where the state changes."""
        self.state, event = TRANSITIONS[self.state, trigger]
        self._log.debug("MCP server changed state", replica=self.replica, state=self.state.value)
        if event is not None:
            self._owner.emit(event(server=self._name, replica=self.replica, **details))
        self._owner.on_availability()

    def _lose(self, reason: str, *, wait_for_old: float = 0) -> None:
        self.active = None
        self._last_error = f"MCP server connection lost: {reason}"
        self._move(Trigger.LOST, reason=reason)
        self.revive(reason, wait_for_old=wait_for_old)
        self._healing.begin()

    def _give_up_if_spent(self) -> None:
        if self.state is ServerState.RESTARTING and self._policy.is_spent:
            reason = str(self._last_error).partition("\n")[0]
            self._log.error("MCP stdio server's respawn budget is spent; giving up", reason=reason)
            self._move(Trigger.GIVE_UP, reason=reason)

    def _begin_attempt(self, *, wait_for_old: float | None = 0, drain: float = 0) -> asyncio.Task[MCPToolError | None]:
        """``wait_for_old`` is seconds, or None for as long as the old process takes: it may hold a lock or a port."""
        if replaced := self.attempt:
            replaced.cancel()
        is_respawn = self.state is ServerState.RESTARTING
        if is_respawn and (meters := instruments()):
            meters.respawns.add(1, {SERVER: self._name})
        self._owner.emit(AttemptBegan(server=self._name, replica=self.replica, is_respawn=is_respawn))
        self.attempt = self._attempts.start(self._connect(replaced, wait_for_old, drain))
        return self.attempt

    async def _connect(self, replaced: Any, wait_for_old: float | None, drain: float) -> MCPToolError | None:
        tried: list[Connection] = []

        def made(connection: Connection) -> None:
            tried.append(connection)
            self._latest = connection

        if replaced is not None:
            await asyncio.wait([replaced])
        if wait_for_old != 0:
            await self._retired.wait(wait_for_old)
        if (pause := self._policy.not_before - monotonic()) > 0:
            await asyncio.sleep(pause)
        began, self._announced, failure = monotonic(), False, None
        try:
            connection, tools = await self._endpoint.connect(self, made)
            tried.remove(connection)
        except MCPToolError as error:
            failure = error.with_traceback(None)
        finally:
            for unused in tried:
                unused.abort("it did not start")
                self._retired.close(unused, gently=False)
        if failure is not None and self.attempt is not asyncio.current_task():
            raise asyncio.CancelledError  # it was replaced while it cleared up after its failure
        self.attempt = None
        if failure is None:
            self._startup_time = monotonic() - began
            self._adopt(ActiveConnection(connection, tools, self._listed), drain)
        else:
            self._failed(failure)
        return failure

    def _adopt(self, active: ActiveConnection, drain: float) -> None:
        connection, config = active.connection, self._config
        if self.active is not None:
            self._retired.drain(self.active, drain)
        elif not self.sessions and self.state is ServerState.RESTARTING:
            self._move(Trigger.START)  # it joins late, and has never been lost
        self.active, self.error = active, None
        self._policy.recovered()
        if self.sessions:
            self._owner.on_replaced()
        self.sessions += 1
        child = connection.transport.child
        self._move(Trigger.READY, pid=child.pid if child else None)
        self._listed(active)
        if connection.lost is not None:  # between its last reply and now
            return self.on_lost(connection, connection.lost)
        if config.health_check_interval is not None:
            if connection.transport.child is not None:
                connection.silence.on_speaks_again = self._owner.on_availability
            connection.tasks.start(
                HealthCheck(connection, config.health_check_interval, config.health_check_timeout).run()
            )
        if config.idle_timeout is not None:
            connection.tasks.start(self._rest_when_idle(active, config.idle_timeout))
        if config.max_memory_bytes is not None:
            connection.tasks.start(self._replace_when_large(active, config.max_memory_bytes))
        if self._announced:
            active.tools_changed()

    def _listed(self, active: ActiveConnection) -> None:
        if active is self.active:
            self._owner.on_tools(active)

    def _failed(self, error: MCPToolError) -> None:
        reason = str(error).partition("\n")[0]  # stderr stays out of the log
        repeated = self.error is not None and self._last_error == str(error)
        (self._log.debug if repeated else self._log.warning)("MCP server failed to start", reason=reason)
        self._last_error = str(error)
        self._owner.emit(AttemptFailed(server=self._name, replica=self.replica, reason=reason))
        if self.active is not None:
            return  # the one that it was to replace goes on
        self.error = error
        self._policy.failed()
        if self.state in (ServerState.STARTING, ServerState.WAKING):
            self._move(Trigger.GIVE_UP, reason=reason)
            self._healing.begin()
        self._give_up_if_spent()
        self._owner.on_availability()

    async def _rest_when_idle(self, active: ActiveConnection, seconds: float) -> None:
        await active.until_idle(seconds)
        while self.attempt is not None and active is self.active:  # a replacement is on its way
            await asyncio.wait([self.attempt])
            await active.until_idle(seconds)
        if active is self.active:
            self.active = None
            self._retired.close(active.connection, gently=True)
            self._move(Trigger.IDLE)

    async def _replace_when_large(self, active: ActiveConnection, limit: int) -> None:
        size = await active.until_larger_than(limit)
        if active is self.active:
            self._retired.drain(active, None)
            self._lose(f"it grew to {size} bytes, past max_memory_bytes ({limit})", wait_for_old=_HEAD_START)

    def _release(self, reason: str) -> None:
        if (active := self.active) is not None:
            self.active = None
            self._retired.close(active.connection, gently=True)
        self._retired.abort(reason)  # with those that are draining, or whose calls outlived an HTTP session
