"""Pipes, process trees and batch files on Windows. ``unix.py`` has the same names for the first two."""

import re
import sys
from collections.abc import Sequence

from .launcher import LaunchError

_PLAIN = re.compile(r"[\w@+./:-]+", re.ASCII)  # left bare, since a batch file may compare %1 with it
_BACKSLASHES_BEFORE_A_QUOTE = re.compile(r'(\\+)(?="|\Z)')
_PERCENT = "%%cd:~,%"
_LONGEST_LINE = 8191
_REMEDY = "Pass the value in env, or launch the program that the batch file runs"


def batch_command_line(shell: str, path: str, args: Sequence[str], *, expands_twice: bool = False) -> str:
    """The line that has cmd.exe run a batch file, such as npx.cmd, with arguments that stay text.

    Between quotes cmd.exe acts on nothing but a quote, a percent sign and a line break. A quote is doubled, which the
    program's C runtime reads as one. A percent sign is followed by an empty slice of a variable, so that no name can
    form after it. A line break cannot be written. ``expands_twice`` is for Wine's cmd.exe, which looks for percent
    signs again in what ``%*`` stood for.
    """
    if any("\n" in argument or "\r" in argument for argument in args):
        raise LaunchError(f"{path!r} is a batch file, which cannot take an argument with a line break. {_REMEDY}")
    words = [_quote(argument.replace("%", "%%") if expands_twice else argument) for argument in args]
    command = " ".join([f'"{path}"', *words]).replace("%", _PERCENT)
    # No AutoRun commands, slices on, "!" as text, and only the outermost quotes taken off.
    line = f'"{shell}" /d /e:on /v:off /s /c "{command}"'
    if len(line) > _LONGEST_LINE:
        raise LaunchError(
            f"{path!r} is a batch file, whose command line is limited to {_LONGEST_LINE} characters. {_REMEDY}"
        )
    return line


def _quote(argument: str) -> str:
    if _PLAIN.fullmatch(argument):
        return argument
    return '"' + _BACKSLASHES_BEFORE_A_QUOTE.sub(r"\1\1", argument).replace('"', '""') + '"'


