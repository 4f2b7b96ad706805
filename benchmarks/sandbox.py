"""How much longer a confined server takes to start. Usage: sandbox.py [ROUNDS]. Needs bubblewrap, npx and uvx."""

import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from crewai_mcp_toolbox import MCPClient

MINIMAL = {"command": sys.executable, "args": ["-S", str(Path(__file__).with_name("minimal_server.py"))]}
TARGET = 0.05  # seconds


def start(server: dict[str, Any], sandbox: object) -> float:
    """From the constructor to the list of tools."""
    began = time.perf_counter()
    with MCPClient(**server, sandbox=sandbox, config={"worker_startup_timeout": 300}) as client:
        assert client.list_tools()
        return time.perf_counter() - began


def main(rounds: int) -> None:
    print("| Server | Unconfined | Confined | Difference | Within 50 ms | Between the fastest starts |")
    print("|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as folder:
        rows = {
            "Minimal": (MINIMAL, True),
            "Minimal, with a network": (MINIMAL, {"network": True}),
            "Filesystem, by `npx`": ({"directory_path": folder}, True),
            "Git, by `uvx`": ({"command": "uvx mcp-server-git"}, True),
        }
        for name, (server, sandbox) in rows.items():
            count = rounds * 8 if server is MINIMAL else rounds
            _, *pairs = [(start(server, False), start(server, sandbox)) for _ in range(count + 1)]  # the first fetches
            least = min(second for _, second in pairs) - min(first for first, _ in pairs)  # on a busy machine too
            plain, confined = map(statistics.median, zip(*pairs, strict=True))
            more = statistics.median(second - first for first, second in pairs)
            cells = f"{plain * 1000:,.0f} ms | {confined * 1000:,.0f} ms | {more * 1000:+,.0f} ms"
            print(f"| {name} | {cells} | {'yes' if more <= TARGET else 'no'} | {least * 1000:+,.0f} ms |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 5)
