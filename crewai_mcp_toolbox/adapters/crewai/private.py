"""All that leans on CrewAI's private API. It is set on the instances of a run that has our tools, and on no class."""

# ruff: noqa: SLF001

import contextlib
import copy
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

from crewai import Agent
from crewai.events import crewai_event_bus, stream_context
from crewai.events.event_listener import event_listener
from crewai.llms.providers.openai.completion import OpenAICompletion
from crewai.tools import BaseTool
from crewai.tools.structured_tool import CrewStructuredTool
from crewai.tools.tool_failure import ToolFailure

NativeTools = tuple[list[dict[str, Any]], dict[str, Callable[..., Any]], dict[str, Any]]
"""The definitions that an LLM gets, and by name each tool's function and the tool itself."""

_OF_AN_EXECUTOR = ("kickoff_async", "_setup_native_tools", "_execute_single_native_tool_call", "_ensure_step_executor")
_CONVERTERS = ("_convert_tools_for_interference", "_convert_tools_for_responses")

_requests: Counter[int] = Counter()  # by the id of an LLM, those under way that have plain tools
_lock = threading.Lock()


class StructuredTool(CrewStructuredTool):
    """CrewAI makes one of these from a tool for each attempt. The tool itself counts its uses."""

    @property
    def original(self) -> Any:
        return self._original_tool

    def stand_for(self, tool: BaseTool) -> None:
        self.func, self._original_tool = tool._run, tool

    def _increment_usage_count(self) -> None:
        """The tool has counted."""


def claim_usage(tool: BaseTool) -> ToolFailure | None:
    """Count one use, or say why there is none left."""
    return tool._claim_usage()


class AgentWithInstructions(Agent):
    """CrewAI has no public way into a prompt but the backstory, which is the user's and is interpolated."""

    def _more_backstory(self) -> str:
        return ""

    def _build_execution_prompt(self, raw_tools: list[BaseTool]) -> Any:
        text = self._more_backstory()
        told = self.model_copy(update={"backstory": f"{self.backstory}\n\n{text}"}) if text else self
        return Agent._build_execution_prompt(told, raw_tools)


# Executors


def can_bind(executor: Any) -> bool:
    return all(hasattr(executor, name) for name in _OF_AN_EXECUTOR)


def continues_conversation(executor: Any) -> bool:
    """Whether the model is going on after feedback, with its messages kept."""
    return bool(executor._is_feedback_iteration)


def has_time_limit(executor: Any) -> bool:
    """``Agent.kickoff`` honours ``max_execution_time`` only in the releases whose executor has a deadline."""
    return executor.task is not None or hasattr(executor, "_deadline")


def task_text(executor: Any) -> str:
    """What the agent is asked to do, without the rest of its prompt."""
    return str(getattr(executor, "_kickoff_input", "") if executor.task is None else executor.task.description)


def restarts_of(task: Any) -> int:
    """A number that grows whenever CrewAI starts this task again."""
    return int(
        task.retry_count + sum(task._guardrail_retry_counts.values()) + getattr(task.agent, "_times_executed", 0)
    )


@contextlib.contextmanager
def overriding(
    executor: Any,
    *,
    llm: object,
    tools_handler: object,
    native_tools: Callable[[], NativeTools],
    around_call: Callable[[Any], contextlib.AbstractContextManager[object]],
    prepare_step: Callable[[Any], None],
) -> Iterator[None]:
    """For one attempt. ``around_call`` gets each native call, and ``prepare_step`` an executor for each plan's step."""
    kind = type(executor)

    def execute(call: Any) -> Any:
        with around_call(call):
            return kind._execute_single_native_tool_call(executor, call)

    def step_executor() -> Any:
        prepare_step(step := copy.copy(kind._ensure_step_executor(executor)))
        return step

    fields = vars(executor)
    ours = {
        "llm": llm,
        "tools_handler": tools_handler,
        "tools": list(executor.tools),  # copies, in which tools can come and go
        "original_tools": list(executor.original_tools),
        "_setup_native_tools": lambda: set_native_tools(executor, native_tools()),
        "_execute_single_native_tool_call": execute,
        "_ensure_step_executor": step_executor,
    }
    before = {name: fields[name] for name in ours if name in fields}
    fields.update(ours)
    executor._step_executor = None  # CrewAI would keep the one of an earlier task, with that task's tools
    try:
        yield
    finally:
        executor._step_executor = None
        for name, value in ours.items():
            if fields.get(name) is value:  # the next task may have begun, if this one timed out
                fields.update({name: before[name]}) if name in before else fields.pop(name)


def set_native_tools(executor: Any, tools: NativeTools) -> None:
    executor._openai_tools, executor._available_functions, executor._tool_name_mapping = tools


# LLMs


class PlainTool(dict[str, Any]):
    """A tool in OpenAI's format that is to reach the provider as it is."""


def uses_responses_api(llm: Any) -> bool:
    if not isinstance(llm, OpenAICompletion):
        return False
    return (llm._effective_api() if hasattr(llm, "_effective_api") else llm.api) == "responses"


def can_send_plain(llm: Any) -> bool:
    return not isinstance(llm, OpenAICompletion) or all(hasattr(llm, name) for name in _CONVERTERS)


@contextlib.contextmanager
def sending_plain_tools(llm: Any) -> Iterator[None]:
    """Only OpenAI's class makes every tool strict by itself. Other agents may be using the same LLM meanwhile."""
    if not isinstance(llm, OpenAICompletion) or not can_send_plain(llm):
        yield
        return
    chat, responses = _CONVERTERS
    with _lock:
        _requests[id(llm)] += 1
        vars(llm)[chat] = _converter(llm, chat, dict)
        # In the Responses API a tool without the flag is strict.
        vars(llm)[responses] = _converter(
            llm, responses, lambda t: {"type": "function", **t["function"], "strict": False}
        )
    try:
        yield
    finally:
        with _lock:
            _requests[id(llm)] -= 1
            if not _requests[id(llm)]:
                del _requests[id(llm)], vars(llm)[chat], vars(llm)[responses]


def _converter(llm: Any, name: str, convert_plain: Callable[[PlainTool], dict[str, Any]]) -> Callable[..., Any]:
    convert = getattr(type(llm), name)
    return lambda tools: [convert_plain(t) if isinstance(t, PlainTool) else convert(llm, [t])[0] for t in tools]


# The event bus


def is_heard(kinds: Iterable[type], *, in_kickoff: bool) -> bool:
    """Whether anybody listens for such events. CrewAI's console, tracing and streams count only in a kickoff."""
    if in_kickoff and (event_listener.formatter.verbose or stream_context._stream_sinks.get()):
        return True
    deaf = "crewai.events.event_listener" if in_kickoff else "crewai."
    for table in (crewai_event_bus._sync_handlers, crewai_event_bus._async_handlers):
        for handler in chain.from_iterable(filter(None, map(table.get, kinds))):
            if not str(getattr(handler, "__module__", "")).startswith(deaf):
                return True
    return False


def after_fork() -> None:
    """Our first event starts the bus's threads, and a forked child would wait for them for ever at its exit."""
    global _lock
    bus, _lock = crewai_event_bus, threading.Lock()
    bus._executor_initialized, bus._pending_futures = False, set()
    bus._futures_lock, bus._rwlock = threading.Lock(), type(bus._rwlock)()
