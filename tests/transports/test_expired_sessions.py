"""A server that refuses a forgotten session with a JSON-RPC error under HTTP 200."""

import pytest

from crewai_mcp_toolbox import MCPToolExecutionError
from scripted_http import ScriptedHTTP, text
from support import until

EXPIRED = {"code": -32602, "message": "Invalid params: Invalid or expired session"}


def forget_first_session(server, refuse=lambda request: request.reply(error=EXPIRED)):
    """Returns the list of calls that run from now on."""
    ran = []

    def answer(request):
        if len(server.seen("initialize")) == 1 or request.headers["mcp-session-id"] == "session-1":
            return refuse(request)
        if request.method == "tools/call":
            ran.append(request.params["arguments"]["n"])
            return text(ran[-1])

    server.on = dict.fromkeys(["ping", "tools/list", "tools/call"], answer)
    return ran


@pytest.mark.parametrize("form", ["json", "stream", "sse"])
def test_calls_go_on_in_a_new_session_and_run_once(form):
    with ScriptedHTTP("sse" if form == "sse" else "http") as server, server.client() as client:
        in_a_stream = [lambda request: request.events(f"data: {request.rpc(error=EXPIRED)}\n\n")]
        ran = forget_first_session(server, *(in_a_stream if form == "stream" else []))
        count = 1 if form == "sse" else 8  # that mock has one stream, whichever session a call is of
        results = client.call_many([("t", {"n": n}) for n in range(count)])
    assert all(hasattr(result, "content") for result in results), results
    assert sorted(ran) == list(range(count)) and len(server.seen("initialize")) == 2


def test_a_health_check_notices_it():
    with ScriptedHTTP() as server, server.client(config={"health_check_interval": 0.02}) as client:
        forget_first_session(server)
        until(lambda: len(server.seen("initialize")) == 2)
        assert client.call_tool("t", {"n": 1}).text == "1"
    assert len(server.seen("tools/call")) == 1


def test_a_tools_own_error_about_a_session_is_the_callers():
    with ScriptedHTTP() as server, server.client() as client:
        server.on["tools/call"] = lambda request: request.reply(error=EXPIRED)
        with pytest.raises(MCPToolExecutionError, match="expired session"):
            client.call_tool("t")
    assert (len(server.seen("initialize")), len(server.seen("tools/call"))) == (1, 1)


def test_a_call_that_ends_the_session_itself_is_not_repeated():
    def log_out(request):
        forget_first_session(server)
        request.reply(error={"code": -32603, "message": "The session was closed while saving."})

    with ScriptedHTTP() as server, server.client() as client:
        server.on["tools/call"] = log_out
        with pytest.raises(MCPToolExecutionError, match="while saving"):
            client.call_tool("t", {"n": 1})
        assert client.call_tool("t", {"n": 2}).text == "2"
    assert len(server.seen("tools/call")) == 2
