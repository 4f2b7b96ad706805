"""A crew on the three servers of mcp.json. It needs Node.js, uv, and the model's key (OPENAI_API_KEY by default)."""

import argparse
import os
import sys
from pathlib import Path

from crewai import LLM, Agent, Crew, Task

from crewai_mcp_toolbox import MCPToolSet, ToolCall


def approve(call: ToolCall) -> bool:
    """The place to ask a person. This one lets through whatever is not marked destructive."""
    print(f"-> {call.tool.name}")
    return not call.tool.annotations.get("destructiveHint", False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="gpt-4o-mini")
    model = parser.parse_args().model
    llm = LLM(model, base_url=os.environ.get("OPENAI_BASE_URL") if model.startswith("openai/") else None)
    os.environ.setdefault("PYTHON", sys.executable)  # mcp.json uses it
    with MCPToolSet.from_file(Path(__file__).with_name("mcp.json"), approve=approve) as tools:
        agent = Agent(role="Assistant", goal="Answer with the tools", backstory="Careful.", llm=llm, tools=tools)
        task = Task(
            description="Count the files in your allowed directory, and multiply that by the current hour in Tokyo.",
            expected_output="The two numbers and their product.",
            agent=agent,
        )
        print(Crew(agents=[agent], tasks=[task]).kickoff())
