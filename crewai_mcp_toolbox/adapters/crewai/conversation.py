"""One conversation between a CrewAI agent and its model: an attempt at a task, or a step of its plan.

It sees each request and reply. So it can tell the model what the text of a result cannot, such as an image, and it
knows which calls the model really wrote.
"""

import contextlib
import json
import re
from collections.abc import Iterator
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from crewai.agents.parser import AgentAction
from crewai.tools.tool_failure import ToolFailure
from crewai.utilities.agent_utils import (
    extract_tool_call_info,
    format_answer,
    get_tool_names,
    render_text_description_and_args,
    setup_native_tools,
)
from crewai.utilities.string_utils import sanitize_tool_name

from ...exceptions import MCPToolDeniedError, MCPToolNotFoundError
from ...gateway import Gateway
from ...helpers.text import shorten
from ...runtime.dispatch import is_pause
from ..base import access_of, gateway_of
from ..images import Image
from ..run import AgentRun
from ..turn import Slot, Turn
from . import private, providers
from .gates import ToolUse
from .live import LiveTools
from .tool import MCPTool, current_conversation, failure_of

Sessions = dict[tuple[str, str], tuple[Gateway, int]]
"""By client and server, the session in which a model may have left state."""

_RESTARTED = "Note: the MCP server {!r} was restarted or reconnected, so state from your earlier calls may be lost."
_EMPTY_INPUT = re.compile(r'(Action[ \d]*Input[ \d]*:)\s*(""\s*)?\Z')
_OBSERVED_ACTION = re.compile(
    r"^(?P<action>\W*Action[ \d]*:.*\s+\W*Action[ \d]*Input[ \d]*:(?s:.*?))\n\W*(Observation|Final Answer)\b\W*?:.*",
    re.MULTILINE,
)


class Paused(BaseException):
    """Takes a pause out of the executor, which would show any ``Exception`` to the model and go on."""


