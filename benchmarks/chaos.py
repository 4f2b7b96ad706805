"""Calls from many threads amid seeded kills, freezes and timeouts. Exits with 1 if any guarantee breaks."""

import argparse
import collections
import contextlib
import faulthandler
import gc
import random
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

from crewai_mcp_toolbox import (
    MCPClient,
    MCPConnectionError,
    MCPProcessError,
    MCPTimeoutError,
    ServerRespawned,
    ServerStarted,
)

SERVER = ["-S", str(Path(__file__).with_name("minimal_server.py"))]
CONFIG = {"max_respawns": 10**6, "per_call_timeout": 0.5, "health_check_interval": 0.1, "health_check_timeout": 0.2}
THREADS = 32
HANG = 40  # seconds; no call may take this long, whatever happens to the server
HOST = psutil.Process()


def usage() -> tuple[int, int, float]:
    """Threads, descriptors and megabytes."""
    gc.collect()
    descriptors = []
    for _ in range(5):  # the least of a few, since a health check opens files for a moment
        descriptors.append(HOST.num_fds())
        time.sleep(0.013)
    return threading.active_count(), min(descriptors), round(HOST.memory_info().rss / 1e6, 1)


def flat(before: tuple[int, int, float], after: tuple[int, int, float]) -> bool:
    return after[0] <= before[0] and after[1] <= before[1] and after[2] <= before[2] + 10


def storm(calls: int, seed: int, journal: Path) -> dict[str, bool]:
    counts: collections.Counter[str] = collections.Counter()
    fates = bytearray(calls)  # allocated up front, so that our own book-keeping does not grow
    answered, wrong, unsent, failed = 1, 2, 3, 4
    servers: list[psutil.Process] = []
    slowest = [0.0] * THREADS

    def note_server(event: object) -> None:
        if isinstance(event, ServerStarted | ServerRespawned):
            with contextlib.suppress(psutil.Error):
                servers.append(psutil.Process(event.pid))

    def work(index: int, numbers: range) -> None:
        chance = random.Random(f"{seed}/{numbers.start}/{index}")
        for n in numbers[index::THREADS]:
            began = time.monotonic()
            try:
                timeout = chance.uniform(0.0005, 0.01) if chance.random() < 0.01 else None
                fates[n] = (
                    answered if client.call_tool("add", {"a": n, "b": 0}, timeout=timeout).text == str(n) else wrong
                )
            except (MCPConnectionError, MCPProcessError, MCPTimeoutError) as error:
                fates[n] = failed if getattr(error, "sent", "Nothing was sent" not in str(error)) else unsent
            slowest[index] = max(slowest[index], time.monotonic() - began)

    def phase(numbers: range) -> tuple[int, int, float]:
        chance = random.Random(f"{seed}/{numbers.start}")
        threads = [threading.Thread(target=work, args=(index, numbers)) for index in range(THREADS)]
        for thread in threads:
            thread.start()
        while any(thread.is_alive() for thread in threads):
            time.sleep(chance.uniform(0.05, 0.6))
            fault = signal.SIGSTOP if chance.random() < 0.15 else signal.SIGKILL
            with contextlib.suppress(psutil.Error):
                victim = servers[-1]
                victim.send_signal(fault)
                counts[fault.name] += 1
                while victim.is_running():  # a frozen one is left for the health check to find
                    time.sleep(0.02)
        client.restart()
        time.sleep(1)  # the callback thread lingers
        return usage()

    with MCPClient(sys.executable, [*SERVER, "--journal", journal], config=CONFIG, on_event=note_server) as client:
        quarter = calls // 4
        samples = [
            phase(range(start, start + quarter if start < 3 * quarter else calls))
            for start in range(0, 4 * quarter, quarter)
        ]
    ran = collections.Counter(map(int, journal.read_text().split()))
    print(
        f"{calls} calls, {fates.count(answered)} answered; {dict(counts)}; "
        f"{len(servers)} servers; slowest {max(slowest):.1f} s"
    )
    print(f"threads, descriptors and MB after each quarter: {samples}")
    return {
        "every call ended, none hung": not fates.count(0) and max(slowest) < HANG,
        "faults struck, and most calls were answered": fates.count(failed) > 0 and fates.count(answered) > calls / 2,
        "no reply went to the wrong caller": not fates.count(wrong),
        "no call ran twice": max(ran.values()) == 1,
        "no call that was reported unsent ran": not any(fates[n] == unsent for n in ran),
        "no orphan": not any(server.is_running() for server in servers) and not HOST.children(recursive=True),
        "threads, descriptors and memory stayed flat": flat(samples[0], samples[-1]),
    }


def cycles(count: int) -> dict[str, bool]:
    samples = []
    for rounds in (10, count):
        for _ in range(rounds):
            with MCPClient(sys.executable, SERVER) as client:
                assert client.call_tool("add", {"a": 1, "b": 2}).text == "3"
        samples.append(usage())
    print(f"threads, descriptors and MB before and after {count} open/close cycles: {samples}")
    return {"opening and closing leaks nothing": flat(*samples) and not HOST.children(recursive=True)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=200_000)
    parser.add_argument("--cycles", type=int, default=500)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    faulthandler.dump_traceback_later(120 + options.calls / 200 + options.cycles, exit=True)  # a true hang
    with tempfile.TemporaryDirectory() as folder:
        checks = {**storm(options.calls, options.seed, Path(folder) / "journal"), **cycles(options.cycles)}
    for check, holds in checks.items():
        print("ok    " if holds else "FAILED", check)
    sys.exit(not all(checks.values()))
