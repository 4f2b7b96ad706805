"""One launched process: its pipes, the ways in which it can be lost, and its end."""

import asyncio
import contextlib
import os
import re
import signal
import subprocess
import sys
from collections.abc import Callable

from ..helpers.threads import in_thread
from ..settings import Program
from .launcher import Launcher, LaunchError
from .reaper import reaper
from .sandbox import SandboxLauncher

if sys.platform == "win32":
    from . import windows as system
else:
    from . import unix as system

_DRAIN_SECONDS = 0.25  # the wait for a last reply, the exit code and the end of stderr
_FULL_PIPE = 64 * 1024
_STDERR_KEPT = 16 * 1024
_EXIT_POLL = 0.05
_HELPER_STOP = 1.0  # seconds
_HELPER_LINES = 12  # of its stderr, in an error


class _Output(asyncio.Protocol):
    def __init__(self, on_data: Callable[[bytes], None]) -> None:
        self.on_data = on_data
        self.ended = asyncio.get_running_loop().create_future()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._narrow = transport.get_extra_info("pipe")

    def data_received(self, data: bytes) -> None:
        if len(data) >= _FULL_PIPE and self._narrow is not None:
            system.widen(self._narrow)
            self._narrow = None
        self.on_data(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self.ended.set_result(None)


class Child:
    """The pipes are our own, not asyncio's, so exit is seen even while a grandchild holds them."""

    def __init__(
        self,
        program: Program,
        on_output: Callable[[bytes], None],
        on_room: Callable[[], None],
        on_lost: Callable[[str], None],
    ) -> None:
        """``on_room`` is called when stdin, having been full, may take more."""
        self.pid: int | None = None
        self.exit_code: int | None = None
        self.stdin = system.Input(on_room, self._stdin_broke)
        self._tree = system.ProcessTree()
        self._launcher = SandboxLauncher(program, program.sandbox) if program.sandbox else Launcher(program)
        self._on_lost = on_lost
        self._stderr = b""
        self._stdout, self._errors = _Output(on_output), _Output(self._keep_stderr)
        self._broken = asyncio.get_running_loop().create_future()
        self._exited: asyncio.Task[None] | None = None
        self._watcher: asyncio.Task[None] | None = None
        self._outputs: list[asyncio.BaseTransport] = []

    @property
    def failing(self) -> bool:
        """Whether the process is lost. ``on_lost`` follows once its remaining output has been read."""
        return self.exit_code is not None or self._stdout.ended.done() or self._broken.done()

    def kill_pending(self) -> bool:
        """Whether the process has been killed, though we have not seen it exit yet."""
        return self._tree.kill_pending()

    @property
    def stderr(self) -> str:
        text = self._stderr.decode(errors="replace")
        # The first word of a cut tail could be the end of a secret, which nobody would recognise and mask.
        return text if len(self._stderr) < _STDERR_KEPT else re.sub(r"^\S{0,256}", "", text)

    @property
    def hint(self) -> str:
        """What the launcher can add to the error of a failed start. It is empty, or begins with a space."""
        return self._launcher.hint(self.stderr)

    async def start(self) -> None:
        """Whether or not this succeeds, ``stop`` must follow."""
        loop = asyncio.get_running_loop()
        try:
            command = await self._launcher.command(_run_helper)
            with reaper.launching, contextlib.ExitStack() as child_ends:
                for descriptor in command.descriptors:
                    child_ends.callback(os.close, descriptor)
                process = self._tree.launch(
                    command,
                    cwd=self._launcher.program.cwd,
                    stdin=await self.stdin.connect(child_ends),
                    stdout=await self._connect(self._stdout, child_ends),
                    stderr=await self._connect(self._errors, child_ends),
                )
        except OSError as error:
            raise self._launcher.refusal(error) from None
        self.pid = process.pid
        self._exited = loop.create_task(self._note_exit(process))
        self._watcher = loop.create_task(self._watch(self._exited))

    def remember_descendants(self) -> None:
        """Record the descendants now, since an orphan cannot be traced to its parent. It never waits or raises."""
        self._tree.survey()

    def kill(self) -> None:
        """End its process group now, so that a replacement finds its locks and ports free."""
        if self.exit_code is None:  # after an exit the watcher has done this, and the id may be reused
            self._tree.kill()
        self.stdin.close()

    async def stop(self, seconds: float, *, gently: bool) -> None:
        """End its whole tree within about ``seconds``. With ``gently``, it first has time to exit by itself."""
        if self._watcher is not None:
            self._watcher.cancel()
        try:
            await self._tree.end(self.stdin.close, seconds, gently=gently)
            if self._exited is not None:
                await asyncio.wait([self._exited, self._errors.ended], timeout=_DRAIN_SECONDS)
        finally:
            self.stdin.close()
            for transport in self._outputs:
                transport.close()

    async def _connect(self, output: _Output, child_ends: contextlib.ExitStack) -> int:
        ours, theirs = system.output_pipe()
        child_ends.callback(os.close, theirs)
        transport, _ = await asyncio.get_running_loop().connect_read_pipe(lambda: output, ours)
        self._outputs.append(transport)
        return theirs

    async def _note_exit(self, process: subprocess.Popen[bytes]) -> None:
        """Wait on a pidfd, else on a thread, else by polling. asyncio's way depends on the host's child watcher."""
        with contextlib.suppress(AttributeError, OSError):  # only Linux has these, and one may not be free
            await _readable(os.pidfd_open(process.pid))
        if process.poll() is None:
            with contextlib.suppress(RuntimeError):  # no thread can start
                await in_thread(process.wait)
        while process.poll() is None:
            await asyncio.sleep(_EXIT_POLL)
        self.exit_code = self._launcher.exit_code(process.returncode)

    async def _watch(self, exited: asyncio.Task[None]) -> None:
        await asyncio.wait([exited, self._stdout.ended, self._broken], return_when=asyncio.FIRST_COMPLETED)
        await asyncio.wait([exited], timeout=_DRAIN_SECONDS)
        if self.exit_code is None:
            reason = "it closed its stdout" if self._stdout.ended.done() else "it closed its stdin"
        else:
            reason = _describe_exit(self.exit_code)
        self._tree.kill()  # grandchildren would keep the pipes from ending
        await asyncio.wait([exited, self._stdout.ended, self._errors.ended], timeout=_DRAIN_SECONDS)
        self._on_lost(reason)

    def _stdin_broke(self) -> None:
        if not self._broken.done():
            self._broken.set_result(None)

    def _keep_stderr(self, data: bytes) -> None:
        self._stderr = (self._stderr + data[-_STDERR_KEPT:])[-_STDERR_KEPT:]


async def _run_helper(program: Program) -> str:
    """It has no time limit of its own. The server's start has one, and cancels this, as closing the client does."""
    output, ended = bytearray(), asyncio.Event()
    helper = Child(program, output.extend, lambda: None, lambda _: ended.set())
    try:
        await helper.start()
        helper.stdin.close()
        await ended.wait()
    finally:
        await helper.stop(_HELPER_STOP, gently=False)
    if helper.exit_code != 0:
        last_lines = "\n".join(helper.stderr.strip().splitlines()[-_HELPER_LINES:])
        raise LaunchError(f"{os.path.basename(program.executable)} said:\n{last_lines}")
    return os.fsdecode(bytes(output))


async def _readable(descriptor: int) -> None:
    """Wait until it can be read, and close it."""
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    try:
        loop.add_reader(descriptor, ready.set)
        await ready.wait()
    finally:
        loop.remove_reader(descriptor)
        os.close(descriptor)


def _describe_exit(code: int) -> str:
    if code < 0:
        with contextlib.suppress(ValueError):
            return f"killed by {signal.Signals(-code).name}, exit code {code}"
    return f"exit code {code}"
