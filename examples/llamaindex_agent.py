"""A LlamaIndex agent that uses the calculator server, over any of the three transports.

stdio starts the server itself. For the others, start it first:
    python calculator_server.py --transport sse        (or http)

Needs the llamaindex extra, `pip install llama-index-llms-openai-like` and OPENAI_API_KEY.
Set OPENAI_BASE_URL for another endpoint that speaks OpenAI's protocol.
"""

import argparse
import asyncio
import os
import sys
from pathlib import Path

from crewai_mcp_toolbox import MCPClient, MCPToolError

try:
    from llama_index.core.agent.workflow import FunctionAgent, ReActAgent, ToolCallResult
    from llama_index.llms.openai_like import OpenAILike
    from openai import OpenAIError

    from crewai_mcp_toolbox.adapters.llamaindex import MCPToolAdapter
except ImportError:
    sys.exit("This example needs LlamaIndex. Run `pip install llama-index-core llama-index-llms-openai-like`.")

SERVER = Path(__file__).with_name("calculator_server.py")
URLS = {"sse": "http://127.0.0.1:8000/sse", "http": "http://127.0.0.1:8000/mcp"}


def make_client(client_type: str, url: str | None) -> MCPClient:
    if client_type == "stdio":
        return MCPClient(sys.executable, [SERVER])
    return MCPClient(url or URLS[client_type], transport=client_type)


async def answer(options: argparse.Namespace) -> None:
    llm = OpenAILike(
        model=options.model,
        api_base=os.environ.get("OPENAI_BASE_URL"),
        api_key=os.environ["OPENAI_API_KEY"],
        context_window=32_000,
        is_chat_model=True,
        is_function_calling_model=not options.react,
    )
    async with make_client(options.client_type, options.url) as client:
        tools = await MCPToolAdapter(client).alist_tools()
        print("Tools:", ", ".join(tool.metadata.name for tool in tools))
        run = (ReActAgent if options.react else FunctionAgent)(tools=tools, llm=llm).run(options.question)
        async for event in run.stream_events():
            if isinstance(event, ToolCallResult):
                print(f"{event.tool_name}({dict(event.tool_kwargs)}) -> {event.tool_output.content}")
        print("Answer:", await run)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("question", nargs="?", default="What is 25 * 16?")
    parser.add_argument("--client_type", choices=["stdio", "sse", "http"], default="stdio")
    parser.add_argument("--url", help="the server, for sse and http (default: port 8000 of this machine)")
    parser.add_argument("--model", default="gpt-4o-mini")
    parser.add_argument("--react", action="store_true", help="for a model without function calling")
    options = parser.parse_args()
    if options.url and options.client_type == "stdio":
        parser.error("--url needs --client_type sse or http")
    if not os.environ.get("OPENAI_API_KEY"):
        parser.error("set OPENAI_API_KEY; any value will do for a local endpoint")
    try:
        asyncio.run(answer(options))
    except MCPToolError as error:
        sys.exit(f"{error}\nSee --help for how to start the server.")
    except OpenAIError as error:
        sys.exit(f"The model {options.model} did not answer ({type(error).__name__}). Check the key and the endpoint.")


if __name__ == "__main__":
    main()
