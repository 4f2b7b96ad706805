"""The worker's tasks: groups that end together, and waits that must be answered instead of cancelled."""

import asyncio
import contextvars
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar, cast

T = TypeVar("T")


class Task(asyncio.Task[T]):
    """Every task on the worker's loop is one, so that ``DeferredCancel`` can stand in for its cancellation."""

    deferred: "DeferredCancel | None" = None

    def cancel(self, msg: Any = None) -> bool:
        if self.deferred is None:
            return super().cancel(msg)
        self.deferred.request()
        return True


class DeferredCancel:
    """Within this block, cancelling the task calls ``wake``, and ``CancelledError`` comes at the block's end."""

    __slots__ = ("_requested", "_task", "_wake")

    def __init__(self, wake: Callable[[], object]) -> None:
        self._wake = wake
        self._requested = False
        self._task = cast(Task[Any], asyncio.current_task())

    def __enter__(self) -> None:
        self._task.deferred = self

    def __exit__(self, *_: object) -> None:
        self._task.deferred = None
        if self._requested:
            raise asyncio.CancelledError from None

    def request(self) -> None:
        self._requested = True
        self._wake()


class Tasks:
    """Background tasks that their owner can cancel or wait for together."""

    def __init__(self, context: contextvars.Context | None = None) -> None:
        """With a ``context``, each task runs in a copy of that, whoever starts it."""
        self._context = context
        self._running: set[asyncio.Future[Any]] = set()  # the loop itself holds tasks only weakly

    def start(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        create = asyncio.get_running_loop().create_task
        task = create(coroutine) if self._context is None else self._context.copy().run(create, coroutine)
        self.add(task)
        return task

    def add(self, future: asyncio.Future[Any]) -> None:
        self._running.add(future)
        future.add_done_callback(self._running.discard)

    def cancel(self) -> None:
        for task in list(self._running):
            task.cancel()

    async def wait(self, timeout: float | None = None) -> None:
        """Wait for the tasks that are running now. Cancelling the waiter leaves them alone."""
        if self._running:
            await asyncio.wait(self._running, timeout=timeout)
