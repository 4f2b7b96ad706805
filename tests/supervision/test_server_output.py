"""The server writes junk, floods, and replies that are late, malformed or huge."""

import threading
import time

import psutil
import pytest
from test_server_faults import echo

from crewai_mcp_toolbox import CallFinished, MCPConnectionError, MCPTimeoutError, MCPToolError, ServerLog
from support import until

REPLY = '{"jsonrpc":"2.0","id":$ID,"result":{"content":[{"type":"text","text":"%s"}]}}'


def test_junk_on_stdout_is_skipped_and_counted(faulty, capfd):
    with faulty({"noise": True}).client() as client:
        echo(client)
        assert client.status()[0].junk_lines == 3 * 5
    assert capfd.readouterr() == ("", "")


def test_twenty_megabytes_of_stderr_leave_a_bounded_tail(faulty):
    with faulty().client() as client:
        client.call_tool("stderr", {"times": 200_000})
        client.call_tool("stderr", {"text": "the end"})
        until(lambda: client.status()[0].stderr_tail.endswith("the end"))
        assert len(client.status()[0].stderr_tail) <= 4000


def test_a_flood_of_notifications_delays_no_reply(faulty):
    """The callback is stuck until the reply is in. Once it has caught up, it gets log messages again."""
    count, replied, caught_up, seen = 50_000, threading.Event(), threading.Event(), []

    def on_event(event):
        if isinstance(event, ServerLog):
            seen.append(event.data)
            replied.wait()
        elif isinstance(event, CallFinished):  # it is queued behind the flood
            caught_up.set()

    line = '{"jsonrpc": "2.0", "method": "notifications/message", "params": {"level": "info", "data": "last"}}'
    with faulty().client(on_event=on_event) as client:
        try:
            assert str(count) in client.call_tool("flood", {"count": count}).text
        finally:
            replied.set()
        until(caught_up.is_set)
        client.call_tool("raw", {"lines": [line, REPLY % ""]})
        until(lambda: seen[-1:] == ["last"])
    assert 1 < len(seen) < count


def test_repeated_and_unknown_replies_reach_nobody(faulty):
    stray = [REPLY.replace("$ID", other) % "stray" for other in ("999", '"abc"', "null", "[1]", "true", "2.5")]
    with faulty().client() as client:
        assert client.call_tool("raw", {"lines": [*stray, REPLY % "first", REPLY % "again"]}).text == "first"
        echo(client)


def test_a_late_reply_is_dropped(faulty):
    server = faulty({"blocking": True})
    with server.client() as client:
        with pytest.raises(MCPTimeoutError):
            client.call_tool("sleep", {"seconds": 1}, timeout=0.05)
        echo(client)


@pytest.mark.parametrize(
    "line",
    [
        '{"jsonrpc":"2.0","id":$ID}',
        '{"jsonrpc":"2.0","id":$ID,"result":"text"}',
        '{"jsonrpc":"2.0","id":$ID,"error":"oops"}',
        '{"jsonrpc":"2.0","id":$ID,"result":{"content":[',
        '{"result":{oops},"jsonrpc":"2.0","id":$ID}',
        '{"jsonrpc":"2.0","id":$ID,"result":{"structuredContent":' + "[" * 50_000 + "]" * 50_000 + "}}",
    ],
    ids=range(6),
)
def test_a_malformed_reply_fails_its_call_without_waiting_for_the_timeout(faulty, line):
    server = faulty()
    with server.client() as client:
        with pytest.raises(MCPConnectionError, match="malformed"):
            client.call_tool("raw", {"lines": [line]})
        echo(client)
    assert len(server.launches()) == 1


def test_odd_but_readable_replies_are_kept(faulty):
    with faulty().client() as client:
        assert client.call_tool("raw", {"lines": [REPLY % "caf\xe9"]}).text == "caf\ufffd"
        assert client.call_tool("raw", {"lines": [REPLY.replace("$ID", '"$ID"') % "id as text"]}).text == "id as text"
        assert client.call_tool("raw", {"lines": [f"[{REPLY % 'batched'}]"]}).text == "batched"


def test_a_cursor_that_never_ends(faulty):
    with faulty({"cursor": "circle", "tools": ["a", "b"]}).client() as client:
        assert [tool.name for tool in client.list_tools()] == ["a", "b"]
    with pytest.raises(MCPToolError, match="new cursor"):
        faulty({"cursor": "endless", "tools": ["a"]}).client().start()


def test_a_32_megabyte_reply_arrives_whole(faulty):
    with faulty().client() as client:
        assert client.call_tool("big", {"size": 32_000_000}).text == "x" * 32_000_000


@pytest.mark.parametrize("id_last", [False, True])
def test_an_oversized_reply_fails_only_its_own_call(faulty, id_last):
    server = faulty({"id_last": id_last})
    with server.client(config={"max_message_bytes": 100_000}) as client:
        bystander = client.submit("sleep")
        with pytest.raises(MCPConnectionError, match=r"max_message_bytes \(100000\)"):
            client.call_tool("big", {"size": 1_000_000})
        echo(client)
        assert bystander.cancel()
    assert len(server.launches()) == 1


def test_an_endless_line_keeps_memory_bounded(faulty):
    before = psutil.Process().memory_info().rss
    with faulty().client(config={"max_message_bytes": 1_000_000}) as client:
        with pytest.raises(MCPConnectionError, match="max_message_bytes"):
            client.call_tool("endless")
        following, most = client.submit("echo"), before
        while not following.done():
            most = max(most, psutil.Process().memory_info().rss)
            time.sleep(0.01)
        assert following.result().text == "{}"
    assert most - before < 50_000_000
