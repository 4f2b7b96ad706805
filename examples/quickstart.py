"""A tour that needs no key, network or Node. With --model, a real crew uses the tools too.

gpt-4o-mini       needs OPENAI_API_KEY
anthropic/...     needs ANTHROPIC_API_KEY and `pip install "crewai[anthropic]"`
groq/...          needs GROQ_API_KEY and `pip install "crewai[litellm]"`
ollama/llama3.2   needs a running Ollama, and no extra
openai/NAME       needs a server at OPENAI_BASE_URL, and any text in OPENAI_API_KEY
"""

import argparse
import os
import sys
from pathlib import Path

import psutil

from crewai_mcp_toolbox import MCPToolSet, ToolList

SERVER = Path(__file__).with_name("calculator_server.py")


def tour(tools: ToolList) -> None:
    print("Typed tools:")
    for tool in tools:
        fields = tool.args_schema.model_fields.items()
        print(f"  {tool.name}({', '.join(f'{name}: {field.annotation.__name__}' for name, field in fields)})")

    print("\n25 * 16 =", tools["multiply"].run(a=25, b=16))
    print("\nA bad argument is refused before it is sent:\n ", tools["multiply"].run(a="many", b=16).message)
    print("\nThe server's own error comes back as a failure:\n ", tools["divide"].run(a=1, b=0).message)

    pid = tools.client.status()[0].pid
    print(f"\nKilling the server (pid {pid})...")
    psutil.Process(pid).kill()
    print("2 + 3 =", tools["add"].run(a=2, b=3))
    status = tools.client.status()[0]
    print(f"It is {status.state} again as pid {status.pid}, after {status.respawns} respawn.")


def ask_a_crew(tools: ToolList, model: str) -> None:
    from crewai import LLM, Agent, Crew, Task

    try:
        llm = LLM(model, base_url=os.environ.get("OPENAI_BASE_URL") if model.startswith("openai/") else None)
        agent = Agent(role="Calculator", goal="Answer with the tools", backstory="Careful.", llm=llm, tools=tools)
        task = Task(description="What is 25 * 16?", expected_output="The number.", agent=agent)
        print("\nThe crew says:", Crew(agents=[agent], tasks=[task]).kickoff())
    except Exception as error:
        sys.exit(f"\nThe model {model} did not answer: {error}\nSee --help for what each provider needs.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="have a crew answer 'What is 25 * 16?' with this model")
    model = parser.parse_args().model
    with MCPToolSet(sys.executable, [SERVER]) as tools:
        tour(tools)
        if model:
            ask_a_crew(tools, model)


if __name__ == "__main__":
    main()
