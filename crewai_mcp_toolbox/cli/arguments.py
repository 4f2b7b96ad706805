"""Arguments as a person writes them: ``name=value`` words, a shell line, or JSON."""

import json
import re
import sys
from dataclasses import dataclass, field
from typing import Any

from ..exceptions import MCPToolInputError
from ..schema import Schema, fit
from ..schema.values import exact_json

_NAME = re.compile(r"""\s*([^=,"'\s][^=,]*?)\s*(:?=)\s*""")
_QUOTED = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'""")
_COMMA = re.compile(r"\s*(?:,|$)")
_COMMA_OR_SPACE = re.compile(r"\s*(?:,|$)|\s+(?=[^\s=,]+=)")


@dataclass(repr=False)
class Given:
    texts: dict[str, str] = field(default_factory=dict)  # for the schema to convert
    exact: dict[str, Any] = field(default_factory=dict)

    def add(self, name: str, value: str, *, exact: bool) -> None:
        if name in self.texts or name in self.exact:
            raise _refusal(f"{name!r} is given twice. For several values write a JSON array, such as [1, 2]")
        if exact:
            self.exact[name] = _decode(value, f"The value after {name}:=")
        else:
            self.texts[name] = value

    def converted(self, schema: Schema) -> dict[str, Any]:
        """Text is decoded only where the schema refuses it as text."""
        fitted, _ = fit(schema, {**self.exact, **self.texts}, drop_nulls=False)
        arguments = {**self.exact, **{name: fitted.get(name, text) for name, text in self.texts.items()}}
        for name, node in schema.shapes.arguments()["properties"].items():
            if self.texts.get(name) == "null" and not schema.accepts("null", node) and schema.accepts(None, node):
                arguments[name] = None
        return arguments


def from_words(words: list[str], json_text: str | None) -> Given:
    if "-" in words and json_text is not None:
        raise _refusal("Give either --args or -, not both")
    given = Given()
    if "-" in words or json_text == "-":
        given.exact = _object(sys.stdin.buffer.read(), "The input")
    elif json_text is not None:
        given.exact = _object(json_text, "--args")
    for number, word in enumerate(words, 1):
        name, equals, value = word.partition("=")
        if equals and name.removesuffix(":"):
            given.add(name.removesuffix(":"), value, exact=name.endswith(":"))
        elif word != "-":
            raise _refusal(f"Argument {number} is not name=value. Put quotes around a value that holds spaces")
    return given


def from_line(line: str) -> Given:
    """What follows a tool's name: ``, a=1, b=2``, or ``a=1 b=2``, or one JSON object."""
    line = line.strip()
    separator = _COMMA if line.startswith(",") else _COMMA_OR_SPACE
    line = line.removeprefix(",").lstrip()
    if line.startswith("{"):
        return Given(exact=_object(line, "The arguments' text"))
    given, at = Given(), 0
    while at < len(line):
        if not (named := _NAME.match(line, at)):
            number = len(given.texts) + len(given.exact) + 1
            raise _refusal(f"Argument {number} is not name=value. Put quotes around a value that holds commas")
        name, exact, start = named[1], named[2] == ":=", named.end()
        if separator is _COMMA_OR_SPACE and line[start - 1].isspace() and separator.match(line, start - 1):
            start -= 1  # in `a= b=2`, a is empty
        end = _end_of_value(line, start, name, separator)
        if not (following := separator.match(line, end)):
            raise _refusal(f"Expected a comma after the value of {name!r}. Put quotes around the whole value")
        value = line[start:end]
        given.add(name, value if exact else _unquoted(value), exact=exact)
        at = following.end()
    return given


def _end_of_value(line: str, start: int, name: str, separator: re.Pattern[str]) -> int:
    if line.startswith(("'", '"'), start):
        if not (quoted := _QUOTED.match(line, start)):
            raise _refusal(f"The quote around the value of {name!r} is never closed. Close it")
        return quoted.end()
    if line.startswith(("{", "["), start):
        try:
            start = json.JSONDecoder().raw_decode(line, start)[1]
        except (ValueError, RecursionError):
            raise _refusal(f"The value of {name!r} is not valid JSON. Fix it, or put it in quotes as text") from None
    found = separator.search(line, start)
    return found.start() if found else len(line)


def _unquoted(value: str) -> str:
    """Double quotes read JSON's escapes. Single quotes keep every backslash but one before a quote."""
    if not value.startswith(("'", '"')):
        return value
    try:
        return str(json.loads(value, strict=False))
    except ValueError:
        return value[1:-1].replace(f"\\{value[0]}", value[0])


def _object(text: str | bytes, what: str) -> dict[str, Any]:
    if not isinstance(value := _decode(text, what), dict):
        raise _refusal(f'{what} must be a JSON object, such as {{"a": 1}}')
    return value


def _decode(text: str | bytes, what: str) -> Any:
    try:
        return exact_json(text)
    except ValueError as error:
        advice = ". Keys and text need double quotes" if isinstance(error, json.JSONDecodeError) else ""
        raise _refusal(f"{what} is not valid JSON ({error}){advice}") from None


def _refusal(words: str) -> MCPToolInputError:
    return MCPToolInputError(f"{words}. Nothing was sent.")
