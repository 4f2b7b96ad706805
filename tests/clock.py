"""A monotonic clock that tests can move forward, so that none has to wait for a timeout."""

import contextlib
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait

from crewai_mcp_toolbox.runtime.worker import MCPWorkerThread
from support import until


class Clock:
    """It runs as the real one does, and ``advance`` makes it jump. Timers on the worker's loop then fire at once."""

    def __init__(self, monkeypatch):
        self._real, self._ahead = time.monotonic, 0.0
        for name in [name for name in list(sys.modules) if name.startswith("crewai_mcp_toolbox.")]:
            if vars(module := sys.modules[name]).get("monotonic") is self._real:
                monkeypatch.setattr(module, "monotonic", self.now)
        monkeypatch.setattr(time, "monotonic", self.now)

    def now(self):
        return self._real() + self._ahead

    def advance(self, seconds):
        self._ahead += seconds
        for worker in _workers():
            worker.submit(_nothing)  # wakes its loop

    @contextlib.contextmanager
    def advancing(self, seconds, *, when):
        """Jump once ``when()`` holds, while the block waits. A short real timeout can end a call before it is sent."""
        with ThreadPoolExecutor(1) as threads:
            jump = threads.submit(lambda: until(when) and self.advance(seconds))
            yield
        jump.result()

    def run_out(self, client, name, arguments=None):
        """Make a call that times out where it first has to wait. A short real timeout could end it before that."""
        call = client.submit(name, arguments, timeout=1.5)
        wait([worker.submit(_nothing) for worker in _workers()])  # jobs begin in order
        self.advance(1.5)
        return call.result(10)


def _workers():
    return [thread for thread in threading.enumerate() if isinstance(thread, MCPWorkerThread)]


async def _nothing():
    pass
