"""Flattens references and combinators into alternatives, each of one JSON type.

Typing, showing and repairing all read these shapes. They only approximate the schema, so they never judge a value.
"""

from typing import Any

from .normalize import DEFS, Node
from .patterns import search
from .values import json_type

Shape = dict[str, Any]
"""A schema with no ``$ref`` or combinator, whose ``type`` is one name, or absent for any value."""

MAX_ALTERNATIVES = 256
_MAX_CHAIN = 64
_STRUCTURE = {"$ref", "$defs", "allOf", "anyOf", "oneOf", "not", "if", "then", "else", "dependentSchemas"}
_IMPLIED = {"properties": "object", "additionalProperties": "object", "items": "array", "prefixItems": "array"}


class Shapes:
    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root
        # Keyed by id(); each entry holds its node, so that the id cannot be reused.
        self._flat: dict[int, tuple[Node, list[Shape]]] = {}
        self._typed: dict[int, list[Shape]] = {}

    def of(self, node: Node) -> list[Shape]:
        if id(node) not in self._typed:
            self._typed[id(node)] = [typed for shape in self._flatten(node, ()) for typed in _by_type(shape)]
        return self._typed[id(node)]

    def arguments(self) -> Shape:
        """The root as one object: every alternative's properties, required where all of them require it."""
        shapes = [shape for shape in self.of(self._root) if shape.get("type", "object") == "object"] or [{}]
        options: dict[str, list[Node]] = {}
        for shape in shapes:
            for name, node in fields(shape).items():
                if all(node is not other for other in options.setdefault(name, [])):
                    options[name].append(node)
        return {
            **(shapes[0] if len(shapes) == 1 else {}),
            "type": "object",
            "properties": {name: nodes[0] if len(nodes) == 1 else {"anyOf": nodes} for name, nodes in options.items()},
            "required": [name for name in options if all(name in shape.get("required", ()) for shape in shapes)],
        }

    def note(self, node: Node, key: str) -> list[Any]:
        """An annotation of the node, or of what it refers to. It comes in a list, which is empty if there is none."""
        if isinstance(node, dict) and key in node:
            return [node[key]]
        shapes = [shape for shape in self.of(node) if shape.get("type") != "null"]
        shared = shapes and all(key in shape and shape[key] == shapes[0][key] for shape in shapes)
        return [shapes[0][key]] if shared else []

    def null_has_meaning(self, node: Node) -> bool:
        """Whether null is one of an optional property's types, and says something else than leaving it out."""
        return any(shape.get("type") == "null" for shape in self.of(node)) and self.note(node, "default") != [None]

    def _flatten(self, node: Node, chain: tuple[int, ...]) -> list[Shape]:
        if id(node) in self._flat:
            return self._flat[id(node)][1]
        if id(node) in chain or len(chain) > _MAX_CHAIN:
            self._flat[id(node)] = (node, [{}])
            return [{}]
        shapes: list[Shape] = [{}] if node else []
        if isinstance(node, dict):
            chain = (*chain, id(node))
            shapes = [self._own(node, chain)]
            if "$ref" in node:
                shapes = _both(shapes, self._flatten(self._root["$defs"][node["$ref"].removeprefix(DEFS)], chain))
            for part in node.get("allOf", ()):
                shapes = _both(shapes, self._flatten(part, chain))
            for key in ("anyOf", "oneOf"):
                if key in node:
                    shapes = _both(shapes, [shape for part in node[key] for shape in self._flatten(part, chain)])
        self._flat[id(node)] = (node, shapes)
        return shapes

    def _own(self, node: dict[str, Any], chain: tuple[int, ...]) -> Shape:
        own = {key: value for key, value in node.items() if key not in _STRUCTURE}
        if "const" in own:
            own["enum"] = [own.pop("const")]
        # A property that only a condition declares must still be offered.
        extra: dict[str, Any] = {}
        for part in (node.get("then", False), node.get("else", False), *node.get("dependentSchemas", {}).values()):
            for shape in self._flatten(part, chain):
                for name, child in shape.get("properties", {}).items():
                    if name not in own.get("properties", ()):
                        extra.setdefault(name, {"anyOf": []})["anyOf"].append(child)
        if extra:
            own["properties"] = {**own.get("properties", {}), **extra}
        return own


