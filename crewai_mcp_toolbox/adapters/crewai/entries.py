"""The entries of an ``MCPAgent``'s ``mcps``: how they are read, shared among agents, and stored in checkpoints.

CrewAI restores every agent as a plain ``Agent``, which refuses most of our entries, and it would store an entry's keys.
So such an entry is kept as a name that a plain agent accepts, and that leads back to the entry of an ``MCPAgent`` in
the process that resumes.
"""

import hashlib
import os
import re
import threading
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from crewai.mcp.config import MCPServerHTTP, MCPServerStdio
from crewai.mcp.filters import ToolFilterContext, create_static_tool_filter
from pydantic import ValidationError

from ...client import MCPClient, client_of
from ...exceptions import MCPConfigError
from ...helpers.redaction import argument_secrets, url_secrets
from ...settings import Program, Setup, read_file, read_options
from ...settings.crewai_servers import ToolFilter, is_crewai_server, unfolded
from ...settings.targets import is_url
from ...view import MCPView
from .checkpoints import credentials
from .factory import MCPToolFactory
from .tool import MCPTool

_HOSTED = re.compile(r"(crewai-amp:)?[A-Za-z0-9][\w-]*(#[\w-]+)?")
_FILE_TYPES = (".json", ".jsonc", ".toml")
_NO_EFFECT = ("cache_tools_list", "streamable")  # the list is always kept, and the transport is found out
_PREFIX = "crewai-mcp-toolbox-"
_FORMAT = "-v2-"  # a digest of credentials follows it; references of format 1 end before it

_shared: weakref.WeakSet[MCPClient] = weakref.WeakSet()  # a client stops its servers once nothing holds it
_recent: deque[MCPClient] = deque(maxlen=8)  # kept for the next agent, since a service may make one for each request
_references: "weakref.WeakValueDictionary[int, Reference]" = weakref.WeakValueDictionary()
_lock = threading.Lock()


@dataclass(frozen=True)
class Entry:
    """One entry that we serve. ``given`` is the toolset or list of tools, if it was one."""

    view: MCPView
    tool_filter: ToolFilter | None = None  # the agent's own, so that agents that differ only in it share a server
    given: Any = None

    def key(self) -> object:
        """Equal for entries that give the same tools."""
        return self.view.__gateway__(), self.tool_filter and (self.tool_filter.lists() or self.tool_filter.judge)

    def tools(self, agent: object) -> list[MCPTool]:
        """As they are now. The servers must be up."""
        if self.given is not None:
            return list(self.given if isinstance(self.given, list) else self.given.tools)
        also = None
        if self.tool_filter is not None:
            context = ToolFilterContext(agent=agent, server_name=self.tool_filter.server)
            also = partial(self.tool_filter.passes, context=context)
        return MCPToolFactory(self.view, also=also).changed_tools() or []


class Reference(str):
    """Stands for an entry. Its text holds no secret, and is the same in each run of a program."""

    entry: Entry

    def __deepcopy__(self, memo: object) -> "Reference":
        return self  # a copy of an agent shares its servers


def stored_form(given: Any, owner: object) -> Any:
    """CrewAI's own form, where that says it all and holds no secret; otherwise a reference. Raises MCPConfigError."""
    if _is_hosted(given):  # which a reference looks like
        return given
    entry = _read_entry(given)
    gateway = entry.view.__gateway__()
    if entry.tool_filter is None and not _has_credentials(gateway.setup) and (native := _native(given)) is not None:
        return native
    servers = [spec.fingerprint() for spec in gateway.setup.servers]
    name = _PREFIX + hashlib.sha256(repr([owner, servers]).encode()).hexdigest()[:16]
    reference = Reference(name + _FORMAT + credentials(gateway, None, name))
    reference.entry, _references[id(reference)] = entry, reference
    return reference


def is_reference(stored: object) -> bool:
    return isinstance(stored, str) and stored.startswith(_PREFIX) and _is_hosted(stored)


