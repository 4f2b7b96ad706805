"""Decides which of the values that we give a server are secret, and masks them in what the server says.

A value is secret if its name says so, if it is a URL's password, or if it looks like a key. An ordinary word, host or
path is not, since a model must be able to read it and write it back.
"""

import base64
import contextlib
import html
import json
import os
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any
from urllib.parse import quote, quote_plus, unquote, urlsplit

Secret = tuple[str, str]
"""A name, which the mask shows, and a value."""

MASK = "***"  # stands for what has no name, and for what differs between machines
_NAMED_MASK = re.compile(r"\[secret:[\w.-]{1,64}\]")
_SHORTEST = 6  # masking shorter values, such as "1" or "admin", would shred every text
_MOST_LEARNED = 64

# These three are matched against a name in snake case.
_SECRET_NAME = re.compile(
    r"(token|secret|passw(or)?d|passphrase|credential|cookie|(api|access|private)_?key)s?\d*(_|$)"
    r"|(^|_)(authorization|bearer|jwt|pat|pass|pwd|pw|creds|sig|signature)\d*(_|$)"
)
_DOUBTFUL_NAME = re.compile(r"(^|_)(keys?|auth)\d*(_|$)")
_PLAIN_NAME = re.compile(
    r"(^|_)(ids?|name|user|username|email|url|uri|host|domain|endpoint|port|file|path|dir|sock|mode|type|method"
    r"|provider|region|server|address|issuer|audience|realm|algorithm|backend|encoding|store"
    r"|scopes?|prefix|enabled|limit|ttl|timeout|expiry|version|commit|sha|hash|revision)$"
    r"|(^|_)(project|space|issue|sort|partition|primary|foreign|object|cache|public)_?keys?$|(^|_)max_"
)
_PLACEHOLDERS = {"password", "postgres", "secret", "example", "changeme", "default", "disabled", "enabled", "required"}
_KEY_PREFIX = re.compile(r"([sr]k[-_]|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|hf_|AKIA|AIza|eyJ)(?=.*[A-Z\d])\S{12,}")
_HOST_OR_FILE = re.compile(r"[\w.@~:/\\-]+\.[a-z]{2,12}(:\d+)?")
_PATH = re.compile(r"(~|\.{0,2}|[A-Za-z]:)[\\/]")
_UUID = re.compile(r"[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}", re.IGNORECASE)
_URL = re.compile(r"(?<![\w+.-])[\w+.-]+://[^\s\"]+")
_PASSWORD = re.compile(  # in a URL, where it may be unescaped, or in MySQL's user:password@tcp(host)
    r"(?:://[^\s:/@\[]*:(?!\d+[/?])|^[\w.-]+:(?=\S+@tcp\())([^\s@]{1,200}(?:@[^\s@/?]{1,200})*)@"
)
_SETTING = re.compile(r"""(?<![\w.-])([\w.-]+) ?[=:] ?("[^"]*"|'[^']*'|(?i:bearer |basic |token )?[^\s;&,]+)""")
_PLAIN_SEGMENT = re.compile(r"|mcp|sse|api|messages?|v\d+")

_ESCAPES: tuple[Callable[[str], str], ...] = (
    str,
    lambda text: json.dumps(text)[1:-1],
    lambda text: json.dumps(text, ensure_ascii=False)[1:-1],
    lambda text: text.replace("/", "\\/"),  # as PHP writes JSON
    lambda text: text.translate({ord(c): f"\\u{ord(c):04x}" for c in "<>&"}),  # as Go does
    lambda text: repr(text)[1:-1],
    partial(quote, errors="replace"),
    partial(quote, safe="", errors="replace"),
    partial(quote_plus, errors="replace"),
    html.escape,
)


