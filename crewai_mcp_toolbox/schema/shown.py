"""The schema that a model is shown: with no references, no combinator at the root and only safe names."""

import itertools
import json
import re
import unicodedata
from collections.abc import Collection, Iterator
from typing import Any

from .document import Schema
from .normalize import DEFS, Node
from .patterns import time_limit
from .shapes import Shape, fields, item_node, other_values, property_node
from .values import MAX_DEPTH, is_deeper
from .wording import as_json, describe, limits

MAX_NODES = 1000
_MOST_LEVELS = 8
_SCALARS = ("string", "number", "boolean")
_COPIED = {"type", "enum", "format", "uniqueItems", "multipleOf"}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_COUNTS = {f"{end}{what}" for end in ("min", "max") for what in ("Length", "Items", "Properties")}
_ANYTHING = {"description": "Any JSON value."}  # llama.cpp reads a bare {} as any object
_MOST_COUNTED = 100  # local servers unroll a count into their grammar, and refuse the request if that grows too large
_MOST_STRICT_CHOICES = 1000  # OpenAI's limit on the enum values of one strict tool
_NO_BOUND = 2**53 - 1  # what JavaScript servers write for an integer that has no bound
_LONGEST = 64
_SAFE = re.compile(rf"[A-Za-z0-9_.-]{{1,{_LONGEST}}}")  # Anthropic's rule for property names, which is the narrowest
_SIGNS = str.maketrans({"<": "_lt_", ">": "_gt_", "=": "_eq_", "!": "_not_"})  # some filters differ only in these
_COMBINING = ("$ref", "allOf", "anyOf", "oneOf")
_CONDITIONAL = ("if", "then", "else", "not", "dependentSchemas", "dependentRequired", "dependencies")


def strict_schema(schema: Schema) -> dict[str, Any]:
    """A schema that a model can obey although its provider makes every property required and every object closed."""
    return _Strict(schema).root()


def plain_schema(schema: Schema) -> dict[str, Any]:
    """A schema in which optional properties stay optional, and are nullable only where null has a meaning."""
    return _Plain(schema).root()


