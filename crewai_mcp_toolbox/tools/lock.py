"""Records what servers offer, and tells how what they offer now differs from a record."""

import contextlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ..helpers.redaction import Redactor
from ..settings import Program, ServerSpec
from ..settings.lock_file import Lock, spelt_out
from ..settings.portable import in_arguments, in_env, in_headers, in_url
from ..values.results import ToolSpec

Record = dict[str, Any]


class Recorder:
    """Writes one server's definitions without its secrets and this machine's paths."""

    def __init__(self, spec: ServerSpec, redact: Redactor) -> None:
        self._spec, self._redact = spec, redact
        paths = sorted({path.rstrip("/\\") for path in _paths(spec) if os.path.isabs(path)}, key=len, reverse=True)
        spelt = "|".join(re.escape(path) for path in paths if len(path) > 3)
        self._paths = re.compile(rf"(?<![\w.])(?:{spelt})(?![\w-])" if spelt else "(?!)")

    def server(self, tools: Iterable[ToolSpec], capabilities: Iterable[str], instructions: str) -> Record:
        said = {"instructions": instructions, "tools": {tool.name: _definition(tool) for tool in tools}}
        masked = {
            "instructions": self._masked(instructions),
            "tools": {tool.name: self._masked(_definition(tool)) for tool in tools},
        }
        features = sorted({"resources", "prompts"}.intersection(capabilities))
        record = {"prefix": self._spec.prefix, "capabilities": features, **masked}
        return record if masked == said else {**record, "masked": True}

    def tool_change(self, tool: ToolSpec, record: Record | None) -> str | None:
        """What differs from the record, in words."""
        locked, now = (record or {}).get("tools", {}).get(tool.name), _definition(tool)
        if locked is None:
            return "is new" if record else "is new, as its server is,"
        keys = [key for key in {**locked, **now} if not self._same(now.get(key), locked.get(key))]
        return f"has changed its {' and '.join(keys)}" if keys else None

    def instructions_change(self, instructions: str, record: Record | None) -> str | None:
        same = self._same(instructions, (record or {}).get("instructions", ""))
        return None if same else "has changed its instructions"

    def _same(self, now: Any, locked: Any) -> bool:
        return _canonical(now) == _canonical(locked) or _canonical(self._masked(now)) == _canonical(locked)

    def _masked(self, value: Any) -> Any:
        blank = self._redact.blanker(_local_values(self._spec, self._redact.given))

        def masked(item: Any) -> Any:
            if isinstance(item, dict):
                return {key: masked(each) for key, each in item.items()}
            if isinstance(item, list):
                return list(map(masked, item))
            return blank(self._paths.sub("<path>", item)) if isinstance(item, str) else item

        return masked(value)


def locked_tools(server: str, record: Record) -> list[ToolSpec]:
    return [
        ToolSpec(
            name,
            server,
            each.get("description", ""),
            each["inputSchema"],
            each.get("outputSchema"),
            each.get("annotations", {}),
            each.get("title"),
            each.get("meta", {}),
        )
        for name, each in record["tools"].items()
    ]


def differences(locked: Lock, now: Lock) -> Iterator[str]:
    """One line for each value that differs, with its place."""
    return map(spelt_out, _differences(locked, now, ""))


def _differences(old: Any, new: Any, place: str) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in sorted({*old, *new}):
            inner = f"{place}.{key}".lstrip(".")
            if key not in old or key not in new:
                yield f"+ {inner}: {_canonical(new[key])}" if key in new else f"- {inner}"
            else:
                yield from _differences(old[key], new[key], inner)
    elif _canonical(old) != _canonical(new):
        yield f"~ {place}: {_canonical(old)} -> {_canonical(new)}"


def _definition(tool: ToolSpec) -> Record:
    ui = tool.meta.get("ui")
    meta = {key: tool.meta[key] for key in tool.meta.keys() & {"openai/visibility"}}
    if isinstance(ui, dict) and "visibility" in ui:
        meta["ui"] = {"visibility": ui["visibility"]}
    optional = {"description": tool.description, "title": tool.title, "annotations": tool.annotations, "meta": meta}
    output = {} if tool.output_schema is None else {"outputSchema": tool.output_schema}
    return {"inputSchema": tool.input_schema, **output, **{key: value for key, value in optional.items() if value}}


def _canonical(value: Any) -> str:
    """As text, since Python takes true for 1."""
    return json.dumps(value, sort_keys=True, ensure_ascii=False)


def _local_values(spec: ServerSpec, latest: Mapping[str, str]) -> list[str]:
    target = spec.target
    if isinstance(target, Program):
        inherited = {name: value for name, value in os.environ.items() if target.inherit_env or "://" in value}
        return [*in_env({**target.env, **latest}, inherited), *in_arguments(target.args)]
    return [*in_url(target.url), *in_headers(latest if callable(target.headers) else target.headers)]


def _paths(spec: ServerSpec) -> Iterator[str]:
    target = spec.target
    if isinstance(target, Program):
        values = target.env.values() if isinstance(target.env, Mapping) else ()
        words = [target.executable, *(word.rpartition("=")[2] for word in target.args), *values]
        yield from (*words, *map(os.path.realpath, filter(os.path.isabs, words)), os.path.expanduser("~"))
        with contextlib.suppress(OSError):  # it has been deleted
            yield target.cwd or os.getcwd()
