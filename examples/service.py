"""A FastAPI service for many tenants, with any number of workers.

The calculator has no state, so each worker starts its own. Each tenant's notes have state, so they run once, behind
`crewai-mcp serve`, and all workers share them.

    export CREWAI_MCP_TOKEN=$(python -c "import secrets; print(secrets.token_urlsafe())")
    crewai-mcp --config examples/shared_servers.json serve --port 8700 &

    export TENANT_KEYS='{"alice": "key-1", "bob": "key-2"}' OPENAI_API_KEY=...
    uvicorn --app-dir examples service:app
    gunicorn --pythonpath examples --workers 2 --worker-class asgi --preload service:app

    curl localhost:8000/ready
    curl localhost:8000/ask -H 'Authorization: Bearer key-1' --json '{"question": "Note down 25 * 16."}'

On SIGTERM the web server finishes the requests that it has, and then the MCP servers are drained and stopped.
"""

import asyncio
import json
import os
import secrets
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Annotated

import structlog
from crewai import LLM, Agent, Crew, Task
from fastapi import Body, Depends, FastAPI, HTTPException
from fastapi.responses import JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from crewai_mcp_toolbox import CallFinished, Event, MCPPool, MCPToolError, MCPToolSet

HERE = Path(__file__).parent
KEYS: dict[str, str] = json.loads(os.environ.get("TENANT_KEYS", "{}"))
SHARED = os.environ.get("MCP_URL", "http://127.0.0.1:8700/mcp")
BEARER = {"Authorization": f"Bearer {os.environ.get('CREWAI_MCP_TOKEN')}"}
MODEL = os.environ.get("MODEL", "gpt-4o-mini")
BASE_URL = os.environ.get("OPENAI_BASE_URL") if MODEL.startswith("openai/") else None
DRAIN = 20  # seconds; keep it below the time that your platform allows after SIGTERM

current_tenant: ContextVar[str] = ContextVar("tenant")
trail = structlog.wrap_logger(
    structlog.WriteLogger(), [structlog.processors.TimeStamper("iso"), structlog.processors.JSONRenderer()]
)


def audit(event: Event) -> None:
    """One line for each call, also for one that was refused. The event comes in its caller's context."""
    if isinstance(event, CallFinished):
        tenant = current_tenant.get(None)
        trail.info("tool call", tenant=tenant, tool=event.tool, sent=event.sent, error=event.error, worker=os.getpid())


def notes_of(tenant: str) -> MCPToolSet:
    """A connection to the shared servers, on which only this tenant's tools can be called."""
    own = [f"{tenant}_remember", f"{tenant}_recall"]
    return MCPToolSet(SHARED, headers=BEARER, include=own, on_event=audit)


# Neither constructor starts anything, so they are safe to make before the workers are forked.
calculator = MCPToolSet(sys.executable, [HERE / "calculator_server.py"], on_event=audit)
tenants = MCPPool(notes_of, max_size=50, idle_timeout=600)


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    async with calculator, tenants:
        yield
        await asyncio.gather(tenants.aclose(drain=DRAIN), calculator.acleanup(drain=DRAIN))


app = FastAPI(lifespan=lifespan)


async def authenticate(given: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]) -> str:
    for tenant, key in KEYS.items():
        if secrets.compare_digest(given.credentials.encode(), key.encode()):
            return tenant
    raise HTTPException(401, "No tenant in TENANT_KEYS has this key.")


@app.get("/ready")
async def ready() -> JSONResponse:
    """A lost calculator heals with no call, so a worker that is taken out of service comes back."""
    is_ready = calculator.ready()
    return JSONResponse({"ready": is_ready, "worker": os.getpid()}, 200 if is_ready else 503)


@app.post("/ask")
async def ask(question: Annotated[str, Body(embed=True)], tenant: Annotated[str, Depends(authenticate)]) -> object:
    current_tenant.set(tenant)
    try:
        async with tenants.lease(tenant, timeout=10) as notes:
            return {"answer": await asyncio.to_thread(answer, question, [*calculator.tools, *notes])}
    except MCPToolError as error:  # its text is for the operator: it may quote a server's stderr
        trail.error("no tools", tenant=tenant, error=str(error))
        raise HTTPException(503, "Your tools are not available now. Try again later.") from None


def answer(question: str, tools: list) -> str:
    try:
        llm = LLM(MODEL, base_url=BASE_URL)
        agent = Agent(role="Assistant", goal="Answer with the tools", backstory="Careful.", llm=llm, tools=tools)
        task = Task(description=question, expected_output="The answer.", agent=agent)
        return Crew(agents=[agent], tasks=[task]).kickoff().raw
    except Exception as error:
        raise HTTPException(502, f"The model failed ({type(error).__name__}). Check MODEL and its key.") from None
