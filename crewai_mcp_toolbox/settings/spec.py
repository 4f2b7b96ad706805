"""The checked description of a client's servers. Reprs leave out whatever may hold a secret."""

import hashlib
import os
import ssl
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from ..helpers.log import alert
from ..helpers.redaction import Redactor, argument_secrets, safe_url, secrets_in, url_secrets
from ..helpers.text import suggest
from ..values.results import ToolSpec
from .auth import OAuth
from .config import MCPConfig
from .portable import blank_arguments
from .restrictions import Restriction
from .sandbox import Sandbox
from .views import Rule

if TYPE_CHECKING:
    import httpx

Callback = Callable[[Any], Any]


@dataclass(frozen=True)
class Program:
    """A server that we launch and speak to over stdio."""

    executable: str
    args: tuple[str, ...] = field(repr=False)
    env: Mapping[str, str] = field(repr=False)
    cwd: str | None
    inherit_env: bool
    directory: str | None  # It is created at launch.
    env_source: Callable[[], Any] | None = field(default=None, repr=False)  # It gives ``env`` at each launch.
    withheld: tuple[str, ...] = ()  # The variables that ``env`` sets to None.
    sandbox: Sandbox | None = None


@dataclass(frozen=True)
class Remote:
    url: str = field(repr=False)
    transport: str | None
    headers: Mapping[str, str] | Callable[[], Any] = field(repr=False)
    auth: "httpx.Auth | OAuth | None" = field(repr=False)
    verify: bool | str | ssl.SSLContext


@dataclass(frozen=True)
class ServerSpec:
    name: str
    target: Program | Remote
    config: MCPConfig
    prefix: str
    include: tuple[str, ...] | None
    exclude: tuple[str, ...]
    read_only: bool
    required: bool
    replicas: int
    approve: Callback | None = field(repr=False)
    on_event: Callback | None = field(repr=False)
    on_elicit: Callback | None = field(repr=False)
    restrictions: tuple[Restriction, ...] = ()
    tailor: tuple[Rule, ...] = ()
    middleware: tuple[Callable[..., Any], ...] = field(default=(), repr=False)

    def permission(self, tool: ToolSpec) -> Literal["allow", "ask", "deny"]:
        """What the strictest of the restrictions says of a tool, as the server lists it. "ask" needs ``approve``."""
        given = {each.permission(tool.name, self.prefix) for each in self.restrictions}
        if "deny" in given:
            return "deny"
        may_write = tool.annotations.get("readOnlyHint") is not True
        return "ask" if "ask" in given or ("ask_for_writes" in given and may_write) else "allow"

    def warn_of_unmatched(self, tools: Sequence[ToolSpec]) -> None:
        """A misspelt name in a restriction would otherwise leave its tool in use, and nobody would know."""
        names = [tool.name for tool in tools]
        for each in self.restrictions if names else ():
            for rule in each.unmatched(names, self.prefix):
                words = "{rule!r} in {key} matches no tool of server {server!r}. {hint}"
                alert(words, rule=rule, key=each.key, server=self.name, hint=suggest(rule, names))

    def redactor(self) -> Redactor:
        target = self.target
        if isinstance(target, Program):
            # Without inherit_env a server still gets the proxies' addresses, which may hold a password.
            inherited = {name: value for name, value in os.environ.items() if target.inherit_env or "://" in value}
            return Redactor([*secrets_in(inherited), *argument_secrets(target.args), *secrets_in(target.env)])
        secrets = [*url_secrets(target.url), *secrets_in({} if callable(target.headers) else target.headers)]
        if isinstance(auth := target.auth, OAuth):
            secrets += [("client_secret", auth.client_secret or ""), ("private_key", auth.private_key or "")]
        return Redactor(secrets)

    def fingerprint(self) -> str:
        """Tells servers apart in a checkpoint. No secret goes in, so it survives a rotated key."""
        if isinstance(self.target, Program):
            parts = [os.path.basename(self.target.executable), *blank_arguments(self.target.args)]
        else:
            parts = [safe_url(self.target.url)]
        return hashlib.sha256(repr([self.name, *parts]).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Setup:
    """All that describes one client, and so all that a pickle of it carries."""

    servers: tuple[ServerSpec, ...]
    config: MCPConfig  # With ``approve``, it serves the tools that belong to no one server.
    approve: Callback | None = field(repr=False)
    resource_tools: bool = False
    on_event: Callback | None = field(default=None, repr=False)
    tailor: tuple[Rule, ...] = ()
    middleware: tuple[Callable[..., Any], ...] = field(default=(), repr=False)
    lock: dict[str, dict[str, Any]] | None = field(default=None, repr=False)
    lazy: bool = False
    defaults: Mapping[str, Any] | None = field(default=None, repr=False)  # What an added server inherits.
    is_named: bool = False  # The user gave ``name``, by which a checkpoint knows it whatever its credentials.

    def settings_of(self, server: str) -> "ServerSpec | Setup":
        """That server's ``config``, ``approve`` and ``on_event``, or else the shared ones."""
        return self._by_name.get(server, self)

    def middleware_of(self, server: str) -> tuple[Callable[..., Any], ...]:
        return self.middleware + self._by_name[server].middleware if server in self._by_name else self.middleware

    def rules(self) -> list[Rule]:
        """An entry's own come last, and so have the last word."""
        return [*self.tailor, *(rule for spec in self.servers for rule in spec.tailor)]

    @cached_property
    def _by_name(self) -> dict[str, ServerSpec]:
        return {spec.name: spec for spec in self.servers}
