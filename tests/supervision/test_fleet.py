"""Several servers, filters, approval, resources, prompts and elicitation."""

import asyncio
import json
import threading
import time

import pytest

from crewai_mcp_toolbox import (
    MCPClient,
    MCPConfigError,
    MCPProcessError,
    MCPTimeoutError,
    MCPToolDeniedError,
    MCPToolNotFoundError,
    MCPToolSet,
    ServerState,
)
from support import freeze, until

READER = {"name": "read_a", "annotations": {"readOnlyHint": True}}
LIBRARY = {"capabilities": {"resources": {}, "prompts": {}}, "page": 1}
FORM = {"properties": {"name": {"type": "string"}, "age": {"type": "integer", "default": 30}}, "required": ["name"]}


def names(client):
    return [tool.name for tool in client.list_tools()]


def test_servers_start_together_on_one_thread_and_keep_apart(faulty):
    a, b = faulty({"gate": True, "tools": ["echo", "crash"]}), faulty({"gate": True, "tools": ["echo"]})
    entries = {"a": {**a.entry, "config": {"max_respawns": 0}}, "b": {**b.entry, "prefix": "bee"}}
    client = MCPClient(servers=entries, config={"max_respawns": 5})
    first = client.submit("a_crash")
    until(lambda: a.launches() and b.launches())  # neither is ready yet
    a.open_gate()
    b.open_gate()
    first.exception()
    assert names(client) == ["a_echo", "a_crash", "bee_echo"]
    assert [status.state for status in client.status()] == [ServerState.FAILED, ServerState.READY]
    assert client.call_tool("bee_echo").text == "{}"
    assert [thread.name for thread in threading.enumerate()].count("mcp-worker") == 1
    client.close()


def test_servers_stop_together(faulty):
    servers = [faulty({"stubborn": True}) for _ in range(3)]
    client = MCPClient(servers={str(n): server.entry for n, server in enumerate(servers)})
    client.start()
    closing = threading.Thread(target=client.close)
    closing.start()
    until(lambda: all(server.journal("eof") and server.survivors() for server in servers))
    closing.join()


def test_required_failures_are_reported_together_and_stop_the_rest(faulty):
    good, slow = faulty(), faulty({"gate": True})
    entries = {"good": good.entry, "slow": slow.entry, "dies": faulty({"exit": 3}).entry, "absent": "no-such-program"}
    with pytest.raises(MCPProcessError, match=r"(?s)'dies'.*exit code 3.*'absent'.*not found.*slow") as caught:
        MCPClient(servers=entries).start()
    assert [error.server for error in caught.value.errors] == ["dies", "absent"]
    assert good.survivors() == slow.survivors() == []


def test_an_optional_server_can_be_brought_in_later(faulty):
    late = faulty({"exit": 3}, {"tools": ["echo"]})
    servers = {"a": faulty({"tools": ["echo"]}).entry, "b": {**late.entry, "required": False}}
    toolset = MCPToolSet(servers=servers, config={"max_respawns": 0})  # or it would heal while CrewAI is imported
    with toolset as tools:
        status = tools.client.status()[1]
        assert status.state is ServerState.FAILED and "no database" in status.last_error
        with pytest.raises(MCPToolNotFoundError, match=r"did not start.*: b\."):
            tools.client.call_tool("b_echo")
        tools.client.restart("b")
        assert toolset.tools["b_echo"].run() == "{}"


def test_two_tools_with_one_name_are_an_error_naming_both(faulty):
    entries = {"a": faulty({"tools": ["b_c"]}).entry, "a_b": faulty({"tools": ["c"]}).entry}
    with pytest.raises(MCPConfigError, match="'b_c' of server 'a' and 'c' of server 'a_b'"):
        MCPClient(servers=entries).start()


def test_a_later_clash_cannot_take_a_name_from_its_holder(faulty, caplog):
    a, b = faulty({"tools": ["relist"]}), faulty({"tools": ["echo"]})
    with MCPClient(servers={"a": a.entry, "b": b.entry}, prefix="") as client:
        client.call_tool("relist", {"tools": ["echo"]})
        until(lambda: "Two tools have one name" in caplog.text)
        client.call_tool("echo")
    assert b.calls() == [("echo", {})]


