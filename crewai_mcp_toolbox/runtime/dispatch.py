"""Decides where users' code runs, and how a call waits.

The layers of a call are coroutines that wait only through a ``Caller``. For sync code the caller blocks, so the
coroutine never suspends and runs in that code's own thread. For async code, and for calls that nobody waits for, it
suspends. That is why each piece of logic exists once.

Users' code never runs on the worker's loop:

- A sync function runs on a sync caller's thread, and otherwise on a thread of its own.
- An async function runs on the loop that made the call, or else on the one that opened the client. If that loop is
  absent, or does not take the function within a second, the function gets a loop of its own.

A loop that is not the caller's can stop at any moment, so it is watched for as long as a function runs there.
"""

import asyncio
import contextlib
import inspect
import math
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent import futures
from concurrent.futures import Future
from contextvars import ContextVar, copy_context
from functools import partial
from time import monotonic
from typing import Any, TypeVar, cast

from ..exceptions import MCPConnectionError, MCPTimeoutError, MCPToolError
from ..helpers.threads import Semaphore, on_worker, run_into, running_loop, settle, spawn

T = TypeVar("T")
Loop = asyncio.AbstractEventLoop | None
Watch = Callable[[], float | None]
"""Called during a wait. It raises to end the wait, or returns the seconds until its next call, or None for never."""

user_loop: ContextVar[Loop] = ContextVar("user_loop", default=None)
"""On the worker, the loop of the async code that the current job works for."""
current_call: ContextVar[Callable[[], Any] | None] = ContextVar("current_call", default=None)
"""A weak reference to the call that the current code runs for. It tells which calls are nested in which."""

_PICK_UP = 1.0  # seconds for a loop to take a callback; it may be blocked in the very call that asks
_LOOK = 0.2  # seconds between looks at a loop that runs a callback
_WAKE = 0.25 if os.name == "nt" else None  # seconds; on Windows, Ctrl-C is noticed only between waits
_PATIENCE = 60.0  # seconds for a blocked loop to go on, where no call's deadline applies
_PAUSES = {("langgraph", "GraphBubbleUp"), ("crewai", "HumanFeedbackPending"), ("workflows", "WaitingForEvent")}
_own_loops = Semaphore(0)  # its size follows the limit on open files


class Limits:
    """Bounds the waits for users' code. ``Call`` overrides these defaults, which serve all other work."""

    __slots__ = ()

    @property
    def has_turn(self) -> bool:
        """Whether the work waits its turn for a thread. If so, it also does for a loop of its own."""
        return False

    async def take_thread(self, caller: "Caller") -> None:
        """Wait until the work may use a thread, or another's loop."""

    def seconds_left(self) -> float | None:
        """How long users' code may still run, if there is a limit. Raises MCPTimeoutError once that has passed."""
        return None

    def check_loop(self, blocked: float) -> None:
        """Raises if a loop has been blocked for too many seconds. For one that has stopped they are infinite."""
        if blocked >= _PATIENCE:
            raise LoopError(blocked)


_NO_LIMITS = Limits()


