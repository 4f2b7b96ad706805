"""Bytes to lines and lines to JSON, in linear time and bounded memory."""

import contextlib
import io
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from pydantic_core import from_json

from ..schema.values import MAX_RESULT_DEPTH

EDGE = 512
"""Bytes kept from each end of a line that cannot be read whole, to find out which call it answers."""

_NO_CODE = -32000  # JSON-RPC's "server error"
_ID_AT_END = re.compile(rb'[,{]\s*"id"\s*:\s*"?(\d{1,18})"?\s*(,\s*"jsonrpc"\s*:\s*"2\.0"\s*)?}\s*$')
_OBJECT = re.compile(r'{\s*"')
_MOST_FALSE_STARTS = 32  # in one line; each may cost a pass over it
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def encode(message: dict[str, Any]) -> bytes:
    return _encode(message).encode()


class TooDeep(ValueError):
    """A message is nested past the limit. ``shortened`` is the message with the parts past the limit emptied."""

    def __init__(self, shortened: Any) -> None:
        self.shortened = shortened


def decode(data: bytes) -> Any:
    """Raises ValueError for whatever cannot be read, or is nested more than ``MAX_RESULT_DEPTH`` levels deep.

    All that a server says enters here, so inner code can walk it recursively.
    """
    try:
        return from_json(data, cache_strings="keys")  # it has the same limit on depth
    except ValueError:
        pass
    try:  # slower, but it reads lone surrogates, a BOM and stray bytes inside a string
        message = json.loads(data.decode("utf-8-sig", errors="replace"))
    except RecursionError:
        raise TooDeep(None) from None
    level: list[Any] = [[message]]
    for _ in range(MAX_RESULT_DEPTH + 1):
        members = (member for each in level for member in (each.values() if isinstance(each, dict) else each))
        level = [member for member in members if isinstance(member, dict | list)]
    if not level:
        return message
    for each in level:
        each.clear()
    raise TooDeep(message)


def messages_within(line: bytes) -> Iterator[bytes]:
    """The whole messages in a line that holds other output too, such as a ``print`` with no line end before it."""
    if b'"jsonrpc"' not in line:
        return
    text, position, false_starts = line.decode("latin-1"), 0, 0  # one character for each byte
    while false_starts < _MOST_FALSE_STARTS and (found := _OBJECT.search(text, position)):
        start = found.start()
        try:
            value, position = json.JSONDecoder().raw_decode(text, start)
        except (ValueError, RecursionError):
            if peek(line[start : start + EDGE]).keys() & {"jsonrpc", "result"}:
                return  # a damaged message, whose data must not be taken for messages
            position, false_starts = start + 1, false_starts + 1
        else:
            if "jsonrpc" in value:
                yield line[start:position]


def error_in(message: object) -> dict[str, Any] | None:
    """A message's ``error`` as JSON-RPC wants it, with a code and a message, however the server wrote it."""
    error = message.get("error") if isinstance(message, dict) else None
    if not isinstance(message, dict) or not error:
        return None
    if not isinstance(error, dict):  # its neighbours, such as error_description, may say more
        rest = {key: value for key, value in message.items() if key not in ("jsonrpc", "id", "error", "result")}
        return {"code": _NO_CODE, "message": error if isinstance(error, str) else _encode(error), "data": rest or None}
    code, words = error.get("code"), error.get("message")
    rest = {key: value for key, value in error.items() if key not in ("code", "message")}
    return {
        "code": code if type(code) is int else _NO_CODE,
        "message": words if isinstance(words, str) else _encode(error),
        "data": error.get("data", rest or None) if isinstance(words, str) else None,
    }


def peek(head: bytes) -> dict[str, Any]:
    """The top-level keys that the start of an unreadable message shows."""
    for size in (EDGE, 128, 64, 40, 28):  # a shorter piece may end before the damage
        with contextlib.suppress(ValueError):
            # Digits at the cut go, so that half an id cannot pass for a whole one.
            found = from_json(head[:size].rstrip(b"0123456789"), allow_partial=True)
            return found if isinstance(found, dict) else {}
    return {}


def reply_id(head: bytes, tail: bytes) -> object:
    """The id of an unreadable reply. Python servers write it first, and TypeScript ones last."""
    found = peek(head)
    if "method" in found or b'"jsonrpc"' not in head[:EDGE] + tail[-EDGE:]:
        return None
    match = _ID_AT_END.search(tail[-EDGE:])
    return found.get("id", match and int(match[1]))


class LineFramer:
    """Splits a byte stream at newlines. A line past the limit is reported once, then skipped."""

    def __init__(
        self,
        limit: int,
        on_line: Callable[[bytes], None],
        on_overflow: Callable[[bytes], None],
        on_skipped: Callable[[bytes], None] = lambda tail: None,
    ) -> None:
        self._limit = limit
        self._on_line, self._on_overflow, self._on_skipped = on_line, on_overflow, on_skipped
        self._line = io.BytesIO()  # getvalue() copies nothing, whereas joining a list of parts would
        self._tail: bytes | None = None  # set while skipping

    def feed(self, data: bytes) -> None:
        start = 0
        while (end := data.find(b"\n", start)) >= 0:
            if self._tail is None and not self._line.tell() and end - start <= self._limit:  # a whole line, as most are
                self._on_line(data[start:end])
                start = end + 1
                continue
            self._add(data[start:end])
            line, tail = self._line.getvalue(), self._tail
            self._line, self._tail = io.BytesIO(), None
            if tail is None:
                self._on_line(line)
            else:
                self._on_skipped(tail)
            start = end + 1
        if start < len(data):
            self._add(data[start:])

    def _add(self, part: bytes) -> None:
        if self._tail is not None:
            self._tail = (self._tail + part[-EDGE:])[-EDGE:]
            return
        self._line.write(part)
        if self._line.tell() > self._limit:
            line, self._line = self._line.getvalue(), io.BytesIO()
            self._tail = line[-EDGE:]
            self._on_overflow(line[:EDGE])
