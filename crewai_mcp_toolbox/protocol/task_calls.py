"""Runs a tool that the server offers only as a task (revision 2025-11-25) inside one ordinary call.

``tools/call`` starts the task, once. ``tasks/result`` waits for its outcome, and brings its questions. ``tasks/get`` is
asked meanwhile, and each change of status counts as progress. A call that ends in any other way cancels the task.
"""

import asyncio
import contextlib
import itertools
from typing import Any

from tenacity import AsyncRetrying, retry_if_exception, wait_exponential

from ..exceptions import MCPConnectionError, MCPToolError
from ..runtime.deadline import Deadline
from ..transports.base import Exchange, NotSent
from . import errors, revision_2026
from .connection import Connection
from .errors import Refusal

_POLL, _FASTEST_POLL, _SLOWEST_POLL = 1.0, 0.05, 3600.0  # seconds
_LATE_START = 10.0  # seconds after its call has ended in which a task's id is still waited for, to cancel it
_numbers = itertools.count()


def are_offered(connection: Connection) -> bool:
    node: Any = connection.capabilities if connection.version != revision_2026.VERSION else None
    for key in ("tasks", "requests", "tools", "call"):
        node = node.get(key) if isinstance(node, dict) else None
    return node is not None


async def call(connection: Connection, params: dict[str, Any], exchange: Exchange) -> dict[str, Any]:
    """The tool's result. Raises ``Refusal`` for the server's error, and ``NotSent`` only if no task was started."""
    task = _Task(connection, exchange)
    connection.followed[task.token] = exchange.another(on_progress=task.on_progress)
    try:
        return await task.run({**params, "_meta": {**params.get("_meta", {}), "progressToken": task.token}, "task": {}})
    finally:
        del connection.followed[task.token]
        task.cancel()


class _Task:
    def __init__(self, connection: Connection, exchange: Exchange) -> None:
        self.token = f"task-{next(_numbers)}"
        self._connection, self._exchange = connection, exchange
        self._id: str | None = None  # set while the task may be running
        self._status: object = None
        self._progress: dict[str, Any] = {"progress": 0}
        self._server_counts = self._was_cut = False
        self._interval = _POLL

    async def run(self, params: dict[str, Any]) -> dict[str, Any]:
        started = await self._start(params)
        if self._id is None:
            return started  # it ran as a plain call after all
        self._exchange.begun = True
        self._note(started["task"])
        polling = asyncio.ensure_future(self._poll())
        # Asking for the result runs nothing again, so a stream that a proxy cuts is simply asked for anew.
        retrying = AsyncRetrying(
            retry=retry_if_exception(self._is_passing),
            wait=wait_exponential(multiplier=0.1, max=2),
            sleep=self._sleep,
            reraise=True,
        )
        try:
            result: dict[str, Any] = await retrying(self._ask, "tasks/result", on_give_up=self.cancel)
        except Refusal as refusal:
            raise await self._explained(refusal) from None
        finally:
            polling.cancel()
        self._id = None
        return result

    def cancel(self) -> None:
        """Nobody waits for the answer, so the request has an id that no reply is matched to."""
        if self._id is not None:
            params, self._id = {"taskId": self._id}, None
            message = {"jsonrpc": "2.0", "id": f"cancel-{self.token}", "method": "tasks/cancel", "params": params}
            self._connection.transport.send_about(message, self._exchange)

    def on_progress(self, params: dict[str, Any]) -> None:
        self._server_counts, self._progress = True, params
        self._report(params)

    async def _start(self, params: dict[str, Any]) -> dict[str, Any]:
        """Start the task. If the caller leaves, the reply is still awaited, since cancelling needs the id in it."""
        deadline = self._exchange.deadline
        own = self._exchange.another(on_progress=None, deadline=Deadline(deadline.remaining() + _LATE_START, "timeout"))

        async def start() -> dict[str, Any]:
            started = await self._connection.exchange("tools/call", params, own)
            task_id = started["task"].get("taskId") if isinstance(started.get("task"), dict) else None
            self._id = task_id if isinstance(task_id, str) else None
            return started

        def left(starting: asyncio.Future[dict[str, Any]]) -> None:
            if not starting.cancelled() and starting.exception() is None:
                self.cancel()

        starting = asyncio.ensure_future(start())
        self._connection.tasks.add(starting)
        try:
            while not starting.done():
                if deadline.remaining() <= 0:
                    self._exchange.sent = own.sent
                    raise errors.timed_out(self._connection.name, self._exchange)
                await asyncio.wait([starting], timeout=deadline.remaining())
        except BaseException:
            starting.add_done_callback(left)
            if not own.sent:
                starting.cancel()
            raise
        finally:
            self._exchange.sent, self._exchange.secrets = own.sent, own.secrets
        if starting.cancelled():
            raise errors.lost(self._connection.name, own, "the connection was closed", sent=own.sent)
        return starting.result()

    async def _ask(self, method: str, **changes: Any) -> dict[str, Any]:
        exchange = self._exchange.another(on_progress=None, task_id=self._id, **changes)
        if exchange.deadline.remaining() <= 0:
            raise errors.timed_out(self._connection.name, exchange)
        try:
            return await self._connection.exchange(method, {"taskId": self._id}, exchange)
        finally:
            self._was_cut = exchange.cut

    async def _sleep(self, seconds: float) -> None:
        await asyncio.sleep(min(seconds, self._exchange.deadline.remaining()))

    def _is_passing(self, failure: BaseException) -> bool:
        if not isinstance(failure, MCPConnectionError) or self._connection.lost is not None:
            return False
        return self._was_cut or failure.status_code in (408, 429, 502, 503, 504)

    async def _poll(self) -> None:
        while self._connection.lost is None:
            await asyncio.sleep(self._interval)
            with contextlib.suppress(Refusal, MCPToolError, NotSent):  # tasks/result decides how the call ends
                self._note(await self._ask("tasks/get", background=True))

    async def _explained(self, refusal: Refusal) -> Refusal:
        """Some servers give the reason for a failure in the task's status alone."""
        with contextlib.suppress(Refusal, MCPToolError, NotSent):
            state = await self._ask("tasks/get", deadline=self._exchange.deadline.narrowed(_POLL, ""), background=True)
            if state.get("status") in ("failed", "cancelled", "completed"):
                self._id = None
            if isinstance(reason := state.get("statusMessage"), str) and reason not in str(refusal):
                return Refusal(refusal.code, f"{refusal} (task {state.get('status')}: {reason})", refusal.data)
        return refusal

    def _note(self, state: dict[str, Any]) -> None:
        if isinstance(interval := state.get("pollInterval"), int | float):
            self._interval = max(_FASTEST_POLL, min(interval, _SLOWEST_POLL * 1000) / 1000)
        status = [state.get(key) for key in ("status", "statusMessage", "lastUpdatedAt")]
        if status != self._status:
            self._status = status
            self._exchange.deadline.renew()
            if not self._server_counts:
                self._progress = {"progress": self._progress["progress"] + 1}
            self._report({**self._progress, "message": state.get("statusMessage") or state.get("status")})

    def _report(self, params: dict[str, Any]) -> None:
        if self._exchange.on_progress is not None:
            self._exchange.on_progress(params)
