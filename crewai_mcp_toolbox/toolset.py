"""``MCPToolSet``: a client's tools, for CrewAI."""

import asyncio
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from typing_extensions import Self, Unpack

from .adapters import base
from .adapters.turn import Turn
from .client import MCPClient, client_of
from .exceptions import MCPToolError
from .gateway import Gateway
from .runtime.dispatch import Caller
from .settings import Options, Setup, read_file, read_options
from .settings.crewai_servers import CrewAIServer
from .settings.targets import flag
from .tool_list import ToolList

if TYPE_CHECKING:
    from .adapters.crewai import MCPToolFactory

__all__ = ["MCPToolSet", "ToolList"]  # pickles of 0.1.0 look for ToolList here


class MCPToolSet:
    """Supervised MCP servers as CrewAI tools. ``with`` and ``async with`` give a ``ToolList``.

    Args:
        command, args, options: As for ``MCPClient``. CrewAI's ``MCPServerStdio``, ``MCPServerHTTP`` and
            ``MCPServerSSE`` can stand for ``command``, or for an entry of ``servers``.
        resource_tools: Add tools that list and read the servers' resources and prompts.

    Raises:
        MCPConfigError: An argument is unknown or malformed.
    """

    def __init__(
        self,
        command: str | os.PathLike[str] | CrewAIServer | None = None,
        args: Sequence[str | os.PathLike[str]] | None = None,
        *,
        resource_tools: bool = False,
        **options: Unpack[Options],
    ) -> None:
        self.__setstate__({"client": _client(read_options(command, args, options), resource_tools)})

    @classmethod
    def from_file(
        cls,
        path: str | os.PathLike[str],
        *,
        inputs: Mapping[str, str] | None = None,
        resource_tools: bool = False,
        **options: Unpack[Options],
    ) -> Self:
        """The servers of another host's config file. It takes and raises what ``MCPClient.from_file`` does."""
        toolset = cls.__new__(cls)
        toolset.__setstate__({"client": _client(read_file(path, options, inputs), resource_tools)})
        return toolset

    @property
    def client(self) -> MCPClient:
        """The client that the tools call."""
        return self._client

    @property
    def tools(self) -> ToolList:
        """The tools as they are now. First use starts the servers."""
        if not self._gateway.is_closed and (self._factory is None or not self._gateway.is_up):
            return self.initialize()
        return self._current()

    def initialize(self) -> ToolList:
        """Start the servers, if they are not up, and return their tools. It raises as ``MCPClient.start`` does."""
        return self._gateway.block(self._open)

    async def ainitialize(self) -> ToolList:
        """``initialize``, awaited."""
        return await self._gateway.awaiting(self._open)

    def cleanup(self, *, drain: float | None = None) -> None:
        """Stop every server, as ``MCPClient.close`` does. ``drain`` is seconds for the calls under way to finish."""
        self.client.close(drain=drain)

    async def acleanup(self, *, drain: float | None = None) -> None:
        """``cleanup``, awaited."""
        await self.client.aclose(drain=drain)

    def ready(self) -> bool:
        """As ``MCPClient.ready``: whether every required server can take a call."""
        return self.client.ready()

    def refresh_tools(self) -> ToolList:
        """Ask the servers for their tools again, and bring the list up to date.

        Raises:
            MCPToolError: A required server did not answer.
        """
        self.client.list_tools(refresh=True)
        return self.tools

    async def batch_execute(self, calls: Iterable[Mapping[str, Any]]) -> list[str]:
        """Run ``{"tool": ..., "args": {...}}`` entries as one turn of a model: reads at once, and writes in order.

        A failed one gives a text that starts ``Error:``.
        """
        entries, batch, turn = list(calls), self._gateway.batch(), Turn()

        async def run(entry: object) -> str:
            if not isinstance(entry, Mapping) or "tool" not in entry or entry.keys() - {"tool", "args"}:
                return 'Error: An entry must look like {"tool": name, "args": {...}}. Nothing was sent.'
            name, arguments = entry["tool"], entry.get("args")
            slot = turn.add(base.access_of(self.client, str(name), arguments))
            is_cut_short = True
            try:
                if not await slot.await_earlier():
                    return "Error: An earlier entry was interrupted. Nothing was sent."
                reply = await base.acall(self.client, name, arguments, drop_nulls=True, parent=batch)
                is_cut_short = False
                return reply.text
            finally:
                slot.finish(hold_later=is_cut_short)

        try:  # as a call of its own, so that a drain also waits for the entries whose turn has not come
            return await self._gateway.awaiting(partial(batch.run, work=lambda _: asyncio.gather(*map(run, entries))))
        except MCPToolError as error:
            return [base.error_text(error)] * len(entries)

    def __enter__(self) -> ToolList:
        return self._gateway.block(partial(self._open, scoped=True))

    def __exit__(self, *_: object) -> None:
        self.client.__exit__()

    async def __aenter__(self) -> ToolList:
        return await self._gateway.awaiting(partial(self._open, scoped=True))

    async def __aexit__(self, *_: object) -> None:
        await self.client.__aexit__()

    def __getstate__(self) -> dict[str, Any]:
        return {"client": self.client}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._client: MCPClient = state["client"]
        self._gateway: Gateway = self._client.__gateway__()
        self._tools = ToolList((), self._client)
        self._factory: MCPToolFactory | None = None

    def __repr__(self) -> str:
        return repr(self.client).replace("MCPClient", "MCPToolSet", 1)

    async def _open(self, caller: Caller, *, scoped: bool = False) -> ToolList:
        base.subscriber(self._gateway, base.ServerEvents)  # it keeps the servers' first events until CrewAI is loaded
        await self._gateway.open(caller, scoped=scoped, meanwhile=self._load_crewai)
        try:
            return await caller.compute(self._current)
        except BaseException:
            if scoped:
                await self._gateway.close(caller, scoped=True)
            raise

    def _load_crewai(self) -> None:
        """This takes seconds the first time, which the servers spend booting."""
        from .adapters.crewai import MCPToolFactory, events

        events.announce(self.client)
        self._factory = self._factory or MCPToolFactory(self.client)

    def _current(self) -> ToolList:
        if self._factory is not None and (tools := self._factory.changed_tools()) is not None:
            self._tools[:] = tools
        return self._tools


def _client(setup: Setup, resource_tools: bool) -> MCPClient:
    return client_of(replace(setup, resource_tools=flag({"resource_tools": resource_tools}, "resource_tools")))
