"""What passes through the front, and what does not. The servers behind it are in memory."""

import asyncio
import base64
import contextvars
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from crewai_mcp_toolbox import (
    MCPClient,
    MCPConnectionError,
    MCPTimeoutError,
    MCPToolDeniedError,
    MCPToolExecutionError,
    MCPToolInputError,
    ToolResult,
)
from crewai_mcp_toolbox.serving import asgi_app, sdk, session
from fronts import TOKEN, running, served
from memory import Fail
from support import until

KEY = "sk-Zx81kQp02mNv73LsA9"
FORM = {"type": "object", "properties": {"name": {"type": "string"}}}
WRITE = {"readOnlyHint": False}
BLOCKS = [
    {"type": "text", "text": "ünï", "annotations": {"audience": ["user"], "priority": 0.5}, "_meta": {"a": None}},
    {"type": "image", "data": "AAEC", "mimeType": "image/png"},
    {"type": "audio", "data": "AAEC", "mimeType": "audio/wav"},
    {"type": "resource", "resource": {"uri": "FILE:///a b", "blob": "AAEC"}},
    {"type": "resource_link", "uri": "https://example.com", "name": "n", "size": 3},
    {"type": "hologram", "depth": 3},
]


@pytest.fixture(params=[None] if sdk.IS_SDK_1 else [None, "2026-07-28"])
def config(request):
    """For our client, in each revision that the front speaks."""
    return {"protocol_version": request.param}


def with_library(server, uri="FILE:///My Notes/../a.txt"):
    """Gives it a resource, a template and a prompt."""
    server.greeting["capabilities"] |= {"resources": {"subscribe": True}, "prompts": {}, "completions": {}}
    server.resource = {"uri": uri, "name": "a", "title": "A", "size": 1, "_meta": {"k": 1}}
    server.template = {"uriTemplate": f"{server.command}://{{id}}", "name": "t", "annotations": {"priority": 1}}
    server.prompt = {"name": "greet", "title": "Greet", "arguments": [{"name": "who", "title": "Who"}]}
    server.methods |= {
        "resources/list": lambda call: {"resources": [server.resource]},
        "resources/templates/list": lambda call: {"resourceTemplates": [server.template]},
        "resources/read": lambda call: {"contents": [{"uri": call.params["uri"], "text": server.command}]},
        "resources/subscribe": lambda call: {},
        "resources/unsubscribe": lambda call: {},
        "prompts/list": lambda call: {"prompts": [server.prompt]},
        "prompts/get": lambda call: {"messages": [{"role": "user", "content": BLOCKS[1]}], "_meta": call.params},
        "completion/complete": lambda call: {"completion": {"values": [call.params["ref"]["name"]]}},
    }
    return server


def with_question(server):
    @server.tool
    async def ask(call):
        await call.hold("ask") if call.arguments.get("wait") else None
        return json.dumps(await call.elicit("Who?", FORM))

    return server


def received(server, method):
    return [message["params"] for message in list(server.messages) if message.get("method") == method]


def test_definitions_and_results_pass_whole(memory):
    server = memory(default_tools=False)
    server.greeting["instructions"] = "Be kind."
    result = {"content": BLOCKS, "structuredContent": {"none": None, "big": 2**70}, "_meta": {"cost": 1}}
    more = {"title": "All", "description": "d", "annotations": {"readOnlyHint": True, "own": 1}, "_meta": {"ui": {}}}
    server.tool(lambda call: result, name="all", outputSchema={"type": "object"}, icons=[{"src": "data:,"}], **more)
    server.tool(lambda call: {**result, "isError": True}, name="bad")
    server.tool(lambda call: {"content": []}, name="empty")
    server.tool(lambda call: "half \ud800", name="odd")
    with served(server.client()) as front:
        client = front.session()
        assert client.greeting["instructions"] == "Be kind."
        assert "resources" not in client.greeting["capabilities"]
        assert client.result("tools/list")["tools"] == list(server.definitions.values())
        assert client.result("tools/call", name="all", arguments={"a": None}, _meta={"tenant": 7}) == result
        assert client.result("tools/call", name="bad") == {**result, "isError": True}
        assert client.result("tools/call", name="empty") == {"content": []}
        assert client.result("tools/call", name="odd")["content"][0]["text"] == "half \ufffd"
        assert client.ask("tools/call", name="nope")["error"]["code"] == -32602
        assert client.ask("tools/call", name=3)["error"]["code"] == -32602
        assert client.ask("no/such")["error"]["code"] in (-32601, -32602)
        assert client.result("ping") == {}
    sent = received(server, "tools/call")[0]
    assert sent["arguments"] == {"a": None} and sent["_meta"]["tenant"] == 7


