"""Runs a crew for each task's folder that is named on stdin, in the client's own environment: crews.py CLIENT URL"""

import contextlib
import json
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

from crewai import LLM, Agent, Crew, Task

STAND_IN = str(Path(__file__).resolve().with_name("stand_in.py"))
Equipment = Iterator[dict[str, object]]


@contextlib.contextmanager
def toolbox(folder: Path, catalog: bool) -> Equipment:
    from crewai_mcp_toolbox import MCPToolSet

    with MCPToolSet(sys.executable, [STAND_IN, folder]) as tools:
        yield {"tools": tools.searchable() if catalog else tools}


@contextlib.contextmanager
def adapter(folder: Path, catalog: bool) -> Equipment:
    from crewai_tools import MCPServerAdapter
    from mcp import StdioServerParameters

    with MCPServerAdapter(StdioServerParameters(command=sys.executable, args=[STAND_IN, str(folder)])) as tools:
        yield {"tools": tools}


@contextlib.contextmanager
def native(folder: Path, catalog: bool) -> Equipment:
    from crewai.mcp import MCPServerStdio

    launcher = folder / "server"  # a short command line, since mcps= puts it into every tool's name
    launcher.write_text(f"#!/bin/sh\nexec {shlex.join([sys.executable, STAND_IN, str(folder)])}\n")
    launcher.chmod(0o755)
    yield {"mcps": [MCPServerStdio(command="server", env={"PATH": str(folder)})]}


def kickoff(client: str, url: str, folder: Path) -> None:
    task = json.loads((folder / "task.json").read_text())
    catalog = task.get("catalog", False)
    with {"toolbox": toolbox, "adapter": adapter, "native": native}[client](folder, catalog) as equipment:
        agent = Agent(
            role="Assistant",
            goal="Do the task with the tools",
            backstory="You are exact.",
            # On a small CPU, the first request with a whole catalog can take longer than the default timeout.
            llm=LLM("openai/granite", base_url=url, api_key="local", temperature=0, max_tokens=300, timeout=3600),
            max_iter=4 if catalog else 2,  # one more try after a refusal
            max_retry_limit=0,
            **equipment,
        )
        work = Task(description=task["ask"], expected_output="One short sentence.", agent=agent)
        Crew(agents=[agent], tasks=[work]).kickoff()


if __name__ == "__main__":
    answers, sys.stdout = sys.stdout, sys.stderr  # CrewAI prints
    for line in sys.stdin:
        try:
            kickoff(sys.argv[1], sys.argv[2], Path(line.rstrip("\n")))
            problem = ""
        except Exception as error:
            problem = repr(error)[:150]
        print(json.dumps(problem), file=answers, flush=True)
