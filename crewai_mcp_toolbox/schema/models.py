"""A typed Pydantic model of a tool's arguments, which accepts just what the schema does."""

import contextlib
import copy
import keyword
import re
import types
from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, ForwardRef, Literal, Optional, Union

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model, model_validator

from .document import Schema
from .normalize import Node
from .repair import fit
from .shapes import Shape, fields, other_values
from .shown import Aliases
from .values import leaves, snapshot
from .wording import refusal

MAX_TYPED = 2000
MAX_TYPED_DEPTH = 16
_SIMPLE: dict[str, Any] = {"string": str, "integer": int, "number": float, "boolean": bool, "null": type(None)}
_NUMERIC = {"minimum": "ge", "maximum": "le", "exclusiveMinimum": "gt", "exclusiveMaximum": "lt"}
_CONSTRAINTS = {
    "string": {"minLength": "min_length", "maxLength": "max_length"},
    "array": {"minItems": "min_length", "maxItems": "max_length"},
    "integer": {**_NUMERIC, "multipleOf": "multiple_of"},
    "number": {**_NUMERIC, "multipleOf": "multiple_of"},
}


def build_model(
    name: str, schema: Schema, show: Callable[[Schema], dict[str, Any]], *, drop_nulls: bool
) -> type[BaseModel]:
    """``show`` makes what ``model_json_schema()`` returns."""
    shown, aliases = cache(lambda: show(schema)), cache(lambda: Aliases(schema))

    class Arguments(BaseModel):
        model_config = ConfigDict(defer_build=True)

        @classmethod
        def model_json_schema(cls, *args: Any, **kwargs: Any) -> dict[str, Any]:
            return copy.deepcopy(shown())  # frameworks edit it in place

        @model_validator(mode="wrap")
        @classmethod
        def _judge(cls, data: Any, typed: Callable[[Any], Any]) -> Any:
            if isinstance(data, cls):
                return data
            data = aliases().restored(snapshot(data))
            if schema.errors(data):
                data, errors = fit(schema, data, drop_nulls=drop_nulls)
                if errors:
                    raise ValueError(refusal(schema, errors))
            # The types only approximate the schema, which has accepted this. A float field would round a large integer.
            if not any(type(leaf) is int and abs(leaf) > 2**53 for leaf in leaves(data)):
                with contextlib.suppress(ValidationError):
                    return typed(data)
            return _untyped(cls, data)

    try:
        return _Builder(schema, MAX_TYPED).root(name, Arguments)
    except Exception:  # no schema may stop a tool from loading
        return _Builder(schema, 0).root(name, Arguments)


def _untyped(model: type[BaseModel], data: dict[str, Any]) -> BaseModel:
    instance = model.model_construct()
    names = {key if field.alias is None else field.alias: key for key, field in model.model_fields.items()}
    for name, value in data.items():
        if name in names:
            setattr(instance, names[name], value)
        elif instance.model_extra is not None:
            instance.model_extra[name] = value
    return instance


