"""Finds tools by words, and stands two tools in for a large catalog."""

import json
import weakref
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ..core.catalog import Catalog, Tool, own_tool
from ..core.source import Inputs, Request, Source, Wrapper
from ..exceptions import MCPConfigError
from ..helpers.log import alert
from ..runtime.dispatch import Caller, LoopError
from ..schema import plain_schema
from ..settings.views import Searching
from ..values.results import ToolResult, ToolSpec
from .checks import checked_arguments

if TYPE_CHECKING:
    from .ranking import Index

_SEARCH = own_tool(
    "search_mcp_tools",
    "Find more tools, if none of yours fits the task. Many are available. Then run one with call_mcp_tool.",
    {"query": {"type": "string", "description": "A few words on what the tool should do."}},
    ["query"],
    readOnlyHint=True,
)
_CALL = own_tool(
    "call_mcp_tool",
    "Run a tool that search_mcp_tools has found.",
    {
        "name": {"type": "string", "description": "The tool's exact name."},
        "arguments": {"type": "object", "description": "Its arguments, as its input_schema describes them."},
    },
    ["name"],
)

# A program may make a new searchable view for each task, and views of the same tools share one catalog.
_indexes: "weakref.WeakKeyDictionary[Catalog, Index]" = weakref.WeakKeyDictionary()


class Finder:
    """Searches a source's tools. Its index is built at first use, and again when the catalog has changed."""

    def __init__(self, source: Source, embed: Callable[..., Any] | None = None) -> None:
        self.source = source
        self._embed = embed
        self._built: tuple[Catalog, Index, Any] | None = None
        self._vectors: dict[str, Any] = {}

    async def find(self, query: str, limit: int, caller: Caller) -> list[Tool]:
        catalog, built = self.source.catalog(), self._built
        if built is None or built[0] is not catalog:
            specs = [tool.spec for tool in catalog.tools.values()]
            index = _indexes[catalog] = _indexes.get(catalog) or await caller.compute(_index, specs)
            self._built = built = (catalog, index, await self._matrix(specs, caller))
        _, index, matrix = built
        nearness = None if matrix is None else matrix @ (await self._embedded([query], caller))[0]
        return [catalog.tools[spec.name] for spec in await caller.compute(index.search, query, limit, nearness)]

    async def _matrix(self, specs: Sequence[ToolSpec], caller: Caller) -> Any:
        """Only the tools that are new or changed are embedded."""
        from .ranking import stacked, text_to_embed

        if self._embed is None or not specs:
            return None
        texts, known = list(map(text_to_embed, specs)), dict(self._vectors)
        if new := [text for text in dict.fromkeys(texts) if text not in known]:
            known.update(zip(new, await self._embedded(new, caller), strict=True))
        self._vectors = {text: known[text] for text in texts}
        return stacked([known[text] for text in texts])

    async def _embedded(self, texts: list[str], caller: Caller) -> Any:
        from .ranking import unit_vectors

        assert self._embed is not None
        try:
            return await caller.compute(unit_vectors, await caller.invoke(self._embed, texts), len(texts))
        except LoopError as error:
            raise error.public("Nothing was sent.", sent=False) from None
        except Exception as error:
            caller.raise_if_interrupted(error)
            words = f"embed failed ({type(error).__name__}). It must give one vector of numbers for each text."
            raise MCPConfigError(words) from error


class Searchable(Wrapper):
    def __init__(
        self, inner: Source, finder: Finder, settings: Searching, signatures: Callable[[list[Tool]], str] | None = None
    ) -> None:
        """``signatures`` writes tools as a script calls them."""
        super().__init__(inner)
        self._finder, self._settings, self._signatures = finder, settings, signatures

    def derive(self, inner: Catalog, before: Catalog) -> Catalog:
        always = inner.matching_any(self._settings.always)
        for pattern in self._settings.always if inner.servers and not before.servers else ():
            if not inner.matching(pattern):
                alert("The pattern {pattern!r} of always matches no tool", pattern=pattern)
        kept = {name: tool for name, tool in inner.tools.items() if tool in always}
        unlisted = {name: tool for name, tool in inner.tools.items() if tool not in always}
        absent = {name: (tool.spec.server, "is run through call_mcp_tool") for name, tool in unlisted.items()}
        return replace(inner, tools=kept, absent=absent, unlisted=unlisted).with_own([_SEARCH, _CALL])

    def call(self, request: Request) -> Awaitable[ToolResult]:
        if request.tool is _SEARCH:
            return self._search(request)
        return self._call_found(request) if request.tool is _CALL else self.inner.call(request)

    async def _search(self, request: Request) -> ToolResult:
        query = (await checked_arguments(_SEARCH, request))["query"]
        tools = await self._finder.find(query, self._settings.limit, request.caller)
        if request.call.requester is not None:
            request.call.requester.offer(tools)
        found = [
            {"name": tool.spec.name, "description": tool.spec.description, "input_schema": plain_schema(tool.schema)}
            | ({"in_scripts": self._signatures([tool])} if self._signatures else {})
            for tool in tools
        ]
        return ToolResult(json.dumps(found, ensure_ascii=False) if found else "No tool matches. Try other words.")

    async def _call_found(self, request: Request) -> ToolResult:
        # A null among the real tool's arguments is that tool's to judge, and lies in a free-form object here.
        given = await checked_arguments(_CALL, request)
        inputs = Inputs(given.get("arguments", {}), request.headers, request.meta, request.timeout)
        child = request.call.child(given["name"], request.call.deadline.limit, drop_nulls=request.call.drop_nulls)
        return await child.run(
            request.caller, lambda caller: child.send(caller, self.inner, self.inner.catalog().find(child.name), inputs)
        )


def _index(specs: Sequence[ToolSpec]) -> "Index":
    from .ranking import Index  # it loads NumPy, which only a search should pay for

    return Index(specs)
