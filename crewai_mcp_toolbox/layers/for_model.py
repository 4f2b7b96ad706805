"""What a model gets of a source: the tools that are meant for it, and results as text, with our secrets masked."""

from collections.abc import Awaitable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from ..core.call import Call
from ..core.catalog import Catalog, DerivedTool, Tool, input_error
from ..core.source import Request, Source, Wrapper
from ..exceptions import MCPToolError, MCPToolExecutionError
from ..helpers.redaction import find_mask
from ..helpers.text import cut, encodable_within
from ..protocol.errors import MAX_ERROR_CHARS
from ..schema import fit
from ..values.results import Content, ToolResult, ToolSpec
from .references import ResultStore, quotes_reference
from .rendering import for_model, is_plain, is_rewritten


class ModelTools(Wrapper):
    """Leaves out the tools that a server keeps for its own user interface, and cleans the definitions of the rest."""

    def derive(self, inner: Catalog, before: Catalog) -> Catalog:
        known = {
            tool.inner if isinstance(tool, DerivedTool) and tool.layer is self.key else tool: tool
            for tool in before.tools.values()
        }
        tools = {
            name: known.get(tool) or self._clean(tool) for name, tool in inner.tools.items() if _is_for_model(tool.spec)
        }
        return replace(inner, tools=tools)

    def _clean(self, tool: Tool) -> Tool:
        """Without secrets, and without text that no request can carry."""
        shown = [tool.spec.description, tool.spec.input_schema]
        masked = tool.server.redact.within(shown) if tool.server and tool.server.spec.config.mask_secrets else shown
        if (clean := encodable_within(masked)) is shown:
            return tool
        return DerivedTool(tool, replace(tool.spec, description=clean[0], input_schema=clean[1]), self.key)


class ModelResults(Wrapper):
    """Expands references and masks results. ``Requester.around`` runs inside, so what it replays is masked too."""

    def __init__(self, inner: Source, store: ResultStore) -> None:
        super().__init__(inner)
        self._store = store

    async def call(self, request: Request) -> ToolResult:
        call, request = request.call, await request.compute(request.arguments, self._expanded, request)
        try:
            result = await (self.inner.call(request) if call.requester is None else self._requested(request))
        except MCPToolError as error:
            if isinstance(error, MCPToolExecutionError):
                await _reword(error, request)
            error.args = (masked(call, str(error)),)  # a user's callback may have written it
            raise
        return await _shown(result, request)

    def _expanded(self, request: Request) -> Request:
        """With the data in place of each reference. Raises MCPToolInputError, also for a mask among the arguments."""
        spec, arguments = request.tool.spec, request.arguments
        if request.call.repair and quotes_reference(arguments):  # it may be in JSON that the model wrote as text
            arguments = fit(request.tool.schema, arguments, drop_nulls=False)[0]
        try:
            arguments = self._store.expand(arguments)
        except ValueError as error:
            raise input_error(spec.name, str(error), spec.server) from None
        if request.call.settings.config.mask_secrets and (mask := find_mask(arguments)):
            faults = (
                f"{mask} stands for a secret that you were not shown, and would be written in its place. "
                "Leave that text out, or change only the parts around it"
            )
            raise input_error(spec.name, faults, spec.server)
        return request if arguments is request.arguments else request.replace(arguments=arguments)

    async def _requested(self, request: Request) -> ToolResult:
        """A hook may ask a person, so its time costs neither the call nor its script anything."""
        call = request.call
        assert call.requester is not None
        with ExitStack() as pause:

            async def proceed() -> ToolResult:
                pause.close()
                try:
                    return await self.inner.call(request)
                finally:
                    pause.enter_context(call.deadline.paused())

            pause.enter_context(call.deadline.paused())
            return await call.requester.around(request, proceed)


def masked(call: Call, value: Any) -> Any:
    """A JSON value without the call's secrets, or those of any of the client's servers: one may read another's."""
    if not call.settings.config.mask_secrets:
        return value
    for server in call.engine.fleet.servers.values():
        if server is not call.server:
            value = server.redact.within(value)
    return value if call.server is None else call.server.redact.within(value, call.secrets)


def _shown(result: ToolResult, request: Request) -> Awaitable[ToolResult]:
    whole = [result.text, result.structured, [block.raw for block in result.content]]
    return request.compute(whole, _rendered, request.call, result)


def _rendered(call: Call, result: ToolResult) -> ToolResult:
    if call.is_in_script and is_rewritten(result):  # what a middleware took out of the text must not reach a script
        result = replace(result, structured=None)
    result = result if is_plain(result) else for_model(result)
    said = [result.text, result.structured]
    if (clean := masked(call, said)) is said:
        return result
    return ToolResult(clean[0], tuple(map(partial(_masked_block, call), result.content)), clean[1], result.meta)


def _masked_block(call: Call, block: Content) -> Content:
    text, uri, raw = masked(call, [block.text, block.uri, block.raw])
    return replace(block, text=text, uri=uri, raw=raw)


async def _reword(error: MCPToolExecutionError, request: Request) -> None:
    call, limit = request.call, request.call.settings.config.max_result_chars
    shown = await _shown(error.result, request)
    is_changed = shown.text != error.result.text or (limit is not None and len(shown.text) > limit)
    if is_changed and call.attempts:  # otherwise it is a middleware's own error, which keeps its words
        text = shown.text if call.server is None else call.server.redact(shown.text, call.secrets)
        words = cut(text, min(limit or MAX_ERROR_CHARS, MAX_ERROR_CHARS))
        code = "" if error.code is None else f" ({error.code})"
        error.args = (f"Server {error.server!r} answered tool {request.tool.spec.name!r} with an error{code}: {words}",)
    error.result = shown


def _is_for_model(spec: ToolSpec) -> bool:
    ui = spec.meta.get("ui")
    visibility = ui.get("visibility") if isinstance(ui, dict) else None
    if isinstance(visibility, list):
        return "model" in visibility
    return spec.meta.get("openai/visibility") != "private"
