"""The front over Streamable HTTP: who may ask, how much, and which session a request belongs to.

The SDK's transport speaks the protocol. Its session manager is not used for sessions, because it neither tells when
one ends nor has limits in every release that we run on.
"""

import asyncio
import contextlib
import contextvars
import secrets
import signal
import threading
from collections.abc import AsyncIterator, Iterable, Iterator
from functools import partial
from time import monotonic
from types import FrameType
from typing import Any
from urllib.parse import urlsplit

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .. import outcomes
from ..exceptions import MCPConfigError, MCPToolError
from ..helpers.log import log
from ..helpers.text import short_repr
from ..settings.config import REVISIONS
from . import sdk
from .front import Json
from .session import Service

MOST_BYTES = 32 * 1024 * 1024  # in one request's body
MOST_SESSIONS = 1000
IDLE_SECONDS = 3600.0  # for a session with no open request or stream
IDLE_SECONDS_WHEN_FULL = 60.0

_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_LAST_REPLIES = 2.0  # seconds for replies to leave after a drain
_INVALID_REQUEST = -32600


class _Refused(Exception):
    def __init__(self, status: int, words: str, headers: dict[str, str] | None = None) -> None:
        body = {"jsonrpc": "2.0", "id": None, "error": {"code": _INVALID_REQUEST, "message": words}}
        self.response = JSONResponse(body, status, {outcomes.UNSENT_HEADER: "true", **(headers or {})})


