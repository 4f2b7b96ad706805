"""A client's supervised servers as one MCP server, which we call the front."""

from collections.abc import Iterable, Sequence

from ..core.lifecycle import read_drain
from ..exceptions import MCPConfigError
from ..view import MCPView
from .http import App
from .session import DRAIN_SECONDS, Service

__all__ = ["asgi_app"]


def asgi_app(client_or_view: MCPView, *, token: str, hosts: Sequence[str] = (), drain: float = DRAIN_SECONDS) -> App:
    """An ASGI application with Streamable HTTP at ``/mcp``, and ``/ready``. Run it in one process.

    Args:
        client_or_view: What is served, with its middleware and ``approve``. A view serves only its tools.
        token: Clients must send it as a bearer token.
        hosts: The names that clients reach it by, other than localhost and its own address.
        drain: Seconds for the calls under way to finish when it is stopped.

    Raises:
        MCPConfigError: An argument is malformed.
    """
    token = read_token("token", token)
    hosts = hosts if isinstance(hosts, Iterable) and not isinstance(hosts, str) else [hosts]
    return App(Service(client_or_view), token, hosts, read_drain(drain) or 0)


def read_token(source: str, token: object) -> str:
    """Raises MCPConfigError. A token that was read from a file often ends with a line break."""
    if isinstance(token, str) and (token := token.strip()) and all("!" <= each <= "~" for each in token):
        return token
    raise MCPConfigError(
        f"{source} must hold a secret of printable ASCII with no spaces, which clients send as their bearer token. "
        'Make one with: python -c "import secrets; print(secrets.token_urlsafe())"'
    )
