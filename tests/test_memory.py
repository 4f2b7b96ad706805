"""The server in memory behaves as a process does, or the tests that rely on it would prove nothing."""

import os

import pytest

from crewai_mcp_toolbox import MCPConnectionError, MCPProcessError, MCPTimeoutError, MCPToolExecutionError
from support import needs_fork, until


def test_it_answers_fails_holds_and_is_cancelled(memory, clock):
    server = memory()
    with server.client() as client:
        assert client.call_tool("echo", {"a": 1}).text == '{"a": 1}'
        with pytest.raises(MCPToolExecutionError, match="it failed"):
            client.call_tool("fail", {})
        with pytest.raises(MCPTimeoutError):
            clock.run_out(client, "hold", {"key": "never"})
        held = client.submit("hold", {"key": "later"})
        until(lambda: len(server.calls()) == 4)
        server.release("later")
        assert held.result(10).text == '{"key": "later"}'
    assert server.calls("cancelled") == [("hold", {"key": "never"})]
    assert [tool for tool, _ in server.calls("finished")] == ["echo", "fail", "hold"]
    assert not server.running()


def test_it_is_respawned_after_a_kill_and_after_a_freeze(memory):
    server = memory()
    with server.client(config={"health_check_interval": 0.05, "health_check_timeout": 0.05}) as client:
        held = client.submit("hold", {})
        until(server.calls)
        server.kill()
        with pytest.raises(MCPConnectionError, match="may have run"):
            held.result(10)
        client.call_tool("echo", {})
        server.freeze()
        until(lambda: server.launches == 3)
        client.call_tool("echo", {})
    assert [entry.launch for entry in server.journal if entry.event == "received"] == [0, 1, 2]


def test_a_start_can_fail(memory):
    server = memory()
    server.fail_starts = 1
    with pytest.raises(MCPProcessError, match="exit code 1"), server.client():
        pass


def test_a_tool_that_is_added_later_can_ask(memory):
    server = memory()
    with server.client(on_elicit=lambda question: {}) as client:

        @server.tool
        async def ask(call):
            return (await call.elicit("Sure?"))["action"]

        until(lambda: "ask" in [tool.name for tool in client.list_tools()])
        assert client.call_tool("ask", {}).text == "accept"


@needs_fork
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_launches_its_own(memory):
    server = memory()
    with server.client() as client:
        if not (pid := os.fork()):
            try:
                client.call_tool("echo", {})
                client.close()
            finally:
                os._exit(server.launches * 10 + len(server.calls()))
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 21
        assert not server.calls()
