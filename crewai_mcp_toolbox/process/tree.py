"""Finds and ends every process that a server started, on Linux and macOS.

The host may be in trouble, with no free descriptor or memory. So nothing here raises: a step that fails is skipped,
signals then go to the process group, which needs no look-up, and ``Tree.ended`` says whether the outcome is certain.

The reaper runs this file as a script, so it imports nothing of the package.
"""

import contextlib
import ctypes
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import psutil

T = TypeVar("T")

MARK_PREFIX = "CREWAI_MCP_TREE_"
KERNEL_LISTS_CHILDREN = os.path.exists("/proc/thread-self/children")
"""Without this, finding a process's children means reading the whole process table."""

_POLL = 0.005
_PROC = os.path.exists("/proc/self/environ")
_PR_GET_CHILD_SUBREAPER = 37
_GONE_OR_NOT_OURS = (psutil.Error, ProcessLookupError, FileNotFoundError, PermissionError, ChildProcessError)


class Tree:
    """A leader, its session, its descendants, and whatever inherited its mark in the environment.

    The mark finds a daemon that left the session and lost its parent. Several threads may use one tree.
    """

    def __init__(self, mark: str) -> None:
        self.mark = mark
        self.ended = False  # a whole search has found nothing alive
        self._pid: int | None = None
        self._known: dict[int, psutil.Process] = {}  # psutil checks the start time, so a reused pid is safe
        self._unsure = False  # a step has failed since the last search began
        self._owner = os.getpid()

    def lead(self, pid: int) -> None:
        self._pid = pid
        self._try(self._add, pid)

    def remember(self) -> None:
        """Record the descendants now, since an orphan cannot be traced to its parent."""
        visited: set[int] = set()
        for pid, process in self._known.copy().items():
            if self._try(process.is_running) is False:
                self._known.pop(pid, None)
            elif pid not in visited:
                found = {child.pid: child for child in self._try(_descendants, process) or ()}
                self._known.update(found)
                visited.update(found)

    def survey(self) -> None:
        """Called at each health check. A host that adopts orphans must also find and collect the dead ones."""
        if self._try(_adopts_orphans):
            self._search()
        else:
            self.remember()

    def kill_group(self) -> None:
        """Kill the process group without a full search, since a replacement is about to start."""
        self.remember()
        self._signal_group(signal.SIGKILL)

    def end(self, seconds: float, *, gently: bool) -> Iterator[float]:
        """The stop ladder: wait, then SIGTERM, then SIGKILL. It yields pauses, for a sync or async caller to sleep."""
        if os.getpid() != self._owner:
            return
        give_up = time.monotonic() + seconds
        self.remember()
        if gently and (leader := self._known.get(self._pid or 0)):
            yield from pauses_while(lambda: self._alive(leader), seconds * 0.4)
        if left := self._search():
            self._signal(signal.SIGTERM)
            self._signal(signal.SIGCONT)  # a stopped process cannot act on SIGTERM
            yield from pauses_while(self._any_alive, seconds * (0.4 if gently else 0.1))
        while left and (left := self._search()):  # again and again, since a process may fork as it is killed
            self._signal(signal.SIGKILL)
            yield from pauses_while(self._any_alive, min(0.2, seconds * 0.2))
            if time.monotonic() > give_up:
                left = self._search()
                break
        self.ended = not left and not self._unsure

    def _try(self, step: Callable[..., T], *args: Any) -> T | None:
        try:
            return step(*args)
        except _GONE_OR_NOT_OURS:
            pass
        except Exception:
            self._unsure = True
        return None

    def _add(self, pid: int) -> None:
        self._known[pid] = psutil.Process(pid)

    def _search(self) -> bool:
        """Read the whole process table, and say whether any process of the tree is alive."""
        self._unsure = False
        for pid in self._try(psutil.pids) or ():
            if pid != self._owner and self._try(self._belongs, pid):
                self._try(self._add, pid)
        self.remember()
        alive = self._any_alive()
        for process in self._known.copy().values():
            self._try(self._collect, process)
        return alive

    def _belongs(self, pid: int) -> bool:
        if os.getsid(pid) == self._pid:
            return True
        if _PROC:
            with open(f"/proc/{pid}/environ", "rb", buffering=0) as file:  # psutil would parse every variable
                return self.mark.encode() in file.read()
        with contextlib.suppress(SystemError):  # how psutil on macOS may report another user's process
            return self.mark in psutil.Process(pid).environ()
        return False

    def _collect(self, process: psutil.Process) -> None:
        """A host that is PID 1 or a subreaper adopts orphans. We wait by id, to leave its own children alone."""
        if process.pid != self._pid and process.is_running() and process.ppid() == self._owner:
            os.waitpid(process.pid, os.WNOHANG)

    def _alive(self, process: psutil.Process) -> bool:
        alive = self._try(_is_alive, process)
        return self._exists(process.pid) if alive is None else alive

    def _any_alive(self) -> bool:
        if any(map(self._alive, self._known.copy().values())):
            return True
        return self._unsure and self._pid is not None and self._exists(-self._pid)

    def _exists(self, pid: int) -> bool:
        """A negative id names a group. This needs no descriptor, but takes a zombie for a live process."""
        with contextlib.suppress(OSError):
            os.kill(pid, 0)
            return True
        return False

    def _signal(self, number: int) -> None:
        for process in self._known.copy().values():
            self._try(process.send_signal, number)
        if self._unsure:
            self._signal_group(number)

    def _signal_group(self, number: int) -> None:
        if self._pid and os.getpid() == self._owner:
            self._try(os.killpg, self._pid, number)


