"""What a long-running service relies on, judged by the servers' journals and the process table.

It prints a figure for each row, and exits with 1 if a call fails or runs twice, a secret crosses, or something leaks.
Times are only reported.
"""

import argparse
import contextlib
import itertools
import random
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil

from crewai_mcp_toolbox import MCPClient, MCPPool, MCPToolError
from crewai_mcp_toolbox.settings.lock_file import write_lock
from evidence import HOST, Checks, HTTPServer, Journal, new_journal, usage, verdict

THREADS = 16
MB = 10**6


def under_calls(
    what: str, journal: Journal, client: MCPClient, launches: int, act: Callable[[], object], pause: Callable[[], float]
) -> Checks:
    """Call from many threads, and ``act`` again and again, until the server has been launched that often again."""
    numbers, failures, done = itertools.count(), [], threading.Event()

    def call() -> None:
        while not done.wait(pause()):
            try:
                if (text := client.call_tool("work", {"n": (n := next(numbers))}).text) != str(n):
                    failures.append(text)
            except MCPToolError as error:
                failures.append(error)

    with client, ThreadPoolExecutor(THREADS) as threads:
        callers = [threads.submit(call) for _ in range(THREADS)]
        try:
            while len(journal.launches()) <= launches and not failures:
                act()
        finally:
            done.set()
        for caller in callers:
            caller.result()
        respawns = client.status()[0].respawns
    ran, made = journal.calls(), next(numbers)
    twice = len(ran) - len(set(ran))
    print(
        f"{len(journal.launches()) - 1} {what}: {made} calls, {len(failures)} failed, {twice} ran twice", *failures[:1]
    )
    return {
        f"{what} fail no call, and each runs once": not failures and sorted(ran) == list(range(made)),
        f"{what} cost no respawn, and leave no process": not respawns and not journal.survivors(),
    }


def restarts(options: argparse.Namespace, journal: Journal) -> Checks:
    client = MCPClient(**journal.entry())
    return under_calls("rolling restarts", journal, client, options.restarts, partial(client.restart, drain=30), float)


def idle(options: argparse.Namespace, journal: Journal) -> Checks:
    """Calls come about as far apart as the idle timeout is long, so that stops race with them."""
    client, pause = MCPClient(**journal.entry(), config={"idle_timeout": 0.005}), partial(random.uniform, 0, 0.08)
    return under_calls("idle stops", journal, client, options.restarts, partial(time.sleep, 0.01), pause)


def lazy(options: argparse.Namespace, journal: Journal) -> Checks:
    servers = {f"s{n}": journal.entry("--boot", str(options.boot)) for n in range(options.servers)}
    lock, began = journal.folder / "mcp.lock.json", time.perf_counter()
    with MCPClient(servers=servers) as client:
        eager, gateway = time.perf_counter() - began, client.__gateway__()
        write_lock(lock, gateway.block(gateway.record_lock))
    times, started = [], []
    for _ in range(15):
        began = time.perf_counter()
        with MCPClient(servers=servers, lock=lock, lazy=True) as client:
            listed = client.list_tools()
            times.append((time.perf_counter() - began) * 1000)
            started += HOST.children(recursive=True)
    with client:
        answer, running = client.call_tool(listed[-1].name, {"n": 1}).text, len(journal.survivors())
    print(
        f"Opening {len(servers)} servers that boot in {options.boot:g} s, and listing their tools: {eager:.2f} s; "
        f"lazily, {statistics.median(times):.1f} ms (slowest {max(times):.1f}), {len(started)} processes"
    )
    return {
        "a lazy opening lists every tool with no process": len(listed) == len(servers) and not started,
        "a call starts its own server alone": (answer, running, len(journal.launches())) == ("1", 1, len(servers) + 1),
    }


