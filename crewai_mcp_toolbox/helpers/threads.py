"""Daemon threads for work that must stay off an event loop. Work that never returns must not hold up exit."""

import asyncio
import contextlib
import contextvars
import os
import threading
from collections import OrderedDict, deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import Any, TypeVar

T = TypeVar("T")

_LINGER = 0.5  # seconds that an idle queue keeps its thread
_BACKLOG = 10_000


class LoopThread(threading.Thread):
    """A thread whose event loop is ours, so that no user's code may run on it."""


def on_worker() -> bool:
    return isinstance(threading.current_thread(), LoopThread)


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def settle(future: Future[Any], result: object = None, *, error: BaseException | None = None) -> None:
    """Finish a future that another thread may just have cancelled."""
    try:
        if error is None:
            future.set_result(result)
        else:
            future.set_exception(error)
    except InvalidStateError:
        pass


def run_into(future: Future[T], function: Callable[..., T], *args: Any) -> None:
    """Call the function, and leave its outcome in the future."""
    try:
        settle(future, function(*args))
    except BaseException as error:
        # The others would end the loop that awaits this, or never arrive.
        plain = isinstance(error, Exception) and not isinstance(error, StopIteration)
        settle(future, error=error if plain else RuntimeError(type(error).__name__))


def spawn(function: Callable[..., T], *args: Any) -> Future[T]:
    """Run the function on a thread of its own, in a copy of the current context."""
    future: Future[T] = Future()
    run = contextvars.copy_context().run
    threading.Thread(target=run, args=(run_into, future, function, *args), name="mcp-helper", daemon=True).start()
    return future


def in_thread(function: Callable[..., T], *args: Any) -> asyncio.Future[T]:
    """Like ``asyncio.to_thread``, on a daemon thread."""
    return asyncio.wrap_future(spawn(function, *args))


class Semaphore:
    """Gives out turns in order of arrival, to any thread or loop. A forked child starts with all of them free."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._reset()

    def acquire(self) -> Future[None]:
        """A future that is done when it is the caller's turn. Pass it to ``release``, even if it never was."""
        if self._pid != os.getpid():
            self._reset()
        turn: Future[None] = Future()
        with self._lock:
            self._waiting[turn] = None
        self._admit()
        return turn

    def release(self, turn: Future[None]) -> None:
        with self._lock:
            self._waiting.pop(turn, None)
            self._held.discard(turn)
        self._admit()

    def run(self, function: Callable[[], object]) -> None:
        """Run the function on a thread of its own when its turn comes."""

        def work() -> None:
            try:
                function()
            finally:
                self.release(turn)

        def begin(_: object) -> None:
            try:
                spawn(work)
            except RuntimeError:  # no thread can start once the interpreter is exiting
                work()

        turn = self.acquire()
        turn.add_done_callback(begin)

    def _admit(self) -> None:
        with self._lock:
            if not self._waiting or len(self._held) >= self.size:
                return
            self._held.add(turn := self._waiting.popitem(last=False)[0])
        settle(turn)

    def _reset(self) -> None:
        self._pid, self._lock = os.getpid(), threading.Lock()
        self._held: set[Future[None]] = set()
        self._waiting: OrderedDict[Future[None], None] = OrderedDict()


class SerialQueue:
    """Runs jobs one at a time, in order. If too many are waiting, the oldest are dropped."""

    def __init__(self, on_overflow: Callable[[], object] = lambda: None) -> None:
        self._on_overflow: Callable[[], object] | None = on_overflow
        self._jobs: deque[Callable[[], object]] = deque(maxlen=_BACKLOG)
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._flushes: list[Future[None]] = []

    def backlog(self) -> int:
        return len(self._jobs)

    def post(self, job: Callable[[], object], *, is_minor: bool = False) -> None:
        """The job must not raise. Minor jobs may fill only half of the queue, so that a flood pushes nothing out."""
        with self._changed:
            is_full = len(self._jobs) >= (_BACKLOG // 2 if is_minor else _BACKLOG)
            if is_full and (report := self._on_overflow):
                self._on_overflow = None
                report()
            if is_full and is_minor:
                return
            self._jobs.append(job)
            self._changed.notify()
            if self._thread is None:
                with contextlib.suppress(RuntimeError):  # no thread can start once the interpreter is exiting
                    thread = threading.Thread(target=self._work, name="mcp-callbacks", daemon=True)
                    thread.start()
                    self._thread = thread

    def flush(self) -> Future[None]:
        """Done once the queue is empty and its thread is ending."""
        done: Future[None] = Future()
        with self._changed:
            if self._thread is None or self._thread is threading.current_thread():
                done.set_result(None)
            else:
                self._flushes.append(done)
                self._changed.notify()
        return done

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._jobs or self._flushes, _LINGER)
                if not self._jobs:
                    flushes, self._flushes, self._thread = self._flushes, [], None
                    break
                job = self._jobs.popleft()
            job()
            del job  # or an idle thread would keep its callback's owner alive
        for done in flushes:
            settle(done)