class Redactor:
    """Call it on a text to put ``[secret:NAME]`` in the place of each secret. Any thread may use it."""

    def __init__(self, secrets: Iterable[Secret] = ()) -> None:
        self.given: dict[str, str] = {}  # what the user's env or headers function last gave, secret or not
        self._fixed = _masks(secrets)
        self._learned: dict[Secret, dict[str, str]] = {}
        self._masks = self._fixed  # replaced whole, so that reading needs no lock
        self._lock = threading.Lock()

    def learn(self, secrets: Iterable[Secret]) -> None:
        """Add secrets that rotate, such as tokens. Of the name that has the most, the oldest make room."""
        with self._lock:
            before = set(self._learned)
            for secret in secrets:
                self._learned[secret] = self._learned.pop(secret, {}) or _masks([secret])
            while len(self._learned) > _MOST_LEARNED:
                commonest = Counter(name for name, _ in self._learned).most_common(1)[0][0]
                del self._learned[next(secret for secret in self._learned if secret[0] == commonest)]
            if before != self._learned.keys():
                self._masks = {
                    text: mask for each in (*self._learned.values(), self._fixed) for text, mask in each.items()
                }

    def __call__(self, text: str, also: Iterable[Secret] = ()) -> str:
        """``also`` holds further secrets, for this text alone."""
        return _replaced(text, {**self._masks, **_masks(also)})

    def within(self, value: Any, also: Iterable[Secret] = ()) -> Any:
        """Mask every string and key of a JSON value. A value that holds no secret is returned itself."""
        masks = {**self._masks, **_masks(also)} if also else self._masks
        whole = "\0".join(_strings(value)) if masks else ""
        if not (masks := {text: mask for text, mask in masks.items() if text in whole}):
            return value
        pending: list[Any] = [top := [value]]
        while pending:
            parent = pending.pop()
            for place, item in parent.items() if isinstance(parent, dict) else enumerate(parent):
                if isinstance(item, str):
                    parent[place] = _replaced(item, masks)
                elif isinstance(item, dict):
                    parent[place] = {_replaced(k, masks) if isinstance(k, str) else k: v for k, v in item.items()}
                    pending.append(parent[place])
                elif isinstance(item, list | tuple):
                    parent[place] = list(item)
                    pending.append(parent[place])
        return top[0]

    def blanker(self, values: Iterable[str]) -> Callable[[str], str]:
        """A function that puts ``***`` in the place of each secret, and of each of these values."""
        return partial(_replaced, masks=dict.fromkeys([*self._masks, *_masks(("", each) for each in values)], MASK))


def find_mask(value: Any) -> str | None:
    """The first ``[secret:NAME]`` that is found in a JSON value."""
    match = next(filter(None, map(_NAMED_MASK.search, _strings(value))), None)
    return match[0] if match else None


def _strings(value: Any) -> list[str]:
    found, parts = [], [value]
    for part in parts:
        if isinstance(part, str):
            found.append(part)
        elif isinstance(part, dict):
            parts += part
            parts += part.values()
        elif isinstance(part, (list, tuple)):
            parts += part
    return found


def _masks(secrets: Iterable[Secret]) -> dict[str, str]:
    """The mask for each spelling of each secret. Lines count alone, since servers indent and prefix them."""
    return {
        spelling: "[secret:" + (re.sub(r"[^\w.-]", "_", name).strip("-")[:64] or "value") + "]"
        for name, value in secrets
        for line in value.splitlines()
        if len(line) >= _SHORTEST
        for spelling in _spellings(line)
    }


