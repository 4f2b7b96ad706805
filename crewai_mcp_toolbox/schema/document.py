"""A server's schema, compiled once, as the judge of values. What we cannot decide is left for the server to judge."""

import threading
from collections.abc import Callable, Iterator
from functools import cache, cached_property, partial
from itertools import islice
from typing import Any

from jsonschema import Draft202012Validator, ValidationError
from jsonschema.validators import extend
from referencing import Registry

from . import patterns
from .normalize import DEFS, Node, normalize
from .shapes import Shapes
from .values import comparable

Check = Callable[[Any], bool]
Errors = Iterator[ValidationError]

_MOST_ERRORS = 5
_MOST_UNEVALUATED = 2000
_INVERTING = {"not", "oneOf", "anyOf", "then", "else", "contains", "maxContains"}  # a guessed "yes" can make these fail
_CLASSES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "array": (list,),
    "object": (dict,),
    "null": (type(None),),
}
_UNDERSTOOD = {"type", "enum", "properties", "required", "additionalProperties", "items", "anyOf"}
_NO_EFFECT = {"description", "title", "format", "default", "$defs"}
_run = threading.local()


class Schema:
    def __init__(self, raw: object, *, patterns: bool = True) -> None:
        self.raw = raw
        self.root, self.problems = normalize(raw)
        self.shapes = Shapes(self.root)

    def errors(self, value: object) -> list[ValidationError]:
        return [] if self.surely_accepts(value) else self._judge(self._validator.iter_errors(value), _MOST_ERRORS)

    def surely_accepts(self, value: object) -> bool:
        """A quick answer for plain schemas, at a twentieth of the validator's cost. False means only "not sure"."""
        try:
            return self._surely_valid(value)
        except Exception:  # references may go in a circle
            return False

    def accepts(self, value: object, node: Node) -> bool:
        """Whether one part of the schema accepts the value."""
        return not self._judge(self._validator.descend(value, node), 1)

    @cached_property
    def _validator(self) -> Any:
        return _Validator(self.root, registry=Registry())

    @cached_property
    def _surely_valid(self) -> Check:
        definitions = cache(lambda ref: _quick_check(self.root["$defs"][ref.removeprefix(DEFS)], definitions))
        return _quick_check(self.root, definitions)

    def _judge(self, errors: Errors, most: int) -> list[ValidationError]:
        _run.defs, _run.verdicts, _run.guessed = self.root.get("$defs"), {}, False
        try:
            with patterns.time_limit():
                return list(islice(filter(_is_certain, errors), most))
        except Exception:  # such as a number that is too large, or a very long chain of references
            return []
        finally:
            _run.defs = _run.verdicts = None


def _is_certain(error: ValidationError) -> bool:
    return not _run.guessed or (error.validator != "$ref" and _INVERTING.isdisjoint(error.schema_path))


def _found(pattern: str, text: str, *, guess: bool) -> bool:
    found = patterns.search(pattern, text)
    _run.guessed |= found is None
    return guess if found is None else found


def _pattern(validator: Any, pattern: str, instance: object, schema: object) -> Errors:
    if isinstance(instance, str) and not _found(pattern, instance, guess=True):
        yield ValidationError("does not match")


def _pattern_properties(validator: Any, rules: dict[str, Node], instance: object, schema: object) -> Errors:
    for name, value in instance.items() if isinstance(instance, dict) else ():
        for pattern, rule in rules.items():
            if _found(pattern, name, guess=False):
                yield from validator.descend(value, rule, path=name, schema_path=pattern)


def _additional_properties(validator: Any, rule: object, instance: object, schema: dict[str, Any]) -> Errors:
    """The library would run the patterns itself, so it is given only the names that none of them matches."""
    if isinstance(instance, dict) and (rules := schema.get("patternProperties")):
        instance = {k: v for k, v in instance.items() if not any(_found(each, k, guess=True) for each in rules)}
    named = {"properties": schema.get("properties", {})}
    yield from Draft202012Validator.VALIDATORS["additionalProperties"](validator, rule, instance, named)


def _follow(validator: Any, ref: str, instance: object, schema: object) -> Errors:
    """Judge each value once for each definition, since references can multiply out or go in a circle."""
    key = (ref, id(instance))
    target = _run.defs[ref.removeprefix(DEFS)]
    if key not in _run.verdicts:
        _run.verdicts[key] = (instance, True)  # holding the value keeps its id from being reused
        errors = list(islice(validator.descend(instance, target), _MOST_ERRORS))
        _run.verdicts[key] = (instance, not errors)
        yield from errors
    elif not _run.verdicts[key][1]:
        yield ValidationError("does not fit")


