"""The plain schema on each of CrewAI's routes to an LLM, and the warnings about what a provider would refuse."""

import copy
import json
import logging
import pickle

import pytest
from crewai import Agent, Crew, Task, hooks
from crewai.llms.base_llm import BaseLLM
from crewai.tools import tool

from crewai_mcp_toolbox.adapters.crewai import MCPTool, private, providers

SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}, "b": {"type": "integer"}}, "required": ["a"]}
PLAN = {"tools": [{"name": "make", "inputSchema": SCHEMA}]}


@tool
def greet(name: str, polite: bool = True) -> str:
    """Greets."""
    return name


def agent(tools, llm, **options):
    return Agent(role="Worker", goal="Use the tools", backstory="Careful.", tools=tools, llm=llm, **options)


def sent(llm):
    """Each tool of the first request that had any: what it requires, and its flag."""
    functions = [each["function"] for each in next(request["tools"] for request in llm.requests if "tools" in request)]
    llm.requests.clear()
    return {each["name"]: (each["parameters"]["required"], each.get("strict")) for each in functions}


PLAIN, STRICT = {"make": (["a"], None)}, {"make": (["a", "b"], True)}


def test_on_every_route(faulty, llm):
    with faulty(PLAN).toolset() as tools:
        agent(tools, llm.crewai()).kickoff("Do it.")
        assert sent(llm) == PLAIN
        llm.crew(tools, llm=llm.crewai(stream=True)).kickoff_for_each([{}])
        assert sent(llm) == PLAIN
        bare = agent([], llm.crewai())
        tasks = [Task(description="Do it.", expected_output="Text.", agent=bare, tools=own) for own in ([], tools)]
        Crew(agents=[bare], tasks=tasks).kickoff()
        assert sent(llm) == PLAIN


def test_in_the_steps_of_a_plan(faulty, llm):
    step = {"step_number": 1, "description": "Make it.", "tool_to_use": None, "depends_on": []}
    llm.steps = [[("create_reasoning_plan", {"plan": "Make it.", "steps": [step], "ready": True})]]
    with faulty(PLAN).toolset() as tools:
        agent(tools, llm.crewai(), planning=True).kickoff("Do it.")
    del llm.requests[0]
    assert "Make it." in json.dumps(llm.requests[0]["messages"]) and sent(llm) == PLAIN


@pytest.mark.parametrize(("strict", "nullable"), [(False, False), (True, True)])
def test_in_a_react_prompt(faulty, llm, strict, nullable):
    with faulty(PLAN).toolset(config={"strict_schemas": strict}) as tools:
        llm.crew(tools, llm=llm.crewai("openai/o1-mini")).kickoff()
    prompt = "".join(message["content"] for message in llm.requests[0]["messages"])
    shown = json.loads(prompt.partition("Tool Arguments: ")[2].partition("\n")[0])
    assert shown["required"] == ["a"] and ("anyOf" in shown["properties"]["b"]) == nullable


def test_a_shared_llm_and_a_namesake_get_what_they_got(faulty, llm):
    model, namesake = llm.crewai(), greet.model_copy(update={"name": "make"})
    with faulty(PLAN).toolset() as tools, faulty(PLAN).toolset(config={"strict_schemas": True}) as strict:
        llm.crew([namesake, *tools, *strict], llm=model).kickoff()
        assert list(sent(llm).values()) == [(["name", "polite"], True), PLAIN["make"], STRICT["make"]]
        llm.crew([namesake], llm=model).kickoff()
        assert sent(llm) == {"make": (["name", "polite"], True)}


def test_a_users_own_llm_class(faulty):
    seen = []

    class Own(BaseLLM):
        def call(self, messages, tools=None, **options):
            seen.extend(tools)
            return "done"

        def supports_function_calling(self):
            return True

    with faulty(PLAN).toolset() as tools:
        agent(tools, Own(model="own")).kickoff("Do it.")
    assert [each["function"]["parameters"]["required"] for each in seen] == [["a"]]


