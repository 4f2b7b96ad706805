"""The server misbehaves. The judges are its own journal and the process table."""

import asyncio
import concurrent.futures
import json
import subprocess
import sys
import time

import psutil
import pytest

from crewai_mcp_toolbox import (
    MCPClient,
    MCPConnectionError,
    MCPProcessError,
    MCPTimeoutError,
    MCPToolNotFoundError,
    ServerState,
)
from support import KILLED, WINDOWS, alive, freeze, kill, needs_signals, thaw, until

WATCHFUL = {"health_check_interval": 0.05, "health_check_timeout": 0.4}


def echo(client, **options):
    assert json.loads(client.call_tool("echo", {"n": 1}, **options).text) == {"n": 1}


def crash(client, **arguments):
    with pytest.raises(MCPConnectionError, match="MCP server connection lost") as caught:
        client.call_tool("crash", arguments)
    assert caught.value.sent
    return str(caught.value)


def state(client):
    return client.status()[0].state


@pytest.mark.parametrize("code", [0, 3])
@pytest.mark.parametrize("children", [False, True], ids=["alone", "grandchildren hold the pipes"])
def test_death_mid_call_fails_it_once_and_the_next_call_works(faulty, code, children, caplog):
    server = faulty({"children": children}, {})
    with server.client() as client:
        assert f"exit code {code}" in crash(client, code=code)
        echo(client)
        until(lambda: len(server.survivors()) == 1)
    assert [tool for tool, _ in server.calls()] == ["crash", "echo"]
    assert f"MCP stdio server lost (exit code {code}); restarting (1/3)" in caplog.text


def test_a_kill_fails_every_call_in_flight_and_replays_none(faulty):
    server = faulty()
    with server.client() as client:
        futures = [client.submit("sleep", {"n": n}) for n in range(5)]
        until(lambda: len(server.calls()) == 5)
        kill(client.status()[0].pid)
        assert all(KILLED in str(future.exception(10)) for future in futures)
        echo(client)
    assert len(server.calls()) == 6


def test_a_reply_written_just_before_the_exit_arrives(faulty):
    with faulty().client() as client:
        assert client.call_tool("crash", {"reply_first": True}).text == "last words"


def test_a_death_while_idle_costs_no_call_however_soon_it_comes(faulty):
    server = faulty()
    with server.client(config={"max_respawns": 20}) as client:
        for _ in range(20):
            kill(server.launches()[-1])
            echo(client)
    assert (len(server.calls()), len(server.launches())) == (20, 21)


def test_the_fourth_crash_is_not_respawned_until_restart(faulty):
    server = faulty()
    with server.client() as client:
        for _ in range(4):
            crash(client, code=7)
        with pytest.raises(MCPProcessError, match=r"budget is spent.*restart\(\)") as caught:
            echo(client)
        assert (caught.value.exit_code, caught.value.stderr_tail) == (7, "dying now")
        assert (state(client), len(server.launches())) == (ServerState.FAILED, 4)
        client.restart()
        crash(client)
        echo(client)


def test_the_budget_comes_back_through_the_window(faulty):
    def works():
        return not isinstance(client.call_many([("echo", {})])[0], MCPProcessError)

    with faulty().client(config={"max_respawns": 1, "respawn_window": 1.5}) as client:
        while state(client) is not ServerState.FAILED:
            client.call_many([("crash", {})])
        until(works)


def test_a_respawn_fails_to_start_and_a_later_one_works(faulty):
    server = faulty({}, {"exit": 5}, {"exit": 5}, {})
    with server.client() as client:
        crash(client)
        with pytest.raises(MCPProcessError, match="no database"):
            echo(client)
        echo(client)
        assert client.status()[0].respawns == 3


def test_a_crowd_of_callers_shares_one_retry(faulty):
    server = faulty({}, {"exit": 5})
    with server.client(config={"max_respawns": 50}) as client:
        crash(client)
        until(lambda: "no database" in client.status()[0].last_error)
        assert all(isinstance(error, MCPProcessError) for error in client.call_many([("echo", {})] * 20))
        assert len(server.launches()) <= 4


def test_it_comes_back_with_other_tools(faulty):
    server = faulty({}, {"tools": ["fresh"], "gate": True})
    with server.client() as client:
        crash(client)
        waiting = client.submit("echo")
        server.open_gate()
        with pytest.raises(MCPToolNotFoundError, match="no longer offered"):
            waiting.result()
        assert [tool.name for tool in client.list_tools()] == ["fresh"]
        assert client.call_tool("fresh").text == "{}"