def _unique(validator: Any, wanted: bool, instance: object, schema: object) -> Errors:
    """This takes linear time, where the library compares every pair of objects."""
    if wanted and isinstance(instance, list) and len(set(map(comparable, instance))) < len(instance):
        yield ValidationError("has repeated items")


def _unevaluated_items(validator: Any, rule: object, instance: object, schema: object) -> Errors:
    if isinstance(instance, list) and len(instance) > _MOST_UNEVALUATED:
        _run.guessed = True  # the library's time is quadratic
    else:
        yield from Draft202012Validator.VALIDATORS["unevaluatedItems"](validator, rule, instance, schema)


def _unevaluated_properties(validator: Any, rule: Node, instance: object, schema: dict[str, Any]) -> Errors:
    """The library would run the patterns of ``patternProperties`` itself, with no time limit."""
    if not isinstance(instance, dict):
        return
    left, parts, seen = set(instance), [schema], set()
    for part in parts:
        if not isinstance(part, dict) or id(part) in seen:
            continue
        seen.add(id(part))
        if "additionalProperties" in part or (part is not schema and "unevaluatedProperties" in part):
            return
        left -= part.get("properties", {}).keys()
        left -= {name for each in part.get("patternProperties", ()) for name in left if _found(each, name, guess=True)}
        options = [*part.get("allOf", ()), *part.get("anyOf", ()), *part.get("oneOf", ())]
        parts += [each for each in options if validator.evolve(schema=each).is_valid(instance)]
        parts += [each for name, each in part.get("dependentSchemas", {}).items() if name in instance]
        if "$ref" in part:
            parts.append(_run.defs[part["$ref"].removeprefix(DEFS)])
        if "if" in part:
            holds = validator.evolve(schema=part["if"]).is_valid(instance)
            parts += [part.get(key, True) for key in (("if", "then") if holds else ("else",))]
    if names := sorted(name for name in left if not validator.evolve(schema=rule).is_valid(instance[name])):
        yield ValidationError(f"{', '.join(map(repr, names[:5]))} cannot stand here")


_KEYWORDS = {
    "$ref": _follow,
    "pattern": _pattern,
    "patternProperties": _pattern_properties,
    "additionalProperties": _additional_properties,
    "uniqueItems": _unique,
    "unevaluatedItems": _unevaluated_items,
    "unevaluatedProperties": _unevaluated_properties,
}
_Validator = extend(Draft202012Validator, _KEYWORDS)  # type: ignore[no-untyped-call]


def _quick_check(node: Node, definitions: Callable[[str], Check], in_union: bool = False) -> Check:
    # References are followed only outside unions, where they cannot multiply out.
    if isinstance(node, dict) and node.keys() - _NO_EFFECT == {"$ref"} and not in_union:
        return lambda value: definitions(node["$ref"])(value)
    if not isinstance(node, dict) or node.keys() - _UNDERSTOOD - _NO_EFFECT:
        return lambda value: node is True
    in_union |= (
        _descends(node)
        + sum(_descends(each) or (isinstance(each, dict) and "anyOf" in each) for each in node.get("anyOf", ()))
        > 1
    )
    compiled = partial(_quick_check, definitions=definitions, in_union=in_union)
    names = node.get("type", _CLASSES)
    classes = {kind for name in ([names] if isinstance(names, str) else names) for kind in _CLASSES[name]}
    choices = {choice for choice in node["enum"] if isinstance(choice, str)} if "enum" in node else None
    options = [compiled(option) for option in node.get("anyOf", ())]
    properties = {name: compiled(part) for name, part in node.get("properties", {}).items()}
    required = set(node.get("required", ()))
    other, item = compiled(node.get("additionalProperties", True)), compiled(node.get("items", True))

    def check(value: Any) -> bool:
        kind = type(value)
        if kind not in classes or (choices is not None and (kind is not str or value not in choices)):
            return False
        if options and not any(option(value) for option in options):
            return False
        if kind is dict:
            for name, part in value.items():
                if not properties.get(name, other)(part):
                    return False
            return bool(required <= value.keys())
        return kind is not list or all(map(item, value))

    return check


def _descends(node: Node) -> bool:
    """Whether it leads to another schema. ``Row | None`` has only one such alternative, so it cannot multiply out."""
    return isinstance(node, dict) and not node.keys().isdisjoint(
        {"$ref", "properties", "additionalProperties", "items"}
    )