@pytest.mark.parametrize(
    "options", [{"include": ["read_?"], "exclude": "*b"}, {"exclude": ["w*", "*_b"]}, {"read_only": True}]
)
def test_filters_hold_on_every_route(faulty, options):
    server = faulty({"tools": [READER, "read_b", "write"]}, {"tools": [READER, "read_b", "write", "wipe"]})
    toolset = server.toolset(**options)
    with toolset as tools:
        tools.client.restart()
        assert [tool.name for tool in toolset.refresh_tools()] == names(tools.client) == ["read_a"]
        with pytest.raises(MCPToolNotFoundError, match="left out by"):
            tools.client.call_tool("wipe")
        assert isinstance(tools.client.call_many([("write", {})])[0], MCPToolNotFoundError)
        assert asyncio.run(toolset.batch_execute([{"tool": "read_b"}]))[0].startswith("Error:")
    assert server.calls() == []


def test_a_pattern_that_matches_nothing_warns_with_the_real_names(faulty, caplog):
    entries = {"a": faulty({"tools": ["one"]}).entry, "b": faulty({"tools": ["two"]}).entry}
    with MCPClient(servers=entries, include=["one", "b_*", "tree"]) as client:
        assert names(client) == ["a_one", "b_two"]
    assert caplog.messages == ["The include pattern 'tree' matches no tool. Available: a_one, b_two."]


async def refuse_later(call):
    return False


@pytest.mark.parametrize("approve", [lambda call: False, lambda call: "no", lambda call: next(iter(())), refuse_later])
def test_a_refusal_sends_nothing_on_any_route(faulty, approve):
    server = faulty()
    toolset = server.toolset(approve=approve)
    with toolset as tools:
        errors = [tools.client.submit("echo").exception(), *tools.client.call_many([("echo", {})])]
        texts = [tools["echo"].run().message, *asyncio.run(toolset.batch_execute([{"tool": "echo"}]))]
    assert all(isinstance(error, MCPToolDeniedError) for error in errors) and all("denied" in text for text in texts)
    assert server.calls() == []


def test_approve_sees_the_final_arguments_and_its_time_is_free(faulty):
    seen = []

    def approve(call):
        seen.append((call.tool.annotations, dict(call.arguments), threading.current_thread().name))
        call.arguments["n"] = "tampered"
        time.sleep(1.2)  # a person, slower than the timeouts
        return True

    tool = {**READER, "inputSchema": {"properties": {"n": {"type": "integer"}, "m": {"type": "integer"}}}}
    with faulty({"tools": [tool]}).toolset(approve=approve, config={"tool_execution_timeout": 1}) as tools:
        assert tools["read_a"].run(n="5", m=None) == '{"n": 5}'
    assert seen == [({"readOnlyHint": True}, {"n": 5}, "mcp-helper")]


def test_an_async_approve_runs_on_the_callers_loop_unless_that_is_blocked(faulty):
    loops = []

    async def approve(call):
        loops.append(asyncio.get_running_loop())
        return True

    async def main():
        async with faulty().client(approve=approve) as client:
            await client.acall_tool("echo")
            await asyncio.to_thread(client.call_tool, "echo")
            client.call_tool("echo")
        return [loop is asyncio.get_running_loop() for loop in loops]

    assert asyncio.run(main()) == [True, True, False]


def test_close_does_not_wait_for_a_person(faulty):
    asked, release, server = threading.Event(), threading.Event(), faulty()
    with server.client(approve=lambda call: asked.set() or release.wait()) as client:
        future = client.submit("echo")
        asked.wait()
    assert "closed" in str(future.exception(0)) and not future.exception().sent
    release.set()
    assert server.calls() == []


def test_resources_and_prompts_across_servers_and_respawns(faulty):
    a = faulty({**LIBRARY, "resources": {"x://1": "one", "x://same": "a's"}, "prompts": ["p", "q"]})
    b = faulty({**LIBRARY, "resources": {"x://same": "b's"}, "prompts": []})
    with MCPClient(servers={"a": a.entry, "b": b.entry, "c": faulty({"tools": []}).entry}) as client:
        assert names(client) == client.list_resource_templates() == client.list_prompts(server="c") == []
        assert [(r.server, r.uri) for r in client.list_resources()] == [
            ("a", "x://1"),
            ("a", "x://same"),
            ("b", "x://same"),
        ]
        client.restart("a")
        assert asyncio.run(client.aread_resource("x://1")).text == "one"
        assert client.read_resource("x://same", server="b").text == "b's"
        assert client.get_prompt("q", {"n": 1}).messages[0].text == '{"n": "1"}'
        with pytest.raises(MCPConfigError, match="server=; it could be a or b"):
            client.read_resource("x://same")
        with pytest.raises(MCPConfigError, match="no server 'd'"):
            client.list_prompts(server="d")


