"""The processor time of a call amid 50,000 notifications, against that of parsing them. Exits with 1 past the limit."""

import json
import sys
import tempfile
import threading
import time
from pathlib import Path

from crewai_mcp_toolbox import MCPClient, ServerLog

COUNT, LIMIT = 50_000, 30
SERVER = Path(__file__).parents[1] / "tests" / "servers" / "faulty.py"
LINE = '{"jsonrpc": "2.0", "method": "notifications/message", "params": {"level": "info", "data": "hello"}}'
replied = threading.Event()


def stuck_until_the_reply(event: object) -> None:
    if isinstance(event, ServerLog):
        replied.wait()


began = time.process_time()
for _ in range(COUNT):
    json.loads(LINE)
parsing = time.process_time() - began

with tempfile.TemporaryDirectory() as folder:
    Path(folder, "plan.json").write_text("[{}]")
    with MCPClient(sys.executable, ["-S", str(SERVER), folder], on_event=stuck_until_the_reply) as client:
        began = time.process_time()
        try:
            client.call_tool("flood", {"count": COUNT})
            cost = time.process_time() - began
        finally:
            replied.set()

print(f"The flood costs {cost / parsing:.1f} times as much as parsing it. The limit is {LIMIT}.")
sys.exit(cost >= LIMIT * parsing)
