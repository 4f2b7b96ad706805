"""Agreeing on a revision, and the rules that revision 2026-07-28 adds."""

import json

import pytest

from crewai_mcp_toolbox import MCPConnectionError, MCPTimeoutError, MCPToolExecutionError
from crewai_mcp_toolbox.protocol import revision_2026
from crewai_mcp_toolbox.settings.config import REVISIONS
from scripted_http import MODERN, ScriptedHTTP, text, tool
from support import until


@pytest.fixture
def server():
    with ScriptedHTTP() as started:
        yield started


def names(client):
    return [each.name for each in client.list_tools()]


@pytest.mark.parametrize("version", REVISIONS)
def test_any_revision_can_be_chosen(server, version):
    with server.client(config={"protocol_version": version}) as client:
        client.call_tool("t")
        assert client.status()[0].protocol_version == version
    assert server.seen("tools/call")[0]["headers"]["mcp-protocol-version"] == version


@pytest.mark.parametrize("method", ["initialize", "tools/list"])
@pytest.mark.parametrize("as_json_rpc", [False, True])
def test_older_revisions_are_offered_after_a_400(server, method, as_json_rpc):
    def only_old(request):
        if request.params.get("protocolVersion", request.headers["mcp-protocol-version"]) > "2025-03-26":
            request.respond(400, request.rpc(error={"code": -32000, "message": "No"}) if as_json_rpc else "")

    server.on[method] = only_old
    with server.client() as client:
        assert client.call_tool("t").text == "done" and client.status()[0].protocol_version == "2025-03-26"
    assert [each["params"]["protocolVersion"] for each in server.seen("initialize")] == list(REVISIONS[1:4])
    assert not server.seen("server/discover")


def test_the_url_that_an_error_asks_to_open_is_shown(server):
    data = {"elicitations": [{"mode": "url", "url": "https://a.test/connect?id=1", "message": "Link it"}]}
    server.on["tools/call"] = lambda r: r.reply(error={"code": -32042, "message": "More is needed.", "data": data})
    with server.client() as client, pytest.raises(MCPToolExecutionError, match=r"Open https://a.test/connect\?id=1 "):
        client.call_tool("t")


def test_an_odd_error_on_a_shared_stream_keeps_its_words():
    with ScriptedHTTP("sse") as server, server.client() as client:
        server.on["tools/call"] = lambda r: r.reply(error="out of stock")
        with pytest.raises(MCPConnectionError, match=r"malformed \(out of stock\)"):
            client.call_tool("t")
        server.on["tools/call"] = lambda r: r.reply(id=None, error={"code": -32700, "message": "Parse error"})
        with pytest.raises(MCPTimeoutError, match="names no request: Parse error"):
            client.call_tool("t", timeout=0.4)


@pytest.mark.parametrize(("config", "listed"), [(MODERN, ["a", "b"]), ({}, ["a"])])
def test_an_empty_cursor_goes_on_only_in_2026(server, config, listed):
    server.on["tools/list"] = lambda r: (
        {"tools": [tool("b")]} if "cursor" in r.params else {"tools": [tool("a")], "nextCursor": ""}
    )
    with server.client(config=config) as client:
        assert names(client) == listed


def test_an_unknown_result_type_is_no_result(server):
    server.on["tools/call"] = lambda request: {"resultType": "deferred", **text("later")}
    with server.client(config=MODERN) as client, pytest.raises(MCPToolExecutionError, match="deferred"):
        client.call_tool("t")


def test_each_round_has_the_calls_headers_and_meta_and_a_failed_one_is_not_called_unsent(server):
    def rounds(request):
        if "requestState" in request.params:
            request.respond(401)
        return {"resultType": "input_required", "requestState": "s"}

    server.on["tools/call"] = rounds
    with server.client(config=MODERN) as client:
        error = client.submit("t", headers={"x-user": "ada"}, meta={"trace": 7}).exception()
    assert (error.sent, error.status_code) == (True, 401)
    assert [(r["headers"]["x-user"], r["params"]["_meta"]["trace"]) for r in server.seen("tools/call")] == [
        ("ada", 7)
    ] * 2


def test_a_list_is_fetched_again_only_once_its_ttl_has_passed(server):
    server.on["tools/list"] = lambda r: {"tools": server.tools, "ttlMs": 50 if server.tools == [tool()] else 10**7}
    with server.client(config=MODERN) as client:
        server.tools = [tool("fresh")]
        until(lambda: names(client) == ["fresh"])
        listings = len(server.seen("tools/list"))
        client.call_many([("fresh", {})] * 5)
        assert len(server.seen("tools/list")) == listings


def test_a_header_mismatch_lists_again_and_retries_once(server):
    def check(request):
        if request.headers["mcp-param-region"] != "eu":
            request.respond(400, request.rpc(error={"code": -32020, "message": "Header mismatch"}))

    server.on["tools/call"] = check
    with server.client(config=MODERN) as client:
        with pytest.raises(MCPToolExecutionError, match="Header mismatch"):
            client.call_tool("t", {"region": "eu"})
        until(lambda: len(server.seen("tools/list")) == 3)
        server.tools = [tool(inputSchema={"properties": {"region": {"type": "string", "x-mcp-header": "Region"}}})]
        assert client.call_tool("t", {"region": "eu"}).text == "done"
    assert len(server.seen("tools/call")) == 3


@pytest.mark.parametrize("ending", ["result", "cancelled", "error"])
def test_a_subscription_that_the_server_ends_is_opened_again(server, ending, monkeypatch):
    monkeypatch.setattr(revision_2026, "_RELISTEN", 0.05)

    def listen(request):
        def notify(method, **params):
            request.events(f"data: {json.dumps({'jsonrpc': '2.0', 'method': method, 'params': params})}\n\n")

        if len(server.seen("subscriptions/listen")) > 1:
            server.tools = [tool("fresh")]
            notify("notifications/subscriptions/acknowledged")
        elif ending == "cancelled":
            notify("notifications/cancelled", requestId=request.message["id"])
        else:
            request.events(f"data: {request.rpc(**{ending: {'code': -32603, 'message': 'Draining'}})}\n\n")
        server.closing.wait()

    server.capabilities, server.on["subscriptions/listen"] = {"tools": {"listChanged": True}}, listen
    with server.client(config=MODERN) as client:
        until(lambda: names(client) == ["fresh"])
