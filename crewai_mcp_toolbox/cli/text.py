"""A server's text, made safe for a terminal and easy to read."""

import json
import re
from collections.abc import Iterator

# Controls but tab and newline, the marks that reorder a line, and lone surrogates.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_JSON_TOKEN = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"|\{\s*\}|\[\s*\]|[{}\[\],:]|[^\s{}\[\],:"]+')


def printable(text: str) -> str:
    """What a terminal would obey is spelt out, as JSON spells it, so that JSON text stays valid."""
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text.replace("\r\n", "\n"))


def indented_json(text: str) -> str | None:
    """A JSON object or array, indented; or None for other text."""
    try:
        if not isinstance(json.loads(text, parse_int=str, parse_float=str), dict | list):
            return None
    except (ValueError, RecursionError):
        return None
    return "".join(_laid_out(text))


def _laid_out(text: str) -> Iterator[str]:
    """Token by token, since loading and dumping would round numbers and drop repeated keys."""
    depth = 0
    for token in _JSON_TOKEN.findall(text):
        if token in ("{", "[", ","):
            depth += token != ","
            yield f"{token}\n{'  ' * depth}"
        elif token in ("}", "]"):
            depth -= 1
            yield f"\n{'  ' * depth}{token}"
        elif token.startswith('"'):
            yield json.dumps(json.loads(token), ensure_ascii=False) if "\\u" in token else token
        else:
            yield ": " if token == ":" else "".join(token.split())


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
