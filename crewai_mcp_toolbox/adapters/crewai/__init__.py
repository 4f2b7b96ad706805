"""A client's tools as CrewAI tools."""

from .factory import MCPToolFactory
from .tool import MCPTool

__all__ = ["MCPTool", "MCPToolFactory"]
