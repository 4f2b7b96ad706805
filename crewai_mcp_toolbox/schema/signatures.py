"""Tools written as typed Python functions, for a model that is to call them from a script."""

import keyword
import re
from collections.abc import Iterable
from typing import Any

from .document import Schema
from .shown import plain_schema

_SCALARS = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "None"}


def signatures(tools: Iterable[tuple[str, Schema, Schema | None]]) -> str:
    """Python source for tools that are each given as a name, an input schema and any output schema."""
    writer = _Writer()
    functions = [writer.function(*tool) for tool in tools]
    types = [f'{name} = TypedDict("{name}", {{{body}}})' for body, name in writer.types.items()]
    return "\n".join([*types, *functions])


class _Writer:
    def __init__(self) -> None:
        self.types: dict[str, str] = {}  # the name of each TypedDict, by its members, so that equal ones are shared
        self._taken = {"Any", "Literal", "NotRequired", "TypedDict", *keyword.kwlist}

    def function(self, name: str, takes: Schema, gives: Schema | None) -> str:
        root = plain_schema(takes)
        named, others = [], []
        for key, node in root["properties"].items():
            kind, required = self._type(node, key), key in root.get("required", ())
            default = "" if required else f" = {node['default']!r}" if "default" in node else " = ..."
            if key.isascii() and key.isidentifier() and not keyword.iskeyword(key):
                named.append(f"{key}: {kind}{default}")
            else:
                others.append(f"{key!r}: {kind}{'' if required else ' (optional)'}")
        parameters = ["*", *named] if named else []
        parameters += ["**more_"] if others or root.get("additionalProperties") else []
        result = "str" if gives is None else self._type(plain_schema(gives), f"{name} result")
        note = f"  # pass these as **{{...}}: {', '.join(others)}" if others else ""
        return f"async def {name}({', '.join(parameters)}) -> {result}: ...{note}"

    def _type(self, node: dict[str, Any], hint: str) -> str:
        kind = node.get("type", "")
        if "anyOf" in node or isinstance(kind, list):
            options = node.get("anyOf") or [{"type": each} for each in kind]
            return " | ".join(dict.fromkeys(self._type(option, hint) for option in options))
        if "enum" in node and kind in ("string", "integer", "boolean"):
            return f"Literal[{', '.join(map(repr, node['enum']))}]"
        if kind == "array":
            return f"list[{self._type(node['items'], hint)}]"
        if kind == "object" and node.get("properties"):
            return self._typed_dict(node, hint)
        if kind == "object":
            rest = node.get("additionalProperties")
            return f"dict[str, {self._type(rest, hint) if isinstance(rest, dict) else 'Any'}]"
        return _SCALARS.get(kind, "Any")

    def _typed_dict(self, node: dict[str, Any], hint: str) -> str:
        members = []
        for key, part in node["properties"].items():
            kind = self._type(part, key)
            members.append(f"{key!r}: {kind if key in node.get('required', ()) else f'NotRequired[{kind}]'}")
        body = ", ".join(members)
        if body not in self.types:
            name = "".join(word[0].upper() + word[1:] for word in re.findall("[A-Za-z][A-Za-z0-9]*", hint)) or "Object"
            self.types[body] = f"{name}_{len(self.types)}" if name in self._taken else name
            self._taken.add(name)
        return self.types[body]
