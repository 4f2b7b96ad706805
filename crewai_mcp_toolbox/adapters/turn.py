"""Runs the calls of one turn of a model in the order that it wrote them.

Frameworks start a turn's calls all at once. But a model that asks for an edit and then a read means just that order.
So a call that may write waits for all earlier calls to its server, and a read waits for the earlier writes.
"""

import asyncio
import threading
from concurrent.futures import Future, wait
from dataclasses import dataclass, field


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
        self.arrived.set_result(None)
        wait([slot.arrived for slot in self.earlier], patience)
        return all(slot.finished.result() for slot in self.earlier if slot.arrived.done())

    async def await_earlier(self, patience: float | None = None) -> bool:
        """``wait``, for a caller on an event loop."""
        self.arrived.set_result(None)
        if late := [asyncio.wrap_future(slot.arrived) for slot in self.earlier if not slot.arrived.done()]:
            await asyncio.wait(late, timeout=patience)
        ends = [asyncio.wrap_future(slot.finished) for slot in self.earlier if slot.arrived.done()]
        if ends:
            await asyncio.wait(ends)  # unlike gather, it does not cancel what other slots wait for too
        return all(end.result() for end in ends)

    def finish(self, *, hold_later: bool = False) -> None:
        """``hold_later`` is for a call that was paused or cut short, so that those after it do not overtake it."""
        self.earlier = []
        self.finished.set_result(not hold_later)


class Turn:
    def __init__(self) -> None:
        self._unfinished: list[Slot] = []
        self._lock = threading.Lock()

    def add(self, access: Access | None) -> Slot:
        """The slot of the model's next call."""
        if access is None:
            return Slot(None, [])
        with self._lock:
            self._unfinished = [slot for slot in self._unfinished if not slot.finished.done()]
            earlier = [slot for slot in self._unfinished if slot.access and slot.access.conflicts_with(access)]
            self._unfinished.append(slot := Slot(access, earlier))
        return slot
