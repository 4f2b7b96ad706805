"""The older HTTP+SSE transport: one stream brings every message, and names the address to post to."""

import asyncio
import contextlib
import copy
from contextlib import AbstractAsyncContextManager
from typing import Any

import httpx

from ..exceptions import MCPConnectionError
from ..helpers.redaction import MASK
from . import framing
from .base import Exchange, Receiver
from .bodies import TooLarge, is_event_stream, read_start
from .http import HTTPClient
from .oauth import sign_in_pause
from .remote import RemoteTransport, SessionRefused

_LAST_POSTS = 0.5  # seconds
_LONGEST_SEGMENT = 20  # characters; a longer part of a path may be a session id


class SSETransport(RemoteTransport):
    kind = "sse"
    has_session = True

    def __init__(self, receiver: Receiver, http: HTTPClient, shutdown_timeout: float) -> None:
        super().__init__(receiver, http, shutdown_timeout)
        self._address: asyncio.Future[httpx.URL] = asyncio.get_running_loop().create_future()
        self._accepted: set[int] = set()
        self._ended: MCPConnectionError | None = None

    async def open(self) -> None:
        self._streams.start(self._read())
        await self._address

    def finish(self, request_id: int, *, answered: bool) -> None:
        self._accepted.discard(request_id)
        super().finish(request_id, answered=answered)

    async def _read(self) -> None:
        sign_in_pause.set(self._receiver.deadlines_paused)
        try:
            async with self._http.request("GET", self._http.url, {"accept": "text/event-stream"}) as response:
                if not is_event_stream(response):
                    raise self._failures.unexpected(response, await read_start(response))
                async for event in self._http.events(response):
                    if event.event == "endpoint" and not self._address.done():
                        self._address.set_result(self._checked(event.data))
                    elif event.event == "message" and event.data:
                        self._receiver.receive(event.data.encode())
            error = self._failures.cut("the event stream ended")
        except TooLarge:
            error = self._receiver.too_large()
        except Exception as failure:
            error = self._failures.broken(failure, sent=self._address.done())
        if not self._address.done():
            self._address.set_exception(error)
            return
        # A POST still under way may yet prove that its call never ran, so it is left to find out.
        self._ended = error
        self._receiver.lose("the event stream ended", drain=True)
        for request_id in list(self._accepted):
            self._receiver.fail(request_id, copy.copy(error))
        # Some servers answer a POST only once the tool is done, and no reply can come now.
        asyncio.get_running_loop().call_later(_LAST_POSTS, self._receiver.lose, "the event stream ended")

    def _checked(self, data: str) -> httpx.URL:
        self.recognized = True
        address = self._http.url.join(data.strip())
        if not self._http.same_origin(address):
            remedy = "Credentials are not sent there. Fix the server's public address."
            raise self._failures.error("named another origin for its messages", remedy, sent=False)
        return address

    def _request(self, message: dict[str, Any], caller: Exchange | None) -> AbstractAsyncContextManager[httpx.Response]:
        return self._send_message(self._address.result(), {"content-type": "application/json"}, message, caller)

    async def _post(self, message: dict[str, Any], exchange: Exchange) -> None:
        async with self._request(message, exchange) as response:
            body = await read_start(response)
        if not response.is_success:
            self._show_failure(response, body)
        if response.status_code == 404:  # the address holds the session id
            error = self._failures.unexpected(response, body, exchange.secrets, refused=True, remedy=self._misrouted())
            raise SessionRefused(error) if await self._session_is_unknown(exchange) else error
        if not response.is_success or body.lstrip().startswith(b"<"):  # a page, where "Accepted" was due
            raise self._failures.unexpected(response, body, exchange.secrets)
        with contextlib.suppress(ValueError):
            if error_member := framing.error_in(framing.decode(body)):  # no reply will follow on the stream
                self._receiver.dispatch({"jsonrpc": "2.0", "id": exchange.id, "error": error_member})
        if self._ended is not None:
            raise copy.copy(self._ended)
        if exchange.id in self._receiver.pending:
            self._accepted.add(exchange.id)

    def _misrouted(self) -> str:
        address = self._address.result()
        path = "/".join(MASK if len(part) > _LONGEST_SEGMENT else part for part in address.path.split("/"))
        shown = self._failures.masked(f"{address.scheme}://{address.netloc.decode()}{path}")
        return (
            f"That came from {shown}, the address that the server announced for messages. "
            "If a proxy puts a prefix before its path, make the server announce that prefix too."
        )
