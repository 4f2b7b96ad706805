"""A client's tools for LangChain and LangGraph."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from pydantic import PrivateAttr

from ..client import MCPClient
from ..exceptions import MCPConfigError, MCPToolError
from ..results import ToolSpec
from ..schema import Schema, plain_schema
from ..worker import in_thread
from . import bridge
from .names import safe_names

try:
    from langchain_core.tools import BaseTool, ToolException
except ImportError as error:
    raise bridge.missing_extra("langchain", "langchain-core") from error

__all__ = ["MCPToolAdapter"]


class MCPToolAdapter:
    """Gives one ``BaseTool`` for each of the client's tools. Each keeps the client alive."""

    def __init__(self, client: MCPClient) -> None:
        if not isinstance(client, MCPClient):
            raise MCPConfigError(f"Expected an MCPClient, such as a toolset's .client; got {type(client).__name__}.")
        self.client = client
        self._names: dict[str, str] = {}

    def list_tools(self) -> list[BaseTool]:
        return self._tools(self.client.list_tools())

    async def alist_tools(self) -> list[BaseTool]:
        return await in_thread(self._tools, await self.client.alist_tools())  # many schemas take a while to write out

    def _tools(self, specs: Sequence[ToolSpec]) -> list[BaseTool]:
        self._names = names = safe_names([spec.name for spec in specs], given=self._names)
        return [_MCPTool.of(self.client, spec, names[spec.name]) for spec in specs]


class _MCPTool(BaseTool):
    """Not a ``StructuredTool``, which keeps arguments named ``config`` and ``run_manager`` for itself."""

    _client: MCPClient = PrivateAttr()
    _mcp_name: str = PrivateAttr()

    @classmethod
    def of(cls, client: MCPClient, spec: ToolSpec, name: str) -> "_MCPTool":
        # Given a model instead of a dict, LangChain would add defaults and rename aliases.
        schema = plain_schema(Schema(spec.input_schema))
        tool = cls(name=name, description=spec.description or spec.name, args_schema=schema, handle_tool_error=True)
        tool._client, tool._mcp_name = client, spec.name
        return tool

    def _run(self, /, **arguments: Any) -> str:
        with _as_tool_exception():
            return bridge.call(self._client, self._mcp_name, arguments)

    async def _arun(self, /, **arguments: Any) -> str:
        with _as_tool_exception():
            return await bridge.acall(self._client, self._mcp_name, arguments)


@contextmanager
def _as_tool_exception() -> Iterator[None]:
    try:
        yield
    except MCPToolError as error:
        raise ToolException(bridge.error_text(error)) from error
