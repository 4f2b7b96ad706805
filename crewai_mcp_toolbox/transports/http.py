"""HTTP for both remote transports: headers, credentials, redirects and limits."""

import contextlib
import os
import ssl
from collections.abc import AsyncIterator, Mapping
from functools import partial
from typing import Any

import anyio
import httpx
from httpx_sse import ServerSentEvent

from ..exceptions import MCPConfigError
from ..helpers.redaction import Redactor, safe_url, secrets_in
from ..helpers.threads import ThreadPool
from ..runtime.callbacks import ask
from ..settings import Remote
from ..settings.targets import check_headers
from . import bodies, mirror
from .base import Exchange
from .bodies import TooLarge, content_type, is_event_stream
from .http_errors import Failures
from .pool import Pool, origin

__all__ = ["HTTPClient", "TooLarge", "fetch", "tls_context"]

Headers = Mapping[str, str | bytes]

_MOST_REDIRECTS = 5
_ERROR_BYTES, _ERROR_SECONDS = 1 << 16, 1.0  # for the body of a response whose status has already told the failure
_NO_AUTH = httpx.Auth()
_SPENT = httpx.ByteStream(b"")
_DEFAULTS = {"accept": "*/*", "accept-encoding": "identity", "user-agent": f"python-httpx/{httpx.__version__}"}
_PROTOCOL_HEADERS = frozenset(
    {"accept", "accept-encoding", "connection", "host", "last-event-id", "transfer-encoding", "upgrade"}
    | {"content-encoding", "content-length", "content-type"}
    | {"mcp-method", "mcp-name", "mcp-protocol-version", "mcp-session-id"}
)


class _UnloggedURL(httpx.URL):
    """httpx logs each request's URL, and some hold a key. It connects by the parts, not by this text."""

    def __str__(self) -> str:
        return safe_url(super().__str__())


class _NoCookies(httpx.Cookies):
    def extract_cookies(self, response: httpx.Response) -> None:
        return None


class _Client(httpx.AsyncClient):
    """httpx would keep the cookies of every response, and so pass one caller's on to the next."""

    cookies: Any = _NoCookies()


def tls_context(verify: bool | str | ssl.SSLContext) -> ssl.SSLContext:
    if not isinstance(verify, str):
        return httpx.create_ssl_context(verify)
    try:
        if os.path.isdir(verify):
            return ssl.create_default_context(capath=verify)
        return ssl.create_default_context(cafile=verify)
    except OSError as error:
        raise MCPConfigError(f"verify={verify!r} cannot be read ({error.strerror}). Give a PEM file of CAs.") from None


def _new_client(
    tls: ssl.SSLContext, limit: int, *, of_session: bool, auth: httpx.Auth | None = None
) -> httpx.AsyncClient:
    """It keeps URLs out of the log and caps each body. In a session, an event stream's reader caps each event."""

    async def on_request(request: httpx.Request) -> None:
        request.url = _UnloggedURL(request.url)

    async def on_response(response: httpx.Response) -> None:
        response.request.url = httpx.URL(response.request.url)
        bodies.limit_body(response, None if of_session and is_event_stream(response) else limit)

    return _Client(
        auth=auth,
        transport=Pool(tls, of_session=of_session),
        timeout=None,  # each request has its deadline
        event_hooks={"request": [on_request], "response": [on_response]},
    )


async def fetch(request: httpx.Request, tls: ssl.SSLContext, *, seconds: float, limit: int) -> httpx.Response:
    """One whole exchange outside any session. httpx's own timeout is per read, so a dripping answer outlasts it."""
    async with _new_client(tls, limit, of_session=False) as client:
        with anyio.fail_after(seconds):
            return await client.send(request)


