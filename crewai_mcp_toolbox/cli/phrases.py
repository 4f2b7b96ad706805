"""What a line typed into the shell asks for. Only a line that begins with a tool's exact name is a call."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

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
    line = line.strip()
    if verb := _WORDS.get(" ".join(line.lower().split())):  # a tool of the same name is called with a comma
        return Phrase(verb)
    longest_first = sorted(tools, key=len, reverse=True)
    for name in longest_first:
        if line.startswith(name) and _ARGUMENTS_FOLLOW.match(line, len(name)):
            return Phrase("call", name, line[len(name) :])
    if restart := re.fullmatch(r"restart\s+(\S+)", line, re.IGNORECASE):
        return Phrase("restart", restart[1])
    if "=" not in line:  # else it is a call with a wrong name, whose values are no question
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
