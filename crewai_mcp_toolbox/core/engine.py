"""A client from one start to the next stop: its worker thread, and all that lives on that thread."""

import asyncio
import contextvars
import threading
import weakref
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from operator import attrgetter, methodcaller
from time import monotonic
from typing import Any, TypeVar

from ..helpers.log import flush, log
from ..helpers.threads import Semaphore
from ..runtime.callbacks import CallbackQueue
from ..runtime.dispatch import Caller, Loop, user_loop, wait_briefly
from ..runtime.worker import MCPWorkerThread
from ..settings import Program, ServerSpec, Setup
from ..settings.auth import OAuth
from ..settings.lock_file import locked_tools
from ..supervision import MOST_CALLS, Fleet, Server
from ..values.events import AttemptBegan, AttemptFailed, CallFinished, Event, Progress, ServerLog, ServerNotified
from .call import Calls
from .listing import Listing
from .readers import Subscriber

T = TypeVar("T")

_LAST_EVENTS = 0.5  # seconds for on_event to hear of the stop
_FIRST_RECORDS = 0.05  # seconds for log handlers to see what a start had to say


class Engine:
    """Holds a running client's state. Only its calls refer to the client, so an unused client can be collected."""

    def __init__(
        self,
        setup: Setup,
        opener: contextvars.Context,
        loop: Loop,
        subscribers: list[Subscriber],
        takes_questions: bool,
    ) -> None:
        """Supervision runs in the ``opener``'s context, and never in some caller's."""
        opener.run(user_loop.set, loop)
        self.loop, self._takes_questions = loop, takes_questions
        self.calls = Calls()
        self.threads = Semaphore(MOST_CALLS)  # for the calls that belong to no one server
        self.events = EventQueues(loop)
        self.listing = Listing(setup.lock)
        self._subscribers, self._to_subscribers = subscribers, CallbackQueue("a subscriber")
        self._resting = (setup.lock or {}) if setup.lazy else {}
        self._specs: dict[str, _WeakSpec] = {}
        self._shutdown_timeout = 0.0
        self.fleet: Fleet = Fleet(opener, self)
        for spec in setup.servers:
            self.fleet.join(self.create_server(spec))
        self.worker = MCPWorkerThread(self._stop, self._shutdown_timeout + 1 + _LAST_EVENTS)
        self.worker.start()

    @property
    def is_up(self) -> bool:
        return self.fleet.is_up and not self.worker.stopping

    def start(self, caller: Caller) -> Awaitable[None]:
        return self.run(caller, self.fleet.start)

    def run(self, caller: Caller, job: Callable[..., Awaitable[T]], *args: object) -> Awaitable[T]:
        """Run ``job(*args)`` on the worker."""
        if threading.current_thread() is self.worker and not self.worker.stopping:
            return job(*args)
        caller.check()
        return caller.wait(self.submit(partial(job, *args), caller.loop))

    def submit(self, job: Callable[[], Awaitable[T]], loop: Loop, future: Future[T] | None = None) -> Future[T]:
        """``loop`` is the caller's, if it is async."""
        return self.worker.submit(partial(_begin, job, loop or self.loop), future)

    def create_server(self, spec: ServerSpec) -> Server:
        weak = self._specs[spec.name] = _WeakSpec(spec)
        if self._takes_questions and spec.on_elicit is None:  # a question that no call's requester takes is declined
            weak.spec = replace(weak.spec, on_elicit=lambda _: None)
        server = self.fleet.create(weak.spec, partial(self._emit, weak))
        if (record := self._resting.get(spec.name)) and record.get("masked"):
            log.info("Not lazy, since the lock file masks part of what it offers", server=spec.name)
        elif record:
            features = dict.fromkeys(record["capabilities"], True)
            server.rest(locked_tools(spec.name, record), features, record["instructions"])
        if self.fleet.is_up:
            self.worker.stop_timeout += max(0, spec.config.shutdown_timeout - self._shutdown_timeout)
        self._shutdown_timeout = max(self._shutdown_timeout, spec.config.shutdown_timeout)
        return server

    async def discard_server(self, server: Server) -> None:
        self.fleet.leave(server)
        self.calls.cancel_unsent(f"server {server.name!r} was removed while the call waited", server)
        await self.fleet.discard(server)
        self.listing.forget(server)
        if (weak := self._specs.pop(server.name, None)) and (spec := weak.original()):
            others = filter(None, (other.original() for other in self._specs.values()))
            if all(other.on_event is not spec.on_event for other in others):
                self.events.forget(spec.on_event)

    def stop_with(self, setup: Setup) -> None:
        """The client has been collected. Its callbacks are kept until the servers have stopped."""
        for spec in setup.servers:
            if weak := self._specs.get(spec.name):
                weak.keep(spec)
        self.worker.stop()

    # What the fleet tells us

    async def on_started(self) -> None:
        await self.listing.begin(self.fleet.servers.values())
        await wait_briefly(flush(), _FIRST_RECORDS)

    def on_failed_start(self) -> None:
        self.worker.stop()

    def on_changed(self, server: Server) -> None:
        self.listing.update(self.fleet.servers.values(), server)

    def _emit(self, weak: "_WeakSpec", event: Event) -> None:
        if (spec := weak.original()) is None:
            return
        if isinstance(event, ServerNotified):
            notify = methodcaller("server_notified", event.method, event.params)
            for subscriber in self._subscribers.copy():
                self._to_subscribers.post(notify, subscriber, None)
            return
        if spec.on_event is not None and not isinstance(event, AttemptBegan | AttemptFailed):
            self.events.post(spec.on_event, event)
        if not isinstance(event, Progress | ServerLog):
            for subscriber in self._subscribers.copy():
                self._to_subscribers.post(partial(subscriber.server_event, spec), event, None)

    async def _stop(self) -> None:
        until = monotonic() + self._shutdown_timeout
        self.calls.cancel_unsent("the client was closed while the call waited")
        await self.fleet.stop()
        for subscriber in self._subscribers.copy():
            self._to_subscribers.post(lambda each: each.stopped(), subscriber, None)
        await asyncio.gather(self.events.flush(_LAST_EVENTS, until), self._to_subscribers.flush(_LAST_EVENTS))


