"""What a config file or a static tool filter says of a server's tools: allow each, deny it, or ask a person."""

import glob
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from .views import matches

Permission = Literal["allow", "ask", "ask_for_writes", "deny"]


@dataclass(frozen=True)
class Restriction:
    """One list of rules. Each rule has globs and a permission, and the last rule that matches a tool decides.

    A list that serves a whole file names a tool together with its server, as in ``mcp__notes__search``. ``stems``
    then holds what comes before the tool's own name.
    """

    key: str  # Where the list stands, for messages.
    rules: tuple[tuple[tuple[str, ...], Permission], ...]
    stems: tuple[str, ...] = ()

    def permission(self, tool: str, prefix: str) -> Permission:
        return next((given for globs, given in reversed(self.rules) if self._fits(globs, tool, prefix)), "allow")

    def unmatched(self, tools: Collection[str], prefix: str) -> Iterator[str]:
        """The globs that are meant for this server and match none of its tools."""
        for pattern in (pattern for globs, _ in self.rules for pattern in globs):
            is_meant = not self.stems or pattern.startswith(tuple(filter(None, self.stems)))
            if is_meant and not any(self._fits((pattern,), tool, prefix) for tool in tools):
                yield pattern

    def _fits(self, globs: tuple[str, ...], tool: str, prefix: str) -> bool:
        if not self.stems:
            return matches(globs, (tool, prefix + tool))
        own = tuple(each.removeprefix(stem) for stem in self.stems for each in globs if each.startswith(stem))
        return matches(own, (tool,)) or matches(globs, [as_hosts_spell(stem + tool) for stem in self.stems])


def only(key: str, names: Iterable[str]) -> Restriction:
    """The names are no globs, since that would allow more than the host does."""
    return Restriction(key, ((("*",), "deny"), (tuple(map(glob.escape, names)), "allow")))


def never(key: str, globs: Iterable[str]) -> Restriction:
    return Restriction(key, ((tuple(globs), "deny"),))


def as_hosts_spell(name: str) -> str:
    """Hosts replace the characters that a model's API refuses in a name."""
    return re.sub(r"[^a-zA-Z0-9_-]", "_", name)
