"""``ToolList``: CrewAI tools that know the client or view they came from."""

import copy
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, SupportsIndex, overload

from typing_extensions import TypeVar

from .adapters.base import catalog_of
from .client import MCPClient
from .exceptions import ToolKeyError
from .helpers.text import encodable, suggest
from .settings.views import Scripting, Selection, Step, Tailor, read_searching, read_selection
from .view import Embed, MCPView, Middleware, Patterns, instructions_of

if TYPE_CHECKING:
    from .adapters.crewai import MCPTool

Client = TypeVar("Client", bound=MCPView, default=MCPClient)

_TEMPLATE_VARIABLE = re.compile(r"\{([A-Za-z_][\w-]*)\}")  # CrewAI would fill it in from a kickoff's inputs, or fail


class ToolList(list["MCPTool"], Generic[Client]):
    """CrewAI tools, which can also be looked up by the server's name for them or by CrewAI's.

    ``client`` is the ``MCPClient`` that they call; for a list from ``select``, the ``MCPView``.
    """

    def __init__(self, tools: Iterable["MCPTool"], client: Client) -> None:
        super().__init__(tools)
        self.client = client

    @property
    def instructions(self) -> str:
        """What the servers of these tools say of how to use them, as one text for a backstory."""
        gateway = self.client.__gateway__()
        catalog = gateway.source.catalog() if gateway.has_begun else gateway.block(gateway.catalog)
        texts = instructions_of(gateway, catalog)
        parts = [text if len(catalog.servers) == 1 else f"{name}: {text}" for name, text in texts.items()]
        return _TEMPLATE_VARIABLE.sub(r"{ \1 }", encodable("\n\n".join(parts)))

    def select(
        self,
        *patterns: str,
        exclude: Patterns = (),
        server: Patterns | None = None,
        read_only: bool = False,
        tailor: Mapping[str, Tailor] | None = None,
        middleware: Sequence[Middleware] = (),
    ) -> "ToolList[MCPView]":
        """New tool objects for some of these tools, with usage counts of their own.

        It takes and raises what ``MCPView.select`` does. Names may be the server's or CrewAI's.
        """
        return self._narrowed(read_selection(patterns, exclude, server, read_only, tailor, middleware))

    def searchable(self, always: Patterns = (), limit: int = 5, embed: Embed | None = None) -> "ToolList[MCPView]":
        """``search_mcp_tools`` and ``call_mcp_tool`` in place of these tools, as ``MCPView.searchable`` gives them."""
        return self._narrowed(read_searching(always, limit, embed))

    def scriptable(self) -> "ToolList[MCPView]":
        """These tools and ``run_mcp_script``, as ``MCPView.scriptable`` gives them."""
        return self._narrowed(Scripting())

    @overload
    def __getitem__(self, key: SupportsIndex | str, /) -> "MCPTool": ...
    @overload
    def __getitem__(self, key: slice, /) -> list["MCPTool"]: ...
    def __getitem__(self, key: SupportsIndex | str | slice, /) -> Any:
        if not isinstance(key, str):
            return super().__getitem__(key)
        if (tool := named(self, key)) is None:
            raise ToolKeyError(f"There is no tool {key!r}. {suggest(key, [tool.mcp_name for tool in self])}")
        return tool

    def __contains__(self, key: object) -> bool:
        return named(self, key) is not None if isinstance(key, str) else super().__contains__(key)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ToolList[Client]":
        return ToolList((copy.deepcopy(tool, memo) for tool in self), self.client)  # as the tools share theirs

    def _narrowed(self, step: Step) -> "ToolList[MCPView]":
        from .adapters.crewai import MCPToolFactory

        gateway = self.client.__gateway__()
        catalog = gateway.source.catalog() if gateway.has_begun else gateway.block(gateway.catalog)
        offered = catalog_of(self.client).tools
        # A tool that was taken out of this list must not come back.
        if removed := (catalog.tools.keys() & offered.keys()) - {tool.mcp_name for tool in self}:
            gateway = gateway.then(Selection(without=tuple(sorted(removed))))
        view = MCPView(gateway.then(step))
        settings = self[0].factory.settings_of(self) if self else None
        return ToolList(MCPToolFactory(view, settings).changed_tools() or (), view)


def named(tools: Sequence["MCPTool"], name: str) -> "MCPTool | None":
    exact = next((tool for tool in tools if tool.mcp_name == name), None)
    return exact or next((tool for tool in tools if tool.name == name), None)
