"""What CrewAI's event bus hears of our servers."""

import asyncio
import gc
import os
import pickle
import textwrap

import pytest
from crewai.events import crewai_event_bus
from crewai.events.types import mcp_events

from crewai_mcp_toolbox import MCPAgent, MCPProcessError, MCPToolSet
from crewai_mcp_toolbox.adapters.crewai.entries import close_shared
from support import SDKServer, kill, needs_fork, run_python, until

SECRET = "sk-a-secret-of-the-server"


class Heard(list):
    def of(self, kind, count):
        """The events whose type starts so, oldest first, once there are that many."""

        def found():
            return sorted((each for each in self if each.type.startswith(kind)), key=lambda each: each.timestamp)

        until(lambda: len(found()) >= count)
        crewai_event_bus.flush()
        assert len(found()) == count
        return found()


@pytest.fixture
def heard():
    events = Heard()

    def hear(source, event):
        events.append(event)

    kinds = mcp_events.MCPEvent.__subclasses__()
    for kind in kinds:
        crewai_event_bus.on(kind)(hear)
    yield events
    for kind in kinds:
        crewai_event_bus.off(kind, hear)


def test_connections_and_calls_are_paired(faulty, heard):
    server = faulty()
    with server.toolset(name="s", prefix="s") as tools:
        tools["s_echo"].run(n=1)
        asyncio.run(tools.select("error")[0].arun())
        kill(server.launches()[0])
        connections = heard.of("mcp_connection", 4)
    calls = heard.of("mcp_tool", 4)
    assert [(each.type.rpartition("_")[2], each.is_reconnect) for each in connections] == [
        ("started", False),
        ("completed", False),
        ("started", True),
        ("completed", True),
    ]
    assert [(each.type.rpartition("_")[2], each.tool_name, each.tool_args) for each in calls] == [
        ("started", "echo", {"n": 1}),
        ("completed", "echo", {"n": 1}),
        ("started", "error", {}),
        ("failed", "error", {}),
    ]
    assert (calls[1].result, calls[3].error_type) == ('{"n": 1}', "tool_error") and "it broke" in calls[3].error
    events = [*connections, *calls]
    assert [end.started_event_id for end in events[1::2]] == [start.event_id for start in events[::2]]
    assert {(each.server_name, each.transport_type) for each in events} == {("s", "stdio")}


def test_a_failed_start_is_told(faulty, heard):
    with pytest.raises(MCPProcessError):
        faulty({"exit": 3}).toolset().initialize()
    assert "exit code 3" in heard.of("mcp_connection_failed", 1)[0].error


def test_an_agents_events_belong_to_its_kickoff(faulty, llm, heard):
    llm.steps = [[("echo", {})]]
    crew = llm.crew([])
    crew.agents[0] = crew.tasks[0].agent = MCPAgent(
        role="R", goal="G", backstory="B", llm=llm.crewai(), mcps=[faulty().entry]
    )
    crew.kickoff()
    close_shared()
    assert all(each.parent_event_id for each in heard.of("mcp_", 4))


@pytest.mark.slow
def test_the_console_shows_calls_in_a_verbose_crew_and_none_outside_it(faulty, llm):
    llm.steps = [[("echo", {})]]
    program = f"""
        from crewai import Agent, Crew, Task
        from crewai.events import crewai_event_bus as bus
        from crewai_mcp_toolbox import MCPToolSet

        with MCPToolSet(**{faulty().entry!r}) as tools:
            tools["echo"].run()
            bus.flush()
            print("kickoff", flush=True)
            agent = Agent(role="r", goal="g", backstory="b", llm="gpt-4o-mini", tools=tools)
            task = Task(description="d", expected_output="e", agent=agent)
            Crew(agents=[agent], tasks=[task], verbose=True).kickoff()
    """
    printed = run_python("-c", textwrap.dedent(program), env={**os.environ, **llm.env}, encoding="utf-8").stdout
    assert printed.startswith("kickoff") and "MCP Tool Started" in printed


def test_no_secret_is_in_an_event(faulty, heard, tmp_path):
    server, in_argument, pinned = faulty(), "an-argument-secret", "a-pinned-secret"
    named = {"name": "keyed", "inputSchema": {"type": "object", "properties": {"key": {"type": "string"}}}}
    server.plan({"tools": ["env", "error", "big", {**named, "name": "result"}]})
    tailor = {"result": {"pin": {"key": pinned}}}
    arguments = [*server.args, "--token", in_argument]
    with MCPToolSet(server.entry["command"], arguments, env={"API_KEY": SECRET}, tailor=tailor) as tools:
        assert "[secret:API_KEY]" in tools["env"].run()
        tools["error"].run(message=f"bad key {SECRET}")
        tools["result"].run(result={"content": []})
        tools["big"].run(size=10**6, padding="x" * 10**6)
    with SDKServer("http", tmp_path / "web") as web:
        url = web.endpoint.replace("//", f"//user:{SECRET}@") + f"?key={SECRET}"
        with MCPToolSet(url, headers={"x-key": SECRET}) as tools:
            tools["echo"].run(text=SECRET)
    events = heard.of("mcp_", 14)
    everything = "".join(each.model_dump_json() for each in events)
    assert [word for word in (SECRET, in_argument, pinned) if word in everything] == []
    assert events[-1].server_url == web.endpoint and len(everything) < 50_000


def test_an_unpickled_toolset_emits_once(faulty, heard):
    stored = pickle.dumps(faulty().toolset())
    first, second = pickle.loads(stored), pickle.loads(stored)
    with first, second as tools:
        tools["echo"].run()
    heard.of("mcp_", 4)


def test_events_keep_no_client_alive(faulty):
    server = faulty()
    server.toolset().tools["echo"].run()
    until(lambda: gc.collect() >= 0 and not server.survivors())


@needs_fork
@pytest.mark.slow
def test_a_start_before_crewai_is_loaded_is_told_and_a_forked_child_can_exit(faulty):
    server = faulty()
    program = f"""
        import os, sys
        from crewai_mcp_toolbox import MCPToolSet

        class Listen:  # to the bus, from when the adapter is imported
            def find_spec(self, name, *_):
                if name == "crewai_mcp_toolbox.adapters.crewai.events":
                    from crewai.events import crewai_event_bus as bus
                    from crewai.events.types.mcp_events import MCPEvent
                    for kind in MCPEvent.__subclasses__():
                        bus.on(kind)(lambda _, event: os.write(1, event.type.encode() + b" "))

        sys.meta_path.insert(0, Listen())
        assert "crewai" not in sys.modules
        with MCPToolSet(**{server.entry!r}) as tools:
            from crewai.events import crewai_event_bus as bus
            for _ in range(20):
                tools["echo"].run()
            assert bus.flush(20)
            if os.fork() == 0:
                tools["error"].run()
                sys.exit()  # CrewAI waits for its bus now, whose threads were the parent's
            assert os.wait()[1] == 0
    """
    told = run_python("-c", textwrap.dedent(program)).stdout.split()
    assert (told.count("mcp_connection_completed"), told.count("mcp_tool_execution_failed")) == (2, 1)
