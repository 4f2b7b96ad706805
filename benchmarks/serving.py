"""What `crewai-mcp serve` costs beside FastMCP's proxy, and whether the guarantees hold behind it.

It exits with 1 if a call hangs, runs twice or gets another's reply, if the front grows, or if a write is lost. Times
are only reported.
"""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import os
import secrets
import socket
import statistics
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

import psutil

from crewai_mcp_toolbox import MCPClient, MCPConnectionError, MCPToolError
from evidence import Checks, Journal, new_journal, verdict
from run import install, versions

TOKEN = secrets.token_urlsafe()
BEARER = {"Authorization": f"Bearer {TOKEN}"}
MEMORY = {"command": "npx", "args": ["-y", "@modelcontextprotocol/server-memory"]}
PROXY = """
import json, sys
from fastmcp.server import create_proxy
how = {"transport": "http", "host": "127.0.0.1", "port": int(sys.argv[2])} if sys.argv[2:] else {}
create_proxy(json.load(open(sys.argv[1]))).run(show_banner=False, log_level="ERROR", **how)
"""
PROXY_ENV = {"FASTMCP_CHECK_FOR_UPDATES": "off"}


def config_file(journal: Journal, entry: dict[str, Any]) -> str:
    (path := journal.folder / f"{secrets.token_hex(4)}.json").write_text(json.dumps({"mcpServers": {"one": entry}}))
    return str(path)


def serve(config: str) -> list[str]:
    return [sys.executable, "-m", "crewai_mcp_toolbox", "--config", config, "serve"]