class HTTPClient:
    def __init__(
        self, name: str, remote: Remote, *, auth: httpx.Auth | None, tls: ssl.SSLContext, limit: int, redact: Redactor
    ) -> None:
        self.url = httpx.URL(remote.url)
        self.failures = Failures(name, remote.url, redact)
        self._headers = remote.headers if callable(remote.headers) else _lowered(remote.headers)
        self._asks_user = callable(remote.headers) or isinstance(remote.auth, httpx.Auth)
        self._limit = limit
        self._redact = redact
        self._client = _new_client(tls, limit, of_session=True, auth=auth)
        self._cookies = httpx.Cookies()
        self._call_threads, self._other_threads = ThreadPool(), ThreadPool()  # so that no ping waits behind calls

    async def close(self) -> None:
        await self._client.aclose()

    def same_origin(self, url: httpx.URL) -> bool:
        return origin(url) == origin(self.url)

    def may_be_personal(self, exchange: Exchange | None) -> bool:
        """Whether the request may carry other credentials than those that opened the session."""
        return self._asks_user or bool(exchange and exchange.headers)

    @contextlib.asynccontextmanager
    async def request(
        self, method: str, url: httpx.URL, headers: Headers, body: bytes | None = None, caller: Exchange | None = None
    ) -> AsyncIterator[httpx.Response]:
        """Follows a redirect only if it keeps the origin and the method.

        The protocol's ``headers`` win over the caller's, and those over the connection's.
        """
        own = _lowered(caller.headers) if caller and caller.headers else {}
        own = {name: value for name, value in own.items() if name not in _PROTOCOL_HEADERS}
        given = await self._ask_headers(caller) if callable(self._headers) else self._headers
        self._learn(own, caller)
        merged: dict[str, Any] = {**_DEFAULTS, **given, **own, **headers}
        send = partial(self._client.send, auth=_NO_AUTH) if "authorization" in own else self._client.send
        for left in reversed(range(_MOST_REDIRECTS + 1)):
            request = httpx.Request(method, url, headers=merged, content=body, cookies=self._cookies or None)
            response = await send(request, stream=True)
            if "set-cookie" in response.headers and all(map(mirror.is_parameter, own)):
                self._cookies.extract_cookies(response)
            following = response.next_request
            if not left or following is None or following.method != method or not self.same_origin(following.url):
                break
            await response.aclose()
            url = following.url.copy_with(userinfo=url.userinfo)
        if (credentials := response.request.headers.get("authorization")) != merged.get("authorization"):
            self._learn({"authorization": credentials or ""}, caller)
        try:
            yield response
        finally:
            await response.aclose()
            response.stream = _SPENT  # httpx's refers back to the response, and that cycle would keep the whole call

    async def read(self, response: httpx.Response) -> bytes:
        """Raises ``TooLarge``. An event stream is not for this."""
        return b"".join([part async for part in response.aiter_raw()])

    async def read_start(self, response: httpx.Response) -> bytes:
        """What a failed response says, as far as that comes promptly. Of an event stream, its first data."""
        body = b""
        with anyio.move_on_after(_ERROR_SECONDS), contextlib.suppress(httpx.HTTPError, TooLarge):
            if content_type(response) == "text/event-stream":
                async for event in bodies.events(response, _ERROR_BYTES):
                    if event.data:
                        return event.data.encode()
                return b""
            async for part in response.aiter_raw():
                if len(body := body + part) >= _ERROR_BYTES:
                    break
        return body[:_ERROR_BYTES]

    def events(self, response: httpx.Response) -> AsyncIterator[ServerSentEvent]:
        return bodies.events(response, self._limit)

    def _learn(self, headers: Mapping[str, str], caller: Exchange | None) -> None:
        if headers:
            secrets = secrets_in({key: value for key, value in headers.items() if not mirror.is_parameter(key)})
            self._redact.learn(secrets)
            if caller is not None:  # the redactor keeps only the latest, and many more may be in flight
                caller.secrets = tuple({*caller.secrets, *secrets})

    async def _ask_headers(self, caller: Exchange | None) -> Mapping[str, str]:
        assert callable(self._headers)
        is_call = caller is not None and not caller.background and not caller.sent
        try:
            headers = check_headers(
                await ask(self._headers, pool=self._call_threads if is_call else self._other_threads)
            )
        except Exception as error:
            words = str(error) if isinstance(error, MCPConfigError) else type(error).__name__
            what = f"was not asked, since the headers callable failed ({words})"
            raise self.failures.error(what, "Make it return a dict of headers.", sent=False) from None
        self._learn(headers, caller)
        self._redact.given = headers
        return _lowered(headers)


def _lowered(headers: Mapping[str, str]) -> dict[str, str]:
    return {name.lower(): value for name, value in headers.items()}
