"""The four tools through which an agent reaches resources and prompts."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from ..core.catalog import Catalog, Tool, own_tool
from ..core.source import Request, Wrapper
from ..supervision import resources
from ..supervision.resources import Asking
from ..values.results import ToolResult

_URI = {"type": "string", "description": "A URI from list_mcp_resources, or a template filled in."}
_PROMPT = {
    "name": {"type": "string", "description": "A name from list_mcp_prompts."},
    "arguments": {"type": "object", "description": "The prompt's arguments, by name."},
}
_TOOLS: list[tuple[str, str, str, dict[str, Any]]] = [
    ("list_mcp_resources", "resources", "List the resources and URI templates that can be read.", {}),
    ("read_mcp_resource", "resources", "Read a resource.", {"uri": _URI}),
    ("list_mcp_prompts", "prompts", "List the available prompts and their arguments.", {}),
    ("get_mcp_prompt", "prompts", "Get a prompt's messages.", _PROMPT),
]


class ResourceTools(Wrapper):
    def derive(self, inner: Catalog, before: Catalog) -> Catalog:
        return inner.with_own(_offered(inner))

    async def call(self, request: Request) -> ToolResult:
        if request.tool.server is not None:
            return await self.inner.call(request)
        call, server = request.call, request.arguments.get("server")
        asking = Asking(call.servers, server, request.timeout, request.headers, request.meta, call.deadline)
        try:
            return await call.engine.run(request.caller, _answer, asking, request.tool.spec.name, request.arguments)
        finally:
            request.attempt.sent = asking.sent


def _offered(catalog: Catalog) -> Iterator[Tool]:
    """The tools that some server can answer."""
    for name, feature, description, properties in _TOOLS:
        if servers := [server for server, info in catalog.servers.items() if feature in info.capabilities]:
            choice = {"server": {"type": "string", "enum": servers, "description": "The server to ask."}}
            shown = {**properties, **choice} if len(catalog.servers) > 1 else properties
            yield own_tool(name, description, shown, list(properties)[:1], readOnlyHint=True)


async def _answer(asking: Asking, tool: str, arguments: dict[str, Any]) -> ToolResult:
    if tool == "read_mcp_resource":
        read = await resources.read_resource(asking, arguments["uri"])
        return ToolResult(read.text or "The resource is empty.", read.content)
    if tool == "get_mcp_prompt":
        prompt = await resources.get_prompt(asking, arguments["name"], arguments.get("arguments", {}))
        return ToolResult(prompt.text or "The prompt is empty.", tuple(each.content for each in prompt.messages))
    listed: list[Any]
    if tool == "list_mcp_prompts":
        listed = await resources.list_prompts(asking)
    else:
        listed = [*await resources.list_resources(asking), *await resources.list_resource_templates(asking)]
    items = [{key: value for key, value in asdict(each).items() if value} for each in listed]
    return ToolResult(json.dumps(items, ensure_ascii=False), structured=items)
