"""Fits a result to a model: long text in pages, a PDF as text, and a reference to whatever it should not retype."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from ..core.call import Call
from ..core.catalog import NO_SERVER, Catalog, input_error, own_tool
from ..core.lifecycle import Lifecycle
from ..core.source import Request, Source, Wrapper
from ..helpers.text import cut
from ..protocol.payloads import block_text
from ..values.results import Content, ToolResult
from .checks import checked_arguments
from .for_model import masked
from .references import SCHEME, ResultStore
from .rendering import is_pdf, pdf_text

PAGE_CHARS = 40_000
"""What a model gets at once, unless its window or the config says otherwise."""
_WORTH_A_REFERENCE = 2000  # characters
_AROUND = 200  # characters shown on each side of a match in a long line

READER = own_tool(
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


class Paged(Wrapper):
    """The reader is listed if ``page_chars`` is set. Otherwise it is offered to a model with its first page."""

    def __init__(self, inner: Source, lifecycle: Lifecycle, store: ResultStore) -> None:
        super().__init__(inner)
        self._lifecycle, self._store = lifecycle, store

    def derive(self, inner: Catalog, before: Catalog) -> Catalog:
        setup = self._lifecycle.setup
        if inner.tools and any(setup.settings_of(server).config.page_chars for server in inner.servers):
            return inner.with_own([READER])
        return replace(inner, unlisted={**inner.unlisted, READER.spec.name: READER})

    async def call(self, request: Request) -> ToolResult:
        call = request.call
        if request.tool is READER:
            given: dict[str, Any] = await checked_arguments(READER, request)
            return ToolResult(await request.caller.compute(lambda: self._read(_reader_name(call), **given)))
        result = await self.inner.call(request)
        # The attempts tell which server has answered, which call_mcp_tool itself does not.
        config = self._lifecycle.setup.settings_of(call.attempts[-1].server if call.attempts else NO_SERVER).config
        window = None if call.requester is None else call.requester.page_chars
        size, whole, files = config.page_chars or window, result.text, [each for each in result.content if each.data]
        if not (files or size or config.max_result_chars):
            return result
        file_notes: list[str] = []
        if files:
            whole, file_notes = await request.caller.compute(self._with_files, call, whole, files, window)

        def fit(text: str) -> str:
            shown, handle = cut(text, config.max_result_chars), None
            # What a hook took out must not come back as a file.
            notes = file_notes if file_notes and whole in text else []
            is_data = request.tool.spec.name != "search_mcp_tools"
            if window and is_data and len(text) > min(_WORTH_A_REFERENCE, size or window):
                handle = self._store.add(text, size or window)
                notes = [_reference("this whole result", handle), *notes]
            if size and len(shown) > size:
                handle = handle if handle and shown is text else self._store.add(shown, size)
                shown = _page_of(shown, size, 1, handle, _reader_name(call))
                if call.requester is not None:
                    call.requester.offer([READER])
            return "\n".join([shown, *notes])

        text = whole if call.requester is not None and call.requester.defer(fit) else fit(whole)
        return result if text is result.text else replace(result, text=text)

    def _with_files(self, call: Call, text: str, files: list[Content], window: int | None) -> tuple[str, list[str]]:
        """The text with that of each PDF, and a note with each file's reference."""
        notes = []
        for block in files:
            data, label = block.data or b"", block_text(block)
            if is_pdf(block) and label in text:
                shown = masked(call, words := pdf_text(data, call.deadline.remaining))
                is_fit_to_send = shown == words and len(words) <= (
                    window or 0
                )  # a file can be neither masked nor paged
                if not (is_fit_to_send and call.requester and call.requester.takes_file(block)):
                    text = text.replace(label, f"{label}\n{shown}", 1)
            if window and masked(call, as_text := data.decode("latin-1")) == as_text:
                notes.append(_reference(f"{label} as base64", self._store.add(data, window)))
            elif window:  # a mask in base64 would be written to a file unnoticed
                notes.append(f"[{label} holds a secret, so it has no reference.]")
        return text, notes

    def _read(self, reader: str, handle: str, page: int = 1, find: str | None = None) -> str:
        handle = handle.removeprefix(SCHEME)
        if (stored := self._store.get(handle)) is None:
            raise input_error(READER.spec.name, "handle: it is unknown or has expired, so run the first tool again")
        text, size = stored
        if isinstance(text, bytes):
            raise input_error(READER.spec.name, "handle: it is a file's, which can be passed on but not read")
        if not find:
            return _page_of(text, size, int(page), handle, reader)
        pages = _packed(_matches(text, find, size), size)
        if not pages:
            return "No line holds that text."
        again = f"{reader} with the same handle and find, and {{}}"
        return _page(lambda: "\n".join(pages[int(page) - 1]), int(page), len(pages), again)


def _reader_name(call: Call) -> str:
    return READER.spec.name if call.requester is None else call.requester.reader_name()


def _reference(what: str, handle: str) -> str:
    return f"[To pass {what} to a tool, do not copy it, but give {SCHEME}{handle} as the argument.]"


def _page_of(text: str, size: int, number: int, handle: str, reader: str) -> str:
    again = f'{reader} with handle="{handle}", and {{}} or find=a text to look for'
    return _page(lambda: text[(number - 1) * size : number * size], number, -(-len(text) // size), again)


def _page(text: Callable[[], str], number: int, count: int, again: str) -> str:
    if number > count:
        raise input_error(READER.spec.name, f"page: expected at most {count}, got {number}")
    if number == count:
        return text() if count == 1 else f"{text()}\n[Page {number} of {count}, the last.]"
    how = again.format(f"page={number + 1}")
    return f"{text()}\n[Page {number} of {count}. For more, call {how}.]"


def _matches(text: str, wanted: str, size: int) -> Iterator[str]:
    """The lines that hold it, each with its page. A long line, such as compact JSON, is shown around each match."""
    end = 0
    while (at := text.find(wanted, end)) >= 0:
        earliest, after = max(end, at - _AROUND), at + len(wanted)
        start = text.rfind("\n", earliest, at) + 1 or earliest
        end = text.find("\n", after, after + _AROUND)
        end = after + _AROUND if end < 0 else end
        while (split := text.find(wanted, max(after, end - len(wanted) + 1), end + len(wanted) - 1)) >= 0:
            end = split  # that match would be cut in two, so it begins the next excerpt
        yield f"[page {at // size + 1}] {text[start:end]}"


def _packed(lines: Iterator[str], size: int) -> list[list[str]]:
    """Pages of whole lines."""
    pages: list[list[str]] = []
    room = 0
    for line in lines:
        if len(line) > room:
            pages.append([])
            room = size
        pages[-1].append(line)
        room -= len(line) + 1
    return pages
