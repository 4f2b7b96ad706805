"""``run_mcp_script``: a model's Python, in which each tool is a function. Its data never pass through the model."""

import asyncio
import builtins
import keyword
import re
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import CancelledError
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..core.call import Call
from ..core.catalog import NO_SERVER, Catalog, Tool, own_tool
from ..core.source import Request, Source, Wrapper, read_inputs
from ..exceptions import MCPConnectionError, MCPTimeoutError, MCPToolError, MCPToolExecutionError
from ..helpers.names import safe_names
from ..helpers.text import cut, encodable, shorten, suggest
from ..process.interpreter import MODULES, HostCall, Interpreter, ScriptError
from ..runtime.dispatch import Caller, is_pause
from ..schema import signatures
from ..schema.values import is_small
from ..values.results import ToolResult
from .checks import checked_arguments
from .for_model import masked

_NAME = "run_mcp_script"
_CODE = {"code": {"type": "string", "description": "The Python script."}}
_HOW = f"""Run a Python script that calls tools, to move, filter or sum data without reading it.
Each tool is an async function with keyword arguments: `result = await tool(name=value)`. It gives the tool's \
structured result, or else its text, and raises RuntimeError if the tool fails. You get what the script prints, and \
its last expression. Nothing is kept between scripts.
There are no files, network or environment variables, no `yield`, and no subclasses of built-in types. \
Of asyncio, use only gather (with no options) and sleep. There is no ast; eval reads a short Python literal. \
Modules: {", ".join(MODULES)}."""
_MOST_OF_SIGNATURES = 12_000  # characters
_MOST_OF_PRINTED = 2000  # characters, in an error
_MOST_WRITES = 20  # that an error lists one by one
_LOOK = 0.05  # seconds between looks at the deadline and the client


class Functions:
    """The tools that a script can reach, under names that Python takes."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._names: tuple[Catalog | None, dict[str, str], dict[str, str]] = (None, {}, {})

    def find(self, function: str) -> Tool:
        """A model may also use the name that its framework shows. Raises NameError."""
        catalog, _, tools = self._current()
        if (tool := catalog.get(tools.get(function, function))) is None:
            raise NameError(f"name {function!r} is not defined. {suggest(function, tools)}")
        return tool

    def signatures(self, tools: Iterable[Tool]) -> str:
        names = self._current()[1]
        return signatures(
            (names[tool.spec.name], tool.schema, tool.output_schema if tool.spec.output_schema else None)
            for tool in tools
            if tool.spec.name in names
        )

    def _current(self) -> tuple[Catalog, dict[str, str], dict[str, str]]:
        catalog, (seen, names, tools) = self.source.catalog(), self._names
        if catalog is not seen:
            names = safe_names(catalog.tools, _identifier)
            tools = {function: name for name, function in names.items()}
            self._names = (catalog, names, tools)
        return catalog, names, tools


class Scripts(Wrapper):
    def __init__(self, inner: Source, functions: Functions) -> None:
        super().__init__(inner)
        self._functions = functions

    def derive(self, inner: Catalog, before: Catalog) -> Catalog:
        script = own_tool(_NAME, self._description(inner), _CODE, ["code"])
        known = before.tools.get(_NAME)
        return inner.with_own([known if known is not None and known.spec == script.spec else script])

    async def call(self, request: Request) -> ToolResult:
        if request.tool.spec.name != _NAME or request.tool.spec.server != NO_SERVER:
            return await self.inner.call(request)
        call = request.call
        code = (await checked_arguments(request.tool, request))["code"]
        script = _Script(code, request, self._functions)
        try:
            output = await request.caller.wait(call.engine.submit(script.run, request.caller.loop))
        except CancelledError:  # its calls are ending too, but the error must say now whether any was sent
            call.attempts += [attempt for write in script.writes.copy() for attempt in write.call.attempts]
            raise
        text = await request.compute(output, masked, call, output)
        return ToolResult(text or "The script ended, and printed nothing.")

    def _description(self, catalog: Catalog) -> str:
        """The model has each listed tool's own description already, so this gives only the types."""
        reachable = self._functions.source.catalog().tools
        listed = [reachable[name] for name in catalog.tools if name in reachable]
        shown, room = [], _MOST_OF_SIGNATURES
        for tool in listed:
            if room > 0 and (room := room - len(self._functions.signatures([tool]))) >= 0:
                shown.append(tool)
        parts = [_HOW, self._functions.signatures(shown)]
        if len(shown) < len(listed):
            parts.append("Your other MCP tools are such functions too, with _ for each sign in their names.")
        if catalog.unlisted:
            parts.append("Each tool that search_mcp_tools finds is such a function. The search gives its signature.")
        return "\n\n".join(filter(None, parts))


@dataclass(eq=False)
class _Write:
    """A call that may change something."""

    call: Call
    text: str
    function: str
    outcome: str = "may have run"


