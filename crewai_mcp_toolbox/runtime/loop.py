"""The worker's event loop on each platform, and what can keep it from running."""

import asyncio
import contextlib
import selectors
import signal
import sys
import threading
from collections.abc import Callable
from time import monotonic
from typing import Any, TypeVar

from ..helpers.forks import blank_descriptors
from ..helpers.threads import in_thread, running_loop

T = TypeVar("T")

_BETWEEN_POLLS = 0.001  # seconds, while the loop has other work
_REMEDY = "Use real threads or processes, such as gunicorn's gthread workers or Celery's prefork pool"


if sys.platform == "win32":

    class _SystemLoop(asyncio.ProactorEventLoop):  # the other kind has no pipes there
        def __init__(self) -> None:
            """On the main thread a new loop takes over the signal wake-up, and the host's loop would miss Ctrl-C."""
            hosts = signal.set_wakeup_fd(-1) if threading.current_thread() is threading.main_thread() else None
            try:
                super().__init__()
            finally:
                if hosts is not None:
                    signal.set_wakeup_fd(hosts)

        def blank_descriptors(self) -> None:
            """Windows has no fork."""

else:

    class _SystemLoop(asyncio.SelectorEventLoop):
        def __init__(self) -> None:
            self._watched = selectors.DefaultSelector()
            self._poll, self._polled_at = self._watched.select, 0.0
            self._watched.select = self._select  # type: ignore[method-assign]
            super().__init__(self._watched)

        def _select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
            """A call takes six turns of the loop, of which two wait for input. Each poll would give up the GIL."""
            if timeout == 0 and monotonic() - self._polled_at < _BETWEEN_POLLS:
                return []
            events = self._poll(timeout)
            self._polled_at = monotonic()
            return events

        def blank_descriptors(self) -> None:
            with contextlib.suppress(AttributeError, ValueError, TypeError):  # no selector, or a closed one
                blank_descriptors([*self._watched.get_map(), self._watched.fileno()])


class WorkerLoop(_SystemLoop):
    def run_in_executor(self, executor: Any, func: Callable[..., T], *args: Any) -> asyncio.Future[T]:  # type: ignore[override]
        return in_thread(func, *args)  # name look-ups come through here, and can take minutes


def obstacle() -> str | None:
    """The cause and the remedy, if gevent or eventlet has patched the standard library so that no loop can run."""
    gevent, eventlet = sys.modules.get("gevent.monkey"), sys.modules.get("eventlet.patcher")
    if eventlet is not None and any(map(eventlet.is_monkey_patched, ("os", "thread", "subprocess"))):
        return f"eventlet has patched threads or pipes, on which an event loop then blocks. {_REMEDY}"
    if gevent is None:
        return None
    if gevent.is_module_patched("threading"):
        if running_loop() is not None:
            return (
                "under gevent all threads are one, which can run one event loop, and another client or other async "
                f"code is running one. {_REMEDY}; or put all servers in one client, and call it without await"
            )
    elif any(map(gevent.is_module_patched, ("select", "selectors", "subprocess"))):
        return f"gevent has patched select or subprocess but not threading, and they then fail in a thread. {_REMEDY}"
    return None
