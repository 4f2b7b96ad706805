"""Real crews, in each of CrewAI's modes. Only the model is scripted."""

import asyncio
import copy
import gc
import json
import os
import sys

import pytest
from crewai import Agent, Crew, Task
from crewai.flow.flow import Flow, start
from crewai.project import CrewBase, agent, crew, task
from crewai.tools import BaseTool
from crewai.utilities.string_utils import sanitize_tool_name

from crewai_mcp_toolbox import MCPToolSet
from support import CALCULATOR, run_python, until

TEXT = {"type": "string"}
AWKWARD = ["from", "_id", "self", "schema", "model_config", "$filter", "x-y", "config", "tool_name"]
PROPERTIES = {**dict.fromkeys(AWKWARD, TEXT), "limit": {"type": "integer", "default": 5}, "free": {"type": "object"}}
SEND = {"name": "sendMail", "inputSchema": {"type": "object", "properties": PROPERTIES, "required": ["from"]}}
GIVEN = {**{name: name for name in AWKWARD}, "limit": None, "free": '{"a": null}', "unlisted": 1.0}
SENT = {**{name: name for name in AWKWARD}, "free": {"a": None}, "unlisted": 1.0}
PLAN = {"tools": [SEND, "echo", "error", "crash", "big", "relist"]}


def in_a_flow(made):
    class OneStep(Flow):
        _skip_auto_memory = True  # which takes seconds to load

        @start()
        def only(self):
            return made.kickoff()

    return OneStep().kickoff()


def in_crew_base(made):
    @CrewBase
    class Project:
        agents_config = tasks_config = None

        @agent
        def worker(self):
            return Agent(role="W", goal="G", backstory="B", tools=made.agents[0].tools, llm=made.agents[0].llm)

        @task
        def work(self):
            return Task(description="Do it.", expected_output="Text.", agent=self.worker())

        @crew
        def whole(self):
            return Crew(agents=self.agents, tasks=self.tasks)

    return Project().whole().kickoff()


KICKOFFS = {
    "kickoff": lambda made: made.kickoff(),
    "kickoff_async": lambda made: asyncio.run(made.kickoff_async()),
    "akickoff": lambda made: asyncio.run(made.akickoff()),
    "kickoff_for_each": lambda made: made.kickoff_for_each([{"x": 1}])[0],
    "flow": in_a_flow,
    "crew_base": in_crew_base,
}


@pytest.fixture(params=["native", "react"])
def play(request, llm):
    """Makes a crew whose model asks for the given calls, one a turn."""

    def make(tools, calls, **options):
        if request.param == "native":
            llm.steps = [[call] for call in calls]
            return llm.crew(tools, **options)
        llm.steps = [f"Thought: next\nAction: {name}\nAction Input: {json.dumps(args)}" for name, args in calls]
        return llm.crew(tools, llm=llm.crewai("openai/o1-mini"), **options)

    return make


@pytest.mark.parametrize("kickoff", KICKOFFS)
def test_exact_arguments_one_execution_and_recorded_failures(faulty, play, kickoff):
    server = faulty(PLAN)
    with server.toolset() as tools:
        calls = [("send_mail", GIVEN), ("error", {"n": 1}), ("crash", {"n": 2}), ("send_mail", {"from": 1})]
        output = KICKOFFS[kickoff](play(tools, calls))
    assert json.dumps(server.calls()) == json.dumps([("sendMail", SENT), ("error", {"n": 1}), ("crash", {"n": 2})])
    failures = [record.failure for record in output.tasks_output[0].tool_failures]
    assert [failure.reason.value for failure in failures] == ["mcp_error", "exception", "invalid_input"]
    assert all(failure.message.startswith("Error:") for failure in failures)


def test_parallel_calls(faulty, llm):
    server = faulty(PLAN)
    llm.steps = [[("echo", {"n": n}) for n in range(6)]]
    with server.toolset() as tools:
        llm.crew(tools).kickoff()
    assert llm.results() == [json.dumps({"n": n}) for n in range(6)]
    assert len(server.calls()) == 6


def test_max_usage_count(faulty, play):
    server = faulty(PLAN)
    with server.toolset() as tools:
        tools["echo"].max_usage_count = 2
        play(tools, [("echo", {"n": n}) for n in range(3)]).kickoff()
    assert [args["n"] for _, args in server.calls()] == [0, 1]


