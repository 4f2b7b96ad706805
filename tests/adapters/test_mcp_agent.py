"""``MCPAgent``, and CrewAI's server objects in a toolset or client."""

import copy
import gc
import json
import pickle
import shlex
import sys

import httpx
import pytest
from crewai import Agent, Crew, Task
from crewai.mcp import MCPServerHTTP, MCPServerSSE, MCPServerStdio
from crewai.mcp.filters import create_static_tool_filter
from crewai.state.checkpoint_config import CheckpointConfig
from crewai.tools import tool
from crewai.utilities.string_utils import sanitize_tool_name
from pydantic import ValidationError

from crewai_mcp_toolbox import (
    MCPAgent,
    MCPClient,
    MCPConfigError,
    MCPProcessError,
    MCPToolDeniedError,
    MCPToolNotFoundError,
    MCPToolSet,
)
from crewai_mcp_toolbox.adapters.crewai.entries import close_shared
from crewai_mcp_toolbox.settings.views import matches
from support import SDKServer, run_python, until

SECRET = "sk-a-secret-of-the-server"
TOOLS = {"tools": ["echo", "deleteFile", "get-sum"]}
ECHO = [("echo", {"n": 1})]
TALKATIVE = """
try:
    from mcp.server.mcpserver import MCPServer
except ImportError:
    from mcp.server.fastmcp import FastMCP as MCPServer
server = MCPServer("s", instructions="Ask {input} about {topic} first.")
server.tool(name="hello")(lambda: "hi")
server.run()
"""


@pytest.fixture(autouse=True)
def shared_servers(no_leaks):
    yield
    close_shared()


@pytest.fixture
def agent(llm):
    def make(*mcps, role="Worker", **more):
        return MCPAgent(role=role, goal="Work", backstory="Careful.", llm=llm.crewai(), mcps=list(mcps), **more)

    return make


def crew_of(*agents, tasks=1, **options):
    work = [Task(description=f"Do part {n}.", expected_output="Text.", agent=agents[0]) for n in range(tasks)]
    return Crew(agents=list(agents), tasks=work, **options)


def offered(agent):
    return [each.name for each in agent.get_mcp_tools(agent.mcps)]


def shown(request):
    return [each["function"]["name"] for each in request.get("tools", ())]


def not_deleting(definition):
    return definition["name"] != "delete_file"


def test_one_server_serves_kickoffs_copies_and_equal_entries(faulty, llm, agent):
    server = faulty(TOOLS)
    crew = crew_of(agent(MCPServerStdio(**server.entry)))
    others = [agent(server.entry), agent(shlex.join([server.entry["command"], *server.args]))]
    assert server.launches() == []
    for each in (crew, crew, crew.copy(), *map(crew_of, others)):
        llm.steps = [ECHO]
        assert each.kickoff().raw.endswith('{"n": 1}')
    assert (len(server.launches()), len(server.calls())) == (1, 5)


def test_the_servers_of_agents_that_are_gone_do_not_pile_up(memory, agent):
    server = memory()
    kept = agent({**server.entry, "env": {"API_KEY": "kept"}})
    offered(kept)
    for n in range(12):
        offered(agent({**server.entry, "env": {"API_KEY": f"key-{n}"}}))
    until(lambda: gc.collect() >= 0 and len(server.running()) == 1 + 8)
    assert offered(kept) and server.launches == 13


def test_an_agents_own_kickoffs_do_not_pile_up_tools(faulty, llm, agent):
    server = faulty(TOOLS)
    worker = agent(server.entry)
    for make in (lambda: worker, lambda: worker, worker.copy):
        llm.steps = [ECHO]
        make().kickoff("Do it.")
        assert shown(llm.requests[-1]) == ["echo", "delete_file", "get_sum"]
    assert len(server.calls()) == 3


def test_a_delegated_task_has_the_tools(faulty, llm, agent):
    server = faulty(TOOLS)
    boss = Agent(role="Boss", goal="Lead", backstory="Busy.", llm=llm.crewai(), allow_delegation=True)
    llm.steps = [[("delegate_work_to_coworker", {"task": "Echo.", "context": "None.", "coworker": "Worker"})], ECHO]
    crew_of(boss, agent(server.entry)).kickoff()
    assert server.calls() == ECHO


