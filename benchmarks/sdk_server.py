"""The minimal server's tools, on the SDK's own server class."""

try:
    from mcp.server.mcpserver import MCPServer
except ImportError:  # SDK 1
    from mcp.server.fastmcp import FastMCP as MCPServer

server = MCPServer("sdk", log_level="ERROR")


@server.tool(structured_output=False)
def add(a: int, b: int) -> str:
    """Add."""
    return str(a + b)


@server.tool()
def typed(a: int, b: int) -> int:
    """Add."""
    return a + b


@server.tool(structured_output=False)
def big(size: int) -> str:
    """Text."""
    return "x" * size


server.run()