def test_result_as_answer(faulty, play):
    with faulty(PLAN).toolset() as tools:
        tools["echo"].result_as_answer = True
        assert play(tools, [("echo", {"n": 1}), ("echo", {"n": 2})]).kickoff().raw == '{"n": 1}'


@pytest.mark.parametrize(("opted_in", "executions"), [(False, 3), (True, 2)])
def test_the_cache_serves_a_call_only_if_the_user_says_so(faulty, play, opted_in, executions):
    server = faulty(PLAN)
    with server.toolset() as tools:
        if opted_in:
            tools["echo"].cache_function = lambda arguments, result: True
        play(tools, [("echo", {"n": n}) for n in (1, 2, 1)], cache=True).kickoff()
    assert len(server.calls()) == executions


@pytest.mark.slow
def test_the_calculator_with_and_async_with(llm):
    async def main():
        async with MCPToolSet(sys.executable, [CALCULATOR]) as tools:
            assert await tools["add"].arun(a=1, b=2) == "3"
            return await llm.crew(tools).kickoff_async()

    llm.steps = [[("multiply", {"a": 25, "b": 16})]]
    with MCPToolSet(f"{sys.executable} {CALCULATOR}") as tools:
        assert llm.crew(tools).kickoff().raw.endswith("400")
    llm.steps = [[("subtract", {"a": 25, "b": 16})]]
    assert asyncio.run(main()).raw.endswith("9")


@pytest.mark.parametrize("model", ["openai/gpt-4o-mini", "anthropic/claude-sonnet-4-5"])
def test_what_providers_are_sent_with_strict_schemas(faulty, llm, model):
    with faulty(PLAN).toolset(config={"strict_schemas": True}) as tools:
        llm.crew(tools, llm=llm.crewai(model)).kickoff_for_each([{}])  # which copies the agent and its LLM
    sent = [tool.get("function", tool) for tool in llm.requests[0]["tools"]]
    assert {tool.get("strict") for tool in sent} == {True}
    shown = (sent[0].get("parameters") or sent[0]["input_schema"])["properties"]
    assert list(shown) == [name.removeprefix("$") for name in PROPERTIES]
    assert shown["limit"] == {"anyOf": [{"type": "integer"}, {"type": "null"}], "description": "Default: 5."}
    assert shown["free"]["anyOf"] == [TEXT, {"type": "null"}]


def test_names_are_safe_unique_and_stable(faulty, llm):
    names = ["getFoo", "get_foo", "get-foo", "2fa", "搜索", "查询", "x" * 70 + "a", "x" * 70 + "b", "a.b", "_", "tool"]
    server = faulty({"tools": names})
    with server.toolset() as tools, faulty({"tools": names[::-1]}).toolset() as reordered:
        safe = [tools[name].name for name in names]
        assert safe == [reordered[name].name for name in names]
        llm.steps = [[(name, {})] for name in safe]
        llm.crew(tools).kickoff()
    assert [name for name, _ in server.calls()] == names
    assert all(name == sanitize_tool_name(name) and name[0].isalpha() for name in safe) and safe[1] == "get_foo"


def test_the_toolsets_life(faulty):
    toolset = faulty(PLAN).toolset()
    tools = toolset.initialize()
    assert tools is toolset.initialize() is toolset.tools and tools.client is toolset.client
    assert isinstance(tools[0], BaseTool) and tools["sendMail"] is tools["send_mail"] and "echo" in tools
    with pytest.raises(KeyError, match="Did you mean 'echo'"):
        tools["ecko"]
    echo = tools["echo"]
    tools["relist"].run(tools=[{**SEND, "name": "echo"}, "fresh"], announce=False)
    assert [tool.name for tool in toolset.refresh_tools()] == ["echo", "fresh"]
    assert tools["echo"] is echo and "limit" in echo.args_schema.model_fields
    toolset.cleanup()
    toolset.cleanup()
    assert "closed" in echo.run().message
    with toolset:
        assert echo._run(n=1) == '{"n": 1}'


def test_a_tool_and_its_copies_keep_the_client_alive(faulty):
    server = faulty(PLAN)
    tool = copy.deepcopy(server.toolset().initialize())["sendMail"]
    gc.collect()
    assert tool.run("me") == '{"from": "me"}' and len(server.launches()) == 1
    del tool
    until(lambda: gc.collect() is None or not server.survivors())