@contextlib.contextmanager
def listening(*argv: str) -> Iterator[tuple[psutil.Popen, str]]:
    """The process and its URL. A port is added to its arguments."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    env = {**os.environ, **PROXY_ENV, "CREWAI_MCP_TOKEN": TOKEN}
    with psutil.Popen([*argv, str(port)], env=env, stderr=subprocess.DEVNULL) as process:
        try:
            while not any(each.status == "LISTEN" for each in process.net_connections()):
                assert process.poll() is None, f"{argv} has exited"
                time.sleep(0.1)
            yield process, f"http://127.0.0.1:{port}/mcp"
        finally:
            process.terminate()


def speed(options: argparse.Namespace, journal: Journal) -> Checks:
    """Our client calls the same server through each, by turns. CPU is that of the process in the middle."""
    config, python = config_file(journal, journal.entry()), str(install("fastmcp"))
    ours, theirs = serve(config), [python, "-c", PROXY, config]
    with contextlib.ExitStack() as stack:
        clients = {"direct": MCPClient(**journal.entry())}
        clients["stdio, serve"] = MCPClient(ours[0], ours[1:])
        clients["stdio, FastMCP"] = MCPClient(theirs[0], theirs[1:], env=PROXY_ENV)
        middle = {name: psutil.Process(stack.enter_context(each).status()[0].pid) for name, each in clients.items()}
        for name, argv in (("HTTP, serve", [*ours, "--port"]), ("HTTP, FastMCP", theirs)):
            middle[name], url = stack.enter_context(listening(*argv))
            clients[name] = stack.enter_context(MCPClient(url, headers=BEARER))
        times, answers = {name: [] for name in clients}, set()
        for client in clients.values():
            client.call_many([("work", {"n": 1})] * 5)  # a warm-up
        before = {name: sum(each.cpu_times()[:2]) for name, each in middle.items()}
        for _, (name, client) in itertools.product(range(options.turns), clients.items()):
            began = time.perf_counter()
            answers.add(client.call_tool("work", {"n": 1}).text)
            times[name].append(time.perf_counter() - began)
        print(f"Ours: {versions(sys.executable)}. Theirs: {versions(python)}.")
        for name, seconds in times.items():
            cpu = (sum(middle[name].cpu_times()[:2]) - before[name]) / options.turns
            print(f"{name}: {statistics.median(seconds) * 1000:.2f} ms, {cpu * 1000:.2f} ms of CPU")
    return {"each call is answered": answers == {"1"}}


def chaos(options: argparse.Namespace, journal: Journal) -> Checks:
    """Every other kill comes in the middle of a call, and the rest at whatever moment."""
    numbers, outcomes, looks, longest = itertools.count(), {}, [], [0.0]
    kills = {count * options.calls // (options.kills + 1): count for count in range(1, options.kills + 1)}

    def call(client: MCPClient) -> None:
        while (n := next(numbers)) < options.calls:
            began, arguments = time.perf_counter(), {"n": n}
            if n in kills:
                looks.append((front.memory_info().rss / 1e6, front.num_fds()))
                arguments["die"] = kills[n] % 2 == 0
                if not arguments["die"]:
                    psutil.Process(journal.launches()[-1]).kill()
            try:
                outcomes[n] = "right" if client.call_tool("work", arguments).text == str(n) else "wrong"
            except MCPToolError as error:
                is_lost = isinstance(error, MCPConnectionError)
                outcomes[n] = ("may have run" if error.sent else "unsent") if is_lost else type(error).__name__
            longest[0] = max(longest[0], time.perf_counter() - began)

    config = config_file(journal, {**journal.entry(), "config": {"max_respawns": 2 * options.kills}})
    with listening(*serve(config), "--port") as (front, url), contextlib.ExitStack() as stack:
        clients = [stack.enter_context(MCPClient(url, headers=BEARER)) for _ in range(options.clients)]
        with ThreadPoolExecutor(options.clients) as threads:
            began = time.perf_counter()
            list(threads.map(call, clients))
        seconds, reconnections = time.perf_counter() - began, sum(each.status()[0].respawns for each in clients)
    ran, counts, size = Counter(journal.calls()), Counter(outcomes.values()), len(looks) // 4
    quarters = [looks[start : start + size] for start in range(0, 4 * size, size)]
    megabytes, descriptors = ([statistics.median(look[i] for look in each) for each in quarters] for i in (0, 1))
    print(f"{options.clients} clients, {len(looks)} kills, {seconds:.0f} s: {dict(counts)}; longest {longest[0]:.1f} s")
    print(f"The front's median in each quarter: {[round(each, 1) for each in megabytes]} MB, {descriptors} descriptors")
    return {
        "each call gets its own reply, or is told of the loss": set(counts) <= {"right", "may have run", "unsent"},
        "no call runs twice": max(ran.values()) == 1,
        "no call that is reported unsent has run": not any(ran[n] for n, how in outcomes.items() if how == "unsent"),
        "a kill costs only the calls in flight": options.calls - counts["right"] <= options.kills * options.clients,
        "the server is killed as often as planned": len(journal.launches()) == options.kills + 1,
        "no client has to reconnect": not reconnections,
        "memory is flat": megabytes[3] - megabytes[1] <= 10,
        # A client has a further connection while its health check or a call's last bytes are under way.
        "descriptors are flat": descriptors[3] - descriptors[1] <= options.clients / 2,
        "no process is left": not journal.survivors(),
    }


def write(entry: dict[str, Any], names: list[str], barrier: threading.Barrier) -> int:
    """The number of writes that the server said it had made."""
    with MCPClient(**entry) as client:
        barrier.wait(300)
        entities = [{"name": name, "entityType": "note", "observations": []} for name in names]
        return sum(each["name"] in client.call_tool("create_entities", {"entities": [each]}).text for each in entities)


def writes(options: argparse.Namespace, journal: Journal) -> Checks:
    """Four processes write 50 entities each to one file of the real server-memory."""

    def kept(how: str, entry: dict[str, Any]) -> int:
        shares = [[f"note-{worker}-{n}" for n in range(50)] for worker in range(4)]
        spawn = multiprocessing.get_context("spawn")
        with spawn.Manager() as manager, ProcessPoolExecutor(4, spawn) as processes:
            made = sum(processes.map(write, [entry] * 4, shares, [manager.Barrier(4)] * 4))
        with MCPClient(**entry) as client:
            count = len(client.call_tool("read_graph").structured["entities"])
        print(f"{how}: {made} writes succeeded, and {count} were kept")
        return count

    def memory(file: str) -> dict[str, Any]:
        return {**MEMORY, "env": {"MEMORY_FILE_PATH": str(journal.folder / file)}}

    with listening(*serve(config_file(journal, memory("shared"))), "--port") as (_, url):
        shared = kept("One server behind serve", {"url": url, "headers": BEARER})
    kept("A server in each process", memory("own"))
    return {"all 200 writes are kept behind serve": shared == 200}


ROWS = {row.__name__: row for row in (speed, chaos, writes)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS), help="the rows to run")
    parser.add_argument("--turns", type=int, default=500, help="timed calls for each way to the server")
    parser.add_argument("--clients", type=int, default=64, help="in the chaos run")
    parser.add_argument("--calls", type=int, default=100_000, help="of all those clients together")
    parser.add_argument("--kills", type=int, default=100, help="of the server behind the front; at least 4")
    arguments, checks = parser.parse_args(), {}
    for row_name in arguments.only:
        with new_journal() as row_journal:
            checks.update(ROWS[row_name](arguments, row_journal))
    sys.exit(verdict(checks))
