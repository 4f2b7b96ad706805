"""One connection to a server. Every request ends with a reply, at its deadline, or when the server is lost."""

import asyncio
import contextlib
import contextvars
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from ..exceptions import MCPConnectionError, MCPToolError
from ..helpers.imports import import_off_loop
from ..helpers.log import log
from ..helpers.redaction import Redactor
from ..runtime.deadline import Deadline
from ..runtime.tasks import DeferredCancel, Tasks
from ..settings import ServerSpec
from ..settings.config import REVISIONS
from ..transports import framing
from ..transports.base import TOOLS_CHANGED, Exchange, NotSent, Transport
from ..transports.wire import Wire
from . import errors, payloads
from .expiry import Expiry
from .listing import Listing
from .server_requests import ServerRequests
from .silence import Silence

if TYPE_CHECKING:
    from .session import Session

_MOST_GRACE = 1.0  # seconds to read what arrived while the host stood still
_SECOND_CHANCE = 0.25  # seconds for a sound reply to follow a malformed one, or one amid junk
_OURS = ("notifications/initialized", "notifications/cancelled")
_THEIRS = ("ping", "elicitation/create", "roots/list", "sampling/createMessage")


class Listener(Protocol):
    def on_lost(self, connection: "Connection", reason: str) -> None: ...
    def on_notification(self, connection: "Connection", method: str, params: dict[str, Any]) -> None: ...


