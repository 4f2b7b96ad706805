"""Finds the open toolset that a tool restored from a checkpoint belongs to."""

import weakref

from ...client import MCPClient
from ...exceptions import MCPConnectionError

_clients: list[weakref.ref[MCPClient]] = []


def offer(client: MCPClient) -> None:
    _clients.append(weakref.ref(client, _clients.remove))


def fingerprint(client: MCPClient) -> str:
    return "+".join(spec.fingerprint() for spec in client._runtime.setup.servers)


def reattach(tool: str, server: str, source: str, identity: str) -> MCPClient:
    """The very client, if it is open; otherwise the one open client that has the same server and tool."""
    matches = []
    for client in filter(None, [reference() for reference in list(_clients)]):
        fleet = client._runtime.fleet
        if fleet and tool in fleet.catalog.entries and source in (fingerprint(client), *fingerprint(client).split("+")):
            if client._identity == identity:
                return client
            matches.append(client)
    if len(matches) == 1:
        return matches[0]
    remedy = (
        "Several open toolsets match it: close the others, or give each its own name=."
        if matches
        else "Open an MCPToolSet with the same command or URL and the same name, and resume inside its with block."
    )
    raise MCPConnectionError(
        f"Tool {tool!r} of server {server!r} was restored from a checkpoint, and has no server. "
        f"Nothing was sent. {remedy}",
        server=server,
    )
