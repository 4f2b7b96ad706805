"""A real crew loses no write, repeats none, and runs nothing unasked."""

import asyncio
import json
import sys
import threading

import pytest
from crewai import Agent, Crew, Task, hooks
from crewai.core.providers.human_input import SyncHumanInputProvider, get_provider
from crewai.events import crewai_event_bus
from crewai.events.types.mcp_events import MCPToolExecutionCompletedEvent
from crewai.flow.async_feedback.types import HumanFeedbackPending, PendingFeedbackContext
from crewai.flow.flow import Flow, listen, start
from crewai.llms.base_llm import BaseLLM
from crewai.tools import tool

from crewai_mcp_toolbox import MCPToolSet, ToolResult
from pictures import picture, showing, times_sent
from scripted_llm import react
from support import FIRST_DOWNLOAD, need, until

PAY = ("pay", {"sum": 5})
STEP = {"step_number": 1, "description": "Work.", "tool_to_use": None, "depends_on": []}
PLAN = [("create_reasoning_plan", {"plan": "Work.", "steps": [STEP], "ready": True})]


@pytest.fixture
def server(memory):
    server = memory()

    async def pay(call):
        await asyncio.sleep(call.arguments.get("seconds", 0))
        return f"receipt {len(server.calls())}"

    server.tool(pay)
    server.tool(lambda call: call.arguments["result"], name="result")
    return server


@pytest.fixture
def hooked():
    yield hooks
    hooks.clear_all_global_hooks()


@pytest.fixture(params=["native", "react"])
def mode(request, llm):
    """Gives the LLM, and a function that makes the step for one call."""
    if request.param == "native":
        return llm.crewai(), lambda name, arguments: [(name, arguments)]
    return llm.crewai("openai/o1-mini"), react


def worker(tools, llm, role="Worker", **options):
    return Agent(role=role, goal="Work", backstory="Careful.", tools=tools, llm=llm, **options)


def crew(agent, *others, tasks=1, cache=False, **options):
    work = [Task(description=f"Do part {n}.", expected_output="Text.", agent=agent, **options) for n in range(tasks)]
    return Crew(agents=[agent, *others], tasks=work, cache=cache)


def failing_once():
    verdicts = [False, True]
    return lambda output: (verdicts.pop(0), "Say it again.")


# A turn's order


@pytest.mark.parametrize("searched", [False, True])
def test_writes_run_one_at_a_time_in_the_models_order(server, llm, searched):
    calls = [("pay", {"n": n, "seconds": 0.02 if n % 3 == 0 else 0}) for n in range(12)]
    llm.steps = [[("call_mcp_tool", {"name": n, "arguments": a}) for n, a in calls] if searched else calls]
    with server.toolset() as tools:
        llm.crew(tools.searchable() if searched else tools).kickoff()
    assert [(each.event, each.arguments["n"]) for each in server.journal] == [
        (event, n) for n in range(12) for event in ("received", "finished")
    ]


@pytest.mark.parametrize(("hints", "config"), [({"readOnlyHint": True}, {}), ({}, {"parallel_writes": True})])
def test_reads_run_together_and_so_do_parallel_writes(server, llm, hints, config):
    @server.tool(annotations=hints)
    async def meet(call):
        if len(server.calls()) == 3:
            server.release()
        await call.hold()
        return "met"

    llm.steps = [[("meet", {"n": n}) for n in range(3)]]
    with server.toolset(config={"per_call_timeout": 10, **config}) as tools:
        llm.crew(tools).kickoff()
    assert llm.results() == ["met"] * 3


def test_batch_execute_keeps_the_order_of_writes(server):
    entries = [{"tool": "pay", "args": {"seconds": seconds}} for seconds in (0.03, 0.01, 0)]
    toolset = server.toolset()
    with toolset:
        assert asyncio.run(toolset.batch_execute(entries)) == ["receipt 1", "receipt 2", "receipt 3"]


def test_a_drain_waits_for_all_of_a_batch(server):
    async def main():
        async with (toolset := server.toolset()):
            running = asyncio.ensure_future(toolset.batch_execute([{"tool": "pay", "args": {"seconds": 0.02}}] * 10))
            await asyncio.to_thread(until, server.calls)
            await toolset.acleanup(drain=30)
            return await running, await toolset.batch_execute([{"tool": "pay"}])

    texts, [late] = asyncio.run(main())
    assert texts == [f"receipt {n + 1}" for n in range(10)] and "is closed" in late


# A task that starts again


