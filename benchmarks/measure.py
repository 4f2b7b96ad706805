"""One round of measurements for one client. Usage: measure.py CLIENT SERVER_PYTHON; the last line is JSON."""

import contextlib
import json
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import clients

HERE = Path(__file__).parent
CLIENT, PYTHON = sys.argv[1:]
SERVERS = {"minimal": [PYTHON, "-S", str(HERE / "minimal_server.py")], "sdk": [PYTHON, str(HERE / "sdk_server.py")]}
GROWTH = CLIENT in ("toolbox", "floor")  # the floor shows how much of the growth is the server's
connect = getattr(clients, CLIENT)


def timed(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def median(call: Callable[[], object], expected: str, seconds: float = 1.0) -> float:
    assert call() == expected  # a warm-up, and proof that it is no error that we time
    times, until = [], time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < until:
        times.append(timed(call))
    return statistics.median(times)


def seconds_per_call_from_threads(call: Callable[[], object]) -> float:
    def work(_: int) -> int:
        count = 0
        while time.perf_counter() < began + 1.5:
            assert call() == "3"
            count += 1
        return count

    with ThreadPoolExecutor(16) as pool:
        began = time.perf_counter()
        return 1 / sum(pool.map(work, range(16))) * (time.perf_counter() - began)


def opening(count: int) -> float:
    with contextlib.ExitStack() as stack:
        began = time.perf_counter()
        assert len(stack.enter_context(connect([*SERVERS["minimal"], "--tools", str(count)]))) == count
        return time.perf_counter() - began


results = {}
for server, argv in SERVERS.items():
    with connect(argv) as tools:
        add = partial(tools["add"], a=1, b=2)
        results[f"small/{server}"] = median(add, "3")
        results[f"typed/{server}"] = median(partial(tools["typed"], a=1, b=2), "3")
        results[f"threads/{server}"] = seconds_per_call_from_threads(add)
        for megabytes in (8, 80) if GROWTH and server == "minimal" else (8,):
            size = megabytes * 10**6
            results[f"{megabytes}mb/{server}"] = median(partial(tools["big"], size=size), "x" * size)
for count in (200, 2000) if GROWTH else (200,):
    results[f"open{count}/minimal"] = statistics.median(opening(count) for _ in range(3))
print("\n" + json.dumps(results))
