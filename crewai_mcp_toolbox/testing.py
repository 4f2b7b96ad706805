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
from .helpers.text import shorten, suggest
from .schema import Schema
from .settings import Setup, read_options
from .settings.config_file import ConfigFile
from .settings.lock_file import Lock, read_lock
from .settings.views import matches
from .toolset import MCPToolSet
from .values.events import ToolCall
from .values.results import Content, ToolResult

__all__ = ["fake"]

_NO_PROGRAM = "'(a fake has no server)'"


class FakeToolSet(MCPToolSet):
    """What ``fake`` gives. ``calls`` lists each ``ToolCall`` that would have been sent, in order."""

    calls: list[ToolCall]


def fake(
    path: str | os.PathLike[str],
    results: Mapping[str, Any] | None = None,
    *,
    config_file: str | os.PathLike[str] | None = None,
    inputs: Mapping[str, str] | None = None,
    **options: Any,
) -> FakeToolSet:
    """An ``MCPToolSet`` that starts no process. Schemas, validation, views, middleware and approval are the real ones.

    Args:
        path: A file that ``crewai-mcp lock`` wrote.
        results: Each tool's result, by its name with any prefix: a text, a JSON value, a ``ToolResult``, an exception
            to raise, or a sync or async function that gives one. The function gets the arguments by name; or, if its
            one parameter is no argument of the tool, the ``ToolCall``. A call to any other tool fails.
        config_file: The file whose ``tailor``, filters and other rules on tools apply. Its servers are not read.
        inputs: Values for the ``${input:...}`` in its pins.
        options: Those of ``MCPToolSet`` that do not say where a server is, such as ``tailor`` or ``approve``.

    Raises:
        MCPConfigError: A file cannot be read, ``results`` names a tool that the lock file lacks, or a result does not
            fit its tool's output schema.
    """
    lock = {name: {**record, "capabilities": [], "masked": False} for name, record in read_lock(path).items()}
    if config_file is None:
        entries = {name: {"command": _NO_PROGRAM, "prefix": record["prefix"]} for name, record in lock.items()}
        setup = read_options(None, None, {**options, "servers": entries})
    else:
        file = ConfigFile(config_file, inputs)
        if missing := [name for name in file.entries if name not in lock]:
            raise MCPConfigError(f"Server {missing[0]!r} is not in the lock file. Run `crewai-mcp lock` again.")
        file.replace_servers(_NO_PROGRAM)
        setup = file.setup(options)
    setup = replace(setup, lock=lock, lazy=True)
    lifecycle = Lifecycle(setup)
    canned = _Canned(lifecycle, _by_real_name(results or {}, setup, lock))
    toolset = FakeToolSet.__new__(FakeToolSet)
    toolset.__setstate__({"client": client_of(Gateway.of_client(lifecycle, canned))})
    toolset.calls = canned.calls
    return toolset


def _by_real_name(results: Mapping[str, Any], setup: Setup, lock: Lock) -> dict[str, Any]:
    """A result may also go by the name that ``tailor`` gives its tool.

    Values are checked now, since in a crew the error of a call would only be shown to the model.
    """
    schemas: dict[str, Schema | None] = {}
    renamed = {}
    for spec in setup.servers:
        for own_name, tool in lock[spec.name]["tools"].items():
            name = spec.prefix + own_name
            schemas[name] = Schema(tool["outputSchema"]) if "outputSchema" in tool else None
            for rule in setup.rules():
                if rule.name and rule.server in (None, spec.name) and matches([rule.pattern], (name, own_name)):
                    renamed[rule.name] = name
    known = renamed | {name: name for name in schemas}
    real = {spelling: name for each, name in known.items() for spelling in spellings(each)} | known
    for name, result in results.items():
        if name not in real:
            words = f"results names the tool {name!r}, which is not in the lock file."
            raise MCPConfigError(f"{words} {suggest(name, known)}")
        if isinstance(result, str | int | float | dict | list | ToolResult | None):
            _as_result(result, name, schemas[real[name]])
    return {real[name]: result for name, result in results.items()}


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
        return _as_result(result, name, None if request.tool.spec.output_schema is None else request.tool.output_schema)


def _takes_call(function: Any, properties: Mapping[str, Any]) -> bool:
    parameters = list(inspect.signature(function).parameters.values())
    positional = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return len(parameters) == len(positional) == 1 and positional[0] not in properties


def _is_error(result: object) -> bool:
    return issubclass(result if isinstance(result, type) else type(result), Exception)


def _as_result(value: Any, tool: str, schema: Schema | None) -> ToolResult:
    if isinstance(value, ToolResult):
        if value.structured is not None:
            _check(value.structured, tool, schema)
        return value
    try:
        value = to_jsonable_python(value)
    except ValueError:
        words = f"The fake's result for tool {tool!r} is a {type(value).__name__}. Give a text or a JSON value."
        raise MCPConfigError(words) from None
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    structured = _structured(value, schema)
    _check(value if structured is None else structured, tool, schema)
    return ToolResult(text, (Content("text", text, raw={"type": "text", "text": text}),), structured)


def _structured(value: Any, schema: Schema | None) -> Any:
    """Servers wrap a plain value in an object of one key, which the Python SDK calls "result"."""
    keys = list(schema.shapes.arguments()["properties"]) if schema else []
    if len(keys) == 1 and (not isinstance(value, dict) or (keys == ["result"] and "result" not in value)):
        return {keys[0]: value}
    return value if isinstance(value, dict | list) else None


def _check(structured: Any, tool: str, schema: Schema | None) -> None:
    if schema and (errors := schema.errors(structured)):
        faults = "; ".join(f"{error.json_path}: {shorten(error.message)}" for error in errors)
        words = f"The fake's result for tool {tool!r} does not fit its output schema ({faults})."
        raise MCPConfigError(f"{words} Give a value that the real server could return.")
