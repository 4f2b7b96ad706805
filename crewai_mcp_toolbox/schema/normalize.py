"""Rewrites any dialect as 2020-12 with flat ``$defs``, leaving out only the parts that cannot work."""

import re
from collections.abc import Callable
from typing import Any

from referencing import Registry
from referencing.jsonschema import DRAFT4, DRAFT7, DRAFT201909, DRAFT202012

from ..helpers.text import shorten
from .patterns import compiled

Node = dict[str, Any] | bool

DEFS = "#/$defs/"
MAX_NESTING = 64
TYPES = ("string", "integer", "number", "boolean", "array", "object", "null")


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _is_count(value: Any) -> bool:
    return _is_number(value) and value >= 0


def _is_names(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _compiles(pattern: object) -> bool:
    return isinstance(pattern, str) and compiled(pattern) is not None


_COUNTS = [f"{end}{what}" for end in ("min", "max") for what in ("Length", "Items", "Properties", "Contains")]
_PLAIN: dict[str, Callable[[Any], bool]] = {
    "type": lambda value: (
        value in TYPES or (isinstance(value, list) and bool(value) and all(v in TYPES for v in value))
    ),
    "enum": lambda value: isinstance(value, list),
    "const": lambda value: True,
    "default": lambda value: True,
    "required": _is_names,
    "dependentRequired": lambda value: isinstance(value, dict) and all(map(_is_names, value.values())),
    "pattern": _compiles,
    "uniqueItems": lambda value: isinstance(value, bool),
    "multipleOf": lambda value: _is_number(value) and value > 0,
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), _is_number),
    **dict.fromkeys(_COUNTS, _is_count),
}
_WORDS = {"description", "title", "format"}
_OUTER = ("description", "default")
_LEAF = {"type", "description", "default"}
_UNEVALUATED = {"unevaluatedItems", "unevaluatedProperties"}
_ONE = {"items", "contains", "additionalProperties", "propertyNames", "not", "if", "then", "else", *_UNEVALUATED}
_LISTS = {"allOf", "anyOf", "oneOf", "prefixItems"}
_MAPS = {"properties", "patternProperties", "dependentSchemas"}
_REFS = {"$ref", "$dynamicRef", "$recursiveRef"}
_AFTER_DRAFT7 = {"prefixItems", "dependentRequired", "dependentSchemas", "minContains", "maxContains", *_UNEVALUATED}


def normalize(schema: object) -> tuple[dict[str, Any], list[str]]:
    """The rewritten schema, and what had to be left out. It never refuses what the original would accept."""
    rewriter = _Rewriter(schema, distrust_refs=False)
    root = rewriter.run()
    if rewriter.problems and "$defs" in root:  # any reference may lead to the part that was left out
        root = _Rewriter(schema, distrust_refs=True).run()
    return root, list(dict.fromkeys(rewriter.problems))


