"""Remote servers on loopback: the same guarantees as stdio."""

import itertools
import json

import httpx
import pytest
import trustme

from crewai_mcp_toolbox import MCPClient, MCPConnectionError, MCPTimeoutError, ServerState
from load import survives_restarts
from support import EVERYTHING, SDKServer, Service, free_port, freeze, need, thaw, until

ALL_KINDS = pytest.mark.parametrize("kind", ["http", "json", "sse"])
BOTH_TRANSPORTS = pytest.mark.parametrize("kind", ["http", "sse"])


@pytest.fixture
def server(request, tmp_path):
    kind = request.getfixturevalue("kind") if "kind" in request.fixturenames else "http"
    with SDKServer(kind, tmp_path) as started:
        yield started


@ALL_KINDS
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
def test_sse_is_detected_whatever_the_path(server, kind):
    server.fault(path="/events", status=307, headers={"location": "/sse"})
    with MCPClient(f"{server.url}/events") as client:
        assert client.status()[0].transport == "sse"
    with pytest.raises(MCPConnectionError, match="405"):
        MCPClient(server.endpoint, transport="http").start()


@BOTH_TRANSPORTS
def test_each_http_error_fails_its_call_and_names_the_remedy(server, kind):
    faults = {401: "OAuth", 403: "permission", 429: "7 s of rest", 500: "logs", 502: "logs", 503: "logs", 404: "path"}
    with MCPClient(server.endpoint) as client:
        for status, remedy in faults.items():
            server.fault(status=status, body="private page", headers={"retry-after": "7"})
            for attempt in (lambda: client.call_tool("echo"), MCPClient(server.endpoint).start):
                with pytest.raises(MCPConnectionError, match=f"HTTP {status}.*{remedy}") as caught:
                    attempt()
                assert caught.value.status_code == status and "private" not in str(caught.value)
            server.fault()
            assert client.call_tool("echo").text == "0"
    assert len(server.journal("call")) == len(faults)


@BOTH_TRANSPORTS
def test_a_web_page_where_json_was_due(server, kind):
    with MCPClient(server.endpoint) as client:
        server.fault(status=200, body="<html>Sign in</html>", type="text/html")
        for attempt in (lambda: client.call_tool("echo"), MCPClient(server.endpoint).start):
            with pytest.raises(MCPConnectionError, match="text/html"):
                attempt()


def test_a_silent_server_runs_into_the_timeouts(server):
    with MCPClient(server.endpoint, config={"shutdown_timeout": 0.5}) as client:
        server.fault(silent=True)
        with pytest.raises(MCPTimeoutError):
            client.call_tool("echo", timeout=0.3)
    with pytest.raises(MCPTimeoutError, match="worker_startup_timeout"):
        MCPClient(server.endpoint, config={"worker_startup_timeout": 0.3}).start()


@ALL_KINDS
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


def test_a_frozen_server_is_noticed(server):
    with MCPClient(server.endpoint, config={"health_check_interval": 0.05, "health_check_timeout": 0.3}) as client:
        freeze(server.process.pid)
        until(lambda: client.status()[0].state is ServerState.RESTARTING)
        thaw(server.process.pid)
        assert client.call_tool("echo", timeout=30).text == "0"


@BOTH_TRANSPORTS
def test_killed_and_restarted_under_load(server, kind):
    with MCPClient(server.endpoint) as client:
        outcomes = survives_restarts(server, lambda n: client.call_tool("echo", {"n": n}).text)
    ran = [entry["args"] for entry in server.journal("call")]
    assert len(ran) == len(set(ran))
    assert all(isinstance(outcomes[n], str) or outcomes[n].sent for n in ran)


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
def test_credentials_are_sent_and_never_shown(server, kind, caplog):
    caplog.set_level("DEBUG")
    tokens = (f"header-secret-{n}" for n in itertools.count())
    url = server.endpoint.replace("//", "//me:url-secret@") + "?key=query-secret"
    with MCPClient(url, headers=lambda: {"X-Token": next(tokens)}) as client:
        client.call_tool("echo")
        requests = server.journal("request")
        server.fault(
            status=400,
            type="application/json",
            body=json.dumps({"jsonrpc": "2.0", "error": {"code": 1, "message": "query-secret header-secret-0"}}),
        )
        shown = client.call_many([("echo", {})])
        server.kill()
        shown += [client.call_many([("echo", {})]), client, client.status()]
    assert len({request["headers"]["x-token"] for request in requests}) == len(requests)
    assert all(request["headers"]["authorization"] == "Basic bWU6dXJsLXNlY3JldA==" for request in requests)
    assert requests[0]["query"] == "key=query-secret"
    assert caplog.text and "-secret" not in repr(shown) + caplog.text


def test_a_failing_headers_callable_sends_nothing(server):
    with pytest.raises(MCPConnectionError, match=r"headers callable failed.*line break"):
        MCPClient(server.endpoint, headers=lambda: {"A": "x\r\nB: y"}).start()
    assert server.journal("request") == []


def test_a_redirect_to_another_origin_is_not_followed(server, tmp_path):
    with SDKServer("http", tmp_path / "other") as other:
        server.fault(status=307, headers={"location": other.endpoint})
        with pytest.raises(MCPConnectionError, match=r"307.*not followed"):
            MCPClient(server.endpoint, headers={"X-Key": "secret"}, auth=httpx.BasicAuth("a", "b")).start()
        assert other.journal("request") == []
    assert server.journal("request")[0]["headers"]["authorization"] == "Basic YTpi"


def test_certificates(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    with SDKServer("http", tmp_path, tmp_path / "server.pem") as server:
        url = server.endpoint.replace("http:", "https:")
        with pytest.raises(MCPConnectionError, match=r"certificate.*verify"):
            MCPClient(url).start()
        for verify in (tmp_path / "ca.pem", False):
            with MCPClient(url, verify=verify) as client:
                assert client.call_tool("echo").text == "0"


def test_the_proxy_variables(server, monkeypatch):
    target = f"127.0.0.1:{free_port()}"
    server.fault(status=407)
    monkeypatch.setenv("http_proxy", server.url)
    monkeypatch.setenv("no_proxy", "")
    with pytest.raises(MCPConnectionError, match="407"):
        MCPClient(f"http://{target}/mcp").start()
    assert server.journal("request")[0]["headers"]["host"] == target
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with pytest.raises(MCPConnectionError, match="refused"):
        MCPClient(f"http://{target}/mcp").start()


@BOTH_TRANSPORTS
def test_close_ends_a_call_to_a_silent_server(server, kind):
    with MCPClient(server.endpoint, config={"shutdown_timeout": 0.5}) as client:
        server.fault(silent=True)
        before = len(server.journal("request"))
        future = client.submit("echo")
        until(lambda: len(server.journal("request")) > before)
    assert "closed" in str(future.exception(0)) and future.exception().sent
