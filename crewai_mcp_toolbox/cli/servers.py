"""The servers that the options describe, and the starting of all or some of them."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from ..client import MCPClient, client_of
from ..core.catalog import Catalog
from ..exceptions import MCPConfigError, MCPToolNotFoundError
from ..helpers.text import shorten
from ..settings import Setup, read_options
from ..settings.config import MCPConfig, check_seconds, given_settings
from ..settings.config_file import ConfigFile
from ..settings.spec import Callback
from ..settings.targets import is_url
from ..settings.views import Rule, Selection, matches
from .accounts import with_stored_token
from .options import DEFAULT_FILE, Common
from .output import Output
from .questions import Questions, ask_input, confirm_file, on_terminal

_DEFAULT_TIMEOUT = 30.0


class Servers:
    """Nothing is read of a server until a command wants it, so that a broken one blocks no other.

    ``attended`` says that a person types each call. That is the yes which a config file's "ask" rule wants.
    """

    def __init__(
        self,
        common: Common,
        output: Output,
        on_event: Callback | None = None,
        *,
        attended: bool = False,
        timeout: float | None = _DEFAULT_TIMEOUT,
    ) -> None:
        self.output = output
        self.questions = Questions(output)
        self._common = common
        self._limits = _limits(common)
        self._options = {
            "env": dict(common.env or ()) or None,
            "headers": dict(common.header or ()) or None,
            "config": timeout and {"per_call_timeout": timeout},
            "on_event": on_event,
            "on_elicit": self.questions.on_elicit if attended and on_terminal() else None,
            "approve": (lambda call: True) if attended else None,
        }
        self._file = _file_of(common, output)
        self.lock = common.lock or (self._file and self._file.lock)
        self._prefixes = {} if self._file is None else self._file.prefixes()
        self.only = None if self._file is None or not common.only else self._file.known(common.only)

    def setup(self, names: Collection[str] | None = None) -> Setup:
        """The named servers of the file, or else all those that the options pick."""
        options = {**self._options, "lock": self.lock}
        if self._file is None:
            setup = read_options(self._common.server, None, options | {"directory_path": self._common.directory})
        else:
            if left_out := [name for name in self._file.known(names or ()) if not self._picked(name)]:
                raise MCPConfigError(f"Server {left_out[0]!r} is left out by --only.")
            setup = self._file.setup(options, names or self.only)
        specs = [replace(spec, config=_overruled(spec.config, self._limits)) for spec in setup.servers]
        return replace(setup, servers=tuple(map(with_stored_token, specs)))

    def setup_for(self, tool: str) -> Setup:
        """The server that has the tool. If several could have it, all start and none is required."""
        if self._file is None:
            return self.setup()
        if not (names := list(filter(self._picked, self._file.may_have(tool)))):
            prefixes = ", ".join(prefix for name, prefix in self._prefixes.items() if self._picked(name))
            raise MCPToolNotFoundError(f"There is no tool {shorten(tool)!r}. Each name begins with one of {prefixes}")
        if len(names) == 1:
            return _with(self.setup(names), required=True)
        return _with(self.setup(list(filter(self._readable, names)) or names), required=False)

    def remotes(self) -> list[str] | None:
        """The names of a file's servers that have a URL."""
        return None if self._file is None else list(filter(self._picked, self._file.remotes()))

    @contextmanager
    def started(self, setup: Setup, client: MCPClient | None = None) -> Iterator[MCPClient]:
        """``client`` is ``self.client(setup)``, for a caller that wants its status after a failure."""
        with client or self.client(setup) as client:
            if self._tailors_later(setup):
                gateway = client.__gateway__()
                catalog = gateway.block(gateway.catalog)
                shared = [rule if self._names(rule, setup) else _fitted(rule, catalog) for rule in setup.tailor]
                rules = replace(setup, tailor=tuple(filter(None, shared))).rules()
                client = client_of(gateway.then(Selection(tailor=tuple(rules))))
            yield client

    def client(self, setup: Setup) -> MCPClient:
        return client_of(_with(replace(setup, tailor=()), tailor=()) if self._tailors_later(setup) else setup)

    def _tailors_later(self, setup: Setup) -> bool:
        """A shared rule may be meant for a server that is not started. Only the listed tools can tell, so it waits."""
        return bool(setup.tailor) and len(setup.servers) < len(self._prefixes)

    def _names(self, rule: Rule, setup: Setup) -> bool:
        """Whether the rule's pattern begins with the prefix of one of these servers, and of no other."""
        named = {name for name, prefix in self._prefixes.items() if prefix and rule.pattern.startswith(prefix)}
        return bool(named) and named <= {spec.name for spec in setup.servers}

    def _picked(self, name: str) -> bool:
        return self.only is None or name in self.only

    def _readable(self, name: str) -> bool:
        try:
            self.setup([name])
        except MCPConfigError as error:
            self.output.note(str(error), "yellow")
            return False
        return True


def _file_of(common: Common, output: Output) -> ConfigFile | None:
    given = 3 - [common.server, common.directory, common.config].count(None)
    if not given and os.path.isfile(DEFAULT_FILE):
        confirm_file(output, file := ConfigFile(DEFAULT_FILE, partial(ask_input, output)))
        output.note(f"Using {DEFAULT_FILE}")
        return file
    if given != 1:
        ways = 'Give exactly one of --server "command or URL", --directory DIR and --config FILE.'
        raise MCPConfigError(ways if given else f"There is no {DEFAULT_FILE}. {ways}")
    if common.config is None and (common.env if is_url(common.server) else common.header):
        raise MCPConfigError("--env is for a command and --header is for a URL. Remove the one that does not fit.")
    if common.config is None and common.only:
        raise MCPConfigError("--only picks among the servers of a file. Remove it, or give --config FILE.")
    return None if common.config is None else ConfigFile(common.config, partial(ask_input, output))


def _with(setup: Setup, **changes: Any) -> Setup:
    return replace(setup, servers=tuple(replace(spec, **changes) for spec in setup.servers))


def _fitted(rule: Rule, catalog: Catalog) -> Rule | None:
    """The part of a shared rule that concerns these tools."""
    tools = [tool for tool in catalog.tools.values() if matches([rule.pattern], tool.names)]
    declared = {name for tool in tools for name in tool.schema.shapes.arguments()["properties"]}
    return replace(rule, pin={name: value for name, value in rule.pin.items() if name in declared}) if tools else None


def _limits(common: Common) -> dict[str, float]:
    limits = {}
    if common.timeout is not None:
        limits["per_call_timeout"] = _seconds("--timeout", common.timeout)
    elif text := os.environ.get("TOOL_TIMEOUT", "").strip():
        limits["per_call_timeout"] = _seconds("TOOL_TIMEOUT", text)
    if common.startup_timeout is not None:
        limits["worker_startup_timeout"] = _seconds("--startup-timeout", common.startup_timeout)
    return limits


def _seconds(source: str, value: str | float) -> float:
    try:
        return check_seconds(source, float(value))
    except ValueError:  # MCPConfigError is one too.
        raise MCPConfigError(f"{source} must be a positive number of seconds, such as 45; got {value!r}.") from None


def _overruled(config: MCPConfig, limits: dict[str, float]) -> MCPConfig:
    """A limit that was asked for beats a config file's."""
    settings = given_settings(config)
    if "per_call_timeout" in limits:
        settings.pop("tool_execution_timeout", None)
    return MCPConfig(**{**settings, **limits})
