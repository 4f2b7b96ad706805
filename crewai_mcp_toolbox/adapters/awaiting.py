"""Finds out who awaits the current thread, so that a run can tell when it has been given up.

``Crew.kickoff_async`` is ``asyncio.to_thread`` around a whole kickoff. Cancelling it, as ``wait_for`` does, cancels
only an asyncio future and tells the thread nothing. Python has no public way from the thread to that future, so this
reads the pool's own frame. On a Python that is built otherwise it finds nothing, and such a crew goes on.
"""

import asyncio
import inspect
from concurrent.futures import Future
from contextvars import Context, ContextVar

awaiters: ContextVar[frozenset[asyncio.Future[object]]] = ContextVar("awaiters", default=frozenset())
"""The futures of the ``to_thread`` calls that the current code runs in, or was started from."""


def note_awaiter() -> None:
    frame = inspect.currentframe()
    while frame and (frame.f_globals.get("__name__"), frame.f_code.co_name) != ("concurrent.futures.thread", "run"):
        frame = frame.f_back
    item = frame.f_locals.get("self") if frame else None
    # Only to_thread gives the work a context of its own. In any other, the note would stay for the thread's next work.
    runner = getattr(getattr(getattr(item, "fn", None), "func", None), "__self__", None)
    if isinstance(runner, Context) and isinstance(future := getattr(item, "future", None), Future):
        for callback in filter(inspect.isfunction, list(getattr(future, "_done_callbacks", ()))):
            if isinstance(awaiter := inspect.getclosurevars(callback).nonlocals.get("destination"), asyncio.Future):
                awaiters.set(awaiters.get() | {awaiter})
