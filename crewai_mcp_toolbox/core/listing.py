"""Builds the catalog of a fleet's tools, with prefixes, filters and the lock file, and keeps it up to date."""

from collections.abc import Iterable

from ..helpers.log import alert, log
from ..helpers.text import suggest
from ..helpers.threads import in_thread
from ..runtime.tasks import Tasks
from ..schema import Schema
from ..settings.lock_file import Lock, Recorder
from ..supervision import Server
from ..values.events import LockMismatch, ToolsChanged
from ..values.results import ToolSpec
from .catalog import Catalog, ServerInfo, Tool, clash
from .source import log_new_problems

_MOST_REMEMBERED = 1000  # names of tools that have gone


class Listing:
    """Keeps the catalog. It lives on the worker's loop, and other threads only read ``catalog``."""

    def __init__(self, lock: Lock | None) -> None:
        self.catalog = Catalog()
        self.guard = None if lock is None else Guard(lock)
        self._offered: dict[Server, Catalog] = {}  # all of each server's tools, before any filter
        self._reviews = Tasks()

    async def begin(self, servers: Iterable[Server]) -> None:
        self.catalog = self._built(servers)
        await _review(list(self.catalog.tools.values()), self._offered)

    def update(self, servers: Iterable[Server], changed: Server) -> None:
        before = self.catalog
        self.catalog = self._built(servers)
        log_new_problems(self.catalog, before)
        old, new = before.tools, self.catalog.tools
        added, removed = tuple(name for name in new if name not in old), tuple(name for name in old if name not in new)
        altered = tuple(name for name in new if name in old and new[name] is not old[name])
        if added or removed or altered:
            changed.emit(ToolsChanged(server=changed.name, added=added, removed=removed, changed=altered))
        is_first = changed in self._offered and not before.servers.get(changed.name, ServerInfo()).listed
        fresh = [new[name] for name in (*added, *altered)]
        self._reviews.start(_review(fresh, {changed: self._offered[changed]} if is_first else {}))

    def record(self) -> Lock:
        """Raises the error of a server that is down, since a lock without it would withhold all its tools."""
        lock = {}
        for server, offered in self._offered.items():
            if server.tools is None:
                raise server.replicas[0].unavailable()
            tools = [tool.listed for tool in _allowed(server, offered)]
            recorder = Recorder(server.spec, server.redact)
            lock[server.name] = recorder.server(tools, server.capabilities, server.instructions)
        return lock

    def forget(self, server: Server) -> None:
        if self.guard is not None:
            self.guard.forget(server)

    def _built(self, servers: Iterable[Server]) -> Catalog:
        before, tools, clashes, infos = self.catalog, dict[str, Tool](), [], {}
        vanished = {name: (tool.spec.server, "is no longer offered") for name, tool in before.tools.items()}
        absent = dict(list({**before.absent, **vanished}.items())[-_MOST_REMEMBERED - len(vanished) :])
        self._offered = {server: _offered(server, self._offered.get(server, Catalog())) for server in servers}
        for server, offered in self._offered.items():
            allowed = _allowed(server, offered)
            changes = {} if self.guard is None else self.guard.changes(server, [tool.listed for tool in allowed])
            instructions = "" if None in changes else server.instructions
            if server.spec.config.mask_secrets:  # they are meant for a model's prompt
                instructions = server.redact.within(instructions)
            infos[server.name] = ServerInfo(server.tools is not None, frozenset(server.capabilities), instructions)
            for name, tool in offered.tools.items():
                if why := _why_withheld(server, tool, tool in allowed, changes.get(tool.listed.name)):
                    absent[name] = (server.name, why)
                    continue
                if name in tools:
                    clashes.append(clash(name, tools[name], tool))
                    if name not in before.tools or before.tools[name].server is not server:
                        continue  # a name stays with its holder, so that no call changes its target
                tools[name] = tool
        return Catalog(tools, infos, {name: why for name, why in absent.items() if name not in tools}, tuple(clashes))


