"""Which images are fit to send, and LangChain's and LlamaIndex's agents getting them."""

import asyncio
import base64
import re

import PIL.Image
import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage, ToolMessage
from langchain_openai import ChatOpenAI
from llama_index.core.agent.workflow import FunctionAgent
from llama_index.llms.openai_like import OpenAILike

from crewai_mcp_toolbox import Content, MCPConfig
from crewai_mcp_toolbox.adapters import langchain, llamaindex
from crewai_mcp_toolbox.adapters.images import Image, takes_images, usable_images
from pictures import picture, showing, times_sent

PNG = base64.b64decode(picture(size=(64, 64)))
ANIMATED = picture(kind="GIF", save_all=True, append_images=[PIL.Image.new("L", (4, 4), 99)])


@pytest.mark.parametrize(
    ("data", "label", "sent_as"),
    [
        (PNG, "image/png", ["image/png"]),
        (base64.b64decode(picture(kind="JPEG")), "image/png", ["image/jpeg"]),
        (base64.b64decode(picture(kind="WEBP")), None, ["image/webp"]),
        (base64.b64decode(picture(kind="BMP")), "image/bmp", []),
        (b"<svg/>", "image/svg+xml", []),
        (base64.b64decode(ANIMATED), "image/gif", []),
        (PNG[:45], "image/png", []),
        (PNG + bytes(4_000_000), "image/png", []),
        (base64.b64decode(picture(size=(1, 8001))), "image/png", []),
        (None, "image/png", []),
    ],
    ids=["png", "mislabelled", "unlabelled", "bmp", "svg", "animated", "cut short", "heavy", "tall", "no data"],
)
def test_an_image_that_a_provider_would_refuse_is_left_out(data, label, sent_as):
    assert [
        image.mime_type for image in usable_images([Content("image", None, data, label)], "t", MCPConfig())
    ] == sent_as


def test_an_embedded_resource_can_be_an_image():
    blocks = [Content("resource", None, PNG, label) for label in ("image/png", "application/octet-stream")]
    assert len(usable_images(blocks, "t", MCPConfig())) == 1


def test_what_a_framework_says_of_a_model_goes_before_its_name():
    assert takes_images("my-own", True) and not takes_images("gpt-4o", False) and not takes_images("my-own")
    assert all(map(takes_images, ["gpt-5-mini", "o3", "us.anthropic.claude-sonnet-4-5", "Qwen2.5-VL-7B"]))


@pytest.fixture
def server(memory):
    server = memory(default_tools=False)
    server.tool(lambda call: call.arguments["result"], name="result")
    return server


def with_crewai(client, url, model):
    from crewai import LLM, Agent

    from crewai_mcp_toolbox.adapters.crewai import MCPToolFactory

    llm, tools = LLM(model=model, provider="openai", base_url=url, api_key="k"), MCPToolFactory(client).changed_tools()
    Agent(role="r", goal="g", backstory="b", llm=llm, tools=tools).kickoff("Look.")


def with_langchain(client, url, model):
    llm = ChatOpenAI(model=model, base_url=url, api_key="scripted")
    create_agent(llm, langchain.MCPToolAdapter(client).list_tools()).invoke({"messages": ["Look."]})


def with_langchain_streaming(client, url, model):
    async def run():
        llm = ChatOpenAI(model=model, base_url=url, api_key="scripted")
        agent = create_agent(llm, await langchain.MCPToolAdapter(client).alist_tools())
        return [part async for part in agent.astream({"messages": ["Look."]}, stream_mode="messages")]

    asyncio.run(run())


def with_llamaindex(client, url, model):
    async def run():
        llm = OpenAILike(model=model, api_base=url, api_key="k", is_chat_model=True, is_function_calling_model=True)
        await FunctionAgent(tools=await llamaindex.MCPToolAdapter(client).alist_tools(), llm=llm).run("Look.")

    asyncio.run(run())


@pytest.mark.parametrize("run", [with_langchain, with_langchain_streaming, with_llamaindex])
def test_agents_get_the_latest_images_in_a_users_message(server, llm, run):
    images = [picture(shade) for shade in range(3)]
    first, second, third = (("result", showing(image)) for image in images)
    with server.client(config={"max_images": 2}) as client:
        llm.steps = [[first], [second, third], "done", [first], "done"]
        run(client, llm.url, "gpt-4o")
        run(client, llm.url, "gpt-3.5-turbo")
    counts = [[times_sent(image, request) for image in images] for request in llm.requests]
    assert counts == [[0, 0, 0], [1, 0, 0], [0, 1, 1], [0, 0, 0], [0, 0, 0]]
    assert [message["role"] for message in llm.requests[2]["messages"][-4:]] == ["assistant", "tool", "tool", "user"]
    assert all(text.startswith("[image: image/png") for text in llm.results(llm.requests[2]))


