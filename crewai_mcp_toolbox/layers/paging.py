"""Long results in pages, and the tool with which a model reads the rest."""

import secrets
import sys
import threading
from collections import OrderedDict
from dataclasses import replace
from typing import Any

from ..core.catalog import Catalog, input_error, own_tool
from ..core.lifecycle import Lifecycle
from ..core.source import Request, Source, Wrapper
from ..values.results import ToolResult
from .checks import checked_arguments

MOST_BYTES = 64 * 1024 * 1024
MOST_RESULTS = 1000
_AROUND = 200  # characters shown on each side of a match in a long line

_READER = own_tool(
    "read_mcp_result",
    "Read more of a long tool result: a page, or the lines that hold a text.",
    {
        "handle": {"type": "string", "description": "The handle that came with the result."},
        "page": {"type": "integer", "minimum": 1, "description": "The page to read."},
        "find": {"type": "string", "description": "A literal text. Only the lines that hold it are given."},
    },
    ["handle"],
    readOnlyHint=True,
)


class Pages:
    """The latest long results of one client. The newest is always kept, and the least recently read go first."""

    def __init__(self) -> None:
        self._texts: OrderedDict[str, tuple[str, int]] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def add(self, text: str, size: int) -> str:
        """Returns its first page."""
        handle = secrets.token_hex(8)
        with self._lock:
            self._texts[handle] = (text, size)
            self._bytes += sys.getsizeof(text)
            while len(self._texts) > MOST_RESULTS or (self._bytes > MOST_BYTES and len(self._texts) > 1):
                self._bytes -= sys.getsizeof(self._texts.popitem(last=False)[1][0])
        return _page(text, size, 1, f'handle="{handle}"')

    def read(self, handle: str, page: int | None = None, find: str | None = None) -> str:
        """Raises MCPToolInputError."""
        with self._lock:
            if handle not in self._texts:
                raise input_error(
                    _READER.spec.name, "handle: it is unknown or has expired, so run the first tool again"
                )
            self._texts.move_to_end(handle)
            text, size = self._texts[handle]
        if not find:
            return _page(text, size, int(page or 1), f'handle="{handle}"')
        found = _lines_with(text, find, size)
        return _page(found, size, int(page or 1), "the same handle and find") if found else "No line holds that text."


class Paged(Wrapper):
    def __init__(self, inner: Source, lifecycle: Lifecycle, pages: Pages) -> None:
        super().__init__(inner)
        self._lifecycle, self._pages = lifecycle, pages

    def derive(self, inner: Catalog, before: Catalog) -> Catalog:
        setup = self._lifecycle.setup
        pages = any(setup.settings_of(server).config.page_chars for server in inner.servers)
        return inner.with_own([_READER]) if pages and inner.tools else inner

    async def call(self, request: Request) -> ToolResult:
        if request.tool is _READER:
            given: dict[str, Any] = await checked_arguments(_READER, request)
            return ToolResult(await request.caller.compute(lambda: self._pages.read(**given)))
        result = await self.inner.call(request)
        attempts = request.call.attempts  # they tell which server has answered, which a search's tool does not
        size = self._lifecycle.setup.settings_of(
            attempts[-1].server if attempts else request.tool.spec.server
        ).config.page_chars
        if size is None or len(result.text) <= size:
            return result
        return replace(result, text=self._pages.add(result.text, size))


def _page(text: str, size: int, number: int, again: str) -> str:
    count = -(-len(text) // size)
    if number > count:
        raise input_error(_READER.spec.name, f"page: expected at most {count}, got {number}")
    piece = text[(number - 1) * size : number * size]
    if number == count:
        return piece if count == 1 else f"{piece}\n[Page {number} of {count}, the last.]"
    return (
        f"{piece}\n[Page {number} of {count}. For more, call read_mcp_result with {again}, and page={number + 1}"
        f"{' or find=a text to look for' if again.startswith('handle') else ''}.]"
    )


def _lines_with(text: str, wanted: str, size: int) -> str:
    """Each with the page that it is on. A long line, such as compact JSON, is shown only around each match."""
    lines, end = [], 0
    while (at := text.find(wanted, end)) >= 0:
        earliest, latest = max(end, at - _AROUND), at + len(wanted) + _AROUND
        start = text.rfind("\n", earliest, at) + 1 or earliest
        end = text.find("\n", at + len(wanted), latest)
        end = latest if end < 0 else end
        lines.append(f"[page {at // size + 1}] {text[start:end]}")
    return "\n".join(lines)
