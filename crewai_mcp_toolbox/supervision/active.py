"""A connection in service: the calls that it carries, its tools, and the limits that end its service."""

import asyncio
import contextlib
import contextvars
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from time import monotonic
from typing import Any

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type, wait_exponential

from ..exceptions import MCPToolError
from ..helpers.log import log
from ..helpers.threads import in_thread
from ..process import memory_of
from ..protocol import Connection, NotSent, operations
from ..runtime.deadline import Deadline
from ..runtime.tasks import Tasks
from ..values.results import ToolSpec

_RELIST_PAUSE = 0.1  # seconds between listings, for a server that announces changes without end
_RELIST_BACKOFF = wait_exponential(multiplier=0.25, max=30)
_LOOK_BUSY = 0.05  # seconds at least between looks at whether a busy server has become idle
_MEASURE_BUSY, _MEASURE_IDLE = 0.02, 1.0  # seconds between looks at its memory
_MEASURE_SHARE = 0.1  # of the time at most, since a look reads the whole process table


class ActiveConnection:
    def __init__(
        self, connection: Connection, tools: list[ToolSpec], on_tools: Callable[["ActiveConnection"], None]
    ) -> None:
        self.connection = connection
        self.tools = {tool.name: tool for tool in tools}
        self.in_flight = 0
        self.since = self._last_used = monotonic()
        self.relisted: asyncio.Future[bool] | None = None  # while a change is announced: whether the listing worked
        self._on_tools = on_tools
        self._stale = asyncio.Event()
        self._relisting: asyncio.Task[None] | None = None
        self._call_ended = asyncio.Event()

    @property
    def may_be_frozen(self) -> bool:
        """Calls then wait unsent until the process speaks or the health check replaces it, so that none is lost."""
        silence = self.connection.silence
        return silence.follows_give_up and silence.on_speaks_again is not None

    def end_call(self) -> None:
        self.in_flight -= 1
        self._last_used = monotonic()
        self._call_ended.set()

    async def drained(self, seconds: float | None) -> None:
        async def no_calls() -> None:
            while self.in_flight:
                self._call_ended.clear()
                await self._call_ended.wait()

        await _at_most(seconds, no_calls())

    async def until_idle(self, seconds: float) -> None:
        """Wait until it has had no call for that long. None is in flight on return, so it is safe to close at once."""
        while (left := max(seconds, _LOOK_BUSY) if self.in_flight else self._last_used + seconds - monotonic()) > 0:
            await asyncio.sleep(left)

    async def until_larger_than(self, limit: int) -> int:
        """Wait until the process outgrows the limit, and return its size. It is measured more often during calls."""
        child = self.connection.transport.child
        if child is None or child.pid is None:
            return await asyncio.Future[int]()  # a remote server's memory is not ours to watch
        while True:
            self._call_ended.clear()
            began = monotonic()
            with contextlib.suppress(Exception):  # the host may be short of threads or descriptors just now
                if (size := await in_thread(memory_of, child.pid) or 0) > limit:
                    return size
            await asyncio.sleep(min(max((monotonic() - began) / _MEASURE_SHARE, _MEASURE_BUSY), _MEASURE_IDLE))
            await _at_most(_MEASURE_IDLE, self._call_ended.wait())

    async def list_tools(self, deadline: Deadline) -> None:
        failed = self.relisted if self.relisted is not None and self.relisted.done() else None
        self.tools = {tool.name: tool for tool in await operations.list_tools(self.connection, deadline)}
        if self.relisted is failed:
            self.relisted = None  # a refresh has made up for it
        self._on_tools(self)

    def tools_changed(self) -> None:
        if not self._stale.is_set() or self.relisted is None or self.relisted.done():
            self.relisted = asyncio.get_running_loop().create_future()
        self._stale.set()
        if self._relisting is None or self._relisting.done():
            self._relisting = self.connection.tasks.start(self._relist())

    async def _relist(self) -> None:
        retrying = AsyncRetrying(
            retry=retry_if_exception_type((MCPToolError, NotSent)),
            wait=_RELIST_BACKOFF,
            before_sleep=self._log_failure,
            sleep=self._back_off,
        )
        try:
            while self._stale.is_set():
                await retrying(self._list_once)
                if self._stale.is_set():
                    await asyncio.sleep(_RELIST_PAUSE)
            self.relisted = None
        finally:
            _resolve(self.relisted, False)

    async def _back_off(self, seconds: float) -> None:
        """A new announcement ends the pause early, since calls wait for the listing that follows one."""
        await asyncio.sleep(_RELIST_PAUSE)
        await _at_most(seconds, self._stale.wait())

    async def _list_once(self) -> None:
        relisted, worked = self.relisted, False
        self._stale.clear()
        try:
            await self.list_tools(Deadline(self.connection.spec.config.per_call_timeout, "per_call_timeout"))
            worked = True
        finally:
            _resolve(relisted, worked)

    def _log_failure(self, retry: RetryCallState) -> None:
        error = retry.outcome and retry.outcome.exception()
        note = log.warning if retry.attempt_number == 1 else log.debug
        note("Could not list the changed tools", server=self.connection.name, error=type(error).__name__)


class Retired:
    """Connections that take no more calls, from then until they are closed."""

    def __init__(self, opener: contextvars.Context) -> None:
        self._unclosed: set[Connection] = set()
        self._tasks = Tasks(opener)

    def close(self, connection: Connection, *, gently: bool) -> None:
        self._begin(connection, connection.drain, gently)

    def drain(self, active: ActiveConnection, seconds: float | None) -> None:
        """Close it when its calls have ended, or ``seconds`` are up."""
        self._begin(active.connection, partial(_drain, active, seconds), True)

    def abort(self, reason: str) -> None:
        """Fail the calls that they still carry."""
        for connection in self._unclosed:
            connection.abort(reason)

    async def wait(self, timeout: float | None = None) -> None:
        await self._tasks.wait(timeout)

    def _begin(self, connection: Connection, calls_ended: Callable[[], Awaitable[None]], gently: bool) -> None:
        async def close() -> None:
            try:
                await calls_ended()
                await connection.close(gently=gently)
            finally:
                self._unclosed.discard(connection)

        self._unclosed.add(connection)
        self._tasks.start(close())


async def _drain(active: ActiveConnection, seconds: float | None) -> None:
    await active.drained(seconds)
    active.connection.abort("the server was replaced, and the time to drain ran out")


async def _at_most(seconds: float | None, wait: Coroutine[Any, Any, object]) -> None:
    """Before Python 3.12, ``asyncio.wait_for`` loses a cancellation that comes just as the wait ends."""
    waiting = asyncio.ensure_future(wait)
    try:
        await asyncio.wait([waiting], timeout=seconds)
    finally:
        waiting.cancel()


def _resolve(future: asyncio.Future[bool] | None, worked: bool) -> None:
    if future is not None and not future.done():
        future.set_result(worked)
