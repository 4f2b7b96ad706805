"""The requests that we make of a server, in whichever revision it speaks."""

import asyncio
from collections.abc import Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any, Protocol

from ..exceptions import MCPConnectionError, MCPTimeoutError, MCPToolExecutionError
from ..helpers.log import log
from ..helpers.threads import in_thread
from ..runtime.deadline import Deadline
from ..schema.values import is_small
from ..transports import mcp_headers
from ..transports.base import Exchange, NotSent, Relay
from ..values.results import Prompt, PromptResult, Resource, ResourceResult, ResourceTemplate, ToolResult, ToolSpec
from . import errors, payloads, revision_2026, task_calls
from .connection import Connection
from .errors import Refusal
from .server_requests import METHOD_NOT_FOUND

MAX_PAGES = 5000
LISTINGS = {  # the key of each one's items, and the key that tells them apart
    "resources/list": ("resources", "uri"),
    "resources/templates/list": ("resourceTemplates", "uriTemplate"),
    "prompts/list": ("prompts", "name"),
}
_UNDECLARED = 2.0  # seconds for a server that declared no capabilities to list tools anyway


class Extras(Protocol):
    """The headers and ``_meta`` that one caller adds to its requests."""

    headers: Mapping[str, str]
    meta: Mapping[str, Any]


class Call(Extras, Protocol):
    tool: ToolSpec
    arguments: dict[str, Any]


_NO_EXTRAS: Extras = SimpleNamespace(headers={}, meta={})


async def request(
    connection: Connection, method: str, params: dict[str, Any], exchange: Exchange, *keys: str
) -> dict[str, Any]:
    """The result, which must have one of ``keys`` unless it is empty."""
    try:
        result = await revision_2026.request(connection, method, params, exchange)
    except Refusal as refusal:
        raise await _refused(connection, exchange, refusal) from None
    if keys and not payloads.has_shape(result, *keys):
        raise errors.unknown_shape(connection.name, connection.redact, exchange, result)
    return result


async def _refused(connection: Connection, exchange: Exchange, refusal: Refusal, note: str = "") -> Exception:
    if await connection.expiry.explains(refusal, exchange):
        lost = errors.lost(connection.name, exchange, "the session has expired", sent=False)
        return lost if lost.sent else NotSent(lost)
    remedy = f"{revision_2026.remedy(refusal, exchange)} {note}".strip()
    error = partial(errors.refused, connection.name, connection.redact, exchange, refusal, remedy)
    return error() if is_small([str(refusal), refusal.data]) else await in_thread(error)


async def probe(connection: Connection, deadline: Deadline, *, use_ping: bool) -> None:
    """``ping``, or with ``use_ping`` off a request that every server knows."""
    method = (
        revision_2026.PROBE if connection.version == revision_2026.VERSION else "ping" if use_ping else "tools/list"
    )
    await request(connection, method, {}, Exchange(deadline, method, background=True))


async def list_tools(connection: Connection, deadline: Deadline) -> list[ToolSpec]:
    items: list[Any] = []
    lifetimes: list[object] = []
    if "tools" in connection.capabilities:
        items = await _pages(connection, "tools/list", "tools", "name", deadline, lifetimes=lifetimes)
    elif not connection.capabilities:
        try:
            items = await _pages(connection, "tools/list", "tools", "name", deadline.narrowed(_UNDECLARED, ""))
        except (MCPToolExecutionError, MCPTimeoutError):
            items = []
    is_modern = connection.version == revision_2026.VERSION
    tools = connection.listing.accept(items, with_headers=is_modern and connection.transport.kind == "http")
    if is_modern:
        connection.listing.expire_after(lifetimes, tools)
    return tools


async def call_tool(connection: Connection, call: Call, exchange: Exchange) -> ToolResult:
    """``call.tool`` has the server's own name for the tool."""
    connection.listing.used()
    try:
        answer = await _send_call(connection, call, exchange)
    except Refusal as refusal:
        answer = await _after_refusal(connection, call, exchange, refusal)
    if is_small(answer):
        return _tool_result(connection, exchange, answer)
    return await in_thread(_tool_result, connection, exchange, answer)


