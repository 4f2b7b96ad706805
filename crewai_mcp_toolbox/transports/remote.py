"""What the two remote transports share: each message is a POST, whose failure is its own call's."""

import asyncio
import contextlib
import contextvars
import sys
from abc import abstractmethod
from collections import deque
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any

import httpx
from tenacity import AsyncRetrying, retry_if_exception, wait_random_exponential

from ..exceptions import MCPConnectionError
from ..runtime.tasks import Tasks
from . import mcp_headers
from .base import Exchange, NotSent, Receiver, Transport
from .bodies import TooLarge, content_type, read_start
from .http import HTTPClient
from .http_errors import NEVER_CONNECTED, SHORTAGE, is_shortage
from .oauth import sign_in_pause

_NOTICE_SECONDS = 30.0  # seconds for a POST that no call waits for
_TAIL = 1.0  # seconds for a stream to end after its reply, which lets its connection be used again
_MOST_CALLS, _MOST_OTHERS = 512, 32  # in flight; notices and probes are counted apart from calls and from each other
_ALWAYS = 8  # requests that one limiter lets in, however busy the others are
_CHECK = {"jsonrpc": "2.0", "id": "check", "method": "ping"}
_in_flight: list[None] = []  # an item for each request of the process, so that several loops can count without a lock


class SessionRefused(Exception):
    """The server does not know our session, so it has not run the request."""

    def __init__(self, error: MCPConnectionError) -> None:
        self.error = error


class RemoteTransport(Transport):
    def __init__(self, receiver: Receiver, http: HTTPClient, shutdown_timeout: float) -> None:
        self._receiver = receiver
        self._http = http
        self._failures = http.failures
        self._shutdown_timeout = shutdown_timeout
        self._opener = contextvars.copy_context()
        self._streams = Tasks()
        self._notices = Tasks()
        self._posts: dict[int, asyncio.Task[None]] = {}
        # These are separate, so that no cancellation or probe waits behind a backlog of calls.
        self._call_limit = _RequestLimiter(_MOST_CALLS)
        self._probe_limit, self._notice_limit = _RequestLimiter(_MOST_OTHERS), _RequestLimiter(_MOST_OTHERS)

    @abstractmethod
    def _request(self, message: dict[str, Any], caller: Exchange | None) -> AbstractAsyncContextManager[httpx.Response]:
        """POST a message with the headers of ``caller``."""

    @abstractmethod
    async def _post(self, message: dict[str, Any], exchange: Exchange) -> None:
        """POST a request, and pass on what its response brings."""

    async def _end_session(self) -> None:
        return None

    def send(self, message: dict[str, Any], exchange: Exchange | None = None) -> None:
        if exchange is None:
            _cancel_after(self._notices.start(self._send_notice(message, None)), _NOTICE_SECONDS)
        else:
            self._posts[exchange.id] = self._streams.start(self._send_request(message, exchange))

    def send_about(self, message: dict[str, Any], origin: Exchange) -> None:
        notice = self._send_notice(message, origin.another(background=True))
        _cancel_after(origin.context.copy().run(self._notices.start, notice), _NOTICE_SECONDS)

    async def begin_session(self, version: str) -> None:
        await self._notices.wait()

    def finish(self, request_id: int, *, answered: bool) -> None:
        post = self._posts.pop(request_id, None)
        if post is not None and answered:
            _cancel_after(post, _TAIL)
        elif post is not None and post is not asyncio.current_task():
            post.cancel()

    async def close(self, *, gently: bool) -> None:
        try:
            if gently:
                await self._notices.wait(self._shutdown_timeout * 0.3)
                self._opener.copy().run(self._notices.start, self._end_session())
                await self._notices.wait(self._shutdown_timeout * 0.3)
        finally:
            self._streams.cancel()
            self._notices.cancel()
        await self._streams.wait(self._shutdown_timeout * 0.2)
        await self._notices.wait(self._shutdown_timeout * 0.2)
        with contextlib.suppress(Exception):
            await self._http.close()

    def _send_message(
        self, url: httpx.URL, headers: dict[str, str], message: dict[str, Any], caller: Exchange | None
    ) -> AbstractAsyncContextManager[httpx.Response]:
        headers = {**mcp_headers.of_trace(message, caller.headers if caller else None), **headers}
        return self._http.request("POST", url, headers, self._receiver.wire.encode(message, caller), caller)

    def _show_failure(self, response: httpx.Response, body: bytes) -> None:
        """Only JSON is shown, since a gateway's page may echo the whole request."""
        self._receiver.wire.received(body if content_type(response).endswith("json") else b"", response.status_code)

    async def _send_request(self, message: dict[str, Any], exchange: Exchange) -> None:
        # Only a request that somebody waits for may open a browser.
        sign_in_pause.set(None if exchange.background else self._receiver.deadlines_paused)
        try:
            async with self._probe_limit if exchange.background else self._call_limit as waited:
                if waited:  # the server's share of the time begins now
                    exchange.deadline.renew()
                try:
                    await self._post(message, exchange)
                except Exception as failure:
                    # A probe fails at once: timing out would pass for a hung server.
                    if exchange.background or not _must_wait(exchange, failure):
                        raise
                    exchange.remark = SHORTAGE
                    await _retrying(exchange)(self._post, message, exchange)
        except Exception as failure:
            self._fail(exchange, failure)

    def _fail(self, exchange: Exchange, failure: Exception) -> None:
        if isinstance(failure, SessionRefused):
            self._receiver.fail(exchange.id, NotSent(failure.error))
            self._receiver.lose("the session has expired", drain=True)
        elif isinstance(failure, TooLarge):
            self._receiver.fail(exchange.id, self._receiver.too_large())
        elif isinstance(failure, NEVER_CONNECTED) and not is_shortage(failure):
            self._receiver.fail(exchange.id, NotSent(self._failures.broken(failure, sent=False)))
            self._receiver.lose("it cannot be reached", drain=True)
        else:
            exchange.cut |= isinstance(failure, httpx.TransportError)
            self._receiver.fail(exchange.id, self._failures.broken(failure, sent=exchange.sent))

    async def _send_notice(self, message: dict[str, Any], caller: Exchange | None) -> None:
        """Nobody waits for it, so calls and probes are left to notice a failure."""

        async def post() -> None:
            async with self._request(message, caller) as response:
                await read_start(response)

        sign_in_pause.set(None)
        with contextlib.suppress(Exception):
            async with self._notice_limit:
                await _retrying(None)(post)

    async def _check_session(self) -> tuple[int, bytes] | None:
        """The status and body that a ping with the opener's credentials gets, or None if it gets none."""

        async def ping() -> tuple[int, bytes] | None:
            with contextlib.suppress(httpx.HTTPError, MCPConnectionError):
                async with self._request(_CHECK, None) as response:
                    return response.status_code, await read_start(response)
            return None

        return await self._opener.copy().run(self._streams.start, ping())

    async def _session_is_unknown(self, exchange: Exchange) -> bool:
        """Whether a 404 means that the session is gone. A server may hide it from one caller and serve the rest."""
        is_openers = exchange.background and not exchange.begun
        if is_openers or not self._http.may_be_personal(exchange):
            return True
        answer = await self._check_session()
        return answer is None or answer[0] == 404