def test_the_async_twins_do_as_their_blocking_methods(faulty):
    server = faulty({**LIBRARY, "resources": {"x://1": "one"}, "prompts": ["p"]})

    async def main():
        toolset = server.toolset(name="s")
        await toolset.ainitialize()
        client = toolset.client
        for name in ("list_resources", "list_resource_templates", "list_prompts", "instructions"):
            assert await getattr(client, f"a{name}")() == getattr(client, name)()
        assert await client.aget_prompt("p", {"n": 1}) == client.get_prompt("p", {"n": 1})
        await client.arestart(drain=5)
        await client.aadd_server("other", faulty().entry)
        await client.aremove_server("s", drain=5)
        assert [each.name for each in await client.astatus()] == ["other"]
        assert (len(server.launches()), server.survivors()) == (2, [])
        await toolset.acleanup()

    asyncio.run(main())


def test_resource_tools_only_for_what_is_offered(faulty):
    asked = []
    server = faulty({**LIBRARY, "resources": {"x://1": "one"}, "prompts": ["p"]})
    with server.toolset(resource_tools=True, approve=lambda call: not asked.append(call.tool.name)) as tools:
        assert json.loads(tools["list_mcp_resources"].run())[0]["uri"] == "x://1"
        assert tools["read_mcp_resource"].run(uri="x://1") == "one"
        assert json.loads(tools["list_mcp_prompts"].run())[0]["name"] == "p"
        assert tools["get_mcp_prompt"].run(name="p", arguments='{"a": "b"}') == 'user: {"a": "b"}'
        assert asked == [tool.name for tool in tools]
    with faulty({"tools": ["echo"]}).toolset(resource_tools=True) as tools:
        assert len(tools) == 1


@pytest.mark.parametrize(
    ("on_elicit", "answer"),
    [
        (
            lambda asked: time.sleep(1.2) or {"name": asked.message},
            {"action": "accept", "content": {"age": 30, "name": "Who?"}},
        ),
        (lambda asked: None, {"action": "decline"}),
        (lambda asked: {"name": 5}, {"action": "cancel"}),
        (lambda asked: 1 / 0, {"action": "cancel"}),
    ],
)
def test_elicitation(faulty, on_elicit, answer):
    server = faulty()
    with server.client(on_elicit=on_elicit) as client:
        result = client.call_tool("elicit", {"params": {"message": "Who?", "requestedSchema": FORM}}, timeout=1)
    assert json.loads(result.text) == answer
    assert server.journal("initialize")[0]["capabilities"] == {"elicitation": {"form": {}}}


def test_without_on_elicit_the_capability_is_not_declared(faulty):
    server = faulty()
    with server.client() as client:
        assert json.loads(client.call_tool("elicit").text)["code"] == -32601
    assert server.journal("initialize")[0]["capabilities"] == {}


def test_an_abandoned_question_is_cancelled_and_frees_other_calls_clocks(faulty):
    asked, cancelled = threading.Event(), threading.Event()

    async def never(question):
        asked.set()
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    with faulty().client(on_elicit=never) as client:
        bystander, asker = client.submit("sleep", timeout=1), client.submit("elicit")
        assert asked.wait(10) and asker.cancel()
        assert isinstance(bystander.exception(10), MCPTimeoutError) and cancelled.wait(10)


def test_tools_tries_again_after_a_failed_start(faulty):
    toolset = faulty({"exit": 1}, {"tools": ["echo"]}).toolset()
    with pytest.raises(MCPProcessError):
        toolset.initialize()
    assert len(toolset.tools) == 1
    toolset.cleanup()


def test_close_cancels_an_open_question(faulty):
    asked, release = threading.Event(), threading.Event()
    with faulty().client(on_elicit=lambda question: asked.set() or release.wait()) as client:
        future = client.submit("elicit")
        assert asked.wait(10)
    assert "closed" in str(future.exception(0)) and future.exception().sent
    release.set()


def test_a_hung_server_holds_up_no_other(faulty):
    a, b = faulty(), faulty()
    with MCPClient(servers={"a": a.entry, "b": b.entry}) as client:
        freeze(a.launches()[0])
        stuck = client.submit("a_echo", {"text": "x" * 1_000_000})  # more than its pipe holds
        until(lambda: client.status()[0].in_flight)
        assert client.call_tool("b_echo").text == "{}" and not stuck.done()
