"""How the front tells our own client what became of a request that failed, and above all whether it may have run.

Other clients ignore it, and read only the error's text.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from .exceptions import (
    MCPConnectionError,
    MCPProcessError,
    MCPTimeoutError,
    MCPToolDeniedError,
    MCPToolError,
    MCPToolInputError,
    MCPToolNotFoundError,
)

UNSENT_HEADER = "crewai-mcp-unsent"
"""On an HTTP refusal. The status alone proves nothing, since a proxy may give the same one after a call has run."""

_KEY = "crewai-mcp-toolbox/outcome"
_KINDS: dict[str, type[MCPToolError]] = {
    "process": MCPProcessError,
    "timeout": MCPTimeoutError,
    "connection": MCPConnectionError,
    "denied": MCPToolDeniedError,
    "input": MCPToolInputError,
    "not_found": MCPToolNotFoundError,
}
_NEVER_SENT = (MCPProcessError, MCPToolDeniedError, MCPToolInputError, MCPToolNotFoundError)


def write(error: MCPToolError, *, sent: bool) -> dict[str, Any]:
    """For a result's ``_meta``, or for a JSON-RPC error's ``data``."""
    kind = next((name for name, cls in _KINDS.items() if isinstance(error, cls)), "connection")
    return {_KEY: {"error": kind, "sent": sent}}


def read(written: object, server: str) -> tuple[Callable[[str], MCPToolError], bool] | None:
    """What makes the same kind of error again, and whether the request may have run. None if no front wrote this."""
    outcome = written.get(_KEY) if isinstance(written, dict) else None
    if not isinstance(outcome, dict):
        return None
    cls, sent = _KINDS.get(str(outcome.get("error")), MCPConnectionError), outcome.get("sent") is not False
    if cls is MCPConnectionError or (sent and cls in _NEVER_SENT):  # a middleware may have sent it once before
        return partial(MCPConnectionError, server=server, sent=sent), sent
    return partial(cls, server=server), sent