class Connection:
    _session: "Session"  # from ``open`` on, and so whenever a request is pending

    def __init__(
        self, spec: ServerSpec, listener: Listener, redact: Redactor, transport: Callable[["Connection"], Transport]
    ) -> None:
        self.name = spec.name
        self.spec = spec
        self.redact = redact
        self.wire = Wire(spec.name, redact)
        self.version: str | None = None
        self.server_name: str | None = None
        self.server_version: str | None = None
        self.capabilities: dict[str, Any] = {}
        self.listing = Listing(spec.name, partial(self.dispatch_own, TOOLS_CHANGED))
        self.pending: dict[int, Exchange] = {}
        self.followed: dict[str, Exchange] = {}  # the calls that run as tasks, by their progress token
        self.unfinished_writes: dict[int | None, asyncio.Future[None]] = {}  # given up, but perhaps still running
        self.instructions = ""
        self.silence = Silence(lambda: (exchange.deadline for exchange in self._calls() if exchange.sent))
        self.expiry = Expiry(self)
        self.junk_lines = 0
        self.lost: str | None = None
        self.opening: Deadline | None = None
        self.tasks = Tasks(contextvars.copy_context())  # they run in the opener's context, not in a caller's
        self._log = log.bind(server=spec.name)
        self._listener = listener
        self._loop = asyncio.get_running_loop()
        self._drained, self._ended = asyncio.Event(), asyncio.Event()
        self._is_closed = False
        self._held: dict[int, dict[str, Any]] = {}  # replies that came amid junk, by request
        self.transport = transport(self)
        self._requests = ServerRequests(spec, self.transport)

    async def open(self, deadline: Deadline) -> None:
        """Whether or not this succeeds, ``close`` must follow."""
        await self.transport.open()
        with deadline.paused():  # the time is ours, and not the server's
            sdk = await import_off_loop(".session", __package__)
        self._session = sdk.open_session(self._send)

    async def exchange(self, method: str, params: dict[str, Any], exchange: Exchange) -> dict[str, Any]:
        """Send one request and wait for its result. Raises ``NotSent`` only if no request of the call has run."""
        try:
            if self.lost is not None:
                raise NotSent(errors.lost(self.name, exchange, self.lost, sent=False))
            with DeferredCancel(partial(self._abandon, exchange, None)):
                return await self._session.request(method, params, exchange)
        except ValueError as error:
            if exchange.id >= 0:
                raise
            raise errors.unwritable(self.name, exchange, error) from None
        except NotSent as unsent:
            if exchange.begun:
                raise errors.broken_off(self.name, exchange, unsent.error) from None
            raise
        except MCPConnectionError as error:
            if exchange.begun and not error.sent:
                raise errors.broken_off(self.name, exchange, error) from None
            raise

    def notify(self, method: str, params: dict[str, Any] | None = None) -> None:
        self.transport.send({"jsonrpc": "2.0", "method": method, **({"params": params} if params else {})})

    async def sleep(self, seconds: float) -> None:
        """Wait between two requests of a call. It ends early if the connection does."""
        ended = asyncio.ensure_future(self._ended.wait())
        try:
            await asyncio.wait([ended], timeout=seconds)
        finally:
            ended.cancel()

    async def drain(self) -> None:
        """Wait for requests that outlive a lost HTTP session. Each has its deadline."""
        if any(self._calls()):
            await self._drained.wait()

    def abort(self, reason: str) -> None:
        """Fail all that is pending, since we are about to stop the server."""
        self.lost = self.lost or reason
        self._ended.set()
        for followed in self.followed.values():
            if followed.on_give_up is not None:
                followed.on_give_up()
        for exchange in list(self.pending.values()):
            self._abandon(exchange, errors.lost(self.name, exchange, reason, sent=exchange.sent))

    async def close(self, *, gently: bool) -> None:
        if self._is_closed:
            return
        self.abort("the connection was closed")
        self.tasks.cancel()
        self.listing.close()
        self._requests.withdraw_all()
        try:
            await self.transport.close(gently=gently)
            self._is_closed = True
        finally:
            for request_id in list(self.unfinished_writes):
                self._write_ended(request_id)
            if hasattr(self, "_session"):
                await self._session.close()

    # The transport's side

    def receive(self, data: bytes, origin: Exchange | None = None) -> None:
        self.wire.received(data)
        try:
            message = framing.decode(data)
        except ValueError as error:
            message = error.shortened if isinstance(error, framing.TooDeep) else None
            # One deep schema must not cost a server its other tools. The listing leaves that tool out.
            if not self._answers_tool_listing(message):
                message = None
                if isinstance(error, framing.TooDeep) or not self._salvage(data, origin):
                    self._malformed(framing.reply_id(data, data))
        if isinstance(message, list):
            handled = sum(self.dispatch(part, origin) for part in message)
        else:
            handled = self.dispatch(message, origin)
        if not handled and data.strip():
            self.junk_lines += 1
            # The text could hold anything, so it is left out. There may be a flood, so only the first line warns.
            note = self._log.warning if self.junk_lines == 1 else self._log.debug
            note("Skipped output that is not JSON-RPC", bytes=len(data))

    def dispatch(self, message: object, origin: Exchange | None = None) -> bool:
        if not isinstance(message, dict) or "jsonrpc" not in message:
            return False
        self.silence.end()
        method, request_id = message.get("method"), message.get("id")
        if request_id is None and origin is not None and method is None and "error" in message:
            request_id = origin.id
        if isinstance(method, str):
            params = message.get("params")
            self._on_request(method, request_id, params if isinstance(params, dict) else {}, origin)
        elif request_id is None:
            self._remark(message)
        elif exchange := self._find(request_id):
            try:
                reply = self._session.read_reply(message, exchange.id)
            except ValueError:
                self._malformed(exchange.id, message)
            else:
                self._settle(exchange, answered=True)
                self._session.deliver(reply)
        else:  # a late, repeated or unknown reply is dropped
            self._write_ended(_number(request_id))
        return True

    def dispatch_own(self, notification: dict[str, Any]) -> None:
        """Pass on a notification that we made ourselves. It does not count as a sign of life."""
        if self.lost is None:
            self._listener.on_notification(self, notification["method"], {})

    def fail(self, request_id: object, error: MCPToolError | NotSent) -> None:
        if exchange := self._find(request_id):
            self._settle(exchange, answered=False)
            exchange.error = error
            self._session.interrupt(exchange.id)

    def too_large(self) -> MCPConnectionError:
        return errors.too_large(self.name, self.spec.config.max_message_bytes)

    def lose(self, reason: str, *, drain: bool = False) -> None:
        """With ``drain``, requests that were sent go on, since each has an HTTP response of its own to wait for."""
        for request_id in list(self._held):
            self._release(request_id)
        unsent = () if drain else self.transport.cut_off()
        for exchange in list(self.pending.values()):
            if not (drain and exchange.sent):
                error = errors.lost(self.name, exchange, reason, sent=exchange.sent and exchange.id not in unsent)
                self.fail(exchange.id, error if error.sent else NotSent(error))
        if self.lost is None:
            self.lost = reason
            self._ended.set()
            self._listener.on_lost(self, reason)

    @contextlib.contextmanager
    def deadlines_paused(self) -> Iterator[None]:
        """Stop the clocks of the calls in flight, all of which need the same sign-in."""
        with contextlib.ExitStack() as stack:
            deadlines = [exchange.deadline for exchange in self._calls()]
            for deadline in filter(None, [self.opening, *deadlines]):
                stack.enter_context(deadline.paused())
            yield

    # The inside

    def _send(self, message: dict[str, Any], exchange: Exchange) -> None:
        if exchange.on_progress is not None:
            params = message["params"]
            params["_meta"] = {**params.get("_meta", {}), "progressToken": message["id"]}
        exchange.id = message["id"]
        self.pending[exchange.id] = exchange
        try:
            self.transport.send(message, exchange)
        except ValueError:  # it cannot be encoded, so none of it has left
            self._settle(exchange, answered=False)
            exchange.id = -1
            raise
        if exchange.id in self.pending:  # the timer is set after sending, while the server is already at work
            self._watch(exchange)

    def _watch(self, exchange: Exchange) -> None:
        due = self._loop.time() + exchange.deadline.remaining()
        exchange.timer = self._loop.call_at(due, self._when_due, exchange, due)

    def _when_due(self, exchange: Exchange, due: float) -> None:
        if exchange.deadline.remaining() > 0:  # it was paused or renewed
            return self._watch(exchange)
        # A timer is late if the host stood still, and a reply that came in time may then be waiting to be read.
        grace = min(self._loop.time() - due, _MOST_GRACE) if exchange.sent else 0
        exchange.timer = self._loop.call_later(grace, self._time_out, exchange)

    def _time_out(self, exchange: Exchange) -> None:
        if exchange.deadline.remaining() > 0:
            return self._watch(exchange)
        self._release(exchange.id)
        self._abandon(exchange, errors.timed_out(self.name, exchange))

    def _abandon(self, exchange: Exchange, error: MCPToolError | None) -> None:
        if self.pending.get(exchange.id) is not exchange:
            return
        self._settle(exchange, answered=False)
        if exchange.sent and not exchange.background and self.opening is None:
            params = {"requestId": exchange.id, "reason": "The client gave up."}
            notice = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": params}
            self.transport.send_about(notice, exchange)
            self.silence.call_given_up(exchange.deadline)
            if exchange.is_write:  # a server that obeys the notice sends no reply, so the wait for one needs a limit
                self.unfinished_writes[exchange.id] = self._loop.create_future()
                self._loop.call_later(self.spec.config.shutdown_timeout, self._write_ended, exchange.id)
        if exchange.on_give_up is not None:
            exchange.on_give_up()
        exchange.error = error
        self._session.interrupt(exchange.id)

    def _settle(self, exchange: Exchange, *, answered: bool) -> None:
        del self.pending[exchange.id]
        exchange.ended = True
        if exchange.timer is not None:
            exchange.timer.cancel()
            exchange.timer = None
        self._requests.call_ended(exchange, answered=answered)
        if self.lost is not None and not any(self._calls()):
            self._drained.set()
        self.transport.finish(exchange.id, answered=answered)

    def _write_ended(self, request_id: int | None) -> None:
        if ended := self.unfinished_writes.pop(request_id, None):
            ended.set_result(None)

    def _calls(self) -> Iterator[Exchange]:
        return (exchange for exchange in self.pending.values() if not exchange.background)

    def _find(self, request_id: object) -> Exchange | None:
        return None if (number := _number(request_id)) is None else self.pending.get(number)

    def _answers_tool_listing(self, message: object) -> bool:
        exchange = self._find(message.get("id")) if isinstance(message, dict) and "result" in message else None
        return exchange is not None and exchange.label == "tools/list"

    def _salvage(self, line: bytes, origin: Exchange | None) -> bool:
        """Take the messages that share a line with junk. Returns whether there were any.

        Such a line may also be a server's log of its traffic. So what we sent ourselves is ignored, and a reply is held
        for a moment, in case the real one follows on a line of its own.
        """
        found = False
        for data in framing.messages_within(line):
            with contextlib.suppress(ValueError):
                message, found = framing.decode(data), True
                method, exchange = str(message.get("method", "")), self._find(message.get("id"))
                if origin or method in _THEIRS or (method.startswith("notifications/") and method not in _OURS):
                    self.dispatch(message, origin)
                elif exchange and not method and message not in self._requests.replies:
                    self._held[exchange.id] = message
                    self._loop.call_later(_SECOND_CHANCE, self._release, exchange.id)
        return found

    def _release(self, request_id: int) -> None:
        self.dispatch(self._held.pop(request_id, None))

    def _malformed(self, request_id: object, message: object = None) -> None:
        if exchange := self._find(request_id):
            error = errors.malformed(self.name, errors.words_in(message, self.redact, exchange.secrets))
            self._loop.call_later(_SECOND_CHANCE, self.fail, request_id, error)

    def _remark(self, message: dict[str, Any]) -> None:
        """An error that names no request may be about a notification, so it fails no call. It may explain a timeout."""
        latest = next((each for each in reversed(self.pending.values()) if each.sent and not each.background), None)
        if latest and not latest.remark and (words := errors.words_in(message, self.redact, latest.secrets)):
            latest.remark = f"Meanwhile it sent an error that names no request: {words}."

    def _on_request(self, method: str, request_id: object, params: dict[str, Any], origin: Exchange | None) -> None:
        if request_id is not None:
            self._requests.ask(request_id, method, params, self._askers(params, origin), origin)
        elif method == "notifications/progress":
            token = params.get("progressToken")
            if (exchange := self._find(token) or self.followed.get(str(token))) and exchange.on_progress:
                exchange.deadline.renew()
                exchange.on_progress(params)
        elif method != "notifications/cancelled":
            if method == "notifications/message":
                self._requests.relay_log(params, self._askers(params, origin), origin)
            self._listener.on_notification(self, method, params)
        elif self.version != REVISIONS[0]:
            self._requests.withdraw(params.get("requestId"))
        elif (exchange := self._find(params.get("requestId"))) and exchange.background:  # it ends a subscription
            self.fail(exchange.id, errors.lost(self.name, exchange, "the server cancelled it", sent=True))

    def _askers(self, params: dict[str, Any], origin: Exchange | None) -> Iterator[Exchange]:
        """The calls that a server's question may belong to."""
        if origin is not None and origin.id in self.pending:
            yield origin
            return
        calls = [exchange for exchange in self._calls() if exchange.sent]
        task_id = payloads.related_task(params)
        yield from [exchange for exchange in calls if task_id and exchange.task_id == task_id] or calls


def _number(request_id: object) -> int | None:
    """Some servers write our number back as text."""
    if isinstance(request_id, str) and request_id.isdecimal() and len(request_id) < 19:
        return int(request_id)
    return request_id if type(request_id) is int else None
