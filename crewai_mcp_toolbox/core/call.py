"""One call from its entry to its end, whoever asked for it, and the registry of the calls under way."""

import asyncio
import itertools
import logging
import math
import os
import secrets
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import CancelledError, Future
from functools import cache
from operator import attrgetter
from time import monotonic
from typing import TYPE_CHECKING, Any, TypeVar

from ..exceptions import MCPConnectionError, MCPToolDeniedError, MCPToolInputError, MCPToolNotFoundError
from ..helpers.log import log
from ..helpers.redaction import Secret, secrets_in
from ..helpers.text import shorten
from ..helpers.threads import Semaphore
from ..runtime.deadline import Deadline
from ..runtime.dispatch import Caller, Limits, Loop, LoopError, current_call
from ..settings import ServerSpec, Setup
from ..supervision import Server, Unsent
from ..values.events import CallFinished, Progress
from ..values.results import ToolResult
from .catalog import NO_SERVER, Tool
from .readers import Requester
from .source import NOTHING, Attempt, Inputs, Request, Source

if TYPE_CHECKING:
    from .engine import Engine
    from .lifecycle import Lifecycle

T = TypeVar("T")

_GRACE = 0.25  # seconds past a batch's deadline for a middleware to pass on the server's own timeout
_POLL = 0.01  # seconds between a drain's looks at the registry
_REFUSALS = (MCPToolDeniedError, MCPToolInputError, MCPToolNotFoundError)
_numbers = itertools.count(1)
_was_sent = attrgetter("sent")


