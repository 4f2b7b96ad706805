"""``crewai-mcp shell``: one set of servers, and many commands."""

import difflib
import io
import re
import sys
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal

from ..exceptions import MCPToolError
from ..schema import Schema, parameters
from ..values.events import Event, ServerGaveUp, ServerLost, ServerRespawned, ToolsChanged
from ..values.results import ToolSpec
from .actions import Actions, connected
from .arguments import from_line
from .options import Common
from .output import Output, count
from .servers import Servers

_PROMPT = "mcp> "
_HELP = """\
  list tools          show the tools
  args <tool>         show a tool's parameters
  <tool>, a=1, b=2    call a tool; quotes and JSON values may hold commas
  status, restart     see the server's state, or replace it
  help, exit          Tab completes, Up recalls, Ctrl-C cancels a call"""
_COMMANDS = ("list tools", "args ", "status", "restart", "help", "exit")

Verb = Literal["call", "args", "list", "status", "restart", "help", "exit", "unknown"]

_WORDS: dict[str, Verb] = {
    "list": "list",
    "list tools": "list",
    "tools": "list",
    "status": "status",
    "restart": "restart",
    "help": "help",
    "?": "help",
    "exit": "exit",
    "quit": "exit",
}
_ARGUMENTS_FOLLOW = re.compile(r"\s*(,|$)|\s+(\{|[^\s=,]+\s*=)")
_ABOUT_A_TOOL = re.compile(
    r"(?<![\w-])(args?|arguments?|params?|parameters?|schema|describe|help|how (do i|to)|what does|about)(?![\w-])",
    re.IGNORECASE,
)
_ARGS_COMMAND = re.compile(r"(?:args|arguments|params|parameters)\s+(?:(?:for|of)\s+)?(\S+?)\??", re.IGNORECASE)
_ABOUT_THE_TOOLS = re.compile(
    r"\b(what|which|list|show|available|all|any)\b.*\btools\b|\btools\b.*\bavailable\b|^what can you do", re.IGNORECASE
)


@dataclass(frozen=True)
class Phrase:
    verb: Verb
    name: str | None = None
    rest: str = field(default="", repr=False)


def understand(line: str, tools: Collection[str]) -> Phrase:
    """What a typed line asks for. Only a line that begins with a tool's exact name is a call."""
    line = line.strip()
    if verb := _WORDS.get(" ".join(line.lower().split())):  # A tool of this name is called with a comma.
        return Phrase(verb)
    longest_first = sorted(tools, key=len, reverse=True)
    for name in longest_first:
        if line.startswith(name) and _ARGUMENTS_FOLLOW.match(line, len(name)):
            return Phrase("call", name, line[len(name) :])
    if restart := re.fullmatch(r"restart\s+(\S+)", line, re.IGNORECASE):
        return Phrase("restart", restart[1])
    if "=" not in line:  # With "=" it is a call of a misspelt tool, whose values must not be read as a question.
        command = _ARGS_COMMAND.fullmatch(line)
        if command and command[1] in tools:
            return Phrase("args", command[1])
        if _ABOUT_A_TOOL.search(line) and (meant := _mentioned(_ABOUT_A_TOOL.sub(" ", line, count=1), longest_first)):
            return Phrase("args", meant)
        if command:
            return Phrase("args", command[1])
        if _ABOUT_THE_TOOLS.search(line):
            return Phrase("list")
    return Phrase("unknown", re.split(r"[\s,=(]", line, maxsplit=1)[0])


