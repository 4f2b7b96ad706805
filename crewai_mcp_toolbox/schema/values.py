"""JSON values: their types, their limits, and a private copy of a caller's arguments."""

import contextlib
import json
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from decimal import Decimal
from enum import Enum
from functools import partial
from pathlib import PurePath
from typing import Any, TypeGuard

import pydantic  # it imports each member on first use, which a server's launch then need not wait for
from pydantic_core import to_jsonable_python

from ..helpers.text import shorten

MAX_DEPTH = 100
"""How deep a schema or a call's arguments may nest. This is checked where they enter, so inner code may recurse."""
MAX_RESULT_DEPTH = 200

_SMALL = 200
_SCALARS = frozenset({str, int, bool, type(None)})  # which need no check and no copy
_LEAVES = _SCALARS | {float}
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


class _NotJSON(Exception):
    def __init__(self, got: str) -> None:
        self.got = got
        self.path: list[str | int] = []


def json_type(value: object) -> str:
    return _TYPES.get(type(value), "null")


def is_small(value: object) -> bool:
    """Whether going through a JSON value is too quick to be worth another thread. It looks at a few hundred parts."""
    left = _SMALL
    parts: list[Any] = [value]
    for part in parts:
        if (kind := type(part)) is str:
            left -= len(part) >> 8
        elif kind is dict or kind is list:
            if (left := left - len(part)) < 0:
                return False
            parts += part.values() if kind is dict else part
    return left >= 0


def leaves(value: object) -> Iterable[object]:
    """Every string, number, boolean and null of a JSON value."""
    if isinstance(value, dict) and _LEAVES.issuperset(map(type, value.values())):  # as most arguments are
        return value.values()
    found, parts = [], [value]
    for part in parts:
        if isinstance(part, (dict, list)):
            parts += part.values() if isinstance(part, dict) else part
        else:
            found.append(part)
    return found


def is_deeper(value: object, limit: int) -> bool:
    """Whether objects and arrays nest more than ``limit`` levels deep."""
    level: list[Any] = [value] if isinstance(value, dict | list) else []
    for _ in range(limit):
        parts = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [item for part in parts for item in part if isinstance(item, (dict, list))]):
            break
    return bool(level)


def exact_json(text: str | bytes) -> Any:
    """Parse JSON. Raises ValueError where that would round a number or lose one of two equal keys."""
    try:
        value = json.loads(text, parse_float=_exact, parse_constant=_exact, object_pairs_hook=without_repeats)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if is_deeper(value, MAX_DEPTH):
        raise ValueError("it is nested too deeply")
    return value


