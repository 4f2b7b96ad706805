"""Some of a source's tools, renamed, described anew, or with arguments pinned."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from ..helpers.log import alert
from ..helpers.text import suggest
from ..helpers.threads import ThreadPool
from ..schema import snapshot, without_arguments
from ..settings.views import Rule, Selection, matches
from ..values.results import ToolResult
from .catalog import Catalog, clash
from .source import Request, Source, Wrapper, tool_in
from .tool import DerivedTool, Tool, input_error


class _Tailored(DerivedTool):
    """Of several rules that match, the later one has the last word."""

    def __init__(self, inner: Tool, rules: Sequence[Rule], owner: object) -> None:
        self.owner = owner  # an outer view passes on the tools that it leaves alone
        declared = inner.schema.shapes.arguments()["properties"] if any(rule.pin for rule in rules) else {}
        self.pins = {name: value for rule in rules for name, value in rule.pin.items() if name in declared}
        self.timeout = next((rule.timeout for rule in reversed(rules) if rule.timeout), None)
        changes: dict[str, Any] = {k: v for rule in rules for k in ("name", "description") if (v := getattr(rule, k))}
        if self.pins:
            changes["input_schema"] = without_arguments(inner.schema, self.pins)
        super().__init__(inner, replace(inner.spec, **changes))
        self.pinned = inner.pinned.union(self.pins)


class Selected(Wrapper):
    """Keeps the tools that a selection names. It says nothing of the others, not even in an error."""

    def __init__(self, inner: Source, selection: Selection) -> None:
        super().__init__(inner)
        self._selection = selection

    def derive(self, inner: Catalog, before: Catalog) -> Catalog:
        wanted = self._selection
        tools = {name: tool for name, tool in inner.tools.items() if self._keeps(tool)}
        unknown = [name for name in wanted.servers or () if name not in inner.servers]
        if not before.servers and not unknown and all(info.listed for info in inner.servers.values()):
            self._warn(inner, tools)
        return Catalog(
            tools,
            {name: info for name, info in inner.servers.items() if wanted.servers is None or name in wanted.servers},
            {name: why for name, why in inner.absent.items() if name in before.tools or name in before.absent},
            tuple(f"There is no server {name!r}. {suggest(name, inner.servers)}" for name in unknown),
        )

    def _keeps(self, tool: Tool) -> bool:
        wanted = self._selection
        return (
            (wanted.servers is None or tool.spec.server in wanted.servers)
            and (not wanted.read_only or tool.spec.annotations.get("readOnlyHint") is True)
            and (wanted.include is None or matches(wanted.include, tool.names))
            and not matches(wanted.exclude, tool.names)
            and tool.spec.name not in wanted.without
        )

    def _warn(self, inner: Catalog, kept: dict[str, Tool]) -> None:
        wanted, names = self._selection, [name for tool in inner.tools.values() for name in tool.names]
        idle = [pattern for pattern in (*(wanted.include or ()), *wanted.exclude) if not matches([pattern], names)]
        for pattern in idle:
            alert("The pattern {pattern!r} of select() matches no tool", pattern=pattern, tools=list(inner.tools)[:200])
        if wanted.read_only and not kept and not idle:
            alert("select(read_only=True) leaves no tools, as none has readOnlyHint. Select them by name instead")


class Tailored(Wrapper):
    """Applies the rules of ``tailor``. They are asked for anew with each catalog, as servers may be added."""

    def __init__(self, inner: Source, rules: Callable[[], Sequence[Rule]]) -> None:
        super().__init__(inner)
        self._rules, self._has_rules = rules, False
        self._token = object()
        self._threads = ThreadPool()

    def derive(self, inner: Catalog, before: Catalog) -> Catalog:
        if not (rules := self._rules()):
            return inner
        self._has_rules = True
        shown = {tool: _tailored(tool, rules, self._token) for tool in inner.tools.values()}
        problems, absent = list(inner.problems), dict(inner.absent)
        for rule in rules:
            matched = [tool for tool in shown if _applies(rule, tool)]
            listed = all(info.listed for name, info in inner.servers.items() if rule.server in (None, name))
            if listed and not matched and not rule.pin and not before.servers:
                alert("The pattern {pattern!r} of tailor matches no tool", pattern=rule.pattern)
            for problem in _idle_pins(rule, matched, inner) if listed else ():
                problems.append(problem)
                shown = {tool: each for tool, each in shown.items() if tool not in matched}  # never shown unpinned
        tools: dict[str, Tool] = {}
        for tool in shown.values():
            name, holder = tool.spec.name, before.tools.get(tool.spec.name)
            if name in tools:
                problems.append(clash(name, tools[name], tool, "Give each its own name in tailor"))
            if holder is None or _same_tool(holder, tool) or not any(_same_tool(holder, t) for t in shown.values()):
                tools.setdefault(name, tool)  # a name stays with its holder, so that no call changes its target
        for old, tool in shown.items():
            if tool.spec.name != old.spec.name and tool.spec.name in tools:
                absent[old.spec.name] = (old.spec.server, f"is called {tool.spec.name!r} here")
        return Catalog(tools, inner.servers, absent, tuple(problems))

    def call(self, request: Request) -> Awaitable[ToolResult]:
        tool = tool_in(self, request) if self._has_rules else None
        if isinstance(tool, _Tailored) and tool.owner is self._token:
            return self._call_tailored(tool, request)
        return self.inner.call(request)

    async def _call_tailored(self, tool: _Tailored, request: Request) -> ToolResult:
        name, server = tool.spec.name, tool.spec.server
        if given := [argument for argument in tool.pins if argument in request.arguments]:
            raise input_error(name, f"{given[0]}: it is pinned, and filled in for you. Leave it out", server)
        pins = {}
        for argument, value in tool.pins.items():
            try:
                value = await request.caller.invoke(value, pool=self._threads) if callable(value) else value
                pins.update(snapshot({argument: value}))
            except Exception as error:
                words = f"{argument}: the function that pins it gave no JSON value ({type(error).__name__})"
                raise input_error(name, words, server) from error
        return await self.inner.call(
            request.replace(
                tool=tool.inner.spec,
                arguments={**request.arguments, **pins},
                pins={**request.pins, **pins},
                timeout=request.timeout or tool.timeout,
            )
        )


def _applies(rule: Rule, tool: Tool) -> bool:
    return rule.server in (None, tool.spec.server) and matches([rule.pattern], tool.names)


def _tailored(tool: Tool, rules: Sequence[Rule], owner: object) -> Tool:
    applying = [rule for rule in rules if _applies(rule, tool)]
    return _Tailored(tool, applying, owner) if applying else tool


def _same_tool(one: Tool, other: Tool) -> bool:
    return (one.spec.name, one.spec.server, one.listed.name) == (other.spec.name, other.spec.server, other.listed.name)


def _idle_pins(rule: Rule, matched: Sequence[Tool], catalog: Catalog) -> Iterator[str]:
    if not rule.pin:
        return
    declared = dict.fromkeys(name for tool in matched for name in tool.schema.shapes.arguments()["properties"])
    for name in rule.pin:
        if name not in declared:
            if any(name in tool.pinned for tool in matched):
                hint = "It is pinned already."
            else:
                hint = (
                    suggest(name, declared) if matched else f"No tool matches. {suggest(rule.pattern, catalog.tools)}"
                )
            yield f"The pin {name!r} of tailor[{rule.pattern!r}] fits no tool. {hint}"
