"""What the tests of the sandbox share."""

import functools
import json
import subprocess
import sys

import pytest

from crewai_mcp_toolbox import MCPClient
from support import SERVERS, need

PROBE = SERVERS / "probe.py"


@functools.cache
def why_not_here():
    """What bubblewrap says if this machine forbids it, as many containers do. None of our code has a part in this."""
    command = [need("bwrap"), "--unshare-all", "--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev", "true"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    return (done.stderr.strip() or f"exit code {done.returncode}") if done.returncode else None


def need_sandbox():
    """CI can install bubblewrap, but cannot make the kernel allow it. So this skips even with CI=true."""
    if reason := why_not_here():
        pytest.skip(f"bubblewrap cannot work on this machine: {reason}")


def probe(sandbox=True, **options):
    if sandbox:
        need_sandbox()
    return MCPClient(sys.executable, ["-S", PROBE], name="probe", sandbox=sandbox, **options)


def ask(client, code):
    """The expression's value in the server, or None if the system refused it."""
    value = json.loads(client.call_tool("evaluate", {"code": code}).text)
    return None if isinstance(value, dict) and "refused" in value else value


def reads(client, path):
    return ask(client, f"Path({str(path)!r}).read_text()")


def writes(client, path):
    return ask(client, f"Path({str(path)!r}).write_text('changed')") is not None
