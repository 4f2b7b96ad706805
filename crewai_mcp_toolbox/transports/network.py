"""Sends HTTP requests with aiohttp, which keeps the connections, reaches the proxies and unpacks the bodies.

Requests and responses are httpx's objects, because ``auth`` is an ``httpx.Auth``. httpx's own client is not used: a
request costs it several times the CPU, and more with each one in flight. It also unpacks a body with no bound, logs
each URL, and keeps every response's cookies. aiohttp is slow to import, so this module is imported on first use.
"""

import asyncio
import contextlib
import io
import ipaddress
import re
import ssl
from collections.abc import AsyncIterator, Callable
from types import SimpleNamespace
from typing import Any
from urllib import request as urllib

import aiohttp
import aiohttp_socks
import httpx
import yarl
from aiohttp.http_exceptions import ContentEncodingError

from ..version import __version__
from .bodies import TooLarge, is_event_stream
from .http_errors import UnusableProxy, causes

_KEEP_ALIVE = 2.0  # under the 5 s of uvicorn and Node, so that we never write to a connection as they close it
_LONGEST_HEADER = 1 << 16  # bytes
_ONE_WRITE = 1 << 16  # bytes; a longer body is written in parts, so that the loop can turn meanwhile
_SOCKS_PORT = 1080
_DEFAULT_HEADERS = {"accept-encoding": "identity", "user-agent": f"crewai-mcp-toolbox/{__version__}"}


class Network:
    """The connections of one client. It follows no redirect, keeps no cookie, and never repeats a POST."""

    def __init__(self, tls: ssl.SSLContext, limit: int, *, streams: bool) -> None:
        """A body may have ``limit`` bytes, unpacked. With ``streams``, an event stream's reader limits each event."""
        self._tls, self._limit, self._streams = tls, limit, streams
        self._sessions: dict[str, aiohttp.ClientSession] = {}  # by origin, since that decides the proxy

    async def send(
        self, request: httpx.Request, auth: httpx.Auth | None = None, before_write: Callable[[], None] | None = None
    ) -> httpx.Response:
        """The response, whose body is still to be read. The caller must close it.

        ``before_write`` is called once the request has a connection, and may raise to keep it from being written.
        Any failure before that moment is an ``httpx.ConnectError`` or ``httpx.ProxyError``.
        """
        if auth is None:
            return await self._send_once(request, before_write)
        async with contextlib.aclosing(auth.async_auth_flow(request)) as flow:
            request = await anext(flow)
            while True:
                response = await self._send_once(request, before_write)
                async with contextlib.AsyncExitStack() as superseded:
                    superseded.push_async_callback(response.aclose)
                    try:
                        request = await flow.asend(response)
                    except StopAsyncIteration:
                        superseded.pop_all()
                        return response

    async def aclose(self) -> None:
        for session in list(self._sessions.values()):
            await session.close()

    async def _send_once(self, request: httpx.Request, before_write: Callable[[], None] | None) -> httpx.Response:
        url = request.url
        origin = f"{url.scheme}://{url.netloc.decode()}"
        if origin not in self._sessions:
            self._sessions[origin] = _new_session(self._tls, proxy_for(url))
        body = await request.aread()
        progress = SimpleNamespace(before_write=before_write, is_written=False)
        try:
            answer = await self._sessions[origin].request(
                request.method,
                yarl.URL(origin + url.raw_path.decode(), encoded=True),
                headers=request.headers.multi_items(),
                data=io.BytesIO(body) if len(body) > _ONE_WRITE else body or None,
                allow_redirects=False,
                trace_request_ctx=progress,
            )
        except Exception as error:
            raise _translated(error, is_written=progress.is_written) from error.__cause__ or error
        headers = [header for header in answer.raw_headers if header[0].lower() != b"content-encoding"]
        stream = _Body(answer, self._limit)
        response = httpx.Response(answer.status, headers=headers, stream=stream, request=request)
        if self._streams and is_event_stream(response):
            stream.limit = None
        if response.has_redirect_location:
            response.next_request = _redirected(request, response)
        return response


