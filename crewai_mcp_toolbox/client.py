"""``MCPClient``: supervised MCP servers for any Python code. It knows no agent framework."""

import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from typing_extensions import Self, TypeVar, Unpack

from .core.lifecycle import Lifecycle, read_drain
from .core.source import read_arguments
from .gateway import Gateway, Job, pickled, shared, unpickled
from .helpers.threads import in_thread
from .process import memory_of
from .runtime.dispatch import Caller
from .settings import Options, Setup, read_file, read_options
from .settings.options import read_entry
from .supervision import resources
from .supervision.resources import Asking
from .values.results import Prompt, PromptResult, Resource, ResourceResult, ResourceTemplate
from .values.status import ServerStatus
from .view import Arguments, MCPView

T = TypeVar("T")
Client = TypeVar("Client", bound="MCPClient", default="MCPClient")


class MCPClient(MCPView):
    """One or more MCP servers, kept up by a worker thread. Safe to share between threads and event loops.

    The constructor starts nothing. Each blocking method has an async twin with an ``a`` in front.

    Args:
        command: A program with its arguments, which no shell runs; or a URL.
        args: More arguments, passed untouched.
        options: See docs/api.md. Give exactly one of ``command``, ``directory_path``, ``url`` and ``servers``.

    Raises:
        MCPConfigError: An argument is unknown or malformed.
    """

    def __init__(
        self,
        command: str | os.PathLike[str] | None = None,
        args: Sequence[str | os.PathLike[str]] | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(Gateway.of_client(Lifecycle(read_options(command, args, options))))

    @classmethod
    def from_file(
        cls, path: str | os.PathLike[str], *, inputs: Mapping[str, str] | None = None, **options: Unpack[Options]
    ) -> Self:
        """The servers of another host's config file, such as Claude Desktop's, Cursor's or VS Code's.

        Args:
            path: The file.
            inputs: Values for its ``${input:...}``.
            options: The constructor's, as defaults for all its servers.

        Raises:
            MCPConfigError: The file cannot be read, or an entry is malformed.
        """
        return client_of(read_file(path, options, inputs), cls)

    # Opening and closing

    def start(self) -> None:
        """Start the servers and wait for their tools. It also reopens a closed client.

        Raises:
            MCPProcessError, MCPConnectionError: A required server did not start. None is left running.
            MCPConfigError: Two tools have one name, or a pin fits no tool.
        """
        self._gateway.block(self._gateway.open)

    async def astart(self) -> None:
        """``start``, awaited."""
        await self._gateway.awaiting(self._gateway.open)

    def close(self, *, drain: float | None = None) -> None:
        """Stop every server. Calls that are still waiting fail.

        Args:
            drain: Seconds for the calls under way to finish first. New ones are refused meanwhile, unsent.
        """
        self._gateway.block(partial(self._gateway.close, drain=read_drain(drain)))

    async def aclose(self, *, drain: float | None = None) -> None:
        """``close``, awaited."""
        await self._gateway.awaiting(partial(self._gateway.close, drain=read_drain(drain)))

    def __enter__(self) -> Self:
        self._gateway.block(partial(self._gateway.open, scoped=True))
        return self

    def __exit__(self, *_: object) -> None:
        self._gateway.block(partial(self._gateway.close, scoped=True))

    async def __aenter__(self) -> Self:
        await self._gateway.awaiting(partial(self._gateway.open, scoped=True))
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._gateway.awaiting(partial(self._gateway.close, scoped=True))

    # Resources and prompts

    def list_resources(self, *, server: str | None = None) -> list[Resource]:
        """The resources of all servers, or of the one named ``server``.

        Raises:
            MCPToolError: The server is unknown, or a required one did not answer.
        """
        return self._gateway.block(self._asking(resources.list_resources, server))

    async def alist_resources(self, *, server: str | None = None) -> list[Resource]:
        """``list_resources``, awaited."""
        return await self._gateway.awaiting(self._asking(resources.list_resources, server))

    def list_resource_templates(self, *, server: str | None = None) -> list[ResourceTemplate]:
        """The URI templates of all servers, or of the one named ``server``. It raises as ``list_resources`` does."""
        return self._gateway.block(self._asking(resources.list_resource_templates, server))

    async def alist_resource_templates(self, *, server: str | None = None) -> list[ResourceTemplate]:
        """``list_resource_templates``, awaited."""
        return await self._gateway.awaiting(self._asking(resources.list_resource_templates, server))

    def read_resource(self, uri: str, *, server: str | None = None) -> ResourceResult:
        """Read one resource.

        Args:
            uri: One that is listed, or a template filled in.
            server: Needed unless just one server lists it.

        Raises:
            MCPConfigError: Several servers could have it.
            MCPToolNotFoundError: No server offers resources.
            MCPToolExecutionError: The server answered with an error.
        """
        return self._gateway.block(self._asking(resources.read_resource, server, str(uri)))

    async def aread_resource(self, uri: str, *, server: str | None = None) -> ResourceResult:
        """``read_resource``, awaited."""
        return await self._gateway.awaiting(self._asking(resources.read_resource, server, str(uri)))

    def list_prompts(self, *, server: str | None = None) -> list[Prompt]:
        """The prompts of all servers, or of the one named ``server``. It raises as ``list_resources`` does."""
        return self._gateway.block(self._asking(resources.list_prompts, server))

    async def alist_prompts(self, *, server: str | None = None) -> list[Prompt]:
        """``list_prompts``, awaited."""
        return await self._gateway.awaiting(self._asking(resources.list_prompts, server))

    def get_prompt(self, name: str, arguments: Arguments = None, *, server: str | None = None) -> PromptResult:
        """Fill in a prompt. It raises as ``read_resource`` does.

        Args:
            name: The prompt's name.
            arguments: Its arguments. Values other than strings are sent as JSON text.
            server: Needed unless just one server lists it.
        """
        return self._gateway.block(self._asking(resources.get_prompt, server, name, read_arguments(name, arguments)))

    async def aget_prompt(self, name: str, arguments: Arguments = None, *, server: str | None = None) -> PromptResult:
        """``get_prompt``, awaited."""
        job = self._asking(resources.get_prompt, server, name, read_arguments(name, arguments))
        return await self._gateway.awaiting(job)

    # Operating

    def status(self) -> list[ServerStatus]:
        """One snapshot per process or connection. It starts nothing, and works after a close."""
        statuses = self._lifecycle.status().result()
        return [replace(each, memory_bytes=memory_of(each.pid)) if each.pid else each for each in statuses]

    async def astatus(self) -> list[ServerStatus]:
        """``status``, awaited."""
        return await in_thread(self.status)

    def ready(self) -> bool:
        """Whether every required server can take a call: up, or idle on purpose. It starts nothing and never waits."""
        return self._lifecycle.is_ready

    def restart(self, server: str | None = None, *, drain: float | None = None) -> None:
        """Replace one server or all, a replica at a time, and renew the respawn budget.

        Args:
            server: Its name, or ``None`` for all.
            drain: Bring the new process up first, and give the old one's calls this many seconds. If the new one
                fails, the old one stays. Without it the old one stops first, and its calls fail.

        Raises:
            MCPConfigError: There is no such server.
            MCPProcessError, MCPConnectionError: It did not start.
        """
        self._gateway.block(partial(self._lifecycle.restart, server, read_drain(drain)))

    async def arestart(self, server: str | None = None, *, drain: float | None = None) -> None:
        """``restart``, awaited."""
        await self._gateway.awaiting(partial(self._lifecycle.restart, server, read_drain(drain)))

    def add_server(self, name: str, entry: Mapping[str, Any] | str) -> None:
        """Add a server, and start it if the client is open. Its tools get its prefix; no other tool changes its name.

        Args:
            name: The server's name.
            entry: As in ``servers``: a command, a URL, or a dict of arguments.

        Raises:
            MCPConfigError: The entry is malformed, or its name or one of its tools' is taken. Nothing has changed.
            MCPProcessError, MCPConnectionError: It is required, and did not start. Nothing has changed.
        """
        self._gateway.block(partial(self._add_server, name, entry))

    async def aadd_server(self, name: str, entry: Mapping[str, Any] | str) -> None:
        """``add_server``, awaited."""
        await self._gateway.awaiting(partial(self._add_server, name, entry))

    def remove_server(self, name: str, *, drain: float | None = None) -> None:
        """Stop a server, and take its tools away.

        Args:
            name: The server's name.
            drain: Seconds for its calls to finish first. New ones are refused meanwhile, unsent.

        Raises:
            MCPConfigError: There is no such server.
        """
        self._gateway.block(partial(self._lifecycle.remove_server, name, read_drain(drain)))

    async def aremove_server(self, name: str, *, drain: float | None = None) -> None:
        """``remove_server``, awaited."""
        await self._gateway.awaiting(partial(self._lifecycle.remove_server, name, read_drain(drain)))

    # Copies

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (pickled(self._gateway),)

    def __copy__(self) -> Self:
        """The copy has servers of its own."""
        return client_of(self._lifecycle.setup, type(self))

    @property
    def _lifecycle(self) -> Lifecycle:
        return self._gateway.lifecycle

    async def _add_server(self, name: str, entry: object, caller: Caller) -> None:
        spec, source = read_entry(name, entry, self._lifecycle.setup), self._gateway.source
        await self._lifecycle.add_server(spec, lambda: source.catalog().problems, caller)

    def _asking(self, question: Callable[..., Awaitable[T]], server: str | None, *args: object) -> Job[T]:
        return self._gateway.on_worker(lambda engine: question(Asking(engine.fleet.servers, server), *args), server)


def client_of(described: Setup | Gateway, cls: type[Client] = MCPClient) -> Client:  # type: ignore[assignment]
    """A client from settings that have been read already."""
    client = cls.__new__(cls)
    MCPView.__init__(client, described if isinstance(described, Gateway) else Gateway.of_client(Lifecycle(described)))
    return client


def restore(data: Mapping[str, Any]) -> MCPClient:
    """Pickles of clients name this function, so it keeps its place."""
    return client_of(unpickled(data))


def _unpickle(identity: str, setup: Setup) -> MCPClient:
    """Pickles of 0.1.0 name this one."""
    return client_of(shared(identity, setup))
