"""A FastMCP 4 server with tasks and both kinds of question. Usage: fastmcp4.py [PORT]"""

import sys
from datetime import timedelta

import mcp_types as types
from fastmcp import Context, FastMCP
from fastmcp.utilities.tasks import TaskConfig
from fastmcp_tasks import TasksExtension

server = FastMCP("builder", version="9.1")
server.add_extension(TasksExtension())
FORM = {"type": "object", "properties": {"value": {"type": "string"}}}


async def ask(ctx: Context):
    if ctx.input_responses:
        return ctx.input_responses["name"].content["value"]
    question = types.ElicitRequest(params=types.ElicitRequestFormParams(message="Who?", requested_schema=FORM))
    return types.InputRequiredResult(input_requests={"name": question})


@server.tool
async def ask_the_old_way(ctx: Context) -> str:
    return (await ctx.elicit("Who?", str)).data


server.tool(ask)
server.tool(ask, name="ask_in_a_task", task=TaskConfig(mode="required", poll_interval=timedelta(milliseconds=50)))
http = {"transport": "http", "port": int(sys.argv[1]), "log_level": "critical"} if sys.argv[1:] else {}
server.run(show_banner=False, **http)
