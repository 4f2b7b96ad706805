"""The lock file: a reviewed record of what servers offer, and how what they offer now differs from it."""

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from pydantic_core import ValidationError

from ..exceptions import MCPConfigError
from ..helpers.redaction import Redactor
from ..schema.values import MAX_DEPTH, is_deeper, path_text, without_repeats
from ..values.results import ToolSpec
from .portable import in_arguments, in_env, in_headers, in_url
from .spec import Program, ServerSpec

VERSION = 1
DEFAULT_NAME = "mcp.lock.json"
Record = dict[str, Any]
Lock = dict[str, Record]
"""Each server's record by its name, as plain data."""

_REMEDY = "Restore it, or write it again with `crewai-mcp lock` and review it."


def read_lock(path: object) -> Lock:
    """Raises MCPConfigError if the file is missing, corrupt or of a later version."""
    from .lock_format import LockFile

    if not isinstance(path, str | os.PathLike):
        raise MCPConfigError(f"lock must be the path of a lock file, not {type(path).__name__}.")
    where = f"The lock file {os.fspath(path)!r}"
    try:
        # After a bad merge a key may come twice, and the entry that counts might not be the one that was reviewed.
        document = json.loads(Path(os.path.expanduser(path)).read_bytes(), object_pairs_hook=without_repeats)
    except OSError as error:
        words = f"{where} cannot be read ({error.strerror}). Check the path, or write it with `crewai-mcp lock`."
        raise MCPConfigError(words) from None
    except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
        place = f" at line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
        raise MCPConfigError(f"{where} is corrupt: it is not JSON{place}. {_REMEDY}") from None
    except ValueError as error:
        raise MCPConfigError(f"{where} is corrupt: {error}. {_REMEDY}") from None
    if is_deeper(document, MAX_DEPTH + 5):  # a tool's schema lies five levels down
        raise MCPConfigError(f"{where} is corrupt: a schema is nested over {MAX_DEPTH} levels deep. {_REMEDY}")
    version = document.get("version") if isinstance(document, dict) else None
    if type(version) is int and version > VERSION:
        raise MCPConfigError(f"{where} has version {version}, newer than this crewai-mcp-toolbox reads. Upgrade it.")
    if version != VERSION:
        raise MCPConfigError(f"{where} is corrupt: it has no known version. {_REMEDY}")
    try:
        LockFile.model_validate(document)
    except ValidationError as error:
        fault = error.errors()[0]
        raise MCPConfigError(f"{where} is corrupt at {path_text(fault['loc'])}: {fault['msg']}. {_REMEDY}") from None
    servers: Lock = document["servers"]
    return servers


def write_lock(path: str | os.PathLike[str], lock: Lock) -> None:
    """Write the file whole or not at all. Raises MCPConfigError if it cannot be written."""
    text = json.dumps({"version": VERSION, "servers": lock}, indent=2, sort_keys=True, ensure_ascii=False)
    target = Path(os.path.realpath(os.path.expanduser(path)))  # write through a symbolic link, and keep it
    temporary = target.parent / f".{target.name}.{os.getpid()}.tmp"
    try:
        temporary.write_bytes("".join(spelt_out(line) + "\n" for line in text.split("\n")).encode())
        temporary.replace(target)
    except OSError as error:
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise MCPConfigError(f"The lock file {os.fspath(path)!r} cannot be written ({error.strerror}).") from None


def spelt_out(line: str) -> str:
    """Put JSON's escapes in the place of what a reviewer could not see, such as zero-width characters."""
    return line if line.isprintable() else "".join(c if c.isprintable() else json.dumps(c)[1:-1] for c in line)


class Recorder:
    """Writes one server's definitions without its secrets and this machine's paths."""

    def __init__(self, spec: ServerSpec, redact: Redactor) -> None:
        self._spec, self._redact = spec, redact
        paths = sorted({path.rstrip("/\\") for path in _paths(spec) if os.path.isabs(path)}, key=len, reverse=True)
        spelt = "|".join(re.escape(path) for path in paths if len(path) > 3)
        self._paths = re.compile(rf"(?<![\w.])(?:{spelt})(?![\w-])" if spelt else "(?!)")

    def server(self, tools: Iterable[ToolSpec], capabilities: Iterable[str], instructions: str) -> Record:
        said = {"instructions": instructions, "tools": {tool.name: _definition(tool) for tool in tools}}
        masked = self._masked(said, self._blanker(self._redact))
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
        """The last try leaves out the masker's own secrets, since version 0.2.0 did not know some of them."""
        forms = (self._masked(now, self._blanker(redact)) for redact in (self._redact, Redactor()))
        return _canonical(locked) in map(_canonical, chain([now], forms))

    def _blanker(self, redact: Redactor) -> Callable[[str], str]:
        target, latest = self._spec.target, self._redact.given
        if isinstance(target, Program):
            return redact.blanker([*in_env({**target.env, **latest}, target.inherit_env), *in_arguments(target.args)])
        headers = latest if callable(target.headers) else target.headers
        return redact.blanker([*in_url(target.url), *in_headers(headers)])

    def _masked(self, value: Any, blank: Callable[[str], str]) -> Any:
        if isinstance(value, dict):
            return {key: self._masked(item, blank) for key, item in value.items()}
        if isinstance(value, list):
            return [self._masked(item, blank) for item in value]
        return blank(self._paths.sub("<path>", value)) if isinstance(value, str) else value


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
    """Values are compared as text, since Python takes true for 1."""
    return json.dumps(value, sort_keys=True, ensure_ascii=False)


def _paths(spec: ServerSpec) -> Iterator[str]:
    target = spec.target
    if isinstance(target, Program):
        values = filter(None, target.env.values())
        words = [target.executable, *(word.rpartition("=")[2] for word in target.args), *values]
        yield from (*words, *map(os.path.realpath, filter(os.path.isabs, words)), os.path.expanduser("~"))
        with contextlib.suppress(OSError):  # the working directory has been deleted
            yield target.cwd or os.getcwd()
