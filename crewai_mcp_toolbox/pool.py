"""``MCPPool``: one toolset or client per tenant, with a bound on how many are open."""

import asyncio
import concurrent.futures
import contextlib
import os
import threading
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from time import monotonic
from typing import Any

from typing_extensions import Self

from .client import MCPClient
from .core.lifecycle import read_drain
from .exceptions import MCPConfigError, MCPConnectionError, MCPTimeoutError
from .helpers.text import short_repr
from .helpers.threads import in_thread, settle, spawn
from .runtime.dispatch import Caller, Limits, Loop, LoopError, run_now, user_loop
from .settings.config import check_seconds
from .toolset import MCPToolSet

Member = MCPToolSet | MCPClient

_LAST_OPENINGS = 10.0  # seconds that a close waits for a factory that is still at work
_LOOK = 0.5  # seconds between a lessee's looks at an opening that it waits for


@dataclass(eq=False, repr=False)
class _Slot(Limits):
    """What the pool holds for one key."""

    key: Hashable
    predecessors: list["_Slot"]  # to be closed before it opens
    opened: Future[None] = field(default_factory=Future)
    opening: Future[None] | None = None  # the work itself, which outlasts ``opened`` if the pool closes first
    member: Member | None = None
    leases: int = 0
    last_used: float = 0.0
    blocked: float = 0.0  # seconds for which the loop that runs its factory has been blocked

    @property
    def client(self) -> MCPClient | None:
        return self.member.client if isinstance(self.member, MCPToolSet) else self.member

    @property
    def is_unused(self) -> bool:
        return not self.leases and self.opened.done()

    def check_loop(self, blocked: float) -> None:
        self.blocked = blocked
        super().check_loop(blocked)


class _Slots:
    """Which key has which slot, who waits for one, and what is closing. Any thread may use it.

    Slots are granted in order of arrival, but a key that has one shares it at once. The least recently used slot
    without a lease makes room. What it held is closed before its successor opens, so no more than ``size`` are ever
    open, and never two for one key.
    """

    def __init__(self, size: int, idle_timeout: float | None) -> None:
        self.closed = False
        self.changed = threading.Condition()  # it guards all of this
        self._size, self._idle_timeout = size, idle_timeout
        self._slots: OrderedDict[Hashable, _Slot] = OrderedDict()  # least recently used first
        self._closing: set[_Slot] = set()
        self._waiting: OrderedDict[Future[_Slot], Hashable] = OrderedDict()
        self._is_sweeping = False

    def ask(self, key: Hashable) -> Future[_Slot]:
        """Get in line for the key's slot. It is granted with a lease, which ``release`` must end."""
        granted: Future[_Slot] = Future()
        with self.changed:
            self._waiting[granted] = key
            self._serve()
        return granted

    def withdraw(self, granted: Future[_Slot]) -> _Slot | None:
        """Leave the line. It gives the slot, if that has been granted already."""
        with self.changed:
            self._waiting.pop(granted, None)
            return granted.result() if granted.done() and granted.exception() is None else None

    def release(self, slot: _Slot) -> None:
        with self.changed:
            slot.leases -= 1
            self.touch(slot)

    def touch(self, slot: _Slot) -> None:
        with self.changed:
            slot.last_used = monotonic()
            if self.has(slot):
                self._slots.move_to_end(slot.key)
            self._serve()

    def has(self, slot: _Slot) -> bool:
        return self._slots.get(slot.key) is slot

    def close(self, slot: _Slot, drain: float = 0) -> None:
        """Close what it holds, and free it. This blocks, and may be repeated."""
        with self.changed:
            self._retire(slot)
        try:
            if slot.client is not None:
                slot.client.close(drain=drain)
        finally:
            with self.changed:
                self._closing.discard(slot)
                self._serve()

    def shut(self, drain: float) -> list[_Slot]:
        """Refuse new leases, and give the others time to end. It returns all that is left to close."""
        with self.changed:
            self.closed = True
            self._serve()
            self.changed.wait_for(lambda: not any(slot.leases for slot in self._slots.values()), drain)
            for slot in list(self._slots.values()):
                self._retire(slot)
                settle(slot.opened, error=MCPConnectionError("The pool was closed while a lease was starting."))
            self.changed.notify_all()
            return list(self._closing)

    def _retire(self, slot: _Slot) -> None:
        if self.has(slot):
            self._closing.add(self._slots.pop(slot.key))

    def _serve(self) -> None:
        has_room = True
        for granted, key in list(self._waiting.items()):
            if self.closed:
                settle(granted, error=MCPConnectionError("The pool is closed. Lease inside its with block."))
            elif (slot := self._usable(key) or (self._new(key) if has_room else None)) is not None:
                slot.leases += 1
                settle(granted, slot)
            else:
                has_room = False
                continue
            del self._waiting[granted]
        self.changed.notify_all()

    def _usable(self, key: Hashable) -> _Slot | None:
        slot = self._slots.get(key)
        if slot is not None and slot.opened.done() and slot.client and slot.client.__gateway__().is_closed:
            self._retire(slot)  # a lessee has closed it
            return None
        return slot

    def _new(self, key: Hashable) -> _Slot | None:
        predecessors = [each for each in self._closing if each.key == key]
        unclaimed = self._closing.difference(*(each.predecessors for each in self._slots.values()))
        if len(self._slots) + len(unclaimed.difference(predecessors)) >= self._size:
            unused = (each for each in self._slots.values() if each.is_unused)
            if (leaving := next(chain(unclaimed, unused), None)) is None:
                return None
            self._retire(leaving)
            predecessors.append(leaving)
        slot = self._slots[key] = _Slot(key, predecessors)
        slot.opened.set_running_or_notify_cancel()
        if self._idle_timeout is not None and not self._is_sweeping:
            with contextlib.suppress(RuntimeError):  # no thread can start now; the next new key tries again
                spawn(self._sweep, self._idle_timeout)
                self._is_sweeping = True
        return slot

    def _sweep(self, seconds: float) -> None:
        with self.changed:
            try:
                while self._slots:
                    oldest = next((slot for slot in self._slots.values() if slot.is_unused), None)
                    if oldest is None:
                        self.changed.wait()
                    elif (left := oldest.last_used + seconds - monotonic()) > 0:
                        self.changed.wait(left)
                    else:
                        self._retire(oldest)
                        spawn(self.close, oldest)
            finally:
                self._is_sweeping = False


