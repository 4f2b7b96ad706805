"""The sandbox that a file asks for, in our words or in a host's. We may allow less than the host, but never more."""

import glob
import itertools
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...exceptions import MCPConfigError
from ...helpers.log import alert
from ..documents import names, section, switch, table
from ..sandbox import Sandbox, is_within, read_sandbox
from ..targets import as_path
from .variables import Variables

_NOTHING, _READ, _WRITE = range(3)
_VS_CODES = {"filesystem": ("allowWrite", "denyRead", "denyWrite"), "network": ("allowedDomains", "deniedDomains")}
_LIKE_OURS = ("true", "1", "docker", "podman", "sandbox-exec")  # Gemini's other kinds promise more than ours does.
_OWN_RULES = 'Give the server rules that can be, as in "sandbox": {"read": [...], "write": [...], "network": false}'


def asked_for(entry: Mapping[str, Any], settings: Mapping[str, Any], variables: Variables) -> Sandbox | None:
    """The sandbox of one command. The entry's own keys count for more than the ``settings`` for all servers."""
    own, shared = entry.get("sandbox"), settings.get("sandbox")
    if not switch(entry, "sandboxEnabled", own is not False):
        return None
    if _is_vs_codes(own) or (switch(entry, "sandboxEnabled", False) and not own):
        return _vs_codes(section(own), section(shared) if _is_vs_codes(shared) else {}, variables)
    if own is not None:
        return _ours(own, variables)
    return None if _is_vs_codes(shared) else _ours(shared, variables)


def geminis(kind: object, tools: Mapping[str, Any], variables: Variables) -> Sandbox | None:
    """Gemini CLI puts itself in a sandbox, and so its servers too. They can write to the workspace."""
    if not kind or str(kind).lower() in ("false", "0"):
        return None
    if str(kind).lower() not in _LIKE_OURS:
        raise MCPConfigError(f"the kind of sandbox that Gemini CLI is set to use cannot be enforced. {_OWN_RULES}.")
    # The user's own settings lie in the home folder, which is not the workspace.
    workspace = Path.cwd() if variables.project == Path.home() else variables.project
    readable = _paths(tools, "sandboxAllowedPaths", variables)
    return Sandbox(readable, (str(workspace),), switch(tools, "sandboxNetworkAccess", False))


def narrowed(asked: Sandbox | None, in_code: object, server: str) -> Sandbox | None:
    """What both the file and the program allow, so that a file can neither lift nor widen the program's sandbox."""
    if (bound := read_sandbox(in_code)) is None or asked is None:
        return asked or bound
    paths = dict.fromkeys([*asked.read, *asked.write, *bound.read, *bound.write])
    rights = {path: min(_right(asked, path), _right(bound, path)) for path in paths}
    if any(rights[path] < _right(asked, path) for path in paths) or (asked.network and not bound.network):
        alert("Server {server!r} gets less than its file allows, since sandbox= in code allows less", server=server)
    read, write = (tuple(path for path in paths if rights[path] == right) for right in (_READ, _WRITE))
    return replace(asked, read=read, write=write, network=asked.network and bound.network)


def _right(sandbox: Sandbox, path: str) -> int:
    """The innermost folder decides, since a read-only path may lie within a writable one."""
    named = [(folder, _READ) for folder in sandbox.read] + [(folder, _WRITE) for folder in sandbox.write]
    around = [(len(os.path.realpath(folder)), right) for folder, right in named if is_within(path, folder)]
    return max(around)[1] if around else _NOTHING


def _ours(given: object, variables: Variables) -> Sandbox | None:
    if isinstance(given, dict):
        lists = [key for key in ("read", "write") if isinstance(given.get(key), list)]
        given = given | {key: [variables.path(path, f"sandbox.{key}") for path in given[key]] for key in lists}
    return read_sandbox(given)


def _is_vs_codes(given: object) -> bool:
    return "filesystem" in section(given) or isinstance(section(given).get("network"), dict)


def _vs_codes(own: Mapping[str, Any], shared: Mapping[str, Any], variables: Variables) -> Sandbox:
    """VS Code lets a server read all but the denied paths. Here it can read the project."""
    for rules in (own, shared):
        unknown = [key for key in rules if key not in _VS_CODES]
        unknown += [key for group, known in _VS_CODES.items() for key in table(rules, group) if key not in known]
        if unknown:
            raise MCPConfigError(f"the sandbox's rule {unknown[0]!r} cannot be enforced. {_OWN_RULES}.")
    if section(shared, "filesystem").get("allowWrite") or section(shared, "network").get("allowedDomains"):
        words = (
            "Server {server!r} gets nothing from allowWrite and allowedDomains at the top of the file, as in VS Code"
        )
        alert(f"{words}. Move them to its own sandbox", server=variables.server)
    allowed = names(section(own, "network"), "allowedDomains") or []
    denied = [section(rules, "network").get("deniedDomains") for rules in (own, shared)]
    if allowed and ("*" not in allowed or any(denied)):
        raise MCPConfigError(f"a sandbox that allows only some domains cannot be enforced. {_OWN_RULES}.")
    files = [section(rules, "filesystem") for rules in (own, shared)]
    hidden, frozen = (sum((_paths(each, key, variables) for each in files), ()) for key in ("denyRead", "denyWrite"))
    write = tuple(path for path in _paths(files[0], "allowWrite", variables) if not _in_any(path, frozen))
    read: tuple[str, ...] = () if _in_any(str(variables.project), write) else (str(variables.project),)
    read += tuple(path for path in frozen if _in_any(path, write))
    _kept_out("denyWrite", [path for path in frozen if not _is_literal(path)], write)
    return Sandbox(read, write, bool(allowed), _kept_out("denyRead", hidden, read + write))


def _kept_out(key: str, patterns: Iterable[str], granted: tuple[str, ...]) -> tuple[str, ...]:
    """The denied paths, if they are apart from what is granted. A pattern stands for the folder that it begins with."""
    paths = tuple(str(Path(*itertools.takewhile(_is_literal, Path(pattern).parts))) for pattern in patterns)
    for path, folder in itertools.product(paths, granted):
        if is_within(path, folder) or is_within(folder, path):
            words = f"the sandbox's {key} in {path!r} cannot be enforced, since the server gets all of {folder!r}"
            raise MCPConfigError(f"{words}. {_OWN_RULES}.")
    return paths


def _is_literal(name: str) -> bool:
    return glob.escape(name) == name


def _paths(holder: Mapping[str, Any], key: str, variables: Variables) -> tuple[str, ...]:
    return tuple(as_path(key, variables.path(path, key)) for path in names(holder, key) or ())


def _in_any(path: str, folders: Iterable[str]) -> bool:
    return any(is_within(path, folder) for folder in folders)
