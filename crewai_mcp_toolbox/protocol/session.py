"""The SDK's ``ClientSession``, through which each request goes. The client's whole use of SDK 1 or 2 is here.

The SDK is slow to import, so this module is imported while the first server boots.
"""

import asyncio
import contextlib
import itertools
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, cast

import mcp
import sniffio
from anyio import EndOfStream
from anyio.abc import ObjectReceiveStream, ObjectSendStream, TaskStatus
from mcp import ClientSession, types
from mcp.shared.message import ClientMessageMetadata, SessionMessage
from pydantic import RootModel, ValidationError

from ..transports.base import Exchange
from .errors import Refusal

Reply = types.JSONRPCResponse | types.JSONRPCError
Send = Callable[[dict[str, Any], Exchange], None]

# The SDK's open models. Its typed ones refuse a whole result for one odd block.
_Request = types.Request[dict[str, Any], str]
_Result = RootModel[dict[str, Any]]


class Session(ABC):
    """A request must not be cancelled while it waits. ``interrupt`` ends it early, with its exchange's error."""

    def __init__(self, session: ClientSession) -> None:
        self._session = session
        self._may_exit = asyncio.Event()
        sniffio.thread_local.name = "asyncio"  # or anyio would find that out ten times a request
        self._entered = asyncio.ensure_future(self._run())

    @abstractmethod
    async def request(self, method: str, params: dict[str, Any], exchange: Exchange) -> dict[str, Any]:
        """The result. Raises ``Refusal`` for the server's error."""

    @abstractmethod
    def deliver(self, reply: Reply) -> None: ...

    def read_reply(self, message: dict[str, Any], request_id: int) -> Reply:
        """Raises ValueError if it is malformed."""
        kind = types.JSONRPCResponse if message.get("error") is None else types.JSONRPCError
        return kind.model_validate({**message, "id": request_id})

    def interrupt(self, request_id: int) -> None:
        error = types.ErrorData(code=types.CONNECTION_CLOSED, message="interrupted")
        self.deliver(types.JSONRPCError(jsonrpc="2.0", id=request_id, error=error))

    async def close(self) -> None:
        self._end_replies()
        await asyncio.wait([self._entered])

    def _end_replies(self) -> None:
        self._may_exit.set()

    async def _run(self) -> None:
        async with self._session:  # entered and left in one task, as the SDK requires
            await self._may_exit.wait()


def open_session(send: Send) -> Session:
    return _OnSDK1(send) if hasattr(mcp, "McpError") else _OnSDK2(send)


def _failure(exchange: Exchange, error: types.ErrorData) -> BaseException:
    return exchange.error or Refusal(error.code, error.message, error.data)


class _OnSDK2(Session):
    """It is the session's dispatcher, so it numbers the requests and matches their replies.

    The session refuses a whole result for one odd block, so the result goes to the caller and not through the session.
    """

    def __init__(self, send: Send) -> None:
        self._send = send
        self._ids = itertools.count()
        self._sending: dict[object, tuple[int, Exchange]] = {}  # by task, since the session passes nothing along
        self._replies: dict[object, asyncio.Future[Reply]] = {}
        super().__init__(cast(Any, ClientSession)(dispatcher=self))

    async def request(self, method: str, params: dict[str, Any], exchange: Exchange) -> dict[str, Any]:
        request_id = next(self._ids)
        self._sending[asyncio.current_task()] = request_id, exchange
        try:
            with contextlib.suppress(ValidationError):
                await self._session.send_request(cast(Any, _Request(method=method, params=params)), _Result)
            reply = await self._replies[request_id]
        finally:
            del self._sending[asyncio.current_task()]
            self._replies.pop(request_id, None)
        if isinstance(reply, types.JSONRPCError):
            raise _failure(exchange, reply.error)
        return reply.result

    def deliver(self, reply: Reply) -> None:
        self._replies[reply.id].set_result(reply)

    async def send_raw_request(self, method: str, params: dict[str, Any], _: object = None) -> dict[str, Any]:
        request_id, exchange = self._sending[asyncio.current_task()]
        self._replies[request_id] = asyncio.get_running_loop().create_future()
        self._send({"jsonrpc": "2.0", "id": request_id, "method": method, "params": params}, exchange)
        return {}

    async def run(self, *_: object, task_status: TaskStatus[None]) -> None:
        """The connection does the receiving, so there is no loop to run."""
        task_status.started()


class _OnSDK1(Session):
    """The session numbers the requests and matches their replies, over a pair of streams.

    Its receive loop has two traps. It ends for good if a waiter is cancelled just as its reply arrives, which is why a
    request is interrupted and never cancelled. And it awaits a server's requests inline, which would stall every reply
    while a person thinks, so it is fed replies only.
    """

    def __init__(self, send: Send) -> None:
        self._incoming = _Incoming()
        outgoing = _Outgoing(send, on_close=lambda: self._may_exit.set())  # the loop closes it after the last reply
        super().__init__(ClientSession(cast(Any, self._incoming), cast(Any, outgoing)))

    async def request(self, method: str, params: dict[str, Any], exchange: Exchange) -> dict[str, Any]:
        request = cast(Any, _Request(method=method, params=params))
        try:
            return (await self._session.send_request(request, _Result, metadata=_Metadata(exchange=exchange))).root
        except mcp.McpError as failure:
            raise _failure(exchange, failure.error) from None

    def deliver(self, reply: Reply) -> None:
        self._incoming.put(SessionMessage(types.JSONRPCMessage(reply)))

    def _end_replies(self) -> None:
        self._incoming.put(None)


@dataclass
class _Metadata(ClientMessageMetadata):
    exchange: Exchange = field(kw_only=True)


class _Outgoing(ObjectSendStream[SessionMessage]):
    """Hands each request over in its sender's own task, and so in its caller's context."""

    def __init__(self, send: Send, on_close: Callable[[], None]) -> None:
        self._send, self._on_close = send, on_close

    async def send(self, item: SessionMessage) -> None:
        request = cast(types.JSONRPCRequest, item.message.root)
        message = {"jsonrpc": "2.0", "id": request.id, "method": request.method, "params": request.params}
        self._send(message, cast(_Metadata, item.metadata).exchange)

    async def aclose(self) -> None:
        self._on_close()


class _Incoming(ObjectReceiveStream[SessionMessage]):
    """The replies. anyio's memory stream would cost each of them two more turns of the loop."""

    def __init__(self) -> None:
        self._queue: deque[SessionMessage] = deque()
        self._arrived: asyncio.Future[None] | None = None
        self._ended = False

    def put(self, message: SessionMessage | None) -> None:
        """``None`` ends the stream, after what is queued."""
        if message is None:
            self._ended = True
        else:
            self._queue.append(message)
        if self._arrived is not None and not self._arrived.done():
            self._arrived.set_result(None)

    async def receive(self) -> SessionMessage:
        while not self._queue:
            if self._ended:
                raise EndOfStream
            self._arrived = asyncio.get_running_loop().create_future()
            await self._arrived
        return self._queue.popleft()

    async def aclose(self) -> None:
        self.put(None)
