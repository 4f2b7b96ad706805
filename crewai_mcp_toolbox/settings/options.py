"""Turns a constructor's arguments into a ``Setup``, or says what is wrong with them."""

import os
import ssl
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypedDict

from ..exceptions import MCPConfigError
from ..helpers.text import short_repr, suggest
from ..values.events import Elicitation, Event, ToolCall
from ..values.results import ToolResult
from .auth import OAuth
from .config import ConfigKeys, MCPConfig, given_settings
from .crewai_servers import CrewAIServer, ToolFilter, is_crewai_server, unfolded
from .documents import errors_in
from .lock_file import read_lock
from .restrictions import Restriction
from .spec import Callback, Program, Remote, ServerSpec, Setup
from .targets import default_name, flag, is_url, layered, read_program, read_remote
from .views import Tailor, read_middleware, read_patterns, read_tailor

if TYPE_CHECKING:
    import httpx

_Env = Mapping[str, str | None]
_MOST_REPLICAS = 1024


class Options(TypedDict, total=False):
    """The keyword arguments of ``MCPClient`` and ``MCPToolSet``; docs/api.md explains each."""

    directory_path: str | os.PathLike[str] | None
    env: _Env | Callable[[], _Env | Awaitable[_Env]] | None
    cwd: str | os.PathLike[str] | None
    inherit_env: bool
    sandbox: bool | Mapping[str, Any] | None
    url: str | None
    transport: str | None
    headers: Mapping[str, str] | Callable[[], Mapping[str, str] | Awaitable[Mapping[str, str]]] | None
    auth: "httpx.Auth | OAuth | None"
    verify: bool | str | os.PathLike[str] | ssl.SSLContext
    servers: Mapping[str, Mapping[str, Any] | str | CrewAIServer] | None
    name: str | None
    prefix: str | None
    include: Sequence[str] | None
    exclude: Sequence[str] | None
    read_only: bool
    required: bool
    replicas: int
    tailor: Mapping[str, Tailor] | None
    middleware: Sequence[Callable[[ToolCall, Any], ToolResult | Awaitable[ToolResult]]] | None
    approve: Callable[[ToolCall], bool | str | Awaitable[bool | str]] | None
    on_event: Callable[[Event], object] | None
    on_elicit: Callable[[Elicitation], Mapping[str, Any] | Awaitable[Mapping[str, Any] | None] | None] | None
    lock: str | os.PathLike[str] | None
    lazy: bool
    config: MCPConfig | ConfigKeys | None


KEYS = ("command", "args", *Options.__annotations__)
_ENTRY_KEYS = (*(key for key in KEYS if key not in ("servers", "lock", "lazy")), "restrictions", "tool_filter")
_SHARED = ("config", "approve", "on_event", "on_elicit", "read_only")
_TARGETS = ("command", "directory_path", "url")
_FOR_PROGRAMS = ("args", "env", "cwd", "inherit_env", "sandbox")
_FOR_URLS = ("headers", "auth", "verify")


def read_options(command: object, args: object, options: Mapping[str, Any]) -> Setup:
    given = _given({"command": command, "args": args, **options}, KEYS)
    _one_of(given, (*_TARGETS, "servers"))
    config = MCPConfig(**given_settings(given.get("config")))
    # An entry's own tailor and middleware do not replace these. Both apply.
    tailor, middleware = read_tailor(given.pop("tailor", None)), read_middleware(given.pop("middleware", None))
    lock, lazy = read_lock(given["lock"]) if "lock" in given else None, flag(given, "lazy")
    if lazy and lock is None:
        raise MCPConfigError(
            "lazy=True lists the tools from a lock file. Write one with `crewai-mcp lock`; pass lock=."
        )
    # A server that is added later does not inherit what was given for a single one, such as its env or filters.
    defaults = {k: v for k, v in given.items() if k in (_ENTRY_KEYS if "servers" in given else _SHARED)}
    servers = _many(given.pop("servers"), given) if "servers" in given else [_one(given, {}, several=False)]
    on_event = _callback(given, "on_event")
    shared = (config, _callback(given, "approve"), False, on_event, tailor, middleware)
    return Setup(tuple(servers), *shared, lock, lazy, defaults, is_named="name" in given)


def read_entry(name: object, entry: object, setup: Setup) -> ServerSpec:
    """A server to add to a client. It gets a prefix, as one of several does."""
    if not isinstance(name, str):
        raise MCPConfigError(f"A server's name must be a string, not {type(name).__name__}.")
    defaults = setup.defaults or {"config": setup.config, "approve": setup.approve}
    return _many({name: entry}, defaults, several=True)[0]


