"""A dedicated thread with its own event loop, and the guards for fork and exit. It knows no MCP."""

import asyncio
import atexit
import contextvars
import os
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from ..exceptions import MCPConnectionError
from ..helpers.log import flush, log
from ..helpers.threads import LoopThread, settle
from .dispatch import wait_briefly
from .loop import WorkerLoop, obstacle
from .tasks import Task

T = TypeVar("T")

_WIND_DOWN = 1.0  # seconds for jobs to report their own errors, and again for cancelled tasks to end
_LAST_RECORDS = 0.25  # seconds for log handlers to catch up
_running: set["MCPWorkerThread"] = set()
_inherited: list["MCPWorkerThread"] = []


class MCPWorkerThread(LoopThread):
    """Runs coroutines for any thread and hands back futures. Every future ends, whatever ends the thread."""

    def __init__(self, cleanup: Callable[[], Awaitable[None]], stop_timeout: float) -> None:
        """``cleanup`` runs on the loop when the thread ends, and takes at most ``stop_timeout`` seconds."""
        # A daemon, since the interpreter joins other threads before it runs the exit hook that stops us.
        super().__init__(name="mcp-worker", daemon=True)
        self.stop_timeout = stop_timeout + 2 * _WIND_DOWN + _LAST_RECORDS
        self.stopping = False
        self.inherited = False
        self.finished: Future[None] = Future()
        self.finished.set_running_or_notify_cancel()  # so that no waiter can cancel it for the others
        self._cleanup = cleanup
        self._has_loop = False
        self._pending: set[Future[Any]] = set()
        self._jobs: dict[Future[Any], asyncio.Task[None]] = {}
        self._inbox: deque[tuple[Callable[[], Awaitable[Any]], Future[Any], contextvars.Context]] = deque()
        self._woken = False
        self._why = "the client is closed"
        self._ended = False

    def start(self) -> None:
        """If the thread cannot start, it counts as stopped, and every job fails with the reason."""
        if reason := obstacle():
            return self._finish(reason)
        try:
            self._make_loop()
            _running.add(self)
            super().start()
        except (OSError, RuntimeError) as error:
            self._finish(
                f"the worker thread could not start ({error}). Free some files or threads, or raise their limit"
            )

    def submit(self, job: Callable[[], Awaitable[T]], future: Future[T] | None = None) -> Future[T]:
        """Run the job on the loop. Cancelling the future cancels the job."""
        future = Future() if future is None else future
        # Listed before _ended is read, so that either we or the ending thread fail it.
        self._pending.add(future)
        Future.add_done_callback(future, self._forget)
        if self.stopping or self._ended or not self._hand_over(job, future):
            settle(future, error=self._gone(sent=False))
        return future

    def stop(self) -> None:
        """Ask the thread to end. It takes no lock, so a finalizer may call it anywhere."""
        self.stopping = True
        self._call_soon(self._end_run)

    def wait(self, timeout: float | None = None) -> None:
        if not self.inherited and self.is_alive() and threading.current_thread() is not self:
            self.join(self.stop_timeout if timeout is None else timeout)

    def run(self) -> None:
        try:
            self._loop.run_until_complete(self._stop_asked)
        except BaseException as error:
            self._why = f"the worker thread died ({type(error).__name__})"
            self.stopping = True
            log.error("MCP worker thread died; stopping its servers", error=type(error).__name__)
            self._fail_pending()
        try:
            self._loop.run_until_complete(self._wind_down())
        except BaseException as error:
            log.error("MCP worker thread could not finish its clean-up", error=type(error).__name__)
        finally:
            self._finish(self._why)

    def _make_loop(self) -> None:
        self._loop = WorkerLoop()
        self._loop.set_exception_handler(_report)
        self._loop.set_task_factory(lambda loop, coroutine, **options: Task(coroutine, loop=loop, **options))
        self._stop_asked = self._loop.create_future()
        self._has_loop = True

    def _finish(self, why: str) -> None:
        self._why, self.stopping, self._ended = why, True, True
        self._fail_pending()
        try:
            if self._has_loop:
                self._loop.close()
        finally:
            _running.discard(self)
            self.finished.set_result(None)

    def _end_run(self) -> None:
        if not self._stop_asked.done():
            self._stop_asked.set_result(None)

    def _call_soon(self, callback: Callable[..., object], *args: object) -> bool:
        if not self._has_loop or self.inherited:
            return False
        try:
            self._loop.call_soon_threadsafe(callback, *args)
        except RuntimeError:  # the loop is closed
            return False
        return True

    def _hand_over(self, job: Callable[[], Awaitable[T]], future: Future[T]) -> bool:
        """One wake-up serves all the jobs that arrive before the loop answers it."""
        self._inbox.append((job, future, contextvars.copy_context()))
        if self._woken:
            return True
        handed = False
        try:
            self._woken = True
            handed = self._call_soon(self._take_inbox)
        finally:
            if not handed:  # Ctrl-C can land here, and must not leave later jobs unheard
                self._woken = False
                self._call_soon(self._take_inbox)
        return handed

    def _take_inbox(self) -> None:
        self._woken = False  # first, so that a job added from here on brings its own wake-up
        while self._inbox:
            job, future, context = self._inbox.popleft()
            context.run(self._begin, job, future)

    def _begin(self, job: Callable[[], Awaitable[T]], future: Future[T]) -> None:
        if self.stopping:
            settle(future, error=self._gone(sent=False))
        elif not future.done():
            self._jobs[future] = Task(self._run_job(job, future), loop=self._loop)

    async def _run_job(self, job: Callable[[], Awaitable[T]], future: Future[T]) -> None:
        try:
            settle(future, await job())
        except Exception as error:
            settle(future, error=error)
        except asyncio.CancelledError:
            settle(future, error=self._gone(sent=True))
        finally:
            self._jobs.pop(future, None)  # here, since a done-callback would cost a turn of the loop

    def _cancel(self, future: Future[Any]) -> None:
        if task := self._jobs.pop(future, None):
            task.cancel()

    def _forget(self, future: Future[Any]) -> None:
        self._pending.discard(future)
        if future.cancelled():
            future.set_running_or_notify_cancel()  # wakes concurrent.futures.wait
            self._call_soon(self._cancel, future)

    async def _wind_down(self) -> None:
        try:
            await self._cleanup()
        finally:
            if self._jobs:
                await asyncio.wait(self._jobs.values(), timeout=_WIND_DOWN)
            if others := asyncio.all_tasks() - {asyncio.current_task()}:
                for task in others:
                    task.cancel()
                await asyncio.wait(others, timeout=_WIND_DOWN)
            await self._loop.shutdown_asyncgens()
            await wait_briefly(flush(), _LAST_RECORDS)

    def _fail_pending(self) -> None:
        for future in list(self._pending):
            settle(future, error=self._gone(sent=future in self._jobs))

    def _gone(self, *, sent: bool) -> MCPConnectionError:
        outcome = "The call may have been sent." if sent else "Nothing was sent."
        return MCPConnectionError(f"No MCP server to call: {self._why}. {outcome} Open it again to go on.", sent=sent)

    def disown(self) -> None:
        """In a forked child: let go of the parent's pipes and sockets without disturbing them."""
        self.inherited = self.stopping = self._ended = True
        self._loop.set_exception_handler(lambda loop, context: None)
        self._loop.blank_descriptors()
        _inherited.append(self)  # collecting it would run its tasks' clean-up here
        for future in list(self._pending):
            # Its lock may have been held by a thread that the fork left behind, and its callbacks are the parent's.
            Future.__init__(future)
            future.set_exception(MCPConnectionError("This call belongs to the parent process.", sent=True))


def _report(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    # The type alone: a task's repr or an error's text may hold arguments.
    log.error("Unexpected error in the MCP worker thread", error=type(context.get("exception")).__name__)


@atexit.register
def _stop_all() -> None:
    workers, began = list(_running), time.monotonic()
    for worker in workers:
        worker.stop()
    for worker in workers:
        worker.wait(max(0, began + worker.stop_timeout - time.monotonic()))


def _after_fork() -> None:
    while _running:
        _running.pop().disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
