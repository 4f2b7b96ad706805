"""Ties an ``AgentRun`` to CrewAI's executor, for as long as an attempt that has our tools lasts.

No global hook is registered, so an agent that has none of our tools never runs any of this. CrewAI converts an agent's
tools just before each attempt, and then shows its executor to the context's provider of human input. So a tool that is
converted puts itself in front of that provider for that one moment, and thereby finds the executor.
"""

import asyncio
import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any, cast

from crewai.agents.tools_handler import ToolsHandler
from crewai.context import get_current_task_id
from crewai.core.providers.human_input import get_provider, set_provider
from crewai.flow.async_feedback.types import HumanFeedbackPending
from crewai.hooks.dispatch import InterceptionPoint, get_scoped_hooks, scoped_hooks
from crewai.tools.tool_failure import ToolExecutionFailedError

from ..awaiting import awaiters, note_awaiter
from ..run import AgentRun
from . import private, providers
from .conversation import Conversation, Paused, Sessions
from .live import LiveTools
from .tool import MCPTool, current_conversation


def bind_next_executor() -> None:
    note_awaiter()
    if not isinstance(provider := get_provider(), _ExecutorFinder):
        set_provider(cast(Any, _ExecutorFinder(provider)))


class _ExecutorFinder:
    """Passes everything on to the real provider, and steps aside once it has seen an executor."""

    def __init__(self, provider: Any) -> None:
        self._provider = provider

    def setup_messages(self, context: Any) -> Any:
        set_provider(self._provider)
        if _has_our_tools(context) and not private.can_bind(context):
            providers.warn_of_fallback()
        elif _has_our_tools(context) and "kickoff_async" not in vars(context):
            vars(context)["kickoff_async"] = _Binding(context).attempt  # the sync kickoff goes through it too
        return self._provider.setup_messages(context)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._provider, name)


class _Binding:
    """In a crew, an agent keeps one executor from task to task. ``Agent.kickoff`` makes a new one each time."""

    def __init__(self, executor: Any) -> None:
        self._executor = executor
        self._run: _CrewRun | None = None
        self._work: tuple[Any, Any] = (None, None)  # what the run is for, and since when
        self._restarts = 0
        self._failed = False
        self._sessions: Sessions = {}

    async def attempt(self, *args: Any, **kwargs: Any) -> Any:
        executor = self._executor
        kickoff = partial(type(executor).kickoff_async, executor, *args, **kwargs)
        if not _has_our_tools(executor):
            return await kickoff()
        run, self._failed = self._next_run(), True
        conversation = Conversation(run, run.tools, executor, self._sessions)
        if not private.continues_conversation(executor):
            conversation.begin(executor.messages)
        try:
            with (
                _time_limit(run, executor),
                _own_hook_scope(),
                self._overrides(conversation),
                _tools_for_planner(executor),
                conversation.current(),
            ):
                if executor.agent.planning_enabled:  # the planner comes before the first request
                    await asyncio.to_thread(conversation.follow_tools)
                output = await kickoff()
        except asyncio.CancelledError:
            run.cancel("its run was cancelled")  # CrewAI's threads go on, and would still call
            raise
        except Paused:
            pass
        if run.pause is not None:
            if run.parent is not None:
                run.parent.pause = run.pause
            raise _past_retries(run.pause) if executor.task else run.pause
        self._failed = False
        return output

    def _next_run(self) -> "_CrewRun":
        """The run that this attempt belongs to, which is the last one if CrewAI is starting its task again."""
        executor, run = self._executor, self._run
        task = _task_under_way(executor)
        if executor.task is None:  # the retry after a guardrail of Agent.kickoff has the very same list
            work, restarts = (executor.original_tools, None), self._restarts + 1
        elif task is None:  # a program calls execute_task itself
            work, restarts = (executor.task, None), 0
            run = run if self._failed or private.continues_conversation(executor) else None
        else:
            work, restarts = (task, task.start_time), private.restarts_of(task)
        if run is None or run.why_given_up() or work[0] is not self._work[0] or work[1] != self._work[1]:
            outer = current_conversation.get()
            run = _CrewRun(executor, task, outer.run if outer else None)
        elif (self._failed or restarts != self._restarts) and not private.continues_conversation(executor):
            run.restart()
        run.task = executor.task
        self._run, self._work, self._restarts = run, work, restarts
        return run

    def _overrides(self, conversation: Conversation) -> contextlib.AbstractContextManager[None]:
        executor = self._executor
        handler = executor.tools_handler and _ToolsHandler.of(executor.tools_handler, conversation)

        def prepare_step(step: Any) -> None:
            """Each step of a plan is a conversation of its own, and several may run at once."""
            step.llm = conversation.llm
            step.tools, step.original_tools = list(step.tools), list(step.original_tools)
            own, execute = Conversation(conversation.run, conversation.live, step, self._sessions), step.execute
            own.follow_tools()
            step.llm, step.execute = own.model, own.current()(execute)
            private.set_native_tools(step, own.native_tools())

        return private.overriding(
            executor,
            llm=conversation.model,
            tools_handler=handler,
            native_tools=conversation.native_tools,
            around_call=conversation.in_order,
            prepare_step=prepare_step,
        )