def _given(options: Mapping[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    for key in options:
        if key not in keys:
            hint = "It belongs in config={...}." if hasattr(MCPConfig, str(key)) else suggest(key, keys)
            raise MCPConfigError(f"Unknown argument {key!r}. {hint}")
    return unfolded({key: value for key, value in options.items() if value is not None})


def _one_of(given: Mapping[str, Any], keys: Sequence[str]) -> None:
    found = [key for key in keys if key in given]
    if len(found) != 1:
        raise MCPConfigError(f"Give exactly one of {', '.join(keys)}; got {' and '.join(found) or 'none'}.")


def _many(entries: object, defaults: Mapping[str, Any], *, several: bool = False) -> list[ServerSpec]:
    if not isinstance(entries, Mapping) or not entries:
        raise MCPConfigError("servers must be a dict of at least one name and its server.")
    if "name" in defaults:
        raise MCPConfigError("name cannot be given beside servers; each entry's key is its name.")
    servers: list[ServerSpec] = []
    for name, entry in entries.items():
        with errors_in(f"Server {name!r}", str(name)):
            if not isinstance(entry, str | Mapping) and not is_crewai_server(entry):
                raise MCPConfigError(f"An entry is a dict, a command or a URL, not {type(entry).__name__}.")
            own = _given(entry if isinstance(entry, Mapping) else {"command": entry}, _ENTRY_KEYS)
            _one_of(own, _TARGETS)
            server = _one({"name": name, **own}, defaults, several=several or len(entries) > 1)
            if any(other.name == server.name for other in servers):
                raise MCPConfigError(f"The name {server.name!r} is taken by another server; rename one.")
        servers.append(server)
    return servers


def _one(own: dict[str, Any], defaults: Mapping[str, Any], *, several: bool) -> ServerSpec:
    if is_url(own.get("command")):
        own["url"] = own.pop("command")
    options = {**defaults, **own}
    if "env" in defaults and "env" in own:
        options["env"] = layered(defaults["env"], own["env"])
    if isinstance(defaults.get("headers"), Mapping) and isinstance(own.get("headers"), Mapping):
        options["headers"] = {**defaults["headers"], **own["headers"]}
    target = _target(own, options)
    name = options.get("name", default_name(target))
    if not isinstance(name, str) or not name.strip():
        raise MCPConfigError("A server's name must be a non-empty string.")
    prefix = options.get("prefix", name if several else "")
    if not isinstance(prefix, str):
        raise MCPConfigError("prefix must be a string; use '' for none.")
    replicas = options.get("replicas", 1)
    if type(replicas) is not int or not 1 <= replicas <= _MOST_REPLICAS:
        raise MCPConfigError(f"replicas must be a whole number, at least 1 and at most {_MOST_REPLICAS}.")
    prefix = prefix if not prefix or prefix.endswith("_") else prefix + "_"
    restrictions, middleware = own.get("restrictions", ()), read_middleware(own.get("middleware"))
    if not isinstance(restrictions, tuple) or not all(isinstance(each, Restriction) for each in restrictions):
        raise MCPConfigError("restrictions come from a config file. In code, use include or exclude.")
    if "tool_filter" in own:
        tool_filter = ToolFilter(own["tool_filter"], name, prefix)
        if lists := tool_filter.lists():
            restrictions += lists
        else:
            middleware = (tool_filter, *middleware)
    return ServerSpec(
        name=name,
        target=target,
        config=MCPConfig(**{**given_settings(defaults.get("config")), **given_settings(own.get("config"))}),
        prefix=prefix,
        include=read_patterns("include", options["include"]) if "include" in options else None,
        exclude=read_patterns("exclude", options.get("exclude")),
        read_only=flag(options, "read_only"),
        required=flag(options, "required", default=True),
        replicas=replicas,
        approve=_callback(options, "approve"),
        on_event=_callback(options, "on_event"),
        on_elicit=_callback(options, "on_elicit"),
        restrictions=restrictions,
        tailor=read_tailor(own.get("tailor"), name),
        middleware=middleware,
    )


def _target(own: Mapping[str, Any], options: Mapping[str, Any]) -> Program | Remote:
    """A key for the other kind of server is an error in the entry itself, and is passed over among the defaults."""
    remote = "url" in own
    for key in _FOR_PROGRAMS if remote else _FOR_URLS:
        if own.get(key):
            kind, other = ("url", "command") if remote else ("command", "url")
            raise MCPConfigError(f"{key} applies to a {other}, not to a {kind}. Remove it.")
    if not remote and own.get("transport", "stdio") != "stdio":
        raise MCPConfigError(f"transport {short_repr(own['transport'])} needs a url; a command always speaks stdio.")
    return read_remote(options) if remote else read_program(options)


def _callback(options: Mapping[str, Any], key: str) -> Callback | None:
    callback: Callback | None = options.get(key)
    if callback is not None and not callable(callback):
        raise MCPConfigError(f"{key} must be a function, not {type(callback).__name__}.")
    return callback
