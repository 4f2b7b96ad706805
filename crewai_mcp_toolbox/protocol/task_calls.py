"""Runs a task inside one ordinary call. ``tools/call`` starts the task, once, and a call that is given up cancels it.

In revision 2025-11-25, ``tasks/result`` waits for the outcome and brings the questions, and ``tasks/get`` is asked
meanwhile for the status. Under the tasks extension of 2026-07-28, ``tasks/get`` brings all three. Each change of status
counts as progress.

The extension is declared only for a tool that cannot do without it. A tool that can also run as a plain call answers
sooner that way, and reports its own progress.
"""

import asyncio
import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from tenacity import AsyncRetrying, retry_if_exception, wait_exponential

from ..exceptions import MCPConnectionError, MCPToolError
from ..runtime.deadline import Deadline
from ..transports.base import Exchange, NotSent
from ..transports.framing import error_in
from . import errors, revision_2026
from .connection import Connection
from .errors import Refusal

_POLL, _FASTEST_POLL, _SLOWEST_POLL = 1.0, 0.05, 3600.0  # seconds
_LATE_START = 10.0  # seconds after its call has ended in which a task's id is still waited for, to cancel it
_ENDED = ("completed", "failed", "cancelled")
_numbers = itertools.count()


def are_offered(connection: Connection) -> bool:
    node: Any = connection.capabilities if connection.version != revision_2026.VERSION else None
    for key in ("tasks", "requests", "tools", "call"):
        node = node.get(key) if isinstance(node, dict) else None
    return node is not None


def is_needed(connection: Connection, tool: str, exchange: Exchange) -> bool:
    """Whether the tool runs only as a task, and the revision of this exchange can start one."""
    if tool in connection.listing.learned_task_tools:
        return True
    return tool in connection.listing.task_tools and (exchange.stateless or are_offered(connection))


def task_in(answer: dict[str, Any]) -> dict[str, Any] | None:
    """The task that a server gave in place of a tool's result."""
    task = answer if answer.get("resultType") == "task" else None if answer.get("content") else answer.get("task")
    return task if isinstance(task, dict) and isinstance(task.get("taskId"), str) else None


async def call(connection: Connection, params: dict[str, Any], exchange: Exchange) -> dict[str, Any]:
    """The tool's result. Raises ``Refusal`` for the server's error, and ``NotSent`` only if no task was started."""
    with _following(connection, exchange) as task:
        params = {**params, "_meta": {**params.get("_meta", {}), "progressToken": task.token}}
        if not exchange.stateless:
            params["task"] = {}
        return await task.result(await revision_2026.request(connection, "tools/call", params, exchange, task.start))


async def follow(connection: Connection, answer: dict[str, Any], exchange: Exchange) -> dict[str, Any]:
    """The result of a task that the server started unasked."""
    with _following(connection, exchange) as task:
        return await task.result(answer)


@contextlib.contextmanager
def _following(connection: Connection, exchange: Exchange) -> Iterator["_Task"]:
    task = _Task(connection, exchange)
    connection.followed[task.token] = exchange.another(on_progress=task.on_progress, on_give_up=task.cancel)
    try:
        yield task
    finally:
        del connection.followed[task.token]
        task.cancel()


