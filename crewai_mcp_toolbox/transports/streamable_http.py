"""The Streamable HTTP transport."""

import asyncio
import contextlib
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from time import monotonic
from typing import Any

import httpx
from tenacity import AsyncRetrying, retry_if_exception_type, wait_exponential

from ..exceptions import MCPConnectionError
from . import framing, mcp_headers
from .base import TOOLS_CHANGED, Exchange, Receiver
from .bodies import TooLarge, content_type, is_event_stream, read_start, read_whole
from .http import HTTPClient
from .http_errors import NEVER_CONNECTED, is_shortage
from .oauth import sign_in_pause
from .remote import RemoteTransport, SessionRefused

_POST = {"accept": "application/json, text/event-stream", "content-type": "application/json"}
_LISTEN_OPENS = 0.25  # seconds that a start waits for the GET stream; some servers send no headers until an event
_LISTEN_PAUSE, _LONGEST_LISTEN_PAUSE = 1.0, 30.0
_RESUME_PAUSE, _LONGEST_RESUME_PAUSE = 0.1, 2.0
_REFUSED_FOR = 4.0  # seconds of refusals after which the rest of a stream is taken to be gone
_NO_SUCH_STREAM = (404, 405, 410)
_BUSY = (408, 409, 425, 429)


class _TryAgain(Exception):
    """A GET brought nothing new."""


@dataclass
class _Position:
    """Where an event stream stands, for resuming it."""

    id: str | None = None
    retry: float | None = None  # seconds, if the server has named any
    ending: str = "the stream ended"
    refused_since: float | None = None

    def pause(self, default: float) -> float:
        return default if self.retry is None else max(self.retry, 0.01)

    def retrying(self, default: float, longest: float) -> AsyncRetrying:
        least = self.pause(default)
        wait = wait_exponential(multiplier=default, min=least, max=max(least, longest))
        return AsyncRetrying(retry=retry_if_exception_type(_TryAgain), wait=wait)


