"""Reads HTTP bodies and event streams, within a limit on their size."""

import contextlib
from collections.abc import AsyncIterator
from typing import cast

import anyio
import httpx
from httpx_sse import EventSource, ServerSentEvent

_ERROR_BYTES, _ERROR_SECONDS = 1 << 16, 1.0  # for the body of a response whose status has already told the failure
_EVENT_STREAM = httpx.Headers({"content-type": "text/event-stream"})
_DATA = b"data: "
_SHORT_LINE = 1024  # bytes that a comment or an id may have, however low the limit


class TooLarge(Exception):
    """A body or an event is past its limit."""


def content_type(response: httpx.Response) -> str:
    return str(response.headers.get("content-type", "")).partition(";")[0].strip().lower()[:60]


def is_event_stream(response: httpx.Response) -> bool:
    return response.is_success and content_type(response) == "text/event-stream"


def events(response: httpx.Response, limit: int) -> AsyncIterator[ServerSentEvent]:
    """Raises ``TooLarge`` as soon as one event's data passes ``limit``."""
    lines = httpx.Response(200, headers=_EVENT_STREAM, stream=_Lines(response, limit), default_encoding="utf-8-sig")
    return EventSource(lines).aiter_sse()


async def read_whole(response: httpx.Response) -> bytes:
    """Like ``aread``, without httpx's decoders, for which aiohttp has left nothing to do."""
    if response.is_stream_consumed:  # by an auth
        return response.content
    return b"".join([part async for part in cast(httpx.AsyncByteStream, response.stream)])


async def read_start(response: httpx.Response) -> bytes:
    """What a failed response says, as far as that comes promptly. For an event stream, its first event's data."""
    body = b""
    with anyio.move_on_after(_ERROR_SECONDS), contextlib.suppress(httpx.HTTPError, TooLarge):
        if content_type(response) == "text/event-stream":
            async for event in events(response, _ERROR_BYTES):
                if event.data:
                    return event.data.encode()
            return b""
        async for part in response.aiter_bytes():
            if len(body := body + part) >= _ERROR_BYTES:
                break
    return body[:_ERROR_BYTES]


class _Lines(httpx.AsyncByteStream):
    """Measures each event, and ends every line with LF: httpx-sse holds back an event that ends in CR."""

    def __init__(self, response: httpx.Response, limit: int) -> None:
        self._response, self._limit = response, limit
        self._data = 0  # bytes in this event's finished data lines
        self._start, self._length = b"", 0  # of the unfinished line

    async def __aiter__(self) -> AsyncIterator[bytes]:
        after_cr = False
        async for raw in self._response.aiter_bytes():
            chunk = raw.removeprefix(b"\n") if after_cr else raw
            after_cr = raw.endswith(b"\r")
            # Looking for one byte is far quicker than replacing or splitting, and a large event has no line ends.
            if b"\r" in chunk:
                chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            *ended, rest = chunk.split(b"\n") if b"\n" in chunk else [chunk]
            for part in ended:
                data = self._measure(part)
                self._data = data if self._length else 0
                self._start, self._length = b"", 0
            self._measure(rest)
            yield chunk

    def _measure(self, part: bytes) -> int:
        """Add a part to the unfinished line. Returns how large the event's data would be if the line ended here."""
        self._start = (self._start + part[: len(_DATA)])[: len(_DATA)]
        self._length += len(part)
        data = self._data
        if self._start.partition(b":")[0] == b"data":
            data += max(0, self._length - len(_DATA)) + 1
        if data > self._limit + 1 or self._length > self._limit + _SHORT_LINE:
            raise TooLarge
        return data
