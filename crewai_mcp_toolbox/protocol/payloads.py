"""Reads the protocol's dicts into our own types, and tolerates members that are missing or of a wrong type."""

import base64
import binascii
import json
from collections.abc import Sequence
from typing import Any

from ..values.results import (
    Content,
    Prompt,
    PromptArgument,
    PromptMessage,
    PromptResult,
    Resource,
    ResourceResult,
    ResourceTemplate,
    ToolResult,
    ToolSpec,
)

NOTHING = "The tool succeeded and returned no content."
NO_DETAILS = "The tool gave no details."
_PLAIN_TEXT = {"type", "text"}
_ENVELOPE = ("_meta", "resultType", "ttlMs", "cacheScope", "nextCursor", "isError", "is_error")


def tool_spec(item: dict[str, Any], server: str) -> ToolSpec:
    output = item.get("outputSchema")
    return ToolSpec(
        item["name"],
        server,
        _text(item, "description") or "",
        _dict(item.get("inputSchema")),
        output if isinstance(output, dict) else None,
        _dict(item.get("annotations")),
        _text(item, "title"),
        _dict(item.get("_meta")),
    )


def has_shape(result: dict[str, Any], *keys: str) -> bool:
    """Whether a result has one of the keys that its request calls for, or else says nothing at all."""
    if result.get("resultType") not in (None, "complete"):
        return False
    return any(result.get(key) is not None for key in keys) or not _others(result, *keys)


def is_error(result: dict[str, Any]) -> bool:
    return bool(result.get("isError") or result.get("is_error"))  # a model that was dumped without its aliases


def tool_result(result: dict[str, Any]) -> ToolResult:
    content = tuple(map(_content, _list(result.get("content"))))
    structured = result.get("structuredContent", result.get("toolResult"))  # the second is from before 2024-11-05
    text = result_text(content, structured)
    if not text and (structured := _others(result, "content") or None):  # the answer may be in a member of its own
        text = as_json(structured)
    nothing = NO_DETAILS if is_error(result) else NOTHING
    return ToolResult(text or nothing, content, structured, _dict(result.get("_meta")))


def result_text(content: Sequence[Content], structured: Any) -> str:
    parts = [block_text(block) for block in content]
    if structured is not None and not any(block.text for block in content if block.type == "text"):
        parts.append(as_json(structured))
    return "\n".join(parts) if any(parts) else ""


def server_info(result: dict[str, Any]) -> list[str | None]:
    """The name and version in the result of ``initialize`` or ``server/discover``."""
    info = _dict(result.get("serverInfo") or _dict(result.get("_meta")).get("io.modelcontextprotocol/serverInfo"))
    return [
        str(value) if isinstance(value, str | int | float) else None for value in map(info.get, ("name", "version"))
    ]


def needs_task(item: dict[str, Any]) -> bool:
    """Whether a listed tool runs only as a task."""
    return _dict(item.get("execution")).get("taskSupport") == "required"


def related_task(params: dict[str, Any]) -> str | None:
    return _text(_dict(_dict(params.get("_meta")).get("io.modelcontextprotocol/related-task")), "taskId")


def resource(item: dict[str, Any], server: str) -> Resource:
    return Resource(item["uri"], _text(item, "name") or "", server, *_details(item))


def resource_template(item: dict[str, Any], server: str) -> ResourceTemplate:
    return ResourceTemplate(item["uriTemplate"], _text(item, "name") or "", server, *_details(item))


def resource_result(result: dict[str, Any]) -> ResourceResult:
    content = tuple(_content({"type": "resource", "resource": item}) for item in _list(result.get("contents")))
    return ResourceResult("\n".join(map(block_text, content)), content)


def prompt(item: dict[str, Any], server: str) -> Prompt:
    arguments = tuple(
        PromptArgument(_text(each, "name") or "", _text(each, "description") or "", each.get("required") is True)
        for each in map(_dict, _list(item.get("arguments")))
    )
    return Prompt(item["name"], server, _text(item, "description") or "", arguments)


def prompt_result(result: dict[str, Any]) -> PromptResult:
    messages = tuple(
        PromptMessage(_text(message, "role") or "user", block_text(content), content)
        for message in map(_dict, _list(result.get("messages")))
        for content in map(_content, _list(message.get("content")))
    )
    text = "\n\n".join(f"{message.role}: {message.text}" for message in messages)
    return PromptResult(text, messages, _text(result, "description") or "")


def _content(block: object) -> Content:
    if not isinstance(block, dict):
        return Content("text", block if isinstance(block, str) else as_json(block))
    if block.keys() == _PLAIN_TEXT and block["type"] == "text" and isinstance(block["text"], str):  # as most are
        return Content("text", block["text"], raw=block)
    inner = _dict(block.get("resource")) or block
    data = None
    if (encoded := inner.get("data", inner.get("blob"))) is not None:
        try:
            data = base64.b64decode(encoded)
        except (binascii.Error, TypeError, ValueError):
            data = None  # it is still there in raw
    kind = _text(block, "type") or "unknown"
    return Content(kind, _text(inner, "text"), data, _text(inner, "mimeType"), _text(inner, "uri"), block)


def block_text(block: Content) -> str:
    if block.text is not None:
        return block.text
    if block.type == "resource_link":
        details = [block.uri, _text(block.raw, "name"), block.mime_type, _text(block.raw, "description")]
        return f"[resource link: {', '.join(filter(None, details))}]"
    if block.type in ("image", "audio", "resource") or block.data is not None:
        size = "undecodable" if block.data is None else f"{len(block.data)} bytes"
        return f"[{block.type}: {', '.join(filter(None, [block.uri, block.mime_type, size]))}]"
    return as_json(block.raw)


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _others(result: dict[str, Any], *known: str) -> dict[str, Any]:
    """The members of a result that we have no meaning for."""
    return {key: value for key, value in result.items() if value is not None and key not in (*_ENVELOPE, *known)}


def _details(item: dict[str, Any]) -> tuple[str, str | None]:
    return _text(item, "description") or "", _text(item, "mimeType")


def _text(item: dict[str, Any], key: str) -> str | None:
    value = item.get(key)
    return value if isinstance(value, str) else None


def _dict(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
