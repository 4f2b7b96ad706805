"""All output. Results go to stdout or a file and the rest to stderr. No text is ever read as markup."""

import getpass
import itertools
import json
import logging
import math
import mimetypes
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.highlighter import JSONHighlighter
from rich.progress import BarColumn, SpinnerColumn, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bar
from rich.table import Table
from rich.text import Text

from .. import exceptions
from ..exceptions import (
    MCPConfigError,
    MCPConnectionError,
    MCPProcessError,
    MCPTimeoutError,
    MCPToolError,
    MCPToolExecutionError,
)
from ..helpers.log import wire_logger
from ..helpers.text import shorten
from ..schema.values import exact_json
from ..values.events import Progress
from ..values.results import Content, ResourceResult, ToolResult

TOOL_ERROR, BAD_USAGE, UNREACHABLE = 1, 2, 3

_MOST_COLOURED = 100_000  # To colour more characters than this takes seconds.
_UNWRAPPED = 10_000  # With this many columns, a row in a pipe is one line.
# Control characters other than tab and newline, the marks that reorder a line, and lone surrogates.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SIGN_IN = 'Sign in with `crewai-mcp login`, or give --header "Authorization: Bearer TOKEN".'
_OUR_WORDS = {
    "per_call_timeout": "--timeout",
    "worker_startup_timeout": "--startup-timeout",
    "Say which server with server=": "Say which server with --from",
    "Call restart()": "Type `restart`",
    "ee status()": "ee `crewai-mcp doctor`",
}


def exit_code(error: MCPToolError) -> int:
    if isinstance(error, MCPProcessError | MCPConnectionError | MCPTimeoutError):
        return UNREACHABLE
    return TOOL_ERROR if isinstance(error, MCPToolExecutionError) else BAD_USAGE


def message_of(error: MCPToolError) -> str:
    """The library's messages name Python settings; here the remedy is an option."""
    message = str(error)
    if not isinstance(error, MCPToolExecutionError):
        for theirs, ours in _OUR_WORDS.items():
            message = message.replace(theirs, ours)
    return message


def advice(error: MCPToolError) -> str | None:
    """What to do on a terminal, by the kind of error."""
    return _SIGN_IN if isinstance(error, MCPConnectionError) and error.status_code == 401 else None


