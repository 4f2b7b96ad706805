"""Test a crew with no server: the tools of a lock file, with canned results."""

import inspect
import json
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic_core import to_jsonable_python

from .client import client_of
from .core.catalog import Catalog
from .core.lifecycle import Lifecycle
from .core.source import Request
from .exceptions import MCPConfigError, MCPToolExecutionError
from .gateway import Gateway
from .helpers.names import spellings
from .helpers.text import suggest
from .settings import read_options
from .settings.lock_file import read_lock
from .toolset import MCPToolSet
from .values.events import ToolCall
from .values.results import Content, ToolResult, ToolSpec

__all__ = ["fake"]

_NO_PROGRAM = "'(a fake has no server)'"


class FakeToolSet(MCPToolSet):
    """What ``fake`` gives. ``calls`` lists each ``ToolCall`` that would have been sent, in order."""

    calls: list[ToolCall]


def fake(path: str | os.PathLike[str], results: Mapping[str, Any] | None = None, **options: Any) -> FakeToolSet:
    """An ``MCPToolSet`` that starts no process. Schemas, validation, views, middleware and approval are the real ones.

    Args:
        path: A file that ``crewai-mcp lock`` wrote.
        results: Each tool's result, by its name with any prefix: a text, a JSON value, a ``ToolResult``, an exception
            to raise, or a sync or async function that gives one. The function gets the arguments by name; or, if its
            one parameter is no argument of the tool, the ``ToolCall``. A call to any other tool fails.
        options: Those of ``MCPToolSet`` that do not say where a server is, such as ``tailor`` or ``approve``.

    Raises:
        MCPConfigError: The file is missing, corrupt or newer, or ``results`` names a tool that it lacks.
    """
    lock = {name: {**record, "capabilities": [], "masked": False} for name, record in read_lock(path).items()}
    names = [record["prefix"] + tool for record in lock.values() for tool in record["tools"]]
    real = {spelling: name for name in names for spelling in spellings(name)} | {name: name for name in names}
    for name in results or {}:
        if name not in real:
            raise MCPConfigError(
                f"results names the tool {name!r}, which is not in the lock file. {suggest(name, names)}"
            )
    entries = {name: {"command": _NO_PROGRAM, "prefix": record["prefix"]} for name, record in lock.items()}
    lifecycle = Lifecycle(replace(read_options(None, None, {**options, "servers": entries}), lock=lock, lazy=True))
    canned = _Canned(lifecycle, {real[name]: result for name, result in (results or {}).items()})
    toolset = FakeToolSet.__new__(FakeToolSet)
    toolset.__setstate__({"client": client_of(Gateway.of_client(lifecycle, canned))})
    toolset.calls = canned.calls
    return toolset


class _Canned:
    """The source at the bottom, in place of the servers."""

    def __init__(self, lifecycle: Lifecycle, results: Mapping[str, Any]) -> None:
        self.calls: list[ToolCall] = []
        self._lifecycle, self._results = lifecycle, results

    def catalog(self) -> Catalog:
        return self._lifecycle.catalog

    async def call(self, request: Request) -> ToolResult:
        call, name = request.public(), request.tool.spec.name
        self.calls.append(call)
        request.attempt.sent = True
        if name not in self._results:
            words = f"The fake has no result for tool {name!r}. Add it to results."
            raise MCPToolExecutionError(words, server=request.tool.spec.server)
        result = self._results[name]
        if callable(result) and not _is_error(result):
            properties = request.tool.schema.shapes.arguments()["properties"]
            bound = partial(result, call) if _takes_call(result, properties) else partial(result, **call.arguments)
            result = await request.caller.invoke(bound)
        if _is_error(result):
            raise result
        return result if isinstance(result, ToolResult) else _as_result(result, request.tool.spec)


def _takes_call(function: Any, properties: Mapping[str, Any]) -> bool:
    parameters = list(inspect.signature(function).parameters.values())
    positional = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return len(parameters) == len(positional) == 1 and positional[0] not in properties


def _is_error(result: object) -> bool:
    return issubclass(result if isinstance(result, type) else type(result), Exception)


def _as_result(value: Any, tool: ToolSpec) -> ToolResult:
    try:
        value = to_jsonable_python(value)
    except ValueError:
        words = f"The fake's result for tool {tool.name!r} is a {type(value).__name__}. Give a text or a JSON value."
        raise MCPConfigError(words) from None
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    structured = value if isinstance(value, dict | list) else None
    if list((tool.output_schema or {}).get("properties") or ()) == ["result"] and not isinstance(value, dict):
        structured = {"result": value}  # as the Python SDK's servers wrap what is no object
    return ToolResult(text, (Content("text", text, raw={"type": "text", "text": text}),), structured)
