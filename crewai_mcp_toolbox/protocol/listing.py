"""The tools that a server lists: which of them can be used, how each is called, and when to list them again."""

import asyncio
import contextlib
import math
import random
from collections.abc import Callable
from time import monotonic
from typing import Any

from ..helpers.log import alert
from ..schema.values import MAX_DEPTH, is_deeper
from ..transports import mcp_headers
from ..values.results import ToolSpec
from . import payloads

_SHORTEST, _DEFAULT, _LONGEST_PAUSE = 0.25, 5.0, 600.0  # seconds
_MOST_MS = 10**12
_JITTER = 1.2


class Listing:
    def __init__(self, server: str, fetch_again: Callable[[], None]) -> None:
        self.header_parameters: dict[str, dict[str, tuple[str, ...]]] = {}  # by tool
        self.task_tools: set[str] = set()  # listed as running only as tasks
        self.learned_task_tools: set[str] = set()  # refused once, for want of the tasks extension
        self.stateless_tools: set[str] = set()  # called in revision 2026-07-28, though the session is of an older one
        self.icons: dict[str, Any] = {}  # by tool; only the front has a use for them
        self.is_announced = False  # the server says when its tools change
        self._server, self._fetch_again = server, fetch_again
        self._left_out: set[str] = set()
        self._tools: list[ToolSpec] | None = None
        self._stale_at = math.inf
        self._pause = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def accept(self, items: list[dict[str, Any]], *, with_headers: bool) -> list[ToolSpec]:
        """Check the definitions. This is the one place where they enter, so inner code can rely on their shape."""
        tools = []
        if with_headers:
            self.header_parameters = {}
        for item in items:
            try:
                if is_deeper(item, MAX_DEPTH):
                    raise ValueError(f"its definition is nested more than {MAX_DEPTH} levels deep")
                tool = payloads.tool_spec(item, self._server)
                if with_headers:
                    self.header_parameters[tool.name] = mcp_headers.header_parameters(tool.input_schema)
                tools.append(tool)
            except ValueError as error:
                self._leave_out(item["name"], str(error))
        self.task_tools = {item["name"] for item in items if payloads.needs_task(item)}
        self.icons = {item["name"]: item["icons"] for item in items if isinstance(item.get("icons"), list)}
        return tools

    def make_stateless(self, tool: ToolSpec) -> None:
        self.stateless_tools.add(tool.name)
        with contextlib.suppress(ValueError):  # the server will say what it misses
            self.header_parameters[tool.name] = mcp_headers.header_parameters(tool.input_schema)

    def _leave_out(self, tool: str, reason: str) -> None:
        if tool not in self._left_out:
            self._left_out.add(tool)
            words = "Tool {tool!r} of server {server!r} is left out: {reason}. Report this to the server's authors."
            alert(words, server=self._server, tool=tool, reason=reason)

    def expire_after(self, lifetimes: list[object], tools: list[ToolSpec]) -> None:
        """Plan the next listing, in revision 2026-07-28. ``lifetimes`` has the ``ttlMs`` of each page of this one.

        The list is stale once the shortest has passed, and the next call then has it fetched again. Agents hold their
        tools without asking for them, so a timer fetches it too. As the specification demands, its pause has jitter,
        and doubles for as long as the list stays the same. A page with no ``ttlMs``, or 0, gets a lifetime of ours,
        unless the server announces its changes.
        """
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
