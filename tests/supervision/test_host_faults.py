"""The host misbehaves."""

import asyncio
import gc
import io
import json
import os
import random
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from crewai_mcp_toolbox import MCPConnectionError, ServerState
from support import alive, needs_fork, needs_signals, open_descriptors, run_python, until, windows_lacks

SLOW = pytest.mark.slow  # each host is a new Python, so the default suite runs only the most different cases


@pytest.mark.parametrize(
    ("ending", "sent"),
    [
        ("pass", None),
        pytest.param("with client: raise ValueError", None, marks=SLOW),
        pytest.param("os._exit(0)", None, marks=SLOW),
        pytest.param("client.call_tool('sleep')", "SIGINT", marks=[needs_signals, SLOW]),
        pytest.param("client.call_tool('sleep')", "SIGTERM", marks=[needs_signals, SLOW]),
        ("client.call_tool('sleep')", "kill"),
    ],
)
def test_however_the_host_ends_no_process_is_left(faulty, ending, sent):
    server = faulty({"stubborn": True, "children": True})
    body = f"client.start(); print(flush=True); input()\n{ending}"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", server.host_script(body)], **pipes) as host:
        host.stdout.readline()
        family = [process.pid for process in psutil.Process(host.pid).children(recursive=True)]
        host.stdin.write(b"\n")
        host.stdin.flush()
        if sent:
            until(server.calls)
            host.kill() if sent == "kill" else host.send_signal(getattr(signal, sent))
        host.wait(30)
        assert b"Exception ignored" not in host.stderr.read()
    until(lambda: not server.survivors() and not any(map(alive, family)), 5)
    assert bool(server.journal("cancelled")) == (sent == "SIGINT")


@needs_fork
@pytest.mark.slow
def test_a_forked_child_that_outlives_a_killed_host_does_not_keep_its_servers(faulty):
    server = faulty({"stubborn": True})
    body = """
        client.start()
        if os.fork() == 0:
            sys.stdin.read()
            os._exit(0)
        os.kill(os.getpid(), 9)
    """
    with subprocess.Popen([sys.executable, "-c", server.host_script(body)], stdin=subprocess.PIPE) as host:
        host.wait(60)
        until(lambda: server.launches() and not server.survivors(), 5)


@needs_fork
@pytest.mark.parametrize(
    "ending", [pytest.param("client.close()", marks=SLOW), pytest.param("os._exit(0)", marks=SLOW), "pass"]
)
def test_a_forked_child_gets_servers_of_its_own(faulty, ending):
    server = faulty()
    body = f"""
        pending = client.submit("sleep", {{"seconds": 1}})
        client.call_tool("echo")
        if (child := os.fork()) == 0:
            assert pending.done()
            assert client.call_tool("echo", {{"from": "child"}}).text
            {ending}
            sys.exit(0)
        assert os.waitpid(child, 0)[1] == 0
        assert pending.result().text
        client.call_tool("echo")
        assert client.status()[0].respawns == 0
    """
    assert run_python("-W", "ignore::DeprecationWarning", "-c", server.host_script(body)).stderr == ""
    parent, child = server.launches()
    assert [entry["pid"] for entry in server.journal("call")] == [parent, parent, child, parent]


@needs_fork
@pytest.mark.slow
def test_a_multiprocessing_pool(faulty):
    server = faulty()
    body = """
        def work(n):
            return client.call_tool("echo", {"n": n}).text
        with client, multiprocessing.get_context("fork").Pool(2) as pool:
            assert pool.map(work, range(8)) == [work(n) for n in range(8)]
    """
    run_python("-c", server.host_script(body))
    assert len(server.calls()) == 16


@windows_lacks("child watchers")
@pytest.mark.skipif(sys.version_info >= (3, 12), reason="child watchers are deprecated there")
@pytest.mark.slow
def test_a_host_with_its_own_child_watcher(faulty):
    body = """
        asyncio.set_child_watcher(asyncio.SafeChildWatcher())
        with client:
            print(client.call_many([("crash", {"code": 6})])[0], client.call_tool("echo").text)
    """
    assert "exit code 6" in run_python("-c", faulty().host_script(body)).stdout


def test_the_hosts_wake_up_for_signals_is_left_alone(faulty):
    ours, other = socket.socketpair()
    with ours, other:
        ours.setblocking(False)
        previous = signal.set_wakeup_fd(ours.fileno())
        try:
            with faulty().client():
                pass
        finally:
            current = signal.set_wakeup_fd(previous)
        assert current == ours.fileno()


def test_opened_in_one_thread_and_closed_in_another(faulty):
    server = faulty()
    client = server.client()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(client.start).result()
    assert client.call_tool("echo").text == "{}"  # the opening thread is gone
    client.close()
    assert server.survivors() == []


