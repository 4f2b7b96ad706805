"""Schemas and their refusals in words, for a model or a person."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from jsonschema import ValidationError

from ..helpers.redaction import MASK
from ..helpers.text import shorten, suggest
from .document import Schema
from .normalize import Node
from .shapes import Shape
from .values import json_type, path_text

_LIMITS = {
    "string": {
        "minLength": "at least {} characters",
        "maxLength": "at most {} characters",
        "pattern": "matching the pattern {}",
        "format": "in the format {}",
    },
    "number": {
        "minimum": "at least {}",
        "maximum": "at most {}",
        "exclusiveMinimum": "greater than {}",
        "exclusiveMaximum": "less than {}",
        "multipleOf": "a multiple of {}",
    },
    "array": {"minItems": "at least {} items", "maxItems": "at most {} items", "uniqueItems": "no repeated items"},
    "object": {"minProperties": "at least {} properties", "maxProperties": "at most {} properties"},
}
_ANY_LIMIT = {key: words for group in _LIMITS.values() for key, words in group.items()}


@dataclass(frozen=True)
class Parameter:
    name: str
    type: str
    required: bool
    default: list[Any]  # empty if there is none, since null is a default too
    description: str


def parameters(schema: Schema) -> list[Parameter]:
    root, note = schema.shapes.arguments(), schema.shapes.note
    return [
        Parameter(
            name,
            describe(schema, node, with_limits=True),
            name in root["required"],
            note(node, "default"),
            "".join(note(node, "description")),
        )
        for name, node in root["properties"].items()
    ]


def as_json(value: object, limit: int = 120) -> str:
    return shorten(json.dumps(value, ensure_ascii=False), limit)


def limits(shape: Shape) -> list[str]:
    kind = shape.get("type", "")
    known = _LIMITS.get("number" if kind == "integer" else kind, {})
    return [words.format(shape[key]) for key, words in known.items() if shape.get(key, False) is not False]


def describe(schema: Schema, node: Node, *, with_limits: bool = False, depth: int = 2) -> str:
    """Such as ``array of string or null``."""
    words = []
    for shape in schema.shapes.of(node)[:20]:
        word = shape.get("type", "any JSON value")
        if "enum" in shape:
            word = shorten(" or ".join(map(as_json, shape["enum"])), 600)
        elif word == "array" and depth and "prefixItems" in shape:
            word = f"[{', '.join(describe(schema, item, depth=0) for item in shape['prefixItems'])}]"
        elif word == "array" and depth and isinstance(shape.get("items"), dict):
            word = f"array of {describe(schema, shape['items'], depth=depth - 1)}"
        words.append(f"{word} ({', '.join(bounds)})" if with_limits and (bounds := limits(shape)) else word)
    return " or ".join(dict.fromkeys(words)) or "no value"


def refusal(schema: Schema, errors: list[ValidationError], pins: Mapping[str, Any] | None = None) -> str:
    """For each fault: where it is, what was expected and what came. Pinned values stay out, since a model reads it."""
    if pins:
        _hide(errors, pins)
    lines = dict.fromkeys(line for error in errors for line in _explain(schema, error))
    return "; ".join(list(lines)[:8])


def _hide(errors: Iterable[ValidationError], pins: Mapping[str, Any]) -> None:
    for error in errors:
        path, value = error.absolute_path, error.instance
        # The error of a ``false`` schema lacks the last step of its path, so it is known by its value.
        if path[0] in pins if path else value in pins.values():
            error.instance, error.message = MASK, "it is pinned"
        elif not path and isinstance(value, dict):
            error.instance = {name: MASK if name in pins else item for name, item in value.items()}
            if error.validator == "additionalProperties" and isinstance(error.schema, dict):
                known = {name: part for name, part in error.schema.get("properties", {}).items() if name not in pins}
                error.schema = {**error.schema, "properties": known}  # the refusal suggests these names
                error.instance = {name: item for name, item in value.items() if name not in pins}
        _hide(error.context or (), pins)


def _explain(schema: Schema, error: ValidationError) -> Iterator[str]:
    path, keyword, value = list(error.absolute_path), str(error.validator), error.instance
    rule: Any = error.validator_value
    node: Any = error.schema
    if keyword == "required" and isinstance(value, dict):
        for name in rule:
            if name not in value:
                wanted = describe(schema, node.get("properties", {}).get(name, True))
                yield f"{path_text([*path, name])}: expected {wanted}, but this required property is missing"
    elif keyword == "additionalProperties" and isinstance(value, dict) and "patternProperties" not in node:
        known = node.get("properties", {})
        for name in [name for name in value if name not in known][:5]:
            yield f"{path_text([*path, shorten(name)])}: there is no such property. {suggest(name, known)[:-1]}"
    elif meant := _meant_branch(error):
        for inner in meant:
            yield from _explain(schema, inner)
    else:
        got = "null" if value is None else f"{json_type(value)} {as_json(value)}"
        yield f"{path_text(path)}: expected {_expected(schema, error, keyword)}, got {got}"


def _expected(schema: Schema, error: ValidationError, keyword: str) -> str:
    node: Any = error.schema
    if keyword in _ANY_LIMIT:
        return ("text " if keyword == "pattern" else "") + _ANY_LIMIT[keyword].format(error.validator_value)
    if keyword == "oneOf" and not error.context:
        return "a value that fits exactly one of the alternatives, not several"
    if keyword in ("anyOf", "oneOf") and isinstance(error.instance, dict):
        reasons = dict.fromkeys(line for inner in error.context[:6] for line in _explain(schema, inner))
        return shorten(f"one of several forms ({'; or '.join(reasons)})", 600)
    if keyword in ("type", "enum", "const", "anyOf", "oneOf", "$ref") or node is False:
        return describe(schema, node, with_limits=True)
    if keyword in ("dependentRequired", "additionalProperties", "unevaluatedProperties"):
        return f"other properties ({shorten(error.message, 200)})"
    return f"a value that satisfies {as_json({keyword: error.validator_value}, 200)}"


def _meant_branch(error: ValidationError) -> list[ValidationError]:
    """If the value has the type and tag of just one alternative, that was meant, and these are its errors."""
    branches: dict[object, list[ValidationError]] = {}
    for inner in error.context or ():
        branches.setdefault(inner.relative_schema_path[0] if inner.relative_schema_path else None, []).append(inner)
    near = [errors for errors in branches.values() if not any(map(_rules_out, errors))]
    return near[0] if len(near) == 1 else []


def _rules_out(error: ValidationError) -> bool:
    depth, rule = len(error.relative_path), error.validator_value
    if not depth:
        return error.validator in ("type", "enum", "const", None)
    tag = error.validator == "const" or (error.validator == "enum" and isinstance(rule, list) and len(rule) == 1)
    return depth == 1 and tag
