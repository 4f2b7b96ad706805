"""The time and memory of moving rows from the real SQLite server to a file by reference. See docs/large.md."""

import re
import resource
import runpy
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import psutil

from crewai_mcp_toolbox import MCPToolSet

EXAMPLE = Path(__file__).parent.parent / "examples" / "export_rows.py"


def measure(count: int) -> str:
    """In a fresh process, since peak memory is never reset. With ``page_chars``, ``run`` gives a handle."""
    example = runpy.run_path(str(EXAMPLE))
    with tempfile.TemporaryDirectory() as name:
        example["make_database"]((folder := Path(name)) / "sales.db", count)
        with MCPToolSet(servers=example["servers"](folder), config={"page_chars": 40_000}) as tools:
            memory, cpu, began = psutil.Process().memory_info().rss, time.process_time(), time.perf_counter()
            handle = re.search(r'handle="(\w+)"', tools["db_read_query"].run(query="SELECT id, cents FROM sales"))[1]
            said = tools["files_write_file"].run(path=str(folder / "out"), content=f"mcp-result://{handle}")
            seconds, cpu = time.perf_counter() - began, time.process_time() - cpu
            added = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - memory
        assert isinstance(said, str), said
        data = (folder / "out").read_bytes()
    assert data.count(b"'id'") == count
    return f"| {count:,} | {len(data) / 1e6:.1f} MB | {seconds:.2f} s | {cpu:.2f} s | {added / 1e6:.0f} MB |"


if __name__ == "__main__":
    print("| Rows | Text | Time | Our CPU | Our added memory |\n" + "|---" * 5 + "|")
    for count in map(int, sys.argv[1:] or (20_000, 100_000, 200_000)):
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            print(pool.submit(measure, count).result(), flush=True)