def test_one_client_from_several_loops_and_tasks(faulty):
    server = faulty()
    client = server.client()
    asyncio.run(client.__aenter__())
    with ThreadPoolExecutor(4) as pool:
        texts = list(pool.map(lambda n: asyncio.run(client.acall_tool("echo", {"n": n})).text, range(20)))
    asyncio.run(client.__aexit__(None, None, None))
    assert texts == [f'{{"n": {n}}}' for n in range(20)]
    assert (len(server.launches()), server.survivors()) == (1, [])


def test_the_sync_api_inside_a_running_loop_with_no_real_stderr(faulty, monkeypatch):
    monkeypatch.setattr(sys, "stderr", io.StringIO())

    async def main():
        with faulty().client() as client:
            return client.call_tool("stderr").text

    assert asyncio.run(main()) == "{}"


def test_async_with_cancelled_during_start_up(faulty):
    server = faulty({"gate": True})

    async def main():
        task = asyncio.ensure_future(server.client().__aenter__())
        await asyncio.to_thread(until, server.launches)  # so the loop is not blocked either
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert server.survivors() == []

    asyncio.run(main())


def test_dropping_the_last_reference_stops_the_servers_but_not_under_a_call(faulty):
    server = faulty()
    future = server.client().submit("sleep", {"seconds": 0.2})
    gc.collect()
    assert future.result().text
    until(lambda: not server.survivors())


def test_use_after_close_is_an_error_until_it_is_reopened(faulty):
    client = faulty().client()
    for _ in range(2):
        with client:
            assert client.call_tool("echo").text == "{}"
        client.close()
        with pytest.raises(MCPConnectionError, match="closed") as caught:
            client.call_tool("echo")
        assert not caught.value.sent
        assert client.status()[0].state is ServerState.STOPPED


@pytest.mark.parametrize("phase", ["call", "start-up", "respawn", "restart"])
def test_close_wakes_every_waiter_and_nothing_starts_afterwards(faulty, phase):
    server = faulty(*{"call": [{}], "start-up": [{"gate": True}]}.get(phase, [{}, {"gate": True}]))
    client = server.client()
    with ThreadPoolExecutor(1) as pool:
        waiters = []
        if phase == "respawn":
            client.call_many([("crash", {})])
        if phase == "restart":
            client.start()
            waiters.append(pool.submit(client.restart))
        launches = 2 if phase in ("respawn", "restart") else 1
        if launches == 2:
            until(lambda: len(server.launches()) == 2)
        waiters += [client.submit("sleep") for _ in range(5)]
        until(lambda: len(server.calls()) == 5 if phase == "call" else server.launches())
        client.close()
        errors = [waiter.exception(10) for waiter in waiters]
    assert all(isinstance(error, MCPConnectionError) and error.sent == (phase == "call") for error in errors)
    assert (len(server.launches()), server.survivors()) == (launches, [])


@pytest.mark.slow
def test_close_at_random_moments(faulty):
    chance, server = random.Random(1), faulty()
    descriptors = None
    for _ in range(40):
        client = server.client()
        futures = [client.submit(name) for name in ("echo", "crash", "echo")]
        time.sleep(chance.choice([0, 0.001, 0.005, 0.05]) * chance.random() * 3)  # the moment is the input
        client.close()
        assert all(future.done() for future in futures)
        assert server.survivors() == []
        descriptors = descriptors or open_descriptors()
    assert open_descriptors() <= descriptors


def test_if_the_worker_thread_dies_every_pending_future_fails(faulty):
    server = faulty()
    with server.client() as client:
        future = client.submit("sleep")
        until(server.calls)
        (worker,) = [thread for thread in threading.enumerate() if thread.name == "mcp-worker"]
        worker._loop.call_soon_threadsafe(sys.exit)
        assert "worker thread died" in str(future.exception(10))
        until(lambda: not server.survivors())
        assert client.call_tool("echo").text == "{}"


def test_a_respawn_works_after_the_host_has_changed_directory(faulty, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with faulty().client() as client:
        os.chdir("/")
        client.restart()
        assert json.loads(client.call_tool("env").text)["cwd"] == str(tmp_path)


def test_cancelling_one_start_leaves_another_alone(faulty):
    server = faulty({"gate": True})
    client = server.client()

    async def main():
        first, second = (asyncio.ensure_future(client.astart()) for _ in range(2))
        await asyncio.to_thread(until, server.launches)
        first.cancel()
        await asyncio.wait([first])
        server.open_gate()
        await second

    asyncio.run(main())
    with client:
        assert client.status()[0].pid == server.launches()[0]
    assert server.survivors() == []
