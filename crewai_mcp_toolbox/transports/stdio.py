"""The stdio transport: one JSON message a line, over the pipes of a process that we own."""

import asyncio
from collections import OrderedDict
from collections.abc import Collection, Iterator
from operator import itemgetter
from time import monotonic
from typing import Any

from ..process import Child
from ..settings import Program
from ..settings.config import MCPConfig
from . import framing
from .base import Exchange, Receiver, Transport

_DYING = 0.5  # seconds between a kill and our noticing it, at the very most
_ENDLESS = 1.0  # seconds that an oversized line may go on for
_BATCH = 4096  # bytes; Linux takes that much into a pipe whole or not at all

_Message = tuple[bytes, Exchange | None]
_Lane = OrderedDict[object, _Message]
_line, _exchange = itemgetter(0), itemgetter(1)


class StdioTransport(Transport):
    kind = "stdio"
    child: Child

    def __init__(self, receiver: Receiver, program: Program, config: MCPConfig) -> None:
        self._receiver = receiver
        self._config = config
        framer = framing.LineFramer(config.max_message_bytes, receiver.receive, self._overflow, self._skipped)
        self.child = Child(program, framer.feed, self._write, receiver.lose)
        self._written: dict[int, tuple[int, float]] = {}  # each call's offset in stdin, and when
        self._outbox = Outbox()
        self._will_write = False
        self._skipping: asyncio.TimerHandle | None = None
        self._unclaimed: bytes | None = None  # the start of an oversized reply whose call is not yet known

    async def open(self) -> None:
        await self.child.start()

    def send(self, message: dict[str, Any], exchange: Exchange | None = None) -> None:
        self._outbox.add(self._receiver.wire.encode(message, exchange) + b"\n", exchange)
        if exchange is None or not self._written:
            self._write()
        elif not self._will_write:  # under load, the calls of one turn of the loop share one write
            self._will_write = True
            asyncio.get_running_loop().call_soon(self._write)

    def finish(self, request_id: int, *, answered: bool) -> None:
        self._outbox.drop(request_id)
        self._written.pop(request_id, None)

    def cut_off(self) -> Collection[int]:
        unread: set[int] = set()
        if self._written and (consumed := self.child.stdin.consumed()) is not None:
            # It died idle, just before we wrote: the pipe still holds every call, and nobody is left to read it.
            offset, when = next(iter(self._written.values()))
            if offset >= consumed and monotonic() - when < _DYING:
                unread.update(self._written)
        self.child.kill()
        return unread

    async def close(self, *, gently: bool) -> None:
        if self._skipping is not None:
            self._skipping.cancel()
        await self.child.stop(self._config.shutdown_timeout, gently=gently)

    def _write(self) -> None:
        """Fill the pipe. Nothing is written to a process that is about to be lost, so its successor gets the calls."""
        child, self._will_write = self.child, False
        if self._skipping is not None or child.failing or (not self._written and child.kill_pending()):
            return
        for batch in self._outbox.take():
            offset = child.stdin.written
            if not child.stdin.write(b"".join(map(_line, batch))):
                return
            for exchange in filter(None, map(_exchange, batch)):
                exchange.sent = True
                if not exchange.background:
                    self._written[exchange.id] = (offset, monotonic())

    def _overflow(self, head: bytes) -> None:
        self._skipping = asyncio.get_running_loop().call_later(_ENDLESS, self._endless)
        if "method" in framing.peek(head):
            return  # not a reply, so no call's loss
        owner = framing.reply_id(head, b"")
        if owner is None and len(self._written) > 1:
            self._unclaimed = head
        else:
            self._receiver.fail(next(iter(self._written), None) if owner is None else owner, self._receiver.too_large())

    def _skipped(self, tail: bytes) -> None:
        if self._unclaimed is not None:
            owner = framing.reply_id(self._unclaimed, tail)
            for request_id in list(self._written) if owner is None else [owner]:
                self._receiver.fail(request_id, self._receiver.too_large())
        if self._skipping is not None:
            self._skipping.cancel()
        self._skipping = self._unclaimed = None
        self._write()

    def _endless(self) -> None:
        self._receiver.lose(f"it sent an endless line, past max_message_bytes ({self._config.max_message_bytes})")


class Outbox:
    """Messages that wait for room in the pipe. A request can be taken back until its first byte has left.

    Calls leave in order. Cancellations, pings and replies to the server leave before them all.
    """

    def __init__(self) -> None:
        self._urgent, self._calls = _Lane(), _Lane()

    def add(self, line: bytes, exchange: Exchange | None) -> None:
        lane = self._urgent if exchange is None or exchange.background else self._calls
        lane[object() if exchange is None else exchange.id] = (line, exchange)

    def drop(self, request_id: int) -> None:
        self._urgent.pop(request_id, None)
        self._calls.pop(request_id, None)

    def take(self) -> Iterator[list[_Message]]:
        """The messages, a few kilobytes at a time. If the caller stops at a batch, that batch stays first in line."""
        while lane := self._urgent or self._calls:
            keys: list[object] = []
            due: list[_Message] = []
            size = 0
            for key, (line, exchange) in lane.items():
                if (size := size + len(line)) > _BATCH and keys:
                    break
                keys.append(key)
                # After a pause of the host, the pipe has room before the timers have run.
                if exchange is None or exchange.deadline.remaining() > 0:
                    due.append((line, exchange))
            if due:
                yield due
            for key in keys:
                lane.pop(key, None)