def test_a_call_waiting_for_a_respawn_runs_out_unsent(faulty):
    server = faulty({}, {"gate": True})
    with server.client() as client:
        crash(client)
        with pytest.raises(MCPTimeoutError, match="Nothing was sent"):
            echo(client, timeout=0.2)
        server.open_gate()
        echo(client)
    assert len(server.calls()) == 2


def test_it_closes_stdout_and_lives_on(faulty):
    server = faulty()
    with server.client() as client:
        with pytest.raises(MCPConnectionError, match="closed its stdout"):
            client.call_tool("close_stdout")
        echo(client)
        until(lambda: not alive(server.launches()[0]))


def test_it_stops_reading_while_we_write_ten_megabytes(faulty, clock):
    server = faulty()
    with server.client(config={**WATCHFUL, "health_check_timeout": 1}) as client:
        client.call_tool("stop_reading", {"after_bytes": 100_000})
        large = client.submit("echo", {"data": "x" * 10_000_000}, timeout=5)
        until(lambda: server.journal("stopped_reading"))
        clock.advance(5)
        assert isinstance(large.exception(), MCPTimeoutError) and "may have run" in str(large.exception())
        echo(client)  # queued behind the big one and never written, so the next process gets it
    assert [tool for tool, _ in server.calls()] == ["stop_reading", "echo"]


def test_frozen_while_idle_is_replaced(faulty):
    server = faulty()
    with server.client(config=WATCHFUL) as client:
        freeze(server.launches()[0])
        until(lambda: len(server.launches()) == 2 and not alive(server.launches()[0]))
        echo(client)
        assert "hung" in client.status()[0].last_error


def test_steady_traffic_cannot_hide_a_freeze(faulty):
    server = faulty()
    with server.client(config=WATCHFUL) as client:
        freeze(server.launches()[0])
        until(lambda: client.submit("echo", timeout=0.5) and len(server.launches()) == 2)
        echo(client)


def test_busy_in_a_blocking_tool_is_left_alone(faulty):
    server = faulty({"blocking": True})
    with server.client(config={"health_check_interval": 0.05, "health_check_timeout": 0.25}) as client:
        client.call_tool("sleep", {"seconds": 2})
        until(lambda: len(server.journal("ping")) >= 3)
    assert len(server.launches()) == 1


@pytest.mark.parametrize(("ping", "proof"), [("reject", "ping"), ("ignore", "list")])
def test_a_server_that_will_not_be_pinged_is_left_alone(faulty, ping, proof):
    server = faulty({"ping": ping})
    with server.client(config=WATCHFUL):
        until(lambda: len(server.journal(proof)) >= 6)
    assert len(server.launches()) == 1


@pytest.mark.parametrize(
    ("plan", "code", "words"),
    [({"exit": 2}, 2, "no database"), ({"exit": 0}, 0, "no database"), ({"handshake": "die"}, 4, "handshake trouble")],
)
def test_a_failed_start_gives_exit_code_and_stderr_and_leaves_nothing(faulty, plan, code, words):
    server = faulty({**plan, "children": True})
    client = server.client()
    with pytest.raises(MCPProcessError, match=f"(?s)exit code {code}.*{words}") as caught:
        client.start()
    assert caught.value.exit_code == code
    assert (len(server.launches()), server.survivors()) == (1, [])
    assert words in client.status()[0].last_error


def test_it_never_answers_initialize(faulty):
    server = faulty({"handshake": "ignore", "stubborn": True})
    with pytest.raises(MCPTimeoutError, match="worker_startup_timeout"):
        server.client(config={"worker_startup_timeout": 1}).start()
    assert server.survivors() == []


def test_an_unknown_revision_is_refused(faulty):
    with pytest.raises(MCPProcessError, match="1999-01-01"):
        faulty({"version": "1999-01-01"}).client().start()


@pytest.mark.parametrize(
    ("program", "remedy"), [("npx", "Install Node.js"), ("uvx", "pip install uv"), ("nope", "full path")]
)
def test_a_missing_program_says_what_to_install(program, remedy, tmp_path):
    with pytest.raises(FileNotFoundError, match=remedy) as caught:
        MCPClient(program, env={"PATH": str(tmp_path)}).start()
    assert isinstance(caught.value, MCPProcessError)


def test_a_program_that_cannot_be_run_says_why(tmp_path):
    (tmp_path / "server.py").touch()
    with pytest.raises(MCPProcessError, match="Check the path and its permissions" if WINDOWS else "Permission denied"):
        MCPClient(tmp_path / "server.py").start()


