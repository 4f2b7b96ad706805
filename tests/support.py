"""Helpers that the tests share."""

import contextlib
import ctypes
import importlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parent.parent
SERVERS = ROOT / "tests" / "servers"
EXAMPLES = ROOT / "examples"
CALCULATOR = str(EXAMPLES / "calculator_server.py")
EVERYTHING = ["-y", "@modelcontextprotocol/server-everything"]
FIRST_DOWNLOAD = {"worker_startup_timeout": 300}

WINDOWS = sys.platform == "win32"
WINE = WINDOWS and hasattr(ctypes.WinDLL("ntdll"), "wine_get_version")
# For servers that need no package. On Windows a venv's python.exe is a launcher, whose pid is not the server's.
BARE_PYTHON = os.path.join(sys.base_prefix, "python.exe") if WINDOWS else sys.executable
KILLED = "exit code 15" if WINDOWS else "killed by SIGKILL"  # how the loss reads after kill()


def windows_lacks(what):
    """A mark that skips a test on Windows."""
    return pytest.mark.skipif(WINDOWS, reason=f"Windows has no {what}")


def wine_cannot(what):
    """A mark that skips a test under Wine, though not on Windows itself."""
    return pytest.mark.skipif(WINE, reason=f"Wine cannot {what}")


def only_on(platform, why):
    """A mark for a test of what only this ``sys.platform`` has."""
    return pytest.mark.skipif(sys.platform != platform, reason=f"only {platform} has {why}")


needs_fork = windows_lacks("fork")
needs_signals = windows_lacks("signals that another process can send and this one handle")


def kill(pid):
    psutil.Process(pid).kill()


def with_launched(pid):
    """The process, and the interpreter behind it if it is only a venv's launcher on Windows."""
    process = psutil.Process(pid)
    children = process.children() if WINDOWS else []
    return [process, *(child for child in children if child.cmdline()[1:] == process.cmdline()[1:])]


def freeze(pid):
    """SIGSTOP, or what Windows has in its place."""
    for process in with_launched(pid):
        process.suspend()


def thaw(pid):
    for process in with_launched(pid):
        process.resume()


def python_in(venv):
    return venv / ("Scripts/python.exe" if WINDOWS else "bin/python")


def open_descriptors():
    return psutil.Process().num_handles() if WINDOWS else psutil.Process().num_fds()


def until(condition, timeout=20):
    """Wait for a condition to hold, and return its value."""
    deadline = time.perf_counter() + timeout  # which the clock fixture does not move
    while not (value := condition()):
        assert time.perf_counter() < deadline, "the condition never came to hold"
        time.sleep(0.005)
    return value


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def missing(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def need(program):
    if WINE and program in ("node", "npx"):
        pytest.skip("Wine cannot open a TCP connection for Node")
    return shutil.which(program) or missing(f"{program} is not installed")


def need_module(name):
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        missing(f"{name} is not installed")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def listening(port):
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=1):
        return True
    return False


def run_python(*args, **options):
    done = subprocess.run([sys.executable, *map(str, args)], capture_output=True, text=True, timeout=110, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def journal(folder, event):
    path = folder / "journal"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [entry for entry in map(json.loads, lines) if entry["event"] == event]


class Faulty:
    """Plans the launches of servers/faulty.py, and reads its journal."""

    def __init__(self, folder, *plans):
        folder.mkdir()
        self.folder = folder
        self.args = ["-S", str(SERVERS / "faulty.py"), str(folder)]
        self.entry = {"command": BARE_PYTHON, "args": self.args}
        self.plan(*plans)

    def plan(self, *plans):
        (self.folder / "plan.json").write_text(json.dumps(plans or [{}]))

    def open_gate(self):
        (self.folder / "gate").touch()

    def client(self, **options):
        from crewai_mcp_toolbox import MCPClient

        return MCPClient(**self.entry, **options)

    def toolset(self, **options):
        from crewai_mcp_toolbox import MCPToolSet

        return MCPToolSet(**self.entry, **options)

    def host_script(self, body, **config):
        """The source of a program that has ``client``, an unopened client of this server."""
        head = f"""
            import asyncio, multiprocessing, os, sys, time
            from crewai_mcp_toolbox import MCPClient
            client = MCPClient(**{self.entry!r}, config={ {"shutdown_timeout": 1, **config}!r})
        """
        return textwrap.dedent(head) + textwrap.dedent(body)

    def journal(self, event):
        return journal(self.folder, event)

    def calls(self):
        return [(entry["tool"], entry["args"]) for entry in self.journal("call")]

    def launches(self):
        return [entry["pid"] for entry in self.journal("launch")]

    def survivors(self):
        return list(filter(alive, [*self.launches(), *(entry["child"] for entry in self.journal("child"))]))


class Service:
    """A process that listens on a loopback port. ``{port}`` in its arguments or env is filled in."""

    def __init__(self, *argv, env=None, port=None):
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.argv = [str(word).replace("{port}", str(self.port)) for word in argv]
        self.env = {name: value.replace("{port}", str(self.port)) for name, value in (env or {}).items()}
        self.process = None

    def start(self):
        quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
        self.process = subprocess.Popen(self.argv, env={**os.environ, **self.env}, start_new_session=True, **quiet)
        until(lambda: self.process.poll() is not None or listening(self.port), 100)
        assert self.process.poll() is None, f"{self.argv} exited"
        return self

    def kill(self):
        if self.process is not None:
            with contextlib.suppress(ProcessLookupError, psutil.NoSuchProcess):
                if WINDOWS:
                    leader = psutil.Process(self.process.pid)
                    for process in [*leader.children(recursive=True), leader]:
                        process.kill()
                else:
                    os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            self.process = None
            until(lambda: not listening(self.port))

    __enter__ = start

    def __exit__(self, *_):
        self.kill()


class SDKServer(Service):
    def __init__(self, kind, folder):
        folder.mkdir(exist_ok=True)
        super().__init__(sys.executable, SERVERS / "sdk_http.py", kind, "{port}", folder)
        self.folder = folder
        self.endpoint = f"{self.url}/{'sse' if kind == 'sse' else 'mcp'}"

    def journal(self, event):
        return journal(self.folder, event)
