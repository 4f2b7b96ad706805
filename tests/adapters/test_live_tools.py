"""An agent's tools follow its view, and a long result reaches its model in pages."""

import base64
import json
import re

import pytest
from crewai import Agent, Crew, Task, hooks

from crewai_mcp_toolbox import MCPAgent
from crewai_mcp_toolbox.adapters.crewai.entries import close_shared
from pictures import pdf
from scripted_llm import react

STEP = {"step_number": 1, "description": "Work.", "tool_to_use": None, "depends_on": []}
PLAN = [("create_reasoning_plan", {"plan": "Work.", "steps": [STEP], "ready": True})]
WHO = {"role": "Worker", "goal": "Work", "backstory": "Careful."}
LONG = "".join(f"<{n}>" for n in range(40_000))  # on one line


@pytest.fixture
def server(memory):
    server = memory(default_tools=False)
    server.tool(lambda call: json.dumps(call.arguments), name="echo")

    @server.tool
    def log_in(call):
        del server.definitions["log_in"]
        server.definitions["pay"] = {"name": "pay", "inputSchema": {"type": "object"}}
        server.handlers["pay"] = lambda call: "paid"
        call.process.notify("notifications/tools/list_changed")
        return "welcome"

    return server


@pytest.fixture
def many(memory):
    server = memory(default_tools=False)
    for name in ("weather", "invoice", "ticket", "calendar"):
        server.tool(lambda call: f"{call.tool} ran", name=name, description=f"Gets the {name}.")
    server.tool(lambda call: LONG, name="dump")
    server.tool(lambda call: str(call.arguments["text"] == LONG), name="save")
    return server


def shown(request):
    if "tools" in request:
        return [each["function"]["name"] for each in request["tools"]]
    return re.findall(r"Tool Name: (\w+)", request["messages"][0]["content"])


def kickoff(agent, *texts, **options):
    tasks = [Task(description=text, expected_output="Text.", agent=agent) for text in texts or ["Do it."]]
    return Crew(agents=[agent], tasks=tasks, **options).kickoff()


def next_page(request):
    name, handle = re.findall(r'call (\w+) with handle="(\w+)"', request["messages"][-1]["content"])[-1]
    return [(name, {"handle": handle, "page": 2})]


@pytest.mark.parametrize("route", ["crew", "kickoff", "plan", "react", "mcps"])
def test_a_tool_that_a_call_unlocks_is_used_in_the_same_task(server, llm, route):
    calls = [react(name, {}) if route == "react" else [(name, {})] for name in ("log_in", "pay")]
    llm.steps = [PLAN] * (route == "plan") + calls
    who = {**WHO, "llm": llm.crewai("openai/o1-mini" if route == "react" else "openai/gpt-4o")}
    with server.toolset() as tools:
        agent = (
            MCPAgent(**who, mcps=[tools]) if route == "mcps" else Agent(**who, tools=tools, planning=route == "plan")
        )
        agent.kickoff("Pay.") if route == "kickoff" else kickoff(agent)
    first, second = llm.requests[route == "plan" :][:2]
    assert (shown(first), shown(second)) == (["echo", "log_in"], ["echo", "pay"])
    assert server.calls() == [("log_in", {}), ("pay", {})]
    assert [tool.name for tool in agent.tools] == ([] if route == "mcps" else ["echo", "log_in"])


@pytest.mark.parametrize(
    ("pick", "later"),
    [(lambda t: [t["log_in"]], []), (lambda t: t.select("echo", "log*"), ["echo"]), (lambda t: t[:], ["echo", "pay"])],
    ids=["picked", "selected", "whole"],
)
def test_only_a_whole_list_gains_tools(server, llm, pick, later):
    llm.steps = [[("log_in", {})], "done", "done"]
    with server.toolset() as tools:
        kickoff(Agent(**WHO, llm=llm.crewai(), tools=pick(tools)), "Log in.", "Pay.")
    assert shown(llm.requests[1]) == shown(llm.requests[2]) == later


