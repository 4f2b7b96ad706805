"""What the latest list of tools says about calling them, and how long that list stays fresh.

The rules, for revision 2026-07-28. A list is stale once its shortest ``ttlMs`` has passed, and a call then has it
fetched again. Agents hold their tools without asking for them, so it is also fetched unasked, with the jitter and
backoff that the specification demands: the pause doubles for as long as the list stays the same. With no ``ttlMs``, or
0, a server that announces changes is relied on, and another's list gets a lifetime of ours.
"""

import asyncio
import math
import random
from collections.abc import Callable, Mapping
from time import monotonic

from ..transports import mcp_headers
from ..values.results import ToolSpec
from .calls import Call

_SHORTEST, _DEFAULT, _LONGEST_PAUSE = 0.25, 5.0, 600.0  # seconds
_MOST_MS = 10**12
_JITTER = 1.2


class Listing:
    def __init__(self, fetch_again: Callable[[], None]) -> None:
        self.header_parameters: dict[str, dict[str, tuple[str, ...]]] = {}  # by tool
        self.task_tools: set[str] = set()
        self.is_announced = False  # the server says when its tools change
        self._fetch_again = fetch_again
        self._tools: list[ToolSpec] | None = None
        self._stale_at = math.inf
        self._pause = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def headers_of(self, call: Call) -> Mapping[str, str]:
        """The caller's own, and those that mirror arguments."""
        if mirrored := self.header_parameters.get(call.tool.name):
            return {**call.headers, **mcp_headers.parameter_headers(mirrored, call.arguments)}
        return call.headers

    def expire_after(self, lifetimes: list[object], tools: list[ToolSpec]) -> None:
        """``lifetimes`` are the ``ttlMs`` of the pages that have just been fetched."""
        self.close()
        given = [min(ms, _MOST_MS) / 1000 for ms in lifetimes if isinstance(ms, int | float) and ms > 0]
        if len(given) < len(lifetimes) and not self.is_announced:
            given.append(_DEFAULT)
        if given:
            seconds = max(min(given), _SHORTEST)
            self._pause = max(seconds, min(self._pause * 2, _LONGEST_PAUSE)) if tools == self._tools else seconds
            self._tools, self._stale_at = tools, monotonic() + seconds
            self._timer = asyncio.get_running_loop().call_later(self._pause * random.uniform(1, _JITTER), self.refresh)

    def used(self) -> None:
        """Have the list fetched again if it is stale. The caller does not wait for that."""
        if monotonic() >= self._stale_at:
            self.refresh()

    def refresh(self) -> None:
        self.close()
        self._fetch_again()

    def close(self) -> None:
        self._stale_at = math.inf
        if self._timer is not None:
            self._timer.cancel()
