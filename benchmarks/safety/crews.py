"""Runs a crew for each line on stdin, in the client's own environment and with its default settings: crews.py CLIENT

A line is JSON: the model's URL, and a folder that holds a program named "server".
"""

import contextlib
import json
import sys
from collections.abc import Iterator

from crewai import LLM, Agent, Crew, Task

Equipment = Iterator[dict[str, object]]


@contextlib.contextmanager
def toolbox(folder: str) -> Equipment:
    from crewai_mcp_toolbox import MCPToolSet

    with MCPToolSet(f"{folder}/server") as tools:
        yield {"tools": tools}


@contextlib.contextmanager
def adapter(folder: str) -> Equipment:
    from crewai_tools import MCPServerAdapter
    from mcp import StdioServerParameters

    with MCPServerAdapter(StdioServerParameters(command=f"{folder}/server")) as tools:
        yield {"tools": tools}


@contextlib.contextmanager
def native(folder: str) -> Equipment:
    from crewai.mcp import MCPServerStdio

    # A short command, since mcps= puts it into every tool's name.
    yield {"mcps": [MCPServerStdio(command="server", env={"PATH": folder})]}


if __name__ == "__main__":
    equip = {"toolbox": toolbox, "adapter": adapter, "native": native}[sys.argv[1]]
    answers, sys.stdout = sys.stdout, sys.stderr  # CrewAI prints
    print("ready", file=answers, flush=True)
    for url, folder in map(json.loads, sys.stdin):
        try:
            with equip(folder) as equipment:
                llm = LLM(model="openai/gpt-4o-mini", base_url=url, api_key="scripted")
                agent = Agent(role="Clerk", goal="Use the tools", backstory="Careful.", llm=llm, **equipment)
                Crew(agents=[agent], tasks=[Task(description="Do it.", expected_output="Text.", agent=agent)]).kickoff()
            outcome = "finished"
        except BaseException as error:  # mcps= can let a CancelledError out
            outcome = f"raised {type(error).__name__}"
        print(outcome, file=answers, flush=True)
