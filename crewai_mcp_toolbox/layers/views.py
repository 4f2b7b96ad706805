"""The two halves of ``select``: keeping some of a source's tools, and tailoring them with new names and pins."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from ..core.catalog import Catalog, DerivedTool, Tool, clash, input_error
from ..core.source import Request, Source, Wrapper
from ..helpers.log import alert
from ..helpers.redaction import secrets_in
from ..helpers.text import suggest
from ..schema import snapshot, without_arguments
from ..settings.views import Rule, Selection
from ..values.results import ToolResult


class Selected(Wrapper):
    """Keeps the tools that a selection names. It says nothing of the others, not even in an error."""

    def __init__(self, inner: Source, selection: Selection) -> None:
        super().__init__(inner)
        self._selection = selection

    def derive(self, inner: Catalog, before: Catalog) -> Catalog:
        wanted = self._selection
        included = None if wanted.include is None else inner.matching_any(wanted.include)
        excluded = inner.matching_any(wanted.exclude).union(filter(None, map(inner.tools.get, wanted.without)))
        tools = {
            name: tool
            for name, tool in inner.tools.items()
            if (wanted.servers is None or tool.spec.server in wanted.servers)
            and (tool.is_read_only or not wanted.read_only)
            and (included is None or tool in included)
            and tool not in excluded
        }
        unknown = [name for name in wanted.servers or () if name not in inner.servers]
        if not before.servers and not unknown and all(info.listed for info in inner.servers.values()):
            self._warn(inner, tools)
        return Catalog(
            tools,
            {name: info for name, info in inner.servers.items() if wanted.servers is None or name in wanted.servers},
            {name: why for name, why in inner.absent.items() if name in before.tools or name in before.absent},
            tuple(f"There is no server {name!r}. {suggest(name, inner.servers)}" for name in unknown),
        )

    def _warn(self, inner: Catalog, kept: dict[str, Tool]) -> None:
        wanted = self._selection
        idle = [pattern for pattern in (*(wanted.include or ()), *wanted.exclude) if not inner.matching(pattern)]
        for pattern in idle:
            hint = suggest(pattern, list(inner.tools)[:200])
            alert("The pattern {pattern!r} of select() matches no tool. {hint}", pattern=pattern, hint=hint)
        if wanted.read_only and not kept and not idle:
            alert("select(read_only=True) leaves no tools, as none has readOnlyHint. Select them by name instead")


class _TailoredTool(DerivedTool):
    """A tool with its rules applied. Where two rules differ, the later one wins."""

    def __init__(self, inner: Tool, rules: Sequence[Rule], layer: object) -> None:
        declared = inner.schema.shapes.arguments()["properties"] if any(rule.pin for rule in rules) else {}
        self.pins = {name: value for rule in rules for name, value in rule.pin.items() if name in declared}
        self.timeout = next((rule.timeout for rule in reversed(rules) if rule.timeout), None)
        changes: dict[str, Any] = {k: v for rule in rules for k in ("name", "description") if (v := getattr(rule, k))}
        if self.pins:
            changes["input_schema"] = without_arguments(inner.schema, self.pins)
            if inner.server is not None:  # another tool may quote one before this tool is ever called
                inner.server.redact.learn(secrets_in(self.pins))
        super().__init__(inner, replace(inner.spec, **changes), layer)
        self.pinned = inner.pinned.union(self.pins)


class Tailored(Wrapper):
    """Applies the rules of ``tailor``. They are asked for anew with each catalog, as servers may be added."""

    def __init__(self, inner: Source, rules: Callable[[], Sequence[Rule]]) -> None:
        super().__init__(inner)
        self._rules = rules

    def derive(self, inner: Catalog, before: Catalog) -> Catalog:
        # A server has its rules from before it joins until after it has left.
        if not (rules := [rule for rule in self._rules() if rule.server is None or rule.server in inner.servers]):
            return inner
        applying: dict[Tool, list[Rule]] = {}
        problems, unpinned = list(inner.problems), set[Tool]()
        for rule in rules:
            matched = [tool for tool in inner.matching(rule.pattern) if rule.server in (None, tool.spec.server)]
            for tool in matched:
                applying.setdefault(tool, []).append(rule)
            listed = all(info.listed for name, info in inner.servers.items() if rule.server in (None, name))
            if listed and not matched and not rule.pin and not before.servers:
                alert("The pattern {pattern!r} of tailor matches no tool", pattern=rule.pattern)
            for problem in _idle_pins(rule, matched, inner) if listed and rule.pin else ():
                problems.append(problem)
                unpinned.update(matched)  # these are withheld, and never shown without their pin
        shown = {
            tool: _TailoredTool(tool, applying[tool], self.key) if tool in applying else tool
            for tool in inner.tools.values()
            if tool not in unpinned
        }
        tools, absent, present = dict[str, Tool](), dict(inner.absent), set(map(_identity, shown.values()))
        for tool in shown.values():
            name, holder = tool.spec.name, before.tools.get(tool.spec.name)
            if name in tools:
                problems.append(clash(name, tools[name], tool, "Give each its own name in tailor"))
            if holder is None or _identity(holder) == _identity(tool) or _identity(holder) not in present:
                tools.setdefault(name, tool)  # a name stays with its holder, so that no call changes its target
        for old, tool in shown.items():
            if tool.spec.name != old.spec.name and tool.spec.name in tools:
                absent[old.spec.name] = (old.spec.server, f"is called {tool.spec.name!r} here")
        return Catalog(tools, inner.servers, absent, tuple(problems))

    def call(self, request: Request) -> Awaitable[ToolResult]:
        tool = request.tool
        if tool.layer is self.key and isinstance(tool, _TailoredTool):
            return self._call_tailored(tool, request)
        return self.inner.call(request)

    async def _call_tailored(self, tool: _TailoredTool, request: Request) -> ToolResult:
        if given := [argument for argument in tool.pins if argument in request.arguments]:
            words = f"{given[0]}: it is pinned, and filled in for you. Leave it out"
            raise input_error(tool.spec.name, words, tool.spec.server)
        pins = {}
        for argument, value in tool.pins.items():
            pins.update(await _pinned(argument, value, request))
        if pins:
            request.call.add_secrets(pins)
        return await self.inner.call(
            request.replace(
                tool=tool.inner,
                arguments={**request.arguments, **pins},
                pins={**request.pins, **pins},
                timeout=request.timeout or tool.timeout,
            )
        )


async def _pinned(argument: str, value: Any, request: Request) -> dict[str, Any]:
    if not callable(value):
        return snapshot({argument: value})
    request.call.deadline.pause()
    try:
        return snapshot({argument: await request.caller.invoke(value)})
    except Exception as error:
        request.caller.raise_if_interrupted(error)
        words = f"{argument}: the function that pins it gave no JSON value ({type(error).__name__})"
        raise input_error(request.tool.spec.name, words, request.tool.spec.server) from error
    finally:
        request.call.deadline.resume()


def _identity(tool: Tool) -> tuple[str, str, str]:
    return tool.spec.name, tool.spec.server, tool.listed.name


def _idle_pins(rule: Rule, matched: Sequence[Tool], catalog: Catalog) -> Iterator[str]:
    declared = dict.fromkeys(name for tool in matched for name in tool.schema.shapes.arguments()["properties"])
    for name in rule.pin:
        if name in declared:
            continue
        if any(name in tool.pinned for tool in matched):
            hint = "It is pinned already."
        else:
            hint = suggest(name, declared) if matched else f"No tool matches. {suggest(rule.pattern, catalog.tools)}"
        yield f"The pin {name!r} of tailor[{rule.pattern!r}] fits no tool. {hint}"
