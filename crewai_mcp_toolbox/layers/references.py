"""Keeps a client's long and binary results, so that a model can pass one on by its ``mcp-result://`` reference."""

import base64
import secrets
import sys
import threading
from collections import OrderedDict
from typing import Any, NamedTuple

from ..schema.values import leaves

SCHEME = "mcp-result://"
MOST_BYTES = 64 * 1024 * 1024
MOST_RESULTS = 1000
_LONGEST = 100  # characters; no longer text is meant as a reference


class Stored(NamedTuple):
    value: str | bytes
    page_chars: int


class ResultStore:
    """Keeps results up to a limit, and always the newest. The least recently used go first. Any thread may use it."""

    def __init__(self) -> None:
        self._stored: OrderedDict[str, Stored] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def add(self, value: str | bytes, page_chars: int) -> str:
        """Returns its handle."""
        handle = secrets.token_hex(8)
        with self._lock:
            self._stored[handle] = Stored(value, page_chars)
            self._bytes += sys.getsizeof(value)
            while len(self._stored) > MOST_RESULTS or (self._bytes > MOST_BYTES and len(self._stored) > 1):
                self._bytes -= sys.getsizeof(self._stored.popitem(last=False)[1].value)
        return handle

    def get(self, handle: str) -> Stored | None:
        with self._lock:
            if handle in self._stored:
                self._stored.move_to_end(handle)
            return self._stored.get(handle)

    def expand(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments with each reference replaced by what it stands for. Raises ValueError."""
        given = [leaf for leaf in leaves(arguments) if isinstance(leaf, str) and self._is_meant_as_reference(leaf)]
        if not given:
            return arguments
        values = {reference: self._resolve(reference) for reference in set(given)}
        if len(given) > 1 and sum(len(values[reference]) for reference in given) > MOST_BYTES:
            raise ValueError(f"its references stand for more than {MOST_BYTES >> 20} MiB, so pass fewer at once")
        expanded: dict[str, Any] = _replaced(arguments, values)
        return expanded

    def _is_meant_as_reference(self, text: str) -> bool:
        return len(text) <= _LONGEST and ((bare := text.strip()).startswith(SCHEME) or bare in self._stored)

    def _resolve(self, reference: str) -> str:
        """A reference that is only nearly right is refused, since it would be written in place of the data."""
        handle = reference.strip().removeprefix(SCHEME)
        if (stored := self.get(handle)) is None:
            raise ValueError(f"the reference {reference!r} is unknown or has expired, so run the first tool again")
        if reference != SCHEME + handle:
            raise ValueError(f"to pass the result that {reference!r} names, write exactly {SCHEME}{handle}")
        return stored.value if isinstance(stored.value, str) else base64.b64encode(stored.value).decode()


def quotes_reference(arguments: dict[str, Any]) -> bool:
    return any(isinstance(leaf, str) and f'"{SCHEME}' in leaf for leaf in leaves(arguments))


def _replaced(value: Any, texts: dict[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _replaced(item, texts) for key, item in value.items()}
    if isinstance(value, list):
        return [_replaced(item, texts) for item in value]
    return texts.get(value, value) if isinstance(value, str) else value