class _Rewriter:
    def __init__(self, schema: object, *, distrust_refs: bool) -> None:
        self.problems: list[str] = []
        self._schema = schema
        self._distrust_refs = distrust_refs
        self._loosened = 0  # grows whenever a part may accept more than its original did
        self._names: dict[int, str] = {}
        self._targets: list[tuple[str, Any]] = []
        dialect = str(schema.get("$schema")) if isinstance(schema, dict) else ""
        self._old = bool(re.search(r"draft-0[467]", dialect))
        self._dialect = DRAFT7 if self._old else DRAFT201909 if "2019-09" in dialect else DRAFT202012
        if "draft-04" in dialect:
            self._dialect = DRAFT4

    def run(self) -> dict[str, Any]:
        try:
            resolver = Registry().resolver_with_root(self._dialect.create_resource(self._schema))
        except Exception:
            resolver = Registry().resolver()
        root = self._node(self._schema, resolver, "#", 0)
        defs = {}
        while self._targets:  # a list of work, since a chain of references can be longer than the stack
            ref, target = self._targets.pop()
            defs[self._names[id(target.contents)]] = self._node(target.contents, target.resolver, ref, 0)
        root = root if isinstance(root, dict) else {} if root else {"not": {}}
        return {**root, "$defs": defs} if defs else root

    def _drop(self, where: str, what: str) -> None:
        self._loosened += 1
        self.problems.append(f"{shorten(where)}: {what}")

    def _node(self, node: object, resolver: Any, where: str, depth: int) -> Node:
        if isinstance(node, bool):
            return node
        if not isinstance(node, dict) or depth > MAX_NESTING:
            self._drop(where, "nested too deeply" if isinstance(node, dict) else "not a schema")
            return True
        if node.keys() <= _LEAF and node.get("type") in TYPES and isinstance(node.get("description", ""), str):
            return dict(node)  # most nodes are this plain
        if depth and isinstance(node.get("$id"), str):
            try:
                resolver = resolver.in_subresource(self._dialect.create_resource(node))
            except ValueError:
                self._drop(where, "unusable $id")
        out: dict[str, Any] = {}
        loose = set()
        for key, value in self._modernized(node).items():
            before = self._loosened
            if key in _WORDS:
                if isinstance(value, str):
                    out[key] = value
            elif key in _PLAIN and _PLAIN[key](value):
                out[key] = value
            elif key in _ONE:
                out[key] = self._node(value, resolver, f"{where}/{key}", depth + 1)
            elif key in _LISTS and isinstance(value, list) and value:
                out[key] = [self._node(v, resolver, f"{where}/{key}/{i}", depth + 1) for i, v in enumerate(value)]
            elif key in _MAPS and isinstance(value, dict):
                out[key] = {
                    name: self._node(part, resolver, f"{where}/{key}/{name}", depth + 1)
                    for name, part in value.items()
                    if key != "patternProperties" or self._usable_pattern(name, where)
                }
            elif key in _REFS:
                self._refer(value, resolver, where, out)
            elif key in _PLAIN or key in _LISTS or key in _MAPS:
                self._drop(where, "a pattern that cannot be compiled" if key == "pattern" else f"unusable {key}")
            if self._loosened != before:
                loose.add(key)
        return _without_inversions(out, loose, node) if loose else out

    def _modernized(self, node: dict[str, Any]) -> dict[str, Any]:
        if node.get("nullable") is True:  # this is OpenAPI's way to allow null
            inner = {key: value for key, value in node.items() if key not in ("nullable", "$id", *_OUTER)}
            return {**{key: node[key] for key in _OUTER if key in node}, "anyOf": [inner, {"type": "null"}]}
        if self._old:
            if "$ref" in node:  # these drafts ignore a reference's siblings
                return {key: node[key] for key in ("$ref", "default", *_WORDS) if key in node}
            node = {key: value for key, value in node.items() if key not in _AFTER_DRAFT7}
            if isinstance(needs := node.get("dependencies"), dict):
                node["dependentRequired"] = {name: need for name, need in needs.items() if isinstance(need, list)}
                node["dependentSchemas"] = {name: need for name, need in needs.items() if not isinstance(need, list)}
        if isinstance(node.get("items"), list):
            node = {**node, "prefixItems": node["items"] or [True], "items": node.get("additionalItems", True)}
        for strict, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
            if isinstance(node.get(strict), bool):
                node = dict(node)
                if node.pop(strict) and bound in node:
                    node[strict] = node.pop(bound)
        return node

    def _usable_pattern(self, pattern: str, where: str) -> bool:
        if not (usable := _compiles(pattern)):
            self._drop(where, "a pattern that cannot be compiled")
        return usable

    def _refer(self, ref: object, resolver: Any, where: str, out: dict[str, Any]) -> None:
        try:
            target = resolver.lookup(ref)  # the registry is empty and cannot retrieve, so nothing is fetched
        except Exception:
            return self._drop(where, "a $ref that is dangling or remote")
        if id(target.contents) not in self._names:
            label = re.sub(r"[^A-Za-z0-9]", "", str(ref).rpartition("/")[2]) or "Root"
            self._names[id(target.contents)] = f"{label}_{len(self._names)}"
            self._targets.append((str(ref), target))
        out["$ref"] = DEFS + self._names[id(target.contents)]
        self._loosened += self._distrust_refs
        return None


def _without_inversions(out: dict[str, Any], loose: set[str], original: dict[str, Any]) -> dict[str, Any]:
    """Under these keywords a part that accepts more makes the whole accept less, so they must go as well."""
    for key in loose & {"not", "if"}:
        del out[key]
    if "oneOf" in loose and "oneOf" in out:
        out["allOf"] = [*out.get("allOf", ()), {"anyOf": out.pop("oneOf")}]
    if "contains" in loose:
        out.pop("maxContains", None)
    if any(key in loose and (key not in out or len(out[key]) < len(original[key])) for key in _MAPS & original.keys()):
        out.pop("additionalProperties", None)
    if "prefixItems" in loose and "prefixItems" not in out:
        out.pop("items", None)
    return {key: value for key, value in out.items() if key not in _UNEVALUATED}
