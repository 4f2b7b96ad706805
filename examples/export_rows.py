"""A crew copies 20,000 rows from a database into a file by reference, and never retypes them.

It needs uv, Node, and the model's key (OPENAI_API_KEY by default).
"""

import argparse
import contextlib
import sqlite3
from pathlib import Path

from crewai import Agent, Crew, Task

from crewai_mcp_toolbox import MCPToolSet


def make_database(path: Path, count: int) -> None:
    rows = ((n, f"customer-{n % 997}", "Zürich" if n % 2 else "Oslo", n * 37 % 10_000) for n in range(count))
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute("CREATE TABLE sales (id INTEGER, customer TEXT, city TEXT, cents INTEGER)")
        database.executemany("INSERT INTO sales VALUES (?, ?, ?, ?)", rows)


def servers(folder: Path) -> dict[str, dict[str, object]]:
    return {
        "db": {"command": "uvx", "args": ["--with", "mcp<2", "mcp-server-sqlite", "--db-path", folder / "sales.db"]},
        "files": {"directory_path": folder},
    }


def main(folder: Path, model: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "sales.db").exists():
        make_database(folder / "sales.db", 20_000)
    with MCPToolSet(servers=servers(folder)) as tools:
        chosen = tools.select("db_read_query", "files_write_file")
        clerk = Agent(role="Clerk", goal="Export data", backstory="Exact.", llm=model, tools=chosen)
        task = Task(
            description=f"Read all rows of the table sales, and write the result to {folder / 'sales.txt'}.",
            expected_output="The file's path.",
            agent=clerk,
        )
        print(Crew(agents=[clerk], tasks=[task]).kickoff())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("data"))
    parser.add_argument("--model", default="gpt-4o-mini")
    options = parser.parse_args()
    main(options.folder.resolve(), options.model)