def entry_of(stored: Any) -> Entry | None:
    """``None`` for one that is CrewAI's to serve. Raises MCPConfigError."""
    if isinstance(stored, Reference):
        return stored.entry
    if not is_reference(stored):
        return None if _is_hosted(stored) else _read_entry(stored)
    live = [each for weak in _references.valuerefs() if (each := weak()) is not None]
    found = [each.entry for each in live if stored in (each, each.partition(_FORMAT)[0])]
    if not found or any(entry.key() != found[0].key() for entry in found):
        remedy = "Build that agent before you resume, with the same credentials. If keys can change, add a name."
        remedy = "Several agents match it: give each its own role." if found else remedy
        raise MCPConfigError(f"An MCPAgent was restored from a checkpoint, which does not hold its servers. {remedy}")
    return found[0]


def close_shared() -> None:
    """Stop and forget the shared servers."""
    _recent.clear()
    while _shared:
        _shared.pop().close()


def _is_hosted(given: object) -> bool:
    """Whether it names a server of CrewAI's catalog. A single word does, even if a program has that name."""
    return isinstance(given, str) and _HOSTED.fullmatch(given) is not None


def _read_entry(given: Any) -> Entry:
    """It starts nothing. Raises MCPConfigError."""
    if isinstance(given, MCPView):
        return Entry(given)
    if isinstance(view := getattr(given, "client", None), MCPView):
        return Entry(view, given=given)
    if _is_config_file(given):
        return Entry(_client(read_file(given, {})))
    options = _options(given)
    judge = options.pop("tool_filter", None)
    setup = read_options(None, None, options)
    if judge is not None and len(setup.servers) > 1:
        raise MCPConfigError("tool_filter cannot be given beside servers. Put it in the entry of a server.")
    server = setup.servers[0]
    return Entry(_client(setup), None if judge is None else ToolFilter(judge, server.name, server.prefix))


def _is_config_file(given: object) -> bool:
    if not isinstance(given, str | os.PathLike) or is_url(given) or not str(given).lower().endswith(_FILE_TYPES):
        return False
    # A command can end in the name of a file too.
    return isinstance(given, os.PathLike) or len(given.split()) == 1 or os.path.isfile(os.path.expanduser(given))


def _options(given: object) -> dict[str, Any]:
    if isinstance(given, Mapping):
        options = {key: value for key, value in given.items() if key not in _NO_EFFECT and value is not None}
        if isinstance(lists := options.get("tool_filter"), Mapping):
            options["tool_filter"] = _static_filter(lists)
        return unfolded(options)
    if isinstance(given, str) and is_url(given):
        url, _, tool = given.partition("#")
        return {"url": url, "tool_filter": create_static_tool_filter([tool]) if tool else None}
    if isinstance(given, str | os.PathLike) or is_crewai_server(given):
        return unfolded({"command": given})
    raise MCPConfigError(
        "An entry is a command, a URL, the path of a config file, a dict, one of CrewAI's MCPServer objects "
        f"or a toolset; got {type(given).__name__}."
    )


def _static_filter(given: Mapping[str, Any]) -> Callable[..., bool]:
    """As a JSON project writes one. CrewAI's loader reads that form, but not in YAML."""
    lists = {key: value for key, value in given.items() if (key, value) != ("type", "static")}
    known = lists.keys() <= {"allowed_tool_names", "blocked_tool_names"}
    if not known or not all(isinstance(names, list | None) for names in lists.values()):
        raise MCPConfigError("A tool_filter is a function, or has the lists allowed_tool_names and blocked_tool_names.")
    return create_static_tool_filter(**lists)


def _client(setup: Setup) -> MCPClient:
    def described(by: Setup) -> object:
        return by.servers, by.tailor, by.middleware, by.lock, by.lazy, by.is_named

    with _lock:
        equal = (each for each in _shared if described(each.__gateway__().setup) == described(setup))
        _shared.add(client := next(equal, None) or client_of(setup))
        if client in _recent:
            _recent.remove(client)
        _recent.append(client)
        return client


def _has_credentials(setup: Setup) -> bool:
    return any(
        (target.env or argument_secrets(target.args))
        if isinstance(target := spec.target, Program)
        else (target.headers or target.auth or url_secrets(target.url))
        for spec in setup.servers
    )


def _native(given: Any) -> Any:
    if is_crewai_server(given) or (isinstance(given, str) and given.startswith("https://")):
        return given
    for cls in (MCPServerStdio, MCPServerHTTP) if isinstance(given, Mapping) else ():
        if given.keys() <= cls.model_fields.keys():
            with suppress(ValidationError):
                return cls(**given)
    return None
