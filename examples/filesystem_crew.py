"""An async crew that works on a folder. It needs Node.js, and the model's key (OPENAI_API_KEY by default)."""

import argparse
import asyncio
import os

from crewai import LLM, Agent, Crew, Task

from crewai_mcp_toolbox import MCPToolSet


async def main(folder: str, model: str) -> None:
    llm = LLM(model, base_url=os.environ.get("OPENAI_BASE_URL") if model.startswith("openai/") else None)
    async with MCPToolSet(directory_path=folder) as tools:
        writer = Agent(role="Writer", goal="Keep good notes", backstory="Brief and exact.", llm=llm, tools=tools)
        task = Task(
            description="Write a haiku about otters to otters.txt in your allowed directory, and read it back.",
            expected_output="The text of the file.",
            agent=writer,
        )
        print(await Crew(agents=[writer], tasks=[task]).kickoff_async())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", default="./data")
    parser.add_argument("--model", default="gpt-4o-mini")
    options = parser.parse_args()
    asyncio.run(main(options.folder, options.model))