def _must_wait(exchange: Exchange | None, failure: BaseException) -> bool:
    return not (exchange and exchange.sent) and isinstance(failure, Exception) and is_shortage(failure)


def _retrying(exchange: Exchange | None) -> AsyncRetrying:
    """Waits out a shortage of descriptors. The request's deadline ends it."""
    wait = wait_random_exponential(multiplier=0.05, max=1)
    return AsyncRetrying(retry=retry_if_exception(partial(_must_wait, exchange)), wait=wait)


def _cancel_after(task: asyncio.Task[None], seconds: float) -> None:
    timer = asyncio.get_running_loop().call_later(seconds, task.cancel)
    task.add_done_callback(lambda _: timer.cancel())


class _RequestLimiter:
    """Bounds the requests in flight, each of which holds a descriptor. The rest wait in order.

    One limiter takes a quarter of the descriptors that the process may have, and all together about half.
    """

    def __init__(self, most: int) -> None:
        self._descriptors = _descriptor_limit()
        self._most = max(_ALWAYS, min(most, self._descriptors // 4))
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._inside = 0

    async def __aenter__(self) -> bool:
        """Returns whether it had to wait."""
        if not self._waiting and self._has_room():
            self._admit()
            return False
        turn = asyncio.get_running_loop().create_future()
        self._waiting.append(turn)
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():  # it was let in at the same moment
                await self.__aexit__()
            raise
        return True

    async def __aexit__(self, *_: object) -> None:
        self._inside -= 1
        _in_flight.pop()
        while self._waiting and self._has_room():
            if not (turn := self._waiting.popleft()).cancelled():
                self._admit()
                turn.set_result(None)

    def _admit(self) -> None:
        self._inside += 1
        _in_flight.append(None)

    def _has_room(self) -> bool:
        return self._inside < _ALWAYS or (self._inside < self._most and len(_in_flight) < self._descriptors // 2)


def _descriptor_limit() -> int:
    if sys.platform == "win32":
        return sys.maxsize
    import resource

    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return sys.maxsize if soft == resource.RLIM_INFINITY else soft