def _spellings(value: str) -> set[str]:
    """The value escaped up to twice, and in hex and base64. For a usual key the escapes change nothing."""
    raw = value.encode(errors="replace")
    found = {escape(once) for once in {escape(value) for escape in _ESCAPES} for escape in _ESCAPES} | {raw.hex()}
    for encode in (base64.b64encode, base64.urlsafe_b64encode):
        found.add(encode(raw).decode().rstrip("="))
        for before in range(3):  # within longer data, take the characters that no neighbouring byte affects
            found.add(encode(bytes(before) + raw).decode()[(before * 4 + 2) // 3 : (before + len(raw)) * 4 // 3])
    return found


def _replaced(text: str, masks: Mapping[str, str]) -> str:
    """Secrets that overlap share one mask, so that no part of either shows."""
    spans = []
    for spelling, mask in masks.items():
        start = text.find(spelling)
        while start >= 0:
            spans.append((start, -len(spelling), mask))
            start = text.find(spelling, start + len(spelling))
    kept: list[str] = []
    position = 0
    for start, minus_length, mask in sorted(spans):
        if start >= position:
            kept += (text[position:start], mask)
        position = max(position, start - minus_length)
    return "".join([*kept, text[position:]]) if kept else text


def secrets_in(values: Mapping[str, Any]) -> list[Secret]:
    """The secrets among named values, such as ``env``, headers or pins, at any depth."""
    found: list[Secret] = []
    pending: list[tuple[str, Any]] = list(values.items())
    while pending:
        name, value = pending.pop()
        if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
            with contextlib.suppress(ValueError, RecursionError):
                value = json.loads(value)
        if isinstance(value, Mapping):
            pending += [(str(key), item) for key, item in value.items()]
            if _SECRET_NAME.search(_snake_case(name)):  # as in {"tokens": {"prod": ...}}
                pending += [(f"{name}.{key}", item) for key, item in value.items() if isinstance(item, str)]
        elif isinstance(value, list | tuple):
            pending += [(name, item) for item in value]
        elif isinstance(value, str) or type(value) is int:
            found += _secrets_of(name, str(value).strip())
    return [secret for secret in dict.fromkeys(found) if len(secret[1]) >= _SHORTEST]


def argument_secrets(arguments: Sequence[str]) -> list[Secret]:
    """The secrets on a command line. An option names the word after it."""
    found = []
    for previous, word in zip(["", *arguments], arguments, strict=False):
        name, value = previous if re.fullmatch(r"--?[\w.-]+", previous) else "argument", word
        if word.startswith("-") and ("=" in word or word.startswith("--")):
            name, _, value = word.partition("=")
        found += secrets_in({name.lstrip("-"): value})
    return found


def url_secrets(url: str) -> list[Secret]:
    """The secrets in a server's own address. Hosted servers often take a UUID there as the key."""
    return [*secrets_in({"url": url}), *(("url", match[0]) for match in _UUID.finditer(url))]


def _secrets_of(name: str, value: str) -> Iterator[Secret]:
    if _URL.fullmatch(value) is None:
        yield from _credentials(name, value)
    parts = [*_PASSWORD.findall(value)]
    for url in _URL.findall(value):
        user, _, rest = url.partition("://")[2].partition("/")
        words = (user.rpartition("@")[0].partition(":")[0], *re.split(r"[/?&=#]", rest))
        parts += [word for word in words if _looks_like_key(unquote(word))]
    yield from ((name, each) for part in parts if part.lower() not in _PLACEHOLDERS for each in (part, unquote(part)))
    # A query, a connection string, a cookie or a header line holds values with names of their own.
    is_cookie = "cookie" in name.lower()
    for inner, part in _SETTING.findall(_URL.sub(lambda url: re.sub(r"^[^?;#]*.?", " ", url[0]), value)):
        for spelling in {part.strip("\"'"), unquote(part)}:
            yield from _credentials(name if is_cookie else inner, spelling)


def _credentials(name: str, value: str) -> Iterator[Secret]:
    """The value if it is secret, and the token or password inside an ``Authorization`` value."""
    scheme, _, token = value.partition(" ")
    if scheme.lower() in ("bearer", "basic", "token") and token and " " not in token:
        if _is_secret(name, token) or scheme.lower() == "bearer":
            yield name, token
            with contextlib.suppress(ValueError):
                user, _, password = base64.b64decode(token if scheme.lower() == "basic" else "").decode().partition(":")
                yield name, password or user
    elif _is_secret(name, value):
        yield from ((name, line) for line in value.splitlines() if not line.startswith("-----"))


def _is_secret(name: str, value: str) -> bool:
    name = _snake_case(name)
    is_path = _PATH.match(value) is not None
    if value.lower() in _PLACEHOLDERS or (is_path and (_HOST_OR_FILE.fullmatch(value) or os.path.exists(value))):
        return False
    if _PLAIN_NAME.search(name):
        return _KEY_PREFIX.fullmatch(value) is not None
    if _SECRET_NAME.search(name) or "PRIVATE KEY-----" in value:
        return True
    if _DOUBTFUL_NAME.search(name):
        return not re.fullmatch(r"[A-Za-z]{1,12}|[A-Z]+-\d+", value)  # a word, or a ticket's key
    return not is_path and _looks_like_key(value)


def _looks_like_key(value: str) -> bool:
    """Whether it has a well-known prefix, or a long run that changes case or kind more often than words do."""
    if _KEY_PREFIX.fullmatch(value):
        return True
    if _HOST_OR_FILE.fullmatch(value) or not re.fullmatch(r"[\w.~+/:-]+=*", value):
        return False
    return any(
        len(run) <= 3.5 * len(re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", run)) or re.fullmatch(r"[\da-f]{32,}", run)
        for run in re.findall(r"[A-Za-z\d]{16,}", value)
    )


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z\d])(?=[A-Z])|[\W_]+", "_", name).lower()


def safe_url(url: str) -> str:
    """The URL without user, query or unusual path segments, since some services put the key in the path."""
    parts = urlsplit(url)
    path = "/".join(part if _PLAIN_SEGMENT.fullmatch(part) else MASK for part in parts.path.split("/"))
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}"
