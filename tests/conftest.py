import contextlib
import gc
import itertools
import os
import re
import signal
import socket
import ssl
import sys
import threading
import time
import uuid

import psutil
import pytest

from clock import Clock
from memory import install
from scripted_llm import ScriptedLLM
from support import WINDOWS, WINE, Faulty, alive

os.environ.update(
    OTEL_SDK_DISABLED="true",
    CREWAI_DISABLE_TELEMETRY="true",
    CREWAI_TRACING_ENABLED="false",
    CREWAI_DISABLE_VERSION_CHECK="true",
    GRADIO_ANALYTICS_ENABLED="False",
    ANONYMIZED_TELEMETRY="False",
    PATH=os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),  # for uvx, python and crewai-mcp
)

os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of hundreds of subprocesses compiles the package again

# A background job ignores SIGINT, and so would every process that a test sends Ctrl-C to.
signal.signal(signal.SIGINT, signal.default_int_handler)

if WINE:  # It refuses these options, which Anthropic's SDK sets wherever Python names them.
    del socket.TCP_KEEPCNT, socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL

# Threads that CrewAI starts once and keeps for the life of the process.
FRAMEWORK_THREADS = re.compile(r"CrewAI|LanceDB")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the examples, clean installs and other slow tests")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The frameworks' objects stay for good. Each full collection would go through them for a quarter of a second."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def is_wines_desktop(process):
    """Wine starts it as a child of whichever process first needs it."""
    with contextlib.suppress(psutil.Error, OSError):  # by its command line, since name() fails under Wine
        return WINE and process.cmdline()[1:] == ["/desktop"]


@pytest.fixture(autouse=True)
def no_leaks(monkeypatch, tmp_path_factory):
    """Fails a test that leaves a process or a thread. Servers inherit the mark, so orphans are found too."""
    mark = f"CREWAI_MCP_TREE_TEST{uuid.uuid4().hex}"
    monkeypatch.setenv(mark, "1")
    monkeypatch.setenv("CREWAI_STORAGE_DIR", str(tmp_path_factory.getbasetemp() / "crewai"))
    threads, earlier = set(threading.enumerate()), set(psutil.pids())

    def leaked_processes():
        found = set()
        for pid in set(psutil.pids()) - earlier:  # only new ones are looked into, which keeps this cheap
            with contextlib.suppress(psutil.Error, OSError, SystemError):  # the last two from protected processes
                process = psutil.Process(pid)
                is_descendant = any(parent.pid == os.getpid() for parent in process.parents())
                if is_descendant or (mark in process.environ() and alive(pid)):
                    found.add(process)
        return {process for process in found if not is_wines_desktop(process)}

    def leaked_threads():
        return [t.name for t in threading.enumerate() if t not in threads and not FRAMEWORK_THREADS.match(t.name)]

    yield
    deadline = time.monotonic() + 5
    while (leaked_threads() or leaked_processes()) and time.monotonic() < deadline:
        time.sleep(0.005)
    processes = leaked_processes()
    commands = [process.as_dict(["pid", "ppid", "cmdline"]) for process in processes if process.is_running()]
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    assert not processes, commands
    assert not leaked_threads()


@pytest.fixture
def faulty(tmp_path):
    """``faulty(plan, ...)`` prepares a misbehaving server, with one plan per launch."""
    numbers = itertools.count()
    return lambda *plans: Faulty(tmp_path / f"server{next(numbers)}", *plans)


@pytest.fixture
def memory(monkeypatch):
    """``memory()`` makes a server that needs no process; see memory.py."""
    return install(monkeypatch)


@pytest.fixture
def clock(monkeypatch):
    """``clock.advance(seconds)`` lets that time pass at once."""
    import crewai_mcp_toolbox.client  # noqa: F401 - the clock reaches only the modules that are loaded

    return Clock(monkeypatch)


@pytest.fixture
def llm(monkeypatch):
    # Each provider's client would spend most of a test's time on loading certificates, which loopback does not need.
    monkeypatch.setattr(ssl.SSLContext, "load_verify_locations", lambda *_, **__: None)
    with contextlib.closing(ScriptedLLM()) as scripted:
        yield scripted


@pytest.fixture
def own_tokens(tmp_path, monkeypatch):
    """Keeps OAuth tokens under ``tmp_path``, away from the user's own."""
    monkeypatch.setenv("WIN_PD_OVERRIDE_LOCAL_APPDATA" if WINDOWS else "XDG_DATA_HOME", str(tmp_path))
