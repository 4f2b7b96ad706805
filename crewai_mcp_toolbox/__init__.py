"""MCP servers as typed agent tools that stay up."""

import importlib
from typing import TYPE_CHECKING, Any

from . import legacy
from .exceptions import (
    MCPConfigError,
    MCPConnectionError,
    MCPProcessError,
    MCPTimeoutError,
    MCPToolDeniedError,
    MCPToolError,
    MCPToolExecutionError,
    MCPToolInputError,
    MCPToolNotFoundError,
)
from .values.events import (
    CallFinished,
    Elicitation,
    Event,
    LockMismatch,
    Progress,
    ServerGaveUp,
    ServerLog,
    ServerLost,
    ServerRespawned,
    ServerStarted,
    ServerStopped,
    ToolCall,
    ToolsChanged,
)
from .values.results import (
    Content,
    Prompt,
    PromptArgument,
    PromptMessage,
    PromptResult,
    Resource,
    ResourceResult,
    ResourceTemplate,
    ToolResult,
    ToolSpec,
)
from .values.status import ServerState, ServerStatus
from .version import __version__

if TYPE_CHECKING:
    from .adapters.crewai.agent import MCPAgent as MCPAgent
    from .client import MCPClient
    from .pool import MCPPool
    from .settings.auth import OAuth
    from .settings.config import MCPConfig
    from .toolset import MCPToolSet, ToolList
    from .view import MCPView

legacy.install()

# These import large libraries, which takes too long for `crewai-mcp --help`.
_ON_FIRST_USE = {
    "MCPAgent": ".adapters.crewai.agent",  # not in __all__, or `import *` would import CrewAI
    "MCPClient": ".client",
    "MCPConfig": ".settings.config",
    "MCPPool": ".pool",
    "MCPToolSet": ".toolset",
    "MCPView": ".view",
    "OAuth": ".settings.auth",
    "ToolList": ".toolset",
}

__all__ = [
    "CallFinished",
    "Content",
    "Elicitation",
    "Event",
    "LockMismatch",
    "MCPClient",
    "MCPConfig",
    "MCPConfigError",
    "MCPConnectionError",
    "MCPPool",
    "MCPProcessError",
    "MCPTimeoutError",
    "MCPToolDeniedError",
    "MCPToolError",
    "MCPToolExecutionError",
    "MCPToolInputError",
    "MCPToolNotFoundError",
    "MCPToolSet",
    "MCPView",
    "OAuth",
    "Progress",
    "Prompt",
    "PromptArgument",
    "PromptMessage",
    "PromptResult",
    "Resource",
    "ResourceResult",
    "ResourceTemplate",
    "ServerGaveUp",
    "ServerLog",
    "ServerLost",
    "ServerRespawned",
    "ServerStarted",
    "ServerState",
    "ServerStatus",
    "ServerStopped",
    "ToolCall",
    "ToolList",
    "ToolResult",
    "ToolSpec",
    "ToolsChanged",
    "__version__",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _ON_FIRST_USE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_ON_FIRST_USE[name], __name__), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_ON_FIRST_USE})
