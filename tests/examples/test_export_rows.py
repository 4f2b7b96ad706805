"""The example in which rows go from the real SQLite server to the real filesystem server by reference."""

import contextlib
import json
import os
import re
import sqlite3

import pytest

from support import EXAMPLES, need, run_python


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_rows_reach_the_file_byte_for_byte_and_the_model_writes_under_a_kilobyte(llm, tmp_path):
    need("uvx"), need("npx")
    written = [("db_read_query", {"query": "SELECT * FROM sales"})]

    def write(request):
        reference = re.search(r"mcp-result://\w+", json.dumps(request["messages"]))[0]
        written.append(("files_write_file", {"path": str(tmp_path / "sales.txt"), "content": reference}))
        return written[-1:]

    llm.steps = [written[:1], write]
    run_python(EXAMPLES / "export_rows.py", tmp_path, env={**os.environ, **llm.env})
    with contextlib.closing(sqlite3.connect(tmp_path / "sales.db")) as database:
        database.row_factory = sqlite3.Row
        rows = [dict(row) for row in database.execute("SELECT * FROM sales")]
    assert len(rows) == 20_000 and (tmp_path / "sales.txt").read_bytes() == str(rows).encode()
    assert len(json.dumps(written)) < 1000 and max(len(json.dumps(request)) for request in llm.requests) < 60_000
