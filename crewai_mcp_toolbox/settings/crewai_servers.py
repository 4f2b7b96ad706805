"""Reads CrewAI's ``MCPServerStdio``, ``MCPServerHTTP`` and ``MCPServerSSE`` as entries. It does not import CrewAI."""

import asyncio
import copy
import inspect
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Protocol

from ..exceptions import MCPConfigError, MCPToolDeniedError
from ..helpers.log import alert
from ..helpers.names import snake_case
from ..values.events import ToolCall
from ..values.results import ToolSpec
from .restrictions import Restriction, never, only
from .spec import Setup

_KEYS = ("command", "args", "env", "url", "headers", "auth")


class CrewAIServer(Protocol):
    """What type checkers know CrewAI's three classes by."""

    cache_tools_list: bool


def is_crewai_server(value: object) -> bool:
    return any(_is_a(value, name) for name in ("MCPServerStdio", "MCPServerHTTP", "MCPServerSSE"))


def unfolded(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options, with a CrewAI object in the place of ``command`` turned into the options that it stands for."""
    rest = dict(options)
    if not is_crewai_server(server := rest.get("command")):
        return rest
    del rest["command"]
    own = {key: value for key in (*_KEYS, "tool_filter") if (value := getattr(server, key, None))}
    if _is_a(server, "MCPServerSSE"):
        own["transport"] = "sse"
    if twice := own.keys() & rest.keys():
        raise MCPConfigError(f"{min(twice)} is given both in the {type(server).__name__} and beside it. Remove one.")
    return {**own, **rest}


class Names:
    """Pickles of format 2 hold a static filter's names in this class. ``stored`` turns them into restrictions."""

    given: frozenset[str]


@dataclass(frozen=True)
class ToolFilter:
    """One server's ``tool_filter``. As middleware it refuses the tools that do not pass."""

    judge: Callable[..., Any]
    server: str
    prefix: str

    def __post_init__(self) -> None:
        if not callable(self.judge):
            raise MCPConfigError(f"tool_filter must be a function, not {type(self.judge).__name__}.")

    def lists(self) -> tuple[Restriction, ...] | None:
        """The blocked and the allowed names, if the filter comes from ``create_static_tool_filter``."""
        static: Any = self.judge
        if not _is_crewais(type(static), "StaticToolFilter"):  # A subclass may judge otherwise.
            return None
        blocked, allowed = never("tool_filter", sorted(static.blocked_tool_names)), sorted(static.allowed_tool_names)
        return (blocked, only("tool_filter", allowed)) if allowed else (blocked,)

    def passes(self, tool: ToolSpec, context: object = None) -> bool:
        """``context`` is CrewAI's ``ToolFilterContext``, if an agent asks. A filter that fails lets nothing through."""
        name = tool.name.removeprefix(self.prefix)
        if lists := self.lists():
            return all(each.permission(name, self.prefix) == "allow" for each in lists)
        definition = {
            "name": snake_case(name),
            "original_name": name,
            "description": tool.description,
            "inputSchema": copy.deepcopy(tool.input_schema),
        }
        context = context or SimpleNamespace(agent=None, server_name=self.server, run_context=None)
        try:
            return bool(_awaited(self.judge(context, definition) if _takes_two(self.judge) else self.judge(definition)))
        except Exception as error:
            message = "The tool_filter of server {server!r} raised {error} for tool {tool!r}, which is withheld"
            alert(message, server=self.server, tool=name, error=type(error).__name__)
            return False

    def __call__(self, call: ToolCall, proceed: Callable[[ToolCall], Any]) -> Any:
        if not self.passes(call.tool):
            message = f"Tool {call.tool.name!r} is left out by its server's tool_filter. Nothing was sent."
            raise MCPToolDeniedError(message, server=self.server)
        return proceed(call)


def passes_filters(setup: Setup, tool: ToolSpec) -> bool:
    """Call this when listing tools. The catalog is built on the worker's loop, where no filter function may run."""
    layers: Iterable[object] = setup.middleware_of(tool.server)
    return all(layer.passes(tool) for layer in layers if isinstance(layer, ToolFilter))


def _is_a(value: object, name: str) -> bool:
    return any(_is_crewais(cls, name) for cls in type(value).__mro__)


def _is_crewais(cls: type, name: str) -> bool:
    return cls.__name__ == name and cls.__module__.startswith("crewai.")


def _takes_two(judge: Callable[..., Any]) -> bool:
    try:
        inspect.signature(judge).bind(None, None)
    except TypeError:
        return False
    return True


def _awaited(answer: Any) -> Any:
    if not inspect.iscoroutine(answer):
        return answer
    with ThreadPoolExecutor(1) as elsewhere:  # This thread may already be running a loop.
        return elsewhere.submit(asyncio.run, answer).result()
