"""The host runs short of something, loses its reaper, or is an unusual process."""

import contextlib
import importlib.util
import os
import subprocess
import sys
import threading

import psutil
import pytest

from crewai_mcp_toolbox import MCPConnectionError, MCPProcessError
from crewai_mcp_toolbox.helpers.threads import on_worker
from crewai_mcp_toolbox.process import tree
from support import alive, freeze, kill, missing, needs_fork, only_on, run_python, until, windows_lacks

WATCHFUL = {"health_check_interval": 0.05, "health_check_timeout": 0.4, "shutdown_timeout": 1}
needs_a_limit = windows_lacks("limit on a process's handles")
needs_the_reaper = windows_lacks("reaper: a job object does its work")
needs_scans = windows_lacks("scans of the process table: a job object knows its members")


@contextlib.contextmanager
def no_descriptors():
    """Not even one that is closed meanwhile can be used again."""
    import resource

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def refuse_threads(patch):
    def start(thread):
        raise RuntimeError("can't start new thread")

    patch.setattr(threading.Thread, "start", start)


def reapers():
    found = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            found += [child.pid] if child.cmdline()[-1:] == [tree.__file__] else []
    return found


@needs_a_limit
def test_health_checks_outlive_a_shortage_of_descriptors(faulty):
    server = faulty()
    with server.client(config=WATCHFUL) as client, open(server.folder / "journal") as journal:
        journal.read()
        with no_descriptors():
            for _ in range(3):
                until(lambda: "ping" in journal.read())
            assert client.status()[0].pid
        freeze(server.launches()[-1])
        until(lambda: len(server.launches()) >= 2 and not alive(server.launches()[0]))


@needs_a_limit
def test_closing_without_descriptors_ends_the_whole_tree(faulty):
    server = faulty({"stubborn": True, "children": True})
    client = server.client(config={"shutdown_timeout": 1})
    client.start()
    with no_descriptors():
        client.close()
    assert not alive(server.launches()[0])
    until(lambda: not server.survivors())  # the daemon is found only by a scan, which falls to the reaper


@needs_a_limit
def test_a_launch_without_descriptors_says_so_and_a_later_one_works(faulty):
    with faulty().client() as client:
        with no_descriptors(), pytest.raises(MCPProcessError, match=r"Too many open files.*ulimit -n"):
            client.restart()
        client.restart()
        assert client.call_tool("echo").text == "{}"


@needs_fork
def test_a_fork_without_descriptors_still_lets_go_of_the_pipes():
    source = """
import contextlib, os, resource
from crewai_mcp_toolbox.helpers.forks import blank_descriptors
reader, writer = os.pipe()
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
with contextlib.suppress(OSError):
    while True:
        os.dup(reader)
os.set_blocking(reader, False)
blank_descriptors([writer])
assert os.write(writer, b"lost") and os.read(reader, 4) == b""
"""
    run_python("-c", source)


@needs_scans
@pytest.mark.parametrize(
    ("owner", "name", "error"),
    [
        (psutil.Process, "environ", SystemError),
        (psutil.Process, "children", OSError),
        (psutil.Process, "send_signal", MemoryError),
        (psutil, "pids", RuntimeError),
    ],
    ids=["environ", "children", "send_signal", "pids"],
)
def test_no_failing_step_skips_the_rest_of_the_stop_ladder(faulty, monkeypatch, owner, name, error):
    def fail(*_, **__):
        raise error

    server = faulty({"stubborn": True, "children": True})
    with monkeypatch.context() as patch:
        patch.setattr(tree, "_PROC", False)  # as on macOS
        patch.setattr(tree, "KERNEL_LISTS_CHILDREN", False)
        with server.client(config=WATCHFUL):
            patch.setattr(owner, name, fail)
            pings = len(server.journal("ping"))
            until(lambda: len(server.journal("ping")) >= pings + 2)
    assert not alive(server.launches()[0])
    for pid in server.survivors() if name == "environ" else ():  # only its environment gives the daemon away
        assert pid == server.journal("child")[-1]["child"]
        kill(pid)
    until(lambda: not server.survivors())


@needs_scans
def test_the_process_table_is_read_off_the_workers_loop(faulty, monkeypatch):
    places, pids = [], psutil.pids
    monkeypatch.setattr(psutil, "pids", lambda: places.append(on_worker()) or pids())
    with faulty().client() as client:
        client.call_many([("crash", {})])
        client.call_tool("echo")
    assert places and not any(places)