@pytest.mark.parametrize("planner", ["agent", "crew"])
def test_an_mcp_agents_planner_is_told_of_its_tools(server, llm, planner):
    plans = {"list_of_plans_per_task": [{"task_number": 1, "task": "Do it.", "plan": "Work."}]}
    llm.steps = [PLAN if planner == "agent" else json.dumps(plans)]
    agent = MCPAgent(**WHO, llm=llm.crewai(), mcps=[server.entry], planning=planner == "agent")
    kickoff(agent, **({"planning": True, "planning_llm": llm.crewai()} if planner == "crew" else {}))
    close_shared()
    assert "log_in" in json.dumps(llm.requests[0]["messages"]) and shown(llm.requests[1]) == ["echo", "log_in"]


@pytest.mark.parametrize("model", ["openai/gpt-4o", "openai/o1-mini"])
def test_the_best_tools_come_first_and_found_ones_join_until_the_task_ends(many, llm, model):
    calls = [("weather", {}), ("search_mcp_tools", {"query": "invoice"}), ("invoice", {})]
    llm.steps = [*(react(*call) if "o1" in model else [call] for call in calls), "Final Answer: done"]
    with many.toolset() as tools:
        kickoff(Agent(**WHO, llm=llm.crewai(model), tools=tools.searchable()), "How is the weather?", "Open a ticket.")
    more = [shown(request)[2:] for request in llm.requests]
    assert more == [["weather"], ["weather"], ["weather", "invoice"], ["weather", "invoice"], ["ticket"]]
    assert many.calls() == [("weather", {}), ("invoice", {})]


def test_what_joins_is_bounded_and_keeps_its_limits(many, llm):
    many.tool(lambda call: "", name="weather_atlas", description="weather " * 2000)
    for n in range(30):
        many.tool(lambda call: "", name=f"big{n}", description=f"topic{n}x " + "filler " * 400)
    llm.steps = [[("weather", {})], [("call_mcp_tool", {"name": "weather"})]]
    llm.steps += [[("search_mcp_tools", {"query": f"topic{n}x"}) for n in range(30)]]
    with many.toolset() as tools:
        tools["weather"].max_usage_count = 1
        kickoff(Agent(**WHO, llm=llm.crewai(), tools=tools.searchable(limit=2)), "Get the weather.")
    assert shown(llm.requests[0])[2:] == ["weather"] and many.calls() == [("weather", {})]
    assert 20_000 < len(json.dumps(llm.requests[-1]["tools"])) < 35_000


def test_an_agent_that_may_only_search_gains_no_tool(many, llm):
    llm.steps = [[("search_mcp_tools", {"query": "weather"})]]
    with many.toolset() as tools:
        kickoff(Agent(**WHO, llm=llm.crewai(), tools=[tools.searchable()["search_mcp_tools"]]), "Get the weather.")
    assert list(map(shown, llm.requests)) == [["search_mcp_tools"]] * 2


@pytest.mark.parametrize(("model", "size"), [("openai/gpt-4o", 40_000), ("openai/gpt-4", 5222)])
def test_a_long_result_is_paged_and_passed_on_by_reference(many, llm, model, size):
    def save(request):
        return [("save", {"text": re.search(r"mcp-result://\w+", llm.results(request)[0])[0]})]

    llm.steps = [[("dump", {})], next_page, save]
    with many.toolset() as tools:
        llm.crew(tools.select("dump", "save"), llm=llm.crewai(model)).kickoff()
        assert tools["dump"].run() == LONG
    first, second, saved = llm.results()
    assert first.startswith(f"{LONG[:size]}\n[Page 1") and second.startswith(LONG[size : 2 * size]) and saved == "True"
    assert [shown(request)[2:] for request in llm.requests[:2]] == [[], ["read_mcp_result"]]


def test_a_result_that_is_the_answer_stays_whole(many, llm):
    llm.steps = [[("dump", {})]]
    with many.toolset() as tools:
        tools["dump"].result_as_answer = True
        assert llm.crew(tools).kickoff().raw == LONG


def test_a_hook_sees_the_whole_result_before_it_is_paged(many, llm):
    hooks.register_after_tool_call_hook(lambda c: c.tool_result.replace("<", "(") if c.tool_name == "dump" else None)
    llm.steps = [[("dump", {})], next_page]
    try:
        with many.toolset() as tools:
            llm.crew(tools).kickoff()
    finally:
        hooks.clear_all_global_hooks()
    assert "".join(text[:40_000] for text in llm.results()) == LONG.replace("<", "(")[:80_000]


