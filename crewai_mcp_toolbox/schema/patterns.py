"""Runs a server's regular expressions within a time limit, since an ordinary one can take exponential time."""

import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache

import regex

_SECONDS = 0.1  # of processor time, for all the patterns of one check
_QUICK = 0.001
_LONGEST_TEXT = 100_000  # the library looks at its clock too rarely in a longer one
_LARGEST_PATTERN = 50_000


class _Budget(threading.local):
    left: float | None = None


_budget = _Budget()


@contextmanager
def time_limit() -> Iterator[None]:
    """All the searches inside share one limit, also where these blocks are nested."""
    if _budget.left is not None:
        yield
        return
    _budget.left = _SECONDS
    try:
        yield
    finally:
        _budget.left = None


def search(pattern: str, text: str) -> bool | None:
    """Whether the pattern is found, or None if there is no time to tell."""
    left, found = _SECONDS if _budget.left is None else _budget.left, None
    if left <= 0 or len(text) > _LONGEST_TEXT or (engine := compiled(pattern)) is None:
        return None
    began = time.thread_time()
    # Most searches take microseconds. They keep the GIL, because getting it back from a busy thread takes 5 ms.
    for seconds, concurrent in ((_QUICK, False), (left, True)):
        with suppress(TimeoutError, MemoryError):
            found = engine.search(text, timeout=seconds, concurrent=concurrent) is not None
            break
    if _budget.left is not None:
        _budget.left = 0 if found is None else left - (time.thread_time() - began)
    return found


@lru_cache(maxsize=1024)
def compiled(pattern: str) -> "regex.Pattern[str] | None":
    with suppress(Exception):
        if _unrolled_size(pattern) <= _LARGEST_PATTERN:
            return regex.compile(pattern, cache_pattern=False)
    return None


def _unrolled_size(pattern: str) -> int:
    """The library writes ``x{1000}`` out as it compiles, with no time limit, and nested counts multiply."""
    sizes, last = [0], 1
    for token in re.findall(r"\\[xu]\{\w+\}|\\.|\[(?:\\.|[^]\\])*\]|\{\d+|.", pattern, re.DOTALL):
        if token == "(":
            sizes.append(0)
        elif token[0] == "{" and token[1:]:
            sizes[-1] += last * int(token[1:])
        else:
            last = sizes.pop() if token == ")" and len(sizes) > 1 else 1
            sizes[-1] += last
    return sum(sizes)
