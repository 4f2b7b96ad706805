"""A quick "yes" for plain schemas, at a twentieth of the validator's cost. Any other answer is the validator's."""

from collections.abc import Callable
from typing import Any

from .normalize import Node

Check = Callable[[Any], bool]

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


def surely_valid(node: Node) -> Check:
    """False means only "not sure"."""
    if not isinstance(node, dict) or node.keys() - _UNDERSTOOD - _NO_EFFECT:
        return lambda value: node is True
    names = node.get("type", _CLASSES)
    classes = {kind for name in ([names] if isinstance(names, str) else names) for kind in _CLASSES[name]}
    choices = {choice for choice in node["enum"] if isinstance(choice, str)} if "enum" in node else None
    options = [surely_valid(option) for option in node.get("anyOf", ())]
    properties = {name: surely_valid(part) for name, part in node.get("properties", {}).items()}
    required = set(node.get("required", ()))
    other, item = surely_valid(node.get("additionalProperties", True)), surely_valid(node.get("items", True))

    def check(value: Any) -> bool:
        kind = type(value)
        if kind not in classes or (choices is not None and (kind is not str or value not in choices)):
            return False
        if options and not any(option(value) for option in options):
            return False
        if kind is dict:
            return required <= value.keys() and all(properties.get(name, other)(part) for name, part in value.items())
        return kind is not list or all(map(item, value))

    return check