class _Plain:
    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._budget = MAX_NODES
        self._open: list[int] = []  # the containers being written out, to notice recursion

    def root(self) -> dict[str, Any]:
        shape = self._schema.shapes.arguments()
        shown = {"type": "object", "properties": {}, **self._object(shape)}
        if shown.get("additionalProperties") is True and "additionalProperties" not in shape:
            del shown["additionalProperties"]  # this is how servers write a tool that takes no arguments
        return shown

    def _node(self, node: Node, *, optional: bool = False) -> dict[str, Any]:
        self._budget -= 1
        description = "".join(self._schema.shapes.note(node, "description"))
        shapes = self._schema.shapes.of(node)
        owns = [shape.get("description", description) for shape in shapes]
        if len(owns) > 1 and set(owns) == {owns[0]} and owns[0] != description:  # say it once, not for each type
            description = f"{description} {owns[0]}".strip()
            owns = [description] * len(owns)
        options: list[dict[str, Any]] = []
        for shape, own in zip(shapes, owns, strict=True):
            for option in self._options(shape, node):
                told = _annotate(option, "" if own == description or option.get("type") == "null" else own)
                if told not in options:
                    options.append(told)
        return _annotate(self._finish(options, node, optional), description) or dict(_ANYTHING if shapes else ())

    def _finish(self, options: list[dict[str, Any]], node: Node, optional: bool) -> dict[str, Any]:
        defaults = self._schema.shapes.note(node, "default")
        values = [option for option in options if option.get("type") != "null"]
        if optional and values and defaults == [None]:
            options = values  # the null says no more than leaving the property out
        shown = _either(options)
        listed = isinstance(node, dict) and not node.keys() & {"anyOf", "oneOf"} and len(options) > 1
        if listed and all(option.keys() == {"type"} for option in options):
            shown = {"type": [option["type"] for option in options]}  # as short as the server wrote it
        if defaults and defaults[0] is not None and _is_json(defaults[0]):
            shown["default"] = defaults[0]
        return shown

    def _options(self, shape: Shape, node: Node) -> list[dict[str, Any]]:
        shown = {key: value for key, value in shape.items() if _is_safe_keyword(key, value)}
        kind = shape.get("type")
        if kind in ("object", "array") and "enum" not in shape:
            shown.update(self._container(shape) or {})
        if kind == "array":
            shown.setdefault("items", dict(_ANYTHING))  # providers refuse an array without it
        told = {key: shape[key] for key in ("pattern", *_COUNTS) if key in shape and key not in shown}
        return [_annotate(shown, _sentence(limits({"type": kind, **told})))]

    def _container(self, shape: Shape) -> dict[str, Any] | None:
        """An object or array written out, or None if it lies inside itself or past the limits."""
        inner = [shape.get(key) for key in ("properties", "prefixItems", "items", "additionalProperties")]
        identity = id(next((part for part in inner if part and part is not True), shape))
        if identity in self._open or len(self._open) >= _MOST_LEVELS or self._budget <= 0:
            return None
        self._open.append(identity)
        try:
            return self._object(shape) if shape["type"] == "object" else self._array(shape)
        finally:
            self._open.pop()

    def _object(self, shape: Shape) -> dict[str, Any]:
        required = shape.get("required", [])
        properties = {name: self._node(node, optional=name not in required) for name, node in fields(shape).items()}
        return self._frame(shape, properties, list(dict.fromkeys(required)))

    def _frame(self, shape: Shape, properties: dict[str, Any], required: list[str]) -> dict[str, Any]:
        shown: dict[str, Any] = {"type": "object"}
        if properties:  # beside an empty "properties", a grammar lets the model write only {}
            shown["properties"] = properties
        if required:
            shown["required"] = required
        rest = other_values(shape)
        if isinstance(rest, dict) and rest:
            shown["additionalProperties"] = self._node(rest)
        elif not properties or (rest is not False and "additionalProperties" in shape):
            shown["additionalProperties"] = rest is not False
        return shown

    def _array(self, shape: Shape) -> dict[str, Any]:
        # Providers refuse prefixItems, so a tuple's order is told in words.
        first, rest = shape.get("prefixItems", []), shape.get("items", True)
        items = {"anyOf": [*first, rest] if isinstance(rest, dict) else first} if first else rest
        order = f"In this order: {', '.join(describe(self._schema, item) for item in first)}." if first else ""
        return _annotate({"type": "array", "items": self._node(items)}, order)