class Conversation:
    def __init__(self, run: AgentRun, live: LiveTools, executor: Any, sessions: Sessions) -> None:
        self.live, self.pdfs = live, 0
        self.run, self.crew, self.llm, self.model = run, executor.crew, executor.llm, _Model(executor.llm, self)
        self.ours = {sanitize_tool_name(t.name): t for t in executor.original_tools if isinstance(t, MCPTool)}
        self._executor, self._sessions = executor, sessions
        self._has_begun = False
        self._tools: list[MCPTool] | None = None  # those that the executor has
        # How a ReAct prompt describes the tools, and names them. That of a plan's step only names them.
        self._described = getattr(executor, "tools_description", None), getattr(executor, "tools_names", None)
        self._is_described = self._is_defined = True
        self._uses: list[ToolUse] = []  # since the last request
        self.results: set[str] = set()  # the texts of those
        self._written: list[tuple[str, dict[str, Any]]] = []  # the calls of the model's last reply
        self._slots: dict[int, Slot] = {}  # by the id of each of those calls

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        token = current_conversation.set(self)
        try:
            yield
        finally:
            current_conversation.reset(token)

    @cached_property
    def page_chars(self) -> int:
        return providers.page_chars(self.llm)

    def is_paged(self, text: str) -> bool:
        """Whether it is a result that we have already fitted to the model's window."""
        return len(text) < 2 * self.page_chars and text in self.results

    # Tools

    def follow_tools(self) -> None:
        """Bring the executor's own lists up to date. What joins comes last, so that a provider's cache stays good."""
        executor, tools = self._executor, self.live.current(after_calls=bool(self._uses))
        if tools is self._tools:
            return
        wanted, had = set(map(id, tools)), set(map(id, executor.original_tools))
        if self._tools is not None or had & wanted != wanted or len(wanted) != len(self.ours):
            others = [each for each in executor.tools if not isinstance(getattr(each, "original", None), MCPTool)]
            kept = [each for each in executor.original_tools if id(each) in wanted or not isinstance(each, MCPTool)]
            executor.original_tools[:] = kept + [tool for tool in tools if id(tool) not in had]
            executor.tools[:] = others + [t.structured() for t in executor.original_tools if isinstance(t, MCPTool)]
            self.ours = {sanitize_tool_name(tool.name): tool for tool in tools}
            self._is_described = self._is_defined = False
        self._tools = tools

    def _describe_tools(self, messages: list[Any]) -> None:
        """For a model without function calling, whose prompt says that it has only the tools that stand there."""
        (description, names), tools = self._described, self._executor.tools
        self._described = now = render_text_description_and_args(tools), get_tool_names(tools)
        self._is_described = True
        prompt = next((m for m in messages if description and description in str(m.get("content"))), None)
        if description and prompt is not None and isinstance(prompt["content"], str):
            prompt["content"] = prompt["content"].replace(description, now[0]).replace(f"[{names}]", f"[{now[1]}]")
        else:
            _append(messages, f"\nYour tools are now these:\n{now[0]}")

    def native_tools(self) -> private.NativeTools:
        """CrewAI is given only the names of our tools, since it would build a model for each and make it strict."""
        given: list[Any] = [
            SimpleNamespace(name=tool.name, description=tool.description, run=None, tool=tool)
            if isinstance(tool, MCPTool) and providers.sends_plain(self.llm, tool)
            else tool
            for tool in self._executor.original_tools
        ]
        definitions, functions, listed = setup_native_tools(given)
        tools = {name: each.tool if isinstance(each, SimpleNamespace) else each for name, each in listed.items()}
        self.ours = {name: tool for name, tool in tools.items() if isinstance(tool, MCPTool)}
        functions.update({name: tool.answer_model for name, tool in self.ours.items()})
        for index, name in enumerate(tools):
            if name in self.ours:
                definitions[index] = providers.definition(self.llm, self.ours[name], definitions[index])
        providers.check_count(self.llm, definitions)
        self._is_defined = True
        return definitions, functions, tools

    # Requests

    def begin(self, messages: list[Any]) -> None:
        self._has_begun = True
        if recap := self.run.recap():
            _append(messages, f"\n{recap}")

    def request(self, messages: Any, *args: Any, **options: Any) -> Any:
        if self.run.pause is not None:
            raise Paused
        if reason := self.run.why_given_up():
            raise TimeoutError(f"The agent was stopped, since {reason}.")
        if not isinstance(messages, list) or "from_agent" not in options:  # such as the last word after max_iter
            return self.llm.call(self._with_images(messages), *args, **options)
        if not self._has_begun:
            self.begin(messages)
        self.follow_tools()
        self._tell_of_calls(messages)
        if options.get("tools") is not None and not self._is_defined:
            private.set_native_tools(self._executor, native := self.native_tools())
            options["tools"] = native[0]
        elif options.get("tools") is None and not self._is_described:
            self._describe_tools(messages)
        with private.sending_plain_tools(self.llm):
            reply = self.llm.call(self._with_images(messages), *args, **options)
        if isinstance(reply, list):
            self._read_calls(reply)
        elif isinstance(reply, str) and not options.get("tools"):
            reply = _EMPTY_INPUT.sub(r"\1 {}", _without_invented_result(reply, messages))
            self._written = []
            if isinstance(action := format_answer(reply), AgentAction):
                self._written = [(sanitize_tool_name(action.tool), _decoded(action.tool_input))]
        return reply

    def _tell_of_calls(self, messages: list[Any]) -> None:
        uses, self._uses, self.results = self._uses, [], set()
        for server in _replaced_servers(self._sessions, uses):
            _append(messages, _RESTARTED.format(server))
        if images := [image for use in uses for image in use.images if providers.takes(self.llm, image)]:
            messages[-1] = _Illustrated(messages[-1], _images(messages[-1]) + images)
            thinned = providers.CrewIllustrator(self.llm).thinned(messages, list(map(_images, messages)))
            for message, kept in thinned:
                _images(message)[:] = kept  # frees those that will never be sent again

    def _with_images(self, messages: Any) -> Any:
        if not isinstance(messages, list) or not any(images := list(map(_images, messages))):
            return messages
        return providers.CrewIllustrator(self.llm).illustrated([dict(message) for message in messages], images)

    def _read_calls(self, calls: list[Any]) -> None:
        turn, self._written, self._slots = Turn(), [], {}
        for call in calls:
            if (info := extract_tool_call_info(call)) is not None:
                _, name, written = info
                if name in self.ours and isinstance(written, str) and not written.strip():
                    _write_no_arguments(call)
                self._written.append((name, arguments := _decoded(written)))
                if len(calls) > 1 and (tool := self.ours.get(name)) is not None:
                    with contextlib.suppress(Exception):  # a restored tool with no server; its call will say so
                        self._slots[id(call)] = turn.add(access_of(tool.view, tool.mcp_name, arguments))

    # Calls

    @contextlib.contextmanager
    def in_order(self, call: Any) -> Iterator[None]:
        """CrewAI starts a turn's calls on a pool in the order written, so an earlier one always has a thread."""
        slot, is_cut_short = self._slots.get(id(call)) or Slot(None, []), True
        try:
            if not slot.wait():
                raise MCPToolDeniedError("An earlier call of this turn ended the attempt. Nothing was sent.")
            yield
            is_cut_short = False
        finally:
            slot.finish(hold_later=is_cut_short)

    def as_written(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Without what a hook has added, which may not be for the model's eyes."""
        return {k: v for k, v in arguments.items() if any(each.get(k) == v for _, each in self._written)}

    def answer(self, tool: MCPTool, arguments: dict[str, Any]) -> str | ToolFailure:
        """Make a call that the model asked for."""
        name = self._written[0][0] if len(self._written) == 1 else tool.name
        if name not in (tool.name, *self.ours) and name not in (
            sanitize_tool_name(t.name) for t in self._executor.tools
        ):
            # In ReAct mode CrewAI takes the nearest name, which can be that of the opposite tool.
            words = f"There is no tool {shorten(name)!r}. Nothing was sent. Use the exact name of a tool that you have."
            return failure_of(MCPToolNotFoundError(words))
        use = ToolUse(tool, self)
        try:
            outcome = use.make(arguments)
        except Exception as error:
            if not is_pause(error):
                return failure_of(error)
            self.run.pause = error
            raise Paused from None
        self._uses.append(use)
        return outcome


class _Model:
    """The executor's LLM during an attempt. The real one is left alone, since other agents may share it."""

    def __init__(self, llm: Any, conversation: Conversation) -> None:
        vars(self).update(_llm=llm, call=conversation.request, _is_paged=conversation.is_paged)

    def is_tool_result_overflowing_threshold(self, text: str) -> Any:
        """CrewAI would put a long result into a store of its own, from which a model can read only whole lines."""
        return (False, 0) if self._is_paged(text) else self._llm.is_tool_result_overflowing_threshold(text)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._llm)  # users' hooks ask isinstance of it

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_llm"), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._llm, name, value)


