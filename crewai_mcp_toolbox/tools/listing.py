"""Builds the catalog of a fleet's tools, with prefixes and filters, and keeps it in step with the servers."""

from collections.abc import Iterable, Iterator

from ..helpers.log import alert, log
from ..helpers.threads import in_thread
from ..runtime.tasks import Tasks
from ..settings import ServerSpec
from ..settings.lock_file import Lock, Recorder
from ..settings.views import matches
from ..supervision import Server
from ..values.events import ToolsChanged
from ..values.results import ToolSpec
from .catalog import Catalog, ServerInfo, clash
from .guard import Guard
from .source import log_new_problems
from .tool import Tool

_MOST_REMEMBERED = 1000  # names of tools that have gone


class Listing:
    """It lives on the worker's loop. Other threads only read ``catalog``."""

    def __init__(self, lock: Lock | None) -> None:
        self.catalog = Catalog()
        self.guard = None if lock is None else Guard(lock)
        self._reviews = Tasks()

    async def begin(self, servers: Iterable[Server]) -> None:
        servers = list(servers)
        self.catalog = _built(servers, self.catalog, self.guard)
        await _review(list(self.catalog.tools.values()), servers)

    def update(self, servers: Iterable[Server], changed: Server) -> None:
        before = self.catalog
        self.catalog = _built(servers, before, self.guard)
        log_new_problems(self.catalog, before)
        old, new = before.tools, self.catalog.tools
        added, removed = tuple(name for name in new if name not in old), tuple(name for name in old if name not in new)
        altered = tuple(name for name in new if name in old and new[name] is not old[name])
        if added or removed or altered:
            changed.emit(ToolsChanged(server=changed.name, added=added, removed=removed, changed=altered))
        first_time = not before.servers.get(changed.name, ServerInfo()).listed
        self._reviews.start(_review([new[name] for name in (*added, *altered)], [changed] if first_time else []))

    def record(self, servers: Iterable[Server]) -> Lock:
        """Of the tools that pass the filters."""
        return {
            each.name: Recorder(each.spec, each.redact).server(
                [tool for tool in each.tools or () if _allowed(each.spec, tool)], each.capabilities, each.instructions
            )
            for each in servers
        }

    def forget(self, server: Server) -> None:
        if self.guard is not None:
            self.guard.forget(server)


def _built(servers: Iterable[Server], before: Catalog, guard: Guard | None) -> Catalog:
    tools: dict[str, Tool] = {}
    vanished = {name: (tool.spec.server, "is no longer offered") for name, tool in before.tools.items()}
    absent = dict(list({**before.absent, **vanished}.items())[-_MOST_REMEMBERED - len(vanished) :])
    clashes, infos = [], {}
    for server in servers:
        allowed = {tool.name: tool for tool in server.tools or () if _allowed(server.spec, tool)}
        withheld = {} if guard is None else guard.withheld(server, list(allowed.values()))
        instructions = "" if None in withheld else server.instructions
        infos[server.name] = ServerInfo(server.tools is not None, frozenset(server.capabilities), instructions)
        for listed in server.tools or ():
            name = server.spec.prefix + listed.name
            if listed.name not in allowed:
                absent[name] = (server.name, "is left out by include, exclude or read_only, or by its config file")
                continue
            if change := withheld.get(listed.name):
                absent[name] = (server.name, f"{change} since the lock file was written, so it is withheld")
                continue
            old = before.tools.get(name)
            tool = old if old and old.listed == listed else Tool(listed, server.spec.prefix)
            if name in tools:
                clashes.append(clash(name, tools[name], tool))
                if old is None or old.spec.server != server.name:
                    continue  # a name stays with its holder, so that no call changes its target
            tools[name] = tool
    return Catalog(tools, infos, {name: why for name, why in absent.items() if name not in tools}, tuple(clashes))


def _allowed(server: ServerSpec, tool: ToolSpec) -> bool:
    names = (tool.name, server.prefix + tool.name)
    return (
        (not server.read_only or tool.annotations.get("readOnlyHint") is True)
        and (server.include is None or matches(server.include, names))
        and not matches(server.exclude, names)
        and server.permission(tool) in (("allow", "ask") if server.approve else ("allow",))
    )


async def _review(tools: list[Tool], servers: list[Server]) -> None:
    """Warn of what is odd. Off the loop, since it reads every schema."""

    def review(listings: list[tuple[ServerSpec, list[ToolSpec]]]) -> None:
        for tool in tools:
            tool.warn_of_schema_problems()
        _warn_of_filters(listings)

    if tools or servers:
        await in_thread(review, [(server.spec, server.tools) for server in servers if server.tools is not None])


def _warn_of_filters(listings: list[tuple[ServerSpec, list[ToolSpec]]]) -> None:
    """A pattern that several servers share need match on only one of them."""
    users: dict[tuple[str, str], list[tuple[str, str]]] = {}
    for server, tools in listings:
        server.warn_of_unmatched(tools)
        for key in _patterns(server):
            users.setdefault(key, []).extend((server.prefix + tool.name, tool.name) for tool in tools)
        if server.read_only and tools and not any(tool.annotations.get("readOnlyHint") is True for tool in tools):
            alert(
                "read_only leaves server {server!r} with no tools, as none has readOnlyHint. Use include instead",
                server=server.name,
            )
    for (kind, pattern), names in users.items():
        if not any(matches([pattern], pair) for pair in names):
            real = [name for name, _ in names[:200]]
            log.warning("The {kind} pattern {pattern!r} matches no tool", kind=kind, pattern=pattern, tools=real)


def _patterns(server: ServerSpec) -> Iterator[tuple[str, str]]:
    yield from (("include", pattern) for pattern in server.include or ())
    yield from (("exclude", pattern) for pattern in server.exclude)
