"""The SDK's own server over HTTP. Usage: sdk_http.py http|json|sse PORT FOLDER. FOLDER/journal lists what happened."""

import asyncio
import json
import sys
from pathlib import Path

import uvicorn

try:
    from mcp.server.mcpserver import Context, MCPServer
except ImportError:
    from mcp.server.fastmcp import Context
    from mcp.server.fastmcp import FastMCP as MCPServer

KIND, PORT, FOLDER = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
server = MCPServer("sdk", log_level="CRITICAL")


def note(event, **details):
    with open(FOLDER / "journal", "a") as journal:
        journal.write(json.dumps({"event": event, **details}) + "\n")


@server.tool()
async def echo(n: int = 0, seconds: float = 0) -> str:
    note("call", tool="echo", args=n)
    try:
        await asyncio.sleep(seconds)
    except asyncio.CancelledError:
        note("cancelled")
        raise
    return str(n)


@server.tool(structured_output=False)
def big(size: int) -> str:
    return "x" * size


@server.tool()
async def grow(ctx: Context) -> str:
    server.add_tool(lambda: "new", name="fresh")
    await ctx.report_progress(1, 2)
    await ctx.session.send_tool_list_changed()
    return "grown"


if KIND == "sse":
    inner = server.sse_app()
elif hasattr(server.settings, "json_response"):  # SDK 1
    server.settings.json_response = KIND == "json"
    inner = server.streamable_http_app()
else:
    inner = server.streamable_http_app(json_response=KIND == "json")


async def app(scope, receive, send):
    if scope["type"] == "http":
        headers = {name.decode(): value.decode() for name, value in scope["headers"]}
        note("request", method=scope["method"], query=scope["query_string"].decode(), headers=headers)
    await inner(scope, receive, send)


uvicorn.run(app, port=PORT, log_level="critical")
