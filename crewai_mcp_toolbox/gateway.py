"""A client or view as its readers get it: a catalog, calls, and a subscription to changes.

The readers are the public classes, the adapters and the command. Each thing that they do is a job, a coroutine
function of a ``Caller``, which ``block``, ``awaiting`` or ``detach`` runs.
"""

import asyncio
import contextlib
import secrets
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Iterable, Mapping
from concurrent.futures import Future
from functools import cached_property, partial, reduce
from typing import Any, TypeVar

from .core.call import Call
from .core.catalog import Catalog, Tool
from .core.engine import Engine
from .core.lifecycle import Lifecycle
from .core.readers import Requester, Subscriber
from .core.servers import ServerTools
from .core.source import Inputs, Source, read_inputs
from .exceptions import MCPConfigError, MCPToolError, MCPToolInputError
from .helpers.redaction import Secret
from .helpers.threads import settle
from .layers.checks import Checked
from .layers.for_model import ModelResults, ModelTools
from .layers.middleware import Middleware
from .layers.paging import Paged
from .layers.references import ResultStore
from .layers.reporting import Reported
from .layers.resource_tools import ResourceTools
from .layers.search import Finder, Searchable
from .layers.views import Selected, Tailored
from .runtime.dispatch import Caller, Loop, run_now
from .schema.values import without_unset_nulls
from .settings import Setup
from .settings.lock_file import Lock
from .settings.stored import from_data, to_data
from .settings.views import Scripting, Searching, Selection, Step
from .supervision import resources
from .values.results import ToolResult

T = TypeVar("T")
Job = Callable[[Caller], Coroutine[Any, Any, T]]

# All unpickled copies of one client share its servers. The latest are kept, or they would stop after each task.
_unpickled: "weakref.WeakValueDictionary[tuple[str, str], Gateway]" = weakref.WeakValueDictionary()
_latest_unpickled: deque["Gateway"] = deque(maxlen=8)


