"""A snapshot of a source's tools. Nothing in it changes once it is built, so any thread may read it."""

import pickle
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

from ..exceptions import MCPToolInputError, MCPToolNotFoundError
from ..helpers.names import spellings
from ..helpers.text import shorten, suggest
from ..schema import Schema
from ..settings.views import is_glob, matches
from ..supervision import Server
from ..values.results import ToolSpec

T = TypeVar("T")

NO_SERVER = ""
"""The ``server`` in the spec of a tool that the toolbox answers itself."""


class Tool:
    """One tool, with the server that it came from. ``spec`` is ours, so users get copies."""

    pinned: frozenset[str] = frozenset()
    layer: object = None  # the key of the layer that made it from another tool

    def __init__(self, listed: ToolSpec, server: Server | None = None) -> None:
        self.listed, self.server = listed, server  # ``listed`` is the spec as the server has it
        prefix = server.spec.prefix if server else ""
        self.spec = replace(listed, name=prefix + listed.name) if prefix else listed
        self.names: tuple[str, ...] = (self.spec.name, listed.name)  # patterns are matched against these

    @property
    def real(self) -> "Tool":
        """The tool itself, below any views."""
        return self

    @property
    def is_read_only(self) -> bool:
        return self.spec.annotations.get("readOnlyHint") is True

    @cached_property
    def public(self) -> ToolSpec:
        """The copy that callbacks get."""
        return copy_of(self.spec)

    @cached_property
    def schema(self) -> Schema:
        return Schema(self.spec.input_schema)

    @cached_property
    def output_schema(self) -> Schema:
        return Schema(self.spec.output_schema)


class DerivedTool(Tool):
    """A tool as a layer shows it. That layer passes a call on to ``inner``."""

    def __init__(self, inner: Tool, spec: ToolSpec, layer: object) -> None:
        self.inner, self.spec, self.layer = inner, spec, layer
        self.listed, self.server, self.pinned = inner.listed, inner.server, inner.pinned
        self.names = inner.names if spec.name == inner.spec.name else (spec.name, *inner.names)

    @property
    def real(self) -> Tool:
        return self.inner.real


@dataclass(frozen=True)
class ServerInfo:
    """What a catalog knows of a server. ``listed`` is false until it has been up."""

    listed: bool = False
    capabilities: frozenset[str] = frozenset()
    instructions: str = ""


@dataclass(frozen=True, eq=False)
class Catalog:
    """The tools of a source at one moment. The source makes a new catalog whenever something has changed."""

    tools: Mapping[str, Tool] = field(default_factory=dict)
    servers: Mapping[str, ServerInfo] = field(default_factory=dict)
    absent: Mapping[str, tuple[str, str]] = field(default_factory=dict)  # a name's server, and why it is not here
    problems: tuple[str, ...] = ()  # they fail a start or a select(), and later only leave tools out
    unlisted: Mapping[str, Tool] = field(default_factory=dict)  # a model can come by these, as through a search

    def get(self, name: str) -> Tool | None:
        """The tool of that name, in the server's spelling or a framework's."""
        if (tool := self.tools.get(name)) is not None or name in self.absent:
            return tool
        spelt = [tool for tool in self._by_spelling.get(name, ()) if name in spellings(tool.spec.name)]
        return spelt[0] if len(spelt) == 1 else None

    def find(self, name: str, *, unlisted: bool = False) -> Tool:
        """As ``get``, but it raises MCPToolNotFoundError. A model may call an ``unlisted`` tool that it was offered."""
        if (tool := self.get(name) or (self.unlisted.get(name) if unlisted else None)) is not None:
            return tool
        server, why = self.absent.get(name, (None, ""))
        words = f"Tool {name!r} of server {server!r} {why}." if server else f"There is no tool {shorten(name)!r}."
        if down := [name for name, info in self.servers.items() if not info.listed]:
            words += f" These servers did not start, see status(): {', '.join(down)}."
        raise MCPToolNotFoundError(f"{words} {suggest(name, self.tools)}", server=server)

    def matching(self, pattern: str) -> list[Tool]:
        """The tools that a name or glob means. Within one server, a tool that is really called so is the one meant."""
        if is_glob(pattern):
            return [tool for tool in self.tools.values() if matches([pattern], tool.names)]
        found = self._by_spelling.get(pattern, [])
        exact = {tool.spec.server for tool in found if pattern in tool.names}
        return [tool for tool in found if pattern in tool.names or tool.spec.server not in exact]

    def matching_any(self, patterns: Iterable[str]) -> set[Tool]:
        return {tool for pattern in patterns for tool in self.matching(pattern)}

    def with_own(self, own: Iterable[Tool]) -> "Catalog":
        """With tools that the toolbox answers itself, which keep their names in a clash."""
        added = {tool.spec.name: tool for tool in own}
        clashes = [clash(name, tool, self.tools[name]) for name, tool in added.items() if name in self.tools]
        return replace(self, tools={**self.tools, **added}, problems=(*self.problems, *clashes))

    @cached_property
    def _by_spelling(self) -> dict[str, list[Tool]]:
        index: dict[str, list[Tool]] = {}
        for tool in self.tools.values():
            for spelling in {each for name in tool.names for each in spellings(name)}:
                index.setdefault(spelling, []).append(tool)
        return index


def own_tool(name: str, description: str, properties: dict[str, Any], required: Iterable[str], **hints: bool) -> Tool:
    """A tool that the toolbox answers itself."""
    schema = {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}
    return Tool(ToolSpec(name, NO_SERVER, description, schema, None, dict(hints)))


def copy_of(specs: T) -> T:
    """Like ``deepcopy``, at a tenth of its cost."""
    copied: T = pickle.loads(pickle.dumps(specs))
    return copied


def clash(name: str, holder: Tool, rival: Tool, remedy: str = "Use prefix, or exclude one") -> str:
    def told(tool: Tool) -> str:
        return f"{tool.listed.name!r} of " + (f"server {tool.spec.server!r}" if tool.spec.server else "the toolbox")

    return f"Two tools have one name: {name!r} would be both {told(holder)} and {told(rival)}. {remedy}."


def input_error(tool: str, faults: str, server: str | None = None) -> MCPToolInputError:
    where = f" of server {server!r}" if server else ""
    message = f"Invalid arguments for tool {tool!r}{where}: {faults}. Nothing was sent; correct them and call again."
    return MCPToolInputError(message, server=server)