def test_every_kind_of_entry(faulty, agent, tmp_path, monkeypatch):
    filed, opened, viewed = (faulty({"tools": [name, "spare"]}) for name in ("filed", "opened", "viewed"))
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"s": {**filed.entry, "disabledTools": ["spare"]}}}))
    monkeypatch.chdir(tmp_path)
    toolset = opened.toolset(exclude=["spare"])
    with SDKServer("http", tmp_path / "web") as web, viewed.toolset() as tools:
        worker = agent("mcp.json", toolset, tools.select("viewed"), f"{web.endpoint}#echo")
        assert offered(worker) == offered(worker.copy()) == ["filed", "opened", "viewed", "echo"]
        assert offered(agent(tmp_path / "mcp.json", tools.client.select("spare"))) == ["filed", "spare"]
        assert "echo" in offered(agent(MCPServerHTTP(url=web.endpoint)))
        assert copy.deepcopy(worker.mcps)[1].entry.view is toolset.client
        close_shared()
    toolset.cleanup()
    assert [len(each.launches()) for each in (filed, opened, viewed)] == [1, 1, 1]


def test_tools_that_would_share_a_name_get_their_servers(faulty, agent):
    @tool("own")
    def own() -> str:
        """The agent's own."""
        return ""

    first, second, third = faulty({"tools": ["echo", "own"]}), faulty({"tools": ["echo"]}), faulty({"tools": ["echo"]})
    entries = [{**first.entry, "name": "a"}, {**second.entry, "name": "b"}, {**third.entry, "name": "b"}]
    worker = agent(*entries, entries[0], tools=[own])
    tools = {each.name: each for each in worker.get_mcp_tools(worker.mcps)}
    assert list(tools) == ["a_echo", "a_own", "b_echo", "b_2_echo"]
    tools["b_2_echo"].run(n=1)
    assert (second.calls(), third.calls()) == ([], ECHO)


def test_each_agents_filter_holds_on_the_shared_server(faulty, agent, caplog):
    server = faulty(TOOLS)

    def by_role(context, definition):
        return context.agent.role == "Admin" or definition["original_name"] != "deleteFile"

    async def awaited(context, definition):
        return definition["name"] == "echo"

    def names(judge, **more):
        return offered(agent(MCPServerStdio(**server.entry, tool_filter=judge), **more))

    assert names(by_role) == names(not_deleting) == ["echo", "get_sum"]
    assert names(by_role, role="Admin") == ["echo", "delete_file", "get_sum"]
    assert names(awaited) == names(create_static_tool_filter(None, ["delete_file", "get-sum"])) == ["echo"]
    assert offered(agent({**server.entry, "tool_filter": {"allowed_tool_names": ["get_sum"]}})) == ["get_sum"]
    assert names(lambda definition: definition["missing"]) == []
    assert len(server.launches()) == 1


@pytest.mark.parametrize("use_system_prompt", [True, False])
def test_instructions_join_the_prompt_once(llm, agent, use_system_prompt):
    worker = agent({"command": sys.executable, "args": ["-c", TALKATIVE]}, use_system_prompt=use_system_prompt)
    crew = crew_of(worker)
    crew.kickoff(inputs={"topic": "otters"})
    crew.kickoff(inputs={"topic": "otters"})
    worker.kickoff("Do it.")
    assert [json.dumps(each).count("Ask { input } about {topic} first.") for each in llm.requests] == [1, 1, 1]
    assert worker.backstory == "Careful."


def test_the_hosted_catalog_is_left_to_crewai(faulty, agent, monkeypatch):
    asked = []
    monkeypatch.setattr("crewai.mcp.tool_resolver.MCPToolResolver.resolve", lambda _, mcps: asked.extend(mcps) or [])
    assert offered(agent("notion#search", faulty({"tools": ["echo"]}).entry, "crewai-amp:stripe")) == ["echo"]
    assert asked == ["notion#search", "crewai-amp:stripe"]


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ({"command": "x", "evn": {"KEY": SECRET}}, "Unknown argument 'evn'"),
        ("no-such-file.json", "no-such-file.json"),
        ({"command": "x", "tool_filter": {"allowed": ["a"]}}, "allowed_tool_names"),
        ({"command": "x", "tool_filter": "echo"}, "must be a function"),
        (7, "got int"),
    ],
)
def test_a_bad_entry_is_refused_at_once(agent, entry, words):
    with pytest.raises(ValidationError, match=r"mcps\[1\]") as caught:
        agent("notion", entry)
    assert words in str(caught.value) and SECRET[-8:] not in str(caught.value)


def test_a_server_that_does_not_start_fails_the_kickoff_and_is_tried_again(faulty, llm, agent):
    server = faulty({"exit": 3}, TOOLS)
    crew = crew_of(agent(server.entry))
    with pytest.raises(MCPProcessError, match="no database"):
        crew.kickoff()
    llm.steps = [ECHO]
    crew.kickoff()
    assert server.calls() == ECHO


