"""What the tests of the sandbox share."""

import json
import sys

from crewai_mcp_toolbox import MCPClient
from support import SERVERS, need

PROBE = SERVERS / "probe.py"


def probe(sandbox=True, **options):
    need("bwrap")
    return MCPClient(sys.executable, ["-S", PROBE], name="probe", sandbox=sandbox, **options)


def ask(client, code):
    """The expression's value in the server, or None if the system refused it."""
    value = json.loads(client.call_tool("evaluate", {"code": code}).text)
    return None if isinstance(value, dict) and "refused" in value else value


def reads(client, path):
    return ask(client, f"Path({str(path)!r}).read_text()")


def writes(client, path):
    return ask(client, f"Path({str(path)!r}).write_text('changed')") is not None
