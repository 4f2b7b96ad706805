"""Resources and prompts, across one server or several."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ..exceptions import MCPConfigError, MCPToolNotFoundError
from ..helpers.log import log
from ..protocol import operations
from ..runtime.deadline import Deadline
from ..transports.base import Relay
from ..values.results import Prompt, PromptResult, Resource, ResourceResult, ResourceTemplate
from .active import ActiveConnection
from .fleet import named
from .server import Server

T = TypeVar("T")


@dataclass(repr=False)
class Asking:
    """Whom to ask, and what goes with each request. ``server`` is None for all."""

    servers: Mapping[str, Server]
    server: str | None
    timeout: float | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    meta: Mapping[str, Any] = field(default_factory=dict)
    limit: Deadline | None = None  # that of the call which asks
    sent: bool = False

    def offering(self, feature: str) -> list[Server]:
        if self.server is None:
            return [server for server in self.servers.values() if feature in server.capabilities]
        server = named(self.server, self.servers)
        return [server] if feature in server.capabilities or server.tools is None else []

    def ask(self, server: Server, operation: Callable[..., Awaitable[T]], *args: object) -> Awaitable[T]:
        def send(_: object, active: ActiveConnection, deadline: Deadline) -> Awaitable[T]:
            self.sent = True
            return operation(active.connection, deadline, self, *args)

        return server.request(send, server.deadline(self.timeout, self.limit))


async def list_resources(asking: Asking) -> list[Resource]:
    return await _from_all(asking, "resources", operations.list_resources)


async def list_resource_templates(asking: Asking) -> list[ResourceTemplate]:
    return await _from_all(asking, "resources", operations.list_resource_templates)


async def list_prompts(asking: Asking) -> list[Prompt]:
    return await _from_all(asking, "prompts", operations.list_prompts)


async def read_resource(asking: Asking, uri: str) -> ResourceResult:
    servers = asking.offering("resources")
    if len(servers) > 1:
        owners = {each.server for each in await list_resources(asking) if each.uri == uri}
        templates = [] if owners else await list_resource_templates(asking)
        owners |= {each.server for each in templates if uri.startswith(each.uri_template.partition("{")[0])}
        servers = [each for each in servers if each.name in owners] or servers
    return await asking.ask(_only(servers, "resources"), operations.read_resource, uri)


async def get_prompt(asking: Asking, name: str, arguments: dict[str, Any]) -> PromptResult:
    servers = asking.offering("prompts")
    if len(servers) > 1:
        owners = {each.server for each in await list_prompts(asking) if each.name == name}
        servers = [each for each in servers if each.name in owners] or servers
    # The protocol carries a prompt's arguments as strings only.
    texts = {key: v if isinstance(v, str) else json.dumps(v) for key, v in arguments.items() if v is not None}
    return await asking.ask(_only(servers, "prompts"), operations.get_prompt, name, texts)


async def pass_on(asking: Asking, method: str, params: dict[str, Any], relay: Relay | None) -> dict[str, Any]:
    """For the front: any request that is for no tool, with its result as the one server gave it."""
    assert asking.server is not None
    return await asking.ask(named(asking.server, asking.servers), operations.pass_on, method, params, relay)


def _only(servers: list[Server], feature: str) -> Server:
    if not servers:
        raise MCPToolNotFoundError(f"No server that was asked offers {feature}. See status() for any that is down.")
    if len(servers) > 1:
        raise MCPConfigError(f"Say which server with server=; it could be {' or '.join(s.name for s in servers)}.")
    return servers[0]


async def _from_all(asking: Asking, feature: str, listing: Callable[..., Awaitable[list[T]]]) -> list[T]:
    servers = asking.offering(feature)
    results = await asyncio.gather(*(asking.ask(server, listing) for server in servers), return_exceptions=True)
    items: list[T] = []
    for server, result in zip(servers, results, strict=True):
        if not isinstance(result, BaseException):
            items += result
        elif server.spec.required or len(servers) == 1:
            raise result
        else:
            log.warning("Left an optional server out of a listing", server=server.name, error=type(result).__name__)
    return items
