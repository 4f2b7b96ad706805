"""The front's clients: their requests under way, their questions, their limits, and the drain.

All of it lives on the loop that serves, except for the few methods that say otherwise.
"""

import asyncio
import contextlib
import contextvars
import secrets
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any

from .. import outcomes
from ..core.readers import Requester
from ..exceptions import MCPConnectionError
from ..helpers.log import log
from .changes import Changes, Listener
from .front import INTERNAL_ERROR, INVALID_PARAMS, Failure, Front, Json, failed_call

MOST_REQUESTS, MOST_REQUESTS_EACH = 4000, 1000  # under way, for all clients and for one
QUESTION_SECONDS = 600.0  # a call that waits for an answer may hold up other clients' writes
DRAIN_SECONDS = 25.0  # Kubernetes and gunicorn allow 30

LISTEN = "subscriptions/listen"
_MOST_UNSENT = 1000  # notifications of one request; a client that reads too slowly misses the rest
_POLL = 0.05  # seconds between a drain's looks
_LEVELS = ("debug", "info", "notice", "warning", "error", "critical", "alert", "emergency")
_SUBSCRIPTION_ID, _LOG_LEVEL = "io.modelcontextprotocol/subscriptionId", "io.modelcontextprotocol/logLevel"
_LISTS = {f"{kind}ListChanged": f"notifications/{kind}/list_changed" for kind in ("tools", "resources", "prompts")}

Notify = Callable[[str, Json], Awaitable[None]]


@dataclass
class Incoming:
    """A request as the SDK has received it, with the way back to its client."""

    id: object
    method: str
    params: Json
    notify: Notify
    ask: Callable[[Json], Awaitable[Json]]
    answers_forms: bool
    is_stateless: bool  # in revision 2026-07-28, where a question is a result and its answer a new request
    given_up: Sequence[asyncio.Future[None]]  # one is done when the client has cancelled it or gone away
    context: contextvars.Context | None  # that of its HTTP request, for the user's middleware


@dataclass
class _Question:
    """One for a stateless client."""

    key: str
    params: Json
    reply: asyncio.Future[Json]


class Service:
    """What all sessions share."""

    def __init__(self, source: object) -> None:
        self.front = Front(source)
        self.changes = Changes(self.front)
        self.requests: set[_Request] = set()
        self.asking: dict[str, _Request] = {}  # stateless requests that wait for an answer, by their secret handle
        self.is_draining = False
        self._until = 0.0

    async def drain(self, seconds: float) -> None:
        """Refuse new requests, and give the others this long. Each that is left is told whether it was sent."""
        self.is_draining = True
        for request in self.requests:
            request.stop_listening()
        await self._wait(seconds)
        for request in self.requests:
            request.cancel("the front was stopped")
        await self._wait(1)
        await asyncio.sleep(_POLL)  # for the last results to reach their transports

    def hurry(self) -> None:
        """End the wait of a drain now. A signal handler may call this."""
        self._until = 0

    async def _wait(self, seconds: float) -> None:
        self._until = monotonic() + seconds
        while self.requests and monotonic() < self._until:
            await asyncio.sleep(_POLL)