def fields(shape: Shape) -> dict[str, Node]:
    """An object's named properties, with those that it requires but does not describe."""
    declared: dict[str, Node] = shape.get("properties", {})
    unlisted = [name for name in shape.get("required", ()) if name not in declared]
    return {**declared, **dict.fromkeys(unlisted, other_values(shape))} if unlisted else declared


def other_values(shape: Shape) -> Node:
    """What an object's unnamed properties may hold."""
    patterned = list(shape.get("patternProperties", {}).values())
    rest: Node = shape.get("additionalProperties", not patterned)
    options = [*patterned, rest] if rest is not False else patterned
    return False if not options else options[0] if len(options) == 1 else {"anyOf": options}


def property_node(shape: Shape, name: str) -> Node:
    """What an object may hold under the name."""
    node: Node | None = shape.get("properties", {}).get(name)
    if node is None:
        node = shape.get("additionalProperties", True)
        for pattern, rule in shape.get("patternProperties", {}).items():
            if (found := search(pattern, name)) is not False:
                return rule if found else True
    return node


def item_node(shape: Shape, index: int) -> Node:
    """What an array may hold at the index."""
    first = shape.get("prefixItems", ())
    node: Node = first[index] if index < len(first) else shape.get("items", True)
    return node


def _both(left: list[Shape], right: list[Shape]) -> list[Shape]:
    if len(left) * len(right) > MAX_ALTERNATIVES:
        return left
    return [merged for one in left for other in right if (merged := _merge(one, other)) is not None]


def _merge(one: Shape, other: Shape) -> Shape | None:
    merged = {**one, **other}
    for key in one.keys() & other.keys():
        ours, theirs = one[key], other[key]
        if ours is theirs:
            continue
        if key == "type":
            both = dict.fromkeys([*_names(ours), *_names(theirs)])
            merged[key] = [name for name in both if _allows(ours, name) and _allows(theirs, name)]
        elif key == "enum":
            merged[key] = [value for value in ours if value in theirs]
        elif key == "required":
            merged[key] = list(dict.fromkeys([*ours, *theirs]))
        elif key == "properties":
            shared = {name: _all_of(ours[name], theirs[name]) for name in ours if name in theirs}
            merged[key] = {**ours, **theirs, **shared}
        elif key in ("items", "additionalProperties"):
            merged[key] = _all_of(ours, theirs)
        elif key.lower().startswith(("min", "exclusivemin")):
            merged[key] = max(ours, theirs)
        elif key.lower().startswith(("max", "exclusivemax")):
            merged[key] = min(ours, theirs)
    return None if merged.get("type") == [] or merged.get("enum") == [] else merged


def _all_of(one: Node, other: Node) -> Node:
    return False if one is False or other is False else one if one is other else {"allOf": [one, other]}


def _names(types: str | list[str]) -> list[str]:
    return [types] if isinstance(types, str) else types


def _allows(types: str | list[str], name: str) -> bool:
    return name in _names(types) or (name == "integer" and "number" in _names(types))


def _by_type(shape: Shape) -> list[Shape]:
    if "enum" in shape:
        groups: dict[str, list[Any]] = {}
        for value in shape["enum"]:
            kind = "integer" if isinstance(value, float) and value.is_integer() else json_type(value)
            if _allows(shape.get("type", kind), kind):
                groups.setdefault(kind, []).append(value)
        return [{**shape, "type": kind, "enum": values} for kind, values in groups.items()]
    types = shape.get("type") or list(dict.fromkeys(kind for key, kind in _IMPLIED.items() if key in shape))
    return [{**shape, "type": name} for name in _names(types)] or [shape]