def test_with_no_thread_to_be_had_it_still_respawns_once_and_stops(faulty, monkeypatch):
    server = faulty({"stubborn": True, "children": True})
    with monkeypatch.context() as patch, server.client(config={"shutdown_timeout": 1}) as client:
        refuse_threads(patch)
        patch.delattr(os, "pidfd_open", raising=False)
        for _ in range(2):
            with pytest.raises(MCPConnectionError, match="exit code 7"):
                client.call_tool("crash", {"code": 7})
        assert client.call_tool("echo").text == "{}"
    assert (len(server.launches()), server.survivors()) == (3, [])


def test_a_worker_that_cannot_start_says_why_and_a_later_one_works(faulty, monkeypatch):
    client = faulty().client()
    with monkeypatch.context() as patch, pytest.raises(MCPConnectionError, match=r"could not start.*new thread"):
        refuse_threads(patch)
        client.start()
    with client:
        assert client.call_tool("echo").text == "{}"


@needs_the_reaper
def test_a_killed_reaper_is_replaced_each_time(faulty):
    server = faulty()
    with server.client():
        for _ in range(2):
            (old,) = until(reapers)
            kill(old)
            until(lambda old=old: reapers() not in ([], [old]))
    assert (len(server.launches()), reapers()) == (1, [])


@pytest.mark.slow
@needs_the_reaper
def test_the_next_reaper_knows_the_running_servers(faulty):
    server = faulty({"stubborn": True})
    body = """
        import psutil
        client.start()
        others = lambda: {child.pid for child in psutil.Process().children()} - {client.status()[0].pid}
        (old,) = others()
        os.kill(old, 9)
        while others() <= {old}:
            time.sleep(0.01)
        from crewai_mcp_toolbox.process import reaper
        with reaper.launching:  # so it has been told
            os.kill(os.getpid(), 9)
    """
    assert subprocess.run([sys.executable, "-c", server.host_script(body)], timeout=100).returncode == -9
    until(lambda: not server.survivors())


@pytest.mark.slow
@only_on("linux", "subreapers")
def test_a_host_that_adopts_orphans_collects_ours_and_no_others(faulty):
    server = faulty({"children": True})
    body = """
        import ctypes, json, psutil, subprocess
        ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER, which is what PID 1 is by nature
        own = subprocess.Popen(["sh", "-c", "exit 7"], start_new_session=True)
        with client:
            daemon = json.loads([line for line in open(sys.argv[1]) if '"child"' in line][-1])["child"]
            from crewai_mcp_toolbox.process import tree
            searches, search = [], tree.Tree._search
            tree.Tree._search = lambda self: (search(self), searches.append(1))[0]
            while not searches:
                time.sleep(0.01)
            os.kill(daemon, 9)
            while psutil.pid_exists(daemon):  # collected while its server runs
                time.sleep(0.01)
            client.call_many([("crash", {})])
            client.call_tool("echo")
        assert [child.pid for child in psutil.Process().children()] == [own.pid]
        assert own.wait() == 7
    """
    run_python("-c", server.host_script(body, health_check_interval=0.05), server.folder / "journal")


def run_patched(library, patch, source):
    if importlib.util.find_spec(library) is None:
        missing(f"{library} is not installed")
    return run_python("-W", "ignore", "-c", f"{patch}\n{source}").stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("library", "patch"),
    [
        ("eventlet", "import eventlet; eventlet.monkey_patch()"),
        ("gevent", "from gevent import monkey; monkey.patch_all(thread=False)"),
    ],
    ids=["eventlet", "gevent without threads"],
)
def test_patches_that_would_block_the_loop_are_refused(faulty, library, patch):
    server = faulty()
    body = """
        try:
            client.start()
        except Exception as error:
            print(type(error).__name__, error)
    """
    assert f"MCPConnectionError No MCP server to call: {library} has" in run_patched(
        library, patch, server.host_script(body)
    )
    assert server.launches() == []


@pytest.mark.slow
@windows_lacks("event loop whose waits gevent can patch")
def test_under_gevent_one_client_works_and_a_second_says_why_not(faulty):
    server = faulty()
    body = f"""
        import gevent
        with client:
            client.call_many([("crash", {{}})])
            calls = [gevent.spawn(client.call_tool, "echo") for _ in range(3)]
            print(*(call.get().text for call in calls))
            try:
                MCPClient(**{server.entry!r}).start()
            except Exception as error:
                print(error)
    """
    output = run_patched("gevent", "from gevent import monkey; monkey.patch_all()", server.host_script(body))
    assert output.startswith("{} {} {}\nNo MCP server to call: under gevent")
    assert (len(server.launches()), server.survivors()) == (2, [])
