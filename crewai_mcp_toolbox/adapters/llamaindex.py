"""A client's tools for LlamaIndex."""

import weakref
from collections.abc import Callable
from typing import Any

from pydantic import PrivateAttr

from ..exceptions import MCPToolDeniedError, MCPToolError, MCPToolInputError
from ..runtime.dispatch import is_pause
from ..schema import Aliases, Schema
from ..schema.models import build_model
from ..values.results import ToolSpec
from ..view import MCPView
from . import base
from .images import Illustrator, Image, takes_images
from .patch import Patch
from .turn import Access, Turn

try:
    from llama_index.core.llms import ChatMessage, ImageBlock, TextBlock
    from llama_index.core.llms.function_calling import FunctionCallingLLM
    from llama_index.core.tools import FunctionTool, ToolMetadata, ToolOutput
except ImportError as error:
    raise base.missing_extra("llamaindex", "llama-index-core") from error

__all__ = ["MCPToolAdapter"]

_CONTEXT = "mcp_workflow_context"
_BY_NAME = "This tool takes its arguments by name, as in call(a=1). Nothing was sent."
_BEHIND_A_PAUSE = "An earlier call of this turn was waiting for a person. Nothing was sent; call again."


class _Run(Turn):
    """A workflow starts a turn's calls in their order, so they are added as they come."""

    def __init__(self) -> None:
        super().__init__()
        self.paused: dict[str, Access] = {}  # the calls that wait for an event, after which they come again


_runs: "weakref.WeakKeyDictionary[Any, _Run]" = weakref.WeakKeyDictionary()  # by the store of each


class MCPToolAdapter(base.Adapter[FunctionTool]):
    """Gives one ``FunctionTool`` for each of the client's tools. Each keeps the client alive."""

    def _tool(self, spec: ToolSpec, name: str) -> FunctionTool:
        return _MCPFunctionTool(self.client, spec, name)


class _MCPFunctionTool(FunctionTool):
    """``self`` is positional-only throughout, since a tool may have a parameter of that name."""

    def __init__(self, client: MCPView, spec: ToolSpec, name: str) -> None:
        def run(*positional: Any, **arguments: Any) -> str:
            return _text(self.call(*positional, **arguments))

        async def arun(*positional: Any, **arguments: Any) -> str:
            return _text(await self.acall(*positional, **arguments))

        schema = Schema(spec.input_schema)
        model = build_model(name, schema, base.plain_parameters, drop_nulls=False)
        metadata = ToolMetadata(name=name, description=base.description(spec), fn_schema=model)
        super().__init__(fn=run, async_fn=arun, metadata=metadata)
        self.requires_context, self.ctx_param_name = True, _CONTEXT
        self._view, self._mcp_name, self._aliases = client, spec.name, Aliases(schema)

    def __call__(self, /, *positional: Any, **arguments: Any) -> ToolOutput:
        return self.call(*positional, **arguments)

    def call(self, /, *positional: Any, **arguments: Any) -> ToolOutput:
        model = self._model(arguments.pop(_CONTEXT, None))
        if positional:
            return self._refusal(arguments, MCPToolInputError(_BY_NAME))
        return self._output(arguments, base.call(*self._request(arguments), requester=model))

    async def acall(self, /, *positional: Any, **arguments: Any) -> ToolOutput:
        store = getattr(arguments.pop(_CONTEXT, None), "store", None)
        if positional:
            return self._refusal(arguments, MCPToolInputError(_BY_NAME))
        run, key = _Run() if store is None else _runs.setdefault(store, _Run()), f"{self._mcp_name}{arguments}"
        run.paused.pop(key, None)
        slot = run.add(access := base.access_of(self._view, self._mcp_name, arguments))
        try:
            await slot.await_earlier()
            # To wait for a paused call could take the last of the workflow's workers, which that call needs.
            if access and any(map(access.conflicts_with, run.paused.values())):
                return self._refusal(arguments, MCPToolDeniedError(_BEHIND_A_PAUSE))
            reply = await base.acall(*self._request(arguments), requester=self._model(store))
        except Exception as error:
            if access and is_pause(error):
                run.paused[key] = access
            raise
        finally:
            slot.finish()
        return self._output(arguments, reply)

    def _model(self, context: object) -> base.Model | None:
        """Only an agent gives a context. A program gets the whole text, and so does the user of a direct answer."""
        return None if context is None or self.metadata.return_direct else base.Model(self._view)

    def _request(self, arguments: dict[str, Any]) -> tuple[MCPView, str, object, str]:
        return self._view, self._mcp_name, self._aliases.restored(arguments), self.metadata.get_name()

    def _refusal(self, arguments: dict[str, Any], error: MCPToolError) -> ToolOutput:
        name = self.metadata.get_name()
        return ToolOutput(name, base.error_text(error), raw_input=arguments, is_error=True, exception=error)

    def _output(self, arguments: dict[str, Any], reply: base.Reply) -> ToolOutput:
        if reply.images:
            _REQUESTS.hold_while_open(base.gateway_of(self._view))
        return ToolOutput(
            tool_name=self.metadata.get_name(),
            blocks=[*([TextBlock(text=reply.text)] if reply.text else []), *map(_ResultImage.of, reply.images)],
            raw_input={"args": (), "kwargs": arguments},
            raw_output=reply.text,
            is_error=reply.error is not None,
            exception=reply.error,
        )