if sys.platform == "win32":
    import asyncio
    import contextlib
    import ctypes
    import msvcrt
    import os
    import subprocess
    from asyncio import windows_utils
    from collections.abc import Callable
    from ctypes.wintypes import HANDLE, ULONG
    from typing import Any

    import psutil
    import pywintypes
    import win32api
    import win32con
    import win32job
    import win32pipe
    import win32process

    from .launcher import Command
    from .tree import pauses_while

    _ntdll = ctypes.WinDLL("ntdll")
    _ON_WINE = hasattr(_ntdll, "wine_get_version")
    _LEADER_ACCESS = win32con.PROCESS_TERMINATE | win32con.PROCESS_SET_QUOTA | win32con.PROCESS_QUERY_INFORMATION

    class ProcessTree:
        """A launched process and all that it starts, in a job object. Windows ends them all if we die."""

        def __init__(self) -> None:
            self._job: Any = None
            self._leader: Any = None

        def launch(self, command: Command, **options: Any) -> subprocess.Popen[bytes]:
            line: str | list[str] = [command.path, *command.args]
            if command.path.rstrip(". ").lower().endswith((".cmd", ".bat")):  # Windows ignores final dots and spaces
                shell = os.path.join(os.environ.get("SYSTEMROOT", r"C:\Windows"), "System32", "cmd.exe")
                line = batch_command_line(shell, command.path, command.args, expands_twice=_ON_WINE)
            # In a group of its own the host's Ctrl-C spares it. A host with no console would have it open a window.
            flags = win32process.CREATE_SUSPENDED | subprocess.CREATE_NEW_PROCESS_GROUP
            hidden = subprocess.STARTUPINFO(dwFlags=subprocess.STARTF_USESHOWWINDOW, wShowWindow=subprocess.SW_HIDE)
            process = subprocess.Popen(line, env=command.env, creationflags=flags, startupinfo=hidden, **options)
            try:
                self._join_job(process.pid)  # while it is suspended, or it could have children outside the job
                psutil.Process(process.pid).resume()
            except (OSError, pywintypes.error, psutil.Error) as error:
                process.kill()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(1)
                raise LaunchError(
                    f"it could not be run in a job object ({error}), and would so outlive this process. "
                    "Check whether a sandbox or a security product forbids that"
                ) from None
            return process

        def kill_pending(self) -> bool:
            """A process has its exit code before it has finished exiting."""
            with contextlib.suppress(pywintypes.error):
                return bool(self._leader) and win32process.GetExitCodeProcess(self._leader) != win32con.STILL_ACTIVE
            return False

        def survey(self) -> None:
            """Nothing to do, since the job knows its members."""

        def kill(self) -> None:
            if self._job is not None:
                with contextlib.suppress(pywintypes.error):  # closing the job ends it too
                    win32job.TerminateJobObject(self._job, 1)

        async def end(self, close_stdin: Callable[[], None], seconds: float, *, gently: bool) -> None:
            """Windows has no signal that asks a process to end, so the end of its input is the only request."""
            close_stdin()
            if self._job is None:
                return
            try:
                for pause in pauses_while(lambda: gently and not self.kill_pending(), seconds * 0.8):
                    await asyncio.sleep(pause)
                self.kill()
                for pause in pauses_while(self._any_alive, seconds * 0.2):
                    await asyncio.sleep(pause)
            finally:
                self._job = self._leader = None  # pywin32 closes a handle with its last reference

        def _join_job(self, pid: int) -> None:
            job, leader = win32job.CreateJobObject(None, ""), win32api.OpenProcess(_LEADER_ACCESS, False, pid)
            limits = win32job.QueryInformationJobObject(job, win32job.JobObjectExtendedLimitInformation)
            limits["BasicLimitInformation"]["LimitFlags"] = win32job.JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE
            win32job.SetInformationJobObject(job, win32job.JobObjectExtendedLimitInformation, limits)
            win32job.AssignProcessToJobObject(job, leader)
            self._job, self._leader = job, leader

        def _any_alive(self) -> bool:
            with contextlib.suppress(pywintypes.error):
                counts = win32job.QueryInformationJobObject(self._job, win32job.JobObjectBasicAccountingInformation)
                return bool(counts["ActiveProcesses"])
            return False

    def _is_last_handle(handle: int) -> bool:
        """Whether no process has another handle to the same object. pywin32 lacks this call."""
        found = (ULONG * 14)()  # PUBLIC_OBJECT_BASIC_INFORMATION, whose third member counts the handles
        status = _ntdll.NtQueryObject(HANDLE(handle), 0, found, ctypes.sizeof(found), None)
        return bool(status >= 0 and found[2] == 1)

    def widen(pipe: Any) -> None:
        """A pipe's size is fixed here."""

    def output_pipe() -> tuple[Any, int]:
        """Our end for ``connect_read_pipe``, and the child's descriptor."""
        ours, theirs = windows_utils.pipe(overlapped=(True, False), duplex=True)
        return windows_utils.PipeHandle(ours), _descriptor(theirs, os.O_WRONLY)

    def _descriptor(handle: int, flags: int) -> int:
        try:
            return msvcrt.open_osfhandle(handle, flags | os.O_NOINHERIT)
        except OSError:
            windows_utils.PipeHandle(handle).close()
            raise

    class Input(asyncio.Protocol):
        """The child's stdin. Windows takes a line whole and moves it in its own time, so it gets one at a time.

        Windows discards what is unread when the last reader closes. We stay a reader, to tell how far a dead child got.
        """

        def __init__(self, on_room: Callable[[], None], on_broken: Callable[[], None]) -> None:
            self.written = 0  # bytes handed to Windows
            self._on_room, self._on_broken = on_room, on_broken
            self._transport: asyncio.WriteTransport | None = None
            self._reader: int | None = None

        async def connect(self, child_ends: contextlib.ExitStack) -> int:
            """Make the pipe. Returns the child's descriptor, which ``child_ends`` will close."""
            theirs, ours = windows_utils.pipe(overlapped=(False, True), duplex=True)
            handle, self._reader = windows_utils.PipeHandle(ours), _descriptor(theirs, os.O_RDONLY)
            self._transport, _ = await asyncio.get_running_loop().connect_write_pipe(lambda: self, handle)
            self._transport.set_write_buffer_limits(0)
            child_ends.callback(os.close, descriptor := os.dup(self._reader))
            return descriptor

        def write(self, line: bytes) -> bool:
            """Whether any of it may have entered the pipe. If so, the rest follows by itself."""
            transport = self._transport
            if transport is None or transport.is_closing() or transport.get_write_buffer_size():
                return False
            if self.consumed() is not None:
                self._on_broken()
                return False
            transport.write(line)
            self.written += len(line)
            return True

        def consumed(self) -> int | None:
            """At most how many bytes were ever read, or ``None`` unless it is certain that no more can be."""
            with contextlib.suppress(OSError, pywintypes.error):
                # Peeking would wait for a read that is under way, so we do it only as the last reader.
                if self._reader is not None and _is_last_handle(handle := msvcrt.get_osfhandle(self._reader)):
                    return self.written - win32pipe.PeekNamedPipe(handle, 0)[1]
            return None

        def close(self) -> None:
            if (transport := self._transport) is not None and not transport.is_closing():
                transport.abort()  # close() would wait for a child that no longer reads
            if self._reader is not None:
                os.close(self._reader)
                self._reader = None

        def resume_writing(self) -> None:
            asyncio.get_running_loop().call_soon(self._on_room)

        def connection_lost(self, exc: Exception | None) -> None:
            self._on_broken()
