"""One Python script in pydantic-monty's sandbox, which is a process of its own. It knows no MCP.

We use Monty's blocking API on a thread of ours, and resume the script by hand. Its async API never cancels the calls
that a script has made, and can crash Python at exit.
"""

import asyncio
import contextlib
import os
import sys
import threading
import uuid
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import psutil
from pydantic_core import to_json

from ..helpers.text import encodable, encodable_within
from ..helpers.threads import SerialQueue, run_into
from ..schema.values import MAX_DEPTH
from .reaper import reaper
from .tree import MARK_PREFIX

try:
    import pydantic_monty as monty
except ImportError as missing:
    raise ImportError(
        "scriptable() needs pydantic-monty, which is the extra [scripts]. Run `pip install pydantic-monty`, "
        'or `pip install ".[scripts]"` in a checkout of crewai-mcp-toolbox.'
    ) from missing

T = TypeVar("T")

MODULES = """asyncio base64 bisect collections copy csv dataclasses datetime decimal fnmatch functools hashlib itertools
json math posixpath random re time tomllib typing unicodedata""".split()  # noqa: SIM905
if not monty.__version__.startswith("1.6."):  # which is the last for Python 3.10
    MODULES = sorted([*MODULES, "statistics"])
MOST_BYTES = 256 * 1024 * 1024
MOST_CALLS = 1000
_MOST_SUSPENSIONS = 100 * MOST_CALLS  # Monty also counts sleeps, waits and look-ups of names
_MOST_BITS = 14_000  # Python refuses to write an integer of over 4300 digits
_EVALUATED = "<string>"  # the file name of a text that is given to eval or exec
_FIRST_USER: dict[str, int] = {}  # the id of the process in which Monty started its threads


class ScriptError(Exception):
    """The script cannot go on. The text is for whoever wrote it."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


@dataclass(frozen=True)
class HostCall:
    """A call of one of the host's functions, or of ``asyncio.sleep``, whose answer the script may await."""

    name: str
    arguments: dict[str, Any]
    line: int
    size: int = 0
    target: Any = None  # what the host found under that name; None for a sleep


