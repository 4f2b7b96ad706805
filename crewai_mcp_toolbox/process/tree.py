"""Finds and ends every process that a server started.

The reaper runs this file as a script, so it imports nothing of the package.
"""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator

import psutil

MARK_PREFIX = "CREWAI_MCP_TREE_"
_POLL = 0.005
_PROC = os.path.exists("/proc/self/environ")
_PROC_CHILDREN = os.path.exists("/proc/thread-self/children")


class Tree:
    """A leader, its session, its descendants, and whatever inherited its mark in the environment.

    The mark finds a daemon that left the session and lost its parent.
    """

    def __init__(self, mark: str) -> None:
        self.mark = mark
        self._pid: int | None = None
        self._leader: psutil.Process | None = None
        self._known: set[psutil.Process] = set()  # psutil checks the start time, so a reused pid is safe
        self._owner = os.getpid()

    def lead(self, pid: int) -> None:
        self._pid = pid
        with contextlib.suppress(psutil.Error):
            self._leader = psutil.Process(pid)
            self._known.add(self._leader)

    def remember(self) -> None:
        """Note the descendants while the links to their parents still stand."""
        self._known = set(filter(_alive, self._known))
        self._known.update(*map(_descendants, list(self._known)))

    def kill_group(self) -> None:
        """The quick part of a sweep, for when a replacement is about to start."""
        if sys.platform != "win32" and self._pid and os.getpid() == self._owner:
            with contextlib.suppress(OSError):
                os.killpg(self._pid, signal.SIGKILL)

    def end(self, seconds: float, *, gently: bool) -> Iterator[float]:
        """The stop ladder after stdin has closed. Yields pauses, for a sync or an async caller to sleep."""
        if os.getpid() != self._owner:
            return
        give_up = time.monotonic() + seconds
        self.remember()
        if gently:
            yield from _while(lambda: self._leader is not None and _alive(self._leader), seconds * 0.4)
        if not self._search():
            return
        self._signal(psutil.Process.terminate, psutil.Process.resume)  # a stopped process cannot act on SIGTERM
        yield from _while(lambda: any(map(_alive, self._known)), seconds * (0.4 if gently else 0.1))
        while self._search():  # again and again, since a process may fork as it is killed
            self._signal(psutil.Process.kill)
            yield from _while(lambda: any(map(_alive, self._known)), min(0.2, seconds * 0.2))
            if time.monotonic() > give_up:
                break

    def _search(self) -> bool:
        for pid in psutil.pids():
            with contextlib.suppress(OSError, psutil.Error):
                if pid != self._owner and self._belongs(pid):
                    self._known.add(psutil.Process(pid))
        self.remember()
        return bool(self._known)

    def _belongs(self, pid: int) -> bool:
        if sys.platform != "win32" and os.getsid(pid) == self._pid:
            return True
        if not _PROC:
            return self.mark in psutil.Process(pid).environ()
        with open(f"/proc/{pid}/environ", "rb", buffering=0) as file:  # psutil would parse every variable
            return self.mark.encode() in file.read()

    def _signal(self, *actions: Callable[[psutil.Process], None]) -> None:
        for process in self._known:
            with contextlib.suppress(psutil.Error):
                for action in actions:
                    action(process)


def memory_of(pid: int) -> int | None:
    """Resident bytes of a process and its descendants."""
    total = 0
    with contextlib.suppress(psutil.Error):
        leader = psutil.Process(pid)
        for process in [leader, *_descendants(leader)]:
            with contextlib.suppress(psutil.Error):
                total += process.memory_info().rss
    return total or None


def _while(condition: Callable[[], bool], seconds: float) -> Iterator[float]:
    until = time.monotonic() + seconds
    while condition() and time.monotonic() < until:
        yield _POLL


def _alive(process: psutil.Process) -> bool:
    try:
        # A zombie that still has threads is only part way out.
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.Error:
        return False


def _descendants(process: psutil.Process) -> list[psutil.Process]:
    found = []
    with contextlib.suppress(OSError, psutil.Error):
        if not _PROC_CHILDREN:
            return process.children(recursive=True)
        for thread in os.listdir(f"/proc/{process.pid}/task"):  # psutil would read the whole process table
            with contextlib.suppress(OSError), open(f"/proc/{process.pid}/task/{thread}/children", "rb") as file:
                for pid in file.read().split():
                    with contextlib.suppress(psutil.Error):
                        child = psutil.Process(int(pid))
                        found += [child, *_descendants(child)]
    return found


def _reap() -> None:
    """Follow ``watch MARK PID`` and ``forget MARK`` lines. The end of input means that the host is gone."""
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):  # a signal meant for the host must not take its last resort too
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    trees: dict[str, Tree] = {}
    for line in sys.stdin:
        verb, mark, pid = line.split()
        if verb == "forget":
            trees.pop(mark, None)
        else:
            trees[mark] = Tree(mark)
            if int(pid):
                trees[mark].lead(int(pid))
    ladders = [tree.end(2.0, gently=True) for tree in trees.values()]
    while ladders := [ladder for ladder in ladders if next(ladder, None)]:
        time.sleep(_POLL)


if __name__ == "__main__":
    _reap()
