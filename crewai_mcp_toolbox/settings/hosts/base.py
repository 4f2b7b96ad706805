"""The common format, which Claude Desktop began. Each host's reader says how its own differs."""

import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

from ...exceptions import MCPConfigError
from ...helpers.log import alert
from ..documents import names, nearest, refuse_misspelt, repeated, seconds, section, switch
from ..restrictions import Restriction, as_hosts_spell
from ..sandbox import Sandbox
from ..targets import is_url
from .entry import read_entry, read_restrictions, refuse_repeats
from .oauth import read_oauth
from .sandboxes import asked_for, narrowed
from .variables import BRACED, Answers, Variables

Entry = dict[str, Any]

_ROOTS = ("mcpServers", "servers", "mcp_servers")
_SETTINGS = ("mcp", "context_servers", "tailor", "tools", "permission", "permissions", "lock", "sandbox")
_URLS = ("url", "serverUrl", "httpUrl")
_TARGETS = ("command", "directory_path", *_URLS)
_NAMES_A_SERVER = re.compile(r"mcp[_:]|[^(]*(/|__|_\*$)")


class Host:
    """One file of one host."""

    folders: ClassVar[tuple[str, ...]] = ()  # Where in a project the host keeps its file.
    files: ClassVar[tuple[str, ...]] = ()  # The names that only this host gives the file.
    own_layout: ClassVar[bool] = False  # If set, a file in its folder is the host's only if it recognises it too.
    syntax: ClassVar = BRACED
    timeout_per_second: ClassVar[int | None] = None  # None where the unit of "timeout" is not known.
    least_timeout: ClassVar[float] = 0  # A shorter timeout, in seconds, is ignored.
    args_see_env: ClassVar[bool] = False  # Whether an entry's other keys can use the variables in its own "env".
    env_beside_url: ClassVar[bool] = False  # Whether a remote entry may have "env".

    def __init__(self, file: Path, document: dict[str, Any]) -> None:
        _refuse_twice(document, _SETTINGS)
        self.file = file
        self.document = document
        self.project = self.project_of(file) or _project_above(file.parent)

    @classmethod
    def project_of(cls, file: Path) -> Path | None:
        """The project, if the file lies in this host's folder there."""
        folders = [Path(folder).parts for folder in cls.folders]
        return next((file.parents[len(each)] for each in folders if file.parent.parts[-len(each) :] == each), None)

    @classmethod
    def recognises(cls, file: Path, document: dict[str, Any]) -> bool:
        """Whether the content is this host's."""
        return False

    def entries(self) -> dict[str, Any]:
        """Every server in the file, by name."""
        document = self._settings()
        _refuse_twice(document, _ROOTS)
        for key in (key for key, value in document.items() if not is_entry(value) and key not in _SETTINGS):
            refuse_misspelt(key, ("sandbox",))  # Otherwise the servers would run unconfined.
        groups = [document[root] for root in _ROOTS if root in document and not is_entry(document[root])]
        return merged(groups) if groups else _at_the_top(document)

    def enabled(self, name: str, entry: Entry) -> bool:
        return not switch(entry, "disabled", False) and switch(entry, "enabled", True)

    def permitted(self, servers: Collection[str]) -> list[str]:
        """The servers that Gemini's lists allow. These hold in any file, as no other host uses the keys."""
        kept, lists = list(servers), section(self.document, "mcp")
        for allowed in (names(lists, "allowed"), names(self.document, "allowMCPServers")):
            kept = [name for name in kept if allowed is None or name in allowed]
        for excluded in (*(names(lists, "excluded") or ()), *(names(self.document, "excludeMCPServers") or ())):
            kept = [name for name in kept if name.lower() != excluded.lower()]
            if excluded.lower() not in map(str.lower, servers):
                alert("The file excludes a server {name!r}, but has none of that name", name=excluded)
        return kept

    def translate(self, name: str, entry: Entry) -> Entry:
        """The entry in the common format."""
        return entry

    def limits(self, entry: Entry) -> dict[str, float | None]:
        """The entry's time limits, under the names of ``MCPConfig``."""
        limit = seconds(entry, "timeout", self.timeout_per_second) if self.timeout_per_second else None
        return {"per_call_timeout": limit if limit and limit >= self.least_timeout else None}

    def restrictions(self, name: str, entry: Entry) -> Iterator[Restriction]:
        """This host's own rules on which of the server's tools may run, and which need a person's yes."""
        return iter(())

    def warn_of_unknown_servers(self, servers: Collection[str]) -> None:
        """A rule in which the server's name is misspelt would restrict nothing."""
        found = [each for name in servers for each in self._restrictions(name, {})]
        stems = {stem for each in found for stem in each.stems if stem}
        strict = [globs for each in found if each.stems for globs, given in each.rules if given != "allow"]
        for rule in sorted(set().union(*strict)):
            start = rule.partition("*")[0]
            if _NAMES_A_SERVER.match(rule) and not any(start.startswith(s) or s.startswith(start) for s in stems):
                alert("The rule {rule!r} is for a server that {file} does not have", rule=rule, file=str(self.file))

    def inputs(self) -> object:
        return self._settings().get("inputs")

    def variables(self, server: str, answers: Answers, *, remote: bool = True) -> Variables:
        return Variables(server, self.syntax, self.file.parent, self.project, answers, remote, self.variable)

    def variable(self, expression: str, key: str, variables: Variables) -> str | None:
        """The value of a ``${expression}`` that means something else to this host than in the common format."""
        return None

    def own_env(self, variables: Variables) -> dict[str, str]:
        """The variables that this host gives each of its servers."""
        return {}

    def sandbox(self, entry: Entry, variables: Variables) -> Sandbox | None:
        """What the file confines this command to."""
        settings = self._settings()
        return asked_for(entry, {} if is_entry(settings.get("sandbox")) else settings, variables)

    def server(self, name: str, given: Entry, answers: Answers, shared: Mapping[str, Any]) -> dict[str, Any]:
        """The entry as ``read_options`` takes it. ``shared`` holds the arguments given in code."""
        refuse_repeats(given)
        entry, variables = self.translate(name, dict(given)), self.variables(name, answers, remote=is_remote(given))
        own_env = self.own_env(variables)
        variables.values.update(own_env)
        server = read_entry(name, entry, variables, args_see_env=self.args_see_env)
        if not is_remote(server) and isinstance(server["env"], dict):
            server["env"] = own_env | server["env"]
        limits = {key: limit for key, limit in self.limits(entry).items() if limit}
        if limits and isinstance(own := server.get("config", {}), dict):
            server["config"] = limits | own
        server["restrictions"] = (*read_restrictions(name, entry), *self._restrictions(name, entry))
        if is_remote(server):
            server["auth"] = read_oauth(name, entry, variables, shared.get("auth"))
            if self.env_beside_url and server.pop("env", None):
                alert("Server {server!r} has a URL, so its env is not sent. Put a key in headers", server=name)
            if entry.get("sandbox") and "sandboxEnabled" not in entry:
                raise MCPConfigError("sandbox applies to a command, not to a url. Remove it.")
        else:
            server["sandbox"] = narrowed(self.sandbox(entry, variables), shared.get("sandbox"), name)
        return server

    def _restrictions(self, name: str, entry: Entry) -> list[Restriction]:
        return list(dict.fromkeys([*self.restrictions(name, entry), *permission_lists(self.document, name)]))

    def _settings(self) -> dict[str, Any]:
        within = section(self.document, "mcp")
        return within if "servers" in within else self.document  # VS Code's settings.json


