"""Remote servers on loopback: the same guarantees as stdio."""

import contextlib
import itertools
import json
import socket
import threading

import httpx
import pytest

from crewai_mcp_toolbox import MCPClient, MCPConnectionError, MCPTimeoutError, ServerState
from load import survives_restarts
from scripted_http import ScriptedHTTP
from support import EVERYTHING, SDKServer, Service, need, until

SLOW = pytest.mark.slow
BOTH_TRANSPORTS = pytest.mark.parametrize("kind", ["http", "sse"])


@pytest.fixture
def kind():
    return "http"


@pytest.fixture
def server(kind, tmp_path):
    with SDKServer(kind, tmp_path) as started:
        yield started


@pytest.fixture
def scripted(kind):
    with ScriptedHTTP(kind) as started:
        yield started


def answer_all(server, *response, **more):
    server.on["*"] = lambda request: request.respond(*response, **more)


def fall_silent(server):
    server.on["*"] = lambda request: server.closing.wait() and None


@pytest.mark.parametrize("kind", ["http", pytest.param("json", marks=SLOW), "sse"])
def test_calls_cancellation_limits_and_tool_changes(server, kind, tmp_path):
    (tmp_path / "mcp.json").write_text(json.dumps({"s": {"url": server.endpoint}}))
    with MCPClient.from_file(tmp_path / "mcp.json", config={"max_message_bytes": 100_000}) as client:
        assert client.status()[0].transport == ("sse" if kind == "sse" else "http")
        assert [r.text for r in client.call_many([("echo", {"n": n}) for n in range(20)])] == list(map(str, range(20)))
        slow = client.submit("echo", {"seconds": 60})
        until(lambda: len(server.journal("call")) == 21)
        slow.cancel()
        until(lambda: server.journal("cancelled"))
        client.call_tool("grow")
        until(lambda: "fresh" in [tool.name for tool in client.list_tools()])
        with pytest.raises(MCPConnectionError, match="max_message_bytes"):
            client.call_tool("big", {"size": 200_000})
        assert len(client.call_tool("big", {"size": 90_000}).text) == 90_000
    assert (server.journal("request")[-1]["method"] == "DELETE") == (kind != "sse")


@pytest.mark.parametrize("kind", ["sse"])
def test_sse_is_detected_whatever_the_path(scripted, kind):
    scripted.on["*"] = lambda r: r.respond(405) if r.command == "POST" and "messages" not in r.path else None
    with MCPClient(scripted.url.replace("/sse", "/events")) as client:
        assert client.status()[0].transport == "sse"
    with pytest.raises(MCPConnectionError, match="405"):
        scripted.client(transport="http").start()


@BOTH_TRANSPORTS
def test_each_http_error_fails_its_call_and_names_the_remedy(scripted, kind):
    faults = {401: "OAuth", 403: "permission", 429: "7 s of rest", 500: "logs", 502: "logs", 503: "logs", 404: "path"}
    with scripted.client() as client:
        for status, remedy in faults.items():
            answer_all(scripted, status, "private page", "text/html", {"retry-after": "7"})
            for attempt in (lambda: client.call_tool("t"), scripted.client().start):
                with pytest.raises(MCPConnectionError, match=f"HTTP {status}.*{remedy}") as caught:
                    attempt()
                assert caught.value.status_code == status and "private" not in str(caught.value)
            scripted.on.clear()
            until(lambda: client.submit("t").exception() is None)  # a reconnection may just have met the fault
    assert len(scripted.seen("tools/call")) == 2 * len(faults)


@BOTH_TRANSPORTS
def test_a_web_page_where_json_was_due(scripted, kind):
    with scripted.client() as client:
        answer_all(scripted, 200, "<html>Sign in</html>", "text/html")
        for attempt in (lambda: client.call_tool("t"), scripted.client().start):
            with pytest.raises(MCPConnectionError, match="text/html"):
                attempt()


def test_a_silent_server_runs_into_the_timeouts(scripted):
    with scripted.client(config={"shutdown_timeout": 0.2}) as client:
        fall_silent(scripted)
        with pytest.raises(MCPTimeoutError):
            client.call_tool("t", timeout=0.1)
    with pytest.raises(MCPTimeoutError, match="worker_startup_timeout"):
        scripted.client(config={"worker_startup_timeout": 0.1}).start()


@pytest.mark.parametrize("kind", ["http", pytest.param("json", marks=SLOW), pytest.param("sse", marks=SLOW)])
def test_a_kill_fails_the_call_and_an_outage_never_spends_the_budget(server, kind):
    with MCPClient(server.endpoint, config={"max_respawns": 0}) as client:
        pending = client.submit("echo", {"n": 1, "seconds": 60})
        until(lambda: server.journal("call"))
        server.kill()
        assert "connection lost" in str(pending.exception(10)) and pending.exception().sent
        for _ in range(4):
            with pytest.raises(MCPConnectionError, match="refused") as caught:
                client.call_tool("echo")
            assert not caught.value.sent
        server.start()
        assert client.call_tool("echo", {"n": 2}).text == "2"
        server.kill()
        server.start()  # unnoticed, so this call meets an unknown session
        assert [result.text for result in client.call_many([("echo", {"n": n}) for n in (3, 4)])] == ["3", "4"]
    assert sorted(entry["args"] for entry in server.journal("call")) == [1, 2, 3, 4]


