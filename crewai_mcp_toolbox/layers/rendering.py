"""The text that a model is to read of a result. No I/O."""

import contextlib
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from email.message import Message
from typing import Any

from ..helpers.text import encodable
from ..protocol.payloads import as_json, block_text, result_text
from ..values.results import Content, ToolResult

_FOR_THE_USER = "The result is meant for the user, and is not shown to you."
_TEXT_TYPES = re.compile(r"text/.*|application/(.*\+)?(x-)?(json|ndjson|jsonl|xml|yaml|toml|csv|sql|javascript|sh)")
_WORD = re.compile(r"-?\d+(?:\.\d+)?|[^\W_]+")
_NOT_JSON = object()


def is_plain(result: ToolResult) -> bool:
    """Whether ``for_model`` would change nothing, as for most results. Quick, however large it is."""
    if len(result.content) != 1 or (block := result.content[0]).text is not result.text or "annotations" in block.raw:
        return False
    wrapped = _unwrapped(result.structured)
    is_held = result.structured is None or (type(wrapped) in (str, int, float) and str(wrapped) == result.text)
    return is_held and result.text.isascii()


def for_model(result: ToolResult) -> ToolResult:
    """Without what is marked as not for the model, and with the structured data unless the text holds it already."""
    shown = tuple(block for block in result.content if _is_for_model(block))
    text, original = result.text, result_text(result.content, result.structured)
    if original and original in text:  # a middleware may have put words around it
        text = text.replace(original, _rendered(result), 1)
    else:  # a middleware wrote it, and what it took out must not come back
        for block in result.content:
            text = text if _is_for_model(block) else text.replace(block_text(block), "")
    return ToolResult(encodable(text), shown, result.structured, result.meta)


def _rendered(result: ToolResult) -> str:
    texts = [block_text(block) for block in result.content]
    parts = [_decoded(block) or each for block, each in zip(result.content, texts, strict=True) if _is_for_model(block)]
    if result.structured is not None and not (any(texts) and _is_held(result.structured, result.content, texts)):
        parts.append(as_json(result.structured))
    return "\n".join(parts) if parts else _FOR_THE_USER


def _is_for_model(block: Content) -> bool:
    annotations = block.raw.get("annotations")
    audience = annotations.get("audience") if isinstance(annotations, dict) else None
    return not isinstance(audience, list) or not audience or "assistant" in audience


def _decoded(block: Content) -> str | None:
    """Text that came packed as a blob."""
    if block.data is None or block.text is not None or not block.mime_type:
        return None
    header = Message()
    header["content-type"] = block.mime_type
    if "/" not in block.mime_type or not _TEXT_TYPES.fullmatch(header.get_content_type()):
        return None
    with contextlib.suppress(LookupError, ValueError):  # an unknown charset leaves the placeholder
        return block.data.decode(header.get_content_charset("utf-8"), errors="replace").removeprefix("\ufeff")
    return None


def _is_held(structured: Any, blocks: Sequence[Content], texts: Sequence[str]) -> bool:
    """Whether the blocks already say all that the data do. In doubt they do not: to repeat is better than to lose."""
    wrapped = _unwrapped(structured)
    whole = "\n".join(texts)
    if wrapped in (whole, texts, [block.raw for block in blocks]):
        return True
    parsed = [_parsed(text) for text in texts]
    as_items = [text if value is _NOT_JSON else value for text, value in zip(texts, parsed, strict=True)]
    if structured in parsed or wrapped in parsed or wrapped == as_items:
        return True
    known = {leaf for block in blocks for _, leaf in _leaves(block.raw, "") if isinstance(leaf, str)}
    words = Counter(_WORD.findall(whole.lower()))
    unclaimed = words.copy()
    leaves = [
        (key, leaf)
        for key, leaf in _leaves(structured if isinstance(wrapped, dict | list) else wrapped, "")
        if not isinstance(leaf, str) or leaf not in known
    ]
    one_name = len({key for key, _ in leaves}) == 1
    for key, leaf in leaves:
        is_empty = leaf in (None, "", [], {})
        spelt = [] if is_empty else _WORD.findall(str(leaf).lower())
        unclaimed.subtract(spelt)
        # A value may be there by chance, as in "Found 1 row.", or mean nothing without its name, as a winner's does.
        named = (one_name and isinstance(leaf, str) and spelt) or all(w in words for w in _WORD.findall(key.lower()))
        if not (spelt or is_empty) or not named or any(unclaimed[word] < 0 for word in spelt):
            return False
    return True


def _unwrapped(structured: Any) -> Any:
    return next(iter(structured.values())) if isinstance(structured, dict) and len(structured) == 1 else structured


def _parsed(text: str) -> Any:
    """The JSON that the text is, or that it quotes after some words."""
    for start in (0, *(found.start() for found in [re.search(r"[{\[]", text)] if found)):
        with contextlib.suppress(ValueError, RecursionError):
            return json.JSONDecoder().raw_decode(text, start)[0]
    return _NOT_JSON


def _leaves(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    parts = [(key, value)]
    for name, part in parts:
        if isinstance(part, dict) and part:
            parts.extend(part.items())
        elif isinstance(part, list) and part:
            parts.extend((name, item) for item in part)
        else:
            yield name, part