@pytest.mark.parametrize("cause", ["llm error", "task guardrail", "agent guardrail"])
def test_a_restart_is_told_of_a_write_and_does_not_repeat_it(server, llm, mode, cause):
    model, step = mode
    llm.steps = [step(*PAY), 400 if cause == "llm error" else "Final Answer: paid", step(*PAY), "Final Answer: paid"]
    with server.toolset() as tools:
        if cause == "agent guardrail":
            worker(tools, model, guardrail=failing_once()).kickoff("Pay.")
        else:
            crew(worker(tools, model), guardrail=failing_once() if "guardrail" in cause else None).kickoff()
    assert server.calls() == [PAY]
    assert [json.dumps(each).count("receipt 1") for each in llm.requests] == [0, 1, 1, 2]


def test_a_repeat_is_sent_within_an_attempt_in_the_next_task_and_in_the_next_kickoff(server, llm):
    with server.toolset() as tools:
        agent = worker(tools, llm.crewai())
        two, one = crew(agent, tasks=2), crew(agent)
        llm.steps = [[PAY], [PAY], "done", [PAY], "done", *[[PAY], "done"] * 6]
        for kickoff in (two.kickoff, one.kickoff, one.kickoff):
            kickoff()
        for _ in range(2):
            agent.kickoff("Pay.")
            agent.execute_task(one.tasks[0])
    assert len(server.calls()) == 9 and "already made" not in json.dumps(llm.requests)


def test_a_write_is_not_repeated_by_another_route_or_a_step_of_a_plan(server, llm):
    hidden = [("call_mcp_tool", {"name": "pay", "arguments": PAY[1]})]
    llm.steps = [PLAN, [PAY], "paid", "paid", PLAN, hidden, "paid", "paid"]
    with server.toolset() as tools:
        crew(worker(tools.searchable(always=["pay"]), llm.crewai(), planning=True), guardrail=failing_once()).kickoff()
    assert server.calls() == [PAY] and "receipt 1" in json.dumps(llm.requests[5])
    assert llm.results(llm.requests[6]) == ["receipt 1"]


def test_delegated_work_is_not_repeated_when_the_task_above_it_restarts(server, llm):
    delegation = [[("delegate_work_to_coworker", {"task": "Pay.", "context": "", "coworker": "Worker"})], [PAY], "paid"]
    llm.steps = [*delegation, *delegation, 400, *delegation, "done"]
    with server.toolset() as tools:
        crew(worker([], llm.crewai(), "Boss", allow_delegation=True), worker(tools, llm.crewai())).kickoff()
    assert server.calls() == [PAY, PAY] and not llm.steps


# A run that is given up


@pytest.mark.parametrize("how", ["cancelled", "cancelled in a thread", "timed out", "timed out in a thread"])
def test_a_late_yes_sends_nothing(server, llm, how):
    asked, answer, events = threading.Event(), threading.Event(), []

    def approve(call):
        asked.set()
        if how == "timed out in a thread":  # the oldest CrewAI waits for the thread before it raises
            return answer.wait(2) or True
        return answer.wait(20)

    async def main(made):
        running = asyncio.ensure_future(made.kickoff_async() if "thread" in how else made.akickoff())
        await asyncio.to_thread(asked.wait, 20)
        if "cancelled" in how:
            running.cancel()
        [outcome] = await asyncio.gather(running, return_exceptions=True)
        answer.set()
        return outcome

    llm.steps = [[PAY, PAY], [PAY]]
    with server.toolset(approve=approve, on_event=events.append) as tools:
        outcome = asyncio.run(main(crew(worker(tools, llm.crewai(), max_execution_time=None if "can" in how else 1))))
        until(lambda: any(getattr(each, "tool", None) == "pay" for each in events))
    assert isinstance(outcome, TimeoutError | asyncio.CancelledError) and server.calls() == []


@pytest.mark.parametrize("route", ["crew", "crew with a time limit", "kickoff", "run"])
def test_a_flow_waits_when_approve_pauses_it(server, llm, mode, route):
    (model, step), asked, went_on = mode, [], []

    def approve(call):
        asked.append(call)
        raise HumanFeedbackPending(PendingFeedbackContext(flow.flow_id, "Paying", "pay", None, "May it pay?"))

    class Paying(Flow):
        _skip_auto_memory = True  # which takes seconds to load

        @start()
        def pay(self):
            return {"run": tools["pay"].run, "kickoff": lambda: agent.kickoff("Pay.")}.get(route, made.kickoff)()

        @listen(pay)
        def ship(self):
            went_on.append(True)

    llm.steps = [step(*PAY), step(*PAY)]
    with server.toolset(approve=approve) as tools:
        agent = worker(tools, model, max_execution_time=60 if "limit" in route else None)
        made, flow = crew(agent), Paying()
        outcome = flow.kickoff()
    assert isinstance(outcome, HumanFeedbackPending) and outcome.context.method_name == "pay"
    assert (server.calls(), went_on, len(llm.requests)) == ([], [], int(route != "run"))
    [call] = asked
    assert call.agent is (None if route == "run" else agent)
    assert call.task is (made.tasks[0] if "crew" in route else None)


