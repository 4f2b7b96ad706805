"""What the commands and the shell do with a client, and how each answer is laid out."""

import inspect
import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from ..client import MCPClient
from ..exceptions import MCPConfigError, MCPProcessError, MCPToolInputError, MCPToolNotFoundError
from ..helpers.text import shorten, suggest
from ..helpers.threads import spawn
from ..schema import Parameter, Schema, parameters
from ..schema.wording import as_json
from ..settings import Setup
from ..values.results import Resource, ResourceResult, ResourceTemplate, ToolResult, ToolSpec
from .arguments import Given
from .output import count, save
from .servers import Servers

_SENTENCE_END = re.compile(r"(?<=\w\w[.!?])\s+(?=[A-Z])|\n\n")
_MOST_NESTING = 3
_MOST_OBJECTS = 40  # `args` opens no more than these, since objects that refer to each other multiply.


@contextmanager
def connected(servers: Servers, setup: Setup, tool: str | None = None) -> Iterator["Actions"]:
    """If ``tool`` is missing and a server is down, that server is reported as the cause."""
    with ExitStack() as stack:
        with servers.output.waiting(f"Starting {', '.join(spec.name for spec in setup.servers)}"):
            client = stack.enter_context(servers.started(setup))
        for name, why in _down(client).items():
            if tool is not None and tool not in (each.name for each in client.list_tools()):
                raise MCPProcessError(f"Server {name!r} may have {shorten(tool)!r}, but is down. {why}", server=name)
            servers.output.note(f"Server {name!r} did not start; `crewai-mcp doctor` says why.", "yellow")
        yield Actions(client, servers, several=len(setup.servers) > 1)


