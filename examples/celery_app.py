"""Crews on Celery. It needs Redis and `pip install "celery[redis]"`.

The calculator has no state, so each worker starts its own. The notes have state, so they run once, behind
`crewai-mcp serve`, and all workers share them.

    export CREWAI_MCP_TOKEN=$(python -c "import secrets; print(secrets.token_urlsafe())")
    crewai-mcp --config examples/shared_servers.json --only alice serve --port 8700 &
    celery --workdir examples -A celery_app worker --concurrency 2
    python examples/celery_app.py "Note down 25 * 16."

REDIS_URL, MCP_URL and MODEL change the defaults; the workers need the model's key.
"""

import os
import sys
from pathlib import Path

from celery import Celery
from celery.signals import worker_process_shutdown
from crewai import LLM, Agent, Crew, Task

from crewai_mcp_toolbox import MCPToolSet

REDIS = os.environ.get("REDIS_URL", "redis://127.0.0.1:6379")
MODEL = os.environ.get("MODEL", "gpt-4o-mini")
BASE_URL = os.environ.get("OPENAI_BASE_URL") if MODEL.startswith("openai/") else None
app = Celery("celery_app", broker=REDIS, backend=REDIS)

# A constructor starts nothing, so each forked worker connects at its first task.
toolset = MCPToolSet(
    servers={
        "calc": {"command": sys.executable, "args": [Path(__file__).with_name("calculator_server.py")]},
        "notes": {
            "url": os.environ.get("MCP_URL", "http://127.0.0.1:8700/mcp"),
            "headers": {"Authorization": f"Bearer {os.environ.get('CREWAI_MCP_TOKEN')}"},
            "prefix": "",
        },
    }
)


@app.task(name="ask")
def ask(question: str) -> dict[str, object]:
    llm = LLM(MODEL, base_url=BASE_URL)
    agent = Agent(role="Assistant", goal="Answer with the tools", backstory="Careful.", llm=llm, tools=toolset.tools)
    answer = Crew(
        agents=[agent], tasks=[Task(description=question, expected_output="The answer.", agent=agent)]
    ).kickoff()
    return {"answer": answer.raw, "worker": os.getpid(), "server": toolset.client.status()[0].pid}


@worker_process_shutdown.connect
def stop_servers(**_: object) -> None:
    """Celery's workers skip exit hooks. One that is killed outright is covered by the reaper."""
    toolset.cleanup()


if __name__ == "__main__":
    print(ask.delay(sys.argv[1]).get(timeout=300))