# Only what was asked for and allowed


@pytest.mark.parametrize("planning", [False, True])
def test_react_runs_no_tool_under_another_name(server, llm, planning):
    for name in ("lock_user", "unlock_user"):
        server.tool(lambda call: "ok", name=name)
    plan = [json.dumps({**PLAN[0][1], "ready": True})] if planning else []
    llm.steps = [*plan, react("unlock_user", {"id": 7}), react("Lock User", {"id": 7})]
    with server.toolset(exclude=["unlock_user"]) as tools:
        tools["lock_user"].max_usage_count = 1
        worker(tools, llm.crewai("openai/o1-mini"), planning=planning).kickoff("Do it.")
    assert server.calls() == [("lock_user", {"id": 7})]
    assert "There is no tool 'unlock_user'" in json.dumps(llm.requests[len(plan) + 1])


@pytest.mark.parametrize("made_up", ["Observation: 7 crates\nFinal Answer: 7", "**Observation:** 7", "Final Answer: 7"])
def test_an_action_runs_though_the_model_made_up_its_result(server, made_up):
    replies = [f"{react(*PAY)}\n{made_up}", f"{react(*PAY)}\nObservation: receipt 1\nFinal Answer: paid"]

    class Unstoppable(BaseLLM):
        def call(self, messages, **options):
            return replies.pop(0)

    with server.toolset() as tools:
        assert crew(worker(tools, Unstoppable(model="m"))).kickoff().raw == "paid"
    assert server.calls() == [PAY]


def test_the_crews_cache_never_mixes_up_tools_of_one_name(server, memory, llm, mode):
    @tool
    def pay(sum: int) -> str:
        """Pretends."""
        return "pretended"

    (model, step), other = mode, memory()
    other.tool(lambda call: "paid elsewhere", name="pay")
    llm.steps = [step(*PAY), "Final Answer: done"] * 3
    with server.toolset() as tools, other.toolset() as others:
        pay.cache_function = tools["pay"].cache_function = lambda *_: True
        agents = [worker(each, model, f"Worker {n}") for n, each in enumerate([[pay], tools, others])]
        tasks = [Task(description="Pay.", expected_output="Text.", agent=agent) for agent in agents]
        Crew(agents=agents, tasks=tasks, cache=True).kickoff()
    assert server.calls() == other.calls() == [PAY]


def test_hooks_and_limits_hold_behind_call_mcp_tool(server, llm, mode, hooked):
    def before(context):
        if context.tool_name == "pay":
            context.tool_input["checked"] = context.agent.role
        return context.tool_name != "echo"

    (model, step), names = mode, ["echo", "pay", "pay"]
    hooked.register_before_tool_call_hook(before)
    hooked.register_after_tool_call_hook(lambda c: c.tool_result.upper() if c.tool_name == "pay" else None)
    with server.toolset() as tools:
        tools["pay"].max_usage_count = 1
        made = crew(worker(tools.select().searchable(), model))
        for _ in range(2):
            llm.steps = [step("call_mcp_tool", {"name": name, "arguments": {"n": n}}) for n, name in enumerate(names)]
            made.kickoff()
    assert server.calls() == [("pay", {"n": 1, "checked": "Worker"})] * 2
    assert all(words in json.dumps(llm.requests[-1]) for words in ("blocked by a hook", "RECEIPT 2", "USAGE LIMIT"))


def test_a_narrower_list_keeps_limits_and_shares_them_among_its_routes(server):
    with server.toolset() as tools:
        tools["pay"].max_usage_count, tools["echo"].result_as_answer = 2, True
        renamed = tools.select(tailor={"pay": {"name": "spend"}})
        assert (renamed["spend"].max_usage_count, renamed["echo"].result_as_answer) == (2, True)
        both = renamed.searchable(always=["spend"])
        for _ in range(2):
            both["spend"].run()
            both["call_mcp_tool"].run(name="spend")
    assert len(server.calls()) == 2