def test_batch_execute(faulty):
    toolset = faulty(PLAN).toolset()
    entries = [
        {"tool": "send_mail", "args": GIVEN},
        {"tool": "error"},
        {"tool": "nope"},
        {"args": {}},
        {"tool": "echo"},
    ]
    with toolset:
        first, *failed, last = asyncio.run(toolset.batch_execute(entries))
    assert (json.loads(first), last) == (SENT, "{}")
    assert [text[:6] for text in failed] == ["Error:"] * 3


def test_max_result_chars_and_send_nulls(faulty):
    nullable = {"name": "set", "inputSchema": {"properties": {"a": {"type": ["string", "null"]}, "b": TEXT}}}
    with faulty({"tools": ["big", nullable]}).toolset(config={"max_result_chars": 20, "send_nulls": True}) as tools:
        assert tools["big"].run(size=100) == "x" * 20 + "\n[80 of 100 characters cut]"
        assert len(tools.client.call_tool("big", {"size": 100}).text) == 100
        assert tools["set"].run(a=None, b=None) == '{"a": null}'


# In processes of their own, since CrewAI checkpoints every crew that a process has run.
CHECKPOINTED = """if True:
    import json, sys
    from crewai import LLM, Agent, Crew, Task
    from crewai.events import TaskCompletedEvent, crewai_event_bus as bus
    from crewai.state.checkpoint_config import CheckpointConfig
    from crewai_mcp_toolbox import MCPToolSet
    phase, place, entry, other = sys.argv[1], sys.argv[2], *map(json.loads, sys.argv[3:])
    if phase == "write":
        # CrewAI saves on another thread, and loses the checkpoint if the next task adds an event meanwhile.
        def emit_then_wait(source, event, emit=bus.emit):
            handled = emit(source, event)
            if isinstance(event, TaskCompletedEvent):
                bus.flush()
            return handled
        bus.emit = emit_then_wait
        with MCPToolSet(**entry, name="mail", env={"KEY": "env-secret"}) as tools:
            models = ("openai/o1-mini", "openai/gpt-4o-mini")
            agents = [Agent(role=m, goal="G", backstory="B", tools=tools, llm=LLM(model=m)) for m in models]
            tasks = [Task(description=f"Step {n}", expected_output="Text", agent=a) for n, a in enumerate(agents * 2)]
            Crew(agents=agents, tasks=tasks, checkpoint=CheckpointConfig(location=place)).kickoff()
    else:
        with MCPToolSet(**other, name="mail"):  # the same tools on another server are no match
            crew = Crew.from_checkpoint(CheckpointConfig(restore_from=place))
            tool = crew.agents[0].tools[0]
            print(len(tool.args_schema.model_fields), tool.run(**{"from": "me"}).message)
        with MCPToolSet(**entry, name="mail", env={"KEY": "rotated"}):
            crew.kickoff()
"""


@pytest.mark.slow
def test_a_checkpoint_holds_no_secret_and_its_tools_reattach(faulty, llm, tmp_path):
    def run(phase, place):
        llm.steps = [react, "Final Answer: done", [("send_mail", GIVEN)], "done"] * 2
        entries = map(json.dumps, (server.entry, other.entry))
        return run_python("-c", CHECKPOINTED, phase, place, *entries, env={**os.environ, **llm.env}).stdout

    def tasks_done(path):
        crew = next(entity for entity in json.loads(path.read_text())["entities"] if "tasks" in entity)
        return sum(task["output"] is not None for task in crew["tasks"])

    react = f"Thought: next\nAction: send_mail\nAction Input: {json.dumps(GIVEN)}"
    server, other = faulty(PLAN), faulty(PLAN)
    server.args += ["--token", "flag-secret"]
    run("write", tmp_path / "saved")
    saved = list((tmp_path / "saved").rglob("*.json"))
    assert all("sendMail" in path.read_text() and "-secret" not in path.read_text() for path in saved)
    output = run("resume", next(path for path in saved if tasks_done(path) == 2))
    assert f"{len(PROPERTIES)} Error:" in output and "Open an MCPToolSet" in output
    assert (server.calls(), other.calls()) == ([("sendMail", SENT)] * 6, [])
