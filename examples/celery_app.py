"""Crews on Celery, with one toolset per worker process. It needs Redis and `pip install "celery[redis]"`.

    celery --workdir examples -A celery_app worker --concurrency 2
    python examples/celery_app.py "What is 25 * 16?"

REDIS_URL and MODEL change the defaults; the workers need the model's key.
"""

import os
import sys
from pathlib import Path

from celery import Celery
from celery.signals import worker_process_shutdown
from crewai import Agent, Crew, Task

from crewai_mcp_toolbox import MCPToolSet

REDIS = os.environ.get("REDIS_URL", "redis://127.0.0.1:6379")
app = Celery("celery_app", broker=REDIS, backend=REDIS)

# A constructor starts nothing, so each forked worker starts servers of its own at its first task.
toolset = MCPToolSet(sys.executable, [Path(__file__).with_name("calculator_server.py")])


@app.task(name="ask")
def ask(question: str) -> dict[str, object]:
    model = os.environ.get("MODEL", "gpt-4o-mini")
    agent = Agent(role="Calculator", goal="Answer with the tools", backstory="Careful.", llm=model, tools=toolset.tools)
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