class Session:
    """One client. A stateless request is a session by itself."""

    def __init__(self, service: Service, notify: Notify | None = None) -> None:
        self.service = service
        self.requests: set[_Request] = set()
        self.key = object()  # tells its calls from others', and keeps nothing alive
        self.log_level = _LEVELS[0]
        self.listener = Listener(set(_LISTS.values()))
        self._notify = notify
        self._announcing: asyncio.Task[None] | None = None

    def open(self) -> None:
        """The client has shaken hands, and from now on hears of changes."""
        self._announcing = self._announcing or asyncio.create_task(self._announce())

    def close(self) -> None:
        if self._announcing is not None:
            self._announcing.cancel()

    async def answer(self, incoming: Incoming) -> Json:
        """Raises ``Failure``. Cancelling this cancels the call."""
        if "requestState" in incoming.params and incoming.is_stateless:
            return await self._resumed(incoming).follow(incoming)
        if (why := self._why_refused()) is None:
            return await _Request(self, incoming).follow(incoming)
        error = MCPConnectionError(f"The front {why}. Nothing was sent. Try again later.")
        if incoming.method == "tools/call":
            return failed_call(error, sent=False)
        raise Failure(INTERNAL_ERROR, str(error), outcomes.write(error, sent=False))

    async def _announce(self) -> None:
        assert self._notify is not None
        with self.service.changes.heard_by(self.listener):
            async for method, params in self.listener:
                await self._notify(method, params)

    def _why_refused(self) -> str | None:
        if self.service.is_draining:
            return "is stopping"
        if len(self.requests) >= MOST_REQUESTS_EACH:
            return f"takes {MOST_REQUESTS_EACH} requests at once from one client"
        return f"takes {MOST_REQUESTS} requests at once" if len(self.service.requests) >= MOST_REQUESTS else None

    def _resumed(self, incoming: Incoming) -> "_Request":
        handle = str(incoming.params["requestState"])
        if (request := self.service.asking.get(handle)) is None or not request.is_repeated_by(incoming):
            words = "No call waits under this requestState. It has ended, and may have run."
            raise Failure(INVALID_PARAMS, words, outcomes.write(MCPConnectionError(words), sent=True))
        del self.service.asking[handle]
        return request


