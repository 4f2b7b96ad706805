"""The options that every command takes."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Any

import typer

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


def _option(metavar: str, help: str, *names: str, parser: Callable[[str], object] | None = None) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, show_default=False, parser=parser)


# These two are checked while parsing. Later, an error could show the second half of an unquoted secret.
_ENV = _option("NAME=VALUE", "A variable for a command; NAME alone passes yours on. Repeatable.", parser=_variable)
_HEADER = _option('"NAME: VALUE"', "A header for a URL. Repeatable.", parser=_header)


@dataclass(frozen=True, kw_only=True, repr=False)
class Common:
    server: Annotated[str | None, _option("TEXT", "A command, in quotes, or a URL.", "--server", "-s")] = None
    directory: Annotated[str | None, _option("DIR", "Serve this directory's files, through npx.")] = None
    config: Annotated[str | None, _option("FILE", f"Any host's config file. Else {DEFAULT_FILE}, if you agree.")] = None
    only: Annotated[list[str] | None, _option("NAME", "Just this server of the file. Repeatable.")] = None
    env: Annotated[list[Any] | None, _ENV] = None
    header: Annotated[list[Any] | None, _HEADER] = None
    lock: Annotated[str | None, _option("FILE", "Withhold the tools that differ from this lock file.")] = None
    timeout: Annotated[float | None, _option("SECONDS", "Time to answer. Else TOOL_TIMEOUT, else 30.")] = None
    startup_timeout: Annotated[float | None, _option("SECONDS", "Time to start. Else 60.")] = None
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")] = False
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Show each message on the wire, masked.")] = False

    def then(self, later: "Common") -> "Common":
        """These options, from before the command's name, with those from after it."""
        given = {key: value for key, value in vars(later).items() if value is not None and value is not False}
        joined = {key: [*first, *given.get(key, ())] for key, first in vars(self).items() if isinstance(first, list)}
        given.update(joined)
        return replace(self, **given)
