"""Turns an entry in the common format into the arguments of one server."""

from collections.abc import Iterator, Mapping
from typing import Any

from ...exceptions import MCPConfigError
from ...helpers.log import alert
from ..documents import names, plain, refuse_misspelt, repeated, section
from ..options import KEYS
from ..restrictions import Restriction, never, only
from .variables import Variables

_ALIASES = {"type": "transport", "serverUrl": "url", "httpUrl": "url"}
_ONLY_IN_CODE = ("servers", "auth", "approve", "on_event", "on_elicit", "name", "middleware", "lock", "lazy")
_PASSED_ON = [*(key for key in KEYS if key not in (*_ONLY_IN_CODE, "sandbox")), *_ALIASES, "envFile"]
_ALLOWING = ("enabledTools", "enabled_tools", "includeTools")
_DENYING = ("disabledTools", "disabled_tools", "excludeTools")
_CHECKED = [*_PASSED_ON, *_ALLOWING, *_DENYING, "disabled", "enabled", "sandbox", "sandboxEnabled"]
_NOT_MISSPELT = ("transportType", "envVars", "env_vars")
_REMEDIES = {  # It would mislead to ignore these keys in silence.
    **dict.fromkeys(("middleware", "lazy", "restrictions", "approve"), "It can be given only in code"),
    **dict.fromkeys(("headersHelper", "http_headers_helper"), "Pass a function as headers="),
    **dict.fromkeys(("allowedTools", "blockedTools", "deniedTools"), "To limit its tools, use include or exclude"),
}


def refuse_repeats(entry: Mapping[str, Any]) -> None:
    for key, value in entry.items():
        within = repeated(value) if key in (*_CHECKED, "environment", "oauth") else []
        if key in repeated(entry) or within:
            raise MCPConfigError(f"{'.'.join([key, *within[:1]])!r} is given twice. Keep one.")


def read_entry(name: str, entry: Mapping[str, Any], variables: Variables, *, args_see_env: bool) -> dict[str, Any]:
    """Our own keys, with variables filled in. Other hosts' keys are passed over, but a near miss is an error."""
    if entry.get("lock"):
        raise MCPConfigError("lock covers all the servers. Move it to the top of the file.")
    server: dict[str, Any] = {}
    for key, value in entry.items():
        if key in _REMEDIES and value:
            alert("{key} of server {server!r} is ignored. {remedy}", key=key, server=name, remedy=_REMEDIES[key])
        elif key not in (*_CHECKED, *_NOT_MISSPELT):
            refuse_misspelt(key, _CHECKED)
        elif key in _PASSED_ON and value is not None and server.setdefault(_ALIASES.get(key, key), value) != value:
            raise MCPConfigError(f"{key!r} is given twice. Keep one.")
    from_file = variables.load(server.pop("envFile")) if "envFile" in server else {}
    if isinstance(env := variables.expand(server.pop("env", {}), "env"), dict):
        env = env if "url" in server else from_file | env
        variables.values.update({key: str(value) for key, value in env.items() if args_see_env and value is not None})
    for key, value in server.items():
        if key in ("command", "args", "url", "headers"):
            server[key] = variables.expand(value, key)
        elif key in ("cwd", "directory_path", "verify"):
            server[key] = variables.path(value, key)
        else:
            server[key] = expand_pins(value, variables) if key == "tailor" else plain(value)
    if server.get("transport") in ("local", "remote"):
        del server["transport"]
    return server | {"env": env}


def expand_pins(given: object, variables: Variables) -> Any:
    """Plain JSON values, with variables filled in within pins. ``read_options`` checks the rest."""
    tailor = plain(given)
    for pattern, changes in section(tailor).items():
        if "pin" in section(changes):
            changes["pin"] = variables.expand(changes["pin"], f"tailor.{pattern}.pin")
    return tailor


def read_restrictions(server: str, entry: Mapping[str, Any]) -> Iterator[Restriction]:
    """Every host's keys hold in every file, so that an entry that is copied to another file loses none."""
    tools = entry.get("tools")
    # Codex keeps each tool's settings under "tools", and catalogs keep definitions there. Neither is an allow-list.
    describes = isinstance(tools, dict) or (isinstance(tools, list) and {type(t) is str for t in tools} == {False})
    for key in _ALLOWING if describes else (*_ALLOWING, "tools"):
        if (allowed := names(entry, key)) == []:
            alert("Server {server!r} has no tools, since its {key} is empty", server=server, key=key)
        if allowed is not None and key == "includeTools":  # Gemini knows no "*" here, and takes "name(arguments)".
            yield only(key, (name.partition("(")[0] for name in allowed))
        elif allowed is not None and "*" not in allowed:
            yield only(key, allowed)
    yield from (never(key, denied) for key in _DENYING if (denied := names(entry, key)))
    if off := [name for name, each in section(tools).items() if each is False or section(each).get("enabled") is False]:
        yield never("tools", off)
