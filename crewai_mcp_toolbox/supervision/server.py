"""One server, as its callers see it: one or more supervised replicas behind one set of tools."""

import asyncio
import contextlib
import contextvars
import itertools
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

from ..exceptions import MCPToolError
from ..helpers.threads import Semaphore
from ..protocol import Endpoint, NotSent, connector_for
from ..runtime.deadline import Deadline
from ..settings import Program, ServerSpec
from ..values.events import Event
from ..values.results import ToolSpec, digest
from ..values.status import ServerState
from .active import ActiveConnection
from .supervisor import Supervisor

T = TypeVar("T")
Operation = Callable[[Supervisor, ActiveConnection, Deadline], Awaitable[T]]

_MOST_HAND_OVERS = 3
MOST_CALLS = 1000  # at once in each replica, unless max_concurrency is set
_CAN_SERVE = (ServerState.READY, ServerState.IDLE, ServerState.WAKING)
_sessions, _tickets = itertools.count(), itertools.count()
_least_busy = attrgetter("in_flight", "calls")


class Unsent(Exception):
    """An operation has declined to send its request. It does not count as a call."""


class Server:
    def __init__(
        self,
        spec: ServerSpec,
        cwd: str | None,
        opener: contextvars.Context,
        emit: Callable[[Event], None],
        on_changed: Callable[["Server"], None],
    ) -> None:
        self.spec = spec
        self.name = spec.name
        self.emit = emit
        self.tools: list[ToolSpec] | None = None  # None until it has been up
        self.capabilities: dict[str, Any] = {}
        self.instructions = ""
        self.session = next(_sessions)  # it changes whenever a process or session is replaced, which loses its state
        self.icons: dict[str, Any] = {}  # by the server's own name for each tool
        self._on_changed = on_changed
        self._most_calls = spec.config.max_concurrency or MOST_CALLS
        self.threads = Semaphore(max(self._most_calls, MOST_CALLS) * spec.replicas)  # for users' code in its calls
        self._writes_alone = isinstance(spec.target, Program) and not spec.config.parallel_writes
        # The requests that wait, by ticket. Writes have a line of their own, so that they hold up nothing else.
        self._lines: dict[bool, OrderedDict[int, asyncio.Future[None] | None]] = {
            False: OrderedDict(),
            True: OrderedDict(),
        }
        self._restarting = asyncio.Lock()
        endpoint = Endpoint(connector_for(spec, cwd))
        self.redact = endpoint.connector.redact
        self.replicas = [Supervisor(endpoint, index, self, opener) for index in range(spec.replicas)]

    @property
    def can_serve(self) -> bool:
        return any(replica.state in _CAN_SERVE for replica in self.replicas)

    @property
    def has_been_up(self) -> bool:
        return any(replica.sessions for replica in self.replicas)

    async def start(self) -> MCPToolError | None:
        """Returns the first failure."""
        return next(filter(None, await asyncio.gather(*(replica.start() for replica in self.replicas))), None)

    def rest(self, tools: list[ToolSpec], capabilities: dict[str, Any], instructions: str) -> None:
        """Offer these, and start only when a call comes."""
        self.tools, self.capabilities, self.instructions = tools, capabilities, instructions
        for replica in self.replicas:
            replica.rest()

    async def restart(self, drain: float | None) -> MCPToolError | None:
        """One replica at a time, so that the others serve meanwhile. The first failure ends it, and is returned."""
        async with self._restarting:
            for replica in self.replicas:
                if failure := await (replica.start() if drain is None else replica.replace(drain)):
                    return failure
        return None

    async def stop(self, reason: str) -> None:
        await asyncio.gather(*(replica.stop(reason) for replica in self.replicas))

    def deadline(self, timeout: float | None = None, limit: Deadline | None = None) -> Deadline:
        return Deadline.of_call(self.spec.config, timeout, limit)

    async def request(
        self, operation: Operation[T], deadline: Deadline, *, is_call: bool = False, is_write: bool = False
    ) -> T:
        """Run the operation on a ready replica. It is tried on another only if its request provably never ran.

        A stdio process gets one write at a time, since most such servers read, change and save a whole file. A write
        that was given up keeps its turn for as long as it may still be running.
        """
        hand_overs, is_write = 0, is_write and self._writes_alone
        while True:
            if deadline.remaining() <= 0:
                raise deadline.error(self.name, "could not be asked", "Nothing was sent.")
            is_first = not any(self._lines.values())
            replica = (is_first and self._pick(is_write)) or await self._wait_for_turn(deadline, is_write)
            active = replica.active
            assert active is not None
            active.in_flight += 1
            replica.in_flight += 1
            replica.calls += is_call
            replica.is_writing |= is_write
            try:
                return await operation(replica, active, deadline.for_request(self.spec.config))
            except Unsent:
                replica.calls -= is_call
                raise
            except NotSent as unsent:
                replica.calls -= is_call
                if (hand_overs := hand_overs + 1) == _MOST_HAND_OVERS:
                    raise unsent.error from None
            except BaseException:
                replica.failed_calls += is_call
                raise
            finally:
                replica.in_flight -= 1
                if is_write and (unfinished := active.connection.unfinished_writes.values()):
                    asyncio.gather(*unfinished).add_done_callback(partial(self._end_write, replica))
                elif is_write:
                    replica.is_writing = False
                active.end_call()
                self._wake_first()

    async def refresh(self) -> None:
        await self.request(lambda _, active, deadline: active.list_tools(deadline), self.deadline())

    def pending_changes(self) -> list[asyncio.Future[Any]]:
        """Work under way that may bring other tools. Any thread may ask."""
        work = [active.relisted if (active := replica.active) else replica.attempt for replica in self.replicas]
        return [each for each in work if each is not None and not each.done()]

    # What a supervisor tells us

    def on_tools(self, active: ActiveConnection) -> None:
        """An unchanged definition keeps its spec, so that everything above can compare specs by identity."""
        known = {tool.name: tool for tool in self.tools or ()}
        for name, tool in active.tools.items():
            if (old := known.get(name)) is not None and old is not tool and digest(old) == digest(tool):
                active.tools[name] = old
        tools, connection = list(active.tools.values()), active.connection
        self.icons = connection.listing.icons
        same_tools = self.tools is not None and list(map(id, tools)) == list(map(id, self.tools))
        if not same_tools or (connection.capabilities, connection.instructions) != (
            self.capabilities,
            self.instructions,
        ):
            self.tools, self.capabilities, self.instructions = tools, connection.capabilities, connection.instructions
            self._on_changed(self)

    def on_replaced(self) -> None:
        self.session = next(_sessions)

    def on_availability(self) -> None:
        for line in self._lines.values():
            for wake in line.values():
                _wake(wake)

    # The inside

    def _pick(self, is_write: bool) -> Supervisor | None:
        ready = [replica for replica in self.replicas if replica.active is not None]
        if ready and len(ready) < len(self.replicas):
            self._revive(wake_one=all(replica.in_flight for replica in ready))
        best = None
        for replica in ready:
            active = replica.active
            has_room = active and active.in_flight < self._most_calls and not active.may_be_frozen
            if has_room and not (is_write and replica.is_writing):
                best = replica if best is None else min(best, replica, key=_least_busy)
        return best

    def _turn(self, ticket: int, is_write: bool) -> Supervisor | None:
        """A replica for this request, if it is first in its line, and no earlier one of the other line can go."""
        own, other = self._lines[is_write], self._lines[not is_write]
        if next(iter(own)) != ticket or (next(iter(other), ticket) < ticket and self._pick(not is_write)):
            return None
        return self._pick(is_write)

    def _revive(self, *, wake_one: bool) -> None:
        """Start the replicas that are down. Idle ones wake one at a time."""
        wake_one &= all(replica.state is not ServerState.WAKING for replica in self.replicas)
        for replica in self.replicas:
            if replica.state is not ServerState.IDLE:
                replica.revive()
            elif wake_one:
                wake_one = False
                replica.revive()

    async def _wait_for_turn(self, deadline: Deadline, is_write: bool) -> Supervisor:
        """Wait in order of arrival. A call tries to start a dead server only once, so that it cannot eat the budget."""
        line, ticket, retried, replicas = self._lines[is_write], next(_tickets), False, self.replicas
        line[ticket] = None
        try:
            while (ready := self._turn(ticket, is_write)) is None:
                is_down = not any(replica.active for replica in replicas)
                if is_down and not any(replica.attempt for replica in replicas):
                    if not retried:
                        retried = True
                        self._revive(wake_one=True)
                    if not any(replica.attempt for replica in replicas):
                        raise next((r for r in replicas if r.state is not ServerState.IDLE), replicas[0]).unavailable()
                retried = is_down and (retried or any(replica.attempt and replica.error for replica in replicas))
                if deadline.remaining() <= 0:
                    busy = "had not finished earlier writes" if is_write else "had no room under max_concurrency"
                    if all(replica.active and replica.active.may_be_frozen for replica in replicas):
                        busy = "has been silent since an earlier call, and did not answer again"
                    raise deadline.error(self.name, "did not come back" if is_down else busy, "Nothing was sent.")
                first_start = all(not r.sessions and r.state in _CAN_SERVE for r in replicas)
                with deadline.paused() if first_start else contextlib.nullcontext():  # that has its own limit
                    line[ticket] = wake = asyncio.get_running_loop().create_future()
                    await _sleep(wake, deadline.remaining())
            return ready
        finally:
            del line[ticket]
            self._wake_first()

    def _end_write(self, replica: Supervisor, _: object) -> None:
        replica.is_writing = False
        self._wake_first()

    def _wake_first(self) -> None:
        for line in self._lines.values():
            if line:
                _wake(next(iter(line.values())))


async def _sleep(wake: asyncio.Future[None], seconds: float) -> None:
    timer = wake.get_loop().call_later(seconds, _wake, wake)
    try:
        await wake
    finally:
        timer.cancel()


def _wake(future: asyncio.Future[None] | None) -> None:
    if future is not None and not future.done():
        future.set_result(None)
