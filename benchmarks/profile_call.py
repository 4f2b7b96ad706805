"""Where the worker thread's time goes in a small call with an output schema, by cProfile. Needs Python 3.10 or 3.11."""

import collections
import cProfile
import pstats
import sys
import threading
from pathlib import Path

from crewai_mcp_toolbox import MCPToolSet

OWNERS = {
    "epoll": "waiting for the server or the caller",
    "/crewai_mcp_toolbox/": "the toolbox",
    **dict.fromkeys(
        ["/mcp/", "/anyio/", "/sniffio/", "pydantic", "contextlib"], "ClientSession, with anyio and Pydantic"
    ),
    **dict.fromkeys(["asyncio", "selectors", "contextvars"], "asyncio"),
    **dict.fromkeys(["posix.", "socket", "_thread", "threading", "/futures/"], "system calls, and waking the caller"),
}

profile = cProfile.Profile()
with MCPToolSet(sys.executable, ["-S", Path(__file__).with_name("minimal_server.py")]) as tools:
    (worker,) = [thread for thread in threading.enumerate() if thread.name == "mcp-worker"]
    worker._loop.call_soon_threadsafe(profile.enable)
    typed = tools["typed"]
    for _ in range(10_000):
        assert typed.run(a=1, b=2) == "3"
    worker._loop.call_soon_threadsafe(profile.disable)

seconds: collections.Counter[str] = collections.Counter()
for (file, _, function), (_, _, own, _, _) in pstats.Stats(profile).stats.items():
    seconds[next((owner for mark, owner in OWNERS.items() if mark in file + function), "other built-ins")] += own
for owner, spent in seconds.most_common():
    print(f"{spent / seconds.total():4.0%}  {owner}")
