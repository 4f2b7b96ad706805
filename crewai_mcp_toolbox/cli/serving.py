"""The ``serve`` command."""

import asyncio
import logging
import os
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from ..client import MCPClient
from ..core.lifecycle import read_drain
from ..exceptions import MCPConfigError
from ..serving import asgi_app, read_token
from ..serving.http import allowed_host
from ..serving.session import DRAIN_SECONDS, Service
from ..serving.stdio import serve_stdio
from .options import Common
from .output import Output
from .servers import Servers

TOKEN = "CREWAI_MCP_TOKEN"
_KEEP_ALIVE = 75  # seconds; longer than clients and proxies keep an idle connection, so that they close it first


def serve(common: Common, port: int | None, host: str | None, names: list[str], drain: float | None) -> None:
    if port is None and (host or names):
        raise MCPConfigError("--host and --allow-host are for HTTP. Add --port N, or remove them.")
    seconds = DRAIN_SECONDS if drain is None else read_drain(drain) or 0
    token = "" if port is None else read_token(f"The variable {TOKEN}", os.environ.get(TOKEN))
    names = list(map(allowed_host, names))
    servers = Servers(common, Output(False), timeout=None)
    setup = servers.setup()
    os.environ.pop(TOKEN, None)  # or a server with inherit_env would get it
    client = servers.client(setup)
    client.__gateway__().take_questions()
    if port is None:
        with _logging(), servers.started(setup, client) as served:
            asyncio.run(serve_stdio(Service(served), seconds))
        return
    host = host or "127.0.0.1"
    with _bound(host, port) as listener, _logging(), servers.started(setup, client) as served:
        is_everywhere = listener.getsockname()[0] in ("0.0.0.0", "::")
        names = [*names, socket.gethostname() if is_everywhere else host]
        _serve_http(served, listener, token, names, seconds, servers.output)


@contextmanager
def _logging() -> Iterator[None]:
    """Warnings go to stderr, such as that a server was lost."""
    handler = logging.StreamHandler()
    handler.setLevel(logging.WARNING)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)


def _bound(host: str, port: int) -> socket.socket:
    """Before any server starts, so that a second front on the same port starts none."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        why = getattr(error, "strerror", None) or "it is no address"
        raise MCPConfigError(f"Cannot listen on port {port} of {host!r}: {why}. Check --host and --port.") from None


def _serve_http(
    client: MCPClient, listener: socket.socket, token: str, names: list[str], drain: float, output: Output
) -> None:
    app = asgi_app(client, token=token, hosts=names, drain=drain)
    config = uvicorn.Config(
        app,
        lifespan="on",
        ws="none",
        log_config=None,
        access_log=False,
        timeout_keep_alive=_KEEP_ALIVE,
        timeout_graceful_shutdown=2,  # the drain is over by then
    )
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio does this only for sockets of its own
    host, port = listener.getsockname()[:2]
    output.note(f"Serving at http://{f'[{host}]' if ':' in host else host}:{port}/mcp", whole=True)
    signal.signal(signal.SIGTERM, lambda *_: None)  # uvicorn raises it again when it has stopped
    uvicorn.Server(config).run([listener])
