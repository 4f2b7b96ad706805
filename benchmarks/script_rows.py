"""The time and memory of a script that sums rows from the real SQLite server into a workbook. It needs Linux."""

import contextlib
import json
import resource
import sqlite3
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import psutil

from crewai_mcp_toolbox import MCPClient

SCRIPT = """
import json
text = await db_read_query(query="SELECT * FROM sales")
totals = {}
for row in json.loads(text.replace("'", '"')):
    totals[row["region"]] = totals.get(row["region"], 0) + row["cents"]
await excel_create_workbook(path="report.xlsx", sheets=["Totals"])
await excel_write_range(path="report.xlsx", sheet="Totals", at="A1", rows=list(totals.items()))
[len(text), sum(totals.values())]
"""


def sandbox_memory() -> int:
    """The peak so far, in bytes."""
    [sandbox] = [child for child in psutil.Process().children() if child.name() == "monty"]
    return int(Path(f"/proc/{sandbox.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def measure(count: int) -> str:
    """In a fresh process, since peak memory is never reset."""
    rows = ((n, f"region-{n % 4}", f"customer-{n % 997}", n % 10_000) for n in range(count))
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.closing(sqlite3.connect(path := Path(folder, "sales.db"))) as database, database:
            database.execute("CREATE TABLE sales (id INTEGER, region TEXT, customer TEXT, cents INTEGER)")
            database.executemany("INSERT INTO sales VALUES (?, ?, ?, ?)", rows)
        servers = {
            "db": {"command": "uvx", "args": ["--with", "mcp<2", "mcp-server-sqlite", "--db-path", path]},
            "excel": {"command": "uvx", "args": ["excel-mcp-server==2.2.2", "stdio", "--allow-dir", folder]},
        }
        peaks = []
        note_peak = [lambda call, proceed: peaks.append(sandbox_memory()) or proceed(call)]
        with MCPClient(servers=servers, middleware=note_peak, config={"worker_startup_timeout": 300}) as client:
            view = client.scriptable()
            memory, cpu, began = psutil.Process().memory_info().rss, time.process_time(), time.perf_counter()
            size, total = json.loads(view.call_tool("run_mcp_script", {"code": SCRIPT}).text)
            seconds, cpu = time.perf_counter() - began, time.process_time() - cpu
            host, sandbox = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    assert total == sum(n % 10_000 for n in range(count))
    cells = [f"{count:,}", f"{size / 1e6:.1f} MB", f"{seconds:.2f} s", f"{cpu:.2f} s"]
    cells += [f"{sandbox.ru_utime + sandbox.ru_stime:.2f} s", f"{(host.ru_maxrss * 1024 - memory) / 1e6:.0f} MB"]
    return f"| {' | '.join(cells)} | {max(peaks) / 1e6:.0f} MB |"


if __name__ == "__main__":
    print("| Rows | Text | Time | Our CPU | The sandbox's CPU | Our added memory | The sandbox's memory |")
    print("|---" * 7 + "|")
    for count in map(int, sys.argv[1:] or (20_000, 100_000, 200_000)):
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            print(pool.submit(measure, count).result(), flush=True)
