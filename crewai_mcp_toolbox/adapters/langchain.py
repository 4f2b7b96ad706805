"""A client's tools for LangChain and LangGraph."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import asdict
from typing import Annotated, Any

from pydantic import PrivateAttr

from ..runtime.dispatch import is_pause
from ..schema import Aliases, Schema
from ..values.results import ToolSpec
from ..view import MCPView
from . import base
from .images import Illustrator, Image, takes_images
from .patch import Patch
from .turn import Access, Slot, Turn

try:
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage
    from langchain_core.prompt_values import ChatPromptValue, PromptValue
    from langchain_core.runnables import RunnableConfig
    from langchain_core.tools import BaseTool, InjectedToolArg, ToolException
except ImportError as error:
    raise base.missing_extra("langchain", "langchain-core") from error
try:
    from langgraph.errors import GraphInterrupt
    from langgraph.prebuilt import InjectedState
except ImportError:  # then nothing gives a tool a state, or pauses
    InjectedState = InjectedToolArg  # type: ignore[assignment,misc]

__all__ = ["MCPToolAdapter"]

_IMAGES = "mcp_images"  # the key in a ToolMessage's artifact, which LangChain stores and does not send
_STATE = "mcp_graph_state"
_PATIENCE = 1.0  # seconds for LangGraph to start an earlier call of the turn, which a middleware may have dropped
_MOST_TURNS = 256

_model: ContextVar[base.Model | None] = ContextVar("model", default=None)  # None while a program calls a tool


class MCPToolAdapter(base.Adapter[BaseTool]):
    """Gives one ``BaseTool`` for each of the client's tools. Each keeps the client alive."""

    def __init__(self, client: MCPView) -> None:
        super().__init__(client)
        self._turns = _Turns(client)

    def _tool(self, spec: ToolSpec, name: str) -> BaseTool:
        self._turns.names[name] = spec.name
        return _MCPTool.of(self._turns, spec, name)


class _Turns:
    """LangGraph starts each call of a turn as a task of its own. A tool's state shows the whole turn."""

    def __init__(self, client: MCPView) -> None:
        self.client = client
        self.names: dict[str, str] = {}  # the server's, by LangChain's
        self._untaken: dict[object, dict[object, Slot]] = {}  # by turn, and then by the id of the call
        self._lock = threading.Lock()

    def slot(self, state: Any, call_id: object) -> Slot:
        messages = state.get("messages") if isinstance(state, Mapping) else getattr(state, "messages", None)
        answered = set()
        for message in reversed(messages or ()):
            if isinstance(message, AIMessage):
                calls = [
                    call for call in message.tool_calls if call["name"] in self.names and call["id"] not in answered
                ]
                return self._take((message.id, *(call["id"] for call in calls)), calls, call_id)
            answered.add(getattr(message, "tool_call_id", None))
        return Slot(None, [])

    def _take(self, key: object, calls: list[Any], call_id: object) -> Slot:
        with self._lock:
            slots = self._untaken.pop(key, {})
            if call_id not in slots:  # it is the first to come, or comes again after a pause
                turn = Turn()
                slots = {call["id"]: turn.add(self._access(call)) for call in calls}
            slot = slots.pop(call_id, None) or Slot(None, [])
            if slots:
                self._untaken[key] = slots
            if len(self._untaken) > _MOST_TURNS:
                del self._untaken[next(iter(self._untaken))]
            return slot

    def _access(self, call: Any) -> Access | None:
        return base.access_of(self.client, self.names[call["name"]], call["args"])


