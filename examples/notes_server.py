"""A small MCP server with state: it keeps notes in the file that NOTES_FILE names."""

import os
from pathlib import Path

try:
    from mcp.server.mcpserver import MCPServer
except ImportError:  # SDK 1 has the same class under another name
    from mcp.server.fastmcp import FastMCP as MCPServer

server = MCPServer("notes", log_level="WARNING")
NOTES = Path(os.environ["NOTES_FILE"])


@server.tool()
def remember(note: str) -> str:
    """Keep a note."""
    NOTES.parent.mkdir(parents=True, exist_ok=True)
    with NOTES.open("a", encoding="utf-8") as file:
        file.write(note + "\n")
    return "Kept."


@server.tool()
def recall() -> str:
    """All the notes."""
    return NOTES.read_text(encoding="utf-8") if NOTES.exists() else "There are none."


if __name__ == "__main__":
    server.run()
