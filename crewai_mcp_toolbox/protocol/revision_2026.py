"""Revision 2026-07-28, in which each request says who the client is, and a server asks questions in its result."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import TYPE_CHECKING, Any, Literal

from tenacity import AsyncRetrying, retry_if_result, wait_exponential

from ..exceptions import MCPToolError, MCPToolExecutionError
from ..runtime.deadline import Deadline
from ..transports.base import Exchange, NotSent
from ..version import __version__
from .errors import Refusal
from .server_requests import METHOD_NOT_FOUND, answer_request, client_capabilities

if TYPE_CHECKING:
    from .connection import Connection

VERSION = "2026-07-28"
CLIENT_INFO = {"name": "crewai-mcp-toolbox", "version": __version__}
PROBE = "server/discover"
HEADER_MISMATCH = -32020
TASKS = "io.modelcontextprotocol/tasks"

Send = Callable[[str, dict[str, Any], Exchange], Awaitable[dict[str, Any]]]

_META = "io.modelcontextprotocol/"
_UNSUPPORTED_VERSION = -32022
_MOST_ROUNDS = 100
_RELISTEN, _LONGEST_RELISTEN = 1.0, 30.0  # seconds before an ended subscription is opened again
_ASIDE = 2.0  # seconds for a server of an older revision to say whether it has this one too
_A_YEAR = 365 * 86400.0
# What FastMCP 4 and SDK 2 say when a tool asks its question in a way that the revision in use does not have.
_NO_CHANNEL = "elicitation/create.{0,40}no back-channel"
_NEW_QUESTION = re.compile(f"InputRequiredResult|Handler returned an invalid result|{_NO_CHANNEL}")
_OLD_QUESTION = re.compile(f"elicitation.{{0,80}}{VERSION}|{_NO_CHANNEL}")


def with_envelope(connection: "Connection", params: dict[str, Any], *, tasks: bool = False) -> dict[str, Any]:
    """The parameters, with the ``_meta`` that takes the place of a handshake."""
    spec = connection.spec
    capabilities = {**client_capabilities(spec), **({"extensions": {TASKS: {}}} if tasks else {})}
    meta = {
        **params.get("_meta", {}),
        f"{_META}protocolVersion": VERSION,
        f"{_META}clientInfo": CLIENT_INFO,
        f"{_META}clientCapabilities": capabilities,
        **({f"{_META}logLevel": "info"} if spec.on_event else {}),
    }
    return {**params, "_meta": meta}


async def request(
    connection: "Connection", method: str, params: dict[str, Any], exchange: Exchange, start_task: Send | None = None
) -> dict[str, Any]:
    """One request, with as many rounds as the server needs to ask its questions.

    It serves older revisions too, where it adds no envelope, since some servers ask in this way after ``initialize``.
    With ``start_task``, the tasks extension is declared, and that function sends each round.
    """
    exchange.stateless |= connection.version == VERSION
    if exchange.stateless:
        params = with_envelope(connection, params, tasks=start_task is not None)
    send = start_task or connection.exchange
    more: dict[str, Any] = {}
    for done in range(_MOST_ROUNDS):
        # The first round uses the caller's own exchange, so that the caller can tell whether anything was sent.
        result = await send(method, {**params, **more}, exchange.another() if done else exchange)
        if result.get("resultType") != "input_required":
            return result
        exchange.begun = True
        more = {"requestState": result["requestState"]} if "requestState" in result else {}
        if isinstance(questions := result.get("inputRequests"), dict) and questions:
            more["inputResponses"] = await answer(connection, questions, exchange)
        else:  # the server is only marking time
            await asyncio.sleep(min(0.05 * done, 1.0, max(0, exchange.deadline.remaining())))
    name = connection.name
    message = f"Server {name!r} still asked for input after {_MOST_ROUNDS} rounds. Check what on_elicit answers."
    raise MCPToolExecutionError(message, server=name)


async def answer(connection: "Connection", questions: dict[str, Any], exchange: Exchange) -> dict[str, Any]:
    """The ``inputResponses`` for these ``inputRequests``."""
    answers = {}
    with exchange.deadline.paused():
        for key, asked in questions.items():
            asked = asked if isinstance(asked, dict) else {}
            params = asked["params"] if isinstance(asked.get("params"), dict) else {}
            outcome = await answer_request(connection.spec, str(asked.get("method")), params, exchange.relay, key)
            if "result" not in outcome:
                name, why = connection.name, connection.redact(outcome["error"]["message"])
                raise MCPToolExecutionError(f"Server {name!r} needs input for {exchange.label}. {why}", server=name)
            answers[key] = outcome["result"]
    return answers


def is_needed(refusal: Refusal) -> bool:
    """Whether a request of an older revision seems to have failed for want of this one."""
    return TASKS in refusal.required_capabilities() or _NEW_QUESTION.search(str(refusal)) is not None


def remedy(refusal: Refusal, exchange: Exchange) -> str:
    """Names the other revision, if the server's error suggests that the request would work in it."""
    if exchange.stateless:
        words = 'Its question needs a session of an older revision. Set config={"protocol_version": "2025-11-25"}.'
        return words if _OLD_QUESTION.search(str(refusal)) else ""
    words = f'It may need revision {VERSION}, for a question or a task. Set config={{"protocol_version": "{VERSION}"}}.'
    return words if is_needed(refusal) else ""


async def is_spoken(connection: "Connection", deadline: Deadline) -> bool:
    """Whether a server that took ``initialize`` also takes this revision on the same connection.

    Only HTTP can carry both. A process on stdio keeps to the revision of its first request.
    """
    if connection.transport.kind != "http" or connection.spec.config.protocol_version is not None:
        return False
    try:
        return is_listed(await discover(connection, deadline.narrowed(_ASIDE, "")))
    except (Refusal, MCPToolError, NotSent):
        return False


def is_listed(discovered: dict[str, Any]) -> bool:
    supported = discovered.get("supportedVersions")
    return isinstance(supported, list) and VERSION in supported


async def discover(connection: "Connection", deadline: Deadline) -> dict[str, Any]:
    try:
        return await request(connection, PROBE, {}, Exchange(deadline, PROBE, stateless=True))
    except Refusal as refusal:
        supported = refusal.data.get("supported") if isinstance(refusal.data, dict) else None
        if refusal.code != _UNSUPPORTED_VERSION or not isinstance(supported, list) or VERSION not in supported:
            raise
    # The next replica may be a newer one.
    return await request(connection, PROBE, {}, Exchange(deadline, PROBE, stateless=True))


async def listen(connection: "Connection") -> None:
    """Keep a subscription to tool changes open for as long as the connection lasts."""
    wait = wait_exponential(multiplier=_RELISTEN, max=_LONGEST_RELISTEN)
    retrying = AsyncRetrying(retry=retry_if_result(lambda outcome: outcome == "failed"), wait=wait)
    while await retrying(_subscribe, connection) == "ended":
        await asyncio.sleep(_RELISTEN)


async def _subscribe(connection: "Connection") -> Literal["ended", "failed", "unavailable"]:
    kinds = ["tools", *(kind for kind in ("resources", "prompts") if kind in connection.capabilities)]
    wanted = {"notifications": {f"{kind}ListChanged": True for kind in kinds}}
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
