"""The values that lock files and checkpoints leave out, since they may be secret or differ on another machine.

This rule is wider than the masker's, and it is part of both stored formats. If it changed, stored files would no
longer match their servers.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from urllib.parse import unquote, urlsplit

from ..helpers.redaction import Redactor

_CREDENTIAL = re.compile(r"key|token|secret|passw|credential|auth|cookie|header|dsn", re.IGNORECASE)


def blank_arguments(arguments: Sequence[str]) -> list[str]:
    return list(map(Redactor().blanker(in_arguments(arguments)), arguments))


def in_arguments(arguments: Sequence[str]) -> Iterator[str]:
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        name, equals, value = argument.partition("=")
        if "://" in argument:
            yield from in_url(value if equals and "://" not in name else argument)
        if equals and _CREDENTIAL.search(name):
            yield from _with_token(value)
        if previous.startswith("-") and "=" not in previous and _CREDENTIAL.search(previous):
            yield from _with_token(argument)


def in_env(given: Mapping[str, str | None], inherit: bool) -> Iterator[str]:
    inherited = {name: value for name, value in os.environ.items() if inherit or "://" in value}
    for name, value in {**inherited, **given}.items():
        if value and "://" in value:
            yield from in_url(value)
        if value and _CREDENTIAL.search(name):
            yield from _with_token(value)
        elif value and name in given and not os.path.isabs(value):
            yield value


def in_headers(headers: Mapping[str, str]) -> Iterator[str]:
    return (part for value in headers.values() for part in _with_token(value))


def in_url(url: str) -> list[str]:
    try:
        parts = urlsplit(url)
    except ValueError:
        return [url]
    values = [pair.partition("=")[2] or pair for pair in parts.query.split("&")]
    found = [parts.password or parts.username or "", *values, *(p for p in parts.path.split("/") if len(p) >= 12)]
    return [*found, *map(unquote, found)]


def _with_token(value: str) -> list[str]:
    return [value, value.rpartition(" ")[2]]
