"""The schema that a model is shown: references written out, no combinator at the root."""

from typing import Any

from .document import Schema
from .normalize import Node
from .shapes import Shape, fields, other_values
from .wording import as_json, describe, limits

MAX_NODES = 1000
MAX_DEPTH = 8
_SCALARS = ("string", "number", "boolean")
_COPIED = {"type", "enum", "format", "pattern", "uniqueItems", "multipleOf", "exclusiveMinimum", "exclusiveMaximum"}


def strict_schema(schema: Schema) -> dict[str, Any]:
    """One that a model can obey although every property is made required and every object closed."""
    return _Strict(schema).root()


def plain_schema(schema: Schema) -> dict[str, Any]:
    """One for frameworks that pass a schema on as it is."""
    return _Plain(schema).root()


class _Plain:
    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._budget = MAX_NODES
        self._open: list[int] = []  # the containers being written out, to notice recursion

    def root(self) -> dict[str, Any]:
        return self._object(self._schema.shapes.arguments())

    def _node(self, node: Node, *, optional: bool = False) -> dict[str, Any]:
        self._budget -= 1
        description = "".join(self._schema.shapes.note(node, "description"))
        options: list[dict[str, Any]] = []
        for shape in self._schema.shapes.of(node):
            own = shape.get("description", description)
            for option in self._options(shape, node):
                _annotate(option, "" if own == description or option.get("type") == "null" else own)
                if option not in options:
                    options.append(option)
        return _annotate(self._finish(options, node, optional), description)

    def _finish(self, options: list[dict[str, Any]], node: Node, optional: bool) -> dict[str, Any]:
        shown = _either(options)
        for default in self._schema.shapes.note(node, "default"):
            shown["default"] = default
        return shown

    def _options(self, shape: Shape, node: Node) -> list[dict[str, Any]]:
        shown = {key: value for key, value in shape.items() if key in _COPIED or key.startswith(("min", "max"))}
        if shape.get("type") in ("object", "array") and "enum" not in shape:
            shown.update(self._container(shape) or {})
        return [shown]

    def _container(self, shape: Shape) -> dict[str, Any] | None:
        """None where it recurs, or is past the limits."""
        inner = [shape.get(key) for key in ("properties", "prefixItems", "items", "additionalProperties")]
        identity = id(next((part for part in inner if part and part is not True), shape))
        if identity in self._open or len(self._open) >= MAX_DEPTH or self._budget <= 0:
            return None
        self._open.append(identity)
        try:
            return self._object(shape) if shape["type"] == "object" else self._array(shape)
        finally:
            self._open.pop()

    def _object(self, shape: Shape) -> dict[str, Any]:
        required = shape.get("required", [])
        properties = {name: self._node(node, optional=name not in required) for name, node in fields(shape).items()}
        return {"type": "object", "properties": properties, "required": list(required), **self._others(shape)}

    def _others(self, shape: Shape) -> dict[str, Any]:
        rest = other_values(shape)
        return {} if rest is True else {"additionalProperties": rest is not False and self._node(rest)}

    def _array(self, shape: Shape) -> dict[str, Any]:
        # Providers refuse prefixItems, so a tuple's order is told in words.
        first, rest = shape.get("prefixItems", []), shape.get("items", True)
        items = {"anyOf": [*first, rest] if isinstance(rest, dict) else first} if first else rest
        order = f"In this order: {', '.join(describe(self._schema, item) for item in first)}." if first else ""
        return _annotate({"type": "array", "items": self._node(items)}, order)


class _Strict(_Plain):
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
            options: list[dict[str, Any]] = [{key: shape[key] for key in ("type", "enum") if key in shape}]
        else:
            shown = None if self._is_free_form(shape) else self._container(shape)
            options = [shown] if shown else []
            is_open = bool(shape.get("patternProperties")) or shape.get("additionalProperties", False) is not False
            if not shown or is_open:
                options += self._as_text(shape, node)
        bounds = ", ".join(limits(shape))
        return [_annotate(option, bounds and f"{bounds[0].upper()}{bounds[1:]}.") for option in options]

    def _others(self, shape: Shape) -> dict[str, Any]:
        return {"additionalProperties": False}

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


def _either(options: list[dict[str, Any]]) -> dict[str, Any]:
    return options[0] if len(options) == 1 else {"anyOf": options} if options else {}


def _annotate(shown: dict[str, Any], words: str) -> dict[str, Any]:
    """Put the words in front of the description."""
    if words:
        shown["description"] = f"{words} {shown['description']}" if "description" in shown else words
    return shown
