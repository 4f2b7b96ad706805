"""Asks the person at the terminal: a server's questions, a config file's inputs, and whether to run a file."""

import contextlib
import hashlib
import json
import os
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

import platformdirs

from ..exceptions import MCPConfigError
from ..helpers.redaction import Redactor, secrets_in
from ..helpers.threads import settle
from ..schema import Parameter, Schema, parameters
from ..schema.wording import as_json
from ..settings.config_file import ConfigFile
from ..settings.documents import plain
from ..values.events import Elicitation
from .arguments import Given
from .output import Output

T = TypeVar("T")
Answer = dict[str, Any] | None

_YES_OR_NO = {"y": "true", "yes": "true", "n": "false", "no": "false"}
_WAKE_SECONDS = 0.5  # On Windows, Ctrl-C does not end a wait.
_TRUST_VERSION = 1


def on_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def _is_watched() -> bool:
    """Whether a person can answer, and also sees what we show on stderr."""
    return on_terminal() and sys.stderr.isatty()


class Questions:
    """Asks on the main thread. Ctrl-C reaches only that one, and a read on another would take the shell's next line."""

    def __init__(self, output: Output) -> None:
        self._output = output
        self._inbox: SimpleQueue[tuple[Elicitation, Future[Answer]] | None] = SimpleQueue()
        self._over = Future[None]()  # It is done whenever no request of ours is under way.
        self._over.set_result(None)

    def on_elicit(self, question: Elicitation) -> Answer:
        """A question that belongs to no request of ours is declined."""
        answer = Future[Answer]()
        self._over.add_done_callback(lambda _: settle(answer, None))
        self._inbox.put((question, answer))
        return answer.result()

    def during(self, begin: Callable[[], Future[T]]) -> T:
        """Begin a request, and wait for its result. Ctrl-C cancels it."""
        with contextlib.ExitStack() as stack:
            self._over = Future()
            stack.callback(self._over.set_result, None)
            stack.callback((request := begin()).cancel)
            request.add_done_callback(lambda _: self._inbox.put(None))
            while not request.done():
                with contextlib.suppress(Empty):
                    if (asked := self._inbox.get(timeout=_WAKE_SECONDS)) and not asked[1].done():
                        settle(asked[1], self._ask(asked[0]))
            return request.result()

    def _ask(self, question: Elicitation) -> Answer:
        output, schema = self._output, Schema(question.schema)
        with output.paused():
            output.note(f"Server {question.server!r} asks: {question.message}", "bold")
            try:
                if not (wanted := parameters(schema)):
                    return {} if _agrees(output, "Agree?") else None
                output.note("Ctrl-D declines.")
                return {name: value for each in wanted for name, value in self._field(schema, each).items()}
            except EOFError:
                output.note("Declined.")
                return None

    def _field(self, schema: Schema, wanted: Parameter) -> dict[str, Any]:
        """The value under its name, or nothing for one that may be left out."""
        name, node = wanted.name, schema.shapes.arguments()["properties"][wanted.name]
        if wanted.description:
            self._output.note(wanted.description)
        hint = f" [{as_json(wanted.default[0])}]" if wanted.default else "" if wanted.required else " [optional]"
        while True:
            text = self._output.ask(f"{name} ({wanted.type}){hint}:")
            if not text and hint:
                return {}
            for spelling in (text, _YES_OR_NO.get(text.strip().lower(), text)) if text else ():
                if schema.accepts(value := Given({name: spelling}).converted(schema)[name], node):
                    return {name: value}
            self._output.note(f"Expected {wanted.type}.", "yellow")


def ask_input(output: Output, name: str, definition: Mapping[str, Any]) -> str:
    """The value of ``${input:name}``. Off a terminal it is the default."""
    default, secret = definition.get("default"), definition.get("password") is True
    choices = definition.get("options") if isinstance(definition.get("options"), list) else None
    values = [str(each.get("value") if isinstance(each, dict) else each) for each in choices or ()]
    hint = f" ({', '.join(values)})" * bool(values) + f" [{default}]" * (default is not None and not secret)
    with contextlib.suppress(EOFError):
        while on_terminal():
            prompt = f"{definition.get('description') or name}{hint}:"
            text = output.ask(prompt, secret=secret)
            if not text and default is not None:
                break
            if not values or text in values:
                return text
    if default is None:
        raise MCPConfigError(f"${{input:{name}}} has no value. Answer on a terminal, or write ${{env:NAME}} there.")
    return str(default)


def confirm_file(output: Output, file: ConfigFile) -> None:
    """Ask before running a file that the user did not name. It may have come with a folder that was just cloned."""
    refusal = MCPConfigError(f"./{file.path.name} was not run. Read it, and then name it: --config {file.path.name}")
    if not _is_watched():
        raise refusal
    folder = platformdirs.user_data_path("crewai-mcp-toolbox", appauthor=False) / "trusted"
    record = folder / f"{hashlib.sha256(os.fsencode(file.path)).hexdigest()}.json"
    digest = hashlib.sha256(ascii(file.text).encode()).hexdigest()
    answer = json.dumps({"version": _TRUST_VERSION, "path": str(file.path), "sha256": digest}).encode()
    with contextlib.suppress(OSError):
        if record.read_bytes() == answer:
            return
    output.note(f"{file.path} is new or has changed. Its servers run with your rights, and can use your variables.", "")
    for name, entry in file.entries.items():
        output.note(json.dumps(name), "bold")
        for key, value in plain(entry).items():
            if key in ("env", "headers", "oauth") and isinstance(value, dict):  # Hide keys, but show ${VARIABLES}.
                value = Redactor(each for each in secrets_in(value) if "${" not in each[1]).within(value)
            output.note(f"  {json.dumps(key)}: {json.dumps(value)}", "")
    if not _agrees(output, "Run them?"):
        raise refusal
    try:
        folder.mkdir(parents=True, exist_ok=True)
        record.write_bytes(answer)
    except OSError as error:
        output.note(f"Your answer cannot be saved in {folder} ({error.strerror}).", "yellow")


def _agrees(output: Output, question: str) -> bool:
    with contextlib.suppress(EOFError):
        return output.ask(f"{question} [y/N]").strip().lower() in ("y", "yes")
    return False
