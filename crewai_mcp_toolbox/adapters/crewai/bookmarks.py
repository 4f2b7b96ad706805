"""Lets a checkpoint name a view without holding its pins or its code, and finds that view again."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

from ..settings.stored import from_data, to_data
from ..settings.views import Selection, Step
from .gateway import Gateway

_MOST_REMEMBERED = 256
# Narrower than what a log masks: a `project_key` or an `author` is what tells two views apart.
_CREDENTIAL = re.compile(r"(token|secret|passw(or)?d|passphrase|credentials?|authorization|api.?key)$", re.IGNORECASE)


def bookmark(view: Gateway) -> dict[str, Any]:
    """Plain JSON with no secret. A view that only selects or searches is written out whole."""
    rules = view.lifecycle.setup.rules()
    mark: dict[str, Any] = {"rules": _digest(tuple(rules))} if rules else {}
    if all(_is_plain(step) for step in view.steps):
        return {**mark, "steps": to_data(view.steps)} if view.steps else mark
    known = view.root.bookmarked
    known[view.id] = view.steps
    for oldest in list(known)[:-_MOST_REMEMBERED]:
        known.pop(oldest, None)
    return {**mark, "id": view.id, "digest": _digest(view.steps)}


def find(root: Gateway, mark: Mapping[str, Any], *, is_origin: bool) -> Gateway | None:
    """The very view, or else the only one like it. ``is_origin`` says that this client made the bookmark."""
    if "rules" in mark and not is_origin and mark["rules"] != _digest(tuple(root.lifecycle.setup.rules())):
        return None
    if "id" not in mark:
        return root.followed(from_data(mark["steps"]) if "steps" in mark else ())
    known = root.bookmarked.copy()
    if is_origin and mark["id"] in known:
        return root.followed(known[mark["id"]])
    alike = [steps for steps in known.values() if _digest(steps) == mark["digest"]]
    return root.followed(alike[0]) if alike and alike.count(alike[0]) == len(alike) else None


def _is_plain(step: Step) -> bool:
    return not (step.tailor or step.middleware) if isinstance(step, Selection) else step.embed is None


def _digest(settings: tuple[object, ...]) -> str:
    """Functions count by name, and the values of pins with names such as ``token`` not at all."""

    def without_secrets(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: None if _CREDENTIAL.search(key) else without_secrets(item) for key, item in value.items()}
        if isinstance(value, tuple | list):
            return list(map(without_secrets, value))
        return getattr(value, "__qualname__", type(value).__name__) if callable(value) else value

    text = json.dumps(without_secrets(to_data(settings)["value"]), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]
