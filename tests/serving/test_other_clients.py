"""The SDK's own client and FastMCP's, on the real command."""

import asyncio
import contextlib
import json
import shlex

import pytest

from crewai_mcp_toolbox.serving import sdk
from fronts import BEARER, COMMAND, serve_command
from support import need_module

pytestmark = pytest.mark.slow

PLAN = {
    "tools": ["echo", "progress", "elicit", "error"],
    "capabilities": {"tools": {}, "resources": {}, "prompts": {}},
    "resources": {"notes://a": "otters"},
    "prompts": ["greet"],
}
QUESTION = {"message": "Who?", "requestedSchema": {"type": "object", "properties": {"name": {"type": "string"}}}}


@pytest.fixture(params=["stdio", "http"])
def target(request, faulty):
    """The front's URL, or the command that launches it."""
    server = faulty(PLAN)
    words = ["-s", shlex.join([server.entry["command"], *server.args]), "serve"]
    if request.param == "stdio":
        yield [*COMMAND, *words]
    else:
        with serve_command(*words) as front:
            yield front.url


def test_the_sdks_client(target):
    from mcp import ClientSession, StdioServerParameters, stdio_client, types
    from mcp.client.streamable_http import streamable_http_client
    from mcp.shared._httpx_utils import create_mcp_http_client

    steps = []

    async def on_progress(progress, total, message):
        steps.append(message)

    async def on_question(context, params):
        return types.ElicitResult(action="accept", content={"name": params.message})

    async def use():
        async with contextlib.AsyncExitStack() as stack:
            if isinstance(target, str):
                http = await stack.enter_async_context(create_mcp_http_client(BEARER))
                transport = streamable_http_client(target, http_client=http)
            else:
                transport = stdio_client(StdioServerParameters(command=target[0], args=target[1:]))
            streams = await stack.enter_async_context(transport)
            client = await stack.enter_async_context(ClientSession(*streams[:2], elicitation_callback=on_question))
            await client.initialize()
            assert [tool.name for tool in (await client.list_tools()).tools] == PLAN["tools"]
            await client.call_tool("progress", {}, progress_callback=on_progress)
            assert '"name": "Who?"' in (await client.call_tool("elicit", {"params": QUESTION})).content[0].text
            with pytest.raises(Exception, match="it broke"):
                await client.call_tool("error", {})
            assert (await client.read_resource("notes://a")).contents[0].text == "otters"
            assert [prompt.name for prompt in (await client.list_prompts()).prompts] == ["greet"]

    asyncio.run(use())
    assert steps == ["s1", "s2", "s3"]


@pytest.mark.skipif(sdk.IS_SDK_1, reason="FastMCP 4 needs SDK 2")
def test_fastmcps_client(target):
    fastmcp, steps = need_module("fastmcp"), []
    from fastmcp.client.transports import StdioTransport, StreamableHttpTransport

    async def on_progress(progress, total, message):
        steps.append(message)

    async def on_question(message, *_):
        return {"name": message}

    async def use():
        if isinstance(target, str):
            transport = StreamableHttpTransport(target, headers=BEARER)
        else:
            transport = StdioTransport(target[0], target[1:], keep_alive=False)
        async with fastmcp.Client(transport, elicitation_handler=on_question, progress_handler=on_progress) as client:
            assert [tool.name for tool in await client.list_tools()] == PLAN["tools"]
            assert json.loads((await client.call_tool("echo", {"a": None})).content[0].text) == {"a": None}
            await client.call_tool("progress")
            assert '"name": "Who?"' in (await client.call_tool("elicit", {"params": QUESTION})).content[0].text
            assert (await client.read_resource("notes://a"))[0].text == "otters"
            assert [prompt.name for prompt in await client.list_prompts()] == ["greet"]

    asyncio.run(use())
    assert steps == ["s1", "s2", "s3"]
