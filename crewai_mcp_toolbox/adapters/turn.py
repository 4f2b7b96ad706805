"""Runs the calls of one turn of a model in the order that it wrote them.

Frameworks start a turn's calls all at once. But a model that asks for an edit and then a read means just that order.
So a call that may write waits for all earlier calls to its server, and a read waits for the earlier writes.
"""

import asyncio
import contextlib
import threading
from collections.abc import Iterator
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass, field
from time import monotonic
from typing import Any


@dataclass(frozen=True)
class Access:
    """What a call touches. ``server`` is None for one that may reach any server of its client, such as a script."""

    client: object
    server: str | None
    writes: bool

    def conflicts_with(self, other: "Access") -> bool:
        shared = self.server == other.server or None in (self.server, other.server)
        return shared and self.client == other.client and (self.writes or other.writes)


@dataclass(eq=False)
class Slot:
    """One call's position in its turn. Whoever waits in a slot must ``finish`` it, whatever happens.

    A wait lasts as long as the earlier calls do, and those end by their deadlines or when their client closes.
    """

    access: Access | None  # None for a call that needs no order
    earlier: list["Slot"]
    arrived: Future[None] = field(default_factory=Future)
    finished: Future[bool] = field(default_factory=Future)  # whether later calls may go on

    def wait(self, patience: float | None = None) -> bool:
        """Wait for the earlier calls, and say whether this one may go on.

        An earlier call that the framework has not started after ``patience`` seconds is taken to be dropped.
        """
        for future, seconds in self._waits(patience):
            with contextlib.suppress(futures.TimeoutError):
                future.result(seconds)
        return not self.earlier

    async def await_earlier(self, patience: float | None = None) -> bool:
        """``wait``, for a caller on an event loop."""
        for future, seconds in self._waits(patience):
            await asyncio.wait([asyncio.wrap_future(future)], timeout=seconds)  # a plain await could cancel it
        return not self.earlier

    def finish(self, *, hold_later: bool = False) -> None:
        """``hold_later`` is for a call that was paused or cut short, so that those after it do not overtake it."""
        self.finished.set_result(not hold_later)

    def _waits(self, patience: float | None) -> Iterator[tuple[Future[Any], float | None]]:
        """What to wait for, and how long. It empties ``earlier`` unless one of those holds this call back."""
        self.arrived.set_result(None)
        began, ahead, seen = monotonic(), self.earlier.copy(), set(self.earlier)
        for slot in ahead:
            if patience is not None and not slot.arrived.done():
                yield slot.arrived, max(0, began + patience - monotonic())
            if patience is None or slot.arrived.done():
                yield slot.finished, None
                if not slot.finished.result():
                    return
            # A call that was dropped or cancelled did not wait for the calls before it, so this one must.
            ahead += (more := [each for each in slot.earlier if each not in seen])
            seen.update(more)
        self.earlier = []


class Turn:
    def __init__(self) -> None:
        self._slots: list[Slot] = []
        self._lock = threading.Lock()

    def add(self, access: Access | None) -> Slot:
        """The slot of the model's next call."""
        if access is None:
            return Slot(None, [])
        with self._lock:
            if self._slots and self._slots[-1].finished.done():
                self._slots = [slot for slot in self._slots if not slot.finished.done()]
            slot = Slot(access, [])
            for other in reversed(self._slots):
                if other.access and other.access.conflicts_with(access):
                    slot.earlier.append(other)
                    if other.access.writes and other.access.server in (access.server, None):
                        break  # that one waits for the rest
            self._slots.append(slot)
        return slot