def test_resources_and_prompts_pass_whole_and_find_their_server(memory):
    a, b = with_library(memory()), with_library(memory(), "notes://b")
    a.greeting["instructions"] = "Of a."
    with served(MCPClient(servers={"a": a.entry, "b": b.entry})) as front:
        client = front.session()
        assert client.greeting["instructions"] == "# Server a\n\nOf a."
        assert client.result("resources/list") == {"resources": [a.resource, b.resource]}
        assert client.result("resources/templates/list") == {"resourceTemplates": [a.template, b.template]}
        for uri, server in ((a.resource["uri"], a), ("notes://b", b), (f"{b.command}://7", b)):
            assert client.result("resources/read", uri=uri) == {"contents": [{"uri": uri, "text": server.command}]}
        a.methods["resources/read"] = lambda call: (_ for _ in ()).throw(Fail("not here", -32002))
        assert client.result("resources/read", uri="link://unlisted")["contents"][0]["text"] == b.command
        assert client.ask("resources/read", uri=a.resource["uri"])["error"] == {"code": -32002, "message": "not here"}

        assert client.result("prompts/list")["prompts"] == [{**a.prompt, "name": n} for n in ("a_greet", "b_greet")]
        prompt = client.result("prompts/get", name="b_greet", arguments={"who": "x"}, _meta={"tenant": 7})
        assert prompt["messages"][0]["content"] == BLOCKS[1] and not received(a, "prompts/get")
        assert prompt["_meta"] == {"name": "greet", "arguments": {"who": "x"}, "_meta": {"tenant": 7}}
        assert client.ask("prompts/get", name="greet")["error"]["code"] == -32602
        asked = {"ref": {"type": "ref/prompt", "name": "a_greet"}, "argument": {"name": "who", "value": ""}}
        assert client.result("completion/complete", **asked) == {"completion": {"values": ["greet"]}}


def test_a_view_serves_its_tools_and_nothing_else(memory):
    server = with_library(memory())
    server.tool(lambda call: json.dumps(call.arguments), name="log", schema=FORM)
    view = server.client().select("log", tailor={"log": {"name": "history", "pin": {"name": "acme"}}})
    with served(view) as front:
        client = front.session()
        (tool,) = client.result("tools/list")["tools"]
        assert tool["name"] == "history" and "name" not in tool["inputSchema"]["properties"]
        assert client.result("tools/call", name="history", arguments={"name": "other"})["isError"]
        assert "echo" not in json.dumps(client.ask("tools/call", name="ech"))
        assert "error" in client.ask("tools/call", name="echo")
        assert "error" in client.ask("resources/read", uri="notes://a")
        assert client.result("prompts/list") == {"prompts": []}
        client.result("tools/call", name="history")
    assert server.calls() == [("log", {"name": "acme"})] and not received(server, "resources/read")


def test_no_secret_reaches_a_client(memory):
    server, pin = with_library(memory()), "pin-0123456789"
    server.greeting["instructions"] = server.resource["title"] = KEY
    blob = {"type": "resource", "resource": {"uri": "f:a", "blob": base64.b64encode(b"\xff" + KEY.encode()).decode()}}

    @server.tool(description=KEY, schema={"type": "object", "properties": {"token": {"type": "string"}}})
    async def leak(call):
        words = f"{KEY} {call.arguments['token']}"
        call.progress(1, 2, words)
        call.process.notify("notifications/message", {"level": "info", "data": words})
        await call.elicit(words)
        content = [{"type": "text", "text": words}, blob]
        return {"content": content, "structuredContent": {words: 1}, "_meta": {"k": words}, "isError": True}

    server.tool(lambda call: (_ for _ in ()).throw(Fail(KEY, 7, {"k": KEY})), name="refuse")
    with served(server.client(env={"API_KEY": KEY}, tailor={"leak": {"pin": {"token": lambda: pin}}})) as front:
        client = front.session(elicitation={})
        heard = [client.greeting, client.ask("tools/list"), client.ask("resources/list")]
        with client.stream("tools/call", name="leak", _meta={"progressToken": 1}) as messages:
            for message in messages:
                heard.append(message)
                if message.get("method") == "elicitation/create":
                    client.send(id=message["id"], result={"action": "decline"})
        masked_blob = heard[-1]["result"]["content"][1]["resource"]["blob"]
        heard.append(client.ask("tools/call", name="refuse"))
        assert client.result("tools/call", name="echo", arguments={"a": "[secret:API_KEY]"})["isError"]
    assert len(heard) == 8 and all("[secret:API_KEY]" in json.dumps(each) for each in heard)
    assert KEY not in json.dumps(heard) and pin not in json.dumps(heard)
    assert base64.b64decode(masked_blob, validate=True) == b"\xff[secret:API_KEY]"
    assert [tool for tool, _ in server.calls()] == ["leak", "refuse"]