class _Body(httpx.AsyncByteStream):
    def __init__(self, answer: aiohttp.ClientResponse, limit: int | None) -> None:
        self._answer, self.limit = answer, limit

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size, is_packed = 0, "content-encoding" in self._answer.headers
        while part := await self._read():
            size += len(part)
            if self.limit is not None and size > self.limit:
                raise TooLarge
            yield part
            if is_packed:  # a little data can unpack for seconds, and deadlines must run meanwhile
                await asyncio.sleep(0)

    async def aclose(self) -> None:
        self._answer.release()

    async def _read(self) -> bytes:
        try:
            return await self._answer.content.readany()
        except Exception as error:
            raise _translated(error, is_written=True) from error


def _redirected(request: httpx.Request, response: httpx.Response) -> httpx.Request | None:
    """The request that a redirect asks for. Only 307 and 308 keep the method and the body."""
    try:
        url = request.url.join(response.headers["location"])
    except httpx.InvalidURL:
        return None
    if response.status_code in (307, 308):
        return httpx.Request(request.method, url, headers=request.headers, content=request.content)
    return httpx.Request("GET", url, headers=request.headers)


def _translated(error: Exception, *, is_written: bool) -> httpx.RequestError:
    """aiohttp's own words are left out, since they may hold a URL with its key."""
    if not is_written:
        return httpx.ProxyError("") if isinstance(error, aiohttp.ClientHttpProxyError) else httpx.ConnectError("")
    is_garbled = any(isinstance(cause, ContentEncodingError) for cause in causes(error))
    return httpx.DecodingError("") if is_garbled else httpx.ReadError("")


def _new_session(tls: ssl.SSLContext, proxy: yarl.URL | None) -> aiohttp.ClientSession:
    settings: dict[str, Any] = {"ssl": tls, "limit": 0, "keepalive_timeout": _KEEP_ALIVE, "use_dns_cache": False}
    connector: aiohttp.TCPConnector
    if proxy is not None and proxy.scheme.startswith("socks"):
        address = proxy.with_scheme("socks5").with_port(proxy.port or _SOCKS_PORT)
        connector = aiohttp_socks.ProxyConnector.from_url(str(address), rdns=True, **settings)
        proxy = None
    else:
        connector = aiohttp.TCPConnector(resolver=aiohttp.ThreadedResolver(), **settings)
    tracing = aiohttp.TraceConfig()
    tracing.on_request_headers_sent.append(_on_write)
    return aiohttp.ClientSession(
        connector=connector,
        proxy=proxy,
        headers=_DEFAULT_HEADERS,
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(),  # none, since each request has its deadline
        max_field_size=_LONGEST_HEADER,
        trace_configs=[tracing],
    )


async def _on_write(_: object, trace: SimpleNamespace, __: object) -> None:
    """Despite the signal's name, aiohttp gives it before it writes the headers."""
    progress = trace.trace_request_ctx
    if progress.before_write is not None:
        progress.before_write()
    progress.is_written = True


def proxy_for(url: httpx.URL) -> yarl.URL | None:
    """The proxy that the environment names for this URL. Raises ``UnusableProxy`` only if the URL needs one."""
    settings = urllib.getproxies()
    key = url.scheme if settings.get(url.scheme) else "all"
    if not (address := settings.get(key, "").strip()) or _is_exempt(url, settings.get("no", "")):
        return None
    with contextlib.suppress(ValueError):
        proxy = yarl.URL(address if "://" in address else f"http://{address}")
        if proxy.host and proxy.scheme in ("http", "https", "socks5", "socks5h"):
            return proxy
    raise UnusableProxy(
        f"{key.upper()}_PROXY is not a proxy that can be used. Write it as http://host:port, https://host:port or "
        f"socks5://host:port, or add {url.host} to NO_PROXY."
    )


def _is_exempt(url: httpx.URL, no_proxy: str) -> bool:
    """The standard library matches names and ports. It knows no networks, which clusters commonly list."""
    entries = re.sub(r"\w+://|\*(?=\.)|/(?!\d)", "", no_proxy).replace(",", " ").split()
    for entry in entries:
        with contextlib.suppress(ValueError):
            if ipaddress.ip_address(url.host) in ipaddress.ip_network(entry, strict=False):
                return True
    host = f"[{url.host}]" if ":" in url.host else url.host
    address = f"{host}:{url.port or (443 if url.scheme == 'https' else 80)}"
    is_named = urllib.proxy_bypass_environment(address, {"no": ",".join(entries)})  # type: ignore[attr-defined]
    return "*" in entries or bool(is_named)
