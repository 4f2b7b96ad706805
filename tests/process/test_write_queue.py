"""Calls that wait in our own queue, behind a server that is not reading."""

import json
import sys
from types import SimpleNamespace

import pytest

from crewai_mcp_toolbox import MCPTimeoutError
from crewai_mcp_toolbox.runtime.deadline import Deadline
from crewai_mcp_toolbox.transports import stdio
from crewai_mcp_toolbox.transports.base import Exchange
from crewai_mcp_toolbox.transports.stdio import Outbox
from support import kill, until

OVERFILLS_THE_PIPE = {"data": "x" * 2_000_000}


@pytest.fixture
def blocked(faulty):
    """A server that reads nothing until its gate opens, and a call that is partly written to it."""
    server = faulty({"tools": ["hold", "echo", "result"]})
    with server.client() as client:
        held = client.submit("hold")
        until(server.calls)
        partial = client.submit("echo", OVERFILLS_THE_PIPE)
        until(lambda: client.status()[0].in_flight == 2)
        yield SimpleNamespace(server=server, client=client, held=held, partial=partial)


def test_a_queued_call_that_is_given_up_is_never_sent(blocked):
    client = blocked.client
    futures = [client.submit("echo", {"n": n}) for n in range(20)]
    until(lambda: client.status()[0].in_flight == 22)
    with pytest.raises(MCPTimeoutError, match="Nothing was sent"):
        client.call_tool("echo", {"n": "late"}, timeout=0.05)
    assert all(future.cancel() for future in futures[::2])
    until(lambda: client.status()[0].in_flight == 12)
    blocked.server.open_gate()
    assert [json.loads(future.result().text)["n"] for future in futures[1::2]] == list(range(1, 20, 2))
    assert [args["n"] for _, args in blocked.server.calls()[2:]] == list(range(1, 20, 2))
    assert not blocked.server.journal("cancelled")


def test_a_partly_written_call_is_completed_and_its_cancellation_passes_the_backlog(blocked):
    client, server = blocked.client, blocked.server
    backlog = [client.submit("echo", {"n": n}) for n in range(3)]
    until(lambda: client.status()[0].in_flight == 5)
    assert blocked.partial.cancel()
    until(lambda: client.status()[0].in_flight == 4)
    server.open_gate()
    assert all(future.result().text for future in backlog)
    events = [json.loads(line)["event"] for line in (server.folder / "journal").read_text().splitlines()]
    assert [each for each in events if each in ("call", "cancelled")] == ["call"] * 2 + ["cancelled"] + ["call"] * 3
    assert "list" in events[events.index("call") : -3]  # the probe that follows a cancellation did not wait either
    assert len(server.launches()) == 1


def test_closing_sends_nothing_that_was_queued(blocked):
    queued = blocked.client.submit("echo")
    until(lambda: blocked.client.status()[0].in_flight == 3)
    blocked.client.close()
    assert (blocked.partial.exception().sent, queued.exception().sent) == (True, False)


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS does not tell how far a pipe was read")
def test_a_call_left_unread_in_the_pipe_of_a_dead_server_goes_to_the_next(faulty, monkeypatch):
    """As when a launcher outlives its server for a moment, and holds the pipe open."""
    monkeypatch.setattr(stdio, "_DYING", 600)
    server = faulty()
    with server.client() as client:
        client.call_tool("stop_reading")
        unread = client.submit("echo")
        until(lambda: client.status()[0].in_flight)
        kill(server.launches()[0])
        assert unread.result().text == "{}"
    assert [tool for tool, _ in server.calls()] == ["stop_reading", "echo"]


def test_a_call_to_a_server_that_has_closed_its_stdin_goes_to_the_next(faulty):
    server = faulty({"tools": ["close_stdin", "echo"]})
    with server.client() as client:
        client.call_tool("close_stdin")
        assert client.call_tool("echo").text == "{}"
        assert "closed its stdin" in client.status()[0].last_error
    assert len(server.launches()) == 2


def request(number, seconds=600, **options):
    return Exchange(Deadline(seconds, "timeout"), "a call", id=number, **options)


def test_the_order_of_leaving():
    outbox = Outbox()
    outbox.add(b"first call", request(1))
    outbox.add(b"dropped call", request(2))
    outbox.add(b"call out of time", request(3, seconds=0))
    outbox.add(b"last call", request(4))
    outbox.add(b"reply", None)
    outbox.add(b"ping", request(5, background=True))
    outbox.add(b"dropped ping", request(6, background=True))
    outbox.drop(2)
    outbox.drop(6)
    outbox.add(large := b"x" * 5000, request(7))
    assert next(outbox.take())[0][0] == b"reply"  # the pipe was full, so it keeps its place
    batches = [[line for line, _ in batch] for batch in outbox.take()]
    assert batches == [[b"reply", b"ping"], [b"first call", b"last call"], [large]]
    assert not list(outbox.take())
