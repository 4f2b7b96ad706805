"""Revision 2026-07-28, in which each request says who the client is, and a server asks questions in its result."""

import asyncio
from time import monotonic
from typing import TYPE_CHECKING, Any, Literal

from tenacity import AsyncRetrying, retry_if_result, wait_exponential

from ..exceptions import MCPToolError, MCPToolExecutionError
from ..helpers.text import shorten
from ..runtime.deadline import Deadline
from ..transports.base import Exchange, NotSent
from ..version import __version__
from . import errors
from .errors import Refusal
from .server_requests import METHOD_NOT_FOUND, answer_request, client_capabilities

if TYPE_CHECKING:
    from .connection import Connection

VERSION = "2026-07-28"
CLIENT_INFO = {"name": "crewai-mcp-toolbox", "version": __version__}
PROBE = "server/discover"
HEADER_MISMATCH = -32020

_META = "io.modelcontextprotocol/"
_UNSUPPORTED_VERSION = -32022
_MOST_ROUNDS = 100
_RELISTEN, _LONGEST_RELISTEN = 1.0, 30.0  # seconds before an ended subscription is opened again
_A_YEAR = 365 * 86400.0


async def request(connection: "Connection", method: str, params: dict[str, Any], exchange: Exchange) -> dict[str, Any]:
    """One request, with as many rounds as the server needs to ask its questions."""
    spec = connection.spec
    meta = {
        **params.get("_meta", {}),
        f"{_META}protocolVersion": VERSION,
        f"{_META}clientInfo": CLIENT_INFO,
        f"{_META}clientCapabilities": client_capabilities(spec),
        **({f"{_META}logLevel": "info"} if spec.on_event else {}),
    }
    more: dict[str, Any] = {}
    for done in range(_MOST_ROUNDS):
        # The first round uses the caller's own exchange, so that the caller can tell whether anything was sent.
        this = exchange.another() if done else exchange
        result = await connection.exchange(method, {**params, **more, "_meta": meta}, this)
        kind = result.get("resultType")
        if kind in (None, "complete"):
            return result
        if kind != "input_required":
            raise errors.malformed(spec.name, shorten(connection.redact(f"unknown resultType {kind!r}")))
        exchange.begun = True
        more = {"requestState": result["requestState"]} if "requestState" in result else {}
        if isinstance(questions := result.get("inputRequests"), dict) and questions:
            with exchange.deadline.paused():
                more["inputResponses"] = {key: await _answer(connection, asked) for key, asked in questions.items()}
        else:  # the server is only marking time
            await asyncio.sleep(min(0.05 * done, 1.0, max(0, exchange.deadline.remaining())))
    message = f"Server {spec.name!r} still asked for input after {_MOST_ROUNDS} rounds. Check what on_elicit answers."
    raise MCPToolExecutionError(message, server=spec.name)


async def _answer(connection: "Connection", asked: Any) -> Any:
    asked = asked if isinstance(asked, dict) else {}
    method = str(asked.get("method"))
    outcome = await answer_request(connection.spec, method, asked.get("params") or {})
    if "result" not in outcome:
        message = f"Server {connection.name!r} needs an answer to {method!r}. Only forms are supported; pass on_elicit."
        raise MCPToolExecutionError(message, server=connection.name)
    return outcome["result"]


async def discover(connection: "Connection", deadline: Deadline) -> dict[str, Any]:
    try:
        return await request(connection, PROBE, {}, Exchange(deadline, PROBE))
    except Refusal as refusal:
        supported = refusal.data.get("supported") if isinstance(refusal.data, dict) else None
        if refusal.code != _UNSUPPORTED_VERSION or not isinstance(supported, list) or VERSION not in supported:
            raise
    return await request(connection, PROBE, {}, Exchange(deadline, PROBE))  # the next replica may be a newer one


async def listen(connection: "Connection") -> None:
    """Keep a subscription to tool changes open for as long as the connection lasts."""
    wait = wait_exponential(multiplier=_RELISTEN, max=_LONGEST_RELISTEN)
    retrying = AsyncRetrying(retry=retry_if_result(lambda outcome: outcome == "failed"), wait=wait)
    while await retrying(_subscribe, connection) == "ended":
        await asyncio.sleep(_RELISTEN)


async def _subscribe(connection: "Connection") -> Literal["ended", "failed", "unavailable"]:
    wanted = {"notifications": {"toolsListChanged": True}}
    exchange, began = Exchange(Deadline(_A_YEAR, ""), "a subscription", background=True), monotonic()
    try:
        await request(connection, "subscriptions/listen", wanted, exchange)
    except Refusal as refusal:
        if refusal.code == METHOD_NOT_FOUND:
            return "unavailable"
    except (MCPToolError, NotSent):
        pass
    if connection.lost is not None:
        return "unavailable"
    return "ended" if monotonic() - began > _RELISTEN else "failed"  # one that ends at once is asked for less often