class App:
    """An ASGI application with ``/mcp`` and ``/ready``."""

    def __init__(self, service: Service, token: str, hosts: Iterable[str], drain: float) -> None:
        self._service, self._drain = service, drain
        self._token = token.encode()
        self._hosts = {*_LOOPBACK, *map(allowed_host, hosts)}
        self._sessions: dict[str, _HTTPSession] = {}
        self._stateless: _Stateless | None = None
        self._posts = 0  # under way
        self._draining: asyncio.Task[None] | None = None
        routes = [Route("/mcp", _Endpoint(self._mcp)), Route("/ready", _Endpoint(self._ready))]
        self._router = Router(routes, lifespan=self.lifespan)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._router(scope, receive, send)

    @contextlib.asynccontextmanager
    async def lifespan(self, _: object = None) -> AsyncIterator[None]:
        """Holds the client open, and drains at the end. An application that mounts this one must enter it."""
        gateway = self._service.front.gateway
        await gateway.awaiting(partial(gateway.open, scoped=True))
        self._service.is_draining, self._draining = False, None
        try:
            with self._draining_on_signals():
                yield
            await self._begin_drain()
        finally:
            await gateway.awaiting(partial(gateway.close, scoped=True))

    # Requests

    async def _ready(self, scope: Scope, receive: Receive, send: Send) -> None:
        """It needs no token, since load balancers cannot send one. So it gives a status and nothing else."""
        self._check_host(Request(scope))
        is_ready = self._service.front.gateway.is_ready and not self._service.is_draining
        await Response(status_code=200 if is_ready else 503)(scope, receive, send)

    async def _mcp(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        self._check_host(request)
        self._check_token(request)
        visit, is_post = sdk.Visit(), request.method == "POST"
        self._posts += is_post
        try:
            receive = _replaying(await _body(request), receive)
            await (await self._handler(request))({**scope, sdk.VISIT: visit}, receive, send)
        finally:
            self._posts -= is_post
            visit.ended.set_result(None)

    def _check_host(self, request: Request) -> None:
        """A web page must not reach us, not even under a name of its own that it has pointed at our address."""
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        own_address = (request.scope.get("server") or [None])[0]
        if (name := _host_name(host)) is None or (name not in self._hosts and name != own_address):
            raise _Refused(421, "This Host is not the front's. Name it with --allow-host, or with hosts=.")
        if origin is not None and origin.lower() not in (f"http://{host.lower()}", f"https://{host.lower()}"):
            raise _Refused(403, "The front takes no requests from another Origin.")

    def _check_token(self, request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(given.strip().encode("latin-1"), self._token):
            words = "Send the front's token in the header 'Authorization: Bearer TOKEN'."
            raise _Refused(401, words, {"www-authenticate": "Bearer"})

    async def _handler(self, request: Request) -> ASGIApp:
        if (key := request.headers.get("mcp-session-id")) is not None:
            if key not in self._sessions:
                raise _Refused(404, "The session has ended. Begin a new one.")
            return self._sessions[key].handle
        if self._draining is not None and self._draining.done():
            raise _Refused(503, "The front is stopping.")
        if not sdk.IS_SDK_1 and request.headers.get("mcp-protocol-version") not in (None, *REVISIONS[1:]):
            self._stateless = self._stateless or _Stateless(self._service)
            return await asyncio.shield(self._stateless.app)
        front = self._service.front
        try:
            greeting = await front.greeting()
        except MCPToolError as error:
            raise _Refused(503, (await front.failure(error, sent=False)).message) from None
        self._make_room()
        return _HTTPSession(self._service, greeting, self._sessions).handle_first

    def _make_room(self) -> None:
        """A client that was killed never ends its session, so idle ones are ended here."""
        if self._service.is_draining:
            raise _Refused(503, "The front is stopping.")
        limit = IDLE_SECONDS_WHEN_FULL if len(self._sessions) >= MOST_SESSIONS else IDLE_SECONDS
        for session in [each for each in self._sessions.values() if each.seconds_idle() > limit]:
            session.end()
        if len(self._sessions) >= MOST_SESSIONS:
            raise _Refused(503, f"The front has {MOST_SESSIONS} sessions, which is its limit. Close some clients.")

    # Stopping

    def _begin_drain(self) -> asyncio.Task[None]:
        async def drain() -> None:
            await self._service.drain(self._drain)
            until = monotonic() + _LAST_REPLIES
            while self._posts and monotonic() < until:
                await asyncio.sleep(0.01)
            ending = [each.end() for each in (*self._sessions.values(), self._stateless) if each is not None]
            self._stateless = None
            await asyncio.gather(*ending, return_exceptions=True)

        self._draining = self._draining or asyncio.create_task(drain())
        return self._draining

    @contextlib.contextmanager
    def _draining_on_signals(self) -> Iterator[None]:
        """The web server hears of a signal only after the drain, which a second signal cuts short.

        The lifespan's end comes too late for this. Once uvicorn is stopping, it takes no answers to questions, and the
        SDK's streams are cut in the middle of their calls.
        """
        loop = asyncio.get_running_loop()

        def on_signal(number: int, frame: FrameType | None) -> None:
            if self._draining is None:
                loop.call_soon_threadsafe(drain_first, number)
            elif self._draining.done():
                theirs[number](number, frame)
            else:
                self._service.hurry()

        def drain_first(number: int) -> None:
            self._begin_drain().add_done_callback(lambda _: theirs[number](number, None))

        numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
        theirs: dict[int, Any] = {each: handler for each in numbers if callable(handler := signal.getsignal(each))}
        for number in theirs:
            signal.signal(number, on_signal)
        try:
            yield
        finally:
            for number, handler in theirs.items():
                if signal.getsignal(number) is on_signal:
                    signal.signal(number, handler)


class _Endpoint:
    """Starlette hands the raw request to an object, where it would wrap a function."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._app(scope, receive, send)
        except _Refused as refusal:
            await refusal.response(scope, receive, send)
        except ClientDisconnect:
            pass


class _HTTPSession:
    """Its id is the only way to its calls and results, so it is long, random and never logged."""

    def __init__(self, service: Service, greeting: Json, sessions: dict[str, "_HTTPSession"]) -> None:
        self._id, self._sessions = secrets.token_hex(24), sessions
        self._transport = sdk.StreamableHTTPServerTransport(self._id)
        self._open_requests, self._last_used = 0, monotonic()
        self._streams: set[asyncio.Task[None]] = set()
        self._connected, self._must_end = asyncio.Event(), asyncio.Event()
        self._task = contextvars.Context().run(asyncio.create_task, self._run(service, greeting))
        self._task.add_done_callback(lambda _: self._connected.set())  # so that a failure leaves nobody waiting
        sessions[self._id] = self

    async def handle_first(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The transport refuses anything but a handshake, and the session must not outlast such a refusal."""
        statuses = []

        async def noting(message: Message) -> None:
            statuses.append(message.get("status"))
            await send(message)

        try:
            await self._connected.wait()
            await self.handle(scope, receive, noting)
        finally:
            if 200 not in statuses:
                self.end()

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._open_requests += 1
        try:
            if scope["method"] == "DELETE":
                await self._hang_up()
            await (self._listen if scope["method"] == "GET" else self._transport.handle_request)(scope, receive, send)
        finally:
            self._open_requests -= 1
            self._last_used = monotonic()

    def seconds_idle(self) -> float:
        return 0 if self._open_requests else monotonic() - self._last_used

    def end(self) -> asyncio.Task[None]:
        self._sessions.pop(self._id, None)
        self._must_end.set()
        return self._task

    async def _listen(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._streams.add(stream := asyncio.create_task(self._transport.handle_request(scope, receive, send)))
        try:
            await asyncio.wait([stream])
        finally:
            self._streams.remove(stream)
            stream.cancel()
        if stream.cancelled():
            with contextlib.suppress(RuntimeError):  # its response had not begun
                await send({"type": "http.response.body"})

    async def _hang_up(self) -> None:
        """End the stream of changes, since SDK 1 logs a traceback if the session ends while that is open."""
        if streams := [stream for stream in self._streams if stream.cancel()]:
            await asyncio.wait(streams)

    async def _run(self, service: Service, greeting: Json) -> None:
        async with self._transport.connect() as streams:
            self._connected.set()
            serving = asyncio.create_task(sdk.run_session(service, greeting, *streams))
            serving.add_done_callback(lambda _: self.end())
            try:
                await self._must_end.wait()
            finally:
                await self._hang_up()
                await self._transport.terminate()
                serving.cancel()
                if isinstance(error := (await asyncio.gather(serving, return_exceptions=True))[0], Exception):
                    log.error("A served session failed", error=type(error).__name__)


class _Stateless:
    """The SDK's application for stateless requests, which must be entered and left in one task."""

    def __init__(self, service: Service) -> None:
        self.app: asyncio.Future[ASGIApp] = asyncio.get_running_loop().create_future()
        self._task = contextvars.Context().run(asyncio.create_task, self._run(service))
        self._task.add_done_callback(lambda _: self.app.cancel())  # so that a failure leaves nobody waiting

    def end(self) -> asyncio.Task[None]:
        self._task.cancel()
        return self._task

    async def _run(self, service: Service) -> None:
        async with sdk.stateless_app(service) as app:
            self.app.set_result(app)
            await asyncio.Future()


async def _body(request: Request) -> bytes:
    too_large = partial(_Refused, 413, f"The front takes requests of up to {MOST_BYTES} bytes.")
    if (declared := request.headers.get("content-length", "")).isdecimal() and float(declared) > MOST_BYTES:
        raise too_large()
    parts, size = [], 0
    async for part in request.stream():
        parts.append(part)
        if (size := size + len(part)) > MOST_BYTES:
            raise too_large()
    return b"".join(parts)


def _replaying(body: bytes, receive: Receive) -> Receive:
    unread = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay


def _host_name(host: str) -> str | None:
    """The name in a Host header, without its port."""
    with contextlib.suppress(ValueError):
        parts = urlsplit(f"//{host}")
        if parts.netloc == host and "@" not in host:
            return parts.hostname
    return None


def allowed_host(host: object) -> str:
    if isinstance(host, str) and "*" not in host:
        is_bare_ipv6 = host.count(":") > 1 and "[" not in host
        if name := _host_name(f"[{host}]" if is_bare_ipv6 else host):
            return name
    raise MCPConfigError(
        f"An allowed host is a name or an address, such as 'tools.example.com'; got {short_repr(host)}."
    )
