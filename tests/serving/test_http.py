"""Who may reach the front over HTTP, and its limits."""

import logging

import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from crewai_mcp_toolbox import MCPClient, MCPConfigError, MCPConnectionError
from crewai_mcp_toolbox.serving import asgi_app, http, session
from fronts import TOKEN, Reachable, hello, running, served
from support import until


def test_nothing_is_served_without_the_token_or_to_a_foreign_page(memory, caplog):
    caplog.set_level(logging.DEBUG)
    with served(memory().client(), hosts=["Tools.example.com"]) as front:
        own, port = front.session(), front.base.rpartition(":")[2]
        for headers, status in [
            ({}, 200),
            ({"authorization": f"bearer {TOKEN}"}, 200),
            ({"authorization": None}, 401),
            ({"authorization": "Bearer"}, 401),
            ({"authorization": f"Bearer {TOKEN}x"}, 401),
            ({"authorization": f"Basic {TOKEN}"}, 401),
            ({"authorization": "Bearer é".encode()}, 401),
            ({"host": f"localhost:{port}", "origin": f"http://localhost:{port}"}, 200),
            ({"host": "tools.example.com", "origin": "https://tools.example.com"}, 200),
            ({"host": "other.example"}, 421),
            ({"host": "localhost.other.example"}, 421),
            ({"host": "other.example@localhost"}, 421),
            ({"host": "[::1"}, 421),
            ({"origin": "http://other.example"}, 403),
            ({"origin": "http://127.0.0.1:1"}, 403),
            ({"origin": "null"}, 403),
            ({"mcp-session-id": "guessed"}, 404),
        ]:
            assert front.request(headers=headers, json=hello()).status_code == status, headers
        for method in ("GET", "DELETE"):
            assert front.request(method, {**own.headers, "authorization": None}).status_code == 401
        assert own.result("ping") == {}
    assert TOKEN not in caplog.text


@pytest.mark.parametrize(
    "options",
    [{"token": ""}, {"token": None}, {"token": "two words"}, {"hosts": ["*"]}, {"hosts": ["http://a"]}, {"drain": -1}],
)
def test_bad_arguments_are_refused(options):
    with pytest.raises(MCPConfigError) as caught:
        asgi_app(MCPClient("server"), **{"token": TOKEN, **options})
    assert "two words" not in str(caught.value)


def test_a_body_past_the_limit_is_refused_unsent(memory, monkeypatch):
    monkeypatch.setattr(http, "MOST_BYTES", 2000)
    server = memory()
    with served(server.client()) as front, front.client() as client:
        with pytest.raises(MCPConnectionError, match="up to 2000 bytes") as caught:
            client.call_tool("echo", {"text": "x" * 2000})
        assert not caught.value.sent
        assert front.request(content=iter([b" " * 1500] * 2)).status_code == 413  # with no Content-Length
        assert front.request(content=b"{", headers={"content-type": "application/json"}).status_code == 400
        assert client.call_tool("echo").text == "{}"
    assert server.calls() == [("echo", {})]


def test_sessions_past_the_limit_are_refused_until_one_has_been_idle(memory, monkeypatch):
    monkeypatch.setattr(http, "MOST_SESSIONS", 2)
    with served(memory().client()) as front:
        for _ in range(3):  # these leave no session behind
            assert front.request(json={"jsonrpc": "2.0", "id": 1, "method": "ping"}).status_code == 400
        idle, listening = front.session(), front.session()
        with listening.stream():
            assert "has 2 sessions" in (refusal := front.request(json=hello())).text and refusal.status_code == 503
            monkeypatch.setattr(http, "IDLE_SECONDS_WHEN_FULL", 0)
            assert front.session().result("ping") == listening.result("ping") == {}
        assert idle.send(id=1, method="ping").status_code == 404


def test_calls_past_the_limits_are_refused_unsent(memory, monkeypatch):
    monkeypatch.setattr(session, "MOST_REQUESTS_EACH", 2)
    monkeypatch.setattr(session, "MOST_REQUESTS", 3)
    server = memory()
    with served(server.client()) as front, front.client() as one, front.client() as other:
        held = []
        for client, count, words in ((one, 2, "2 requests at once from one"), (other, 1, "3 requests at once")):
            held += [client.submit("hold") for _ in range(count)]
            until(lambda: len(server.calls()) == len(held))  # noqa: B023
            with pytest.raises(MCPConnectionError, match=words) as caught:
                client.call_tool("echo")
            assert not caught.value.sent
        server.release()
        assert [each.result().text for each in held] == ["{}"] * 3 and one.call_tool("echo").text == "{}"


def test_ready_follows_the_client_also_when_mounted(memory):
    server = memory()
    client = server.client(config={"max_respawns": 0})
    app = asgi_app(client, token=TOKEN)
    with running(Starlette(routes=[Mount("/tools", app)], lifespan=app.lifespan)) as outer:
        front = Reachable(f"{outer.base}/tools")
        assert front.ready() == 200 and front.session().result("tools/list")["tools"]
        server.kill()
        until(lambda: front.ready() == 503)
        client.restart()
        assert front.ready() == 200
    assert not server.running()
