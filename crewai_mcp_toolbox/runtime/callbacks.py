"""Delivers to the callbacks that no call waits for: events, progress, and a future's done-callbacks."""

from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from functools import partial
from time import monotonic
from typing import Any, TypeVar

from ..helpers.log import log
from ..helpers.threads import Semaphore, SerialQueue, on_worker
from .dispatch import Caller, Loop, current_call, run_now, wait_briefly

T = TypeVar("T")

_done_callbacks = Semaphore(1000)


class CallbackQueue:
    """Hands items to a callback, in order. If the callback falls far behind, items are dropped, and nobody waits."""

    def __init__(self, name: str) -> None:
        self._log = log.bind(callback=name)
        self._queue = SerialQueue(partial(self._log.warning, "A callback is too slow; some of its events are dropped"))

    def post(
        self,
        callback: Callable[[Any], object],
        item: object,
        loop: Loop,
        *,
        is_minor: bool = False,
        in_context: bool = False,
    ) -> None:
        """The callback is held only until it has had the item, so that its owner can be collected."""
        job = partial(self._deliver, callback, item, loop)
        if in_context:
            context = copy_context()
            context.run(current_call.set, None)  # what the callback calls is no part of the call that it hears of
            job = partial(context.run, job)
        self._queue.post(job, is_minor=is_minor)

    async def flush(self, seconds: float, until: float = 0) -> None:
        """Give the callback a moment to catch up, and further ones up to the time ``until`` while it is gaining."""
        done, before = self._queue.flush(), self._queue.backlog()
        await wait_briefly(done, seconds)
        while not done.done() and self._queue.backlog() < before and monotonic() < until:
            before = self._queue.backlog()
            await wait_briefly(done, seconds)

    def _deliver(self, callback: Callable[[Any], object], item: object, loop: Loop) -> None:
        try:
            run_now(Caller(loop, blocks=True).invoke(callback, item))
        except BaseException as error:
            self._log.warning("A callback raised", error=type(error).__name__)


class UserFuture(Future[T]):
    """A future whose done-callbacks cannot stall the worker, or deadlock by calling the client."""

    def add_done_callback(self, fn: Callable[[Future[T]], object]) -> None:
        def notify() -> None:
            try:
                fn(self)
            except Exception as error:
                log.warning("A callback raised", callback="add_done_callback", error=type(error).__name__)

        super().add_done_callback(lambda _: _done_callbacks.run(notify) if on_worker() else fn(self))
