"""Turns what was typed in a field into the value that was meant."""

import contextlib
import json
import math
import re
from collections.abc import Collection
from decimal import Decimal
from typing import Any

from .markup import printable
from .parameters import Parameter, as_json

EMPTY = "Send empty if blank"
AS_JSON = "Read as JSON"
KEEP_BREAK = "Send the line break too"
NO_CHOICE = "(left out)"
LEFT_OUT = object()

INTEGER = re.compile(r"([+-]?[0-9]{1,4000})(\.0*)?")
NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")


class EntryError(ValueError):
    """A field cannot be read."""


def takes_text(parameter: Parameter) -> bool:
    return bool(parameter.kinds & {"string", "any"})


def takes_json(parameter: Parameter) -> bool:
    return bool(parameter.kinds & {"object", "array"}) and not takes_text(parameter)


def ticks_for(parameter: Parameter) -> list[str]:
    """The boxes under a text field, for the values that plain text cannot spell."""
    if not takes_text(parameter):
        return []
    others = [value for value in parameter.listed if not isinstance(value, str) and [value] != parameter.default]
    return [EMPTY, AS_JSON, KEEP_BREAK] if others or parameter.kinds != {"string"} else [EMPTY, KEEP_BREAK]


def choices_for(parameter: Parameter) -> dict[str, Any]:
    """Each listed value under its label. If plain labels could be mistaken for each other, all are written as JSON."""
    labels = [value if isinstance(value, str) else as_json(value) for value in parameter.listed]
    is_plain = all(label and label == label.strip() and label.isprintable() for label in labels)
    if not is_plain or len({NO_CHOICE, *labels}) <= len(labels):
        labels = [printable(as_json(value)) for value in parameter.listed]
    return dict(zip(labels, parameter.listed, strict=True))


def read_choice(parameter: Parameter, text: str) -> Any:
    """The value whose label was picked or typed, or ``LEFT_OUT``."""
    if (label := text.strip()) in ("", NO_CHOICE):
        return LEFT_OUT
    if label not in (choices := choices_for(parameter)):
        raise EntryError(f"{parameter.name}: {as_json(label)} is not in its list. Pick one of the values.")
    return choices[label]


def read_entry(parameter: Parameter, text: str, ticks: Collection[str] = ()) -> Any:
    """The value, or ``LEFT_OUT``. What fits no reading stays text, so that the client says what it expected."""
    word = text.strip()
    if not text and EMPTY in ticks:
        return ""
    if takes_text(parameter) and AS_JSON not in ticks:
        # One line and a line break is most often a name, followed by an Enter that was meant to call the tool.
        if "\n" in text and "\n" not in word and KEEP_BREAK not in ticks:
            raise EntryError(
                f'{parameter.name}: it starts or ends with a line break. Delete that, or tick "{KEEP_BREAK}".'
            )
        return text or LEFT_OUT
    if not word:
        return LEFT_OUT
    if word in parameter.listed:
        return word
    if whole := INTEGER.fullmatch(word):
        return int(whole[1])
    if NUMBER.fullmatch(word):
        number = read_float(parameter.name, word)
        is_whole = "number" not in parameter.kinds and number.is_integer()
        return int(Decimal(word)) if is_whole else number
    if AS_JSON in ticks or takes_json(parameter) or word in ("true", "false", "null"):
        return read_json(parameter.name, text)
    return text


def read_float(name: str, word: str) -> float:
    number = float(word)
    with contextlib.suppress(ArithmeticError):  # an exponent that is too large even for a Decimal
        if math.isfinite(number) and Decimal(repr(number)) == Decimal(word):
            return number
    raise EntryError(f"{name}: the number {word} cannot be sent exactly. It would become {number!r}.")


def read_json(name: str, text: str) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found:
                raise ValueError(f"the key {key!r} is given twice")
            found[key] = value
        return found

    try:
        return json.loads(text, object_pairs_hook=without_repeats, parse_float=lambda word: read_float(name, word))
    except EntryError:
        raise
    except json.JSONDecodeError as error:
        start = max(0, error.colno - 30)
        excerpt = text.split("\n")[error.lineno - 1][start : start + 45].replace("\t", " ")
        where = f"line {error.lineno}, column {error.colno}"
        pointer = f"{excerpt}\n{'^':>{error.colno - start}}"
        raise EntryError(f"{name}: bad JSON at {where}: {error.msg.removesuffix(' at')}.\n\n{pointer}") from None
    except (ValueError, RecursionError) as error:
        raise EntryError(f"{name}: bad JSON: {error}.") from None