class _Strict(_Plain):
    _choices = 0  # the enum values shown so far

    def _finish(self, options: list[dict[str, Any]], node: Node, optional: bool) -> dict[str, Any]:
        values = [option for option in options if option["type"] != "null"]
        remarks = values[0].pop("description", "") if len(values) == 1 else ""
        nullable = optional or len(values) < len(options) or not values
        shown = _either([*values, {"type": "null"}] if nullable else values)
        defaults = [default for default in self._schema.shapes.note(node, "default") if default is not None]
        return _annotate(_annotate(shown, f"Default: {as_json(defaults[0], 300)}." if defaults else ""), remarks)

    def _options(self, shape: Shape, node: Node) -> list[dict[str, Any]]:
        kind = shape.get("type")
        if kind is None:  # any text is valid as it stands, so JSON text could not stand for an object here
            scalars = {"anyOf": [{"type": name} for name in _SCALARS]}
            return [*({"type": name} for name in (*_SCALARS, "null")), {"type": "array", "items": scalars}]
        if kind not in ("object", "array"):
            options = [self._scalar(shape)]
        else:
            shown = None if self._is_free_form(shape) else self._container(shape)
            options = [shown] if shown else []
            is_open = bool(shape.get("patternProperties")) or shape.get("additionalProperties", False) is not False
            if not shown or is_open:
                options += self._as_text(shape, node)
        return [_annotate(option, _sentence(limits(shape))) for option in options]

    def _scalar(self, shape: Shape) -> dict[str, Any]:
        shown, choices = {"type": shape["type"]}, shape.get("enum")
        if choices is None:
            return shown
        if self._choices + len(choices) > _MOST_STRICT_CHOICES or any("\n" in str(choice) for choice in choices):
            return _annotate(shown, f"One of: {describe(self._schema, shape)}.")
        self._choices += len(choices)
        return {**shown, "enum": choices}

    def _frame(self, shape: Shape, properties: dict[str, Any], required: list[str]) -> dict[str, Any]:
        return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}

    def _is_free_form(self, shape: Shape) -> bool:
        if "enum" in shape:
            return True
        if shape["type"] == "object":
            return not shape.get("properties") and other_values(shape) is not False
        items = shape.get("prefixItems") or [shape.get("items", True)]
        return any("type" not in option for item in items for option in self._schema.shapes.of(item))

    def _as_text(self, shape: Shape, node: Node) -> list[dict[str, Any]]:
        if self._schema.accepts("{}" if shape["type"] == "object" else "[]", node):
            # The text would be taken as text. Offer the bare type only if there is nothing else to offer.
            if any(other.get("type") == "string" for other in self._schema.shapes.of(node)):
                return []
            return [{"type": "object"} if shape["type"] == "object" else {"type": "array", "items": self._node(True)}]
        words = f"A JSON {shape['type']}, written as text."
        if "enum" in shape or shape["type"] == "array":
            words += f" It is: {describe(self._schema, shape)}."
        elif named := list(fields(shape).items())[:30]:
            required = shape.get("required", ())
            keys = (f"{k} ({describe(self._schema, v)}{', required' if k in required else ''})" for k, v in named)
            words += f" Its keys: {', '.join(keys)}."
        elif isinstance(rest := other_values(shape), dict) and rest:
            words += f" Each value is: {describe(self._schema, rest, with_limits=True)}."
        return [{"type": "string", "description": words}]


def _is_safe_keyword(key: str, value: Any) -> bool:
    """Whether every provider takes it. A pattern is not among these: each reads another dialect."""
    if key in _COUNTS:
        return type(value) is int and value <= _MOST_COUNTED
    if key in _BOUNDS:
        return bool(abs(value) < _NO_BOUND)
    return key in _COPIED and _is_json(value)


def _is_json(value: object) -> bool:
    try:
        json.dumps(value, allow_nan=False)
    except ValueError:
        return False
    return True


def _sentence(phrases: list[str]) -> str:
    words = ", ".join(phrases)
    return words and f"{words[0].upper()}{words[1:]}."


def _either(options: list[dict[str, Any]]) -> dict[str, Any]:
    return options[0] if len(options) == 1 else {"anyOf": options} if options else {}


def _annotate(shown: dict[str, Any], words: str) -> dict[str, Any]:
    """Put the words in front of the description, and that in front of the rest.

    A small model invents fewer values when it reads what a property is for before its type and default.
    """
    if not words:
        return shown
    rest = {key: value for key, value in shown.items() if key != "description"}
    return {"description": f"{words} {shown['description']}" if "description" in shown else words, **rest}


