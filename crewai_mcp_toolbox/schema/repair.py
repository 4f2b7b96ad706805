"""The only changes that we ever make to arguments: we drop padding, and decode text that the schema refuses.

Padding is the null or the empty text that a model writes for an optional property that it means to leave out.
"""

from collections.abc import Iterator
from typing import Any

from jsonschema import ValidationError

from .document import Schema
from .normalize import Node
from .patterns import time_limit
from .shapes import Shape, fields, item_node, property_node
from .values import MAX_DEPTH, exact_json, is_deeper, json_type, leaves, path_text


def fit(
    schema: Schema, arguments: dict[str, Any], *, drop_nulls: bool, keep_meaningful: bool = False
) -> tuple[dict[str, Any], list[ValidationError]]:
    """The least changed arguments that the schema accepts, or else the best attempt and why it is refused.

    ``drop_nulls`` leaves out the nulls of optional properties, but with ``keep_meaningful`` not those with a meaning.
    """
    has_padding = drop_nulls and None in leaves(arguments)
    if not has_padding and schema.surely_accepts(arguments):
        return arguments, []
    with time_limit():
        if not has_padding and not schema.errors(arguments):
            return arguments, []
        fitted = _Fitter(schema, drop_nulls, keep_meaningful).fit(schema.root, arguments, MAX_DEPTH)
        if (errors := schema.errors(fitted)) and drop_nulls:
            # Dropping can break a rule such as minProperties, and then the nulls were no padding.
            kept = _Fitter(schema, False, False).fit(schema.root, arguments, MAX_DEPTH)
            if not schema.errors(kept):
                return kept, []
        return fitted, errors


def meaningful_nulls(schema: Schema, arguments: dict[str, Any]) -> list[str]:
    """The paths of the nulls that ``fit`` keeps only with ``keep_meaningful``, even inside JSON that came as text."""
    if not any(leaf is None or (isinstance(leaf, str) and "null" in leaf) for leaf in leaves(arguments)):
        return []
    with time_limit():
        kept, dropped = (fit(schema, arguments, drop_nulls=True, keep_meaningful=keep)[0] for keep in (True, False))
    return list(map(path_text, _missing_nulls(kept, dropped, ())))


def _missing_nulls(kept: Any, dropped: Any, path: tuple[str | int, ...]) -> Iterator[tuple[str | int, ...]]:
    if isinstance(kept, list) and isinstance(dropped, list):
        kept, dropped = dict(enumerate(kept)), dict(enumerate(dropped))
    for key, item in kept.items() if isinstance(kept, dict) and isinstance(dropped, dict) else ():
        if key in dropped:
            yield from _missing_nulls(item, dropped[key], (*path, key))
        elif item is None:
            yield (*path, key)


class _Fitter:
    """``levels`` is how much deeper a value may nest, which decoded text must respect too."""

    def __init__(self, schema: Schema, drop_nulls: bool, keep_meaningful: bool) -> None:
        self._schema, self._drop_nulls, self._keep_meaningful = schema, drop_nulls, keep_meaningful
        self._done: dict[tuple[int, int, bool], tuple[Any, Any]] = {}

    def fit(self, node: Node, value: Any, levels: int, decode: bool = True) -> Any:
        if not isinstance(value, str | dict | list) or node is True:
            return value
        key = (id(node), id(value), decode)  # unions inside unions would otherwise multiply the work
        if key not in self._done:
            if isinstance(value, str):
                fitted = self._decoded(node, value, levels) if decode else value
            else:
                fitted = self._container(node, value, levels - 1, decode)
            self._done[key] = (value, fitted)
        return self._done[key][1]

    def _decoded(self, node: Node, text: str, levels: int) -> Any:
        if self._schema.accepts(text, node):
            return text
        try:
            value = exact_json(text)
        except ValueError:
            return text
        kinds = {shape.get("type") for shape in self._schema.shapes.of(node)} - {"null", "string"}
        wanted = json_type(value) in kinds or (json_type(value) == "integer" and "number" in kinds)
        return self.fit(node, value, levels) if wanted and not is_deeper(value, levels) else text

    def _container(self, node: Node, value: Any, levels: int, decode: bool) -> Any:
        shapes = [shape for shape in self._schema.shapes.of(node) if shape.get("type") == json_type(value)]
        if not shapes:
            return value
        if len(shapes) == 1:
            return self._inside(shapes[0], value, levels, decode, shapes)
        if isinstance(value, dict):  # the alternative that names most of the keys is the one that was meant
            shapes.sort(key=lambda shape: len(value.keys() - fields(shape).keys()))
        for decoding in (False, True) if decode else (False,):
            tried = [self._inside(shape, value, levels, decoding, shapes) for shape in shapes]
            accepted = [option for option in tried if self._schema.accepts(option, node)]
            meant = [option for shape, option in zip(shapes, tried, strict=True) if self._schema.accepts(option, shape)]
            if accepted := [option for option in accepted if option in meant] or accepted:
                ambiguous = decoding and any(option != accepted[0] for option in accepted)
                return value if ambiguous else accepted[0]
        return self._inside(shapes[0], value, levels, False, shapes)

    def _inside(self, shape: Shape, value: Any, levels: int, decode: bool, alternatives: list[Shape]) -> Any:
        if isinstance(value, list):
            return [self.fit(item_node(shape, i), item, levels, decode) for i, item in enumerate(value)]
        return {
            name: self.fit(property_node(shape, name), item, levels, decode)
            for name, item in value.items()
            if item not in (None, "") or not self._is_padding(name, item, shape, alternatives)
        }

    def _is_padding(self, name: str, value: str | None, shape: Shape, alternatives: list[Shape]) -> bool:
        # A value under a name that no alternative declares is data in a free-form object.
        if name in shape.get("required", ()) or not any(name in other.get("properties", ()) for other in alternatives):
            return False
        node = shape.get("properties", {}).get(name, False)
        if value is not None:  # where any text may stand, an empty one may be meant to clear the field
            nodes = [property_node(other, name) for other in alternatives if name in other.get("properties", ())]
            shapes = [each for node in nodes for each in self._schema.shapes.of(node)]
            return not any(each.get("type", "string") == "string" and "" in each.get("enum", [""]) for each in shapes)
        wanted = not self._drop_nulls or (self._keep_meaningful and self._schema.shapes.null_has_meaning(node))
        return not (wanted and self._schema.accepts(None, node))
