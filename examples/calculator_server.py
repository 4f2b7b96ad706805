"""A small MCP server. It serves stdio, or with --transport also SSE or Streamable HTTP on loopback."""

import argparse

try:
    from mcp.server.mcpserver import MCPServer
    from mcp.server.mcpserver.exceptions import ToolError
except ImportError:  # SDK 1 has the same classes under other names
    from mcp.server.fastmcp import FastMCP as MCPServer
    from mcp.server.fastmcp.exceptions import ToolError

server = MCPServer("calculator", log_level="WARNING")


def tidy(number: float) -> int | float:
    return int(number) if number.is_integer() else number


@server.tool()
def add(a: float, b: float) -> int | float:
    """Add two numbers."""
    return tidy(a + b)


@server.tool()
def subtract(a: float, b: float) -> int | float:
    """Subtract b from a."""
    return tidy(a - b)


@server.tool()
def multiply(a: float, b: float) -> int | float:
    """Multiply two numbers."""
    return tidy(a * b)


@server.tool()
def divide(a: float, b: float) -> int | float:
    """Divide a by b."""
    if b == 0:
        raise ToolError("cannot divide by zero")  # SDK 2 keeps the text of any other exception from the client
    return tidy(a / b)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--transport", choices=["stdio", "sse", "http"], default="stdio")
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()
    if options.transport == "stdio":
        server.run()
    else:
        import uvicorn

        app = server.sse_app() if options.transport == "sse" else server.streamable_http_app()
        uvicorn.run(app, host="127.0.0.1", port=options.port, log_level="warning")
