"""Tells a hung server from a quiet or a busy one.

The rules. A server that has said nothing for one interval is probed. Any message proves life, an error too. It is
hung when it misses two probes in a row while no call explains its silence (``Silence`` has the rules for
that). The first miss may only mean that it ignores ``ping``, so from then on the probe is a request that every server
knows. So is the one probe that follows a call that was given up.
"""

import asyncio

from ..exceptions import MCPTimeoutError, MCPToolError
from ..protocol import Connection, NotSent, operations
from ..runtime.deadline import Deadline

_MISSES = 2


class HealthCheck:
    def __init__(self, connection: Connection, interval: float, timeout: float) -> None:
        self._connection = connection
        self._silence = connection.silence
        self._interval, self._timeout = interval, timeout
        self._use_ping = True

    async def run(self) -> None:
        connection, misses = self._connection, 0
        self._silence.on_first_give_up = lambda: connection.lost or connection.tasks.start(self._after_give_up())
        while connection.lost is None:
            heard = self._silence.messages
            await asyncio.sleep(self._interval)
            if child := connection.transport.child:
                child.remember_descendants()  # after a crash, the links from parent to child are gone
            if await self._speaks(heard, use_ping=self._use_ping) or self._silence.is_explained():
                misses = 0
            elif (misses := misses + 1) < _MISSES:
                self._use_ping = False
            else:
                connection.lose(f"it is hung, having missed {_MISSES} health checks")

    async def _after_give_up(self) -> None:
        if not await self._speaks(self._silence.messages, use_ping=False):
            self._silence.close_list()

    async def _speaks(self, heard: int, *, use_ping: bool) -> bool:
        """Whether it has sent more than ``heard`` messages, or does when probed."""
        if self._silence.messages != heard:
            return True
        try:
            deadline = Deadline(self._timeout, "health_check_timeout")
            await operations.probe(self._connection, deadline, use_ping=use_ping)
        except MCPTimeoutError:
            return self._silence.messages != heard
        except (MCPToolError, NotSent):
            pass  # an error proves life, and a loss has been reported already
        return True