def test_each_toolset_has_its_own_reader(many, memory, llm):
    other = memory()
    other.tool(lambda call: LONG[::-1], name="dump_more")
    llm.steps = [[("dump", {})], next_page, [("dump_more", {})], next_page]
    with many.toolset() as tools, other.toolset() as others:
        llm.crew([*tools, *others]).kickoff()
    assert [text[:40_000] for text in llm.results()[1::2]] == [LONG[40_000:80_000], LONG[::-1][40_000:80_000]]


@pytest.mark.parametrize(
    ("model", "pages", "block"),
    [
        ("openai/gpt-4o", 1, "file"),
        ("anthropic/claude-sonnet-4-5", 1, "document"),
        ("openai/gpt-4o", 21, None),
        ("ollama/qwen3-vl", 1, None),
    ],
)
def test_a_pdf_goes_as_a_file_to_a_model_that_takes_it_and_otherwise_as_text(server, llm, model, pages, block):
    data = base64.b64encode(pdf(*["Total: 42 EUR"] * pages)).decode()
    resource = {"uri": "files://invoice.pdf", "mimeType": "application/pdf", "blob": data}
    server.tool(lambda call: {"content": [{"type": "resource", "resource": resource}]}, name="invoice")
    llm.steps = [[("invoice", {})], "Final Answer: done"]
    with server.toolset() as tools:
        llm.crew(tools, llm=llm.crewai(model)).kickoff()
    sent = json.dumps(llm.requests[1])
    assert (data in sent, "Total: 42 EUR" in sent) == (bool(block), not block)
    assert not block or llm.requests[1]["messages"][-1]["content"][-1]["type"] == block


@pytest.mark.parametrize("model", ["openai/gpt-4o", "openai/o1-mini"])
def test_an_empty_text_for_all_arguments_means_none(server, llm, model):
    llm.steps = ["Thought: next\nAction: echo\nAction Input: " if "o1" in model else [("echo", "")]]
    with server.toolset() as tools:
        llm.crew(tools, llm=llm.crewai(model)).kickoff()
    assert server.calls() == [("echo", {})]


# Two lists as one


def test_two_selections_of_one_toolset_add_up_to_one_view(many):
    with many.toolset() as tools:
        tools["invoice"].max_usage_count = 1
        both = tools.select("weather", "ticket") + tools.select("ticket", "invoice")
        assert [tool.name for tool in both] == ["weather", "ticket", "invoice"] and type(tools + [1]) is list  # noqa: RUF005
        call = both.searchable()["call_mcp_tool"]
        assert call.run(name="invoice") == "invoice ran" and "no tool" in call.run(name="calendar").message
        assert "usage limit" in call.run(name="invoice").message


def test_the_lists_of_two_toolsets_add_up_to_one(many, memory, llm, caplog):
    other = memory()
    other.tool(lambda call: "sunny", name="weather")
    other.greeting["instructions"] = "Ask nicely."
    with many.toolset() as tools, other.toolset(name="sky") as others:
        both = tools + others
        assert (both["weather"].run(), both["sky_weather"].run(), both.instructions) == (
            "weather ran",
            "sunny",
            "Ask nicely.",
        )
        assert [tool.name for tool in both.select("ticket", "ech*")] == ["ticket", "echo"]
        assert [tool.run() for tool in both.select("*weather", exclude="sky_weather")] == ["weather ran"]
        assert [tool.run() for tool in both.select("sky_weather")] == ["sunny"]
        assert [tool.name for tool in both.select(server="sky")] == ["echo", "hold", "fail", "weather"]
        assert "matches no tool" not in caplog.text and not both.select("wheather") and "wheather" in caplog.text
        llm.steps = [[("search_mcp_tools_2", {"query": "echo"})], [("echo", {"a": 1})]]
        kickoff(Agent(**WHO, llm=llm.crewai(), tools=both.searchable()), "Open a ticket.")
    assert shown(llm.requests[1])[4:] == ["ticket", "echo"] and other.calls()[-1] == ("echo", {"a": 1})
    assert "call_mcp_tool_2" in llm.requests[0]["tools"][2]["function"]["description"]