class Caller:
    """How one piece of work waits. Async callbacks run on ``loop``. One that ``blocks`` is driven by ``run_now``."""

    __slots__ = ("_waits", "blocks", "is_cancelled", "limits", "loop")

    def __init__(self, loop: Loop, *, blocks: bool, limits: Limits = _NO_LIMITS) -> None:
        self.loop, self.blocks, self.limits = loop, blocks, limits
        self.is_cancelled = False
        self._waits: list[Future[Any] | Caller] = []

    def branch(self, loop: Loop, *, blocks: bool, limits: Limits | None = None) -> "Caller":
        """A caller for part of this one's work. It is cancelled with this one, and can be cancelled alone."""
        inner = Caller(loop, blocks=blocks, limits=limits or self.limits)
        self._waits.append(inner)
        if self.is_cancelled:
            inner.cancel()
        return inner

    def cancel(self) -> None:
        """From any thread: end the current waits and all later ones with ``concurrent.futures.CancelledError``."""
        self.is_cancelled = True
        for wait in self._waits.copy():
            wait.cancel()

    def check(self) -> None:
        if self.is_cancelled:
            raise futures.CancelledError

    def raise_if_interrupted(self, error: Exception) -> None:
        """Tells apart what ``invoke`` raises. It returns only if the callback itself has failed."""
        if is_pause(error) or isinstance(error, LoopError):
            raise error
        self.check()
        self.limits.seconds_left()

    async def wait(self, future: Future[T], watch: Watch | None = None) -> T:
        """The future's result. Giving up the wait, as Ctrl-C does, cancels the future."""
        self._waits.append(future)
        try:
            self.check()
            if self.blocks:
                while (watch or _WAKE) and not future.done():
                    seconds = watch and _interval(watch, future)  # not in the block, as it may raise a TimeoutError
                    if _WAKE and (seconds is None or seconds > _WAKE):
                        seconds = _WAKE
                    with contextlib.suppress(futures.TimeoutError):
                        future.exception(seconds)
            else:
                done = _when_done(future)
                while watch and not future.done():
                    await asyncio.wait([done], timeout=_interval(watch, future))
                await done
            return future.result()
        except BaseException:
            future.cancel()
            raise
        finally:
            self._waits.remove(future)

    async def wait_for(self, future: Future[Any], seconds: float | None, watch: Watch | None = None) -> bool:
        """Whether it is done in time. The future is left alone, since others may be waiting for it."""
        done: Future[None] = Future()
        future.add_done_callback(lambda _: settle(done))
        until = math.inf if seconds is None else monotonic() + seconds

        def look() -> float:
            if (left := until - monotonic()) <= 0:
                settle(done)
            return max(0, min(left, (watch and watch()) or threading.TIMEOUT_MAX))

        await self.wait(done, look)
        return future.done()

    def is_direct(self, callback: Callable[..., Any]) -> bool:
        """Whether ``invoke`` runs it in the caller's own thread or on its own loop, and so needs no thread."""
        return not self.blocks and not on_worker() if inspect.iscoroutinefunction(callback) else self.blocks

    async def invoke(self, callback: Callable[..., Any], *args: object, apart: bool = False) -> Any:
        """Run a user's sync or async function in the current context.

        With ``apart`` it never runs in the caller's own thread or task, so that ``cancel`` can end the wait for it.
        """
        self.check()
        if inspect.iscoroutinefunction(callback) or (self.blocks and not apart):
            result = callback(*args)
        else:
            result = await self._on_thread(partial(callback, *args), self.limits.seconds_left)
        if not inspect.isawaitable(result):
            return result
        is_at_home = not self.blocks and not on_worker()
        if is_at_home and not apart and self.limits.seconds_left() is None:
            return await result
        guest = _Guest(result)
        try:
            if not is_at_home:
                await self.limits.take_thread(self)
            guest.start(None if self.blocks and self.loop is running_loop() else self.loop, self.limits.has_turn)
            return await self.wait(guest.answer, partial(self._watch, guest))
        finally:
            guest.cancel()

    async def compute(self, work: Callable[..., T], *args: object) -> T:
        """Run work of ours that takes too long for an event loop."""
        return work(*args) if self.blocks else await self._on_thread(partial(work, *args), None)

    async def _on_thread(self, function: Callable[[], T], watch: Watch | None) -> T:
        await self.limits.take_thread(self)
        return await self.wait(_spawn(function), watch)

    def _watch(self, guest: "_Guest") -> float:
        self.limits.check_loop(guest.seconds_blocked())
        self.limits.seconds_left()
        return _LOOK


