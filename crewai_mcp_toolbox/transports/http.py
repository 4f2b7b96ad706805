"""HTTP for both remote transports: headers, credentials, redirects and limits."""

import asyncio
import contextlib
import os
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING

import anyio
import httpx
from httpx_sse import ServerSentEvent

from ..exceptions import MCPConfigError
from ..helpers.redaction import Redactor, secrets_in
from ..runtime.dispatch import ask
from ..settings import Remote
from ..settings.targets import check_headers
from . import bodies, mcp_headers
from .base import Exchange
from .bodies import TooLarge
from .http_errors import Failures

if TYPE_CHECKING:
    from .network import Network

__all__ = ["AuthFlow", "HTTPClient", "TooLarge", "fetch", "tls_context"]

Headers = Mapping[str, str]

_MOST_REDIRECTS = 5
_PROTOCOL_HEADERS = frozenset(
    {"accept", "accept-encoding", "connection", "host", "last-event-id", "transfer-encoding", "upgrade"}
    | {"content-encoding", "content-length", "content-type"}
    | {"mcp-method", "mcp-name", "mcp-protocol-version", "mcp-session-id"}
)


def tls_context(verify: bool | str | ssl.SSLContext) -> ssl.SSLContext:
    if not isinstance(verify, str):
        return httpx.create_ssl_context(verify)
    try:
        if os.path.isdir(verify):
            return ssl.create_default_context(capath=verify)
        return ssl.create_default_context(cafile=verify)
    except OSError as error:
        raise MCPConfigError(f"verify={verify!r} cannot be read ({error.strerror}). Give a PEM file of CAs.") from None


def _network(tls: ssl.SSLContext, limit: int, *, streams: bool) -> "Network":
    from .network import Network

    return Network(tls, limit, streams=streams)


async def fetch(request: httpx.Request, tls: ssl.SSLContext, *, seconds: float, limit: int) -> httpx.Response:
    """One request outside any session, with its whole body read within ``seconds``."""
    async with contextlib.aclosing(_network(tls, limit, streams=False)) as network:
        with anyio.fail_after(seconds):
            async with contextlib.aclosing(await network.send(request)) as response:
                await response.aread()
                return response


class AuthFlow(httpx.Auth):
    """An auth made of a function, which may hold the user's own auth weakly."""

    def __init__(self, flow: Callable[[httpx.Request], AsyncGenerator[httpx.Request, httpx.Response]]) -> None:
        self._flow = flow

    def async_auth_flow(self, request: httpx.Request) -> AsyncGenerator[httpx.Request, httpx.Response]:
        return self._flow(request)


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
        self._network = _network(tls, limit, streams=True)
        self._auth = auth or (httpx.BasicAuth(self.url.username, self.url.password) if self.url.userinfo else None)
        self._cookies = httpx.Cookies()

    async def close(self) -> None:
        await self._network.aclose()

    def same_origin(self, url: httpx.URL) -> bool:
        return (url.scheme, url.netloc) == (self.url.scheme, self.url.netloc)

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
        merged = httpx.Headers({**given, **own, **headers}, encoding="utf-8")
        auth = None if "authorization" in own else self._auth
        for left in reversed(range(_MOST_REDIRECTS + 1)):
            request = httpx.Request(method, url, headers=merged, content=body, cookies=self._cookies or None)
            response = await self._network.send(request, auth, partial(_mark_sent, caller) if caller else None)
            if "set-cookie" in response.headers and all(map(mcp_headers.is_parameter, own)):
                self._cookies.extract_cookies(response)
            following = response.next_request
            if not left or following is None or following.method != method or not self.same_origin(following.url):
                break
            await response.aclose()
            url = following.url
        if (credentials := response.request.headers.get("authorization")) != merged.get("authorization"):
            self._learn({"authorization": credentials or ""}, caller)
        try:
            yield response
        finally:
            await response.aclose()

    def events(self, response: httpx.Response) -> AsyncIterator[ServerSentEvent]:
        return bodies.events(response, self._limit)

    def _learn(self, headers: Mapping[str, str], caller: Exchange | None) -> None:
        if headers:
            secrets = secrets_in({key: value for key, value in headers.items() if not mcp_headers.is_parameter(key)})
            self._redact.learn(secrets)
            if caller is not None:  # the redactor keeps only the latest, and many more may be in flight
                caller.secrets = tuple({*caller.secrets, *secrets})

    async def _ask_headers(self, caller: Exchange | None) -> Mapping[str, str]:
        assert callable(self._headers)
        try:
            headers = check_headers(await ask(self._headers))
        except Exception as error:
            words = str(error) if isinstance(error, MCPConfigError) else type(error).__name__
            what = f"was not asked, since the headers callable failed ({words})"
            raise self.failures.error(what, "Make it return a dict of headers.", sent=False) from None
        self._learn(headers, caller)
        self._redact.given = headers
        return _lowered(headers)


def _mark_sent(exchange: Exchange) -> None:
    if exchange.ended and not exchange.sent:  # it was given up, and a library swallowed the cancellation
        raise asyncio.CancelledError
    exchange.sent, exchange.remark = True, ""


def _lowered(headers: Mapping[str, str]) -> dict[str, str]:
    return {name.lower(): value for name, value in headers.items()}