class Gateway:
    def __init__(self, lifecycle: Lifecycle, real: Source, parent: "Gateway | None", steps: tuple[Step, ...]) -> None:
        """``real`` has the servers' tools as this view shows them. ``steps`` lead from the client to the view."""
        self.lifecycle, self.real, self.parent, self.steps = lifecycle, real, parent, steps
        self._searching = next((step for step in steps if isinstance(step, Searching)), None)
        for_model = parent.finder.source if parent is not None and parent.real is real else ModelTools(real)
        self.finder: Finder = Finder(for_model, self._searching.embed if self._searching else None)
        self.results: ResultStore = ResultStore() if parent is None else parent.results
        self.source = self._topped(real if self._searching is None else self.finder.source)
        self.id = secrets.token_hex(8)  # by which a checkpoint names this view
        self.bookmarked: dict[str, tuple[Step, ...]] = {}  # of a client: the views so named, by id
        self._verified: Engine | None = None

    @classmethod
    def of_client(cls, lifecycle: Lifecycle, servers: Source | None = None) -> "Gateway":
        """Every call of a client goes down this stack, from its last line to its first."""
        source = servers or ServerTools(lifecycle)
        if lifecycle.setup.resource_tools:
            source = ResourceTools(source)
        source = Checked(source)
        source = Reported(source)
        source = Middleware(source, lambda request: request.call.middleware)
        source = Tailored(source, lambda: lifecycle.setup.rules())
        return cls(lifecycle, source, None, ())

    def then(self, step: Step) -> "Gateway":
        """A view of this one. Raises MCPConfigError, at once if the servers are up."""
        real, steps = self.real, tuple(each for each in self.steps if isinstance(each, Selection))
        if isinstance(step, Selection):
            real = Selected(real, step)
            real = Middleware(real, lambda request: step.middleware) if step.middleware else real
            real = Tailored(real, lambda: step.tailor) if step.tailor else real
        # Searches and scripts stay on top, or they would reach what a later view leaves out.
        on_top = [each for each in self.steps if not isinstance(each, Selection | type(step))]
        view = Gateway(self.lifecycle, real, self, (*steps, step, *on_top))
        if self.lifecycle.is_up:
            view.verify()
        return view

    def followed(self, steps: Iterable[Step]) -> "Gateway":
        return reduce(Gateway.then, steps, self)

    @cached_property
    def model_source(self) -> Source:
        """The same tools as an adapter hands them to a model."""
        return Paged(self._topped(ModelResults(self.finder.source, self.results)), self.lifecycle, self.results)

    def _topped(self, source: Source) -> Source:
        """With the tools of ``searchable`` and ``scriptable``. A script gets what a model would, whoever runs it."""
        if Scripting() not in self.steps:
            return source if self._searching is None else Searchable(source, self.finder, self._searching)
        from .layers.scripts import Functions, Scripts  # it needs an extra

        functions = Functions(ModelResults(self.finder.source, self.results))
        if self._searching is not None:
            source = Searchable(source, self.finder, self._searching, functions.signatures)
        return Scripts(source, functions)

    # What a reader may know. None of it waits, or starts anything.

    @property
    def root(self) -> "Gateway":
        return self if self.parent is None else self.parent.root

    @property
    def setup(self) -> Setup:
        return self.lifecycle.setup

    @property
    def identity(self) -> str:
        """An id that a client shares with its views and its unpickled copies."""
        return self.lifecycle.identity

    @property
    def pool_key(self) -> Hashable:
        """The tenant's key, if a pool made this client."""
        return self.lifecycle.pool_key

    @property
    def has_begun(self) -> bool:
        """Whether the servers have ever been started."""
        return self.lifecycle.engine is not None

    @property
    def is_up(self) -> bool:
        return self.lifecycle.is_up

    @property
    def is_changing(self) -> bool:
        """Whether a listing or a launch is under way, which ``settled_catalog`` would wait for."""
        engine = self.lifecycle.engine
        return engine is not None and any(each.pending_changes() for each in list(engine.fleet.servers.values()))

    @property
    def is_closed(self) -> bool:
        return self.lifecycle.closed

    @property
    def is_ready(self) -> bool:
        return self.lifecycle.is_ready

    def can_subscribe(self, server: str) -> bool:
        """Whether the server says that it announces changes to single resources."""
        found = self.lifecycle.engine and self.lifecycle.engine.fleet.servers.get(server)
        offer = found and found.capabilities.get("resources")
        return isinstance(offer, dict) and offer.get("subscribe") is True

    def masked(self, value: Any, secrets: Iterable[Secret] = ()) -> Any:
        """A JSON value without these secrets, or those of any server. A value that holds none is returned itself."""
        for server in self.lifecycle.engine.fleet.servers.values() if self.lifecycle.engine else ():
            if server.spec.config.mask_secrets:
                value, secrets = server.redact.within(value, secrets), ()
        return value

    def take_questions(self) -> None:
        """From the next start on, tell the servers that they may ask. A requester's ``relay`` then gets to answer."""
        self.lifecycle.takes_questions = True

    def session_of(self, server: str) -> int | None:
        """A number that changes whenever the server's process or session is replaced."""
        found = self.lifecycle.engine and self.lifecycle.engine.fleet.servers.get(server)
        return found.session if found else None

    def subscribe(self, subscriber: Subscriber) -> None:
        """Follow the whole client until ``unsubscribe``. ``ToolsChanged`` says when the catalog has changed."""
        if subscriber not in self.lifecycle.subscribers:
            self.lifecycle.subscribers.append(subscriber)

    def unsubscribe(self, subscriber: Subscriber) -> None:
        with contextlib.suppress(ValueError):
            self.lifecycle.subscribers.remove(subscriber)

    @property
    def subscribers(self) -> tuple[Subscriber, ...]:
        return tuple(self.lifecycle.subscribers)

    # Running a job

    def block(self, job: Job[T]) -> T:
        return run_now(job(Caller(self.lifecycle.loop, blocks=True)))

    def awaiting(self, job: Job[T]) -> Awaitable[T]:
        return job(Caller(asyncio.get_running_loop(), blocks=False))

    def detach(self, job: Job[T], loop: Loop = None, future: Future[T] | None = None) -> Future[T]:
        """Run the job on the worker, for a caller that does not wait. A pending job keeps the client alive."""
        try:
            engine = self.lifecycle.running(loop)
        except MCPToolError as error:
            settle(future := future or Future(), error=error.with_traceback(None))
            return future
        return engine.submit(partial(_detached, job, loop or engine.loop), loop, future)

    # Jobs

    async def open(
        self, caller: Caller, *, scoped: bool = False, meanwhile: Callable[[], object] | None = None
    ) -> None:
        """``scoped`` is for a with-block, which holds the client open. ``meanwhile`` runs while the servers boot."""
        await self.lifecycle.open(caller, self.verify, scoped=scoped, meanwhile=meanwhile)

    async def close(self, caller: Caller, *, scoped: bool = False, drain: float | None = None) -> None:
        await self.lifecycle.close(caller, scoped=scoped, drain=drain)

    async def catalog(self, caller: Caller) -> Catalog:
        """The current catalog. First use starts the servers."""
        await self.lifecycle.started(caller)
        self.verify()
        return self.source.catalog()

    async def settled_catalog(self, caller: Caller, *, refresh: bool = False) -> Catalog:
        """The catalog after any listing that is under way, or with ``refresh`` after a new listing."""
        engine = await self.lifecycle.started(caller)
        await engine.run(caller, engine.fleet.refresh if refresh else engine.fleet.catch_up)
        return await self.catalog(caller)

    async def best_tools(self, task: str, caller: Caller) -> list[Tool]:
        """Of a searchable view, the tools that fit a task's text best. Any other view lists all its tools anyway."""
        if self._searching is None:
            return []
        await self.catalog(caller)
        return await self.finder.find(task, self._searching.limit, caller)

    async def record_lock(self, caller: Caller) -> Lock:
        """What a lock file is to hold. Raises the error of a server that is down."""

        async def record(engine: Engine) -> Lock:
            return engine.listing.record()

        await self.settled_catalog(caller)
        return await self.on_worker(record)(caller)

    def probe(self, server: str) -> Job[float]:
        """Gives the seconds that the server takes to answer a health check."""
        return self.on_worker(lambda engine: engine.fleet.probe(server), server)

    def pass_on(self, server: str, method: str, params: dict[str, Any], requester: Requester) -> Job[dict[str, Any]]:
        """Gives the server's own result for a request that is for no tool."""

        def ask(engine: Engine) -> Awaitable[dict[str, Any]]:
            asking = resources.Asking(engine.fleet.servers, server)
            return resources.pass_on(asking, method, params, requester.relay)

        return self.on_worker(ask, server, requester)

    def on_worker(
        self, work: Callable[[Engine], Awaitable[T]], server: str | None = None, requester: Requester | None = None
    ) -> Job[T]:
        """A request that is for no tool. A drain waits for it as for any call."""
        call = Call(self.lifecycle, requester=requester)

        async def ask(caller: Caller) -> T:
            self.verify()
            call.bind(None if server is None else call.engine.fleet.server(server))
            return await call.engine.run(caller, work, call.engine)

        return partial(call.run, work=ask)

    def batch(self) -> Call:
        """The ``parent`` of calls that share ``batch_execution_timeout``."""
        return Call.batch(self.lifecycle)

    def call(
        self,
        name: str,
        arguments: object,
        *,
        timeout: float | None = None,
        headers: object = None,
        meta: object = None,
        for_model: bool = False,
        **how: Any,
    ) -> tuple[Call, Job[ToolResult]]:
        """The call, and the job that makes it. ``how`` is for ``Call``.

        What is given is copied now. Bad arguments fail the job, as every other fault of a call does.
        """
        if how.get("on_progress") is not None and not callable(how["on_progress"]):
            raise MCPConfigError(f"on_progress must be a function, not {type(how['on_progress']).__name__}.")
        inputs: Inputs | MCPToolInputError
        try:
            inputs, plainer = read_inputs(name, arguments, headers, meta, timeout), without_unset_nulls(arguments)
        except MCPToolInputError as error:
            inputs, plainer, name = error.with_traceback(None), None, str(name)
        call = Call(self.lifecycle, name, repair=for_model, **how)
        source = self.model_source if for_model else self.source
        return call, partial(call.run, work=partial(self._send, call, source, inputs, plainer))

    def verify(self) -> None:
        """Once after each start: raises MCPConfigError for names that clash, or pins that fit nothing."""
        engine = self.lifecycle.engine
        if engine is self._verified or engine is None:
            return
        if self.parent is not None:
            self.parent.verify()
        known = self.parent.source.catalog().problems if self.parent else ()
        if problems := [problem for problem in self.source.catalog().problems if problem not in known]:
            if self.parent is None:
                engine.worker.stop()  # the start has failed
            raise MCPConfigError(" ".join(problems[:5]))
        self._verified = engine

    async def _send(
        self,
        call: Call,
        source: Source,
        inputs: Inputs | MCPToolInputError,
        plainer: dict[str, Any] | None,
        caller: Caller,
    ) -> ToolResult:
        """``plainer`` are the arguments to try if the schema refuses the given ones."""
        if isinstance(inputs, MCPToolInputError):
            raise MCPToolInputError(str(inputs))
        self.verify()
        if (tool := source.catalog().get(call.name)) is None:
            if call.name not in source.catalog().unlisted:
                await call.engine.run(caller, call.engine.fleet.catch_up, inputs.timeout)
            tool = source.catalog().find(call.name, unlisted=call.repair)
        if plainer is not None and tool.schema.errors(inputs.arguments):
            inputs = inputs._replace(arguments=plainer)
        return await call.send(caller, source, tool, inputs)


def pickled(gateway: Gateway) -> dict[str, Any]:
    lifecycle = gateway.lifecycle
    return {**to_data((lifecycle.identity, lifecycle.setup, gateway.steps)), "revision": lifecycle.revision}


def unpickled(data: Mapping[str, Any]) -> Gateway:
    identity, setup, steps = from_data(data)
    return shared(identity, setup, data.get("revision", "")).followed(steps)


def shared(identity: str, setup: Setup, revision: str = "") -> Gateway:
    """The one client in this process for all pickles of a client that had these servers."""
    key, made = (identity, revision), Gateway.of_client(Lifecycle(setup, identity, revision))
    gateway = _unpickled.setdefault(key, made)
    if gateway.is_closed or gateway.lifecycle.revision != revision:
        gateway = _unpickled[key] = made
    with contextlib.suppress(ValueError, IndexError, RuntimeError):  # it is not there, or another thread is here too
        _latest_unpickled.remove(gateway)
    _latest_unpickled.append(gateway)
    return gateway


async def _detached(job: Job[T], loop: Loop) -> T:
    try:
        return await job(Caller(loop, blocks=False))
    except MCPToolError as error:
        del job
        raise error.with_traceback(None)  # noqa: B904 - its frames hold the client, and the future may be kept for long