class MCPPool:
    """Opens one ``MCPToolSet`` or ``MCPClient`` per key at its first lease, and keeps it for the next.

    It is a sync and async context manager, and safe to share between threads and event loops. A toolset or client
    that a lessee closes is made anew at the next lease.

    Args:
        factory: Gives a new toolset or client for a key. It may be async, and runs in the first lessee's context.
        max_size: How many are open at once. The least recently used one that is not leased makes room.
        idle_timeout: Seconds after its last lease until one is closed, or ``None`` to keep it.

    Raises:
        MCPConfigError: An argument is malformed.
    """

    def __init__(
        self,
        factory: Callable[[Any], Member | Awaitable[Member]],
        *,
        max_size: int = 32,
        idle_timeout: float | None = None,
    ) -> None:
        if not callable(factory):
            raise MCPConfigError("factory must be a function from a key to an MCPToolSet or an MCPClient.")
        if type(max_size) is not int or max_size < 1:
            raise MCPConfigError(f"max_size must be a whole number, at least 1; got {short_repr(max_size)}.")
        idle_timeout = None if idle_timeout is None else check_seconds("idle_timeout", idle_timeout)
        self._factory, self._max_size, self._idle_timeout = factory, max_size, idle_timeout
        self._by_process: dict[int, _Slots] = {}

    def lease(self, key: Hashable, *, timeout: float = 60) -> "_Lease":
        """For ``with`` or ``async with``, which give the key's ``ToolList`` or client. Leases of one key share it.

        Args:
            key: The tenant. It is never logged.
            timeout: Seconds to wait for room while all are leased. Starting the servers has its own limits.

        Raises:
            MCPTimeoutError: No room came in time.
            MCPConnectionError: The pool is closed.
            Exception: Whatever the factory or the start raised. The next lease tries again.
        """
        timeout = 0 if timeout == 0 else check_seconds("timeout", timeout)
        try:
            hash(key)
        except TypeError:
            raise MCPConfigError(f"A key must be hashable, such as a string; got a {type(key).__name__}.") from None
        slots = self._slots
        return _Lease(slots, partial(self._acquire, slots, key, timeout))

    def close(self, *, drain: float | None = None) -> None:
        """Refuse new leases, and close all that is open.

        Args:
            drain: Seconds for the leases that are held, and the calls under way, to end first.

        Raises:
            MCPConfigError: ``drain`` is no number of seconds.
        """
        slots, seconds, began = self._slots, read_drain(drain) or 0, monotonic()
        left = slots.shut(seconds)
        seconds = max(0, seconds - (monotonic() - began))
        concurrent.futures.wait([spawn(slots.close, slot, seconds) for slot in left])
        concurrent.futures.wait([slot.opening for slot in left if slot.opening], _LAST_OPENINGS)

    async def aclose(self, *, drain: float | None = None) -> None:
        """``close``, awaited."""
        await in_thread(lambda: self.close(drain=drain))

    def __enter__(self) -> Self:
        self._slots.closed = False
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    @property
    def _slots(self) -> _Slots:
        """A forked child has slots of its own, since the parent's leases never end there."""
        slots = self._by_process.get(pid := os.getpid())
        return slots or self._by_process.setdefault(pid, _Slots(self._max_size, self._idle_timeout))

    async def _acquire(self, slots: _Slots, key: Hashable, timeout: float, caller: Caller) -> tuple[_Slot, Any]:
        granted = slots.ask(key)
        try:
            if not await caller.wait_for(granted, timeout):
                raise MCPTimeoutError(
                    f"Timed out: all {self._max_size} places of the pool stayed leased for the lease's timeout "
                    f"({timeout:g} s). Raise max_size or timeout."
                )
            slot = granted.result()
            self._begin_opening(slots, slot, caller.loop)
            await caller.wait_for(slot.opened, None, partial(_watch_factory, slot, timeout))
            slot.opened.result()
            member = slot.member
            return slot, await caller.compute(lambda: member.tools) if isinstance(member, MCPToolSet) else member
        except BaseException:
            if (unwanted := slots.withdraw(granted)) is not None:
                self._begin_opening(slots, unwanted, None)  # otherwise nothing might close the slot that it replaces
                slots.release(unwanted)
            raise

    def _begin_opening(self, slots: _Slots, slot: _Slot, loop: Loop) -> None:
        """Open the slot on a thread of its own, so that the key's other lessees get it if the first gives up."""

        def finish(opening: concurrent.futures.Future[None]) -> None:
            with slots.changed:  # otherwise it could be taken for one that has long been unused
                settle(slot.opened, error=opening.exception())
                slots.touch(slot)

        with slots.changed:
            if slot.opening is None and not slot.opened.done():
                try:
                    slot.opening = spawn(run_now, self._open(slots, slot, loop))
                except RuntimeError as error:  # no thread can start now
                    slots.close(slot)
                    settle(slot.opened, error=error)
                else:
                    slot.opening.add_done_callback(finish)

    async def _open(self, slots: _Slots, slot: _Slot, loop: Loop) -> None:
        """Only an async factory runs on the first lessee's loop. The start depends on no loop but the worker's."""
        try:
            for predecessor in slot.predecessors:
                slots.close(predecessor)
            slot.predecessors = []
            try:
                member = await Caller(loop, blocks=True, limits=slot).invoke(self._factory, slot.key)
            except LoopError as error:
                raise error.public("The pool's factory was cut short; lease again.", sent=False) from None
            if not isinstance(member, MCPToolSet | MCPClient):
                raise MCPConfigError(f"factory must give an MCPToolSet or an MCPClient, not {type(member).__name__}.")
            slot.member, slot.blocked = member, 0
            assert slot.client is not None
            slot.client.__gateway__().lifecycle.pool_key = slot.key
            user_loop.set(loop)  # its async callbacks run there for as long as that loop does
            if slots.has(slot):
                member.__enter__()
            if not slots.has(slot):  # the pool was closed meanwhile
                slots.close(slot)
        except BaseException:
            slots.close(slot)
            raise


class _Lease:
    def __init__(self, slots: _Slots, acquire: Callable[[Caller], Awaitable[tuple[_Slot, Any]]]) -> None:
        self._slots, self._acquire = slots, acquire
        self._held: list[_Slot] = []

    def __enter__(self) -> Any:
        return run_now(self._enter(Caller(None, blocks=True)))

    def __exit__(self, *_: object) -> None:
        self._slots.release(self._held.pop())

    async def __aenter__(self) -> Any:
        return await self._enter(Caller(asyncio.get_running_loop(), blocks=False))

    async def __aexit__(self, *_: object) -> None:
        self.__exit__()

    async def _enter(self, caller: Caller) -> Any:
        slot, tools = await self._acquire(caller)
        self._held.append(slot)
        return tools


def _watch_factory(slot: _Slot, timeout: float) -> float:
    if slot.blocked > max(timeout, _LOOK):
        raise LoopError(slot.blocked).public("It runs the pool's factory for this key.", sent=False)
    return _LOOK