def memory_of(pid: int) -> int | None:
    """Resident bytes of a process and its descendants, or ``None`` if that cannot be read now."""
    total = 0
    with contextlib.suppress(OSError, psutil.Error):
        leader = psutil.Process(pid)
        for process in [leader, *_descendants(leader)]:
            with contextlib.suppress(psutil.Error):
                total += process.memory_info().rss
        return total or None
    return None


def pauses_while(condition: Callable[[], bool], seconds: float) -> Iterator[float]:
    until = time.monotonic() + seconds
    while condition() and time.monotonic() < until:
        yield _POLL


def sleep_through(*ladders: Iterator[float]) -> None:
    """Run stop ladders side by side, to their ends."""
    while ladders := tuple(ladder for ladder in ladders if next(ladder, None)):
        time.sleep(_POLL)


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        # A zombie that still has threads is only part way out.
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    return False


def _descendants(process: psutil.Process) -> list[psutil.Process]:
    if not KERNEL_LISTS_CHILDREN:
        return process.children(recursive=True)
    found = [process]
    for parent in found:  # it grows as we go
        for pid in _children(parent.pid):
            with contextlib.suppress(psutil.Error):
                found.append(psutil.Process(pid))
    return found[1:]


def _children(pid: int) -> Iterator[int]:
    with contextlib.suppress(*_GONE_OR_NOT_OURS):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(*_GONE_OR_NOT_OURS), open(f"/proc/{pid}/task/{thread}/children", "rb") as file:
                yield from map(int, file.read().split())


def _adopts_orphans() -> bool:
    subreaper = ctypes.c_int()
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_GET_CHILD_SUBREAPER, ctypes.byref(subreaper), 0, 0, 0)
    return os.getpid() == 1 or bool(subreaper.value)


def _reap() -> None:
    """Follow ``watch|forget|end MARK PID`` lines. The end of input means that the host is gone."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # a signal meant for the host must spare us
        signal.signal(number, signal.SIG_IGN)
    trees: dict[str, Tree] = {}
    for line in sys.stdin:
        verb, mark, pid = line.split()
        if verb == "watch":
            trees[mark] = Tree(mark)
            if int(pid):
                trees[mark].lead(int(pid))
        elif (tree := trees.pop(mark, None)) and verb == "end":
            sleep_through(tree.end(0.5, gently=False))
    sleep_through(*(tree.end(2.0, gently=True) for tree in trees.values()))


if __name__ == "__main__":
    _reap()