class _Script:
    """One run, on the worker.

    A call starts only while the script waits. So a script that fails never sends the calls that stood behind the
    failed one, and neither does one that forgets to await.
    """

    def __init__(self, code: str, request: Request, functions: Functions) -> None:
        self.writes: list[_Write] = []
        self._request, self._call, self._functions = request, request.call, functions
        self._interpreter = Interpreter(code, self._call.deadline.seconds, functions.find)
        self._running: dict[int, asyncio.Future[Any]] = {}

    async def run(self) -> str:
        try:
            try:
                return await self._to_its_end()
            finally:
                for task in self._running.values():
                    task.cancel()
                await asyncio.gather(self._interpreter.close(), *self._running.values(), return_exceptions=True)
        except ScriptError as error:
            where = f"at line {error.line}" if error.line else f"at or after line {self._interpreter.line}"
            raise MCPToolExecutionError(self._report(f"The script failed {where}: {cut(str(error), 4000)}")) from None
        except MCPTimeoutError as error:
            raise MCPTimeoutError(self._report(str(error))) from None
        except MCPConnectionError as error:
            raise MCPConnectionError(self._report(str(error)), sent=self._call.sent) from None

    async def _to_its_end(self) -> str:
        answers: dict[int, Any] = {}
        while True:
            step = self._interpreter.advance(answers)
            try:
                await self._wait_for_any([step])
            finally:
                step.cancel()
            if (output := step.result()) is not None:
                break
            self._start_calls()
            await self._wait_for_any(self._running.values())
            answers = {number: self._running.pop(number).result() for number in self._finished()}
        for left in self._interpreter.calls.values():
            if left.target is not None:
                raise ScriptError(f"It ended before this call of {left.name} did. Await each call.", left.line)
        return output

    def _finished(self) -> list[int]:
        return [number for number, task in self._running.items() if task.done()]

    async def _wait_for_any(self, futures: Iterable[asyncio.Future[Any]]) -> None:
        deadline, done = self._call.deadline, False
        while True:
            where = f"at or after line {self._interpreter.line}"
            if self._call.is_given_up():
                raise CancelledError
            if self._call.engine.worker.stopping:
                raise MCPConnectionError(f"The script was stopped {where}, since the client was closed.")
            if deadline.remaining() <= 0:
                limit = deadline if deadline.limit is None or deadline.limit.remaining() > 0 else deadline.limit
                raise MCPTimeoutError(
                    f"Timed out: the script did not end within {limit.setting} ({limit.seconds:g} s), and was stopped "
                    f"{where}. Do less in one script, or raise {limit.setting}."
                )
            if done:
                return
            done = bool((await asyncio.wait(futures, timeout=_LOOK, return_when=asyncio.FIRST_COMPLETED))[0])

    def _start_calls(self) -> None:
        """As in a model's turn, a write waits for earlier calls to its server, and a read for earlier writes."""
        busy: set[str] = set()
        written: set[str] = set()
        for number, asked in self._interpreter.calls.items():
            tool: Tool | None = asked.target
            if tool is not None and tool.server is not None and not tool.server.spec.config.parallel_writes:
                server = tool.spec.server
                must_wait = server in (written if tool.is_read_only else busy)
                busy.add(server)
                written.update(() if tool.is_read_only else [server])
                if must_wait:
                    continue
            if number not in self._running:
                work = asyncio.sleep(**asked.arguments) if tool is None else self._answer(asked, tool)
                self._running[number] = asyncio.ensure_future(work)

    async def _answer(self, asked: HostCall, tool: Tool) -> Any:
        """What the function gives, or the exception that it raises."""
        request, write = self._request, None
        child = self._call.child(tool.spec.name, self._call.deadline, drop_nulls=False)
        child.is_in_script = True
        if not tool.is_read_only:
            self.writes.append(write := _Write(child, f"line {asked.line}: {_brief(asked)}", asked.name))
        try:
            caller = request.caller.branch(request.caller.loop, blocks=False)
            result = await child.run(caller, partial(self._send, child, asked))
        except MCPToolError as error:
            if write and isinstance(error, MCPToolExecutionError):
                write.outcome = "ran, and answered with an error"
            return RuntimeError(encodable(str(error)))
        except Exception as error:
            request.caller.check()
            if is_pause(error):
                return self._paused(error)
            return RuntimeError(f"The call failed unexpectedly ({type(error).__name__}). {child.outcome}")
        if write:
            write.outcome = "ran"
        return result.text if result.structured is None else result.structured

    async def _send(self, child: Call, asked: HostCall, caller: Caller) -> ToolResult:
        request, source = self._request, self._functions.source
        read = partial(read_inputs, child.name, asked.arguments, request.headers or None, request.meta or None, None)
        inputs = read() if is_small(asked.arguments) else await caller.compute(read)
        return await child.send(caller, source, source.catalog().find(child.name), inputs)

    def _paused(self, pause: Exception) -> Exception:
        """A framework resumes by running the script again from its start, which would repeat its writes."""
        if not any(write.call.sent for write in self.writes):
            raise pause
        words = "This call must wait for a person, which a script cannot do once it has written. Nothing was sent."
        return RuntimeError(f"{words} Make the call outside a script.")

    def _report(self, what: str) -> str:
        """An error's whole text. Whoever runs the script again must know what not to repeat."""
        writes = [write for write in self.writes if write.call.sent]
        lines = [what, "These calls were sent. Do not repeat those that write:" if writes else "No write was sent."]
        earlier = Counter((write.function, write.outcome) for write in writes[:-_MOST_WRITES])
        lines += [f"- {count} earlier calls of {name} {outcome}" for (name, outcome), count in earlier.items()]
        lines += [f"- {write.text} {write.outcome}" for write in writes[-_MOST_WRITES:]]
        if printed := self._interpreter.printed.rstrip():
            lines += ["The last that it printed:", printed[-_MOST_OF_PRINTED:]]
        report: str = masked(self._call, "\n".join(lines))
        return report


def _identifier(name: str) -> str:
    word = re.sub(r"\W", "_", name, flags=re.ASCII)
    return f"{word}_" if keyword.iskeyword(word) or hasattr(builtins, word) or word in MODULES else word


def _brief(asked: HostCall) -> str:
    """A call with enough of its arguments to tell it from the others."""
    shown = (
        f"{key}={shorten(repr(value), 80) if is_small(value) else '...'}" for key, value in asked.arguments.items()
    )
    return f"{asked.name}({shorten(', '.join(shown), 300)})"