def test_a_frozen_server_is_noticed(scripted):
    thawed = threading.Event()
    with scripted.client(config={"health_check_interval": 0.05, "health_check_timeout": 0.2}) as client:
        scripted.on["*"] = lambda request: thawed.wait(30) and None
        until(lambda: client.status()[0].state is ServerState.RESTARTING)
        thawed.set()
        assert client.call_tool("t", timeout=30).text == "done"


@SLOW
@BOTH_TRANSPORTS
def test_killed_and_restarted_under_load(server, kind):
    with MCPClient(server.endpoint) as client:
        outcomes = survives_restarts(server, lambda n: client.call_tool("echo", {"n": n}).text)
    ran = [entry["args"] for entry in server.journal("call")]
    assert len(ran) == len(set(ran))
    assert all(isinstance(outcomes[n], str) or outcomes[n].sent for n in ran)


@SLOW
@pytest.mark.parametrize(("mode", "path"), [("streamableHttp", "/mcp"), ("sse", "/sse")])
def test_server_everything_killed_and_restarted(mode, path):
    with (
        Service(need("npx"), *EVERYTHING, mode, env={"PORT": "{port}"}) as service,
        MCPClient(service.url + path) as client,
    ):
        survives_restarts(service, lambda n: client.call_tool("echo", {"message": str(n)}).text)
        steps = []
        slow = client.submit("trigger-long-running-operation", {"duration": 60, "steps": 600}, on_progress=steps.append)
        until(lambda: steps)
        service.kill()
        assert slow.exception(10).sent
        service.start()
        assert client.call_tool("echo", {"message": "back"}).text == "Echo: back"


@BOTH_TRANSPORTS
def test_credentials_are_sent_and_never_shown(kind, caplog):
    caplog.set_level("DEBUG")
    caplog.set_level("DEBUG", "crewai_mcp_toolbox.wire")
    tokens = (f"header-secret-{n}" for n in itertools.count())
    with contextlib.ExitStack() as running:
        server = running.enter_context(ScriptedHTTP(kind))
        url = server.url.replace("//", "//me:url-secret@") + "?key=query-secret"
        with MCPClient(url, headers=lambda: {"X-Token": next(tokens)}) as client:
            client.call_tool("t")
            error = {"code": 1, "message": "query-secret header-secret-0"}
            answer_all(server, 400, json.dumps({"jsonrpc": "2.0", "error": error}))
            shown = client.call_many([("t", {})])
            running.close()
            shown += [client.call_many([("t", {})]), client, client.status()]
    assert len({request["headers"]["x-token"] for request in server.requests}) == len(server.requests)
    assert all(request["headers"]["authorization"] == "Basic bWU6dXJsLXNlY3JldA==" for request in server.requests)
    assert server.requests[0]["path"].endswith("?key=query-secret")
    assert caplog.text and "-secret" not in repr(shown) + caplog.text


def test_a_failing_headers_callable_sends_nothing(scripted):
    with pytest.raises(MCPConnectionError, match=r"headers callable failed.*line break"):
        scripted.client(headers=lambda: {"A": "x\r\nB: y"}).start()
    assert scripted.requests == []


def test_a_redirect_is_followed_only_within_the_origin(scripted):
    scripted.on["*"] = lambda r: r.respond(307, headers={"location": "/mcp/"}) if r.path == "/mcp" else None
    with scripted.client() as client:
        assert client.call_tool("t").text == "done"
    with ScriptedHTTP() as other:
        answer_all(scripted, 307, headers={"location": other.url})
        with pytest.raises(MCPConnectionError, match=r"307.*not followed"):
            scripted.client(headers={"X-Key": "secret"}, auth=httpx.BasicAuth("a", "b")).start()
    assert other.requests == [] and scripted.requests[-1]["headers"]["authorization"] == "Basic YTpi"


def test_certificates(tmp_path):
    server = ScriptedHTTP()
    server.use_tls().cert_pem.write_to_path(tmp_path / "ca.pem")
    with server:
        with pytest.raises(MCPConnectionError, match=r"certificate.*verify"):
            server.client().start()
        for verify in (tmp_path / "ca.pem", False):
            with server.client(verify=verify) as client:
                assert client.call_tool("t").text == "done"


def test_the_proxy_variables(scripted, monkeypatch):
    with socket.socket() as unused:  # it holds the port, and refuses every connection
        unused.bind(("127.0.0.1", 0))
        target = f"127.0.0.1:{unused.getsockname()[1]}"
        answer_all(scripted, 407)
        monkeypatch.setenv("http_proxy", scripted.url.removesuffix("/mcp"))
        monkeypatch.setenv("no_proxy", "")
        with pytest.raises(MCPConnectionError, match="407"):
            MCPClient(f"http://{target}/mcp").start()
        assert scripted.requests[0]["headers"]["host"] == target
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        with pytest.raises(MCPConnectionError, match="refused"):
            MCPClient(f"http://{target}/mcp").start()


@BOTH_TRANSPORTS
def test_close_ends_a_call_to_a_silent_server(scripted, kind):
    with scripted.client(config={"shutdown_timeout": 0.2}) as client:
        fall_silent(scripted)
        future = client.submit("t")
        until(lambda: scripted.seen("tools/call"))
    assert "closed" in str(future.exception(0)) and future.exception().sent