class _Guest:
    """An awaitable of the user's that runs on some other loop, or failing that on one of its own."""

    def __init__(self, awaitable: Awaitable[Any]) -> None:
        self.answer: Future[Any] = Future()
        self._awaitable = awaitable
        self._unclaimed = threading.Lock()  # whoever acquires it runs the awaitable
        self._loop: Loop = None
        self._task: asyncio.Future[Any] | None = None
        self._asked_at: float | None = None  # while the loop has not answered our last message
        self._alone_since: float | None = None

    def start(self, loop: Loop, takes_turn: bool) -> None:
        self._loop, self._takes_turn = loop, takes_turn
        if loop is None or not self._post(self._take):
            self._go_alone()

    def seconds_blocked(self) -> float:
        """How long other code has kept its loop from running, or has kept it waiting for one of its own."""
        if self._task is None and self._alone_since is not None:
            return monotonic() - self._alone_since
        if (loop := self._loop) is None:
            return 0
        asked_at, now = self._asked_at, monotonic()
        blocked = math.inf if not loop.is_running() else 0 if asked_at is None else now - asked_at
        if self._task is None:
            if blocked >= _PICK_UP:
                self._go_alone()
            return 0
        if asked_at is None:
            self._post(lambda: None)
        elif blocked < math.inf and asyncio.current_task(loop) is self._task:
            self._asked_at, blocked = now, 0  # it blocks the loop itself, as input() does
        return blocked

    def cancel(self) -> None:
        self.answer.cancel()
        if self._unclaimed.acquire(blocking=False) and inspect.iscoroutine(self._awaitable):
            self._awaitable.close()

    def _post(self, message: Callable[[], object]) -> bool:
        def heard() -> None:
            self._asked_at = None
            message()

        assert self._loop is not None
        self._asked_at = monotonic()
        return self._loop.is_running() and _call_soon(self._loop, heard)

    def _take(self) -> None:
        if self._unclaimed.acquire(blocking=False):
            self._follow()

    def _go_alone(self) -> None:
        """A loop takes three descriptors, so a burst of calls must not open one each."""
        self._alone_since = monotonic()
        if not self._takes_turn:
            return self._start_own_loop()
        _own_loops.size = _most_loops()
        turn, context = _own_loops.acquire(), copy_context()
        self.answer.add_done_callback(lambda _: _own_loops.release(turn))
        turn.add_done_callback(lambda _: context.run(self._start_own_loop))

    def _start_own_loop(self) -> None:
        async def alone() -> None:
            await asyncio.wait([self._follow()])

        if self._unclaimed.acquire(blocking=False):
            self._loop = None
            try:
                running = _spawn(lambda: asyncio.run(alone()))
                running.add_done_callback(lambda _: settle(self.answer, error=running.exception() or LoopError()))
            except MCPConnectionError as error:
                settle(self.answer, error=error)

    def _follow(self) -> asyncio.Future[Any]:
        def finish(_: object) -> None:
            if task.cancelled():  # as asyncio.run does to what is left at its end
                settle(self.answer, error=LoopError())
            else:
                run_into(self.answer, task.result)

        task = self._task = asyncio.ensure_future(self._awaitable)
        task.add_done_callback(finish)
        self.answer.add_done_callback(lambda answer: answer.cancelled() and _call_soon(task.get_loop(), task.cancel))
        return task


class LoopError(Exception):
    """The loop that runs an async callback has been blocked for some seconds, or for ever if it has stopped."""

    def __init__(self, blocked: float = math.inf) -> None:
        super().__init__(blocked)
        self.blocked = blocked

    def public(self, outcome: str, *, sent: bool) -> MCPToolError:
        """The error that a user gets."""
        remedy = "Keep that loop running, or use a sync callback."
        if self.blocked == math.inf:
            words = "The event loop that ran an async callback stopped before the callback had finished."
            return MCPConnectionError(f"{words} {outcome} {remedy}", sent=sent)
        words = f"Timed out: the event loop that runs an async callback was blocked for {self.blocked:.1f} s."
        return MCPTimeoutError(f"{words} {outcome} {remedy}")


def run_now(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine whose caller blocks to its end."""
    try:
        coroutine.send(None)
    except StopIteration as done:
        return cast(T, done.value)
    coroutine.close()
    raise RuntimeError("A layer awaited something other than its caller.")


def ask(callback: Callable[..., Any], *args: object) -> asyncio.Future[Any]:
    """On the worker: the answer of a user's callback, which may take a person's time."""
    return asyncio.ensure_future(Caller(user_loop.get(), blocks=False).invoke(callback, *args))


def is_pause(error: BaseException) -> bool:
    """Whether a framework raised it to suspend its own run until a person answers. It must pass through unchanged."""
    return any((cls.__module__.partition(".")[0], cls.__name__) in _PAUSES for cls in type(error).__mro__)


async def wait_briefly(future: Future[None], seconds: float) -> None:
    if not future.done():
        await asyncio.wait([_when_done(future)], timeout=seconds)


def _most_loops() -> int:
    files = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
    return 1000 if files < 0 else max(1, files // 8)


def _interval(watch: Watch, future: Future[Any]) -> float | None:
    try:
        return watch()
    except Exception:
        if future.done():  # an answer that has just come beats the reason to stop waiting
            return 0
        raise


def _when_done(future: Future[Any]) -> asyncio.Future[None]:
    """Unlike ``asyncio.wrap_future``, it keeps a cancelled future apart from a cancelled task."""
    loop = asyncio.get_running_loop()
    done = loop.create_future()
    Future.add_done_callback(future, lambda _: _call_soon(loop, lambda: None if done.done() else done.set_result(None)))
    return done


def _call_soon(loop: asyncio.AbstractEventLoop, callback: Callable[[], object]) -> bool:
    try:
        loop.call_soon_threadsafe(callback)
    except RuntimeError:  # the loop is closed
        return False
    return True


def _spawn(function: Callable[[], T]) -> Future[T]:
    try:
        return spawn(function)
    except RuntimeError as error:
        raise MCPConnectionError(
            f"No thread could start ({error}). Free some, or raise their limit.", sent=True
        ) from None