class _Builder:
    def __init__(self, schema: Schema, budget: int) -> None:
        self._shapes = schema.shapes
        self._budget = budget
        self._open: list[int] = []
        self._models: dict[tuple[int, tuple[str, ...]], Any] = {}
        self._by_name: dict[str, Any] = {}
        self._recursive = False

    def root(self, name: str, base: type[BaseModel]) -> type[BaseModel]:
        model = self._model(self._shapes.arguments(), self._unique(f"{name} arguments"), base)
        for each in self._by_name.values() if self._recursive else [model]:
            each.model_rebuild(_types_namespace=self._by_name)
        return model

    def _annotation(self, node: Node, hint: str) -> Any:
        self._budget -= 1
        if self._budget < 0 or len(self._open) >= MAX_TYPED_DEPTH:
            return Any
        options = tuple(self._typed(shape, hint) for shape in self._shapes.of(node))
        return Any if not options or Any in options else Union[options]  # noqa: UP007

    def _typed(self, shape: Shape, hint: str) -> Any:
        kind = shape.get("type")
        if kind is None:
            return Any
        if kind in _SIMPLE:
            if "enum" in shape and kind != "null":
                return Literal[tuple(shape["enum"])]
            annotation = _SIMPLE[kind]
        else:
            recurs = id(shape) in self._open  # only a model can refer to itself
            self._open.append(id(shape))
            if kind == "object" and shape.get("properties"):
                annotation = self._nested(shape, hint)
            elif kind == "object":
                annotation = types.GenericAlias(
                    dict, (str, Any if recurs else self._annotation(other_values(shape), hint))
                )
            else:
                annotation = list[Any] if recurs and not self._holds_models(shape) else self._array(shape, hint)
            self._open.pop()
        return _constrained(annotation, shape)

    def _holds_models(self, shape: Shape) -> bool:
        return all(item.get("properties") for item in self._shapes.of(shape.get("items", True)))

    def _array(self, shape: Shape, hint: str) -> Any:
        first, rest = shape.get("prefixItems", []), shape.get("items", True)
        if not first:
            return types.GenericAlias(list, self._annotation(rest, hint))
        if isinstance(rest, dict) and shape.get("maxItems") != len(first):
            return types.GenericAlias(list, self._annotation({"anyOf": [*first, rest]}, hint))
        return types.GenericAlias(tuple, tuple(self._annotation(item, hint) for item in first))

    def _nested(self, shape: Shape, hint: str) -> Any:
        key = (id(shape["properties"]), tuple(shape.get("required", ())))
        if key not in self._models:
            name = self._unique(shape.get("title", hint))
            self._models[key] = ForwardRef(name)
            self._models[key] = self._model(shape, name, BaseModel)
        self._recursive |= isinstance(self._models[key], ForwardRef)
        return self._models[key]

    def _model(self, shape: Shape, name: str, base: type[BaseModel]) -> type[BaseModel]:
        declared = fields(shape)
        definitions: dict[str, Any] = {}
        for key, node in declared.items():
            annotation = self._annotation(node, key)
            details: dict[str, Any] = {"description": "".join(self._shapes.note(node, "description")) or None}
            if key not in shape.get("required", ()):
                details["default"] = next(iter(self._shapes.note(node, "default")), None)
                annotation = annotation if annotation is Any else Optional[annotation]  # noqa: UP045
            field = _field_name(key, declared.keys() | definitions.keys())
            definitions[field] = (annotation, Field(alias=None if field == key else key, **details))
        config = ConfigDict(
            extra="forbid" if other_values(shape) is False else "allow",
            defer_build=True,
            serialize_by_alias=True,
            protected_namespaces=(),
        )
        model: type[BaseModel] = create_model(name, __base__=base, __cls_kwargs__=dict(config), **definitions)
        self._by_name[name] = model
        return model

    def _unique(self, words: str) -> str:
        name = "".join(word[0].upper() + word[1:] for word in re.findall(r"[A-Za-z][A-Za-z0-9]*", words)) or "Object"
        if name in self._by_name or keyword.iskeyword(name):
            name = f"{name}_{len(self._by_name)}"
        self._by_name[name] = None
        return name


def _constrained(annotation: Any, shape: Shape) -> Any:
    kind = shape["type"]
    limits = {name: shape[key] for key, name in _CONSTRAINTS.get(kind, {}).items() if key in shape}
    if kind != "number":  # Pydantic takes only whole limits for these
        limits = {name: int(limit) for name, limit in limits.items() if abs(limit) < 2**63 and limit == int(limit)}
    if kind == "string" and "pattern" in shape:  # Pydantic would run it with no time limit, and the schema has run it
        limits["json_schema_extra"] = {"pattern": shape["pattern"]}
    return Annotated[annotation, Field(**limits)] if limits else annotation


def _field_name(key: str, taken: set[str]) -> str:
    """The property's own name, if Python and Pydantic allow it."""
    name = re.sub(r"[^A-Za-z0-9_]", "_", key).strip("_")
    if not name[:1].isalpha() or name.startswith("model_"):
        name = f"field_{name}"
    while keyword.iskeyword(name) or hasattr(BaseModel, name) or name == "Config" or (name != key and name in taken):
        name += "_"
    return name