async def _send_call(connection: Connection, call: Call, exchange: Exchange) -> dict[str, Any]:
    name = call.tool.name
    params = _with_meta({"name": name, "arguments": call.arguments}, call)
    exchange.headers = _headers(connection, call)
    exchange.stateless = connection.version == revision_2026.VERSION or name in connection.listing.stateless_tools
    if task_calls.is_needed(connection, name, exchange):
        return await task_calls.call(connection, params, exchange)
    answer = await revision_2026.request(connection, "tools/call", params, exchange)
    return await task_calls.follow(connection, answer, exchange) if task_calls.task_in(answer) else answer


async def _after_refusal(connection: Connection, call: Call, exchange: Exchange, refusal: Refusal) -> dict[str, Any]:
    """Learn from a refusal how the tool must be called. Only a call that provably has not run is sent again."""
    listing, name = connection.listing, call.tool.name
    needs_2026 = not exchange.stateless and revision_2026.is_needed(refusal)
    if moves := needs_2026 and await revision_2026.is_spoken(connection, exchange.deadline):
        listing.make_stateless(call.tool)
    if revision_2026.TASKS in refusal.required_capabilities() and (exchange.stateless or moves):
        listing.learned_task_tools.add(name)
        may_repeat = not exchange.begun
    else:
        is_mismatch = refusal.code == revision_2026.HEADER_MISMATCH
        may_repeat = is_mismatch and await _needs_other_headers(connection, call, exchange)
    if not may_repeat:
        note = "This call had begun and is not repeated, but the next call of this tool uses that revision."
        raise await _refused(connection, exchange, refusal, note if moves else "") from None
    again = exchange.another()
    try:
        return await _send_call(connection, call, again)
    except Refusal as second:
        raise await _refused(connection, again, second) from None


def _headers(connection: Connection, call: Call) -> Mapping[str, str]:
    """The caller's own headers, and those that repeat its arguments."""
    if parameters := connection.listing.header_parameters.get(call.tool.name):
        return {**call.headers, **mcp_headers.parameter_headers(parameters, call.arguments)}
    return call.headers


async def _needs_other_headers(connection: Connection, call: Call, exchange: Exchange) -> bool:
    """Whether a call that was refused for its headers, and so has not run, would now be sent with other ones."""
    if connection.version != revision_2026.VERSION or exchange.begun:
        return False
    connection.listing.refresh()
    listed = connection.tasks.start(list_tools(connection, exchange.deadline))  # in the opener's context
    try:
        await asyncio.wait([listed])
    finally:
        listed.cancel()
    if listed.cancelled() or listed.exception() is not None:
        return False
    # The call was approved for the tool as it was, so not for one that now has other effects.
    same = any((tool.name, tool.annotations) == (call.tool.name, call.tool.annotations) for tool in listed.result())
    return same and _headers(connection, call) != exchange.headers


def _tool_result(connection: Connection, exchange: Exchange, answer: dict[str, Any]) -> ToolResult:
    result = payloads.tool_result(answer)
    if payloads.is_error(answer):
        remedy = revision_2026.remedy(Refusal(0, result.text[: errors.MAX_ERROR_CHARS], None), exchange)
        words = errors.with_remedy(result.text, remedy)
        raise errors.failed(connection.name, connection.redact, exchange, result, words=words)
    if not payloads.has_shape(answer, "content", "structuredContent", "toolResult"):
        raise errors.unknown_shape(connection.name, connection.redact, exchange, answer)
    return result


async def list_resources(connection: Connection, deadline: Deadline, extras: Extras) -> list[Resource]:
    items = await _pages(connection, "resources/list", "resources", "uri", deadline, extras)
    return [payloads.resource(item, connection.name) for item in items]


