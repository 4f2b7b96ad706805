"""Makes one CrewAI tool for each MCP tool of a view, and keeps them in step with its catalog."""

import re
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from crewai.tools import BaseTool
from crewai.utilities.string_utils import sanitize_tool_name

from ...core.catalog import NO_SERVER, Catalog, Tool
from ...helpers.names import safe_names
from ...settings.crewai_servers import passes_filters
from ...values.results import ToolSpec
from ...view import MCPView
from ..base import catalog_of, gateway_of
from . import checkpoints
from .tool import FORMAT, MCPTool

Settings = Mapping[str, Mapping[str, Any]]
"""What a program has set on its tools, by server and the server's own name for the tool."""

_STORABLE = ("max_usage_count", "result_as_answer")
_FIELDS = MCPTool.model_fields
_CARRIED = (*_STORABLE, "cache_function", "tool_failure_policy")

_of_restored: "weakref.WeakValueDictionary[object, MCPToolFactory]" = weakref.WeakValueDictionary()


class MCPToolFactory:
    """``also`` is an agent's own ``tool_filter``. Each tool holds its factory, which holds no tool."""

    def __init__(
        self, client: MCPView, settings: Settings | None = None, also: Callable[[ToolSpec], bool] | None = None
    ) -> None:
        self.view, self.settings, self._also = client, settings or {}, also
        self._gateway = gateway_of(client)
        self._bookmark = checkpoints.bookmark(client)
        self._seen: Catalog | None = None
        self._tools: weakref.WeakValueDictionary[str, MCPTool] = weakref.WeakValueDictionary()
        self._names: dict[str, str] = {}
        self._origins: dict[str, dict[str, Any]] = {}  # by server, what a checkpoint holds of it
        self._listings: set[int] = set()  # a hash of the names in each list that it has given out

    @classmethod
    def of_restored(cls, tool: MCPTool) -> "MCPToolFactory":
        """The tools of one view that come from a checkpoint or a pickle share one. Raises MCPToolError."""
        view = tool.view
        key = (gateway_of(view).root.id, tool.view_key, repr(tool.mcp_limits))
        if (factory := _of_restored.get(key)) is None:
            factory = _of_restored[key] = cls(view, tool.mcp_limits)
        return factory

    @property
    def is_up(self) -> bool:
        return self._gateway.is_up

    def changed_tools(self) -> list[MCPTool] | None:
        """The tools, if they differ from last time. One that is still offered stays the same object."""
        if (catalog := catalog_of(self.view)) is self._seen or (not catalog.servers and self._seen is None):
            return None
        self._seen, self._origins = catalog, {}
        self._names = safe_names([*catalog.tools, *catalog.unlisted], sanitize_tool_name, self._names)
        tools = [self.tool(listed) for listed in catalog.tools.values() if self.passes(listed)]
        self._listings.add(hash(frozenset(tool.mcp_name for tool in tools)))
        return tools

    def has_listed(self, names: Iterable[str]) -> bool:
        """Whether these are all the tools of a list that it has given out, and not just some that a program picked."""
        return hash(frozenset(names)) in self._listings

    def passes(self, listed: Tool) -> bool:
        """Whether the filters let it through. They do not judge the toolbox's own tools."""
        spec = listed.real.spec
        return spec.server == NO_SERVER or (
            passes_filters(self._gateway.setup, spec) and (not self._also or self._also(spec))
        )

    def tool(self, listed: Tool) -> MCPTool:
        name, server = listed.spec.name, listed.spec.server
        if (tool := self._tools.get(name)) is None or tool.mcp_server != server:
            if name not in self._names:
                self._names = safe_names([name], sanitize_tool_name, self._names)
            if server not in self._origins:
                self._origins[server] = checkpoints.origin(self.view, server)
            config = self._gateway.setup.settings_of(server).config
            tool = self._tools[name] = MCPTool(
                name=self._names[name],
                description="",
                mcp_format=FORMAT,
                mcp_name=name,
                mcp_server=server,
                mcp_view=self._bookmark,
                mcp_limits=self._limits() if server == NO_SERVER else {},
                mcp_send_nulls=config.send_nulls,
                mcp_strict_schemas=config.strict_schemas,
                **self._origins[server],
                **self.settings.get(_key(listed), {}),
            )
        tool.follow(self, listed.spec)
        return tool

    @staticmethod
    def settings_of(tools: Sequence[MCPTool]) -> Settings:
        """For the factory of a narrower view, so that no limit is lost on the way there."""
        factories = dict.fromkeys(tool.factory for tool in tools)
        settings = {key: given for factory in factories for key, given in factory.settings.items()}
        for tool in tools:
            if listed := catalog_of(tool.view).tools.get(tool.mcp_name):
                given = {key: value for key in _CARRIED if (value := getattr(tool, key)) != _FIELDS[key].default}
                settings[_key(listed)] = given
        return {key: given for key, given in settings.items() if given}

    def _limits(self) -> dict[str, dict[str, Any]]:
        return {key: {k: v for k, v in given.items() if k in _STORABLE} for key, given in self.settings.items()}


def named_apart(tools: Sequence[MCPTool], others: Sequence[BaseTool]) -> list[MCPTool]:
    """Tools that would share a name get their server's in front, and a number if that is shared too."""
    taken = {sanitize_tool_name(tool.name) for tool in others}
    wanted = Counter([*taken, *(tool.name for tool in tools)])
    taken |= wanted.keys()
    named: list[MCPTool] = []
    for tool in tools:
        if wanted[tool.name] > 1:
            numbers = ["", *(f"_{n + 2}" for n in range(len(taken)))]
            labels = (f"{tool.mcp_server}{n}_{tool.name}" if tool.mcp_server else tool.name + n for n in numbers)
            names = (safe_names([label], sanitize_tool_name)[label] for label in labels)
            tool = tool.model_copy(update={"name": next(name for name in names if name not in taken)})
            taken.add(tool.name)
        named.append(tool)
    if own := {
        old.name: new.name for old, new in zip(tools, named, strict=True) if new is not old and not old.mcp_server
    }:
        for tool in named:  # the toolbox's own tools speak of each other
            if tool.name in own.values():
                tool.description = re.sub(r"\w+", lambda word: own.get(word[0], word[0]), tool.description)
    return named


def _key(listed: Tool) -> str:
    return f"{listed.spec.server}/{listed.listed.name}"