class _Illustrated(dict[str, Any]):
    """A message that images are to follow. They are no key of it, so they stay out of outputs and summaries."""

    def __init__(self, message: Any = (), images: list[Image] | None = None) -> None:
        super().__init__(message)
        self.images = images or []


def _images(message: object) -> list[Image]:
    return message.images if isinstance(message, _Illustrated) else []


def _append(messages: list[Any], line: str) -> None:
    """Within the last message, since some providers take no user's message straight after a tool's."""
    if messages and messages[-1].get("role") != "assistant" and isinstance(messages[-1].get("content"), str):
        messages[-1]["content"] += f"\n{line}"
    else:
        messages.append({"role": "user", "content": line})


def _write_no_arguments(call: Any) -> None:
    """Some models write an empty text for no arguments, which CrewAI would refuse as broken JSON."""
    if isinstance(call, dict):
        call.get("function", call)["arguments"] = "{}"
    else:
        call.function.arguments = "{}"


def _decoded(arguments: object) -> dict[str, Any]:
    """A copy, since hooks change arguments in place."""
    try:
        decoded = json.loads(arguments if isinstance(arguments, str) else json.dumps(arguments))
    except (ValueError, TypeError, RecursionError):
        return {}
    return decoded if isinstance(decoded, dict) else {}


def _without_invented_result(reply: str, messages: list[Any]) -> str:
    """A model that no stop word halts makes up its action's result, and CrewAI would take the answer that follows."""
    start = 0
    for found in _OBSERVED_ACTION.finditer(reply):
        if "Final Answer:" in reply[: found.start()]:
            break
        history = " ".join(word for message in messages for word in str(message.get("content")).split())
        if " ".join(found[0].split()) not in history:  # otherwise it only retells a call that was really made
            return reply[start : found.end("action")]
        start = found.end()
    return reply


def _replaced_servers(sessions: Sessions, uses: list[ToolUse]) -> list[str]:
    """Each is named once, and not again until the model has used its new session."""
    used = [((use.tool.mcp_client, server), gateway_of(use.tool.view), n) for use in uses for server, n in use.sessions]
    for key, gateway, session in used:
        sessions.setdefault(key, (gateway, session))
    replaced = [  # only whoever removes an entry names its server, since a plan's steps run at once
        key
        for key, (gateway, was) in sessions.copy().items()
        if gateway.session_of(key[1]) not in (was, None) and sessions.pop(key, None) is not None
    ]
    for key, gateway, session in used:
        if key in replaced and session == gateway.session_of(key[1]):
            sessions[key] = (gateway, session)
    return [server for _, server in replaced]
