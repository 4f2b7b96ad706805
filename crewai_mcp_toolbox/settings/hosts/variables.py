"""Fills in the variables of an entry, in its host's syntax."""

import io
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any

from dotenv.parser import parse_stream

from ...exceptions import MCPConfigError
from ...helpers.log import alert
from ..documents import errors_in, read_text

Inputs = Mapping[str, str] | Callable[[str, Mapping[str, Any]], str] | None
"""The values of ``${input:...}`` by id, or a function that is given an id and the file's definition of it."""

# A syntax is a pattern whose named groups say what it has found.
_BRACED = r"\$\{(?P<expression>(?:[^{}]|\$\{[^{}]*\})*)\}"
BRACED = re.compile(_BRACED)
BRACED_OR_BARE = re.compile(rf"{_BRACED}|\$(?P<bare>[A-Za-z_][A-Za-z0-9_]*)")
BRACED_OR_FILE = re.compile(rf"\$\{{file:(?P<file>[^{{}}]+)\}}|{_BRACED}")
ENV_OR_FILE = re.compile(r"\{env:(?P<optional>[^{}]+)\}|\{file:(?P<file>[^{}]+)\}")
NO_VARIABLES = re.compile(r"(?!)")

OF_AN_EDITOR = re.compile(
    r"file((Base|Dir|Ext)name\w*|WorkspaceFolder\w*)?|relativeFile\w*|(line|column)Number|selectedText|execPath"
    r"|(command|config|workspaceFolder|extensionInstallFolder):.*"
)
_LOOKS_BARE = re.compile(r"(\w+ )?\$[A-Z][A-Z0-9_]+")
_BROKEN_PATH = re.compile(r"[A-Za-z]:([\\/].*)?[\b\f\n\r\t]")  # "C:\new" is valid JSON, with a line break in it.


class Answers:
    """A file's inputs. Each is asked for once, and only if an entry that is read uses it."""

    def __init__(self, inputs: Inputs, definitions: object) -> None:
        if not (inputs is None or callable(inputs) or isinstance(inputs, Mapping)):
            raise MCPConfigError(f"inputs must be a dict of ids and values, not {type(inputs).__name__}.")
        self._ask = inputs if callable(inputs) else None
        self._values: dict[str, object] = dict(inputs) if isinstance(inputs, Mapping) else {}
        listed = definitions if isinstance(definitions, list) else []
        self._definitions = {str(each.get("id")): each for each in listed if isinstance(each, dict)}

    def get(self, name: str, key: str) -> str:
        definition = self._definitions.get(name, {})
        if self._values.get(name) is None:
            self._values[name] = self._ask(name, definition) if self._ask else definition.get("default")
        value = self._values[name]
        if value is None:
            raise MCPConfigError(f"{key} uses ${{input:{name}}}, which has no value. Pass inputs={{{name!r}: ...}}.")
        if not isinstance(value, str | int | float | Decimal | os.PathLike):
            raise MCPConfigError(f"the input {name!r} must be a string, not {type(value).__name__}.")
        return str(value).lower() if isinstance(value, bool) else str(value)


@dataclass
class Variables:
    """The variables of one entry. What a variable holds is never expanded again."""

    server: str
    syntax: re.Pattern[str]
    folder: Path  # Where the file lies.
    project: Path
    answers: Answers
    is_remote: bool  # Whether the values may leave this machine.
    hosts_own: Callable[[str, str, "Variables"], str | None]  # What a ${...} means to the host, where that differs.
    values: dict[str, str] = field(default_factory=lambda: dict(os.environ), repr=False)

    def load(self, given: object) -> dict[str, str]:
        """An envFile's variables, which the entry's ``${...}`` can use too."""
        if not isinstance(given, str):
            raise MCPConfigError("envFile must be the path of one file.")
        with errors_in("envFile"):
            bindings = list(parse_stream(io.StringIO(read_text(Path(self.path(given, "envFile"))))))
            if bad := [each.original.line for each in bindings if each.error]:
                raise MCPConfigError(f"line {bad[0]} is not NAME=value. Check its quotes.")
        values = {each.key: each.value for each in bindings if each.key and each.value is not None}
        self.values.update(values)
        return values

    def path(self, value: Any, key: str) -> Any:
        """Expanded, and taken from the project if it is relative."""
        value = self.expand(value, key)
        return os.path.join(self.project, value) if isinstance(value, str) else value

    def expand(self, value: Any, key: str) -> Any:
        """Fill in every string within the value. ``key`` says where it stands, for errors."""
        if isinstance(value, dict):
            return {name: self.expand(item, f"{key}.{name}") for name, item in value.items()}
        if isinstance(value, list):
            return [self.expand(item, f"{key}[{index}]") for index, item in enumerate(value)]
        if not isinstance(value, str):
            return str(value) if isinstance(value, Decimal) else value
        if _BROKEN_PATH.match(value):
            raise MCPConfigError(f"{key} is a path with a single backslash, as in \\n or \\t. Double it, or use /.")
        if is_sent_whole(key) and _LOOKS_BARE.fullmatch(value) and not self.syntax.search(value):
            words = "Server {server!r} gets {key} as it is written: a bare $NAME is no variable in this host's files"
            alert(f"{words}. See the forms in docs/config-file.md", server=self.server, key=key)
        if value == "~" or value.startswith(("~/", "~\\")):
            value = os.path.expanduser("~") + value[1:]
        return self.syntax.sub(lambda found: self._fill(found, key), value)

    def or_empty(self, name: str, key: str) -> str:
        if name not in self.values:
            alert("A variable in {key} of server {server!r} is not set, and is left empty", server=self.server, key=key)
        return self.values.get(name, "")

    def predefined(self) -> dict[str, str]:
        """VS Code's, which many other hosts have taken over."""
        return {
            **dict.fromkeys(("workspaceFolder", "workspaceRoot", "cwd"), str(self.project)),
            **dict.fromkeys(("workspaceFolderBasename", "workspaceRootFolderName"), self.project.name),
            **dict.fromkeys(("pathSeparator", "/"), os.sep),
            "userHome": os.path.expanduser("~"),
        }

    def _fill(self, found: re.Match[str], key: str) -> str:
        kind, name = next((kind, name) for kind, name in found.groupdict().items() if name is not None)
        if kind == "expression":
            return self._expression(name, key)
        if kind == "file":
            with errors_in(key):
                return read_text(self.folder / os.path.expanduser(name)).strip()
        if kind == "bare" and name not in self.values and not is_sent_whole(key):
            return found[0]  # It may be a shell's own variable, as in the script of `sh -c`.
        return self.or_empty(name, key)

    def _expression(self, expression: str, key: str) -> str:
        if (value := self.hosts_own(expression, key, self)) is not None:
            return value
        name, has_default, default = expression.partition(":-")
        if name in (predefined := self.predefined()):
            return predefined[name]
        if name.startswith("input:"):
            return self.answers.get(name.removeprefix("input:"), key)
        name = name.removeprefix("env:")
        if ":" in name or OF_AN_EDITOR.fullmatch(name):
            raise MCPConfigError(
                f"{key} uses ${{{name}}}, which only an editor can fill in. Use ${{env:NAME}} or envFile."
            )
        if has_default:
            return self.values.get(name) or str(self.expand(default, key))
        if name not in self.values:
            raise MCPConfigError(
                f"{key} uses the variable {name}, which is not set. Set it, or write ${{{name}:-default}}."
            )
        return self.values[name]


def is_sent_whole(key: str) -> bool:
    """No shell reads these values, so a variable in them can only be meant for the host."""
    return key.startswith(("env.", "headers."))
