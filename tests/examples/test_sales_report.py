"""The example in which a script takes rows from the real SQLite server to the real Excel server."""

import json
import os

import pytest

from support import EXAMPLES, need, need_module, run_python

SCRIPT = """
import json
text = await db_read_query(query="SELECT * FROM sales")
totals = {}
for row in json.loads(text.replace("'", '"')):
    totals[row["region"]] = totals.get(row["region"], 0) + row["cents"]
await excel_create_workbook(path="report.xlsx", sheets=["Totals"])
await excel_write_range(path="report.xlsx", sheet="Totals", at="A1", rows=list(totals.items()))
totals
"""


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_script_sums_rows_that_the_model_never_reads(llm, tmp_path):
    need("uvx")
    openpyxl = need_module("openpyxl")
    llm.steps = [[("run_mcp_script", {"code": SCRIPT})]]
    run_python(EXAMPLES / "sales_report.py", tmp_path, env={**os.environ, **llm.env})
    regions = enumerate(["north", "south", "east", "west"])
    totals = {region: sum(n * 37 % 10_000 for n in range(first, 20_000, 4)) for first, region in regions}
    assert dict(openpyxl.load_workbook(tmp_path / "report.xlsx")["Totals"].values) == totals
    assert json.loads(llm.results()[0]) == totals
    assert len(SCRIPT) < 1000 and max(len(json.dumps(request)) for request in llm.requests) < 30_000