def _mentioned(line: str, longest_first: list[str]) -> str | None:
    """The longest name that stands in the line as a whole word. Case only breaks a tie."""
    found = [name for name in longest_first if re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", line, re.IGNORECASE)]
    return max(found, key=lambda name: (len(name), name in line), default=None)


def _completions(before: str, word: str, tools: Sequence[ToolSpec]) -> list[str]:
    """What ``word`` could become, after the text ``before`` it."""
    by_name = {tool.name: tool for tool in tools}
    phrase = understand(before, by_name)
    if not before.strip():
        options = [*_COMMANDS, *by_name]
    elif phrase.verb == "call" and phrase.name:
        names = [each.name for each in parameters(Schema(by_name[phrase.name].input_schema))]
        options = [f"{name}=" for name in names if not re.search(rf"[\s,]{re.escape(name)}:?=", phrase.rest)]
    elif phrase.verb == "list":
        options = ["tools"]
    elif phrase.verb == "restart":
        options = list({tool.server for tool in tools})
    else:
        options = list(by_name)
    # readline prints these itself, so a name that holds an escape is not offered.
    return sorted(option for option in options if option.startswith(word) and option.isprintable())


def _enable_editing(tools: Callable[[], Sequence[ToolSpec]]) -> None:
    """Line editing and Tab. The history stays in memory, since a line may hold a secret."""
    try:
        import readline
    except ImportError:  # Windows, whose console edits lines and keeps history itself
        return
    matches: list[str] = []

    def complete(word: str, index: int) -> str | None:
        if index == 0:
            matches[:] = _completions(readline.get_line_buffer()[: readline.get_begidx()], word, tools())
        return matches[index] if index < len(matches) else None

    readline.set_completer(complete)
    readline.set_completer_delims(" ,")
    readline.parse_and_bind("bind ^I rl_complete" if "libedit" in (readline.__doc__ or "") else "tab: complete")


class Shell:
    def __init__(self, common: Common) -> None:
        self._output = Output(common.as_json, json_indent=None)
        self._notices: deque[str] = deque(maxlen=20)
        self._servers = Servers(common, self._output, self._on_event, attended=True)
        self._setup = self._servers.setup()
        self._typed = sys.stdin.isatty()

    def run(self) -> int:
        """From a pipe, the exit code is that of the first line that failed."""
        if isinstance(sys.stdin, io.TextIOWrapper):
            sys.stdin.reconfigure(errors="replace")
        with connected(self._servers, self._setup) as actions:
            self._greet(actions)
            failure = 0
            while True:
                try:
                    code = self._next(actions)
                    failure = failure or code
                except EOFError:
                    return 0 if self._typed else failure
                except KeyboardInterrupt:
                    if not self._typed:
                        raise
                    self._output.note("\nCancelled. Type exit, or press Ctrl-D, to leave.")

    def _greet(self, actions: Actions) -> None:
        if self._typed:
            _enable_editing(actions.client.list_tools)
        if self._typed or not self._output.as_json:
            names = ", ".join(spec.name for spec in self._setup.servers)
            self._output.note(f"Connected to {names}: {count(len(actions.client.list_tools()), 'tool')}.", "bold")
            self._output.note(_HELP, "")

    def _next(self, actions: Actions) -> int:
        self._show_notices()
        line = self._read().strip()
        self._show_notices()
        if not line or line.startswith("#"):
            return 0
        try:
            tools = [tool.name for tool in actions.client.list_tools()]
            return self._do(actions, understand(line, tools), tools)
        except MCPToolError as error:
            return self._output.error(error)

    def _read(self) -> str:
        if not self._typed:
            return input()
        print(file=sys.stderr)  # sets each answer apart from the next command
        try:
            if sys.stdout.isatty():
                return input(_PROMPT)
            print(_PROMPT, end="", file=sys.stderr, flush=True)  # stdout is for results
            return input()
        except EOFError:
            print(file=sys.stderr)
            raise

    def _do(self, actions: Actions, phrase: Phrase, tools: list[str]) -> int:
        match phrase:
            case Phrase("call", str(name), rest):
                actions.call(name, from_line(rest))
            case Phrase("args", str(name)):
                actions.show_arguments(name)
            case Phrase("list"):
                actions.list_tools()
            case Phrase("status"):
                actions.status()
            case Phrase("restart", server):
                actions.restart(server)
            case Phrase("exit"):
                raise EOFError
            case Phrase("help"):
                self._output.note(_HELP, "")
            case _:
                near = difflib.get_close_matches(phrase.name or "", tools, n=1)
                hint = f" Did you mean `{near[0]}, ...`?" if near else ""
                code = self._output.error(MCPToolError(f"That is not a command or a call, so nothing was run.{hint}"))
                if not self._output.as_json:
                    self._output.note(_HELP, "")
                return code
        return 0

    def _on_event(self, event: Event) -> None:
        """Kept for later, since printing now would break into the line being typed."""
        match event:
            case ServerLost():
                self._notices.append(f"{event.server} was lost ({event.reason}).")
            case ServerRespawned():
                self._notices.append(f"{event.server} is up again.")
            case ServerGaveUp():
                self._notices.append(f"{event.server} is down. Type `restart` to try again.")
            case ToolsChanged():
                self._notices.append(f"The tools of {event.server} have changed.")

    def _show_notices(self) -> None:
        while self._notices:
            self._output.note(self._notices.popleft(), "yellow")
