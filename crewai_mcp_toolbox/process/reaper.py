"""One small process per host that ends the servers if the host dies without warning. Windows needs none."""

import contextlib
import os
import subprocess
import sys
import threading
from time import monotonic

import psutil

from ..helpers.forks import blank_descriptors
from ..helpers.log import log
from . import tree

_BOOT = "import runpy, sys; sys.path.append(sys.argv[1]); runpy.run_path(sys.argv[2], run_name='__main__')"
_NO_REAPER = "No reaper process: servers may outlive this one if it is killed"
_BETWEEN_LAUNCHES = 0.5  # seconds, so that whatever kills reapers cannot keep us busy
_EXIT_SECONDS = 1.0  # the wait for a reaper that has been told to stop


class Reaper:
    """It runs from the first launch until the last client that holds it lets go, and is replaced if it is killed."""

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self.launching = threading.RLock()
        """Held while pipes are half set up. A fork then would keep copies that nobody knows to close."""
        self._process: subprocess.Popen[bytes] | None = None
        self._watched: dict[str, int] = {}
        self._holders: set[object] = set()
        self._watcher: threading.Thread | None = None
        self._stopping = threading.Event()
        self._has_work = self._warned = False

    def hold(self, holder: object) -> None:
        with self.launching:
            self._holders.add(holder)

    def release(self, holder: object) -> None:
        with self.launching:
            self._holders.discard(holder)
            if self._holders:
                return
            self._stopping.set()
            watcher, self._watcher, self._stopping = self._watcher, None, threading.Event()
            self._stop(at_once=not self._has_work and not self._watched)
        if watcher is not None:
            watcher.join(0.05)  # the thread is about to end

    def watch(self, mark: str, pid: int = 0) -> None:
        with self.launching:
            self._watched[mark] = pid
            if not self._send("watch", mark, pid):
                self._launch()
            if self._watcher is None or not self._watcher.is_alive():
                watcher = threading.Thread(
                    target=self._keep_alive, args=(self._stopping,), name="mcp-reaper", daemon=True
                )
                with contextlib.suppress(RuntimeError):  # no thread can start now; the next launch tries again
                    watcher.start()
                    self._watcher = watcher

    def forget(self, mark: str, *, ended: bool) -> None:
        """A tree that the host could not be sure of ending is ended by the reaper, which has resources of its own."""
        with self.launching:
            if self._watched.pop(mark, None) is not None:
                self._send("forget" if ended else "end", mark)
                self._has_work |= not ended

    def before_fork(self) -> None:
        self.launching.acquire(timeout=5)

    def after_fork_in_parent(self) -> None:
        with contextlib.suppress(RuntimeError):  # the wait before the fork ran out
            self.launching.release()

    def after_fork_in_child(self) -> None:
        if self._process is not None and self._process.stdin is not None:
            blank_descriptors([self._process.stdin.fileno()])
            self._process.stdin.close()
            self._process.returncode = 0  # not this process's child, so there is nothing to wait for
        self._reset()

    def _keep_alive(self, stopping: threading.Event) -> None:
        """Replace a reaper that is killed, or could not be launched. One that exits by itself would do so again."""
        not_before = 0.0
        while True:
            process = self._process
            if process is not None and not stopping.is_set() and process.wait() > 0:
                log.warning(_NO_REAPER, exit_code=process.returncode)
                return
            if stopping.wait(max(0, not_before - monotonic())):
                return
            not_before = monotonic() + _BETWEEN_LAUNCHES
            with self.launching:
                if self._process is process and not stopping.is_set():
                    self._launch()

    def _send(self, verb: str, mark: str, pid: int = 0) -> bool:
        if self._process is None or self._process.stdin is None or self._process.poll() is not None:
            return False
        try:
            return bool(self._process.stdin.write(f"{verb} {mark} {pid}\n".encode()))
        except OSError:
            return False

    def _launch(self) -> None:
        self._stop(at_once=True)
        python = sys.executable
        if not os.path.basename(python).lower().startswith(("python", "pypy")):  # embedded, as in uWSGI
            python = os.path.join(sys.base_prefix, "bin", "python3")
        try:
            self._process = subprocess.Popen(
                [python, "-S", "-c", _BOOT, os.path.dirname(psutil.__path__[0]), tree.__file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                cwd="/",
                start_new_session=True,
            )
        except (OSError, RuntimeError) as error:  # the latter once the interpreter is exiting
            if not self._warned:
                reason = getattr(error, "strerror", None) or type(error).__name__
                log.warning(_NO_REAPER, error=reason)
        self._warned = self._process is None
        for mark, pid in self._watched.items():
            self._send("watch", mark, pid)

    def _stop(self, *, at_once: bool) -> None:
        """Stop the reaper. Unless ``at_once``, it first ends the trees that it knows of."""
        process, self._process = self._process, None
        if process is not None and process.stdin is not None:
            if at_once:
                process.kill()
            process.stdin.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_SECONDS)
        self._has_work = False


reaper = Reaper()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=reaper.before_fork,
        after_in_parent=reaper.after_fork_in_parent,
        after_in_child=reaper.after_fork_in_child,
    )
