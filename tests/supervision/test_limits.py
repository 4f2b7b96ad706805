"""idle_timeout, max_concurrency and max_memory_bytes."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from changing_server import Changing, answer, states
from crewai_mcp_toolbox import MCPConnectionError, MCPProcessError, MCPTimeoutError, ServerLost
from scripted_http import ScriptedHTTP
from support import kill, until

MB = 10**6


@pytest.fixture
def server(tmp_path):
    return Changing(tmp_path)


def test_an_idle_server_stops_stays_listed_and_wakes_outside_the_budget(server):
    with server.client(config={"idle_timeout": 0.05, "max_respawns": 0}) as client:
        for launches in (1, 2):
            until(lambda: states(client) == ["IDLE"] and not server.running())
            assert client.ready() and len(client.list_tools()) == 2
            assert len(server.launches()) == launches
            assert answer(client.call_tool("work"))["pid"] == server.launches()[launches]
        assert client.status()[0].respawns == 0


def test_a_call_in_flight_keeps_a_server_up_and_pings_do_not(server):
    with server.client(config={"idle_timeout": 0.1, "health_check_interval": 0.01}) as client:
        call = server.hold(client)
        time.sleep(0.3)
        server.set("gate")
        assert call.result()
        until(lambda: states(client) == ["IDLE"])


def test_idle_stops_that_race_with_calls_lose_nothing(server):
    def call(n):
        time.sleep(random.Random(n).uniform(0, 0.006))
        return answer(client.call_tool("work", {"n": n}))["n"]

    sent = 0
    with server.client(config={"idle_timeout": 0.002}) as client, ThreadPoolExecutor(2) as threads:
        while len(server.launches()) < 8:
            assert list(threads.map(call, [sent, sent + 1])) == [sent, sent + 1]
            sent += 2
    assert sorted(call["n"] for call in server.calls()) == list(range(sent))


def test_a_wake_that_fails_says_why_and_heals(server):
    with server.client(config={"idle_timeout": 0.05, "respawn_window": 0.4}) as client:
        until(lambda: states(client) == ["IDLE"])
        server.set("down")
        with pytest.raises(MCPProcessError, match="no database"):
            client.call_tool("work")
        assert not client.ready()
        server.clear("down")
        until(client.ready)


def test_idle_replicas_wake_as_the_load_needs_them(server):
    with server.client(replicas=3, config={"idle_timeout": 0.3, "max_concurrency": 1}) as client:
        until(lambda: states(client) == ["IDLE"] * 3)
        calls = [server.hold(client)]
        assert len(server.launches()) == 4
        calls.append(server.hold(client))
        server.set("gate")
        assert [answer(call.result())["pid"] for call in calls] == server.launches()[3:]


def test_an_idle_remote_session_is_ended_and_begun_again():
    with ScriptedHTTP() as http, http.client(config={"idle_timeout": 0.05}) as client:
        until(lambda: http.seen("DELETE"))
        assert client.call_tool("t").text == "done" and len(http.seen("initialize")) == 2


def test_calls_past_max_concurrency_wait_unsent_and_in_order(server, clock):
    with server.client(config={"max_concurrency": 2}) as client:
        first, second = server.hold(client, gate="a"), server.hold(client, gate="b")
        waiting = [client.submit("work", {"n": n}) for n in range(20)]
        with pytest.raises(MCPTimeoutError, match=r"max_concurrency.*Nothing was sent"):
            clock.run_out(client, "work")
        assert len(server.calls()) == 2 and waiting.pop(3).cancel() and client.status()[0].in_flight == 2
        server.set("a")
        assert all(call.result() for call in [first, *waiting]) and not second.done()
        assert [call["n"] for call in server.calls()[2:]] == [n for n in range(20) if n != 3]


def test_by_default_a_thousand_calls_are_in_flight(faulty):
    server = faulty({"tools": ["raw"]})
    with server.client() as client:
        unanswered = [client.submit("raw", {"lines": []}) for _ in range(1003)]
        until(lambda: len(server.calls()) >= 1000)
        assert client.status()[0].in_flight == 1000 and unanswered[0].cancel()
        until(lambda: len(server.calls()) == 1001)


def test_waiting_calls_outlive_a_crash_and_end_at_a_close(server):
    with server.client(config={"max_concurrency": 1}) as client:
        sent, waiting = server.hold(client), client.submit("work")
        kill(server.launches()[0])
        assert sent.exception().sent and answer(waiting.result())["pid"] == server.launches()[1]
        server.hold(client)
        waiting = client.submit("work")
    assert isinstance(waiting.exception(), MCPConnectionError) and not waiting.exception().sent


def test_a_server_past_its_memory_is_drained_and_replaced(server):
    events = []
    with server.client(config={"max_memory_bytes": 60 * MB}, on_event=events.append) as client:
        held = server.hold(client)
        client.call_tool("work", {"leak": 80 * MB})
        until(lambda: answer(client.call_tool("work"))["pid"] != server.launches()[0])
        server.set("gate")
        assert answer(held.result())["pid"] == server.launches()[0]
        until(lambda: server.running() == server.launches()[1:])
        assert client.status()[0].respawns == 1
    assert ["max_memory_bytes" in event.reason for event in events if isinstance(event, ServerLost)] == [True]


def test_replacements_for_memory_end_with_the_budget(server):
    with server.client(config={"max_memory_bytes": 1, "max_respawns": 1}) as client:
        until(lambda: states(client) == ["FAILED"] and not server.running())
        with pytest.raises(MCPProcessError, match=r"budget is spent.*max_memory_bytes"):
            client.call_tool("work")
        assert len(server.launches()) == 2
