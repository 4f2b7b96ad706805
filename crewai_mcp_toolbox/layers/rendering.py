"""The text that a model is to read of a result. No I/O."""

import base64
import contextlib
import io
import re
from collections.abc import Callable, Sequence
from email.message import Message
from typing import Any

from pydantic_core import from_json

from ..helpers.text import encodable
from ..protocol.payloads import NO_DETAILS, NOTHING, as_json, block_text, result_text
from ..schema.values import comparable
from ..values.results import Content, ToolResult

_FOR_THE_USER = "The result is meant for the user, and is not shown to you."
_TEXT_TYPES = re.compile(r"text/.*|application/(.*\+)?(x-)?(json|ndjson|jsonl|xml|yaml|toml|csv|sql|javascript|sh)")
_WRAPPERS = {"result", "content"}  # the keys under which SDKs put a value that is no object
_SHORT = 200  # characters


def is_plain(result: ToolResult) -> bool:
    """Whether ``for_model`` would change nothing, as for most results. Quick, however large it is."""
    if len(result.content) != 1 or (block := result.content[0]).text is not result.text or "annotations" in block.raw:
        return False
    wrapped = _unwrapped(result.structured, result.text)
    is_held = result.structured is None or (type(wrapped) in (str, int, float) and str(wrapped) == result.text)
    return is_held and result.text.isascii()


def is_rewritten(result: ToolResult) -> bool:
    """Whether a middleware has changed the text that the server's blocks make."""
    return bool(result.content) and result_text(result.content, result.structured) not in result.text


def for_model(result: ToolResult) -> ToolResult:
    """Leave out the blocks that are not meant for a model, and add the structured data unless the text holds them."""
    shown = tuple(block for block in result.content if _is_for_model(block))
    text, original = result.text, result_text(result.content, result.structured)
    if original and original in text:  # a middleware may have put words around it
        text = text.replace(original, _rendered(result), 1)
    else:  # a middleware wrote it, and what it took out must not come back
        for block in result.content:
            text = text if _is_for_model(block) else text.replace(block_text(block), "")
    return ToolResult(encodable(text), shown, result.structured, result.meta)


def is_pdf(block: Content) -> bool:
    """By the bytes, since servers mislabel files."""
    return block.data is not None and block.data.startswith(b"%PDF-")


def pdf_text(data: bytes, seconds_left: Callable[[], float]) -> str:
    """The text of its pages, or a note on why there is none. It reads for as long as the call has time."""
    import pypdf  # here, since most programs never get a PDF

    texts: list[str] = []
    try:
        for page in (pages := pypdf.PdfReader(io.BytesIO(data)).pages):
            if texts and seconds_left() <= 0:
                texts.append(f"[There was time to read only {len(texts)} of the PDF's {len(pages)} pages.]")
                break
            texts.append(page.extract_text())
    except Exception as error:  # pypdf raises many kinds for a broken or encrypted file
        texts.append(f"[The PDF could not be read from page {len(texts) + 1} on ({type(error).__name__}).]")
    return encodable("\n\n".join(texts).strip()) or "[The PDF has no text. It may be a scan.]"


def as_sent(result: ToolResult) -> dict[str, Any]:
    """The result as the protocol writes it. If a middleware has changed its text, that replaces the blocks of text."""
    blocks = [block.raw if _is_unchanged(block) else _raw(block) for block in result.content]
    if result.text != (original := result_text(result.content, result.structured)) and (
        original or result.text not in (NOTHING, NO_DETAILS)
    ):
        others = [raw for block, raw in zip(result.content, blocks, strict=True) if block.data is not None]
        blocks = [{"type": "text", "text": result.text}, *others]
    data = _restated(result) if result.structured is not None and is_rewritten(result) else result.structured
    structured = {} if data is None else {"structuredContent": data}
    return {"content": blocks, **structured, **({"_meta": result.meta} if result.meta else {})}


def _restated(result: ToolResult) -> Any:
    """Structured data made from the new text, if it can be. The old data hold what the middleware took out."""
    parsed, old = _parsed(result.text), result.structured
    if isinstance(old, dict) and len(old) == 1 and (key := next(iter(old))) in _WRAPPERS:
        return {key: result.text if isinstance(old[key], str) else parsed}
    return parsed if isinstance(parsed, dict) else None


def _is_unchanged(block: Content) -> bool:
    inner = block.raw.get("resource") or block.raw
    return bool(block.raw) and (block.text is None or not isinstance(inner, dict) or inner.get("text") == block.text)


def _raw(block: Content) -> dict[str, Any]:
    """For a block that a middleware has made, or whose text it has changed."""
    if block.type in ("image", "audio") and block.data is not None:
        return {"type": block.type, "data": base64.b64encode(block.data).decode(), "mimeType": block.mime_type}
    return {"type": "text", "text": block_text(block)}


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
    """Whether the blocks spell out the very data. Shared words prove nothing, and to repeat is better than to lose."""
    whole = "\n".join(texts)
    wrapped = _unwrapped(structured, whole)
    if wrapped in (whole, texts, [block.raw for block in blocks]):
        return True
    parsed = [_parsed(text) for text in texts]
    quoted = [_quoted(text) for text, value in zip(texts, parsed, strict=True) if value is text]
    return any(
        candidate == data and comparable(candidate) == comparable(data)  # Python alone takes true for 1
        for data, candidates in ((structured, [*parsed, *quoted]), (wrapped, [*parsed, parsed, *filter(None, quoted)]))
        for candidate in candidates
    )


def _unwrapped(structured: Any, text: str) -> Any:
    """The value of an object's only key. A short answer such as "Ada" may mean little without a key like "winner"."""
    if isinstance(structured, dict) and len(structured) == 1:
        ((key, value),) = structured.items()
        if key in _WRAPPERS or len(text) > _SHORT:
            return value
    return structured


def _parsed(text: str) -> Any:
    """The JSON value that the text is, or else the text."""
    try:
        return from_json(text)
    except ValueError:
        return text


def _quoted(text: str) -> Any:
    """The JSON object or array that the text quotes among other words, if any."""
    start, end = re.search(r"[{\[]", text), max(text.rfind("}"), text.rfind("]"))
    value = _parsed(text[start.start() : end + 1]) if start else None
    return None if isinstance(value, str) else value
