"""One run of a client, from a start to the next stop: its worker thread, and all that lives on that thread."""

import asyncio
import contextvars
from functools import partial

from ..helpers.log import flush, log
from ..runtime.callbacks import CallbackQueue, EventQueues, Loop, user_loop, wait_briefly
from ..runtime.tasks import Tasks
from ..settings import ServerSpec, Setup
from ..settings.lock_file import locked_tools
from ..supervision import Fleet, Server
from ..values.events import AttemptBegan, AttemptFailed, Event, Progress, ServerLog
from ..worker import MCPWorkerThread
from .listing import Listing
from .loans import Loan
from .telemetry import count_respawn
from .watching import Watcher

_LAST_EVENTS = 0.5  # seconds for on_event to hear of the stop
_FIRST_RECORDS = 0.05  # seconds for log handlers to see what a start had to say


class Run:
    """It holds nothing of the client, which can so be collected."""

    def __init__(self, setup: Setup, opener: contextvars.Context, loop: Loop, watchers: list[Watcher]) -> None:
        """Supervision runs in the ``opener``'s context, and never in some caller's."""
        opener.run(user_loop.set, loop)
        self.loop = loop
        self.events = EventQueues(loop)
        self.listing = Listing(setup.lock)
        self._watchers, self._watched = watchers, CallbackQueue("an adapter's events")
        self._resting = (setup.lock or {}) if setup.lazy else {}
        self.approvals = Tasks()  # a stop must not wait for a person
        self.loans: dict[str, Loan] = {}
        self._shutdown_timeout = 0.0
        self.fleet: Fleet = Fleet(opener, self)
        for spec in setup.servers:
            self.fleet.join(self.enlist(spec))
        self.worker = MCPWorkerThread(self._stop, self._shutdown_timeout + 1 + _LAST_EVENTS)
        self.worker.start()

    @property
    def is_up(self) -> bool:
        return self.fleet.is_up and not self.worker.stopping

    def enlist(self, spec: ServerSpec) -> Server:
        loan = self.loans[spec.name] = Loan(spec)
        server = self.fleet.create(loan.spec, partial(self._emit, loan))
        if (record := self._resting.get(spec.name)) and record.get("masked"):
            log.info("Not lazy, since the lock file masks part of what it offers", server=spec.name)
        elif record:
            features = dict.fromkeys(record["capabilities"], True)
            server.rest(locked_tools(spec.name, record), features, record["instructions"])
        if self.fleet.is_up:
            self.worker.stop_timeout += max(0, spec.config.shutdown_timeout - self._shutdown_timeout)
        self._shutdown_timeout = max(self._shutdown_timeout, spec.config.shutdown_timeout)
        return server

    async def dismiss(self, server: Server) -> None:
        await self.fleet.dismiss(server)
        loan = self.loans.pop(server.name, None)
        self.listing.forget(server)
        if loan and (spec := loan.original()) and spec.on_event is not None:
            others = filter(None, (other.original() for other in self.loans.values()))
            if all(other.on_event is not spec.on_event for other in others):
                self.events.forget(spec.on_event)

    # What the fleet tells us

    async def on_started(self) -> None:
        await self.listing.begin(self.fleet.servers.values())
        await wait_briefly(flush(), _FIRST_RECORDS)

    def on_failed_start(self) -> None:
        self.worker.stop()

    def on_changed(self, server: Server) -> None:
        self.listing.update(self.fleet.servers.values(), server)

    def _emit(self, loan: Loan, event: Event) -> None:
        if isinstance(event, AttemptBegan) and event.is_respawn:
            count_respawn(event.server)
        if (spec := loan.original()) is None:
            return
        if spec.on_event is not None and not isinstance(event, AttemptBegan | AttemptFailed):
            self.events.post(spec.on_event, event)
        if not isinstance(event, Progress | ServerLog):
            for watcher in self._watchers:
                self._watched.post(partial(watcher.server_event, spec), event, None)

    async def _stop(self) -> None:
        self.approvals.cancel()
        await self.fleet.stop()
        await asyncio.gather(self.events.flush(_LAST_EVENTS), self._watched.flush(_LAST_EVENTS))
