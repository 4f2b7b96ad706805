"""Parses JSON and TOML files, and reads the values in them with their types checked."""

import difflib
import json
import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeVar

import rapidjson

from ..exceptions import MCPConfigError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

T = TypeVar("T")

_SLIPS = {
    ("```",): "That is a Markdown fence. Remove it, and the one at the end",
    ("NaN", "Infinity"): "That is no number in JSON. Write a number, or leave the key out",
    ("True", "False", "None"): "Write true and false in lower case, and leave out a key that has no value",
}


class _Members(dict[str, Any]):
    """An object that remembers which names came twice, since a plain dict would silently keep the last."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.repeated = [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]


class _Decoder(rapidjson.Decoder):
    start_object, end_object = list, _Members


@contextmanager
def errors_in(place: object, server: str | None = None) -> Iterator[None]:
    """Put the place before the message of each config error that is raised within."""
    try:
        yield
    except MCPConfigError as error:
        raise MCPConfigError(f"{place}: {error}", server=server or error.server) from None
    except RecursionError:
        raise MCPConfigError(f"{place}: its values are nested too deeply. Flatten them.", server=server) from None


def repeated(value: object) -> list[str]:
    """The names that came twice in an object."""
    return value.repeated if isinstance(value, _Members) else []


def parse_document(text: str, path: Path) -> dict[str, Any]:
    """Fractions come back as Decimal, so that the 3.10 in an argument does not turn into 3.1."""
    if path.suffix.lower() in (".yaml", ".yml") and not text.lstrip().startswith("{"):
        raise MCPConfigError('the file is YAML, which is not read. Copy its servers to JSON: {"mcpServers": {...}}.')
    document = _parse_toml(text) if path.suffix.lower() == ".toml" else _parse_json(text)
    if not isinstance(document, dict):
        raise MCPConfigError('the file should hold an object, such as {"mcpServers": {...}}.')
    return document


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise MCPConfigError(f"line {line} of {path.name!r} is not UTF-8 or UTF-16. Save it as UTF-8.") from None
    except (OSError, ValueError) as error:
        why = getattr(error, "strerror", error)
        raise MCPConfigError(f"cannot read {str(path)!r} ({why}). Check the path.") from None


def _parse_toml(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text, parse_float=Decimal)
    except (ValueError, ArithmeticError) as error:
        found = re.search(r"at line (\d+), column (\d+)", str(error))
        rest = text.split("\n")[int(found[1]) - 1][int(found[2]) - 1 :] if found else ""
        advice = _slip(rest) or "Look there for a missing quote or a single backslash"
        raise MCPConfigError(f"bad TOML: {error}. {advice}.") from None


def _parse_json(text: str) -> Any:
    """With comments and trailing commas, which editors allow."""
    if not text.strip():
        raise MCPConfigError('the file is empty. It should hold {"mcpServers": {...}}.')
    mode = rapidjson.PM_COMMENTS | rapidjson.PM_TRAILING_COMMAS
    try:
        return _Decoder(parse_mode=mode, number_mode=rapidjson.NM_DECIMAL)(text)
    except ValueError as error:
        if not (found := re.match(r"Parse error at offset (\d+): (.*?)\.?$", str(error))):
            raise MCPConfigError(f"bad JSON: {error}") from None
        before = text.encode()[: int(found[1])].decode(errors="ignore")
        lines = before.split("\n")
        advice = _slip(text[len(before) :]) or "Look there for a missing comma, double quote or bracket"
        if "escape" in found[2]:
            advice = "That is a single backslash: double it, or use / in paths"
        elif text.lstrip().startswith('"'):
            advice = "The outer braces are missing. Put the whole text between { and }"
        place = f"line {len(lines)}, column {len(lines[-1]) + 1}"
        raise MCPConfigError(f"bad JSON at {place}: {found[2]}. {advice}.") from None


def _slip(rest: str) -> str | None:
    """The cause of a parse error, from the text at its place. Pasted text has characters that only look right."""
    if rest[:1].isascii():
        return next((advice for starts, advice in _SLIPS.items() if rest.startswith(starts)), None)
    return f"There is a {unicodedata.name(rest[0], 'character').lower()} (U+{ord(rest[0]):04X}). Type it anew"


def nearest(key: str, known: Sequence[str]) -> str | None:
    """The known key that this one is likely a misspelling of."""
    spellings = {name.lower().replace("_", ""): name for name in reversed(known)}
    word = key.lower().replace("_", "")
    near = difflib.get_close_matches(word, spellings, n=1, cutoff=0.8)
    near += [name for name in spellings if sorted(name) == sorted(word)]  # difflib misses short ones, like "evn".
    return spellings[near[0]] if near else None


def refuse_misspelt(key: str, known: Sequence[str], where: str = "") -> None:
    if near := nearest(key, known):
        raise MCPConfigError(f"unknown key {where + key!r}. Did you mean {near!r}?")


def switch(entry: Mapping[str, Any], key: str, default: bool) -> bool:
    value = str(default if entry.get(key) is None else entry[key]).lower()
    if value not in ("true", "false"):
        raise MCPConfigError(f"{key} must be true or false.")
    return value == "true"


def choice(entry: Mapping[str, Any], key: str, meanings: Mapping[str, T]) -> T | None:
    """What the key's word means. None if it is absent."""
    if (word := entry.get(key)) is not None and str(word) not in meanings:
        raise MCPConfigError(f"{key} must be one of {', '.join(meanings)}.")
    return meanings.get(str(word))


def names(entry: Mapping[str, Any], key: str) -> list[str] | None:
    """A list of names, which may be written as one string with commas. None if it is absent."""
    value = entry.get(key)
    if isinstance(value, str):
        return [name.strip() for name in value.split(",") if name.strip()]
    if value is not None and not (isinstance(value, list) and all(isinstance(name, str) for name in value)):
        raise MCPConfigError(f'{key} must be a list of names, such as ["one", "other"].')
    return value and [name.strip() for name in value]


def table(entry: Mapping[str, Any], key: str) -> dict[str, Any]:
    value = entry.get(key)
    if value is not None and not isinstance(value, dict):
        raise MCPConfigError(f"{key} must be an object of names and values.")
    return value or {}


def section(document: object, *path: str) -> dict[str, Any]:
    """The object at a path; empty where there is none, since other hosts may use the same keys otherwise."""
    for key in path:
        document = document.get(key) if isinstance(document, dict) else None
    return document if isinstance(document, dict) else {}


def seconds(entry: Mapping[str, Any], key: str, per_second: int = 1) -> float | None:
    """A time limit. None if it is absent or zero."""
    value = entry.get(key)
    if value is None:
        return None
    try:
        if (limit := float(str(value)) / per_second) >= 0:
            return limit or None
    except ValueError:
        pass
    raise MCPConfigError(f"{key} must be a positive number of {'seconds' if per_second == 1 else 'milliseconds'}.")


def plain(value: Any) -> Any:
    """As ``json.loads`` would have given it."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    return float(value) if isinstance(value, Decimal) else value