class _Request(Requester):
    """One request of a client. It runs as a task of its own, since a stateless one outlasts its first result."""

    def __init__(self, session: Session, incoming: Incoming) -> None:
        super().__init__()
        self.client = session.key
        self._session, self._service, self._first = session, session.service, incoming
        self._incoming = incoming  # the latest
        self._loop = asyncio.get_running_loop()
        self._outbox: asyncio.Queue[tuple[str, Json] | _Question | None] = asyncio.Queue()  # None is the end
        self._asked: _Question | None = None  # the one that its client has gone away to answer
        self._handle = ""
        self._task = (incoming.context or contextvars.copy_context()).run(asyncio.create_task, self._work())
        self._task.add_done_callback(self._ended)
        session.requests.add(self)
        session.service.requests.add(self)

    async def follow(self, incoming: Incoming) -> Json:
        """Pass on what the request has to say, up to its result or to a question for a stateless client."""
        self._incoming, self._handle = incoming, ""
        answers = dict(incoming.params.get("inputResponses") or {}) if incoming.is_stateless else {}
        for future in incoming.given_up:
            future.add_done_callback(self._give_up)
            if future.done():
                self._give_up()
        try:
            while (item := self._asked or await self._outbox.get()) is not None:
                self._asked = None
                if not isinstance(item, _Question):
                    await incoming.notify(item[0], await self._service.front.cleaned(item[1], self._secrets()))
                elif not item.reply.done():  # or the server has withdrawn it
                    if item.key not in answers:
                        return self._input_required(item)
                    item.reply.set_result(answers.pop(item.key))
        finally:
            for future in incoming.given_up:
                future.remove_done_callback(self._give_up)
            if not self._handle:
                self._task.cancel()
        if self._task.cancelled():
            raise Failure(INTERNAL_ERROR, "The request was cancelled, and may have run.")
        return self._task.result()

    def stop_listening(self) -> None:
        if self._first.method == LISTEN:
            self._session.listener.close()

    async def _work(self) -> Json:
        method, params, session = self._first.method, self._first.params, self._session
        if method == "logging/setLevel":  # the servers are shared, so the level is applied here
            session.log_level = params["level"]
        elif method == "resources/subscribe":
            await self._service.changes.subscribe(session.listener, params["uri"])
        elif method == "resources/unsubscribe":
            self._service.changes.unsubscribe(session.listener, params["uri"])
        elif method == LISTEN:
            return await self._listen(params["notifications"])
        else:
            return await self._service.front.answer(method, params, self, self._on_progress)
        return {}

    async def _listen(self, wanted: Json) -> Json:
        """Where a stateless client hears of changes."""
        listener, changes = self._session.listener, self._service.changes
        granted: Json = {key: True for key in _LISTS if wanted.get(key)}
        listener.lists, meta = {_LISTS[key] for key in granted}, {"_meta": {_SUBSCRIPTION_ID: self._first.id}}
        with changes.heard_by(listener):
            for uri in wanted.get("resourceSubscriptions") or ():
                with contextlib.suppress(Failure):
                    await changes.subscribe(listener, uri)
                    granted.setdefault("resourceSubscriptions", []).append(uri)
            await self._first.notify("notifications/subscriptions/acknowledged", {"notifications": granted, **meta})
            async for method, params in listener:
                await self._first.notify(method, {**params, **meta})
        return meta

    def _give_up(self, _: object = None) -> None:
        self._task.cancel()

    def _ended(self, _: object) -> None:
        if not self._task.cancelled():
            self._task.exception()  # its client may be gone, and asyncio would then print it
        self._session.requests.discard(self)
        self._service.requests.discard(self)
        self._outbox.put_nowait(None)

    def _secrets(self) -> tuple[Any, ...]:
        return tuple(secret for call in self.calls.copy() for secret in call.secrets)

    # What its call hears from the server, on any thread

    @property
    def relay(self) -> "_Request":
        return self

    def on_question(self, key: str, params: Json) -> Future[Json]:
        return asyncio.run_coroutine_threadsafe(self._ask(key, params), self._loop)

    def on_log(self, params: Json) -> None:
        least = self._meta(_LOG_LEVEL) if self._first.is_stateless else self._session.log_level
        if least in _LEVELS and params.get("level") in _LEVELS[_LEVELS.index(least) :]:
            self._post("notifications/message", params)

    def _on_progress(self, params: Json) -> None:
        if (token := self._meta("progressToken")) is not None:
            self._post("notifications/progress", {**params, "progressToken": token})

    def _meta(self, key: str) -> Any:
        return (self._incoming.params.get("_meta") or {}).get(key)

    def _post(self, method: str, params: Json) -> None:
        if self._outbox.qsize() < _MOST_UNSENT:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._outbox.put_nowait, (method, params))

    # Questions

    async def _ask(self, key: str, params: Json) -> Json:
        if not self._first.answers_forms or self._task.done():
            return {"action": "decline"}
        params = {name: params[name] for name in ("mode", "message", "requestedSchema") if name in params}
        try:
            params = await self._service.front.cleaned(params, self._secrets())
            if not self._first.is_stateless:
                return await asyncio.wait_for(self._first.ask(params), QUESTION_SECONDS)
            self._outbox.put_nowait(question := _Question(key, params, self._loop.create_future()))
            return await asyncio.wait_for(question.reply, QUESTION_SECONDS)
        except Exception as error:
            log.warning("A client did not answer a question, so it was cancelled", error=type(error).__name__)
            return {"action": "cancel"}

    def _input_required(self, question: _Question) -> Json:
        """The call goes on, and waits for its client to come back. Only that client learns the handle."""
        self._asked, self._handle = question, secrets.token_urlsafe(32)
        self._service.asking[self._handle] = self
        self._loop.call_later(QUESTION_SECONDS, partial(_forget, self._service.asking, self._handle))
        asked = {question.key: {"method": "elicitation/create", "params": question.params}}
        return {"resultType": "input_required", "inputRequests": asked, "requestState": self._handle}

    def is_repeated_by(self, incoming: Incoming) -> bool:
        first = self._first
        return incoming.method == first.method and all(
            incoming.params.get(key) == first.params.get(key) for key in ("name", "uri")
        )


def _forget(asking: dict[str, _Request], handle: str) -> None:
    if request := asking.pop(handle, None):
        request.cancel("its client did not answer a question")