class Aliases:
    """Property names that a provider would refuse, such as ``$filter``, are shown under safe names."""

    def __init__(self, schema: Schema) -> None:
        self._shapes, self._root = schema.shapes, schema.root
        taken = {
            name
            for part in _objects(schema.root)
            for key in ("properties", "required")
            if isinstance(part.get(key), dict | list)
            for name in part[key]
            if isinstance(name, str)
        }
        self._safe: dict[str, str] = {}
        for name in sorted(name for name in taken if not _SAFE.fullmatch(name)):
            self._safe[name] = next(option for option in _candidates(name) if option not in taken)
            taken.add(self._safe[name])
        self._real = {safe: name for name, safe in self._safe.items()}

    def applied(self, shown: dict[str, Any]) -> dict[str, Any]:
        """A shown schema, with safe names. Each renamed property's description gives its own name."""
        if not self._safe:
            return shown
        renamed = dict(shown)
        for key in ("items", "additionalProperties"):
            if isinstance(shown.get(key), dict):
                renamed[key] = self.applied(shown[key])
        if "anyOf" in shown:
            renamed["anyOf"] = [self.applied(option) for option in shown["anyOf"]]
        if "required" in shown:
            renamed["required"] = [self._safe.get(name, name) for name in shown["required"]]
        if "properties" in shown:
            renamed["properties"] = dict(itertools.starmap(self._property, shown["properties"].items()))
        return renamed

    def restored(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments under the server's own names. Keys of a free-form object are data, and stay."""
        if not self._real or is_deeper(arguments, MAX_DEPTH):  # the call refuses such arguments, with the reason
            return arguments
        with time_limit():
            restored: dict[str, Any] = self._restored([self._root], arguments)
        return restored

    def _property(self, name: str, shown: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        shown = self.applied(shown)
        if name not in self._safe:
            return name, shown
        words = f"Stands for {as_json(name)}. {shown.get('description', '')}"
        return self._safe[name], {**shown, "description": words.rstrip()}

    def _restored(self, nodes: list[Node], value: Any) -> Any:
        """``nodes`` are the alternatives that the value may be meant for."""
        if not isinstance(value, dict | list):
            return value
        kind = "object" if isinstance(value, dict) else "array"
        shapes = {id(shape): shape for node in nodes for shape in self._shapes.of(node)}.values()
        fitting = [shape for shape in shapes if shape.get("type") == kind]
        if not fitting:
            return value
        if isinstance(value, list):
            return [self._restored([item_node(shape, i) for shape in fitting], item) for i, item in enumerate(value)]
        restored = {}
        for key, item in value.items():
            name: Any = self._real.get(key, key)
            if name in value or not any(name in fields(shape) for shape in fitting):
                name = key
            restored[name] = self._restored([property_node(shape, name) for shape in fitting], item)
        return restored


def _candidates(name: str) -> Iterator[str]:
    letters = unicodedata.normalize("NFKD", name.translate(_SIGNS))
    words = re.findall(r"[A-Za-z0-9]+", "".join(char for char in letters if not unicodedata.combining(char)))
    stem = "_".join(words) or "field"
    for suffix in itertools.chain([""], (f"_{number}" for number in itertools.count(2))):
        yield stem[: _LONGEST - len(suffix)] + suffix


def without_arguments(schema: Schema, names: Collection[str]) -> dict[str, Any]:
    """The schema without the arguments that a view fills in.

    The whole schema still judges calls, so rules that tie arguments together may be left out of this one.
    """
    raw = schema.raw
    if not isinstance(raw, dict) or raw.keys() & {*_COMBINING, *_CONDITIONAL} or "$defs" in schema.root:
        raw = schema.shapes.arguments()
    kept = {key: value for key, value in raw.items() if key not in (*_CONDITIONAL, "minProperties", "examples")}
    if isinstance(kept.get("properties"), dict):
        kept["properties"] = {name: part for name, part in kept["properties"].items() if name not in names}
    if isinstance(kept.get("required"), list):
        kept["required"] = [name for name in kept["required"] if not (isinstance(name, str) and name in names)]
    # Keep only the definitions that are still referred to, since the others may describe what is hidden.
    definitions, used, parts = schema.root.get("$defs", {}), {}, [kept]
    for name in (str(each.get("$ref")).removeprefix(DEFS) for part in parts for each in _objects(part)):
        if name in definitions and name not in used:
            used[name] = definitions[name]
            parts.append(used[name])
    return {**kept, "$defs": used} if used else kept


def _objects(value: object) -> Iterator[dict[str, Any]]:
    parts = [value]
    for part in parts:
        if isinstance(part, dict):
            yield part
            parts.extend(part.values())
        elif isinstance(part, list):
            parts.extend(part)
