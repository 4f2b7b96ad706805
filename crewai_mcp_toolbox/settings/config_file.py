"""Turns any host's config file into a ``Setup``."""

import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..exceptions import MCPConfigError
from ..helpers.text import suggest
from .documents import errors_in, parse_document, read_text, section
from .hosts.base import is_entry, is_remote
from .hosts.dialects import host_of
from .hosts.entry import expand_pins
from .hosts.variables import Answers, Inputs
from .options import read_options
from .spec import Setup
from .targets import as_path
from .views import Rule, read_tailor

_LAUNCHING = """
    args env environment env_vars cwd directory_path type transport url serverUrl httpUrl headers http_headers verify
    oauth bearer_token_env_var environment_id sandboxEnabled replicas
""".split()  # noqa: SIM905


def read_file(path: str | os.PathLike[str], options: Mapping[str, Any], inputs: Inputs = None) -> Setup:
    """All of a file's servers, with ``options`` as their defaults.

    Raises:
        MCPConfigError: With the file, and the server and key or the line.
    """
    file = ConfigFile(path, inputs)
    return file.setup({**options, "lock": file.lock} if options.get("lock") is None else options)


class ConfigFile:
    """A parsed file. An entry is read only when it is wanted, so that its unset variables trouble nobody else."""

    def __init__(self, path: str | os.PathLike[str], inputs: Inputs = None) -> None:
        self.path = Path(as_path("The config file's path", path))
        with errors_in(self.path):
            self.text = read_text(self.path)
            self._host = host_of(self.path, parse_document(self.text, self.path))
            self._answers = Answers(inputs, self._host.inputs())
            if not (entries := self._host.entries()):
                raise MCPConfigError("the file has no servers. Add one under mcpServers, or name another file.")
            permitted = self._host.permitted(entries)
            self.entries = {name: entries[name] for name in permitted if self._enabled(name, entries[name])}
            if not self.entries:
                raise MCPConfigError("no server is enabled. Add one, or take away what disables or excludes one.")
            self._host.warn_of_unknown_servers(entries)
            self.lock = self._lock()

    def prefixes(self) -> dict[str, str]:
        """Each enabled server's name, and what its tools' names begin with where code gives no ``prefix``."""
        prefixes = {}
        for name, entry in self.entries.items():
            own = entry.get("prefix")
            prefix = own if isinstance(own, str) else name if len(self.entries) > 1 else ""
            prefixes[name] = prefix and prefix.removesuffix("_") + "_"
        return prefixes

    def known(self, names: Collection[str]) -> Collection[str]:
        """The names, if each is an enabled server's."""
        with errors_in(self.path):
            for name in names:
                if name not in self.entries:
                    raise MCPConfigError(f"no enabled server is named {name!r}. {suggest(name, self.entries)}")
        return names

    def remotes(self) -> list[str]:
        """The servers that have a URL."""
        return [name for name, entry in self.entries.items() if is_remote(entry)]

    def may_have(self, tool: str) -> list[str]:
        """The servers that a tool of this name could belong to, by their prefixes and by what ``tailor`` renames."""
        prefixes = self.prefixes()

        def by_prefix(name: str) -> list[str]:
            return [server for server, prefix in prefixes.items() if name.startswith(prefix)]

        def renamed(holder: Mapping[str, Any]) -> list[str]:
            return [old for old, changes in section(holder, "tailor").items() if section(changes).get("name") == tool]

        found = by_prefix(tool) + [name for name, entry in self.entries.items() if renamed(entry)]
        found += [server for pattern in renamed(self._host.document) for server in by_prefix(pattern) or prefixes]
        return list(dict.fromkeys(found))

    def setup(self, options: Mapping[str, Any], only: Collection[str] | None = None) -> Setup:
        """The servers, or ``only`` some. Their tools have the same names either way."""
        with errors_in(self.path):
            if "servers" in options:
                raise MCPConfigError("servers cannot be given beside a file; the file names them.")
            servers, prefixes = {}, self.prefixes()
            for name in (name for name in self.entries if only is None or name in only):
                with errors_in(f"Server {name!r}", name):
                    servers[name] = self._host.server(name, self.entries[name], self._answers, options)
                if options.get("prefix") is None:
                    servers[name].setdefault("prefix", prefixes[name])
            cwd = options.get("cwd") or self._host.project
            setup = read_options(None, None, {**options, "cwd": cwd, "servers": servers})
            return replace(setup, tailor=(*self._rules(), *setup.tailor))

    def replace_servers(self, command: str) -> None:
        """Keep only the entries' rules on tools, so that a test needs none of the servers' paths and keys."""
        for name, entry in self.entries.items():
            unused = _LAUNCHING if "$" in str(entry.get("tailor")) else [*_LAUNCHING, "envFile"]  # A pin may use it.
            kept = {key: value for key, value in entry.items() if key not in unused}
            self.entries[name] = kept | {"command": command, "sandbox": False}

    def _lock(self) -> str | None:
        """The path of the lock file that the file names."""
        given = self._host.document.get("lock")
        if given is None or is_entry(given):
            return None
        if not isinstance(given, str):
            raise MCPConfigError('lock must be the path of a lock file, such as "mcp.lock.json".')
        return str(self._host.variables("", self._answers).path(given, "lock"))

    def _rules(self) -> tuple[Rule, ...]:
        """The file's ``tailor`` for all servers."""
        given = self._host.document.get("tailor")
        return () if is_entry(given) else read_tailor(expand_pins(given, self._host.variables("", self._answers)))

    def _enabled(self, name: str, entry: object) -> bool:
        with errors_in(f"Server {name!r}", name):
            if not isinstance(entry, dict):
                raise MCPConfigError('it should be an object, such as {"command": "npx", "args": [...]}.')
            return self._host.enabled(name, entry)
