"""Seconds from ``import`` to a first result, in a new process, on a server that boots in one second."""

import statistics
import subprocess
import sys
from pathlib import Path

RUNS = 7
PROGRAM = """
import sys, time
began = time.perf_counter()
from crewai_mcp_toolbox import MCPClient
imported = time.perf_counter()
with MCPClient(sys.executable, ["-S", sys.argv[1], "--boot", "1"]) as client:
    assert client.call_tool("add", {"a": 1, "b": 2}).text == "3"
    print(imported - began, time.perf_counter() - began)
"""

argv = [sys.executable, "-c", PROGRAM, str(Path(__file__).with_name("minimal_server.py"))]
runs = [list(map(float, subprocess.check_output(argv).split())) for _ in range(RUNS)]
for title, times in zip(("The import", "To a first result"), zip(*runs, strict=True), strict=True):
    print(f"{title}: {statistics.median(times):.2f} s (from {min(times):.2f} to {max(times):.2f} in {RUNS} runs)")