class Call(Limits):
    """One call. It holds the server itself, one deadline, and the secrets that were given with it.

    ``parent`` is the batch, script or ``call_mcp_tool`` that it is part of. ``outer`` is that parent, or else the call
    whose callback made this one. A drain admits a call if it admitted the outer one. A call also waits for no thread
    if an outer one has had to, since the two could otherwise wait for each other.
    """

    engine: "Engine"  # from ``run`` on
    source: Source  # these three are from ``send`` on
    tool: Tool
    servers: dict[str, Server]  # as they were then, for a tool that takes a server's name
    server: Server | None = None
    secrets: tuple[Secret, ...] = ()
    is_batch = is_in_script = is_asking = is_on_worker = is_in_flight = is_done = False
    _caller: Caller | None = None
    _registries: tuple[set["Call"], ...] = ()
    _loop: Loop = None  # the one that its own task runs on
    _reason: str | None = None  # why it was cancelled
    turn: tuple[Semaphore, Future[None]] | None = None  # its claim to a thread

    def __init__(
        self,
        lifecycle: "Lifecycle",
        name: str = "",
        *,
        parent: "Call | None" = None,
        limit: Deadline | None = None,
        requester: Requester | None = None,
        on_progress: Callable[[Progress], object] | None = None,
        repair: bool = False,
        drop_nulls: bool = False,
    ) -> None:
        """``repair`` says that a model wrote the arguments, and ``drop_nulls`` that its nulls may be mere padding."""
        self.lifecycle, self.name, self.parent, self.requester = lifecycle, name, parent, requester
        self.on_progress, self.repair, self.drop_nulls = on_progress, repair, drop_nulls
        self.outer = parent or _outer_call(lifecycle)
        number = next(_numbers)
        self.id = f"{_id_prefix(os.getpid())}-{number}"
        self.number: int = number if self.outer is None else self.outer.number  # its place in the order of arrival
        self.settings: ServerSpec | Setup = lifecycle.setup
        self.attempts: list[Attempt] = []
        if parent is not None and parent.is_batch:
            # A copy, since an entry that waits for a person must not stop the clocks of the others.
            limit = Deadline(parent.deadline.seconds, parent.deadline.setting)
            limit.began = parent.deadline.began
        self.deadline: Deadline = Deadline.of_call(self.settings.config, None, limit)

    @classmethod
    def batch(cls, lifecycle: "Lifecycle") -> "Call":
        batch = cls(lifecycle)
        batch.is_batch = True
        batch.deadline = Deadline(lifecycle.setup.config.batch_execution_timeout, "batch_execution_timeout")
        return batch

    @property
    def sent(self) -> bool:
        """Whether it may have run."""
        return any(map(_was_sent, self.attempts))

    @property
    def is_stranded(self) -> bool:
        """Whether it will never end, because its caller's loop has closed, and it is not waiting for a server."""
        return self._loop is not None and self._loop.is_closed() and not self.is_on_worker

    @property
    def outcome(self) -> str:
        return "The call was sent, and may have run." if self.sent else "Nothing was sent."

    @property
    def middleware(self) -> tuple[Callable[..., Any], ...]:
        """The client's, and then its server's own."""
        return self.lifecycle.setup.middleware + (() if self.server is None else self.settings.middleware)

    def outer_calls(self) -> Iterator["Call"]:
        call = self
        while call.outer is not None:
            yield (call := call.outer)

    async def run(self, caller: Caller, work: Callable[[Caller], Awaitable[T]]) -> T:
        """Do the work, registered as a call under way. First use starts the servers."""
        self._caller = caller = caller.branch(caller.loop, blocks=caller.blocks, limits=self)
        self._loop = None if caller.blocks else asyncio.get_running_loop()
        before, failure = current_call.get(), None
        current_call.set(reference := weakref.ref(self))
        try:
            try:
                self._register(caller)
                if not self.engine.is_up:
                    with self.deadline.paused():
                        await self.engine.start(caller)
                return await work(caller)
            finally:
                for registry in self._registries:
                    registry.discard(self)
        except BaseException as error:
            caller.cancel()  # a middleware's thread cannot be stopped, but what it would send can
            failure = self.explained(error)
            if failure is error:
                raise
            raise failure from None
        finally:
            self.is_done, self._caller = True, None
            if current_call.get() is reference:  # or else its task was collected with its loop, in some other context
                current_call.set(before)
            if self.turn is not None:
                self.turn[0].release(self.turn[1])
            self._conclude(failure)
            del failure  # its traceback holds this frame

    async def send(self, caller: Caller, source: Source, tool: Tool, inputs: Inputs) -> ToolResult:
        """Within ``run``: take the call down through the source's layers."""
        self.source, self.tool, self.servers = source, tool, self.engine.fleet.servers
        self.bind(tool.server)
        self.deadline.allow(self.settings.config, inputs.timeout)
        request = Request(self, caller, tool, *inputs, NOTHING, Attempt(tool.spec.server))
        if tool.server is None or not (subscribers := self.lifecycle.subscribers):
            return await source.call(request)
        for subscriber in (subscribers := subscribers.copy()):
            subscriber.call_began(request)
        try:
            result = await source.call(request)
        except BaseException as error:
            for subscriber in subscribers:
                subscriber.call_ended(request, error)
            raise
        for subscriber in subscribers:
            subscriber.call_ended(request, result)
        return result

    def child(self, name: str, limit: Deadline | None, *, drop_nulls: bool) -> "Call":
        """A call that this one makes for the same requester."""
        how: dict[str, Any] = {"requester": self.requester, "on_progress": self.on_progress, "repair": self.repair}
        return Call(self.lifecycle, name, parent=self, limit=limit, drop_nulls=drop_nulls, **how)

    def bind(self, server: Server | None) -> None:
        """From now on the call belongs to this server, and to none that is later added under its name."""
        if server is not None:
            self.server, self.settings = server, self.lifecycle.setup.settings_of(server.name)
            self.engine.calls.check(self)
            if self.parent is not None and self.parent.is_batch and self.deadline.limit is not None:
                self.deadline.limit.seconds = self.settings.config.batch_execution_timeout

    def add_secrets(self, values: Any) -> None:
        """Note the secrets among pins or headers. A server may keep one, and quote it in answer to another call."""
        if found := [secret for secret in secrets_in(values) if secret not in self.secrets]:
            self.secrets += tuple(found)
            if self.server is not None:
                self.server.redact.learn(found)

    def cancel(self, reason: str) -> None:
        """From any thread. The call fails with MCPConnectionError, which gives the reason."""
        self._reason = self._reason or reason
        if (caller := self._caller) is not None:
            caller.cancel()

    def is_given_up(self) -> bool:
        """Whether nothing more is to be sent."""
        if self._reason is None and self.requester is not None:
            self._reason = self.requester.why_given_up()
        return self._reason is not None

    def explained(self, error: BaseException) -> BaseException:
        """The error as a user is to get it, in place of an internal one."""
        if isinstance(error, LoopError):
            return error.public(self.outcome, sent=self.sent)
        if not isinstance(error, CancelledError | Unsent) or self._reason is None:
            return error
        words = f"The call to tool {self.name!r} was cancelled, since {self._reason}. {self.outcome}"
        return MCPConnectionError(words, server=self.server.name if self.server else None, sent=self.sent)

    def report(self, tool: str, attempt: Attempt, error: BaseException | None) -> None:
        """Emit an attempt's event and log line. Only names go out, since an error's text may quote arguments."""
        on_event = (self.settings if self.server else self.lifecycle.setup.settings_of(attempt.server)).on_event
        if error is None and on_event is None and not log.isEnabledFor(logging.DEBUG):
            return
        kind = None if error is None else type(self.explained(error)).__name__
        facts: dict[str, Any] = {"server": attempt.server, "id": self.id, "sent": attempt.sent}
        facts["duration"] = monotonic() - attempt.began
        if error is None:
            log.debug("MCP call finished", tool=tool, **facts)
        elif isinstance(error, _REFUSALS):
            log.warning("MCP call refused", tool=shorten(tool), error=kind, **facts)
        else:
            log.info("MCP call failed", tool=tool, error=kind, **facts)
        if on_event is not None:
            self.lifecycle.events.post(on_event, CallFinished(tool=tool, error=kind, replica=attempt.replica, **facts))

    # What bounds its waits for users' code; see ``Limits``

    @property
    def has_turn(self) -> bool:
        return self.turn is not None

    async def take_thread(self, caller: Caller) -> None:
        """A server's calls share as many threads as it takes calls at once. Waiting for one is the call's own time."""
        if self.turn is None and not any(call.turn for call in self.outer_calls()):
            threads = self.engine.threads if self.server is None else self.server.threads
            self.turn = (threads, threads.acquire())
        if self.turn is not None and not self.turn[1].done():
            await caller.wait(self.turn[1], lambda: self._left(self.deadline, "had no room for another call"))

    def seconds_left(self) -> float | None:
        limit = self.deadline.limit
        return (
            None if limit is None else self._left(limit, "was kept waiting by a callback, and did not finish", _GRACE)
        )

    def check_loop(self, blocked: float) -> None:
        if blocked > max(self.deadline.remaining(), 0) + _GRACE:
            raise LoopError(blocked)

    # The inside

    def _left(self, deadline: Deadline, what: str, grace: float = 0) -> float:
        if (left := deadline.remaining() + grace) <= 0:
            raise deadline.error(self.server.name if self.server else "any", what, self.outcome)
        return max(left, _POLL)

    def _register(self, caller: Caller) -> None:
        self.engine = self.lifecycle.running(caller.loop)
        under_way = self.engine.calls.under_way
        self._registries = (under_way,) if self.requester is None else (under_way, self.requester.calls)
        for registry in self._registries:  # before the checks, so that a drain or a cancel that begins now finds it
            registry.add(self)
        self.engine.calls.check(self)
        if self.is_given_up():
            raise CancelledError

    def _conclude(self, failure: BaseException | None) -> None:
        if self.name and not self.attempts:  # it was refused or answered above the layer that reports
            name, server = self._real_name()
            self.attempts.append(Attempt(server, began=self.deadline.began))
            self.report(name, self.attempts[0], failure)
        if self.parent is not None and not self.parent.is_batch:
            self.parent.attempts += self.attempts
            self.parent.secrets += self.secrets

    def _real_name(self) -> tuple[str, str]:
        """The names of its tool and its server, as far as they can be told."""
        catalog, servers = self.lifecycle.catalog, self.lifecycle.setup.servers
        if tool := vars(self).get("tool") or catalog.get(self.name):
            return tool.real.spec.name, tool.spec.server
        return self.name, catalog.absent.get(self.name, (servers[0].name if len(servers) == 1 else NO_SERVER,))[0]


