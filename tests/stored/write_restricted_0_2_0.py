"""Wrote 0.2.0/restricted.pickle, with that version installed. It has each kind of restriction, and a layered env."""

import json
import pickle
import tempfile
from pathlib import Path

from crewai.mcp import MCPServerStdio
from crewai.mcp.filters import create_static_tool_filter

from crewai_mcp_toolbox import MCPClient

entry = {"type": "local", "command": ["run"], "enabledTools": ["read", "search", "write"], "disabledTools": ["write"]}
with tempfile.TemporaryDirectory() as folder:
    file = Path(folder, "opencode.json")
    file.write_text(json.dumps({"mcp": {"a": entry}, "tools": {"a_*": False, "a_rea?": True, "a_write": True}}))
    from_file = MCPClient.from_file(file, cwd="/project")
static = MCPServerStdio(command="run", tool_filter=create_static_tool_filter(["read", "write"], ["write"]))
layered = MCPClient(servers={"a": {"command": "run", "env": dict}}, env={"SHARED": "1"})
stored = {"file": from_file, "filter": MCPClient(static), "layered": layered}
(Path(__file__).parent / "0.2.0" / "restricted.pickle").write_bytes(pickle.dumps(stored))