class _CrewRun(AgentRun):
    """It is given up when the crew's task ends without it, as when the agent that delegated to it times out."""

    def __init__(self, executor: Any, crews_task: Any, parent: AgentRun | None) -> None:
        super().__init__(executor.agent, parent=parent)
        self.tools = LiveTools(executor.original_tools, private.task_text(executor))
        self._awaiters = awaiters.get()
        self._crews_task, self._ended_before = crews_task, crews_task and crews_task.end_time

    def why_given_up(self) -> str | None:
        if any(future.cancelled() for future in self._awaiters):
            return "its run was cancelled"
        has_ended = self._crews_task is not None and self._crews_task.end_time != self._ended_before
        return super().why_given_up() or ("its task has ended" if has_ended else None)


class _ToolsHandler(ToolsHandler):
    """CrewAI's cache goes by a tool's name alone, so another agent's tool of the same name would answer for ours."""

    @classmethod
    def of(cls, handler: ToolsHandler, conversation: Conversation) -> "_ToolsHandler":
        return cls.model_construct(cache=handler.cache and _Cache(handler.cache, conversation))

    def on_tool_use(self, calling: Any, output: Any, should_cache: bool = True) -> None:
        """In ReAct mode CrewAI blocks a repeat of the last call. One of ours that was not sent may be repeated."""
        super().on_tool_use(calling, output, should_cache)
        if getattr(output, "details", {}).get("sent") is False:
            self.last_used_tool = None


class _Cache:
    def __init__(self, cache: Any, conversation: Conversation) -> None:
        self._cache, self._conversation = cache, conversation

    def read(self, tool: str, input: str) -> Any:
        return self._cache.read(tool=self._key(tool), input=input)

    def add(self, tool: str, input: str, output: Any) -> None:
        self._cache.add(tool=self._key(tool), input=input, output=output)

    def _key(self, name: str) -> str:
        tool = self._conversation.ours.get(name)
        return name if tool is None else f"{tool.view_key}/{name}"


class _PauseOfATask(HumanFeedbackPending, ToolExecutionFailedError):
    """An agent answers any exception by starting its task again, unless it is a ``ToolExecutionFailedError``."""

    def __init__(self, pause: HumanFeedbackPending) -> None:
        Exception.__init__(self, *pause.args)
        vars(self).update(vars(pause))


def _past_retries(pause: Exception) -> Exception:
    return _PauseOfATask(pause) if isinstance(pause, HumanFeedbackPending) else pause


def _has_our_tools(executor: Any) -> bool:
    return any(isinstance(tool, MCPTool) for tool in getattr(executor, "original_tools", None) or ())


def _task_under_way(executor: Any) -> Any:
    """The executor's own task, or for delegated work the crew's task that it is a part of."""
    tasks = [executor.task, *getattr(executor.crew, "tasks", ())] if executor.task else []
    return next((task for task in tasks if str(task.id) == get_current_task_id()), None)


@contextlib.contextmanager
def _time_limit(run: AgentRun, executor: Any) -> Iterator[None]:
    """CrewAI stops waiting after ``max_execution_time``, but cannot stop its thread."""
    seconds = executor.agent.max_execution_time if private.has_time_limit(executor) else None
    timer = seconds and asyncio.get_running_loop().call_later(seconds, run.cancel, "its max_execution_time has passed")
    try:
        yield
    finally:
        if timer:
            timer.cancel()


@contextlib.contextmanager
def _tools_for_planner(executor: Any) -> Iterator[None]:
    """An agent's planner reads the task's tools, which lack those of ``mcps`` and those that have joined."""
    if executor.task is None or not executor.agent.planning_enabled:
        yield
        return
    fields = vars(executor.task)
    before, fields["tools"] = fields["tools"], executor.original_tools
    try:
        yield
    finally:
        fields["tools"] = before


def _own_hook_scope() -> contextlib.AbstractContextManager[object]:
    """So that a hook that the conversation adds ends with the attempt."""
    return scoped_hooks({point: get_scoped_hooks(point) for point in InterceptionPoint})