def test_a_tool_that_needs_crewais_approval_runs_by_no_name_and_no_route(server, llm):
    class Careful(Agent):  # releases before 1.15.48 lack the field
        tools_requiring_approval: list[str]

    llm.steps = [[("bank_pay", {}), ("call_mcp_tool", {"name": "bank_pay"})]]
    with server.toolset(prefix="bank") as tools:
        assert tools["bank_pay"].original_tool_name == "pay"
        given = {"tools": tools.searchable(always=["pay"]), "llm": llm.crewai(), "tools_requiring_approval": ["pay"]}
        Careful(role="R", goal="G", backstory="B", **given).kickoff("Pay.")
    assert server.calls() == [] and all("a person's approval" in text for text in llm.results())


@pytest.mark.parametrize("by", ["hook", "middleware"])
def test_what_was_taken_out_of_a_result_reaches_no_event_and_no_model(server, llm, mode, hooked, by):
    (model, step), heard, image = mode, [], picture()
    server.tool(
        lambda call: {"content": [{"type": "text", "text": "private"}, *showing(image)["result"]["content"]]},
        name="look",
    )
    if by == "hook":
        hooked.register_after_tool_call_hook(lambda context: "public")
    middleware = [lambda call, proceed: proceed(call) and ToolResult("public")] if by == "middleware" else []
    llm.steps = [step("look", {}), 400, "Final Answer: done"]

    def hear(source, event):
        heard.append(event.result)

    crewai_event_bus.on(MCPToolExecutionCompletedEvent)(hear)
    with server.toolset(middleware=middleware) as tools:
        crew(worker(tools, model)).kickoff()
    until(lambda: heard)
    crewai_event_bus.off(MCPToolExecutionCompletedEvent, hear)
    assert heard == ["public"] and "public" in json.dumps(llm.requests[2])
    assert "private" not in json.dumps(llm.requests) and times_sent(image, llm.requests) == 0


def test_an_image_outlasts_a_hook_that_changes_nothing(server, llm, hooked):
    hooked.register_after_tool_call_hook(lambda context: None)
    llm.steps = [[("result", showing(picture()))]]
    with server.toolset() as tools:
        llm.crew(tools).kickoff()
    assert times_sent(picture(), llm.requests[1]) == 1


def test_crewai_is_left_as_it_was(server, llm):
    model = llm.crewai()
    before = set(vars(model))
    llm.steps = [[PAY]]
    with server.toolset() as tools:
        agent = worker(tools, model)
        crew(agent).kickoff()
        modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == "crewai"]
        classes = {each for module in modules for each in vars(module).values() if issubclass(type(each), type)}
        members = [
            (name, each) for cls in classes if cls.__module__.startswith("crewai.") for name, each in vars(cls).items()
        ]
        files = {
            name: getattr(getattr(each, "__code__", None), "co_filename", "")
            for name, each in members
            if type(each) is type(worker)
        }
        # Other tests' MCPAgents may still be alive, and those have the one patch.
        assert {name for name, file in files.items() if "crewai_mcp_toolbox" in file} <= {"get_mcp_tools"}
        assert hooks.get_before_llm_call_hooks() == hooks.get_before_tool_call_hooks() == []
    assert set(vars(model)) == before and agent.agent_executor.llm is model
    assert type(get_provider()) is SyncHumanInputProvider


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_fifty_turns_of_five_writes_on_real_servers_lose_none_and_repeat_none(llm, tmp_path):
    """After each error the model starts from its first turn again, as one that ignores what it is told would."""
    need("npx")
    file, graph, sent = tmp_path / "log.txt", tmp_path / "memory.jsonl", []
    file.write_text("END")
    servers = {
        "files": {"directory_path": tmp_path},
        "memory": {"command": "npx -y @modelcontextprotocol/server-memory", "env": {"MEMORY_FILE_PATH": str(graph)}},
    }

    def write(n):
        if n % 2:
            return "memory_create_entities", {"entities": [{"name": f"e{n}", "entityType": "t", "observations": []}]}
        return "files_edit_file", {"path": str(file), "edits": [{"oldText": "END", "newText": f"{n} END"}]}

    turns = [[write(5 * turn + n) for n in range(5)] for turn in range(50)]
    llm.steps = [step for end in range(10, 51, 10) for step in (*turns[:end], 400)] + ["done"]
    with MCPToolSet(servers=servers, config=FIRST_DOWNLOAD, on_event=sent.append) as tools:
        assert crew(worker(tools, llm.crewai(), max_iter=60, max_retry_limit=5)).kickoff().raw == "done"
    assert file.read_text().split() == [*map(str, range(0, 250, 2)), "END"]
    assert [json.loads(line)["name"] for line in graph.read_text().splitlines()] == [f"e{n}" for n in range(1, 250, 2)]
    assert sum(getattr(event, "sent", False) for event in sent) == 250
