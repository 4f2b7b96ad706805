"""Notices a session that has expired, where the server says so in a JSON-RPC error and not with HTTP 404."""

import asyncio
import contextlib
import re
from typing import TYPE_CHECKING

from ..exceptions import MCPToolError
from ..runtime.deadline import Deadline
from ..transports.base import Exchange, NotSent
from .errors import Refusal

if TYPE_CHECKING:
    from .connection import Connection

_ABOUT_A_SESSION = re.compile(r"session|not (been )?initiali[sz]ed", re.IGNORECASE)


class Expiry:
    """A tool's own error may speak of a session too. So a request that runs no tool is made, to see what that gets."""

    def __init__(self, connection: "Connection") -> None:
        self._connection = connection
        self._check: asyncio.Task[None] | None = None
        self._refusal: tuple[int, str] | None = None  # what the server says, now that the session is gone

    async def explains(self, refusal: Refusal, exchange: Exchange) -> bool:
        """Whether the session was refused, so that the request did not run. The connection is then reported lost."""
        connection = self._connection
        is_in_session = connection.transport.has_session and not exchange.stateless and connection.opening is None
        if not is_in_session or not _is_about_a_session(refusal):
            return False
        if connection.lost is None and (self._check is None or self._check.done()):
            self._check = connection.tasks.start(self._ask())
        if self._check is not None:
            await asyncio.wait([self._check], timeout=exchange.deadline.remaining())
        # Other words may be the tool's own, from just before the session ended.
        return self._refusal == (refusal.code, str(refusal))

    async def _ask(self) -> None:
        connection = self._connection
        method = "tools/list" if "tools" in connection.capabilities else "ping"  # some answer any ping
        deadline = Deadline(connection.spec.config.health_check_timeout, "health_check_timeout")
        with contextlib.suppress(MCPToolError, NotSent):
            try:
                await connection.exchange(method, {}, Exchange(deadline, method, background=True))
            except Refusal as refusal:
                if _is_about_a_session(refusal):
                    self._refusal = refusal.code, str(refusal)
                    connection.lose("the session has expired", drain=True)


def _is_about_a_session(refusal: Refusal) -> bool:
    return _ABOUT_A_SESSION.search(f"{refusal} {refusal.data}") is not None
