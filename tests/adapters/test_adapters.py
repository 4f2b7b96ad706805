"""LlamaIndex and LangChain: their tools, and their real agents against the scripted model."""

import asyncio
import contextlib
import json
import os
import subprocess
import sys

import psutil
import pytest
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, interrupt
from llama_index.core.agent.workflow import FunctionAgent, ReActAgent
from llama_index.core.tools import FunctionTool
from llama_index.core.workflow import HumanResponseEvent, InputRequiredEvent
from llama_index.llms.openai_like import OpenAILike

from crewai_mcp_toolbox import MCPClient, MCPConfigError, MCPToolSet
from crewai_mcp_toolbox.adapters import langchain, llamaindex
from support import CALCULATOR, EXAMPLES, Service, run_python, until

AWKWARD = {"self": "me", "config": {"a": None}, "run_manager": "r", "callbacks": "c", "from": "here", "positional": 1}
ECHO = {
    "name": "files.echo",
    "description": "Echoes.",
    "inputSchema": {
        "type": "object",
        "properties": {
            "count": {"type": "integer", "description": "How many"},
            "unit": {"type": "string", "default": "kg"},
            **{name: {} for name in AWKWARD},
        },
        "required": ["count"],
    },
}


def call_llamaindex(client, name, arguments):
    tool = {tool.metadata.name: tool for tool in llamaindex.MCPToolAdapter(client).list_tools()}[name]
    output = tool(**arguments)
    return output.content, output.is_error


def acall_llamaindex(client, name, arguments):
    async def call():
        tool = {tool.metadata.name: tool for tool in await llamaindex.MCPToolAdapter(client).alist_tools()}[name]
        return await tool.acall(**arguments)

    output = asyncio.run(call())
    return output.content, output.is_error


def call_langchain(client, name, arguments):
    tool = {tool.name: tool for tool in langchain.MCPToolAdapter(client).list_tools()}[name]
    message = tool.invoke({"type": "tool_call", "id": "1", "name": name, "args": arguments})
    return message.content, message.status == "error"


def acall_langchain(client, name, arguments):
    async def call():
        tool = {tool.name: tool for tool in await langchain.MCPToolAdapter(client).alist_tools()}[name]
        return await tool.ainvoke({"type": "tool_call", "id": "1", "name": name, "args": arguments})

    message = asyncio.run(call())
    return message.content, message.status == "error"


every_route = pytest.mark.parametrize("call", [call_llamaindex, acall_llamaindex, call_langchain, acall_langchain])


@every_route
def test_the_server_gets_exactly_the_arguments(faulty, call):
    server = faulty({"tools": [ECHO]})
    with server.client() as client:
        text, failed = call(client, "files_echo", {"count": "5", **AWKWARD})
    assert server.calls() == [("files.echo", {"count": 5, **AWKWARD})]
    assert (json.loads(text), failed) == ({"count": 5, **AWKWARD}, False)


@every_route
def test_failures_are_reported_in_the_frameworks_own_way(faulty, call):
    server = faulty({"tools": [ECHO, "error", "crash"]})
    with server.client() as client:
        for name, arguments, words in [
            ("files_echo", {"count": "many"}, "count: expected integer"),
            ("error", {}, "it broke"),
            ("crash", {}, "connection lost"),
        ]:
            text, failed = call(client, name, arguments)
            assert failed and text.startswith("Error: ") and words in text
        assert call(client, "files_echo", {"count": 1}) == ('{"count": 1}', False)
    assert [name for name, _ in server.calls()] == ["error", "crash", "files.echo"]


def test_a_llamaindex_tool_is_typed_and_takes_names_only(faulty):
    with faulty({"tools": [ECHO]}).client() as client:
        tool, _ = llamaindex.MCPToolAdapter(client).list_tools()
        assert isinstance(tool, FunctionTool)
        count = tool.metadata.fn_schema.model_fields["count"]
        assert (count.annotation, count.description, tool.metadata.description) == (int, "How many", "Echoes.")
        assert list(tool.metadata.get_parameters_dict()["properties"]) == ["count", "unit", *AWKWARD]
        assert "by name" in tool.call(5).content