class Guard:
    """Holds servers to a lock file, and says once what it withholds."""

    def __init__(self, lock: Lock) -> None:
        self._lock = lock
        self._recorders: dict[Server, Recorder] = {}
        # What each server offered last and how that differed: its tools by name, and its instructions under None.
        self._verdicts: dict[Server, dict[str | None, tuple[object, str | None]]] = {}

    def change(self, server: Server, tool: ToolSpec) -> str | None:
        """How the tool differs from the lock file, in words."""
        return self._recorder(server).tool_change(tool, self._lock.get(server.name))

    def changes(self, server: Server, tools: list[ToolSpec]) -> dict[str | None, str]:
        """Each difference from the lock, by tool or under ``None`` for the instructions. New ones are announced."""
        if server.tools is None:
            return {}
        before, verdicts = self._verdicts.get(server, {}), {}
        offers: dict[str | None, ToolSpec | str] = {None: server.instructions, **{tool.name: tool for tool in tools}}
        for name, offer in offers.items():
            known = before.get(name)  # a server keeps the same spec for as long as the definition is the same
            is_same = known is not None and (known[0] == offer if name is None else known[0] is offer)
            verdicts[name] = known if known and is_same else (offer, self._judge(server, offer))
        self._verdicts[server] = verdicts
        return {name: change for name, (_, change) in verdicts.items() if change}

    def forget(self, server: Server) -> None:
        self._recorders.pop(server, None)
        self._verdicts.pop(server, None)

    def _recorder(self, server: Server) -> Recorder:
        if server not in self._recorders:
            self._recorders[server] = Recorder(server.spec, server.redact)
        return self._recorders[server]

    def _judge(self, server: Server, offer: ToolSpec | str) -> str | None:
        if isinstance(offer, str):
            change = self._recorder(server).instructions_change(offer, self._lock.get(server.name))
            tool, subject = None, f"Server {server.name!r}"
        else:
            change, tool = self.change(server, offer), server.spec.prefix + offer.name
            subject = f"Tool {tool!r} of server {server.name!r}"
        if change is not None:
            reason = f"{subject} {change}"
            words = "{reason} since the lock file was written. That is withheld: see `crewai-mcp lock --check`"
            alert(words, reason=reason, server=server.name)
            server.emit(LockMismatch(server=server.name, tool=tool, reason=reason))
        return change


def _offered(server: Server, before: Catalog) -> Catalog:
    """A tool whose definition has not changed stays the same object."""
    tools = {}
    for listed in server.tools or ():
        old = before.tools.get(name := server.spec.prefix + listed.name)
        tools[name] = old if old and old.listed is listed else Tool(listed, server)
    return before if list(tools.values()) == list(before.tools.values()) else Catalog(tools)


def _allowed(server: Server, offered: Catalog) -> dict[Tool, None]:
    """The tools that pass the server's filters, in order."""
    spec = server.spec
    included = None if spec.include is None else offered.matching_any(spec.include)
    excluded = offered.matching_any(spec.exclude)
    return {
        tool: None
        for tool in offered.tools.values()
        if (tool.is_read_only or not spec.read_only)
        and (included is None or tool in included)
        and tool not in excluded
        and spec.permission(tool.listed) != "deny"
    }


def _why_withheld(server: Server, tool: Tool, is_allowed: bool, change: str | None) -> str | None:
    if not is_allowed:
        return "is left out by include, exclude or read_only, or by its config file"
    if server.spec.approve is None and server.spec.permission(tool.listed) == "ask":
        return "is withheld, since its config file says to ask before each call. Pass approve= to be asked"
    return change and f"{change} since the lock file was written, so it is withheld"


async def _review(tools: list[Tool], offered: dict[Server, Catalog]) -> None:
    """Warn of what is odd. It runs off the loop, since it reads every schema."""

    def review(listed: dict[Server, Catalog]) -> None:
        for tool in tools:
            # The schema is not kept, since most of a large server's tools are never called.
            if problems := Schema(tool.spec.input_schema).problems[:5]:
                where = {"server": tool.spec.server, "tool": tool.listed.name}
                log.warning("Ignoring part of a tool's schema", **where, problems=problems)
        _warn_of_filters(listed)

    if tools or offered:
        await in_thread(review, {server: each for server, each in offered.items() if server.tools is not None})


def _warn_of_filters(offered: dict[Server, Catalog]) -> None:
    """A pattern that several servers share need match on only one of them."""
    users: dict[tuple[str, str], list[Catalog]] = {}
    for server, catalog in offered.items():
        spec, tools = server.spec, catalog.tools.values()
        for kind, patterns in (("include", spec.include or ()), ("exclude", spec.exclude)):
            for pattern in patterns:
                users.setdefault((kind, pattern), []).append(catalog)
        spec.warn_of_unmatched([tool.listed for tool in tools])
        if spec.read_only and tools and not any(tool.is_read_only for tool in tools):
            words = "read_only leaves server {server!r} with no tools, as none has readOnlyHint. Use include instead"
            alert(words, server=server.name)
    for (kind, pattern), catalogs in users.items():
        if not any(catalog.matching(pattern) for catalog in catalogs):
            hint = suggest(pattern, [name for catalog in catalogs for name in catalog.tools][:200])
            alert("The {kind} pattern {pattern!r} matches no tool. {hint}", kind=kind, pattern=pattern, hint=hint)
