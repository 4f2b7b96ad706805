"""Makes one CrewAI tool for each MCP tool of a view, and keeps them in step with its catalog."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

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
_CARRIED = (*_STORABLE, "cache_function", "tool_failure_policy")


class MCPToolFactory:
    """``also`` is an agent's own ``tool_filter``. Each tool holds its factory, which holds no tool."""

    def __init__(
        self, client: MCPView, settings: Settings | None = None, also: Callable[[ToolSpec], bool] | None = None
    ) -> None:
        self.view, self._settings, self._also = client, settings or {}, also
        self._gateway = gateway_of(client)
        self._bookmark = checkpoints.bookmark(client)
        self._seen: Catalog | None = None
        self._tools: weakref.WeakValueDictionary[str, MCPTool] = weakref.WeakValueDictionary()
        self._names: dict[str, str] = {}
        self._origins: dict[str, dict[str, Any]] = {}  # by server, what a checkpoint holds of it

    @property
    def is_up(self) -> bool:
        return self._gateway.is_up

    def changed_tools(self) -> list[MCPTool] | None:
        """The tools, if they differ from last time. One that is still offered stays the same object."""
        if (catalog := catalog_of(self.view)) is self._seen or (not catalog.servers and self._seen is None):
            return None
        self._seen, self._origins = catalog, {}
        self._names = safe_names([*catalog.tools, *catalog.unlisted], sanitize_tool_name, self._names)
        return [self.tool(listed) for listed in catalog.tools.values() if self.passes(listed)]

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
                **self._settings.get(_key(listed), {}),
            )
        tool.follow(self, listed.spec)
        return tool

    def settings_of(self, tools: Iterable[MCPTool]) -> Settings:
        """For the factory of a narrower view, so that no limit is lost on the way there."""
        listed, settings = catalog_of(self.view).tools, dict(self._settings)
        for tool in tools:
            if tool.mcp_name in listed:
                given = {key: value for key in _CARRIED if (value := getattr(tool, key)) != _default(key)}
                settings[_key(listed[tool.mcp_name])] = given
        return {key: given for key, given in settings.items() if given}

    def _limits(self) -> dict[str, dict[str, Any]]:
        return {key: {k: v for k, v in given.items() if k in _STORABLE} for key, given in self._settings.items()}


def _key(listed: Tool) -> str:
    return f"{listed.spec.server}/{listed.listed.name}"


def _default(field: str) -> Any:
    return _FIELDS[field].default


_FIELDS = MCPTool.model_fields