class Output:
    def __init__(self, as_json: bool, *, json_indent: int | None = 2) -> None:
        self.as_json = as_json
        self._json_indent = json_indent
        self._out, self._err = _console(stderr=False), _console(stderr=True)
        self._bar: Bar | None = None

    def json(self, value: object) -> None:
        print(json.dumps(value, indent=self._json_indent, default=_plain), flush=True)

    def line(self, text: str = "", style: str = "") -> None:
        self._out.print(Text(printable(text), style), soft_wrap=not self._out.is_terminal)

    def result(self, text: str) -> None:
        """Never wrapped or cut, so that it can be piped."""
        indented = indented_json(text)
        shown = printable(indented or text)
        if indented and self._out.is_terminal and len(shown) <= _MOST_COLOURED:
            self._out.print(JSONHighlighter()(shown), soft_wrap=True)
        else:
            print(shown, end="" if shown.endswith("\n") else "\n", flush=True)

    def table(self, headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
        """Columns with nothing in them are left out. With no headings it is a list of labelled values."""
        kept = [index for index, column in enumerate(zip(*rows, strict=True)) if any(column)]
        table = Table(box=box.SIMPLE_HEAD if headings else None, show_header=bool(headings), show_edge=False)
        table.pad_edge = not headings
        for index in kept:
            # A name must stay whole to be copied, unless it would crowd out the rest.
            whole = index == 0 and max(len(row[0]) for row in rows) <= self._out.width // 2
            heading = headings[index] if headings else ""
            table.add_column(heading, style="" if index else "cyan", overflow="fold", no_wrap=whole)
        for row in rows:
            table.add_row(*(Text(printable(row[index])) for index in kept))
        with self._out.capture() as captured:
            self._out.print(table)
        print("\n".join(line.rstrip() for line in captured.get().splitlines()), flush=True)

    def note(self, text: str, style: str = "dim", *, whole: bool = False) -> None:
        """``whole`` keeps it on one line, to be copied."""
        self._err.print(Text(printable(text), style), soft_wrap=whole or not self._err.is_terminal)

    def ask(self, prompt: str, *, secret: bool = False) -> str:
        """A typed line, which stays out of the shell's history. Raises EOFError."""
        if secret:
            return getpass.getpass(f"{printable(prompt)} ")
        print(printable(prompt), end=" ", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            print(file=sys.stderr)
            raise EOFError
        return line.removesuffix("\n")

    def error(self, error: MCPToolError, *, advise: bool = True) -> int:
        """Show it, and return its exit code."""
        code, message = exit_code(error), " ".join(filter(None, [message_of(error), advice(error) if advise else None]))
        if self.as_json:
            kind = next(cls.__name__ for cls in type(error).__mro__ if cls.__name__ in exceptions.__all__)
            details = {"type": kind, "message": message, "server": error.server, "exit_code": code}
            extras = {key: getattr(error, key) for key in ("result", "sent") if hasattr(error, key)}
            print(json.dumps({"error": details | extras}, default=_plain), file=sys.stderr, flush=True)
        else:
            text = Text.assemble(("Error: ", "bold red"), printable(message))
            self._err.print(text, soft_wrap=not self._err.is_terminal)
        return code

    @contextmanager
    def waiting(self, what: str) -> Iterator[Callable[[Progress], None]]:
        """A spinner that a server's progress turns into a bar. Off a terminal, each report is a line."""
        if not self._err.is_interactive:
            yield lambda event: self.note(_progress_line(event))
            return
        columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn(20)
        bar = Bar(*columns, TaskProgressColumn(), TimeElapsedColumn(), console=self._err, transient=True)
        task = bar.add_task(_one_line(what), total=None)

        def update(event: Progress) -> None:
            words = _one_line(f"{what}: {event.message}" if event.message else what)
            bar.update(task, description=words)
            if event.total and 0 <= event.progress <= event.total < math.inf:
                bar.update(task, completed=event.progress / event.total, total=1)

        self._bar = bar
        try:
            with bar:
                yield update
        finally:
            self._bar = None

    @contextmanager
    def showing_the_wire(self) -> Iterator[None]:
        handler, level = _Notes(self), wire_logger.level
        wire_logger.setLevel(logging.DEBUG)
        wire_logger.addHandler(handler)
        try:
            yield
        finally:
            wire_logger.removeHandler(handler)
            wire_logger.setLevel(level)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Take the spinner away while the person types."""
        if bar := self._bar:
            bar.stop()
        yield
        if bar:
            bar.start()


class _Notes(logging.Handler):
    def __init__(self, output: Output) -> None:
        super().__init__()
        self._output = output

    def emit(self, record: logging.LogRecord) -> None:
        self._output.note(record.getMessage(), whole=True)


def check_target(target: Path | None) -> None:
    """Check ``--output`` before the call, since the call may do something that cannot be repeated."""
    if target is None:
        return
    if not os.path.isdir(target.parent):
        raise MCPConfigError(f"--output: there is no directory {target.parent}. Create it. Nothing was sent.")
    if not os.access(target if os.path.exists(target) else target.parent, os.W_OK):
        raise MCPConfigError(f"--output: {target} cannot be written. Choose another path. Nothing was sent.")


def save(result: ToolResult | ResourceResult, target: Path) -> Iterator[tuple[Path, int]]:
    """Each binary block, or the text if there is none. Only the very file that was named is ever overwritten."""
    blocks = [(block.data, block.mime_type) for block in result.content if block.data is not None]
    try:
        for index, (data, kind) in enumerate(blocks or [(_own_text(result).encode(errors="replace"), "text/plain")]):
            suffix = mimetypes.guess_extension((kind or "").partition(";")[0]) or ".bin"
            path = target / f"result{suffix}" if target.is_dir() else target
            if index or path != target:
                path = _unused(path)
            path.write_bytes(data)
            yield path, len(data)
    except OSError as error:
        words = f"The server answered, but {target} could not be written ({error.strerror}). Choose another --output."
        raise MCPConfigError(words) from None


def _own_text(result: ToolResult | ResourceResult) -> str:
    """An empty result is saved as an empty file, and not as the words that we show in its place."""
    structured = result.structured if isinstance(result, ToolResult) else None
    values = structured.values() if isinstance(structured, dict) else [] if structured is None else [structured]
    is_empty = all(value == "" for value in (*values, *(block.text for block in result.content)))
    return "" if is_empty and structured != {} else result.text


def _unused(path: Path) -> Path:
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return next(each for each in itertools.chain([path], numbered) if not os.path.lexists(each))


def printable(text: str) -> str:
    """What a terminal would obey is spelt out, as JSON spells it, so that JSON text stays valid."""
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text.replace("\r\n", "\n"))


def indented_json(text: str) -> str | None:
    """A JSON object or array, indented. None for other text, and for JSON in which parsing would change a value."""
    with suppress(ValueError):
        if isinstance(value := exact_json(text), dict | list):
            return json.dumps(value, indent=2, ensure_ascii=False)
    return None


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _console(*, stderr: bool) -> Console:
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else _UNWRAPPED
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def _one_line(text: str) -> str:
    return shorten(printable(" ".join(text.split())), 60)


def _progress_line(event: Progress) -> str:
    amount = f"{event.progress:g}/{event.total:g}" if event.total else f"{event.progress:g}"
    return f"{event.tool}: {amount} {event.message or ''}".rstrip()


def _plain(value: Any) -> Any:
    if isinstance(value, Content):
        return value.raw or {"type": value.type, "text": value.text}
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    raise TypeError(f"{type(value).__name__} has no JSON form")
