"""The front on this process's stdin and stdout, for the one client that launched it.

The SDK's own stdio reads lines of any length, on a thread that no signal can stop, so the pipes are ours.
"""

import asyncio
import contextlib
import os
import queue
import signal
import threading
from typing import Any

import anyio

from .. import outcomes
from ..exceptions import MCPConnectionError
from ..transports import framing
from . import sdk
from .http import MOST_BYTES
from .session import Service

_PARSE_ERROR, _INVALID_REQUEST = -32700, -32600
_LAST_REPLIES = 2.0  # seconds for the client to read them


async def serve_stdio(service: Service, drain: float) -> None:
    """Until stdin ends, which cancels the calls under way, or until a signal, which drains them."""
    loop, output = asyncio.get_running_loop(), _Output()
    feed, read = anyio.create_memory_object_stream[Any](float("inf"))
    write, written = anyio.create_memory_object_stream[Any](float("inf"))
    stopping: list[asyncio.Task[None]] = []

    def on_line(line: bytes) -> None:
        try:
            if line.strip():
                feed.send_nowait(sdk.read_message(framing.decode(line)))
        except ValueError:
            output.refuse(line, _PARSE_ERROR, "The line is not a JSON-RPC message.")

    def on_overflow(head: bytes) -> None:
        output.refuse(head, _INVALID_REQUEST, f"The front takes requests of up to {MOST_BYTES} bytes.")

    def on_data(data: bytes) -> None:
        with contextlib.suppress(anyio.ClosedResourceError, anyio.BrokenResourceError):
            lines.feed(data) if data else feed.close()

    async def stop() -> None:
        await service.drain(drain)
        feed.close()

    def on_signal() -> None:
        service.hurry() if stopping else stopping.append(asyncio.create_task(stop()))

    async def pass_on() -> None:
        async for item in written:
            output.write(sdk.written(item))

    lines = framing.LineFramer(MOST_BYTES, on_line, on_overflow)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: loop.is_closed() or loop.call_soon_threadsafe(on_signal))
    threading.Thread(target=_read_stdin, args=(loop, on_data), name="crewai-mcp stdin", daemon=True).start()
    passing = asyncio.create_task(pass_on())
    with write:
        await sdk.run_session(service, await service.front.greeting(), read, write)
    await passing
    output.close()


def _read_stdin(loop: asyncio.AbstractEventLoop, on_data: Any) -> None:
    """A thread, because a loop can wait neither on a file nor on Windows' pipes."""
    with contextlib.suppress(RuntimeError):  # the loop has closed
        with contextlib.suppress(OSError):
            while data := os.read(0, 1 << 20):
                loop.call_soon_threadsafe(on_data, data)
        loop.call_soon_threadsafe(on_data, b"")


class _Output:
    """Writes on a thread, so that a client that does not read cannot stop the loop."""

    def __init__(self) -> None:
        self._lines: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="crewai-mcp stdout", daemon=True)
        self._thread.start()

    def write(self, line: bytes) -> None:
        self._lines.put(line + b"\n")

    def refuse(self, line: bytes, code: int, words: str) -> None:
        """Under the request's id if its start shows one, so that its client does not wait."""
        seen = framing.peek(line)
        error = {"code": code, "message": words, "data": outcomes.write(MCPConnectionError(words), sent=False)}
        self.write(framing.encode({"jsonrpc": "2.0", "id": seen.get("id"), "error": error}))

    def close(self) -> None:
        self._lines.put(None)
        self._thread.join(_LAST_REPLIES)

    def _run(self) -> None:
        with contextlib.suppress(OSError), open(1, "wb", closefd=False) as stdout:  # the client may be gone
            while line := self._lines.get():
                stdout.write(line)
                stdout.flush()
