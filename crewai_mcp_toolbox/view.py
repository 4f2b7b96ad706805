"""``MCPView``: listing and calling tools. A client is the view of all its own."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

from .core.catalog import Catalog, copy_of
from .exceptions import MCPConfigError, MCPToolInputError
from .gateway import Gateway, pickled, unpickled
from .runtime.callbacks import UserFuture
from .runtime.dispatch import Caller, Loop
from .settings.views import Scripting, Tailor, read_limit, read_searching, read_selection
from .values.events import Progress, ToolCall
from .values.results import ToolResult, ToolSpec

Arguments = Mapping[str, Any] | None
OnProgress = Callable[[Progress], object] | None
Middleware = Callable[[ToolCall, Any], ToolResult | Awaitable[ToolResult]]
Embed = Callable[[list[str]], Any]
Patterns = str | Sequence[str]


class MCPView:
    """Some of a client's tools, from ``select``. It shares the client's servers, and reaches no other tool.

    It is safe to share between threads and event loops. Each blocking method has an async twin with an ``a`` in front.
    """

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    def __gateway__(self) -> Gateway:
        """The tool source behind it, for this package's adapters and command. Not for users."""
        return self._gateway

    # Listing

    def list_tools(self, *, refresh: bool = False) -> list[ToolSpec]:
        """The current tools, as copies. First use starts the servers.

        Args:
            refresh: Ask the servers again, for those that do not announce changes.

        Raises:
            MCPToolError: The servers did not start, or the client is closed.
        """
        return self._gateway.block(partial(self._list, refresh))

    async def alist_tools(self, *, refresh: bool = False) -> list[ToolSpec]:
        """``list_tools``, awaited."""
        return await self._gateway.awaiting(partial(self._list, refresh))

    def instructions(self) -> dict[str, str]:
        """What each server says of how to use it, by its name. Those that say nothing are left out.

        Raises:
            MCPToolError: The servers did not start, or the client is closed.
        """
        return instructions_of(self._gateway, self._gateway.block(self._gateway.catalog))

    async def ainstructions(self) -> dict[str, str]:
        """``instructions``, awaited."""
        return instructions_of(self._gateway, await self._gateway.awaiting(self._gateway.catalog))

    def search_tools(self, query: str, limit: int = 5) -> list[ToolSpec]:
        """The tools that fit the words best, best first. There may be fewer than ``limit``, or none.

        Raises:
            MCPConfigError: The query is no text, or the limit no positive number.
            MCPToolError: The servers did not start, or the client is closed.
        """
        return self._gateway.block(partial(self._search, query, limit))

    async def asearch_tools(self, query: str, limit: int = 5) -> list[ToolSpec]:
        """``search_tools``, awaited."""
        return await self._gateway.awaiting(partial(self._search, query, limit))

    # Views

    def select(
        self,
        *patterns: str,
        exclude: Patterns = (),
        server: Patterns | None = None,
        read_only: bool = False,
        tailor: Mapping[str, Tailor] | None = None,
        middleware: Sequence[Middleware] = (),
    ) -> "MCPView":
        """A view of some of these tools. It starts nothing.

        Args:
            patterns: Names or globs, with or without the server's prefix. With none, all tools.
            exclude: Names or globs to leave out.
            server: Only the tools of this server, or of these.
            read_only: Only tools that the server annotates with ``readOnlyHint``.
            tailor: For each name or glob, a new ``name``, ``description`` or ``timeout``, or arguments to ``pin``.
            middleware: Functions of ``(call, proceed)`` around each call, outermost first.

        Raises:
            MCPConfigError: An argument is malformed, a server is unknown, two tools would have one name, or a pin
                fits no tool. If the servers are not up yet, the last three come at first use.
        """
        return MCPView(self._gateway.then(read_selection(patterns, exclude, server, read_only, tailor, middleware)))

    def searchable(self, always: Patterns = (), limit: int = 5, embed: Embed | None = None) -> "MCPView":
        """A view with ``search_mcp_tools`` and ``call_mcp_tool`` in place of these tools. It starts nothing.

        Args:
            always: Names or globs of tools that stay listed beside the two.
            limit: How many tools a search gives.
            embed: A sync or async function from a list of texts to their vectors, which adds meaning to the ranking.

        Raises:
            MCPConfigError: An argument is malformed.
        """
        return MCPView(self._gateway.then(read_searching(always, limit, embed)))

    def scriptable(self) -> "MCPView":
        """A view that also has ``run_mcp_script``, which runs Python that calls these tools. It starts nothing.

        Raises:
            ImportError: The extra ``scripts`` is not installed.
        """
        return MCPView(self._gateway.then(Scripting()))

    # Calling

    def call_tool(
        self,
        name: str,
        arguments: Arguments = None,
        *,
        timeout: float | None = None,
        on_progress: OnProgress = None,
        headers: Mapping[str, str] | None = None,
        meta: Mapping[str, Any] | None = None,
    ) -> ToolResult:
        """Check the arguments, send them as they are, once, and wait for the result.

        Args:
            name: The tool's name, as ``list_tools`` gives it.
            arguments: JSON values by name.
            timeout: Seconds for this call, in place of the config's limits.
            on_progress: Gets each ``Progress`` that the server reports.
            headers: HTTP headers for this request alone. A stdio server gets none.
            meta: This request's ``_meta``.

        Raises:
            MCPToolNotFoundError, MCPToolInputError, MCPToolDeniedError: Nothing was sent.
            MCPToolExecutionError: The server answered with an error.
            MCPTimeoutError, MCPConnectionError, MCPProcessError: No answer came. The message says if it was sent.
        """
        _, job = self._gateway.call(
            name, arguments, timeout=timeout, on_progress=on_progress, headers=headers, meta=meta
        )
        return self._gateway.block(job)

    async def acall_tool(
        self,
        name: str,
        arguments: Arguments = None,
        *,
        timeout: float | None = None,
        on_progress: OnProgress = None,
        headers: Mapping[str, str] | None = None,
        meta: Mapping[str, Any] | None = None,
    ) -> ToolResult:
        """``call_tool``, awaited. Cancelling the task cancels the call."""
        _, job = self._gateway.call(
            name, arguments, timeout=timeout, on_progress=on_progress, headers=headers, meta=meta
        )
        return await self._gateway.awaiting(job)

    def submit(
        self,
        name: str,
        arguments: Arguments = None,
        *,
        timeout: float | None = None,
        on_progress: OnProgress = None,
        headers: Mapping[str, str] | None = None,
        meta: Mapping[str, Any] | None = None,
    ) -> Future[ToolResult]:
        """``call_tool`` without the wait. Its errors come through the future, and cancelling that cancels the call."""
        _, job = self._gateway.call(
            name, arguments, timeout=timeout, on_progress=on_progress, headers=headers, meta=meta
        )
        return self._gateway.detach(job, future=UserFuture())

    def call_many(self, calls: Iterable[tuple[str, Arguments]]) -> list[ToolResult | Exception]:
        """Run the calls at once. Each gives its result or its exception, in order.

        Args:
            calls: Pairs of a tool's name and its arguments.

        Raises:
            MCPToolInputError: An item is not a pair. Nothing was sent.
        """
        futures = self._batch(calls, None)
        try:
            return [_outcome(future) for future in futures]
        finally:
            for future in futures:
                future.cancel()

    async def acall_many(self, calls: Iterable[tuple[str, Arguments]]) -> list[ToolResult | Exception]:
        """``call_many``, awaited."""
        futures = self._batch(calls, asyncio.get_running_loop())
        await asyncio.gather(*map(asyncio.wrap_future, futures), return_exceptions=True)
        return [_outcome(future) for future in futures]

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (pickled(self._gateway),)

    def __copy__(self) -> "MCPView":
        return MCPView(self._gateway)

    def __deepcopy__(self, memo: object) -> "MCPView":
        return self.__copy__()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(repr(spec.name) for spec in self._gateway.setup.servers)})"

    async def _list(self, refresh: bool, caller: Caller) -> list[ToolSpec]:
        catalog = await self._gateway.settled_catalog(caller, refresh=refresh)
        return await caller.compute(copy_of, [tool.spec for tool in catalog.tools.values()])

    async def _search(self, query: str, limit: int, caller: Caller) -> list[ToolSpec]:
        if not isinstance(query, str):
            raise MCPConfigError(f"query must be a string, not {type(query).__name__}.")
        await self._gateway.settled_catalog(caller)
        return copy_of([tool.spec for tool in await self._gateway.finder.find(query, read_limit(limit), caller)])

    def _batch(self, calls: Iterable[Any], loop: Loop) -> list[Future[ToolResult]]:
        pairs, gateway = list(calls) if isinstance(calls, Iterable) else [calls], self._gateway
        if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
            raise MCPToolInputError("Each call must be a pair, (name, arguments). Nothing was sent.")
        batch = gateway.batch()
        return [gateway.detach(gateway.call(name, arguments, parent=batch)[1], loop) for name, arguments in pairs]


def restore(data: Mapping[str, Any]) -> MCPView:
    """Pickles of views name this function, so it keeps its place."""
    return MCPView(unpickled(data))


def instructions_of(gateway: Gateway, catalog: Catalog) -> dict[str, str]:
    """The servers' instructions. A view has only those of the servers whose tools it can reach."""
    reachable = gateway.finder.source.catalog().tools.values()  # also those behind a search
    used = {tool.spec.server for tool in reachable} if gateway.parent else catalog.servers
    return {name: info.instructions for name, info in catalog.servers.items() if name in used and info.instructions}


def _outcome(future: Future[ToolResult]) -> ToolResult | Exception:
    try:
        return future.result()
    except Exception as error:
        return error
