"""A server's schema, compiled once, as the judge of values."""

import contextlib
import threading
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import Any

from jsonschema import Draft202012Validator, ValidationError
from jsonschema.validators import extend
from referencing import Registry

from .normalize import DEFS, Node, normalize
from .shapes import Shapes
from .shortcut import Check, surely_valid

_MOST_ERRORS = 5
_run = threading.local()


def _follow(validator: Any, ref: str, instance: object, schema: object) -> Iterator[ValidationError]:
    """``$ref``, judging each value once per definition: references can multiply out, or go in a circle."""
    key = (ref, id(instance))
    target = _run.defs[ref.removeprefix(DEFS)]
    if key not in _run.verdicts:
        _run.verdicts[key] = (instance, True)  # holding the value keeps its id from being reused
        errors = list(islice(validator.descend(instance, target), _MOST_ERRORS))
        _run.verdicts[key] = (instance, not errors)
        yield from errors
    elif not _run.verdicts[key][1]:
        yield ValidationError("does not fit")


_Validator = extend(Draft202012Validator, {"$ref": _follow})  # type: ignore[no-untyped-call]


class Schema:
    def __init__(self, raw: object) -> None:
        self.raw = raw
        self.root, self.problems = normalize(raw)
        self.shapes = Shapes(self.root)

    @cached_property
    def _validator(self) -> Any:
        return _Validator(self.root, registry=Registry())

    @cached_property
    def _surely_valid(self) -> Check:
        return surely_valid(self.root)

    def errors(self, value: object) -> list[ValidationError]:
        if self._surely_valid(value):
            return []
        return self._judge(self._validator.iter_errors(value), _MOST_ERRORS)

    def accepts(self, value: object, node: Node) -> bool:
        """Whether one part of the schema accepts the value."""
        return not self._judge(self._validator.descend(value, node), 1)

    def _judge(self, errors: Iterator[ValidationError], most: int) -> list[ValidationError]:
        _run.defs, _run.verdicts = self.root.get("$defs"), {}
        try:
            # What is beyond the validator (too deep, a number too large) is left for the server to judge.
            with contextlib.suppress(Exception):
                return list(islice(errors, most))
            return []
        finally:
            _run.defs = _run.verdicts = None