@pytest.mark.parametrize("adapter", [llamaindex, langchain])
def test_a_toolset_is_not_a_client(adapter):
    with pytest.raises(MCPConfigError, match=r"\.client"):
        adapter.MCPToolAdapter(MCPToolSet("unused"))


@pytest.mark.slow
def test_a_missing_extra_says_what_to_install():
    script = """
import importlib, sys
sys.modules.update(llama_index=None, langchain_core=None)
for name in "llamaindex", "langchain":
    try:
        importlib.import_module(f"crewai_mcp_toolbox.adapters.{name}")
    except ImportError as error:
        print(error)
assert "crewai" not in sys.modules
"""
    first, second = run_python("-c", script).stdout.splitlines()
    assert "pip install llama-index-core" in first
    assert "pip install langchain-core" in second


@contextlib.contextmanager
def calculator(transport):
    """A client, and a function that kills its server."""
    if transport == "stdio":
        with MCPClient(sys.executable, [CALCULATOR]) as client:

            def crash():
                psutil.Process(client.status()[0].pid).kill()
                until(lambda: client.status()[0].respawns)

            yield client, crash
        return
    service = Service(sys.executable, CALCULATOR, "--transport", "sse", "--port", "{port}")
    with service, MCPClient(f"{service.url}/sse") as client:

        def crash_and_return():
            service.kill()
            until(lambda: client.status()[0].respawns)
            service.start()

        yield client, crash_and_return


def script_a_crash(llm, crash, *, react=False):
    """The model multiplies, the server dies, and the model adds. Its answer is the last result that it saw."""

    def step(name, arguments):
        text = f"Thought: I need a tool.\nAction: {name}\nAction Input: {json.dumps(arguments)}"
        return text if react else [(name, arguments)]

    def second(request):
        crash()
        return step("add", {"a": seen(request), "b": 2})

    def seen(request):
        return request["messages"][-1]["content"].removeprefix("Observation: ")

    opening = "Thought: I can answer.\nAnswer: " if react else ""
    llm.steps += [step("multiply", {"a": 25, "b": 16}), second, lambda request: f"{opening}It is {seen(request)}."]


@pytest.mark.parametrize("transport", ["stdio", "sse"])
@pytest.mark.parametrize("kind", [FunctionAgent, ReActAgent])
@pytest.mark.slow
def test_a_llamaindex_agent_finishes_across_a_crash(llm, kind, transport):
    model = OpenAILike(
        model="m", api_base=llm.url, api_key="scripted", is_chat_model=True, is_function_calling_model=True
    )

    async def run(client):
        return await kind(tools=await llamaindex.MCPToolAdapter(client).alist_tools(), llm=model).run("Work it out.")

    with calculator(transport) as (client, crash):
        script_a_crash(llm, crash, react=kind is ReActAgent)
        assert str(asyncio.run(run(client))) == "It is 402."
        assert client.status()[0].calls == 2


@pytest.mark.slow
def test_a_langchain_agent_finishes_across_a_crash(llm):
    with calculator("stdio") as (client, crash):
        script_a_crash(llm, crash)
        model = ChatOpenAI(model="m", base_url=llm.url, api_key="scripted")
        agent = create_agent(model, langchain.MCPToolAdapter(client).list_tools())
        assert agent.invoke({"messages": ["Work it out."]})["messages"][-1].content == "It is 402."
    shown = llm.requests[0]["tools"][0]["function"]
    assert (shown["name"], shown["parameters"]["properties"]["a"]) == ("add", {"type": "number"})


