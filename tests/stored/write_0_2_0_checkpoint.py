"""Wrote 0.2.0/checkpoint.json. It runs only with that release's code (commit bf104a2), from the project's root."""

import shutil
import tempfile
from pathlib import Path

from crewai import Agent, Crew, Task
from crewai.state.runtime import RuntimeState

from crewai_mcp_toolbox import MCPAgent, MCPToolSet

ENTRY = {"command": "python", "args": ["examples/calculator_server.py"], "env": {"API_KEY": "the-first-key"}}
WHO = {"goal": "g", "backstory": "b", "llm": "gpt-4o-mini"}

with MCPToolSet(**ENTRY) as tools, tempfile.TemporaryDirectory() as place:
    agents = [
        Agent(role="plain", tools=tools.select("add"), **WHO),
        Agent(role="tailored", tools=tools.select("m*", tailor={"multiply": {"pin": {"b": 2}}}), **WHO),
        Agent(role="searching", tools=tools.searchable(), **WHO),
        MCPAgent(role="served", mcps=[{**ENTRY, "include": ["add"]}], **WHO),
    ]
    crew = Crew(agents=agents, tasks=[Task(description="d", expected_output="e", agent=agents[0])])
    shutil.copy(RuntimeState(root=[crew]).checkpoint(place), Path(__file__).parent / "0.2.0" / "checkpoint.json")