def tenants(options: argparse.Namespace, journal: Journal) -> Checks:
    """Each tenant comes once, and brings back one of the last few, who may or may not have been closed."""

    def factory(tenant: int) -> MCPClient:
        if http:
            return MCPClient(http.url, headers={"x-secret": f"-secret-{tenant}"})
        return MCPClient(**journal.entry(), env={"SECRET": f"-secret-{tenant}"})

    def crossed(tenant: int) -> int:
        wrong = 0
        for key in (tenant, random.randint(max(0, tenant - 2 * size), tenant)):
            with pool.lease(key) as client:
                wrong += client.call_tool("work", {"n": key}).text != f"{key}-secret-{key}"
        return wrong

    count, size, began = options.tenants, options.pool, time.monotonic()
    samples, processes, wrong = [], [], 0
    with contextlib.ExitStack() as stack:
        http = options.http and stack.enter_context(contextlib.closing(HTTPServer(journal)))
        pool = stack.enter_context(MCPPool(factory, max_size=size))
        for start, end in itertools.pairwise(count * quarter // 4 for quarter in range(5)):
            with ThreadPoolExecutor(min(size, 8)) as threads:
                for batch in range(start, end, 250):  # in batches, or our own futures would be what grows
                    wrong += sum(threads.map(crossed, range(batch, min(batch + 250, end))))
            samples.append(usage())
            processes.append(len(journal.survivors()))
            print(f"{end} tenants: {samples[-1]}", file=sys.stderr)
    print(
        f"{count} tenants through a pool of {size} in {time.monotonic() - began:.0f} s: {wrong} secrets crossed, "
        f"{len(journal.launches())} launches. "
        f"After each quarter, processes {processes}, threads/descriptors/MB {samples}"
    )
    return {
        "no secret crosses, and each call runs once": not wrong and len(journal.calls()) == 2 * count,
        "the pool keeps its size, and leaves no process": max(processes) <= size and not journal.survivors(),
        "threads, descriptors and memory stay flat": samples[-1].is_flat_since(samples[0]),
    }


def leak(options: argparse.Namespace, journal: Journal) -> Checks:
    """One call after another, with no pause, until one fails."""
    config = {"max_memory_bytes": options.ceiling * MB, "max_respawns": options.budget}
    most_calls, peak, failure, answered = 20 * (options.budget + 1) * options.ceiling // 10, 0, None, 0
    with MCPClient(**journal.entry(), config=config) as client:
        try:
            while answered < most_calls and peak < 10 * options.ceiling * MB:
                client.call_tool("work", {"n": answered, "leak": 10 * MB})
                answered += 1
                with contextlib.suppress(psutil.Error):
                    peak = max(peak, psutil.Process(journal.launches()[-1]).memory_info().rss)
        except MCPToolError as error:
            failure = error
    replaced = len(journal.launches()) - 1
    print(
        f"A leak of 10 MB a call under a ceiling of {options.ceiling} MB and a budget of {options.budget}: "
        f"{answered} calls and {replaced} replacements before a failure; the largest process had {peak // MB} MB"
    )
    return {
        "no call fails while the budget lasts": replaced == options.budget and "budget is spent" in str(failure),
        "each ran once, and no process is left": journal.calls() == list(range(answered)) and not journal.survivors(),
    }


def layers(options: argparse.Namespace, journal: Journal) -> Checks:
    """The two kinds take turns, so that a change in the machine's load meets both."""

    def times(call: Callable[[], object]) -> Iterator[float]:
        for _ in range(100):
            began = time.perf_counter()
            call()
            yield (time.perf_counter() - began) * 1e6

    with MCPClient(**journal.entry()) as client:
        passing = [lambda call, proceed: proceed(call)]
        view = client.select("work", tailor={"work": {"pin": {"n": 2}}}, middleware=passing)
        calls = partial(client.call_tool, "work", {"n": 1, "leak": 0}), partial(view.call_tool, "work", {"leak": 0})
        turns = [[statistics.median(times(call)) for call in calls] for _ in range(options.turns)]
    plain, layered = map(statistics.median, zip(*turns, strict=True))
    ratio = statistics.median(second / first for first, second in turns)
    print(f"A plain call: {plain:.0f} µs. With a view, a pin and a middleware: {layered:.0f} µs, {ratio:.2f} times")
    return {"the pin is sent with each call": journal.calls() == ([1] * 100 + [2] * 100) * options.turns}


ROWS = {row.__name__: row for row in (restarts, idle, lazy, tenants, leak, layers)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS), help="the rows to run")
    parser.add_argument("--restarts", type=int, default=100, help="rolling restarts, and idle stops")
    parser.add_argument("--servers", type=int, default=20, help="to open lazily")
    parser.add_argument("--boot", type=float, default=1, help="seconds that each of those takes to start")
    parser.add_argument("--tenants", type=int, default=1000, help="at least four times the pool")
    parser.add_argument("--pool", type=int, default=50, help="its max_size")
    parser.add_argument("--http", action="store_true", help="tenants have a session each, and no process")
    parser.add_argument("--ceiling", type=int, default=100, help="MB for the server that leaks")
    parser.add_argument("--budget", type=int, default=20, help="its max_respawns")
    parser.add_argument("--turns", type=int, default=100, help="of 100 plain and 100 layered calls")
    arguments, checks = parser.parse_args(), {}
    for name in arguments.only:
        with new_journal() as row_journal:
            checks.update(ROWS[name](arguments, row_journal))
    sys.exit(verdict(checks))