class Calls:
    """The calls under way, wherever they wait. Every drain asks this registry, and nothing else."""

    def __init__(self) -> None:
        self.under_way: set[Call] = set()
        self._last_admitted: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        self._has_drained = False

    @property
    def is_closing(self) -> bool:
        return self in self._last_admitted

    def refuse_new(self, server: Server | None = None) -> None:
        """From now on, for one server or for all. The children of an earlier call are still admitted."""
        self._has_drained = True
        self._last_admitted.setdefault(server or self, next(_numbers))

    def check(self, call: Call) -> None:
        """Raises MCPConnectionError for a call that came after a drain had begun."""
        if not self._has_drained:
            return
        if call.number > self._last_admitted.get(self, math.inf):
            raise MCPConnectionError("The client is closing, and takes no more calls. Nothing was sent.")
        if call.server is not None and call.number > self._last_admitted.get(call.server, math.inf):
            name = call.server.name
            raise MCPConnectionError(f"Server {name!r} is being removed. Nothing was sent.", server=name)

    def drain(self, seconds: float, server: Server | None = None) -> Coroutine[Any, Any, None]:
        """Returns a wait for the calls made so far. With ``server``, calls that are for another one do not count."""
        last, until = next(_numbers), monotonic() + seconds
        inner = _outer_call(None)
        own = () if inner is None else (inner, *inner.outer_calls())  # a callback must not wait for its own call

        def counts(call: Call) -> bool:
            is_earlier = call.number < last and call not in own and not call.is_stranded
            return is_earlier and (server is None or call.server in (server, None))

        async def wait() -> None:
            while any(map(counts, self.under_way.copy())) and monotonic() < until:
                await asyncio.sleep(_POLL)

        return wait()

    def cancel_unsent(self, reason: str, server: Server | None = None) -> None:
        """End the calls that wait in users' code, such as for a person. The stop itself fails those on the worker."""
        for call in self.under_way.copy():
            is_unsent = call.server is not None and not call.is_on_worker and not call.sent
            if (is_unsent or call.is_asking) and server in (None, call.server):
                call.cancel(reason)


@cache
def _id_prefix(process: int) -> str:
    """A forked child must not repeat its parent's ids."""
    return secrets.token_hex(6)


def _outer_call(lifecycle: "Lifecycle | None") -> Call | None:
    """The call under way whose callback is running here, if it is of this client."""
    call: Call | None = (reference := current_call.get()) and reference()
    return call if call is not None and not call.is_done and lifecycle in (None, call.lifecycle) else None