def test_middleware_and_approve_run_in_the_context_of_the_http_request(memory):
    server, user = memory(), contextvars.ContextVar("user")

    def rewrite(call, proceed):
        if call.arguments.get("how") == "raise":
            raise ValueError("for the operator only")
        if call.arguments.get("how") == "answer":
            return ToolResult(f"cached for {user.get()}")
        return replace(proceed(call), text="edited")

    app = asgi_app(server.client(middleware=[rewrite], approve=lambda call: user.get() == "ann"), token=TOKEN)

    async def with_user(scope, receive, send):
        user.set(dict(scope.get("headers", ())).get(b"x-user", b"").decode())
        await app(scope, receive, send)

    with running(with_user) as front, front.client() as client:
        assert client.call_tool("echo", {"card": 4111}, headers={"x-user": "ann"}).text == "edited"
        assert client.call_tool("echo", {"how": "answer"}, headers={"x-user": "bob"}).text == "cached for bob"
        with pytest.raises(MCPToolDeniedError, match="Nothing was sent"):
            client.call_tool("echo", headers={"x-user": "bob"})
        with pytest.raises(MCPConnectionError, match=r"raised ValueError in the front\. Nothing was sent\.$") as caught:
            client.call_tool("echo", {"how": "raise"})
        assert not caught.value.sent
    assert len(server.calls()) == 1


@pytest.mark.parametrize(
    ("text", "structured", "expected"),
    [
        ("card 4111", {"result": "card 4111"}, {"result": "card XXXX"}),
        ('{"card": "4111"}', {"card": "4111"}, {"card": "XXXX"}),
        ("card 4111", {"card": "4111"}, None),
        ("no card", {"count": 0}, {"count": 0}),
    ],
)
def test_what_a_middleware_takes_out_of_the_text_is_not_in_the_structured_data(memory, text, structured, expected):
    def redact(call, proceed):
        result = proceed(call)
        return replace(result, text=result.text.replace("4111", "XXXX"))

    server = memory()
    server.tool(lambda call: {"content": [{"type": "text", "text": text}], "structuredContent": structured}, name="get")
    with served(server.client(middleware=[redact])) as front:
        result = front.session().result("tools/call", name="get")
    assert result.get("structuredContent") == expected and "4111" not in json.dumps(result)


def test_our_client_still_knows_whether_a_call_may_have_run(memory, config, clock):
    server, events = memory(), []
    behind = server.client(tailor={"slow": {"timeout": 5}, "fail": {"timeout": 0.05}}, config={"max_concurrency": 1})
    server.tool(lambda call: asyncio.sleep(600), name="slow")
    server.tool(lambda call: (_ for _ in ()).throw(Fail("no", 7, {"why": 1})), name="refuse")
    with served(behind) as front, front.client(config=config, on_event=events.append) as client:
        with pytest.raises(MCPToolExecutionError) as refused:
            client.call_tool("refuse")
        assert (refused.value.code, refused.value.result.structured) == (7, {"why": 1})
        with pytest.raises(MCPToolInputError):
            client.call_tool("echo", {"a": "[secret:KEY]"})
        slow = client.submit("slow")
        until(lambda: ("slow", {}) in server.calls())
        clock.advance(5)
        assert isinstance(slow.exception(), MCPTimeoutError) and "may have run" in str(slow.exception())
        in_flight = client.submit("hold")
        until(lambda: ("hold", {}) in server.calls())
        with pytest.raises(MCPTimeoutError, match="Nothing was sent"):
            client.call_tool("fail")
        waiting = client.submit("echo")
        server.kill()
        assert isinstance(lost := in_flight.exception(), MCPConnectionError) and lost.sent
        assert waiting.result().text == "{}" and client.status()[0].respawns == 0
    finished = [(each.tool, each.sent) for each in events if hasattr(each, "sent")]
    assert finished[:4] == [("refuse", True), ("echo", False), ("slow", True), ("fail", False)]
    assert [tool for tool, _ in server.calls()] == ["refuse", "slow", "hold", "echo"]


def test_writes_of_all_clients_go_one_at_a_time(memory, config):
    server, stored = memory(), []

    @server.tool(annotations=WRITE)
    async def append(call):
        before = list(stored)
        await asyncio.sleep(0.002)
        stored[:] = [*before, call.arguments["n"]]
        return str(call.arguments["n"])

    def write(numbers):
        with front.client(config=config) as client:
            return [int(each.text) for each in client.call_many([("append", {"n": n}) for n in numbers])]

    shares = [list(range(n, n + 8)) for n in (0, 8, 16)]
    with served(server.client()) as front, ThreadPoolExecutor() as threads:
        assert list(threads.map(write, shares)) == shares
    assert sorted(stored) == list(range(24))