async def list_resource_templates(connection: Connection, deadline: Deadline, extras: Extras) -> list[ResourceTemplate]:
    items = await _pages(connection, "resources/templates/list", "resourceTemplates", "uriTemplate", deadline, extras)
    return [payloads.resource_template(item, connection.name) for item in items]


async def list_prompts(connection: Connection, deadline: Deadline, extras: Extras) -> list[Prompt]:
    items = await _pages(connection, "prompts/list", "prompts", "name", deadline, extras)
    return [payloads.prompt(item, connection.name) for item in items]


async def read_resource(connection: Connection, deadline: Deadline, extras: Extras, uri: str) -> ResourceResult:
    exchange = Exchange(deadline, "resources/read", headers=extras.headers)
    return payloads.resource_result(
        await request(connection, "resources/read", _with_meta({"uri": uri}, extras), exchange, "contents")
    )


async def get_prompt(
    connection: Connection, deadline: Deadline, extras: Extras, name: str, arguments: dict[str, str]
) -> PromptResult:
    exchange = Exchange(deadline, f"prompt {name!r}", headers=extras.headers)
    params = _with_meta({"name": name, "arguments": arguments}, extras)
    return payloads.prompt_result(await request(connection, "prompts/get", params, exchange, "messages"))


async def pass_on(
    connection: Connection, deadline: Deadline, extras: Extras, method: str, params: dict[str, Any], relay: Relay | None
) -> dict[str, Any]:
    """For the front: the server's own result, with all pages of a listing in one."""
    if method in LISTINGS:
        return {LISTINGS[method][0]: await _pages(connection, method, *LISTINGS[method], deadline, extras)}
    result = await request(connection, method, _with_meta(params, extras), Exchange(deadline, method, relay=relay))
    return {key: value for key, value in result.items() if key not in ("resultType", "ttlMs", "cacheScope")}


def _with_meta(params: dict[str, Any], extras: Extras) -> dict[str, Any]:
    if not extras.meta:
        return params
    # That key would make an older server's request look like one of 2026.
    return {**params, "_meta": {key: value for key, value in extras.meta.items() if key != mcp_headers.VERSION_KEY}}


async def _pages(
    connection: Connection,
    method: str,
    key: str,
    identity: str,
    deadline: Deadline,
    extras: Extras = _NO_EXTRAS,
    lifetimes: list[object] | None = None,
) -> list[Any]:
    """Each page's ``ttlMs`` is added to ``lifetimes``."""
    items: dict[str, Any] = {}
    cursors: set[str] = set()
    params: dict[str, Any] = {}
    for _ in range(MAX_PAGES):
        exchange = Exchange(deadline, method, headers=extras.headers)
        try:
            page = await request(connection, method, _with_meta(params, extras), exchange, key)
        except MCPToolExecutionError as error:
            if error.code == METHOD_NOT_FOUND and not cursors:
                return []
            raise
        if not isinstance(entries := page.get(key) or [], list):
            raise errors.unknown_shape(connection.name, connection.redact, exchange, page)
        for item in entries:
            if isinstance(item, dict) and isinstance(item.get(identity), str) and item[identity]:
                items.setdefault(item[identity], item)
            else:
                log.warning(
                    "Left out an entry of {method} that has no {key}",
                    method=method,
                    key=identity,
                    server=connection.name,
                )
        if lifetimes is not None:
            lifetimes.append(page.get("ttlMs"))
        cursor = page.get("nextCursor")
        # Older servers write an empty cursor for "no more". Revision 2026-07-28 makes it a cursor like any other.
        if cursor is None or (cursor == "" and connection.version != revision_2026.VERSION):
            return list(items.values())
        if str(cursor) in cursors:
            log.warning(
                "The cursor of {method} went in a circle; keeping what was listed",
                method=method,
                server=connection.name,
            )
            return list(items.values())
        cursors.add(str(cursor))
        params = {"cursor": cursor}
    raise MCPConnectionError(
        f"Server {connection.name!r} still gave a new cursor for {method} after {MAX_PAGES} pages. "
        "Report this to the server's authors.",
        server=connection.name,
        sent=True,
    )