def test_copies_stored_tools_and_cleared_hooks(faulty, llm):
    with faulty(PLAN).toolset() as tools:
        [make] = tools
        make.description = "The user's own words."
        older = {key: value for key, value in make.model_dump().items() if key != "mcp_strict_schemas"}
        hooks.clear_all_global_hooks()
        for each in (copy.deepcopy(make), pickle.loads(pickle.dumps(make)), MCPTool(**older)):
            llm.crew([each]).kickoff()
            assert llm.requests[0]["tools"][0]["function"]["description"] == make.description
            assert sent(llm) == PLAIN
        assert type(pickle.loads(pickle.dumps(make.args_schema.model_json_schema()))["type"]) is str


@pytest.mark.parametrize("lost", ["_CONVERTERS", "_OF_AN_EXECUTOR"])
def test_a_crewai_that_lacks_the_means_gets_the_strict_form_and_one_warning(faulty, llm, monkeypatch, caplog, lost):
    providers.warn_of_fallback.cache_clear()
    monkeypatch.setattr(private, lost, ("_renamed_in_a_later_release",))
    with faulty(PLAN).toolset() as tools:
        for _ in range(2):
            llm.crew(tools).kickoff()
            assert (
                llm.requests[0]["tools"][0]["function"]["parameters"]["properties"]["b"]["anyOf"][1]["type"] == "null"
            )
            assert sent(llm) == STRICT
    assert caplog.text.count("strict_schemas=True") == 1


@pytest.mark.parametrize(
    ("model", "count", "strict", "warnings"),
    [
        ("openai/gpt-4o", 128, False, 0),
        ("openai/gpt-4o", 129, False, 1),
        ("anthropic/claude-sonnet-4-5", 129, False, 0),
        ("anthropic/claude-sonnet-4-5", 21, True, 1),
    ],
)
def test_too_many_tools_warn_once(faulty, llm, monkeypatch, caplog, model, count, strict, warnings):
    monkeypatch.setattr(providers, "_warned", set())
    providers._warn_of_strict_count.cache_clear()
    llm.steps = [[("t0", {})], "done"]
    with faulty({"tools": [f"t{n}" for n in range(count)]}).toolset(config={"strict_schemas": strict}) as tools:
        llm.crew(tools, llm=llm.crewai(model)).kickoff()
    assert len(llm.requests) == 2 and caplog.text.count("searchable()") == warnings


def test_a_warning_shows_with_logging_unconfigured(faulty, llm, monkeypatch, recwarn):
    monkeypatch.setattr(providers, "_warned", set())
    with faulty({"tools": [f"t{n}" for n in range(129)]}).toolset() as tools, monkeypatch.context() as patch:
        patch.setattr(logging.root, "handlers", [])  # pytest's own
        llm.crew(tools, llm=llm.crewai("openai/gpt-4o")).kickoff()
    assert [each.category for each in recwarn if "searchable()" in str(each.message)] == [UserWarning]


def test_a_request_carries_a_plain_schema_as_it_is(faulty, llm):
    properties = {
        "query": {"type": "string", "description": "What to find."},
        "limit": {"type": "integer", "minimum": 1, "default": 10},
        "order": {"type": "string", "enum": ["new", "old"]},
        "tags": {"type": "array", "items": {"type": "string"}},
        "near": {"type": "object", "properties": {"x": {"type": "number"}, "label": {"type": ["string", "number"]}}},
    }
    schema = {"type": "object", "properties": properties, "required": ["query"]}
    with faulty({"tools": [{"name": "find", "description": "Finds.", "inputSchema": schema}]}).toolset() as tools:
        llm.crew(tools).kickoff()
    [sent] = llm.requests[0]["tools"]
    assert sent["function"] == {"name": "find", "description": "Finds.", "parameters": schema}