def is_entry(value: object) -> bool:
    return isinstance(value, dict) and any(isinstance(value.get(key), str) for key in _TARGETS)


def is_remote(entry: Entry) -> bool:
    return any(entry.get(key) for key in _URLS) or is_url(entry.get("command"))


def permission_lists(settings: Mapping[str, Any], server: str) -> Iterator[Restriction]:
    """The lists of Claude Code, which Qwen Code has too. In them ``mcp__notes`` stands for the whole server."""
    whole = f"mcp__{as_hosts_spell(server)}"
    for key in ("ask", "deny"):
        listed = [rule.partition("(")[0] for rule in names(section(settings, "permissions"), key) or ()]
        if globs := tuple(f"{whole}__*" if rule == whole else rule for rule in listed):
            yield Restriction(f"permissions.{key}", ((globs, "ask" if key == "ask" else "deny"),), (f"{whole}__",))


def merged(groups: list[Any]) -> dict[str, Any]:
    """The entries of several objects of names and servers, without what is plainly a comment."""
    entries: dict[str, Any] = {}
    for group in groups:
        if not isinstance(group, dict):
            raise MCPConfigError("mcpServers or servers should be an object of names and servers.")
        for name, entry in group.items():
            if name in entries or name in repeated(group):
                raise MCPConfigError(f"Server {name!r} is named twice. Rename or remove one.", server=name)
            if isinstance(entry, dict) or not name.startswith(("//", "$", "_")):
                entries[name] = entry
    return entries


def _project_above(folder: Path) -> Path:
    """Hosts that we do not know also keep their file in a dot-folder of the project, or in a part of one."""
    home = folder.parent if folder.name in ("mcp", "mcpServers", "settings", "agents", "cli-agents") else folder
    return home.parent if home.name.startswith(".") else folder


def _refuse_twice(document: dict[str, Any], keys: Collection[str]) -> None:
    """Otherwise the first would be dropped, with its servers or restrictions."""
    if twice := [key for key in repeated(document) if key in keys]:
        raise MCPConfigError(f"{twice[0]!r} comes twice. Merge the two.")


def _at_the_top(document: dict[str, Any]) -> dict[str, Any]:
    for key, value in document.items():
        if not is_entry(value):
            refuse_misspelt(key, _ROOTS)
    if is_entry(document):
        raise MCPConfigError('the server needs a name: {"mcpServers": {"name": {...}}}.')
    entries = {name: entry for name, entry in merged([document]).items() if isinstance(entry, dict)}
    entries = {name: entry for name, entry in entries.items() if name not in ("tailor", "sandbox") or is_entry(entry)}
    return entries if any(nearest(key, _TARGETS) for entry in entries.values() for key in entry) else {}
