"""A crew sums 20,000 rows of a database into a spreadsheet with one script, and never reads the rows.

It needs the extra [scripts], uv, and the model's key (OPENAI_API_KEY by default).
"""

import argparse
import contextlib
import sqlite3
from pathlib import Path

from crewai import Agent, Crew, Task

from crewai_mcp_toolbox import MCPToolSet

REGIONS = ("north", "south", "east", "west")


def make_database(path: Path, count: int) -> None:
    rows = ((n, REGIONS[n % 4], f"customer-{n % 997}", n * 37 % 10_000) for n in range(count))
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute("CREATE TABLE sales (id INTEGER, region TEXT, customer TEXT, cents INTEGER)")
        database.executemany("INSERT INTO sales VALUES (?, ?, ?, ?)", rows)


def servers(folder: Path) -> dict[str, dict[str, object]]:
    return {
        "db": {"command": "uvx", "args": ["--with", "mcp<2", "mcp-server-sqlite", "--db-path", folder / "sales.db"]},
        "excel": {"command": "uvx", "args": ["excel-mcp-server==2.2.2", "stdio", "--allow-dir", folder]},
    }


def main(folder: Path, model: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "sales.db").exists():
        make_database(folder / "sales.db", 20_000)
    with MCPToolSet(servers=servers(folder)) as tools:
        chosen = tools.select("db_read_query", "excel_create_workbook", "excel_write_range").scriptable()
        analyst = Agent(role="Analyst", goal="Report on sales", backstory="Exact.", llm=model, tools=chosen)
        task = Task(
            description="The table sales has the columns id, region, customer and cents. With one script, "
            "sum the cents of each region into the sheet Totals of a new workbook, report.xlsx.",
            expected_output="The totals.",
            agent=analyst,
        )
        print(Crew(agents=[analyst], tasks=[task]).kickoff())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("data"))
    parser.add_argument("--model", default="gpt-4o-mini")
    options = parser.parse_args()
    main(options.folder.resolve(), options.model)
