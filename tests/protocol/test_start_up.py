"""What a first server's launch waits for."""

import sys

import pytest

from support import run_python

PROGRAM = """
import sys
from crewai_mcp_toolbox import MCPClient
slow = {"mcp", "httpx", "aiohttp", "pydantic.main", "numpy", "crewai"}
sys.addaudithook(lambda event, _: event == "subprocess.Popen" and print(sorted(slow & set(sys.modules))))
with MCPClient(sys.argv[1], sys.argv[2:]) as client:
    print(client.call_tool("echo").text, "mcp" in sys.modules)
"""


@pytest.mark.slow
def test_the_slow_imports_come_after_the_launch(faulty):
    *at_launches, outcome = run_python("-c", PROGRAM, sys.executable, *faulty().args).stdout.splitlines()
    assert set(at_launches) == {"[]"} and outcome == "{} True"