def test_a_checkpoint_holds_no_secret_and_resumes_on_the_same_servers(faulty, llm, agent, tmp_path):
    server = faulty(TOOLS)
    entry = {**server.entry, "env": {"API_KEY": SECRET}, "exclude": ["deleteFile"]}
    crew = crew_of(agent(entry), tasks=2, checkpoint=CheckpointConfig(location=str(tmp_path / "saved")))
    assert SECRET not in f"{crew.agents[0]!r} {crew.agents[0]} {crew.agents[0].model_dump_json()}"
    llm.steps = [ECHO, "Final Answer: one", ECHO]
    crew.kickoff()
    saved = sorted((tmp_path / "saved").rglob("*.json"), key=lambda path: path.stat().st_mtime_ns)
    assert saved and not any(SECRET in path.read_text() for path in saved)

    restored = Crew.from_checkpoint(CheckpointConfig(restore_from=str(saved[0])))
    restored.tasks[1].output = None  # the checkpoint is written on a thread, and may have come late
    llm.steps = [ECHO]
    restored.kickoff()
    assert (len(server.launches()), len(server.calls())) == (1, 3)
    assert shown(llm.requests[-1]) == ["echo", "get_sum"]

    other = agent({**entry, "env": {"API_KEY": "another tenant's"}})
    assert other.mcps != crew.agents[0].mcps and offered(restored.agents[0]) == ["echo", "get_sum"]
    twin = agent({**entry, "exclude": []})
    with pytest.raises(MCPConfigError, match="Several agents match"):
        offered(restored.agents[0])
    lone = Agent(role="R", goal="G", backstory="B", llm=llm.crewai(), mcps=["".join(agent(entry, role="Gone").mcps[0])])
    gc.collect()
    with pytest.raises(MCPConfigError, match="Build that agent"):
        offered(lone)
    assert twin.mcps == crew.agents[0].mcps


@pytest.mark.slow
def test_the_servers_end_with_the_process(faulty, llm):
    server = faulty({"stubborn": True})
    entry = {**server.entry, "config": {"shutdown_timeout": 0.2}}
    program = f"""if True:
        from crewai import LLM
        from crewai_mcp_toolbox import MCPAgent
        llm = LLM(model="openai/gpt-4o-mini", base_url={llm.url!r}, api_key="scripted")
        MCPAgent(role="R", goal="G", backstory="B", llm=llm, mcps=[{entry!r}]).kickoff("Do it.")
    """
    llm.steps = [ECHO]
    run_python("-c", program)
    assert (server.calls(), server.survivors()) == (ECHO, [])


# CrewAI's objects as the servers of a toolset or client


def test_a_static_filter_holds_in_a_client_and_its_pickle(faulty):
    judge = create_static_tool_filter(["echo", "delete_file", "get-sum"], ["deleteFile"])
    entry = MCPServerStdio(**faulty(TOOLS).entry, tool_filter=judge)
    with pickle.loads(pickle.dumps(MCPClient(servers={"a": entry}))) as client:
        client.add_server("b", entry)
        assert [each.name for each in client.list_tools()] == ["echo", "get-sum", "b_echo", "b_get-sum"]
        with pytest.raises(MCPToolNotFoundError):
            client.call_tool("deleteFile")


def test_a_function_filters_a_toolset_its_views_and_its_client(faulty):
    server = faulty(TOOLS)
    entry = MCPServerStdio(**server.entry, tool_filter=not_deleting)
    with MCPToolSet(entry, prefix="p", tailor={"deleteFile": {"name": "tidy"}}) as tools:
        assert [each.name for each in tools] == [each.name for each in tools.select()] == ["p_echo", "p_get_sum"]
        with pytest.raises(MCPToolDeniedError, match="tool_filter"):
            tools.client.call_tool("tidy")
        assert tools["p_echo"].run(n=1) == '{"n": 1}'
    assert server.calls() == ECHO


def test_crewais_objects_keep_their_settings():
    def target(server, **more):
        return MCPClient(server, **more).__gateway__().lifecycle.setup.servers[0].target

    sse = target(MCPServerSSE(url="http://127.0.0.1:1/events", headers={"x-key": "1"}))
    assert (sse.transport, sse.headers) == ("sse", {"x-key": "1"})
    assert target(MCPServerStdio(command="x", env={"A": "1"}), inherit_env=True).env == {"A": "1"}

    class Later(MCPServerHTTP):  # releases before 1.15.52 lack the field
        auth: object = None

    assert target(Later(url="http://127.0.0.1:1/mcp", auth=(auth := httpx.BasicAuth("a", "b")))).auth is auth
    with pytest.raises(MCPConfigError, match="env is given both"):
        target(MCPServerStdio(command="x", env={"A": "1"}), env={"B": "2"})


@pytest.mark.parametrize("name", ["getHTTPStatus", "get-sum", "files.read", "a__B", "v2Api", "_x_"])
def test_a_filter_knows_crewais_spelling(name):
    assert matches([sanitize_tool_name(name)], [name]) and not matches(["other"], [name])