class _ResultImage(ImageBlock):
    """One of ours, in a tool's message. There, LlamaIndex's OpenAI classes would drop it."""

    _source: Image = PrivateAttr()

    @classmethod
    def of(cls, image: Image) -> "_ResultImage":
        block = cls(image=image.base64.encode(), image_mimetype=image.mime_type)
        block._source = image
        return block

    @property
    def source(self) -> Image:
        return self._source


def _text(output: ToolOutput) -> str:
    if output.exception is not None:
        raise output.exception
    return output.content


def _with_images(prepare: Callable[..., Any], llm: FunctionCallingLLM, *args: Any, **kwargs: Any) -> Any:
    """Moves the images of our results to where the model takes them, or else leaves them out."""
    history = kwargs.get("chat_history") or []
    if any(images := [_images(message) for message in history]):
        history = [_without_images(message) if own else message for message, own in zip(history, images, strict=True)]
        name = llm.metadata.model_name
        kwargs["chat_history"] = _Illustrator(name, sees=takes_images(name)).illustrated(history, images)
    return prepare(llm, *args, **kwargs)


def _images(message: object) -> list[Image]:
    blocks = message.blocks if isinstance(message, ChatMessage) else []
    return [block.source for block in blocks if isinstance(block, _ResultImage)]


def _without_images(message: ChatMessage) -> ChatMessage:
    return message.model_copy(update={"blocks": [b for b in message.blocks if not isinstance(b, _ResultImage)]})


class _Illustrator(Illustrator[ChatMessage]):
    def role(self, message: ChatMessage) -> str:
        return str(message.role.value)

    def without_thoughts(self, message: ChatMessage) -> ChatMessage:
        kept = [block for block in message.blocks if "signature" not in getattr(block, "additional_information", ())]
        return message if len(kept) == len(message.blocks) else message.model_copy(update={"blocks": kept})

    def showing(self, images: list[Image]) -> ChatMessage:
        blocks: list[Any] = []
        for image in images:
            blocks.append(TextBlock(text=image.caption))
            blocks.append(ImageBlock(image=image.base64.encode(), image_mimetype=image.mime_type))
        return ChatMessage(role="user", blocks=blocks)

    def saying(self, text: str) -> ChatMessage:
        return ChatMessage(role="assistant", content=text)


# OpenAI's chat format takes no image in a tool's message, and a LlamaIndex tool can reach neither model nor request.
_REQUESTS = Patch(FunctionCallingLLM, "_prepare_chat_with_tools_compat", _with_images)