class StreamableTransport(RemoteTransport):
    kind = "http"

    def __init__(self, receiver: Receiver, http: HTTPClient, shutdown_timeout: float) -> None:
        super().__init__(receiver, http, shutdown_timeout)
        self._session: dict[str, str] = {}
        self._first_get = asyncio.Event()  # set once it has been answered, or has failed
        self._has_listened = False

    async def open(self) -> None:
        """The first POST makes the connection."""

    def send_about(self, message: dict[str, Any], origin: Exchange) -> None:
        # In revision 2026-07-28, closing a request's stream cancels it. Only a task outlives its stream.
        if not origin.stateless or message.get("method") == "tasks/cancel":
            super().send_about(message, origin)

    async def begin_session(self, version: str) -> None:
        self._session["mcp-protocol-version"] = version
        await super().begin_session(version)
        self._streams.start(self._listen())
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._first_get.wait(), _LISTEN_OPENS)

    def _request(self, message: dict[str, Any], caller: Exchange | None) -> AbstractAsyncContextManager[httpx.Response]:
        headers = {**_POST, **(mcp_headers.of_message(message) or self._session)}
        return self._send_message(self._http.url, headers, message, caller)

    def _get(self, position: _Position, caller: Exchange | None) -> AbstractAsyncContextManager[httpx.Response]:
        headers = {"accept": "text/event-stream", **self._session}
        if position.id:
            headers["last-event-id"] = position.id
        return self._http.request("GET", self._http.url, headers, None, caller)

    async def _post(self, message: dict[str, Any], exchange: Exchange) -> None:
        opens = message["method"] == "initialize"
        if opens:  # a handshake may try several revisions
            self.has_session, self._session = False, {}
        position = _Position()
        async with self._request(message, exchange) as response:
            if not exchange.background:
                self.last_status = response.status_code
            if opens and response.is_success and (session := response.headers.get("mcp-session-id")):
                self.has_session, self._session["mcp-session-id"] = True, session
            if not is_event_stream(response):
                return await self._plain_reply(response, exchange)
            await self._relay(response, position, exchange)
        while exchange.id in self._receiver.pending:  # until its deadline
            if position.id is None or exchange.stateless:
                exchange.cut = True
                raise self._failures.cut(position.ending)
            await asyncio.sleep(position.pause(_RESUME_PAUSE))
            await position.retrying(_RESUME_PAUSE, _LONGEST_RESUME_PAUSE)(self._resume, position, exchange)

    async def _plain_reply(self, response: httpx.Response, exchange: Exchange) -> None:
        code = response.status_code
        may_answer = response.is_success or code == 400 or (code == 404 and exchange.stateless)
        whole = may_answer and content_type(response).endswith("json")
        body = await (read_whole(response) if whole else read_start(response))
        if not (is_reply := response.is_success and whole and body):
            self._show_failure(response, body)
        if is_reply:
            self._receiver.receive(body, exchange)
        elif await self._session_is_refused(code, body, exchange):
            raise SessionRefused(self._failures.unexpected(response, body, exchange.secrets, refused=True))
        elif may_answer:
            with contextlib.suppress(ValueError):
                reply = framing.decode(body)
                if isinstance(reply, dict) and isinstance(reply.get("error"), dict):
                    # The response is this request's, whatever id it gives.
                    self._receiver.dispatch({**reply, "id": exchange.id})
        if exchange.id in self._receiver.pending:
            raise self._failures.unexpected(response, body, exchange.secrets)

    async def _session_is_refused(self, code: int, body: bytes, exchange: Exchange) -> bool:
        if not self.has_session or exchange.stateless:
            return False
        if code == 400 and b"session" in body.lower():
            # Many servers say 400 where the specification says 404. A tool's own error could read the same, so check.
            answer = await self._check_session()
            return answer is not None and answer[0] == 400 and b"session" in answer[1].lower()
        return code == 404 and await self._session_is_unknown(exchange)

    async def _relay(self, response: httpx.Response, position: _Position, origin: Exchange | None) -> None:
        """Pass a stream's messages on until it ends or is cut."""
        try:
            async for event in self._http.events(response):
                position.id = event.id or position.id
                if event.retry is not None and 0 <= event.retry < 10**9:
                    position.retry = event.retry / 1000
                if event.event == "message" and event.data:
                    self._receiver.receive(event.data.encode(), origin)
                elif event.event == "error" and event.data:
                    position.ending = self._failures.quoted(event.data, origin.secrets if origin else ())
        except httpx.TransportError as failure:
            position.ending = type(failure).__name__

    async def _resume(self, position: _Position, exchange: Exchange) -> None:
        """Ask for the rest of a stream. The request has run by now, so no failure here may pass for "unsent"."""
        before, refusal = position.id, None
        try:
            async with self._get(position, exchange) as response:
                code = response.status_code
                if is_event_stream(response):
                    await self._relay(response, position, exchange)
                elif not response.is_server_error and code not in _BUSY:
                    refusal = f"{position.ending}, then HTTP {code} on resuming"
                    if code in _NO_SUCH_STREAM:
                        position.id, position.ending = None, refusal
        except (httpx.HTTPError, MCPConnectionError) as failure:
            if isinstance(failure, (*NEVER_CONNECTED, MCPConnectionError)) and not is_shortage(failure):
                refusal = position.ending
        position.refused_since = None if refusal is None else position.refused_since or monotonic()
        if refusal and position.refused_since and monotonic() - position.refused_since > _REFUSED_FOR:
            position.id, position.ending = None, refusal
        if position.id == before and exchange.id in self._receiver.pending:
            raise _TryAgain

    async def _listen(self) -> None:
        """The stream for messages that belong to no request. Calls and probes notice an outage, not this."""
        sign_in_pause.set(None)
        position = _Position()
        while await position.retrying(_LISTEN_PAUSE, _LONGEST_LISTEN_PAUSE)(self._listen_once, position):
            await asyncio.sleep(max(position.pause(_LISTEN_PAUSE), _RESUME_PAUSE))

    async def _listen_once(self, position: _Position) -> bool:
        """Returns whether the server offers such a stream."""
        is_first = not self._first_get.is_set()
        try:
            async with self._get(position, None) as response:
                self._first_get.set()
                if is_event_stream(response):
                    self._has_listened = True
                    if not is_first:  # it may have been redeployed, and with no session nothing else tells
                        self._receiver.dispatch_own(TOOLS_CHANGED)
                    await self._relay(response, position, None)
                    return True
                if not self._has_listened and (response.status_code == 405 or not response.is_error):
                    return False
                if response.status_code in (400, *_NO_SUCH_STREAM):  # it may have forgotten that event
                    position.id = None
        except TooLarge:
            position.id = None
        except Exception:
            self._first_get.set()
        raise _TryAgain

    async def _end_session(self) -> None:
        if self.has_session:
            sign_in_pause.set(None)
            with contextlib.suppress(Exception):
                async with self._http.request("DELETE", self._http.url, self._session):
                    pass