class Interpreter:
    def __init__(self, code: str, seconds: float, find: Callable[[str], object]) -> None:
        """``seconds`` bounds its computing. ``find`` gives the host's function of a name, or raises NameError."""
        self.line = 1  # where it was last seen
        self.calls: dict[int, HostCall] = {}  # those that have no answer yet, in the order in which they were made
        self._code, self._seconds, self._find = encodable(code), seconds, find
        self._printed = monty.CollectString()
        self._thread, self._resources, self._stopped = SerialQueue(), contextlib.ExitStack(), threading.Event()
        self._process: psutil.Process | None = None
        self._waiting: monty.FutureSnapshot | None = None
        self._count = 0

    @property
    def printed(self) -> str:
        return self._printed.output

    def advance(self, answers: Mapping[int, Any]) -> asyncio.Future[str | None]:
        """Run it until it waits for its calls, or ends with its output. An exception as an answer is raised."""
        return self._on_thread(self._advance, answers)

    async def close(self) -> None:
        self._stopped.set()
        self._kill()
        await asyncio.shield(self._on_thread(self._resources.close))
        self._thread.flush()

    def _on_thread(self, function: Callable[..., T], *args: object) -> asyncio.Future[T]:
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()
        self._thread.post(partial(run_into, future, function, *args))
        return asyncio.wrap_future(future)

    def _kill(self) -> None:
        with contextlib.suppress(psutil.Error):
            if self._process is not None:
                self._process.kill()

    def _advance(self, answers: Mapping[int, Any]) -> str | None:
        try:
            state = self._start() if self._waiting is None else self._resume(self._waiting, answers)
            while not isinstance(state, monty.MontyComplete):
                if state.position.filename != _EVALUATED:
                    self.line = self._code.encode().count(b"\n", 0, state.position.start) + 1
                if isinstance(state, monty.FutureSnapshot):
                    self._waiting = state
                    return None
                state = self._look_up(state) if isinstance(state, monty.NameLookupSnapshot) else self._call(state)
            return self._output(state.output)
        except (monty.MontySyntaxError, monty.MontyRuntimeError) as error:
            frames = [frame for frame in error.traceback() if frame.filename != _EVALUATED]
            raise ScriptError(error.display("type-msg"), frames[-1].line if frames else None) from None
        except (monty.MontyError, OSError) as error:
            raise ScriptError(f"Its sandbox failed: {error}") from None

    def _start(self) -> monty.SyncSnapshot:
        if _FIRST_USER.setdefault("pid", os.getpid()) != os.getpid():  # Monty would wait for those threads for ever
            raise ScriptError(
                "Scripts cannot run in a process that was forked after its parent ran one. "
                'Fork before the first script, or use the "spawn" start method.'
            )
        limits: monty.ResourceLimits = {
            "max_memory": MOST_BYTES,
            "max_feed_duration_secs": self._seconds,
            "max_suspensions": _MOST_SUSPENSIONS,
        }
        pool = self._resources.enter_context(monty.Monty(min_processes=0, max_processes=1))
        session = self._resources.enter_context(pool.checkout(limits=limits, os_policy={"sleep": "call_host"}))
        self._process = psutil.Process(session.worker_pid or -1)
        if sys.platform != "win32":  # a busy sandbox would not notice that we have been killed
            reaper.watch(mark := MARK_PREFIX + uuid.uuid4().hex.upper(), self._process.pid)
            self._resources.callback(reaper.forget, mark, ended=True)
        if self._stopped.is_set():
            raise ScriptError("It was stopped.")
        return session.feed_start(self._code, print_callback=self._printed)

    def _resume(self, state: monty.FutureSnapshot, answers: Mapping[int, Any]) -> monty.SyncSnapshot:
        settled: dict[int, monty.ExternalSettledResult] = {}
        for number, answer in answers.items():
            del self.calls[number]
            is_error = isinstance(answer, Exception)
            settled[number] = {"exception": answer} if is_error else {"return_value": encodable_within(answer)}
        return state.resume(settled)

    def _look_up(self, state: monty.NameLookupSnapshot) -> monty.SyncSnapshot:
        """A function may be passed around before it is called. Monty then calls it by its ``__name__``."""
        try:
            self._find(state.variable_name)
        except NameError:
            return state.resume()

        def function() -> None: ...

        function.__name__ = state.variable_name
        return state.resume(value=function)

    def _call(self, state: monty.FunctionSnapshot) -> monty.SyncSnapshot:
        name = str(state.function_name)
        if state.is_os_function and name == "time.sleep":
            self._stopped.wait(min(state.args[0], threading.TIMEOUT_MAX))
            return state.resume({"return_value": None})
        if state.is_os_function and name != "asyncio.sleep":
            return state.resume_auto()  # with no mount and no handler, this refuses files, variables and imports
        try:
            is_sleep = state.is_os_function
            call = HostCall(name, {"delay": state.args[0]}, self.line) if is_sleep else self._checked(name, state)
        except (NameError, TypeError) as error:
            return state.resume({"exception": error})
        self.calls[state.call_id] = call
        return state.resume({"future": ...})

    def _checked(self, name: str, state: monty.FunctionSnapshot) -> HostCall:
        target = self._find(name)
        if state.position.filename == _EVALUATED:  # such a text is often a tool's result, which anyone may have written
            raise TypeError(f"{name}() cannot be called from a text that is given to eval or exec")
        if state.args:
            raise TypeError(f"{name}() takes only keyword arguments")
        self._count += 1
        if self._count > MOST_CALLS:
            raise ScriptError(f"A script may make {MOST_CALLS} calls, and this is one more.", self.line)
        arguments = state.kwargs
        size = _size(arguments, {})
        if size + sum(call.size for call in self.calls.values()) > MOST_BYTES:
            raise ScriptError(f"The arguments of its open calls are over {MOST_BYTES >> 20} MB.", self.line)
        return HostCall(name, arguments, self.line, size, target)

    def _output(self, value: Any) -> str:
        if value is None:
            return self.printed.removesuffix("\n")
        if _size(value, {}) > MOST_BYTES:
            raise ScriptError(f"The value of its last expression is over {MOST_BYTES >> 20} MB.")
        text = value if isinstance(value, str) else _written(value)
        return "\n".join(filter(None, [self.printed.removesuffix("\n"), text]))


def _written(value: Any) -> str:
    with contextlib.suppress(ValueError):  # JSON may have no form for it
        return to_json(value).decode()
    return repr(value)


def _size(value: Any, known: dict[int, int], depth: int = 0) -> int:
    """About the bytes of a copy. A value that holds one list many times is small in the sandbox, and huge as JSON."""
    if isinstance(value, int) and value.bit_length() > _MOST_BITS:
        raise ScriptError("It gave an integer that is too long to write.")
    if not isinstance(value, dict | list | tuple | set | frozenset | monty.MontyClassProxy):
        return 8 + len(value) if isinstance(value, str | bytes) else sys.getsizeof(value)
    if depth > MAX_DEPTH:
        raise ScriptError(f"It gave a value that is nested over {MAX_DEPTH} levels deep.")
    if id(value) not in known:
        held = value.attributes if isinstance(value, monty.MontyClassProxy) else value
        parts = [*held, *held.values()] if isinstance(held, dict) else held
        known[id(value)] = 56 + sum(_size(part, known, depth + 1) for part in parts)
    return known[id(value)]
