"""What a model gets of a source: the tools that are meant for it, and results as the text that it is to read."""

from dataclasses import replace

from ..exceptions import MCPToolExecutionError
from ..helpers.text import cut, encodable_within
from ..layers.rendering import for_model, is_plain
from ..protocol.errors import MAX_ERROR_CHARS
from ..schema.values import is_small
from ..settings.config import MCPConfig
from ..values.results import ToolResult, ToolSpec
from .catalog import Catalog
from .lifecycle import Lifecycle
from .source import Request, Source, Wrapper
from .tool import DerivedTool, Tool


class ModelTools(Wrapper):
    """Leaves out the tools that a server keeps for its own user interface, and text that no request can carry."""

    def derive(self, inner: Catalog, before: Catalog) -> Catalog:
        tools = {name: _encodable(tool) for name, tool in inner.tools.items() if _is_for_model(tool.spec)}
        return replace(inner, tools=tools)


class ModelResults(Wrapper):
    def __init__(self, inner: Source, lifecycle: Lifecycle) -> None:
        super().__init__(inner)
        self._lifecycle = lifecycle

    async def call(self, request: Request) -> ToolResult:
        try:
            result = await _rendered(await self.inner.call(request), request)
        except MCPToolExecutionError as error:
            await self._reword(error, request)
            raise
        limit = config_of(request, self._lifecycle).max_result_chars
        return result if limit is None else replace(result, text=cut(result.text, limit))

    async def _reword(self, error: MCPToolExecutionError, request: Request) -> None:
        if not request.attempts:
            return  # a middleware's own
        attempt, limit = request.attempts[-1], config_of(request, self._lifecycle).max_result_chars
        shown = await _rendered(error.result, request)
        if shown.text != error.result.text or (limit is not None and len(shown.text) > limit):
            words = cut(
                await request.caller.compute(attempt.redact, shown.text), min(limit or MAX_ERROR_CHARS, MAX_ERROR_CHARS)
            )
            code = "" if error.code is None else f" ({error.code})"
            error.args = (f"Server {error.server!r} answered tool {request.tool.name!r} with an error{code}: {words}",)
        error.result = shown


def config_of(request: Request, lifecycle: Lifecycle) -> MCPConfig:
    """Of the server that answered, which a search's tool does not name."""
    return lifecycle.setup.settings_of(request.attempts[-1].server if request.attempts else request.tool.server).config


async def _rendered(result: ToolResult, request: Request) -> ToolResult:
    if is_plain(result):
        return result
    if is_small([result.text, result.structured, *(block.raw for block in result.content)]):
        return for_model(result)
    return await request.caller.compute(for_model, result)


def _is_for_model(spec: ToolSpec) -> bool:
    ui = spec.meta.get("ui")
    visibility = ui.get("visibility") if isinstance(ui, dict) else None
    if isinstance(visibility, list):
        return "model" in visibility
    return spec.meta.get("openai/visibility") != "private"


def _encodable(tool: Tool) -> Tool:
    shown = [tool.spec.description, tool.spec.input_schema]
    if (clean := encodable_within(shown)) is shown:
        return tool
    return DerivedTool(tool, replace(tool.spec, description=clean[0], input_schema=clean[1]))