class EventQueues:
    """One queue for each ``on_event``, so that none runs twice at once, and a slow one delays no other."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._queues: dict[int, CallbackQueue] = {}

    def post(self, callback: Callable[[Any], object], event: object) -> None:
        queue = self._queues.get(id(callback)) or self._queues.setdefault(id(callback), CallbackQueue("on_event"))
        # An audit trail must outlast a server's chatter, and must be able to tell whose call it was.
        is_minor, in_context = isinstance(event, Progress | ServerLog), isinstance(event, CallFinished)
        queue.post(callback, event, self._loop, is_minor=is_minor, in_context=in_context)

    def forget(self, callback: object) -> None:
        self._queues.pop(id(callback), None)

    async def flush(self, seconds: float, until: float) -> None:
        await asyncio.gather(*(queue.flush(seconds, until) for queue in list(self._queues.values())))


class _WeakSpec:
    """The worker's copy of a spec, whose callbacks reach the user's through a weak reference.

    ``self.client = MCPClient(on_event=self.hear)`` is a cycle. It is collected only if no thread holds part of it.
    """

    def __init__(self, spec: ServerSpec) -> None:
        self.original: Callable[[], ServerSpec | None] = weakref.ref(spec)
        target = spec.target
        if isinstance(target, Program):
            target = replace(target, env_source=self._weak(spec, "target.env_source"))
        else:
            auth = target.auth
            if isinstance(auth, OAuth):
                auth = replace(auth, on_url=self._weak(spec, "target.auth.on_url"))
            elif auth is not None:
                from ..transports.http import AuthFlow

                auth = AuthFlow(self._weak(spec, "target.auth.async_auth_flow"))
            target = replace(target, headers=self._weak(spec, "target.headers"), auth=auth)
        callbacks = {name: self._weak(spec, name) for name in ("approve", "on_event", "on_elicit")}
        self.spec = replace(spec, target=target, tailor=(), middleware=(), **callbacks)

    def keep(self, spec: ServerSpec) -> None:
        self.original = lambda: spec

    def _weak(self, spec: ServerSpec, path: str) -> Any:
        get = attrgetter(path)
        return (lambda *args: get(self.original())(*args)) if callable(get(spec)) else get(spec)


def _begin(job: Callable[[], Awaitable[T]], loop: Loop) -> Awaitable[T]:
    user_loop.set(loop)
    return job()