class _Task:
    def __init__(self, connection: Connection, exchange: Exchange) -> None:
        self.token = f"task-{next(_numbers)}"
        self._connection, self._exchange = connection, exchange
        self._id: str | None = None
        self._may_be_running = False
        self._status: object = None
        self._progress: dict[str, Any] = {"progress": 0}
        self._server_counts = self._was_cut = False
        self._interval = _POLL

    async def result(self, answer: dict[str, Any]) -> dict[str, Any]:
        if (state := self._adopt(answer)) is None:
            return answer  # it ran as a plain call after all
        self._exchange.begun = True
        self._note(state)
        return await (self._poll_for_result(state) if state is answer else self._wait_for_result())

    def cancel(self) -> None:
        """Nobody waits for the answer, so the request has an id that no reply is matched to."""
        if self._may_be_running:
            self._may_be_running = False
            message = {"jsonrpc": "2.0", "id": f"cancel-{self.token}", "method": "tasks/cancel"}
            self._connection.transport.send_about({**message, "params": self._params()}, self._exchange)

    def on_progress(self, params: dict[str, Any]) -> None:
        self._server_counts, self._progress = True, params
        self._report(params)

    async def start(self, method: str, params: dict[str, Any], exchange: Exchange) -> dict[str, Any]:
        """Start the task. If the caller leaves, the reply is still awaited, since cancelling needs the id in it."""
        deadline = exchange.deadline
        own = exchange.another(on_progress=None, deadline=Deadline(deadline.remaining() + _LATE_START, "timeout"))

        async def start() -> dict[str, Any]:
            answer = await self._connection.exchange(method, params, own)
            self._adopt(answer)
            return answer

        def left(starting: asyncio.Future[dict[str, Any]]) -> None:
            if not starting.cancelled() and starting.exception() is None:
                self.cancel()

        starting = asyncio.ensure_future(start())
        self._connection.tasks.add(starting)
        try:
            while not starting.done():
                if deadline.remaining() <= 0:
                    exchange.sent = own.sent
                    raise errors.timed_out(self._connection.name, exchange)
                await asyncio.wait([starting], timeout=deadline.remaining())
        except BaseException:
            starting.add_done_callback(left)
            if not own.sent:
                starting.cancel()
            raise
        finally:
            exchange.sent, exchange.secrets = own.sent, own.secrets
        if starting.cancelled():
            raise errors.lost(self._connection.name, own, "the connection was closed", sent=own.sent)
        return starting.result()

    def _adopt(self, answer: dict[str, Any]) -> dict[str, Any] | None:
        if (state := task_in(answer)) is not None and self._id is None:
            self._id, self._may_be_running = state["taskId"], True
        return state

    async def _poll_for_result(self, state: dict[str, Any]) -> dict[str, Any]:
        """The way of the tasks extension."""
        answered: set[str] = set()  # a question may still be listed after its answer
        is_due = state.get("status") != "working"
        while True:
            if not is_due:
                # The pause shrinks towards the deadline, so that a task that ends in time is not missed.
                await self._sleep(min(self._interval, max(self._exchange.deadline.remaining() / 2, _FASTEST_POLL)))
            state, is_due = await self._ask_patiently("tasks/get"), False
            self._note(state)
            if state.get("status") in _ENDED:
                self._may_be_running = False
                return self._outcome(state)
            if state.get("status") not in ("working", "input_required"):
                raise errors.unknown_shape(self._connection.name, self._connection.redact, self._exchange, state)
            asked = state["inputRequests"] if isinstance(state.get("inputRequests"), dict) else {}
            if questions := {key: each for key, each in asked.items() if key not in answered}:
                answered.update(questions)
                answers = await revision_2026.answer(self._connection, questions, self._exchange)
                await self._ask_patiently("tasks/update", inputResponses=answers)

    def _outcome(self, state: dict[str, Any]) -> dict[str, Any]:
        status, result = state["status"], state.get("result")
        if status == "completed":
            if isinstance(result, dict):
                return result
            raise errors.unknown_shape(self._connection.name, self._connection.redact, self._exchange, state)
        reason = f"The task {'failed' if status == 'failed' else 'was cancelled'}. {state.get('statusMessage') or ''}"
        if error := error_in(state):
            raise Refusal(error["code"], error["message"], error["data"])
        return {"content": [{"type": "text", "text": reason.rstrip()}], "isError": True}

    async def _wait_for_result(self) -> dict[str, Any]:
        """The way of revision 2025-11-25."""
        polling = asyncio.ensure_future(self._poll_status())
        try:
            result = await self._ask_patiently("tasks/result")
        except Refusal as refusal:
            raise await self._explained(refusal) from None
        finally:
            polling.cancel()
        self._may_be_running = False
        return result

    def _params(self, **more: Any) -> dict[str, Any]:
        params = {"taskId": self._id, **more}
        return revision_2026.with_envelope(self._connection, params, tasks=True) if self._exchange.stateless else params

    async def _ask_patiently(self, method: str, **more: Any) -> dict[str, Any]:
        """These requests run nothing again, so one that a proxy cuts or turns away is simply made anew."""
        retrying = AsyncRetrying(
            retry=retry_if_exception(self._is_passing),
            wait=wait_exponential(multiplier=0.1, max=2),
            sleep=self._sleep,
            reraise=True,
        )
        result: dict[str, Any] = await retrying(self._ask, method, self._params(**more), on_give_up=self.cancel)
        return result

    async def _ask(self, method: str, params: dict[str, Any], **changes: Any) -> dict[str, Any]:
        exchange = self._exchange.another(on_progress=None, task_id=self._id, **changes)
        if exchange.deadline.remaining() <= 0:
            raise errors.timed_out(self._connection.name, exchange)
        try:
            return await self._connection.exchange(method, params, exchange)
        finally:
            self._was_cut = exchange.cut

    async def _sleep(self, seconds: float) -> None:
        await self._connection.sleep(min(seconds, self._exchange.deadline.remaining()))

    def _is_passing(self, failure: BaseException) -> bool:
        if not isinstance(failure, MCPConnectionError) or self._connection.lost is not None:
            return False
        return self._was_cut or failure.status_code in (408, 429, 502, 503, 504)

    async def _poll_status(self) -> None:
        while self._connection.lost is None:
            await asyncio.sleep(self._interval)
            with contextlib.suppress(Refusal, MCPToolError, NotSent):  # tasks/result decides how the call ends
                self._note(await self._ask("tasks/get", self._params(), background=True))

    async def _explained(self, refusal: Refusal) -> Refusal:
        """Some servers give the reason for a failure in the task's status alone."""
        with contextlib.suppress(Refusal, MCPToolError, NotSent):
            soon = self._exchange.deadline.narrowed(_POLL, "")
            state = await self._ask("tasks/get", self._params(), deadline=soon, background=True)
            if state.get("status") in _ENDED:
                self._may_be_running = False
            if isinstance(reason := state.get("statusMessage"), str) and reason not in str(refusal):
                return Refusal(refusal.code, f"{refusal} (task {state.get('status')}: {reason})", refusal.data)
        return refusal

    def _note(self, state: dict[str, Any]) -> None:
        if isinstance(interval := state.get("pollIntervalMs", state.get("pollInterval")), int | float):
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
