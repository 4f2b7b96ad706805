"""A checkpoint holds no key, and resumes only with the credentials that it was made with."""

import json

import pytest
from crewai import Agent, Crew, Task
from crewai.events import crewai_event_bus
from crewai.mcp import MCPServerHTTP, MCPServerStdio
from crewai.state.checkpoint_config import CheckpointConfig
from crewai.state.runtime import RuntimeState

from crewai_mcp_toolbox import MCPAgent, MCPPool, MCPToolSet
from crewai_mcp_toolbox.adapters.crewai import MCPTool
from crewai_mcp_toolbox.adapters.crewai.entries import close_shared
from support import ROOT

WHO = {"goal": "g", "backstory": "b", "llm": "gpt-4o-mini"}
ALICE, BOB = {"env": {"API_KEY": "alices-key"}}, {"env": {"API_KEY": "bobs-key"}}


@pytest.fixture(autouse=True)
def shared_servers(no_leaks, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    yield
    close_shared()
    crewai_event_bus.reset_runtime_state()  # or later checkpoints would hold a crew that was restored here


@pytest.fixture
def server(memory):
    server = memory()
    server.tool(lambda call: "ok", name="log", schema={"type": "object", "properties": {"who": {}, "api_token": {}}})
    return server


def restored(tool):
    stored = json.loads(tool.model_dump_json())
    assert "alices-key" not in json.dumps(stored)
    return MCPTool(**stored)


def pin(name, value):
    return {"tailor": {"log": {"pin": {name: value}}}}


@pytest.mark.parametrize(
    ("first", "second", "resumes"),
    [
        (ALICE, ALICE, True),
        (ALICE, BOB, False),
        ({"args": ["--token", "alices-key"]}, {"args": ["--token", "bobs-key"]}, False),
        ({"env": lambda: ALICE["env"]}, {"env": lambda: BOB["env"]}, False),
        ({**ALICE, "name": "crm"}, {**BOB, "name": "crm"}, True),
        (pin("api_token", "alices-key"), pin("api_token", "alices-key"), True),
        (pin("api_token", "alices-key"), pin("api_token", "bobs-key"), False),
        ({**pin("api_token", "alices-key"), "name": "crm"}, {**pin("api_token", "rotated"), "name": "crm"}, True),
        ({**pin("who", "alice"), "name": "crm"}, {**pin("who", "bob"), "name": "crm"}, False),
    ],
)
def test_a_tool_resumes_only_with_equal_credentials_or_a_name(server, first, second, resumes):
    with server.toolset(**first) as tools:
        log = restored(tools["log"])
        assert log.run() == "ok"
    with server.toolset(**second):
        outcome = log.run()
    assert (outcome == "ok") == resumes and len(server.calls()) == 1 + resumes


@pytest.mark.parametrize(("name", "value", "resumes"), [("who", "a", 1), ("who", "b", 0), ("api_token", "b", 0)])
def test_a_view_resumes_only_with_equal_pins(server, name, value, resumes):
    with server.toolset() as tools:
        log = restored(tools.select(**pin(name, "a"))["log"])
    with server.toolset() as tools:
        tools.select(**pin(name, value))
        log.run()
    assert server.calls() == [("log", {name: "a"})] * resumes


def test_a_pools_key_counts_even_where_the_servers_are_named(server):
    with MCPPool(lambda key: server.toolset(name="crm")) as pool, pool.lease("alice") as tools:
        log = restored(tools["log"])
    with MCPPool(lambda key: server.toolset(name="crm")) as pool, pool.lease("bob"):
        assert "another pool key" in log.run().message and server.calls() == []
        with pool.lease("alice"):
            assert log.run() == "ok"


def test_a_limit_behind_a_search_is_restored(server):
    with server.toolset() as tools:
        tools["log"].max_usage_count = 1
        call = restored(tools.searchable()["call_mcp_tool"])
        assert call.run(name="log") == "ok" and "usage limit" in call.run(name="log").message


@pytest.mark.parametrize(
    "entry",
    [
        MCPServerStdio(command="server", **ALICE),
        MCPServerStdio(command="server", args=["--api-key", "alices-key"]),
        MCPServerHTTP(url="https://mcp.test/mcp", headers={"Authorization": "Bearer alices-key"}),
        {"url": "https://mcp.test/mcp", "headers": {"X-Key": "alices-key"}},
        "https://mcp.test/mcp?api_key=alices-key",
    ],
    ids=["env", "argument", "header", "dict", "query"],
)
def test_an_agents_checkpoint_holds_no_key(entry, tmp_path):
    agent = MCPAgent(role="r", mcps=[entry], **WHO)
    crew = Crew(agents=[agent], tasks=[Task(description="d", expected_output="e", agent=agent)])
    with open(RuntimeState(root=[crew]).checkpoint(str(tmp_path))) as saved:
        assert "alices-key" not in saved.read()


@pytest.mark.slow
def test_a_checkpoint_of_0_2_0_still_resumes(monkeypatch):
    monkeypatch.chdir(ROOT)
    entry = {"command": "python", "args": ["examples/calculator_server.py"], "env": {"API_KEY": "a-later-key"}}
    with MCPToolSet(**entry) as tools:
        kept = tools.select("m*", tailor={"multiply": {"pin": {"b": 2}}})
        served = MCPAgent(role="served", mcps=[{**entry, "include": ["add"]}], **WHO)
        stored = CheckpointConfig(restore_from=str(ROOT / "tests" / "stored" / "0.2.0" / "checkpoint.json"))
        plain, tailored, searching, agent = Crew.from_checkpoint(stored).agents
        assert plain.tools[0].run(a=1, b=2) == "3" and tailored.tools[0].run(a=4) == kept[0].run(a=4) == "8"
        assert searching.tools[1].run(name="add", arguments={"a": 1, "b": 1}) == "2"
        assert type(agent) is Agent and agent.mcps != served.mcps
        assert [tool.run(a=2, b=2) for tool in agent.get_mcp_tools(agent.mcps)] == ["4"]
