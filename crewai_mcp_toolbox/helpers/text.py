"""Small helpers for wording messages."""

import contextlib
import difflib
import json
from collections.abc import Iterable
from typing import Any


def suggest(word: object, choices: Iterable[str], *, listed: int = 25) -> str:
    """A sentence that names the nearest choices, or failing that the first few."""
    names = list(choices)
    if near := difflib.get_close_matches(str(word), names, n=3):
        return f"Did you mean {' or '.join(map(repr, near))}?"
    more = f" and {len(names) - listed} more" if len(names) > listed else ""
    return f"Available: {', '.join(names[:listed])}{more}." if names else "There are none."


def cut(text: str, limit: int | None) -> str:
    """At most ``limit`` characters of the text, and a note of how many were left out."""
    if limit is None or len(text) <= limit:
        return text
    return f"{text[:limit]}\n[{len(text) - limit} of {len(text)} characters cut]"


def shorten(text: str, limit: int = 120) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


def short_repr(value: object) -> str:
    """A user's value, for an error about it."""
    try:
        return shorten(repr(value))
    except (ValueError, RecursionError):  # Python writes out neither a number of 4,300 digits nor a very deep list.
        return f"a very large {type(value).__name__}"


def encodable(text: str) -> str:
    """With U+FFFD for each half of a surrogate pair that stands alone. JSON can carry one, and UTF-8 cannot."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def encodable_within(value: Any) -> Any:
    """The same for every string of a JSON value. It gives the very value if all is well."""
    with contextlib.suppress(RecursionError):
        text = json.dumps(value, ensure_ascii=False)
        if (clean := encodable(text)) != text:
            return json.loads(clean)
    return value
