"""``ToolList``: CrewAI tools that know the client or view they came from."""

import copy
import glob
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Generic, SupportsIndex, overload

from typing_extensions import TypeVar

from .adapters.base import catalog_of
from .client import MCPClient
from .exceptions import ToolKeyError
from .helpers.text import encodable, suggest
from .settings.views import Scripting, Searching, Selection, Step, Tailor, matches, read_searching, read_selection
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

    @overload  # type: ignore[override]
    def __add__(self, other: "ToolList[Any]") -> "ToolList[MCPView]": ...
    @overload
    def __add__(self, other: list[Any]) -> list[Any]: ...
    def __add__(self, other: list[Any]) -> list[Any]:
        """Two of these give one. A tool on the right whose name is taken gets its server's in front."""
        from .adapters.crewai.factory import named_apart

        if not isinstance(other, ToolList):
            return super().__add__(other)
        parts = [part for each in (self, other) for part in (each.parts if isinstance(each, _Sum) else [each])]
        gateways = [part.client.__gateway__() for part in parts]
        steps = [step for gateway in gateways for step in gateway.steps]
        only_select = all(isinstance(step, Selection) and not (step.tailor or step.middleware) for step in steps)
        if only_select and all(gateway.root is gateways[0].root for gateway in gateways):
            tools = {tool.mcp_name: tool for tool in self}
            tools |= {tool.mcp_name: tool for tool in other if tool.mcp_name not in tools}
            return ToolList(tools.values(), MCPView(gateways[0].root.then(Selection(tuple(map(glob.escape, tools))))))
        return _Sum([*self, *named_apart(other, self)], parts)

    def __iadd__(self, other: Iterable[Any]) -> Any:  # type: ignore[misc]
        return self + other if isinstance(other, ToolList) else super().__iadd__(other)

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
        return ToolList(MCPToolFactory(view, MCPToolFactory.settings_of(self)).changed_tools() or (), view)


class _Sum(ToolList[MCPView]):
    """Lists that no one view can stand for, such as those of two toolsets. Each part is narrowed by itself."""

    def __init__(self, tools: Iterable["MCPTool"], parts: list[ToolList[Any]]) -> None:
        list.__init__(self, tools)
        self.parts = parts

    def __getattr__(self, name: str) -> Any:
        hint = " This list is a sum of several, so use the client of one of those." if name == "client" else ""
        raise AttributeError(f"A ToolList has no attribute {name!r}.{hint}")

    @property
    def instructions(self) -> str:
        return "\n\n".join(filter(None, dict.fromkeys(part.instructions for part in self.parts)))

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Sum":
        return _Sum((copy.deepcopy(tool, memo) for tool in self), self.parts)

    def _narrowed(self, step: Step) -> ToolList[MCPView]:
        narrowed = []
        for part in self.parts:
            own = {(tool.view_key, tool.mcp_name) for tool in part}
            tools = [tool for tool in self if (tool.view_key, tool.mcp_name) in own]  # as they are in the sum now
            narrowed.append(ToolList(tools, part.client)._narrowed(self._share(step, part)))  # noqa: SLF001
        return sum(narrowed[1:], narrowed[0])

    def _share(self, step: Step, part: ToolList[Any]) -> Step:
        """The step without what only other parts have. What none has goes to the first, which will point it out."""

        def meant(patterns: Iterable[str], has: Callable[[ToolList[Any], str], object]) -> tuple[str, ...]:
            is_first = part is self.parts[0]
            return tuple(p for p in patterns if has(part, p) or (is_first and not any(has(o, p) for o in self.parts)))

        if isinstance(step, Searching):
            return replace(step, always=meant(step.always, _has_tool))
        if not isinstance(step, Selection):
            return step
        step = replace(
            step, include=step.include and self._spelt(step.include, part), exclude=self._spelt(step.exclude, part)
        )
        return replace(
            step,
            include=None if step.include is None else meant(step.include, _has_tool),
            exclude=meant(step.exclude, _has_tool),
            servers=None if step.servers is None else meant(step.servers, _has_server),
            tailor=tuple(rule for rule in step.tailor if meant([rule.pattern], _has_tool)),
        )

    def _spelt(self, patterns: Iterable[str], part: ToolList[Any]) -> tuple[str, ...]:
        """A name that the sum gave to a tool means that tool alone, which its own part knows by its first name."""
        theirs = {(tool.view_key, tool.mcp_name) for tool in part}
        spelt = []
        for pattern in patterns:
            renamed = [
                tool for tool in self if matches([pattern], [tool.name]) and not matches([pattern], [tool.mcp_name])
            ]
            spelt += [glob.escape(tool.mcp_name) for tool in renamed if (tool.view_key, tool.mcp_name) in theirs]
            if not renamed or any(_has_tool(each, pattern) for each in self.parts):
                spelt.append(pattern)
        return tuple(spelt)


def _has_tool(tools: ToolList[Any], pattern: str) -> bool:
    return bool(tools.client.__gateway__().real.catalog().matching(pattern))


def _has_server(tools: ToolList[Any], server: str) -> bool:
    return server in tools.client.__gateway__().real.catalog().servers


def named(tools: Sequence["MCPTool"], name: str) -> "MCPTool | None":
    exact = next((tool for tool in tools if tool.mcp_name == name), None)
    return exact or next((tool for tool in tools if tool.name == name), None)