def _exact(literal: str) -> float:
    with contextlib.suppress(ArithmeticError):  # the exponent is beyond even Decimal
        if math.isfinite(number := float(literal)) and Decimal(repr(number)) == Decimal(literal):
            return number
    raise ValueError("it has a number that cannot be sent without rounding")


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An ``object_pairs_hook`` that raises ValueError for a key that comes twice."""
    members = dict(pairs)
    if len(members) < len(pairs):
        repeated = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"it has the key {shorten(repeated)!r} twice in one object")
    return members


def comparable(value: object) -> object:
    """A hashable stand-in that is equal just where JSON values are: 1 equals 1.0, but not true."""
    if isinstance(value, dict):
        return frozenset(zip(value, map(comparable, value.values()), strict=True))
    if isinstance(value, list):
        return tuple(map(comparable, value))
    if isinstance(value, str):
        return value
    # As bytes, since the hashes of numbers can be made to collide.
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value).encode()


def path_text(path: Iterable[str | int]) -> str:
    return (
        "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).removeprefix(".") or "arguments"
    )


def snapshot(arguments: object, *, unset_nulls: bool = True) -> dict[str, Any]:
    """A copy that later changes cannot reach. None and "" mean no arguments. Raises ValueError unless it is JSON."""
    if _is_flat(arguments):
        return arguments.copy()
    try:
        copied = (
            {}
            if arguments is None or (type(arguments) is str and not arguments)
            else _copy(arguments, unset_nulls, MAX_DEPTH)
        )
    except _NotJSON as error:
        where = shorten(path_text(reversed(error.path)))
        raise ValueError(f"{where}: expected a JSON value, got {error.got}") from None
    except Exception as error:  # a user's class may raise anything, and its text may quote values
        raise ValueError(f"arguments: reading them raised {type(error).__name__}") from None
    if not isinstance(copied, dict):
        raise ValueError(f"arguments: expected an object of names and values, got {json_type(copied)}")
    return copied


def without_unset_nulls(arguments: object) -> dict[str, Any] | None:
    """The arguments without the unset fields of Pydantic models that are None. None if they hold no such model."""
    parts = [] if _is_flat(arguments) else [arguments]
    for part in parts:
        if isinstance(part, pydantic.BaseModel):
            return snapshot(arguments, unset_nulls=False)
        if type(part) is not str and isinstance(part, dict | list | tuple):
            parts.extend(part.values() if isinstance(part, dict) else part)
    return None


def _is_flat(value: object) -> TypeGuard[dict[str, Any]]:
    """Whether it is a dict of plain scalars, as most arguments are."""
    return type(value) is dict and _SCALARS.issuperset(map(type, value.values())) and {str}.issuperset(map(type, value))


def _copy(value: Any, nulls: bool, levels: int) -> Any:
    if type(value) in _SCALARS:
        return value
    if isinstance(value, float):
        if not math.isfinite(value):
            raise _NotJSON(repr(value))
        return float(value)
    if isinstance(value, Enum):
        return _copy(value.value, nulls, levels)
    if isinstance(value, str | PurePath):
        return str(value)
    if not levels:
        raise _NotJSON(f"one that is nested too deeply (over {MAX_DEPTH} levels), or inside itself")
    if isinstance(value, dict | Mapping):
        return {_key(key): _copy_at(key, item, nulls, levels - 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_copy_at(index, item, nulls, levels - 1) for index, item in enumerate(value)]
    if isinstance(value, pydantic.BaseModel):
        return _copy(_dumped(value, nulls), nulls, levels)
    raise _NotJSON(f"a Python {type(value).__name__}")


def _copy_at(place: str | int, value: Any, nulls: bool, levels: int) -> Any:
    try:
        return _copy(value, nulls, levels)
    except _NotJSON as error:
        error.path.append(place)
        raise


def _dumped(model: "pydantic.BaseModel", nulls: bool) -> Any:
    """Dump a user's model whole. From a tool's own ``args_schema``, leave out the defaults, which the server has."""
    dump = partial(model.model_dump, by_alias=True, exclude=_left_out(model, nulls), warnings=False)
    return _whole(dump(mode="json"), dump(serialize_as_any=True))


def _left_out(value: Any, nulls: bool) -> Any:
    """Pydantic's ``exclude`` for the unset fields that are not to be sent, at any depth."""
    if isinstance(value, pydantic.BaseModel):
        ours = type(value).__module__.startswith(f"{__package__}.")
        unset = {
            name
            for name, item in value
            if name not in value.model_fields_set and (ours or (item is None and not nulls))
        }
        return {name: inner for name, item in value if (inner := name in unset or _left_out(item, nulls))} or None
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list | tuple) else ()
    return {key: inner for key, item in items if (inner := _left_out(item, nulls))} or None


def _whole(written: Any, held: Any) -> Any:
    """Catch what Pydantic's dump loses. It writes a secret as stars and NaN as null, and omits a subclass's fields."""
    if isinstance(held, pydantic.Secret | pydantic.SecretStr | pydantic.SecretBytes) and written == str(held) != "":
        raise _NotJSON("a secret, which would be sent as stars. Pass its get_secret_value()")
    if isinstance(held, float) and not math.isfinite(held) and not isinstance(written, str):
        raise _NotJSON(repr(held))
    if isinstance(held, dict) and isinstance(written, dict):
        if len(written) == len(held):  # the keys may have become text
            return dict(zip(written, map(_whole, written.values(), held.values()), strict=True))
        if written.keys() < held.keys():
            return {k: _whole(written[k] if k in written else to_jsonable_python(v), v) for k, v in held.items()}
    if isinstance(held, list | tuple | set | frozenset) and isinstance(written, list) and len(written) == len(held):
        return list(map(_whole, written, held))
    return written


def _key(key: object) -> str:
    if not isinstance(key, str):
        raise _NotJSON(f"a key that is a Python {type(key).__name__}, not a string")
    return key
