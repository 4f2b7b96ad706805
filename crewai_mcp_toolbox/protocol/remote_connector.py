"""How a remote server is reached. It is apart from connectors.py, so that a stdio client imports no HTTP library."""

from collections.abc import Callable
from functools import cache, partial

from ..exceptions import (
    MCPConnectionError,
    MCPToolError,
)
from ..helpers.imports import import_off_loop
from ..runtime.deadline import Deadline
from ..settings import Remote, ServerSpec
from ..settings.auth import OAuth
from ..transports.base import Receiver, Transport
from ..transports.http import HTTPClient, tls_context
from .connection import Connection
from .connectors import Connector


class RemoteConnector(Connector):
    def __init__(self, spec: ServerSpec, remote: Remote) -> None:
        super().__init__(spec)
        likely = ["sse", "http"] if remote.url.partition("?")[0].rstrip("/").endswith("/sse") else ["http", "sse"]
        self.kinds = [remote.transport] if remote.transport else likely
        self._remote = remote
        self._transports: dict[str, Callable[[Receiver, HTTPClient, float], Transport]] = {}
        auth, self._tls = remote.auth, cache(partial(tls_context, remote.verify))
        if isinstance(auth, OAuth):
            from ..transports.oauth import Authorizer  # it imports the SDK, which other clients leave until later

            auth = Authorizer(auth, spec.name, remote.url, self.redact, self._tls)
        self._auth = auth

    async def prepare(self, deadline: Deadline) -> None:
        with deadline.paused():
            await import_off_loop("..transports.network", __package__)
            self._transports = {
                "sse": (await import_off_loop("..transports.sse", __package__)).SSETransport,
                "http": (await import_off_loop("..transports.streamable_http", __package__)).StreamableTransport,
            }

    def transport(self, kind: str, receiver: Receiver) -> Transport:
        config = self.spec.config
        http = HTTPClient(
            receiver.name,
            self._remote,
            auth=self._auth,
            tls=self._tls(),
            limit=config.max_message_bytes,
            redact=self.redact,
        )
        return self._transports[kind](receiver, http, config.shutdown_timeout)

    def explain(self, error: Exception, connection: Connection | None) -> MCPToolError:
        if isinstance(error, MCPConnectionError):
            error.sent = False  # of the call that waits for this connection
        if isinstance(error, MCPToolError):
            return error
        name = self.spec.name
        words = f"Server {name!r} could not be connected to ({type(error).__name__}). Check the proxy variables."
        return MCPConnectionError(words, server=name)
