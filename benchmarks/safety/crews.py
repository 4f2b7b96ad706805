"""Runs a crew for each line on stdin, in the client's own environment and with its default settings: crews.py CLIENT

A line is JSON: the model's URL, and a folder that holds a program named "server". Each crew runs in a
fork of its own, so that no trial can damage another, and writes how it ended to the file "outcome" in that folder.
"""

import contextlib
import importlib
import json
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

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


def kickoff(client: str, url: str, folder: str) -> str:
    try:
        with {"toolbox": toolbox, "adapter": adapter, "native": native}[client](folder) as equipment:
            llm = LLM(model="openai/gpt-4o-mini", base_url=url, api_key="scripted")
            agent = Agent(role="Clerk", goal="Use the tools", backstory="Careful.", llm=llm, **equipment)
            Crew(agents=[agent], tasks=[Task(description="Do it.", expected_output="Text.", agent=agent)]).kickoff()
    except BaseException as error:  # a CancelledError too
        return f"raised {type(error).__name__}"
    return "finished"


if __name__ == "__main__":
    client = sys.argv[1]
    for module in ["mcp", "crewai.llms.providers.openai.completion", *(["crewai_tools"] * (client == "adapter"))]:
        importlib.import_module(module)  # once, and not in each fork
    answers, sys.stdout = sys.stdout, sys.stderr  # CrewAI prints
    for url, folder in map(json.loads, sys.stdin):
        if pid := os.fork():
            print(pid, file=answers, flush=True)
            continue
        try:
            Path(folder, "outcome").write_text(kickoff(client, url, folder))
            signal.pause()  # the program goes on, so that a server which was not stopped is seen
        finally:
            os._exit(0)
