"""The user's own code around each call, run in the caller's context."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import CancelledError
from functools import partial
from typing import Any

from ..core.source import Attempt, Request, Source, Wrapper, read_inputs
from ..exceptions import MCPConfigError
from ..runtime.dispatch import Loop, LoopError, run_now
from ..supervision import Unsent
from ..values.events import ToolCall
from ..values.results import ToolResult

Function = Callable[..., Any]
Next = Callable[[Request], Awaitable[ToolResult]]


class Middleware(Wrapper):
    def __init__(self, inner: Source, chain: Callable[[Request], Sequence[Function]]) -> None:
        """``chain`` gives the functions for a request, outermost first."""
        super().__init__(inner)
        self._chain = chain

    def call(self, request: Request) -> Awaitable[ToolResult]:
        return self._through(self._chain(request), request)

    def _through(self, functions: Sequence[Function], request: Request) -> Awaitable[ToolResult]:
        if not functions:
            return self.inner.call(request)
        return _Step(functions[0], request, partial(self._through, functions[1:])).run()


class _Step:
    """One middleware in one call. The call's clock stands still except while the middleware proceeds."""

    __slots__ = ("_caller", "_following", "_function", "_is_async", "_proceeding", "_request")

    def __init__(self, function: Function, request: Request, following: Next) -> None:
        self._function, self._request, self._following = function, request, following
        self._is_async = inspect.iscoroutinefunction(function)
        self._caller = request.caller.branch(request.caller.loop, blocks=request.caller.blocks)
        self._proceeding: list[None] = []

    async def run(self) -> ToolResult:
        request, call = self._request, self._request.call
        call.deadline.allow(call.settings.config, request.timeout)
        if not self._caller.is_direct(self._function):
            await call.take_thread(self._caller)
        call.deadline.pause()
        try:
            function = self._function if self._is_async else self._call_sync
            result = await self._caller.invoke(function, request.public(), self._proceed)
        except BaseException:
            self._caller.cancel()  # a thread cannot be stopped, but its call can
            raise
        finally:
            call.deadline.resume()
        if not isinstance(result, ToolResult) or not isinstance(result.text, str):
            raise MCPConfigError(
                f"The middleware {getattr(self._function, '__name__', type(self._function).__name__)} returned a "
                f"{type(result).__name__}, not a ToolResult whose text is a string. Return proceed(call), awaited in "
                f"an async def. {call.outcome}"
            )
        return result

    def _call_sync(self, call: ToolCall, proceed: Function) -> object:
        result = self._function(call, proceed)
        self._is_async = inspect.isawaitable(result)  # as from a lambda, or an object with an async __call__
        return result

    def _proceed(self, call: ToolCall) -> ToolResult | Awaitable[ToolResult]:
        if self._is_async:
            return self._pass_on(call, asyncio.get_running_loop(), blocks=False)
        return run_now(self._pass_on(call, self._caller.loop, blocks=True))

    async def _pass_on(self, given: ToolCall, loop: Loop, *, blocks: bool) -> ToolResult:
        try:
            self._caller.check()
            return await self._follow(given, loop, blocks=blocks)
        except (CancelledError, Unsent, LoopError) as error:
            raise self._request.call.explained(error) from None

    async def _follow(self, given: ToolCall, loop: Loop, *, blocks: bool) -> ToolResult:
        request, name = self._request, self._request.tool.spec.name
        if not isinstance(given, ToolCall) or getattr(given.tool, "name", None) != name:
            raise MCPConfigError(
                f"A middleware passed on something other than its call to {name!r}. Nothing was sent. "
                "Use call.replace(...), which may change arguments, headers, meta and timeout."
            )
        inputs = read_inputs(name, given.arguments, given.headers, given.meta, given.timeout)
        caller, attempt = self._caller.branch(loop, blocks=blocks), Attempt(request.attempt.server)
        self._proceeding.append(None)
        if len(self._proceeding) == 1:  # it may proceed several times at once
            request.call.deadline.resume()
        try:
            return await self._following(Request(request.call, caller, request.tool, *inputs, request.pins, attempt))
        finally:
            self._proceeding.pop()
            if not self._proceeding:
                request.call.deadline.pause()
