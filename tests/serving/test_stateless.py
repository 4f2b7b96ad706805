"""The front in revision 2026-07-28, where a client has no session."""

import json

import pytest

from crewai_mcp_toolbox.serving import sdk, session
from fronts import messages_in, served
from support import until

pytestmark = pytest.mark.skipif(sdk.IS_SDK_1, reason="only SDK 2 serves this revision")

META = {
    "io.modelcontextprotocol/protocolVersion": "2026-07-28",
    "io.modelcontextprotocol/clientCapabilities": {"elicitation": {}},
}


def request(method, **params):
    headers = {"mcp-protocol-version": "2026-07-28", "mcp-method": method, "mcp-name": params.get("name")}
    return {
        "headers": headers,
        "json": {"jsonrpc": "2.0", "id": 1, "method": method, "params": {**params, "_meta": META}},
    }


@pytest.fixture
def server(memory):
    server = memory()

    @server.tool
    async def ask(call):
        answer = await call.elicit("Who?")
        await call.hold() if answer["action"] == "cancel" else None
        return json.dumps(answer)

    return server


def test_only_the_handle_leads_back_to_a_call_that_asks_and_only_once(server):
    def call(name="ask", **params):
        return front.request(**request("tools/call", name=name, **params)).json()

    answers = {"question": {"action": "accept", "content": {}}}
    with served(server.client()) as front:
        first = call()["result"]
        assert first["inputRequests"]["question"]["params"]["message"] == "Who?"
        assert "error" in call(requestState="guessed", inputResponses=answers)
        assert "error" in call("echo", requestState=first["requestState"], inputResponses=answers)
        again = call(requestState=first["requestState"])["result"]  # it had no answer, so it is asked again
        assert again["inputRequests"] == first["inputRequests"]
        result = call(requestState=again["requestState"], inputResponses=answers)["result"]
        assert json.loads(result["content"][0]["text"]) == answers["question"]
        assert "may have run" in call(requestState=again["requestState"], inputResponses=answers)["error"]["message"]
    assert server.calls() == [("ask", {})]


def test_a_call_whose_client_never_comes_back_is_cancelled(server, monkeypatch):
    monkeypatch.setattr(session, "QUESTION_SECONDS", 0.2)
    with served(server.client()) as front:
        assert "requestState" in front.request(**request("tools/call", name="ask")).json()["result"]
        until(lambda: server.calls("cancelled"))


def test_a_listener_hears_what_it_asked_for(server):
    server.greeting["capabilities"]["resources"] = {"subscribe": True}
    server.methods["resources/subscribe"] = lambda call: {}
    wanted = {"toolsListChanged": True, "resourceSubscriptions": ["notes://a"]}
    with (
        served(server.client()) as front,
        front.stream(**request("subscriptions/listen", notifications=wanted)) as response,
    ):
        heard = messages_in(response.iter_lines())
        assert next(heard)["params"]["notifications"] == wanted
        server.notify("notifications/resources/list_changed")
        server.notify("notifications/resources/updated", {"uri": "notes://a"})
        assert next(heard)["params"]["uri"] == "notes://a"
        server.remove_tool("echo")
        assert next(heard)["method"] == "notifications/tools/list_changed"
