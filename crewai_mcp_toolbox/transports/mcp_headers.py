"""The headers that repeat parts of a message for gateways: ``Mcp-*`` in revision 2026-07-28, and the trace context."""

import base64
import re
from collections.abc import Iterable, Iterator
from typing import Any

from ..settings.targets import HEADER_NAME

VERSION_KEY = "io.modelcontextprotocol/protocolVersion"
_HEADER_SAFE = re.compile(r"(?!=\?base64\?.*\?=\Z)(?! )[\x20-\x7e]*(?<! )")


def of_message(message: dict[str, Any]) -> dict[str, str]:
    """The HTTP headers that mirror a message of this revision; none for an older one."""
    params = message.get("params") or {}
    if VERSION_KEY not in params.get("_meta", ()):
        return {}
    name = params.get("name", params.get("uri", params.get("taskId")))
    mirrored = {"mcp-protocol-version": params["_meta"][VERSION_KEY], "mcp-method": message["method"]}
    return mirrored if name is None else {**mirrored, "mcp-name": _header_value(name)}


def of_trace(message: dict[str, Any], callers_headers: Iterable[str] | None) -> dict[str, str]:
    """The W3C trace context of a message's ``_meta``, unless the caller has set that header itself."""
    meta = (message.get("params") or {}).get("_meta", ())
    if "traceparent" not in meta or "traceparent" in map(str.lower, callers_headers or ()):
        return {}
    found = {name: meta.get(name) for name in ("traceparent", "tracestate")}
    return {name: value for name, value in found.items() if isinstance(value, str) and _HEADER_SAFE.fullmatch(value)}


def header_parameters(input_schema: object) -> dict[str, tuple[str, ...]]:
    """Each ``x-mcp-header`` name with its property's path. Raises ValueError if the tool must be rejected."""
    found: dict[str, tuple[str, ...]] = {}
    for node, path in _annotated(input_schema, ()):
        name, kind = node["x-mcp-header"], node.get("type")
        kinds = [each for each in (kind if isinstance(kind, list) else [kind]) if each != "null"]
        if not path or not kinds or any(each not in ("string", "integer", "boolean") for each in kinds):
            raise ValueError("x-mcp-header must be on a string, integer or boolean reached through properties alone")
        if not isinstance(name, str) or not HEADER_NAME.fullmatch(name) or name.lower() in map(str.lower, found):
            raise ValueError("x-mcp-header must be a valid and unique header name")
        found[name] = path
    return found


def parameter_headers(parameters: dict[str, tuple[str, ...]], arguments: dict[str, Any]) -> dict[str, str]:
    mirrored = {}
    for name, path in parameters.items():
        value: Any = arguments
        for key in path:
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None:
            mirrored[f"Mcp-Param-{name}"] = _header_value(value)
    return mirrored


def is_parameter(header: str) -> bool:
    """Whether a header, named in lower case, mirrors an argument and so is no credential."""
    return header.startswith("mcp-param-")


def _annotated(node: object, path: tuple[str, ...] | None) -> Iterator[tuple[dict[str, Any], tuple[str, ...] | None]]:
    """Each schema with ``x-mcp-header``, and its property's path. That is None unless only ``properties`` led there."""
    if isinstance(node, list):
        for item in node:
            yield from _annotated(item, None)
    elif isinstance(node, dict):
        if "x-mcp-header" in node:
            yield node, path
        for key, value in node.items():
            if key == "properties" and isinstance(value, dict):
                for name, child in value.items():
                    yield from _annotated(child, None if path is None else (*path, name))
            elif key not in ("default", "const", "enum", "examples"):
                yield from _annotated(value, None)


def _header_value(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if _HEADER_SAFE.fullmatch(text):
        return text
    return f"=?base64?{base64.b64encode(text.encode(errors='replace')).decode()}?="