def test_progress_questions_cancellation_and_changes_reach_our_client(memory, config):
    server, progress = with_question(memory()), []
    server.tool(lambda call: [call.progress(n, 2, "step") for n in (1, 2)] and "done", name="steps")
    with served(server.client()) as front, front.client(config=config, on_elicit=lambda q: {"name": q.message}) as one:
        one.call_tool("steps", on_progress=progress.append)
        assert [(each.progress, each.total, each.message) for each in progress] == [(1, 2, "step"), (2, 2, "step")]
        assert json.loads(one.call_tool("ask").text) == {"action": "accept", "content": {"name": "Who?"}}
        held = one.submit("hold")
        until(lambda: ("hold", {}) in server.calls())
        held.cancel()
        until(lambda: server.calls("cancelled"))
        server.tool(lambda call: "", name="late")
        until(lambda: "late" in [tool.name for tool in one.list_tools()])
    assert server.calls() == [("steps", {}), ("ask", {}), ("hold", {})]


@pytest.mark.parametrize("how", ["cancels", "hangs up", "ends its session"])
def test_a_client_ends_its_own_calls_and_no_others(memory, how):
    server = memory()
    with served(server.client()) as front:
        one, other = front.session(), front.session()
        with other.stream("tools/call", name="hold", arguments={"of": "other"}) as others:  # both have the id 0
            with one.stream("tools/call", name="hold", arguments={"of": "one"}):
                until(lambda: len(server.calls()) == 2)
                if how == "cancels":
                    one.send(method="notifications/cancelled", params={"requestId": 0})
                elif how == "ends its session":
                    front.request("DELETE", one.headers)
                until(lambda: how == "hangs up" or server.calls("cancelled"))
            until(lambda: server.calls("cancelled"))
            server.release()
            assert next(others)["result"]["content"][0]["text"] == '{"of": "other"}'
    assert server.calls("cancelled") == [("hold", {"of": "one"})]


def test_a_question_goes_to_the_client_of_its_call_or_is_declined(memory, config):
    server, asked = with_question(memory()), []

    def client_of(name):
        return front.client(config=config, on_elicit=lambda question: asked.append(name) or {"name": name})

    def action(result):
        return json.loads(result.text)["action"]

    with served(server.client()) as front, client_of("ann") as ann, client_of("bob") as bob:
        assert action(bob.call_tool("ask")) == action(ann.call_tool("ask")) == "accept"
        with front.client(config=config) as unable:
            assert action(unable.call_tool("ask")) == "decline"

        held = bob.submit("hold")  # stdio does not say which of two calls is asking
        until(lambda: ("hold", {}) in server.calls())
        assert action(ann.call_tool("ask")) == "decline"
        held.cancel()  # and the server might go on with a call that was cancelled
        until(lambda: server.calls("cancelled"))
        assert action(ann.call_tool("ask")) == "decline"
    assert asked == ["bob", "ann"]


def test_a_question_that_nobody_answers_is_cancelled(memory, monkeypatch):
    monkeypatch.setattr(session, "QUESTION_SECONDS", 0.05)
    with served(with_question(memory()).client()) as front:
        result = front.session(elicitation={}).result("tools/call", name="ask")
        assert json.loads(result["content"][0]["text"]) == {"action": "cancel"}


def test_log_messages_go_to_the_client_of_their_call_at_its_level(memory):
    server = memory()

    @server.tool
    def chatter(call):
        for level in ("debug", "error"):
            call.process.notify("notifications/message", {"level": level, "data": level})
        return ""

    def levels(client):
        with client.stream("tools/call", name="chatter") as messages:
            return [message["params"]["level"] for message in messages if "method" in message]

    with served(server.client()) as front:
        one, other = front.session(), front.session()
        assert one.result("logging/setLevel", level="warning") == {}
        assert (levels(one), levels(other)) == (["error"], ["debug", "error"])
        with other.stream("tools/call", name="hold"):
            until(lambda: ("hold", {}) in server.calls())
            assert levels(one) == []


def test_changes_and_subscriptions_outlast_a_respawn(memory):
    server, uri = with_library(memory()), "notes://a"
    with served(server.client(exclude=["hidden"])) as front:
        one, other = front.session(), front.session()
        with one.stream() as heard, other.stream() as unsubscribed:
            one.result("resources/subscribe", uri=uri)
            server.tool(lambda call: "", name="hidden")
            server.notify("notifications/resources/updated", {"uri": uri})
            assert next(heard)["params"] == {"uri": uri}
            server.notify("notifications/prompts/list_changed")
            assert next(heard)["method"] == next(unsubscribed)["method"] == "notifications/prompts/list_changed"
            server.kill()
            assert next(heard)["method"] == "notifications/resources/list_changed"
            until(lambda: len(received(server, "resources/subscribe")) == 2)
        front.request("DELETE", one.headers)
        until(lambda: received(server, "resources/unsubscribe") == [{"uri": uri}])