class Actions:
    def __init__(self, client: MCPClient, servers: Servers, *, several: bool) -> None:
        self.client = client
        self._output = servers.output
        self._questions = servers.questions
        self._several = several

    def list_tools(self) -> None:
        self._show_tools(self.client.list_tools(), "tools")

    def search(self, words: str, limit: int) -> None:
        self._show_tools(self.client.search_tools(words, limit), "tools that match")

    def show_arguments(self, name: str) -> None:
        tool = self._tool(name)
        schema = Schema(tool.input_schema)
        if self._output.as_json:
            listed = [
                {"name": each.name, "type": each.type, "required": each.required, "description": each.description}
                | ({"default": each.default[0]} if each.default else {})
                for each in parameters(schema)
            ]
            return self._output.json({**vars(tool), "parameters": listed})
        self._output.line(tool.name, "bold")
        if tool.description:
            self._output.line(inspect.cleandoc(tool.description))
        self._output.line()
        rows = [
            (path, each.type, "yes" if each.required else "no", "".join(map(as_json, each.default)), each.description)
            for path, each in _nested_parameters(schema, itertools.count())
        ]
        if rows:
            self._output.table(("Parameter", "Type", "Required", "Default", "Description"), rows)
        else:
            self._output.line("It declares no parameters.")

    def call(self, name: str, given: Given, target: Path | None = None) -> None:
        schema = Schema(self._tool(name).input_schema)
        arguments = given.converted(schema)
        known = schema.shapes.arguments()["properties"]
        if known and not schema.errors(arguments):  # most servers pass over a misspelt name in silence
            for key in (key for key in arguments if key not in known):
                self._output.note(f"{name} declares no {key!r}; it is sent anyway. {suggest(key, known)}", "yellow")
        with self._output.waiting(name) as on_progress:
            result = self._questions.during(partial(self.client.submit, name, arguments, on_progress=on_progress))
        self._show(result, target)

    def list_resources(self, server: str | None) -> None:
        resources = self.client.list_resources(server=server)
        templates = self.client.list_resource_templates(server=server)

        def row(uri: str, each: Resource | ResourceTemplate) -> tuple[str, ...]:
            return uri, self._owner(each.server), each.name, each.mime_type or "", _summary(each.description)

        rows = [row(each.uri, each) for each in resources] + [row(each.uri_template, each) for each in templates]
        listed = {"resources": resources, "templates": templates}
        self._listing(listed, "resources", ("URI", "Server", "Name", "Type", "Description"), rows)

    def read(self, uri: str, server: str | None, target: Path | None) -> None:
        with self._output.waiting("Reading"):
            result = self._questions.during(lambda: spawn(partial(self.client.read_resource, uri, server=server)))
        self._show(result, target)

    def list_prompts(self, server: str | None) -> None:
        prompts = self.client.list_prompts(server=server)
        rows = [
            (
                prompt.name,
                self._owner(prompt.server),
                ", ".join(_marked(each.name, each.required) for each in prompt.arguments),
                _summary(prompt.description),
            )
            for prompt in prompts
        ]
        self._listing(prompts, "prompts", ("Prompt", "Server", "Arguments", "Description"), rows)

    def prompt(self, name: str, given: Given, server: str | None) -> None:
        prompts = {prompt.name: prompt for prompt in self.client.list_prompts(server=server)}
        if name not in prompts:
            raise MCPToolNotFoundError(f"There is no prompt {shorten(name)!r}. {suggest(name, prompts)}")
        arguments = {**given.exact, **given.texts}
        if missing := [each.name for each in prompts[name].arguments if each.required and each.name not in arguments]:
            raise MCPToolInputError(f"Prompt {name!r} needs {' '.join(f'{key}=VALUE' for key in missing)}.")
        with self._output.waiting(name):
            get = partial(self.client.get_prompt, name, arguments, server=server)
            result = self._questions.during(lambda: spawn(get))
        if self._output.as_json:
            self._output.json(result)
        else:
            self._output.result(result.text)

    def status(self) -> None:
        statuses = self.client.status()
        rows = [
            (
                each.name,
                str(each.state),
                str(each.pid or ""),
                "" if each.uptime is None else f"{each.uptime:.0f} s",
                str(each.calls),
                str(each.failed_calls),
                str(each.respawns),
                f"{each.memory_bytes / 2**20:.0f} MiB" if each.memory_bytes else "",
            )
            for each in statuses
        ]
        headings = ("Server", "State", "PID", "Up", "Calls", "Failed", "Respawns", "Memory")
        self._listing(statuses, "servers", headings, rows)
        for each in statuses:
            if each.last_error and not self._output.as_json:
                self._output.line(f"Last error of {each.name}: {each.last_error}", "dim")

    def restart(self, server: str | None) -> None:
        with self._output.waiting("Restarting"):
            self.client.restart(server)
        self.status()

    def _tool(self, name: str) -> ToolSpec:
        gateway = self.client.__gateway__()
        return gateway.block(gateway.settled_catalog).find(name).spec

    def _show_tools(self, tools: list[ToolSpec], what: str) -> None:
        rows = [(tool.name, _signature(tool), _summary(tool.description)) for tool in tools]
        self._listing(tools, what, ("Tool", "Parameters", "Description"), rows)

    def _owner(self, server: str) -> str:
        return server if self._several else ""

    def _listing(self, value: object, what: str, headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
        if self._output.as_json:
            self._output.json(value)
        elif rows:
            self._output.table(headings, rows)
        else:
            self._output.note(f"There are no {what}.")

    def _show(self, result: ToolResult | ResourceResult, target: Path | None) -> None:
        """What is saved to ``target`` is not printed too."""
        has_binary = any(block.data is not None for block in result.content)
        if target is None:
            self._print(result)
            if has_binary and not self._output.as_json:
                self._output.note("Binary content is saved by `call` and `read` with --output PATH.")
            return
        try:
            saved = dict(save(result, target))
        except MCPConfigError:
            self._print(result)  # The call has run, so its result must not be lost.
            raise
        for path, size in saved.items():
            self._output.note(f"Saved {count(size, 'byte')} to {path}")
        unsaved = "\n".join(block.text for block in result.content if has_binary and block.data is None and block.text)
        if self._output.as_json:
            self._output.json({"files": list(map(str, saved)), "text": unsaved})
        elif unsaved:
            self._output.result(unsaved)

    def _print(self, result: ToolResult | ResourceResult) -> None:
        if self._output.as_json:
            return self._output.json(result)
        texts = [block.text or "" for block in result.content]
        for text in texts if texts and all(texts) and "\n".join(texts) == result.text else [result.text]:
            self._output.result(text)  # Each block may be JSON of its own.


def _down(client: MCPClient) -> dict[str, str]:
    """The servers that have not been up, and why."""
    gateway = client.__gateway__()
    servers = gateway.block(gateway.catalog).servers
    return {each.name: each.last_error or "" for each in client.status() if not servers[each.name].listed}


def _marked(name: str, required: bool) -> str:
    return name if required else f"[{name}]"


def _signature(tool: ToolSpec) -> str:
    return shorten(", ".join(_marked(each.name, each.required) for each in parameters(Schema(tool.input_schema))))


def _summary(description: str) -> str:
    """The first sentence."""
    return shorten(" ".join(_SENTENCE_END.split(description.strip(), maxsplit=1)[0].split()))


def _nested_parameters(
    schema: Schema, opened: Iterator[int], prefix: str = "", depth: int = 1
) -> Iterator[tuple[str, Parameter]]:
    """Each parameter, followed by the keys of its object or of its array's objects."""
    nodes = schema.shapes.arguments()["properties"]
    for parameter in parameters(schema):
        path = prefix + parameter.name
        yield path, parameter
        for shape in schema.shapes.of(nodes[parameter.name]) if depth < _MOST_NESTING else ():
            is_array = shape.get("type") == "array"
            inner = shape.get("items", True) if is_array else shape
            if any(each.get("properties") for each in schema.shapes.of(inner)) and next(opened) < _MOST_OBJECTS:
                part = Schema({**inner, "$defs": schema.root.get("$defs", {})})
                yield from _nested_parameters(part, opened, f"{path}{'[]' if is_array else ''}.", depth + 1)
