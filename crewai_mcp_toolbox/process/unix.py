"""Pipes and process trees on Linux and macOS. ``windows.py`` has the same names."""

import asyncio
import contextlib
import fcntl
import os
import select
import signal
import struct
import subprocess
import sys
import termios
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from ..helpers.forks import blank_descriptors
from ..helpers.threads import in_thread, run_into, spawn
from .launcher import Command
from .reaper import reaper
from .tree import KERNEL_LISTS_CHILDREN, MARK_PREFIX, Tree, sleep_through

_PF_SIGNALED = 0x400
_open: set[int] = set()


class ProcessTree:
    """A launched process and all that it starts. Whatever reads the process table runs off the loop, if it can."""

    def __init__(self) -> None:
        self._tree = Tree(MARK_PREFIX + uuid.uuid4().hex.upper())
        self._stat: int | None = None
        self._survey: Future[None] | None = None

    def launch(self, command: Command, **options: Any) -> subprocess.Popen[bytes]:
        mark = self._tree.mark
        reaper.watch(mark)  # first, so that there is no moment at which the host's death orphans it
        env = {**command.env, mark: "1"}
        options["pass_fds"] = command.descriptors
        process = subprocess.Popen([command.path, *command.args], env=env, start_new_session=True, **options)
        self._tree.lead(process.pid)
        reaper.watch(mark, process.pid)
        with contextlib.suppress(OSError):  # Linux only
            self._stat = os.open(f"/proc/{process.pid}/stat", os.O_RDONLY)
        return process

    def kill_pending(self) -> bool:
        """Whether a fatal signal has been sent. Such a process can still swallow a call on its way out."""
        if self._stat is None:
            return False
        try:
            fields = os.pread(self._stat, 1024, 0).rpartition(b") ")[2].split(maxsplit=29)
        except OSError as error:
            return isinstance(error, ProcessLookupError)
        return bool(int(fields[6]) & _PF_SIGNALED or int(fields[28]) & 1 << signal.SIGKILL - 1)  # flags, pending

    def survey(self) -> None:
        if self._survey is None or self._survey.done():
            self._survey = _run(self._tree.survey, scans=True)

    def kill(self) -> None:
        _run(self._tree.kill_group, scans=not KERNEL_LISTS_CHILDREN)

    async def end(self, close_stdin: Callable[[], None], seconds: float, *, gently: bool) -> None:
        try:
            # First, since its children lose their link to it when it exits.
            await asyncio.wrap_future(_run(self._tree.remember, scans=not KERNEL_LISTS_CHILDREN))
            close_stdin()
            ladder = self._tree.end(seconds, gently=gently)
            with contextlib.suppress(RuntimeError):  # no thread can start, as in an exit hook
                await in_thread(sleep_through, ladder)
            for pause in ladder:  # this is empty if the thread has run
                await asyncio.sleep(pause)
        finally:
            reaper.forget(self._tree.mark, ended=self._tree.ended)
            if self._stat is not None:
                os.close(self._stat)
                self._stat = None


def _run(step: Callable[[], None], *, scans: bool) -> Future[None]:
    """A step that scans the process table gets a thread, unless none can start."""
    if scans:
        with contextlib.suppress(RuntimeError):
            return spawn(step)
    done: Future[None] = Future()
    run_into(done, step)
    return done


def widen(pipe: Any) -> None:
    """Enlarge the pipe of a server that sends much. Others keep the default, since a user's pipe memory is capped."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 256 * 1024)


def output_pipe() -> tuple[Any, int]:
    """Our end for ``connect_read_pipe``, and the child's descriptor."""
    ours, theirs = os.pipe()
    return open(ours, "rb", buffering=0), theirs


class Input:
    """The child's stdin. Unlike asyncio's writer, it can tell how far a dead child had read."""

    def __init__(self, on_room: Callable[[], None], on_broken: Callable[[], None]) -> None:
        self._fd = -1  # until it is connected, and once it is closed
        self.written = 0  # bytes that entered the pipe
        self._on_room, self._on_broken = on_room, on_broken
        self._rest: memoryview | None = None  # the unwritten end of a line that was written in part
        self._loop = asyncio.get_running_loop()
        self._waiting = False

    async def connect(self, child_ends: contextlib.ExitStack) -> int:
        """Make the pipe. Returns the child's descriptor, which ``child_ends`` will close."""
        theirs, self._fd = os.pipe()
        child_ends.callback(os.close, theirs)
        os.set_blocking(self._fd, False)
        _open.add(self._fd)
        return theirs

    def write(self, line: bytes) -> bool:
        """Whether any of it entered the pipe. If so, the rest follows by itself."""
        if self._fd < 0 or self._waiting:
            return False
        count = self._put(line)
        if 0 < count < len(line):
            self._rest = memoryview(line)[count:]
        return count > 0

    def consumed(self) -> int | None:
        """How many bytes were ever read, or ``None`` unless it is certain that no more can be."""
        if self._fd < 0 or sys.platform != "linux":
            return None
        poller = select.poll()
        poller.register(self._fd, select.POLLERR)  # raised once the last reader is gone
        if not poller.poll(0):
            return None
        unread: int = struct.unpack("i", fcntl.ioctl(self._fd, termios.FIONREAD, b"\0" * 4))[0]
        return self.written - unread

    def close(self) -> None:
        if self._fd >= 0:
            self._rest = None
            self._wait(False)
            _open.discard(self._fd)
            os.close(self._fd)
            self._fd = -1

    def _put(self, data: bytes | memoryview) -> int:
        try:
            count = os.write(self._fd, data)
        except BlockingIOError:
            count = 0
        except OSError:
            self._wait(False)
            self._on_broken()
            return 0
        self.written += count
        self._wait(count < len(data))
        return count

    def _resume(self) -> None:
        if self._rest is not None:
            self._rest = self._rest[self._put(self._rest) :] or None
        if self._rest is None:
            self._wait(False)
            self._on_room()

    def _wait(self, wanted: bool) -> None:
        if wanted and not self._waiting:
            self._loop.add_writer(self._fd, self._resume)
        elif self._waiting and not wanted:
            self._loop.remove_writer(self._fd)
        self._waiting = wanted


def _after_fork() -> None:
    """A forked child's copy of a server's stdin would keep the server from seeing it close."""
    blank_descriptors(list(_open))
    _open.clear()


os.register_at_fork(after_in_child=_after_fork)
