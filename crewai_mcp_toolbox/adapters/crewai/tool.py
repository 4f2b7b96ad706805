"""The CrewAI tool class."""

import copy
import json
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from crewai.tools import BaseTool
from crewai.tools.structured_tool import CrewStructuredTool
from crewai.tools.tool_failure import ToolFailure, ToolFailureReason
from pydantic import BaseModel, Field, PrivateAttr
from typing_extensions import Self

from ...core.catalog import NO_SERVER, Tool, copy_of
from ...core.readers import Requester
from ...core.source import Request
from ...exceptions import (
    MCPConfigError,
    MCPConnectionError,
    MCPToolDeniedError,
    MCPToolExecutionError,
    MCPToolInputError,
    MCPToolNotFoundError,
)
from ...runtime.dispatch import is_pause
from ...schema import Aliases, Schema, parameters, strict_schema
from ...schema.models import build_model
from ...values.results import ToolResult, ToolSpec
from ...view import MCPView
from .. import base
from . import checkpoints, private

if TYPE_CHECKING:
    from .conversation import Conversation
    from .factory import MCPToolFactory

FORMAT = 3
"""Of a tool in a checkpoint or a pickle. Format 2 had no digest of credentials, and format 1 no views and no number."""

current_conversation: "ContextVar[Conversation | None]" = ContextVar("current_conversation", default=None)

_REASONS: dict[type[Exception], ToolFailureReason] = {
    MCPToolExecutionError: ToolFailureReason.MCP_ERROR,
    MCPToolInputError: ToolFailureReason.INVALID_INPUT,
    MCPToolNotFoundError: ToolFailureReason.UNKNOWN_TOOL,
}


def _never(arguments: Any = None, result: Any = None) -> bool:
    """A cached answer would skip a side effect, or hide a change."""
    return False


