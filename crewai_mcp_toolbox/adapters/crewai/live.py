"""The tools of one run of an agent, which follow their views from request to request.

A tool that has gone is no longer offered. A new one joins only if the agent was given a whole list, since an agent
that was handed a few tools must never gain others. What a search has found, and the reader of pages, join as well.
"""

import contextlib
import json
import threading
from collections.abc import Sequence
from functools import partial

from crewai.tools import BaseTool

from ...core.catalog import Catalog, Tool
from ...exceptions import MCPToolError
from ...helpers.log import log
from ...layers.paging import READER
from ..base import catalog_of, gateway_of
from .factory import MCPToolFactory, named_apart
from .tool import MCPTool

_ROOM = 2000  # characters of definition for each tool of a search, on average
_SEARCHES_KEPT = 3  # as much room as this many searches fill; then the oldest tools make way


class LiveTools:
    """The steps of a plan share it, and may run at once."""

    def __init__(self, given: Sequence[BaseTool], task: str) -> None:
        self._given, self._task = list(given), task
        self._views: dict[MCPToolFactory, _View] = {}
        self._lock = threading.RLock()
        self._tools: list[MCPTool] | None = None
        for tool in given:
            with contextlib.suppress(MCPToolError):  # it was restored, and has no server; its calls will say so
                if isinstance(tool, MCPTool):
                    self._view(tool).given.append(tool)

    def current(self, *, after_calls: bool) -> list[MCPTool]:
        """Our tools for the next request. It is the same list for as long as nothing has changed."""
        with self._lock:
            changed = [view.catch_up(self._task, after_calls) for view in list(self._views.values())]
            if self._tools is None or any(changed):
                gone = {id(tool) for view in self._views.values() for tool in view.gone}
                kept = [tool for tool in self._given if isinstance(tool, MCPTool) and id(tool) not in gone]
                self._tools = kept + [self._joined(view, tool) for view in self._views.values() for tool in view.more]
            return self._tools

    def offer(self, beside: MCPTool, tools: Sequence[Tool]) -> None:
        """A result of the tool ``beside`` has pointed the model to these."""
        with self._lock:
            self._view(beside).offer(tools)

    def reader_name(self, beside: MCPTool) -> str:
        """Each view has a reader of its own."""
        with self._lock:
            view = self._view(beside)
            given = (tool for tool in view.given if tool.mcp_name == READER.spec.name)
            return (next(given, None) or self._joined(view, READER)).name

    def _view(self, tool: MCPTool) -> "_View":
        factory = tool.factory
        return self._views.get(factory) or self._views.setdefault(factory, _View(factory))

    def _joined(self, view: "_View", listed: Tool) -> MCPTool:
        name = listed.spec.name
        if name not in view.joined:
            others = [*self._given, *(tool for each in self._views.values() for tool in each.joined.values())]
            [view.joined[name]] = named_apart([view.factory.tool(listed)], others)
        view.joined[name].follow(view.factory, listed.spec)
        return view.joined[name]


class _View:
    """What an agent has of one view."""

    def __init__(self, factory: MCPToolFactory) -> None:
        self.factory, self._gateway = factory, gateway_of(factory.view)
        self.given: list[MCPTool] = []
        self.gone: list[MCPTool] = []
        self.more: list[Tool] = []
        self.joined: dict[str, MCPTool] = {}  # also those that have left again, for their names and counts of uses
        self._offered: dict[str, int] = {}  # the size of each, oldest first
        self._seen: Catalog | None = None
        self._has_begun = False

    def catch_up(self, task: str, after_calls: bool) -> bool:
        """Whether ``gone`` or ``more`` may have changed."""
        gateway = self._gateway
        if not gateway.is_up:
            return False
        try:
            if (after_calls or not self._has_begun) and gateway.is_changing:  # a call may have unlocked a tool
                gateway.block(gateway.settled_catalog)
            if not self._has_begun:
                self._has_begun = True
                self.offer(gateway.block(partial(gateway.best_tools, task)))
        except MCPToolError as error:  # the agent can go on with the tools that it has
            log.warning("An agent's tools could not be brought up to date", error=str(error))
        if (catalog := catalog_of(self.factory.view)) is self._seen:
            return False
        self._seen, reachable = catalog, {**catalog.unlisted, **catalog.tools}
        self.gone = [tool for tool in self.given if tool.mcp_name not in reachable]
        for tool in self.given:
            if tool.mcp_name in reachable:
                tool.follow(self.factory, reachable[tool.mcp_name].spec)
        names = {tool.mcp_name for tool in self.given}
        wanted = dict.fromkeys([*(catalog.tools if self.factory.has_listed(names) else ()), *self._offered])
        more = [reachable[name] for name in wanted if name in reachable and name not in names]
        self.more = list(filter(self.factory.passes, more))
        return True

    def offer(self, tools: Sequence[Tool]) -> None:
        """Best first. One that is too large stays out, and can still be run through ``call_mcp_tool``."""
        may_call_any = any(tool.mcp_name == "call_mcp_tool" for tool in self.given)
        room = whole = _ROOM * max(5, len(tools))
        for rank, tool in enumerate(tools):
            size = 0 if tool is READER else len(tool.spec.description) + len(json.dumps(tool.spec.input_schema))
            if tool is READER or (may_call_any and size <= (room if rank == 0 else min(room, whole // 3))):
                room -= size
                self._offered.pop(tool.spec.name, None)
                self._offered[tool.spec.name], self._seen = size, None
        while sum(self._offered.values()) > _SEARCHES_KEPT * whole:
            del self._offered[next(name for name, size in self._offered.items() if size)]