@pytest.mark.parametrize(("client_type", "path"), [("stdio", None), ("sse", "/sse"), ("http", "/mcp")])
@pytest.mark.slow
def test_the_llamaindex_example(llm, client_type, path):
    llm.steps.append([("multiply", {"a": 25, "b": 16})])
    words = [EXAMPLES / "llamaindex_agent.py", "--client_type", client_type]
    with contextlib.ExitStack() as stack:
        if path:
            service = Service(sys.executable, CALCULATOR, "--transport", client_type, "--port", "{port}")
            words += ["--url", stack.enter_context(service).url + path]
        shown = run_python(*words, env={**os.environ, **llm.env}, stdin=subprocess.DEVNULL).stdout
    assert "multiply({'a': 25, 'b': 16}) -> 400" in shown
    assert shown.endswith("Answer: 400\n")


def llamaindex_model(llm):
    return OpenAILike(model="m", api_base=llm.url, api_key="k", is_chat_model=True, is_function_calling_model=True)


def langchain_agent(client, llm, **options):
    model = ChatOpenAI(model="m", base_url=llm.url, api_key="scripted")
    return create_agent(model, langchain.MCPToolAdapter(client).list_tools(), **options)


async def run_llamaindex(client, llm):
    await FunctionAgent(tools=llamaindex.MCPToolAdapter(client).list_tools(), llm=llamaindex_model(llm)).run("Go.")


@pytest.mark.parametrize(
    "run",
    [
        lambda client, llm: langchain_agent(client, llm).invoke({"messages": ["Go."]}),
        lambda client, llm: asyncio.run(langchain_agent(client, llm).ainvoke({"messages": ["Go."]})),
        lambda client, llm: asyncio.run(run_llamaindex(client, llm)),
    ],
    ids=["langchain", "langchain async", "llamaindex"],
)
def test_a_turns_writes_run_in_the_models_order(memory, llm, run):
    server = memory()

    @server.tool
    async def write(call):
        await asyncio.sleep(0.02 if call.arguments["n"] % 3 == 0 else 0)
        return "ok"

    llm.steps = [[("write", {"n": n}) for n in range(9)]]
    with server.client() as client:
        run(client, llm)
    assert [(each.event, each.arguments) for each in server.journal] == [
        (event, {"n": n}) for n in range(9) for event in ("received", "finished")
    ]


def test_a_langgraph_interrupt_in_approve_pauses_the_turn_at_that_call(memory, llm):
    server, thread = memory(), {"configurable": {"thread_id": "1"}}
    llm.steps = [[("echo", {"n": n}) for n in range(3)]]
    with server.client(approve=lambda call: call.arguments["n"] != 1 or interrupt("May I?")) as client:
        agent = langchain_agent(client, llm, checkpointer=InMemorySaver())
        [pause] = agent.invoke({"messages": ["Go."]}, thread)["__interrupt__"]
        assert (pause.value, server.calls()) == ("May I?", [("echo", {"n": 0})])
        agent.invoke(Command(resume=True), thread)
    assert server.calls() == [("echo", {"n": n}) for n in range(3)]


def test_approve_can_wait_for_a_llamaindex_event(memory, llm):
    async def main():
        async def approve(call):
            if call.arguments:
                return True
            context = contexts[0]
            answer = await context.wait_for_event(HumanResponseEvent, waiter_event=InputRequiredEvent(), waiter_id="q")
            return answer.response == "yes"

        async with server.client(approve=approve) as client:
            tools = await llamaindex.MCPToolAdapter(client).alist_tools()
            handler = Asking(tools=tools, llm=llamaindex_model(llm)).run("Go.")
            async for event in handler.stream_events():
                if isinstance(event, InputRequiredEvent):
                    sent_before.append(server.calls())
                    handler.ctx.send_event(HumanResponseEvent(response="yes"))
            await handler

    class Asking(FunctionAgent):
        async def _call_tool(self, ctx, tool, tool_input):
            contexts.append(ctx)
            return await super()._call_tool(ctx, tool, tool_input)

    server, sent_before, contexts = memory(), [], []
    llm.steps = [[("echo", {}), *(("echo", {"n": n}) for n in range(6))], [("echo", {"n": 0})]]
    asyncio.run(main())
    assert sent_before == [[]] and server.calls()[0] == ("echo", {}) and server.calls()[-1] == ("echo", {"n": 0})
    assert "waiting for a person" in str(llm.results())