class MCPTool(BaseTool):
    """One class for every tool, since CrewAI keeps each subclass for ever.

    Its methods return text or a ``ToolFailure``, because CrewAI runs a raising tool again. Only a Flow's pause is
    raised. ``self`` is positional-only throughout, since a tool may have a property of that name.
    """

    # Public fields go into checkpoints, so none may hold a secret.
    mcp_format: int = Field(default=1, repr=False)
    mcp_name: str
    mcp_server: str
    mcp_source: str = Field(repr=False)
    mcp_client: str = Field(repr=False)
    mcp_credentials: str | None = Field(default=None, repr=False)
    mcp_view: dict[str, Any] = Field(default_factory=dict, repr=False)
    mcp_limits: dict[str, dict[str, Any]] = Field(default_factory=dict, repr=False)  # of the tools that it reaches
    mcp_schema: dict[str, Any] = Field(default_factory=dict, repr=False)
    mcp_send_nulls: bool = Field(default=False, repr=False)
    mcp_strict_schemas: bool = Field(default=False, repr=False)
    args_schema: type[BaseModel] = Field(default=None, exclude=True, repr=False)
    result_schema: type[BaseModel] | None = None
    cache_function: Callable[..., Any] = Field(default=_never, exclude=True, repr=False)
    _client: MCPView | None = PrivateAttr(default=None)
    _factory: "MCPToolFactory | None" = PrivateAttr(default=None)
    _spec: ToolSpec | None = PrivateAttr(default=None)
    _aliases: Aliases | None = PrivateAttr(default=None)
    _shown: str | None = PrivateAttr(default=None)
    _reached: dict[str, "MCPTool"] = PrivateAttr(default_factory=dict)  # kept for their counts of uses

    @property
    def spec(self) -> ToolSpec:
        """A copy of what the server says of this tool, as its view shows it."""
        if self._spec is None and self._client is not None:  # a copy, or a pickle's
            gateway = base.gateway_of(self._client)
            gateway.block(gateway.catalog)
            self._spec = base.catalog_of(self._client).find(self.mcp_name, unlisted=True).spec
        return copy_of(self._spec or ToolSpec(self.mcp_name, self.mcp_server, self.description, self.mcp_schema))

    @property
    def original_tool_name(self) -> str:
        """The name without its server's prefix, by which an agent's ``tools_requiring_approval`` may list it."""
        tool = self._client and base.catalog_of(self._client).tools.get(self.mcp_name)
        return tool.listed.name if tool else self.mcp_name

    @property
    def formatted_description(self) -> str:
        """What a ReAct prompt shows. CrewAI's own would call every property required."""
        return f"Tool Name: {self.name}\nTool Arguments: {self.shown_parameters}\nTool Description: {self.description}"

    def run(self, /, *args: Any, **kwargs: Any) -> str | ToolFailure:
        return self.over_limit() or self._run(*args, **kwargs)

    async def arun(self, /, *args: Any, **kwargs: Any) -> str | ToolFailure:
        return self.over_limit() or await self._arun(*args, **kwargs)

    def _run(self, /, *args: Any, **kwargs: Any) -> str | ToolFailure:
        try:
            return _outcome(self.send(self._arguments(args, kwargs), self._limits()))
        except Exception as error:
            return failure_of(error)

    async def _arun(self, /, *args: Any, **kwargs: Any) -> str | ToolFailure:
        try:
            arguments, limits = self._restored(self._arguments(args, kwargs)), self._limits()
            return _outcome(await base.acall(self.view, self.mcp_name, arguments, requester=limits, drop_nulls=True))
        except Exception as error:
            return failure_of(error)

    def to_structured_tool(self) -> CrewStructuredTool:
        """CrewAI calls this at the start of each attempt of an agent, and sets the counts of uses back to 0."""
        from .binding import bind_next_executor

        bind_next_executor()
        for tool in self._reached.values():
            tool.current_usage_count = 0
        return self.structured()

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (self._fields(), self._client)

    def __deepcopy__(self, memo: dict[int, Any] | None = None) -> Self:
        """The copy calls the same servers, as CrewAI's own copies of an agent do."""
        copied = type(self)(**copy.deepcopy(self._fields(), memo))
        copied._client, copied._factory = self._client, self._factory  # noqa: SLF001
        return copied

    # For the rest of this adapter

    @property
    def view(self) -> MCPView:
        """Raises MCPToolError if the tool was restored from a checkpoint, and no open toolset is its own."""
        if self.mcp_format > FORMAT:
            raise MCPConfigError(f"Tool {self.mcp_name!r} was stored by a later crewai-mcp-toolbox. Upgrade to use it.")
        return self._client or checkpoints.reattach(self)

    @property
    def shown_parameters(self) -> str:
        """Its schema as a model gets it, in JSON. CrewAI asks for it several times in each task."""
        if (shown := self._shown) is None:
            show = _strict_parameters if self.mcp_strict_schemas else base.plain_parameters
            shown = self._shown = json.dumps(show(Schema(self.mcp_schema)), ensure_ascii=False)
        return shown

    @property
    def view_key(self) -> str:
        """Equal for the tools of one view."""
        return f"{self.mcp_client}{self.mcp_view}"

    @property
    def factory(self) -> "MCPToolFactory":
        factory = self._factory
        if factory is None or (self._client is None and not factory.is_up):
            from .factory import MCPToolFactory

            factory = self._factory = MCPToolFactory.of_restored(self)
        return factory

    def follow(self, factory: "MCPToolFactory", spec: ToolSpec) -> None:
        """Take on what the server now says of this tool. A stored one keeps its words, which may be the user's."""
        if spec is self._spec or spec == self._spec:
            return
        is_new = not self.description
        if is_new or self._spec is not None:
            own = copy_of(spec)
            vars(self).update(description=base.description(own), mcp_schema=own.input_schema, args_schema=None)
            self._aliases = self._shown = None
        if is_new:
            self._client, self._factory = factory.view, factory
        self._spec = spec

    def sibling(self, listed: Tool) -> "MCPTool":
        """The CrewAI tool for another tool of the same view."""
        return self._reached.setdefault(listed.spec.name, self.factory.tool(listed))

    def structured(self) -> CrewStructuredTool:
        shared = ("name", "description", "result_as_answer", "max_usage_count", "cache_function", "tool_failure_policy")
        structured = _TextModeTool(**{key: getattr(self, key) for key in shared})
        structured.stand_for(self)
        return structured

    def answer_model(self, /, **arguments: Any) -> str | ToolFailure:
        """By the thread's context, so that a thread which outlives its attempt never calls for the next one."""
        conversation = current_conversation.get()
        if conversation is None or not any(tool is self for tool in conversation.ours.values()):
            return self.run(arguments)
        return conversation.answer(self, arguments)

    def over_limit(self) -> ToolFailure | None:
        """Count one use, or say that there is none left."""
        failure = private.claim_usage(self)
        return failure and failure.model_copy(update={"message": f"Error: {failure.message}"})

    def send(self, arguments: dict[str, Any], requester: Requester | None, shown_as: str | None = None) -> base.Reply:
        restored = self._restored(arguments)
        return base.call(self.view, self.mcp_name, restored, shown_as, requester=requester, drop_nulls=True)

    def _restored(self, arguments: dict[str, Any]) -> dict[str, Any]:
        if (aliases := self._aliases) is None:
            aliases = self._aliases = Aliases(Schema(self.mcp_schema))
        return aliases.restored(arguments)

    def _limits(self) -> Requester | None:
        return UsageLimits(self) if self.mcp_server == NO_SERVER else None

    def _fields(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in ("args_schema", "result_schema")}

    def _arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Positional values fill the properties in order; a lone dict is the arguments."""
        if not args:
            return kwargs
        if len(args) == 1 and isinstance(args[0], dict):
            return {**args[0], **kwargs}
        names = [parameter.name for parameter in parameters(Schema(self.mcp_schema))][: len(args)]
        if len(names) < len(args) or kwargs.keys() & names:
            raise MCPToolInputError(f"Too many values for tool {self.mcp_name!r}. Nothing was sent; pass them by name.")
        return {**dict(zip(names, args, strict=True)), **kwargs}


class UsageLimits(Requester):
    """Holds each real tool behind ``call_mcp_tool`` or a script to its own ``max_usage_count``."""

    def __init__(self, tool: MCPTool) -> None:
        super().__init__()
        self.tool = tool

    async def around(self, request: Request, proceed: Callable[[], Awaitable[ToolResult]]) -> ToolResult:
        if request.call.parent is not None and (failure := private.claim_usage(self.tool.sibling(request.tool))):
            raise MCPToolDeniedError(f"{failure.message} Nothing was sent.", server=request.tool.spec.server)
        return await proceed()


class _TextModeTool(private.StructuredTool):
    """What ReAct mode calls. The stock one would dump a model, drop unlisted keys and count each use twice."""

    @property
    def formatted_description(self) -> str:
        return str(self.original.formatted_description)

    def invoke(self, input: str | dict[str, Any], config: dict[str, Any] | None = None, **kwargs: Any) -> Any:
        arguments = self._decoded(input)
        return arguments if isinstance(arguments, ToolFailure) else self.original.answer_model(**arguments)

    async def ainvoke(self, input: str | dict[str, Any], config: dict[str, Any] | None = None, **kwargs: Any) -> Any:
        arguments = self._decoded(input)
        return arguments if isinstance(arguments, ToolFailure) else await self.original.arun(arguments)

    def _decoded(self, given: object) -> dict[str, Any] | ToolFailure:
        try:
            arguments = json.loads(given.strip() or "{}") if isinstance(given, str) else given
        except ValueError:
            arguments = None
        if isinstance(arguments, dict):
            return arguments
        words = f"The input of tool {self.name!r} must be a JSON object. Nothing was sent."
        return failure_of(MCPToolInputError(words))


def failure_of(error: Exception, text: str | None = None, *, sent: bool = False) -> ToolFailure:
    """Raises a framework's own pause."""
    if is_pause(error):
        raise error
    return ToolFailure(
        message=text or base.error_text(error),
        reason=_REASONS.get(type(error), ToolFailureReason.EXCEPTION),
        retryable=isinstance(error, MCPConnectionError) and not error.sent,
        details={"error": type(error).__name__, "sent": sent},
    )


def _outcome(reply: base.Reply) -> str | ToolFailure:
    return reply.text if reply.error is None else failure_of(reply.error, reply.text, sent=reply.sent)


def _strict_parameters(schema: Schema) -> dict[str, Any]:
    """The form that is still right after CrewAI has made every property required."""
    return Aliases(schema).applied(strict_schema(schema))


def _args_schema(tool: MCPTool) -> type[BaseModel]:
    model: type[BaseModel] | None = vars(tool)["args_schema"]
    if model is None:
        model = build_model(tool.name, Schema(tool.mcp_schema), _strict_parameters, drop_nulls=not tool.mcp_send_nulls)
        vars(tool)["args_schema"] = model
    return model


# Built on first use, since a model costs milliseconds and most are never needed.
# It is set here because Pydantic would take a property in the class body for the field's default.
MCPTool.args_schema = property(_args_schema, lambda tool, model: vars(tool).update(args_schema=model))  # type: ignore[assignment]


def _rebuild(fields: dict[str, Any], client: MCPView | None) -> MCPTool:
    tool = MCPTool(**fields)
    tool._client = client  # noqa: SLF001
    return tool
