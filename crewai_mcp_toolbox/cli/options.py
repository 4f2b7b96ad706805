"""The options that every command takes."""

import os
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Annotated, Any

import typer

from ..exceptions import MCPConfigError
from ..settings.config import check_seconds

DEFAULT_TIMEOUT = 30.0
DEFAULT_FILE = "./mcp.json"


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not name or not (equals or name in os.environ):
        raise typer.BadParameter("write NAME=VALUE, or the NAME of a variable that is set.")
    return name, value if equals else os.environ[name]


def _header(text: str) -> tuple[str, str]:
    name, _, value = text.partition(":")
    if not name.strip() or not value.strip():
        raise typer.BadParameter('write "Name: value", in quotes.')
    return name.strip(), value.strip()


def _checked_by(read: Callable[[str], object]) -> Callable[[list[str] | None], list[str]]:
    """Check an option while it is parsed. Later, the second half of an unquoted secret would be shown in an error."""

    def check(texts: list[str] | None) -> list[str]:
        for text in texts or ():
            read(text)
        return texts or []  # typer 0.16 fails on None

    return check


def _option(metavar: str, help: str, *names: str, read: Callable[[str], object] | None = None) -> Any:
    check = read and _checked_by(read)
    return typer.Option(
        *names, metavar=metavar, help=help, show_default=False, rich_help_panel="Server", callback=check
    )


_ENV = _option("NAME=VALUE", "A variable for a command; NAME alone passes yours on. Repeatable.", read=_variable)
_HEADER = _option('"NAME: VALUE"', "A header for a URL. Repeatable.", read=_header)


@dataclass(frozen=True, kw_only=True, repr=False)
class Common:
    server: Annotated[str | None, _option("TEXT", "A command, in quotes, or a URL.", "--server", "-s")] = None
    directory: Annotated[str | None, _option("DIR", "Serve this directory's files, through npx.")] = None
    config: Annotated[str | None, _option("FILE", f"Any host's config file. Else {DEFAULT_FILE}, if you agree.")] = None
    only: Annotated[list[str] | None, _option("NAME", "Just this server of the file. Repeatable.")] = None
    env: Annotated[list[str] | None, _ENV] = None
    header: Annotated[list[str] | None, _HEADER] = None
    timeout: Annotated[float | None, _option("SECONDS", "Time to answer. Else TOOL_TIMEOUT, else 30.")] = None
    startup_timeout: Annotated[float | None, _option("SECONDS", "Time to start. Else 60.")] = None
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")] = False

    def then(self, later: "Common") -> "Common":
        """These options, from before the command's name, with those from after it."""
        merged: dict[str, Any] = {}
        for field in fields(self):
            first, second = getattr(self, field.name), getattr(later, field.name)
            if isinstance(first, list):
                merged[field.name] = [*first, *(second or ())]
            else:
                merged[field.name] = first if second is None or second is False else second
        return Common(**merged)

    def variables(self) -> dict[str, str]:
        return dict(map(_variable, self.env or ()))

    def headers(self) -> dict[str, str]:
        return dict(map(_header, self.header or ()))

    def limits(self) -> dict[str, float]:
        limits = {}
        if self.timeout is not None:
            limits["per_call_timeout"] = _seconds("--timeout", self.timeout)
        elif text := os.environ.get("TOOL_TIMEOUT", "").strip():
            limits["per_call_timeout"] = _seconds("TOOL_TIMEOUT", text)
        if self.startup_timeout is not None:
            limits["worker_startup_timeout"] = _seconds("--startup-timeout", self.startup_timeout)
        return limits


def _seconds(source: str, value: str | float) -> float:
    try:
        return check_seconds(source, float(value))
    except ValueError:  # MCPConfigError is one too.
        raise MCPConfigError(f"{source} must be a positive number of seconds, such as 45; got {value!r}.") from None
