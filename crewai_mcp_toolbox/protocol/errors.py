"""The errors of a request, in the words that its caller reads."""

import json
from collections.abc import Iterable
from typing import Any

from .. import outcomes
from ..exceptions import MCPConnectionError, MCPTimeoutError, MCPToolError, MCPToolExecutionError, MCPToolInputError
from ..helpers.redaction import Redactor, Secret
from ..helpers.text import cut, shorten
from ..schema.values import MAX_RESULT_DEPTH
from ..transports import framing
from ..transports.base import Exchange
from ..values.results import ToolResult
from .server_requests import lacking

MAX_ERROR_CHARS = 4000
_URL_REQUIRED, _CAPABILITY_REQUIRED = -32042, -32021
_MOST_READ = 1 << 16  # characters of an error that is masked on the loop


class Refusal(Exception):
    """A JSON-RPC error from the server."""

    def __init__(self, code: int, message: str, data: Any) -> None:
        super().__init__(message)
        self.code, self.data = code, data

    def required_capabilities(self) -> list[str]:
        """The capabilities and extensions for want of which the server would not run the request."""
        has_data = self.code == _CAPABILITY_REQUIRED and isinstance(self.data, dict)
        required = self.data.get("requiredCapabilities") if has_data else None
        if not isinstance(required, dict):
            return []
        extensions = required.get("extensions")
        return [
            *(name for name in required if name != "extensions"),
            *(extensions if isinstance(extensions, dict) else ()),
        ]


def failed(
    name: str, redact: Redactor, exchange: Exchange, said: ToolResult, code: int | None = None, words: str | None = None
) -> MCPToolError:
    """The server's own error. ``words``, if given, replace its text in the message."""
    if reported := outcomes.read(said.meta if code is None else said.structured, name):  # it is a front of ours
        make, exchange.sent = reported
        return make(f"Server {name!r} reports: {cut(redact(said.text, exchange.secrets), MAX_ERROR_CHARS)}")
    words = cut(redact(said.text if words is None else words, exchange.secrets), MAX_ERROR_CHARS)
    message = f"Server {name!r} answered {exchange.label} with an error{'' if code is None else f' ({code})'}: {words}"
    return MCPToolExecutionError(message, server=name, result=said, code=code)


def refused(name: str, redact: Redactor, exchange: Exchange, refusal: Refusal, remedy: str) -> MCPToolError:
    """A JSON-RPC error. Its ``data`` often holds the reason, and for one code the page that a person must open."""
    pages = _pages_to_open(refusal.data) if refusal.code == _URL_REQUIRED else ""
    remedy = remedy or " ".join(map(lacking, refusal.required_capabilities()))
    words = with_remedy(f"{refusal} {pages or _as_text(refusal.data)}".rstrip(), remedy)
    return failed(name, redact, exchange, ToolResult(str(refusal), structured=refusal.data), refusal.code, words)


def with_remedy(words: str, remedy: str) -> str:
    return f"{words.removesuffix('.')}. {remedy}" if remedy else words


def unknown_shape(name: str, redact: Redactor, exchange: Exchange, result: dict[str, Any]) -> MCPToolExecutionError:
    """For a result that lacks what its request asks for. It is quoted, since it may hold the answer or a reason."""
    text = _as_text(result)
    return MCPToolExecutionError(
        f"Server {name!r} answered {exchange.label} with a result of an unknown shape: "
        f"{shorten(redact(text[:_MOST_READ], exchange.secrets), MAX_ERROR_CHARS)}. "
        "The request may have run, and is not repeated. Report this to the server's authors.",
        server=name,
        result=ToolResult(text, structured=result),
    )


def words_in(message: object, redact: Redactor, secrets: Iterable[Secret]) -> str:
    """What the ``error`` of a message says, whatever its shape."""
    error = framing.error_in(message)
    said = "" if error is None else f"{error['message']} {_as_text(error['data'])}".rstrip()
    return shorten(redact(said[:_MOST_READ], secrets), MAX_ERROR_CHARS)


def malformed(name: str, words: str) -> MCPConnectionError:
    detail = f"({words})" if words else f"or nested more than {MAX_RESULT_DEPTH} levels deep"
    return MCPConnectionError(
        f"Server {name!r} sent a reply that is malformed {detail}. "
        "The call was sent and is not repeated. Report this to the server's authors.",
        server=name,
        sent=True,
    )


def too_large(name: str, limit: int) -> MCPConnectionError:
    return MCPConnectionError(
        f"Server {name!r} sent a message larger than max_message_bytes ({limit}). "
        "The call was sent and is not repeated. Ask for less, or raise the limit.",
        server=name,
        sent=True,
    )


def unwritable(name: str, exchange: Exchange, error: ValueError) -> MCPToolInputError:
    return MCPToolInputError(
        f"The request for {exchange.label} cannot be written as JSON ({type(error).__name__}). Nothing was "
        "sent. Look for a key that is not valid Unicode, or for values nested hundreds deep.",
        server=name,
    )


def lost(name: str, exchange: Exchange, reason: str, *, sent: bool) -> MCPConnectionError:
    sent = sent or exchange.begun
    outcome = "was sent and may have run, so it is not repeated" if sent else "was not sent"
    return MCPConnectionError(
        f"MCP server connection lost: {reason}. The request for {exchange.label} to server {name!r} {outcome}. "
        f"{'Check its effect before you' if sent else 'You can safely'} try again.",
        server=name,
        sent=sent,
    )


def broken_off(name: str, exchange: Exchange, cause: MCPConnectionError) -> MCPConnectionError:
    """For a call whose first request ran and whose later request did not. The call as a whole may have run."""
    return MCPConnectionError(
        f"Server {name!r} had begun {exchange.label}, so it may have run and is not repeated. "
        f"Check its effect before you try again. The request that was to continue it failed: {cause}",
        server=name,
        sent=True,
        status_code=cause.status_code,
    )


def timed_out(name: str, exchange: Exchange) -> MCPTimeoutError:
    what, outcome = f"did not take {exchange.label}", "Nothing was sent."
    if exchange.sent or exchange.begun:
        what, outcome = f"did not answer {exchange.label}", "It was cancelled, may have run, and is not repeated."
    return exchange.deadline.error(name, what, f"{outcome} {exchange.remark}".rstrip())


def _pages_to_open(data: Any) -> str:
    asked = data.get("elicitations") if isinstance(data, dict) else None
    pages = [
        f"Open {each['url']}{' (' + shorten(str(each['message']), 300) + ')' if each.get('message') else ''}"
        for each in (asked if isinstance(asked, list) else ())
        if isinstance(each, dict) and isinstance(each.get("url"), str)
    ]
    return f"{'. '.join(pages)} and then call again." if pages else ""


def _as_text(data: Any) -> str:
    return "" if data in (None, {}, []) else data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)
