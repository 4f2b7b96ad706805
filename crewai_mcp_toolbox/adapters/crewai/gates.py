"""One call that an agent's model asked for, and CrewAI's gates on the real tools behind it.

CrewAI checks only the tool that the model named. Where that is ``call_mcp_tool`` or a script, each real call gets the
same checks here: the agent's ``tools_requiring_approval``, the tool hooks and ``max_usage_count``.
"""

import base64
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any

from crewai.hooks import ToolCallHookContext
from crewai.hooks.dispatch import InterceptionPoint, get_hooks, get_scoped_hooks, register_scoped
from crewai.hooks.tool_hooks import run_after_tool_call_hooks, run_before_tool_call_hooks
from crewai.tools.tool_failure import ToolFailure
from crewai.utilities.string_utils import sanitize_tool_name

from ...core.catalog import Tool
from ...core.source import Request
from ...exceptions import MCPToolDeniedError, MCPToolError
from ...helpers.text import cut
from ...layers.rendering import for_model
from ...values.results import Content, ToolResult
from ..base import error_text, gateway_of
from ..images import PDF, Image
from ..run import MOST_OF_A_CALL, Exchange
from . import providers
from .tool import MCPTool, UsageLimits, failure_of

if TYPE_CHECKING:
    from .conversation import Conversation

_MOST_PDFS = 4  # in one conversation; later ones come as text
_BEFORE, _AFTER = InterceptionPoint.PRE_TOOL_CALL, InterceptionPoint.POST_TOOL_CALL

_awaiting_hooks: ContextVar[Callable[[str], str] | None] = ContextVar("awaiting_hooks", default=None)


class ToolUse(UsageLimits):
    def __init__(self, tool: MCPTool, conversation: "Conversation") -> None:
        super().__init__(tool)
        run = conversation.run
        self.page_chars = None if tool.result_as_answer else conversation.page_chars  # an answer is not for the model
        self.agent, self.task, self.calls = run.agent, run.task, run.calls
        self.images: list[Image] = []
        self.sessions: list[tuple[str, int]] = []  # the servers that it reached
        # A hook may take something out of the result, so whoever passes that on waits for the hooks. Each of these
        # then gets the text that replaced the result, or None. Without hooks there is no list.
        self.after_hooks: list[Callable[[str | None], None]] | None = [] if _has_hooks(_AFTER) else None
        self._run, self._conversation = run, conversation
        self._fit: Callable[[str], str] = str
        self._files: list[Image] = []
        self._was_sent = self._writes = False

    def why_given_up(self) -> str | None:
        return self._run.why_given_up()

    def offer(self, tools: Sequence[Tool]) -> None:
        self._conversation.live.offer(self.tool, tools)

    def reader_name(self) -> str:
        return self._conversation.live.reader_name(self.tool)

    def defer(self, fit: Callable[[str], str]) -> bool:
        """A hook that saw only the first page could not take anything out of the later ones."""
        if self.after_hooks is not None:
            self._fit = fit
        return self.after_hooks is not None

    def takes_file(self, pdf: Content) -> bool:
        conversation, data = self._conversation, pdf.data or b""
        config = gateway_of(self.tool.view).setup.settings_of(self.tool.mcp_server).config
        is_wanted = config.model_takes_images is not False and config.max_images and conversation.pdfs < _MOST_PDFS
        if not is_wanted or not providers.takes_pdf(conversation.llm, data):
            return False
        conversation.pdfs += 1
        self._files.append(Image(self.tool.name, PDF, base64.b64encode(data).decode(), 1, is_forced=True))
        return True

    def make(self, arguments: dict[str, Any]) -> str | ToolFailure:
        if failure := self.tool.over_limit():
            return failure
        reply = self.tool.send(arguments, self, self.tool.name)
        written = self._conversation.as_written(arguments) if _has_hooks(_BEFORE) else arguments
        exchange = Exchange(self.tool.name, written, "(withheld)", self._writes)
        if self._was_sent:
            self._run.exchanges.append(exchange)

        def settle(final: str) -> str:
            is_whole = reply.text in final
            exchange.text = cut(reply.text if is_whole else final, MOST_OF_A_CALL)
            self.images = reply.images + self._files if is_whole else []
            for waiting in self.after_hooks or ():
                waiting(None if is_whole else final)
            self._conversation.results.add(text := self._fit(final))
            return text

        if self.after_hooks is None:
            settle(reply.text)
        else:
            _awaiting_hooks.set(settle)
            if _last_hook not in get_scoped_hooks(_AFTER):
                register_scoped(_AFTER, _last_hook)
        return reply.text if reply.error is None else failure_of(reply.error, reply.text, sent=self._was_sent)

    async def around(self, request: Request, proceed: Callable[[], Awaitable[ToolResult]]) -> ToolResult:
        listed = set(map(sanitize_tool_name, getattr(self.agent, "tools_requiring_approval", ())))
        if listed and listed & set(map(sanitize_tool_name, request.tool.names)):
            words = f"Tool {request.tool.spec.name!r} needs a person's approval, which this call cannot ask for."
            raise MCPToolDeniedError(f"{words} Nothing was sent.", server=request.tool.spec.server)
        send = partial(super().around, request, partial(self._send_once, request, proceed))
        is_hidden = request.call.parent is not None
        return await (self._hooked(request, send) if is_hidden and _has_hooks(_BEFORE, _AFTER) else send())

    async def _send_once(self, request: Request, proceed: Callable[[], Awaitable[ToolResult]]) -> ToolResult:
        try:
            return await self._run.send_once(self.tool.view_key, request, proceed)
        finally:
            self._was_sent |= request.call.sent
            self._writes |= request.call.sent and not request.tool.is_read_only
            self.sessions += [(each.server, each.session) for each in request.call.attempts if each.session is not None]

    async def _hooked(self, request: Request, send: Callable[[], Awaitable[ToolResult]]) -> ToolResult:
        real = self.tool.sibling(request.tool)
        about = (real.name, request.arguments, real.structured(), self.agent, self.task, self._conversation.crew)

        async def replacement(text: str) -> str | None:
            context = ToolCallHookContext(*about, tool_result=text, raw_tool_result=text)
            final: str | None = await request.caller.invoke(run_after_tool_call_hooks, context)
            return None if final == text else final

        try:
            if await request.caller.invoke(run_before_tool_call_hooks, ToolCallHookContext(*about)):
                raise MCPToolDeniedError(f"Tool {real.name!r} was blocked by a hook. Nothing was sent.")
            result = await send()
        except MCPToolError as error:
            if (text := await replacement(error_text(error))) is not None:
                raise MCPToolError(text.removeprefix("Error: "), server=error.server) from None
            raise
        text = await replacement(for_model(result).text)
        return result if text is None else ToolResult(text)


def _has_hooks(*points: InterceptionPoint) -> bool:
    return any(get_hooks(point) or get_scoped_hooks(point) for point in points)


def _last_hook(context: ToolCallHookContext) -> str | None:
    """CrewAI runs scoped hooks after the global ones, on the thread of the call."""
    if (settle := _awaiting_hooks.get()) is None:
        return None
    _awaiting_hooks.set(None)
    text = settle(context.tool_result or "")
    return None if text == context.tool_result else text