def test_the_stop_ladder_ends_a_stubborn_server_and_all_its_children(faulty):
    server = faulty({"stubborn": True, "children": True})
    with server.client(config={"shutdown_timeout": 2}):
        assert len(server.survivors()) == 5
    assert server.survivors() == []
    assert server.journal("eof") and (WINDOWS or server.journal("sigterm"))


def test_a_clean_exit_is_swept_too(faulty):
    server = faulty({"children": True})
    with server.client(config={"shutdown_timeout": 1}):
        pass
    assert server.survivors() == []


@needs_signals
def test_a_stopped_server_is_woken_to_take_sigterm(faulty):
    server = faulty({"stubborn": True})
    with server.client(config={"shutdown_timeout": 2}):
        freeze(server.launches()[0])
    assert server.journal("sigterm") and server.survivors() == []


@pytest.mark.parametrize("how", ["timeout", "per_call_timeout", "tool_execution_timeout", "future", "task"])
def test_giving_up_cancels_at_the_server(faulty, clock, how):
    server = faulty()

    async def cancel_a_task():
        task = asyncio.ensure_future(client.acall_tool("sleep"))
        await asyncio.to_thread(until, server.calls)
        task.cancel()

    with server.client(config={how: 5} if how.endswith("_timeout") else None) as client:
        if how == "task":
            asyncio.run(cancel_a_task())
        elif how == "future":
            future = client.submit("sleep")
            until(server.calls)
            assert future.cancel()
            assert concurrent.futures.wait([future], 10).done
        else:
            with clock.advancing(5, when=server.calls), pytest.raises(TimeoutError, match=f"within {how} "):
                client.call_tool("sleep", timeout=5 if how == "timeout" else None)
        assert until(lambda: server.journal("cancelled"))[0]["id"] == server.journal("call")[0]["id"]
        if how in ("task", "future"):  # nobody waited for the call to unwind, and the notice leaves first
            until(lambda: client.status()[0].in_flight == 0)
        assert client.status()[0].in_flight == 0


def test_an_earlier_timeout_does_not_cost_a_blocking_call_its_excuse(faulty):
    server = faulty({"blocking": True})
    with server.client(config={"health_check_interval": 0.2, "health_check_timeout": 0.2}) as client:
        with pytest.raises(MCPTimeoutError):
            client.call_tool("raw", {"lines": []}, timeout=0.01)
        assert client.call_tool("sleep", {"seconds": 1.5}).text


@pytest.mark.parametrize("first", [("raw", {"lines": []}), ("sleep", {"seconds": 1})], ids=["unanswered", "blocking"])
def test_a_blocking_call_is_not_killed_because_a_shorter_call_began_just_before_it(faulty, first):
    server = faulty({"blocking": True})
    with server.client(config={"health_check_interval": 0.05, "health_check_timeout": 0.2}) as client:
        short = client.submit(*first, timeout=0.2)
        long = client.submit("sleep", {"seconds": 1.5}, timeout=60)
        assert isinstance(short.exception(), MCPTimeoutError)
        assert long.result().text


def test_a_give_up_is_followed_by_a_probe_that_every_server_answers(faulty, clock):
    server = faulty({"ping": "ignore"})
    with server.client() as client:
        with clock.advancing(5, when=server.calls), pytest.raises(MCPTimeoutError):
            client.call_tool("raw", {"lines": []}, timeout=5)
        until(lambda: len(server.journal("list")) == 2)
    assert server.journal("ping") == []


@pytest.mark.slow
def test_a_reply_that_arrived_while_the_host_was_paused_counts(faulty):
    server, timeout = faulty({"tools": ["hold"], "note_replies": True}), 3
    body = f"""
        with client:
            print(client.call_tool("hold", timeout={timeout}).text, client.status()[0].respawns)
    """
    source = server.host_script(body, health_check_interval=0.2, health_check_timeout=1)
    with subprocess.Popen([sys.executable, "-c", source], stdout=subprocess.PIPE, text=True) as host:
        until(server.calls, 100)
        pid = psutil.Process(server.launches()[0]).ppid()  # not host.pid, behind a venv's launcher on Windows
        freeze(pid)
        try:
            server.open_gate()
            until(lambda: server.journal("call")[0]["id"] in [reply["id"] for reply in server.journal("reply")])
            time.sleep(timeout)  # the length of the pause is the input
        finally:
            thaw(pid)
        assert host.stdout.read() == "{} 0\n"


def test_with_no_budget_a_failed_start_keeps_its_own_error():
    with pytest.raises(FileNotFoundError):
        MCPClient("no-such-program", config={"max_respawns": 0}).start()