class _MCPTool(BaseTool):
    """Not a ``StructuredTool``, which keeps arguments named ``config`` and ``run_manager`` for itself."""

    _turns: _Turns = PrivateAttr()
    _mcp_name: str = PrivateAttr()
    _aliases: Aliases = PrivateAttr()

    @classmethod
    def of(cls, turns: _Turns, spec: ToolSpec, name: str) -> "_MCPTool":
        schema = Schema(spec.input_schema)
        tool = cls(
            name=name,
            description=base.description(spec),
            # Given a model instead of a dict, LangChain would add defaults and rename aliases.
            args_schema=base.plain_parameters(schema),
            handle_tool_error=True,
            response_format="content_and_artifact",
        )
        tool._turns, tool._mcp_name, tool._aliases = turns, spec.name, Aliases(schema)
        return tool

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        with self._in_turn(input) as (call, slot):
            if not slot.wait(_PATIENCE):
                raise GraphInterrupt  # an earlier call waits for a person, and this one is made again after it
            return super().invoke(call, config, **kwargs)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        with self._in_turn(input) as (call, slot):
            if not await slot.await_earlier(_PATIENCE):
                raise GraphInterrupt
            return await super().ainvoke(call, config, **kwargs)

    def func(self, mcp_graph_state: Annotated[Any, InjectedState]) -> None:
        """LangGraph reads from this signature what it is to add to the arguments of a call."""

    @contextlib.contextmanager
    def _in_turn(self, call: Any) -> Iterator[tuple[Any, Slot]]:
        slot, is_paused = Slot(None, []), False
        is_a_models = isinstance(call, dict) and call.get("type") == "tool_call"
        token = _model.set(base.Model(self._turns.client) if is_a_models and not self.return_direct else None)
        if is_a_models and _STATE in call["args"]:
            arguments = dict(call["args"])
            slot, call = self._turns.slot(arguments.pop(_STATE), call["id"]), {**call, "args": arguments}
        try:
            yield call, slot
        except Exception as error:
            is_paused = is_pause(error)
            raise
        finally:
            _model.reset(token)
            slot.finish(hold_later=is_paused)

    def _run(self, /, **arguments: Any) -> tuple[str, Any]:
        return self._output(base.call(*self._request(arguments), requester=_model.get()))

    async def _arun(self, /, **arguments: Any) -> tuple[str, Any]:
        return self._output(await base.acall(*self._request(arguments), requester=_model.get()))

    def _request(self, arguments: dict[str, Any]) -> tuple[MCPView, str, object, str]:
        return self._turns.client, self._mcp_name, self._aliases.restored(arguments), self.name

    def _output(self, reply: base.Reply) -> tuple[str, Any]:
        if reply.error is not None:
            raise ToolException(reply.text) from reply.error
        artifact = {} if reply.structured is None else {"structured_content": reply.structured}  # LangChain's own key
        if reply.images:
            _MODEL_INPUT.hold_while_open(base.gateway_of(self._turns.client))
            artifact[_IMAGES] = [asdict(image) for image in reply.images]
        return reply.text, artifact or None


def _with_images(convert: Callable[..., PromptValue], model: BaseChatModel, *args: Any, **kwargs: Any) -> PromptValue:
    """A model's input, with the images of our results in it if the model takes them."""
    prompt = convert(model, *args, **kwargs)
    messages = prompt.messages if isinstance(prompt, ChatPromptValue) else []
    if not any(images := [_images(message) for message in messages]):
        return prompt
    name = getattr(model, "model_name", None) or getattr(model, "model", None) or getattr(model, "model_id", "")
    sees = takes_images(str(name), (getattr(model, "profile", None) or {}).get("image_inputs"))
    bare = [m.model_copy(update={"artifact": None}) if own else m for m, own in zip(messages, images, strict=True)]
    return ChatPromptValue(messages=_Illustrator(str(name), sees=sees).illustrated(bare, images))


def _images(message: object) -> list[Image]:
    artifact = message.artifact if isinstance(message, ToolMessage) else None
    return [Image(**fields) for fields in artifact.get(_IMAGES, ())] if isinstance(artifact, dict) else []


class _Illustrator(Illustrator[BaseMessage]):
    def role(self, message: BaseMessage) -> str:
        return "assistant" if isinstance(message, AIMessage) else message.type

    def without_thoughts(self, message: BaseMessage) -> BaseMessage:
        blocks = [] if isinstance(message.content, str) else message.content
        kept = [block for block in blocks if not (isinstance(block, dict) and _is_signed_thought(block))]
        return message if len(kept) == len(blocks) else message.model_copy(update={"content": kept})

    def showing(self, images: list[Image]) -> BaseMessage:
        blocks: list[Any] = []
        for image in images:
            blocks.append({"type": "text", "text": image.caption})
            blocks.append({"type": "image", "base64": image.base64, "mime_type": image.mime_type})
        return HumanMessage(blocks)

    def saying(self, text: str) -> BaseMessage:
        return AIMessage(text)


def _is_signed_thought(block: dict[str, Any]) -> bool:
    """In Anthropic's form, in Bedrock's, or in LangChain's own."""
    is_signed = block.get("type") == "reasoning" and "signature" in block.get("extras", ())
    return is_signed or block.get("type") in ("thinking", "redacted_thinking", "reasoning_content")


# OpenAI's chat format takes no image in a tool's message, and a LangChain tool can reach neither model nor request.
_MODEL_INPUT = Patch(BaseChatModel, "_convert_input", _with_images)