@pytest.mark.parametrize("run", [with_crewai, with_langchain, with_llamaindex])
@pytest.mark.parametrize(
    ("model", "setting", "roles"),
    [
        ("pixtral-12b-2409", None, ["tool", "assistant", "user"]),
        ("my-own", True, ["assistant", "tool", "user"]),
        ("gpt-4o", False, ["user", "assistant", "tool"]),
    ],
)
def test_roles_suit_the_provider_and_the_setting_beats_the_name(server, llm, run, model, setting, roles):
    llm.steps = [[("result", showing(picture()))], "done"]
    with server.client(config={"model_takes_images": setting}) as client:
        run(client, llm.url, model)
    assert [message["role"] for message in llm.requests[1]["messages"][-3:]] == roles
    assert times_sent(picture(), llm.requests[1]) == (setting is not False)


def test_no_signed_thought_is_sent_after_a_history_that_has_changed():
    def unsigned(messages):
        return [[b for b in m.content if "signature" not in b] if m.type == "ai" else m.content for m in messages]

    history, images, signed, sent = [], [], [], []
    for n in range(45):
        signed.append(unsigned(sent))
        history += [AIMessage([{"type": "thinking", "signature": n}]), ToolMessage("", tool_call_id="c")]
        images += [[], [Image("look", "image/png", str(n), 3)]]
        sent = langchain._Illustrator("claude", sees=True).illustrated(history, images)
        thoughts = [(at, m.content[0]["signature"]) for at, m in enumerate(sent) if m.type == "ai" and m.content]
        assert all(unsigned(sent[:at]) == signed[number] for at, number in thoughts)
        pictures = [m.content[1]["base64"] for m in sent if m.type == "human"]
        assert pictures[-1] == str(n) and len(pictures) <= 20 and (n >= 20 or len(thoughts) == n + 1)


@pytest.mark.parametrize("run", [with_langchain, with_langchain_streaming, with_llamaindex])
def test_a_fixed_list_ends_with_the_reader_and_a_long_result_is_paged(server, llm, run):
    def read_on(request):
        return [("read_mcp_result", {"handle": re.search(r'handle="(\w+)"', llm.results(request)[0])[1], "page": 2})]

    server.tool(lambda call: "a" * 40_000 + "the end", name="dump")
    llm.steps = [[("dump", {})], read_on, "done"]
    with server.client() as client:
        run(client, llm.url, "gpt-4o")
        assert langchain.MCPToolAdapter(client).list_tools()[1].invoke({}).endswith("the end")
        assert llamaindex.MCPToolAdapter(client).list_tools()[1].call().content.endswith("the end")
    assert llm.requests[0]["tools"][-1]["function"]["name"] == "read_mcp_result"
    assert ["the end" in text for text in llm.results()] == [False, True]


def test_lists_that_one_agent_can_have_together_have_readers_of_their_own(server, memory):
    other = memory()
    other.tool(
        lambda call: {"content": [{"type": "text", "text": "a" * 50_000}], "structuredContent": {"n": 1}}, name="dump"
    )
    with server.client() as first, server.client() as twin, other.client() as second:
        lists = [langchain.MCPToolAdapter(each).list_tools() for each in (first, twin, second)]
        assert [tools[-1].name for tools in lists] == ["read_mcp_result", "read_mcp_result", "read_mcp_result_2"]
        message = lists[2][-2].invoke({"type": "tool_call", "name": "dump", "args": {}, "id": "1"})
    assert "call read_mcp_result_2 with" in message.content and message.artifact == {"structured_content": {"n": 1}}


@pytest.mark.parametrize("run", [with_langchain, with_llamaindex])
def test_unsafe_names_and_too_many_tools(faulty, llm, caplog, run):
    odata = {"name": "odata", "inputSchema": {"properties": {"$filter": {"type": "string"}}}}
    server = faulty({"tools": [odata, *(f"t{n}" for n in range(128))]})
    llm.steps = [[("odata", {"filter": "a"})]]
    with server.client() as client:
        run(client, llm.url, "gpt-4o")
    assert list(llm.requests[0]["tools"][0]["function"]["parameters"]["properties"]) == ["filter"]
    assert server.calls() == [("odata", {"$filter": "a"})] and caplog.text.count("searchable()") == 1
