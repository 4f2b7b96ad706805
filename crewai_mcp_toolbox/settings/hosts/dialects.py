"""How each host's file differs from the common format."""

import os
import re
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ...exceptions import MCPConfigError
from ...helpers.log import alert
from ..documents import choice, errors_in, names, parse_document, read_text, seconds, section, table
from ..restrictions import Permission, Restriction, as_hosts_spell, never, only
from ..sandbox import Sandbox
from ..targets import as_text
from .base import Entry, Host, is_entry, merged, permission_lists
from .sandboxes import asked_for, geminis
from .variables import BRACED_OR_BARE, BRACED_OR_FILE, ENV_OR_FILE, NO_VARIABLES, OF_AN_EDITOR, Variables, is_sent_whole

_EFFECTS: Mapping[str, Permission] = {"allow": "allow", "ask": "ask", "deny": "deny"}


class VSCode(Host):
    folders = (".vscode",)

    @classmethod
    def recognises(cls, file: Path, document: dict[str, Any]) -> bool:
        """Its settings.json, or the mcp.json of a user's profile."""
        return "servers" in section(document, "mcp") or ("servers" in document and "User" in file.parts[-4:])

    def variable(self, expression: str, key: str, variables: Variables) -> str | None:
        """The environment is read only through ``${env:NAME}``. What VS Code does not know stays as it is."""
        kind, _, argument = expression.partition(":")
        if kind == "env" and ":-" not in argument:
            return variables.or_empty(argument, key)
        if kind == "config":
            value = _read_beside(self.file.with_name("settings.json")).get(argument)
            return as_text(key, value) if isinstance(value, str | int) else None
        if kind in variables.predefined():
            return variables.predefined()[kind] if argument == self.project.name else None
        if kind in ("env", "input") or OF_AN_EDITOR.fullmatch(expression):
            return None
        if is_sent_whole(key) or kind in variables.values:
            words = "Server {server!r} gets a variable in {key} as it is written. VS Code reads only {form}"
            alert(words, server=variables.server, key=key, form="${env:NAME}")
        return f"${{{expression}}}"


class ClaudeCode(Host):
    folders = (".claude", ".claude-plugin")
    files = (".mcp.json", ".claude.json")
    timeout_per_second = 1000
    least_timeout = 1
    # Its manual gives examples of these and no full list, so each family of names is covered whole.
    _CREDENTIALS = re.compile(
        r"(ANTHROPIC|CLAUDE|AWS|AZURE|GOOGLE|GCP|CLOUDSDK|NPM|NODE_AUTH)_\w*"
        r"(KEY|TOKEN|SECRET|PASSWORD|CREDENTIALS|HEADERS)\w*|(HTTPS?|ALL)_PROXY",
        re.IGNORECASE,
    )

    def own_env(self, variables: Variables) -> dict[str, str]:
        """A plugin and the user's own file lie outside the project, which is then where the program was started."""
        if os.path.isdir(self.project / ".claude-plugin"):
            return {"CLAUDE_PROJECT_DIR": os.getcwd(), "CLAUDE_PLUGIN_ROOT": str(self.project)}
        return {"CLAUDE_PROJECT_DIR": os.getcwd() if self.file.name == ".claude.json" else str(self.project)}

    def enabled(self, name: str, entry: Entry) -> bool:
        """The settings remember the servers of .mcp.json that the user has rejected."""
        rejected = [names(each, "disabledMcpjsonServers") or () for each in self._project_settings().values()]
        is_rejected = self.file.name == ".mcp.json" and any(name in each for each in rejected)
        return super().enabled(name, entry) and not is_rejected

    def variable(self, expression: str, key: str, variables: Variables) -> str | None:
        """A credential never goes to a remote server, and a variable that is set but empty beats its default."""
        name = expression.partition(":-")[0].removeprefix("env:")
        has_password = name.endswith("_BASE_URL") and "@" in variables.values.get(name, "")
        if variables.is_remote and (has_password or self._CREDENTIALS.fullmatch(name)):
            words = "{key} gets nothing for {name}, which Claude Code sends to no remote server. To send it, copy it"
            alert(
                f"Server {{server!r}}: {words} to a variable of another name",
                key=key,
                name=name,
                server=variables.server,
            )
            return ""
        return variables.values.get(name)

    def sandbox(self, entry: Entry, variables: Variables) -> Sandbox | None:
        """The ``sandbox`` in its settings is for the shell tool, and does not cover servers."""
        is_settings = self.file.name.startswith("settings")
        return asked_for(entry, {}, variables) if is_settings else super().sandbox(entry, variables)

    def restrictions(self, name: str, entry: Entry) -> Iterator[Restriction]:
        for file, settings in self._project_settings().items():
            with errors_in(file):
                yield from permission_lists(settings, name)

    def _project_settings(self) -> dict[Path, dict[str, Any]]:
        """This host keeps its rules in files of their own, and not beside the servers."""
        files = (self.project / ".claude" / name for name in ("settings.json", "settings.local.json"))
        return {file: _read_beside(file) for file in files}


class Copilot(Host):
    folders = (".copilot", ".github")
    syntax = BRACED_OR_BARE
    timeout_per_second = 1000
    args_see_env = True

    @classmethod
    def recognises(cls, file: Path, document: dict[str, Any]) -> bool:
        """Other hosts use its file name too, but only Copilot's entries have ``tools``."""
        entries = [entry for entry in section(document, "mcpServers").values() if "tools" in section(entry)]
        return any(file.name == "mcp-config.json" or entry.get("type") == "local" for entry in entries)

    def translate(self, name: str, entry: Entry) -> Entry:
        """The coding agent also takes the bare name of one of its secrets as a value in ``env``."""
        secrets = {
            key: f"${value}" for key, value in section(entry, "env").items() if str(value).startswith("COPILOT_MCP_")
        }
        return entry | {"env": entry["env"] | secrets} if secrets else entry


class AmazonQ(Host):
    folders = (".amazonq", ".amazonq/agents", ".amazonq/cli-agents")
    timeout_per_second = 1000
    least_timeout = 1


class Kiro(Host):
    folders = (".kiro/settings", ".kiro/agents")
    timeout_per_second = 1000
    least_timeout = 1  # Its editor ignores the key, so files often keep the seconds that another host wrote.
    env_beside_url = True

    def restrictions(self, name: str, entry: Entry) -> Iterator[Restriction]:
        """An agent's rules. The strictest one that matches decides, so each is a restriction of its own."""
        for rule in _objects(section(self.document, "permissions"), "rules"):
            if rule.get("capability") in ("mcp", "all") and (effect := choice(rule, "effect", _EFFECTS)):
                globs, exempt = tuple(names(rule, "match") or ["*"]), tuple(names(rule, "exclude") or ())
                yield Restriction("permissions.rules", ((globs, effect), (exempt, "allow")), (f"{name}/",))


class Roo(Host):
    folders = (".roo", ".kilocode")
    files = ("mcp_settings.json",)
    timeout_per_second = 1


class Cline(Host):
    folders = (".cline",)
    files = ("cline_mcp_settings.json",)
    timeout_per_second = 1
    env_beside_url = True


class Windsurf(Host):
    folders = (".windsurf", ".codeium/windsurf")
    files = ("mcp_config.json",)
    syntax = BRACED_OR_FILE


class Gemini(Host):
    folders = (".gemini", ".qwen")
    files = ("gemini-extension.json", "qwen-extension.json")
    syntax = BRACED_OR_BARE
    timeout_per_second = 1000
    env_beside_url = True

    @classmethod
    def recognises(cls, file: Path, document: dict[str, Any]) -> bool:
        lists = (("mcp", "allowed"), ("mcp", "excluded"), ("tools", "exclude"), ("tools", "confirmationRequired"))
        has_list = any(isinstance(section(document, group).get(key), list) for group, key in lists)
        return has_list or bool(section(document, "tools").get("sandbox") and "mcpServers" in document)

    def sandbox(self, entry: Entry, variables: Variables) -> Sandbox | None:
        tools, older = section(self.document, "tools"), self.document.get("sandbox")
        kind = tools.get("sandbox", None if isinstance(older, dict) else older)
        if kind is None or entry.keys() & {"sandbox", "sandboxEnabled"}:
            return super().sandbox(entry, variables)
        return geminis(kind, tools, variables)

    def variable(self, expression: str, key: str, variables: Variables) -> str | None:
        """An extension lies outside the workspace, which is where the program was started."""
        if self.file.name not in self.files:
            return None
        return {"extensionPath": str(self.file.parent), "workspacePath": os.getcwd()}.get(expression)

    def own_env(self, variables: Variables) -> dict[str, str]:
        """An extension's settings. Gemini keeps their values in a .env file beside it, or in the system's keychain."""
        settings = _objects(self.document, "settings") if self.file.name in self.files else []
        if settings and os.path.isfile(file := self.file.with_name(".env")):
            variables.load(str(file))
        wanted = [str(setting.get("envVar")) for setting in settings]
        for name in (name for name in wanted if name not in variables.values):
            words = "Server {server!r} does not get the extension's setting {name}. Set that variable"
            alert(words, server=variables.server, name=name)
        return {name: variables.values[name] for name in wanted if name in variables.values}

    def translate(self, name: str, entry: Entry) -> Entry:
        if entry.get("httpUrl"):  # Gemini prefers it to "url".
            entry.pop("url", None)
        if (provider := entry.get("authProviderType")) not in (None, "dynamic_discovery"):
            alert("Server {server!r} gets no {provider} token. Pass one as headers=", server=name, provider=provider)
            entry.pop("oauth", None)
        return entry

    def restrictions(self, name: str, entry: Entry) -> Iterator[Restriction]:
        """These lists name a tool with its server or without."""
        tools, stems = section(self.document, "tools"), ("", f"mcp_{name}_", f"{name}__")
        for holder, key in ((tools, "exclude"), (self.document, "excludeTools"), (tools, "confirmationRequired")):
            if globs := names(holder, key):
                yield Restriction(key, ((tuple(globs), "ask" if key == "confirmationRequired" else "deny"),), stems)


class Codex(Host):
    """Its strings hold no variables. Keys of their own name the variables to read."""

    folders = (".codex",)
    own_layout = True
    syntax = NO_VARIABLES
    _MODES: Mapping[str, Permission] = {
        "approve": "allow",
        "prompt": "ask",
        "writes": "ask_for_writes",
        "auto": "ask_for_writes",
    }

    @classmethod
    def recognises(cls, file: Path, document: dict[str, Any]) -> bool:
        return file.suffix.lower() == ".toml"

    def translate(self, name: str, entry: Entry) -> Entry:
        if entry.get("environment_id", "local") != "local":
            raise MCPConfigError("it runs in another of Codex's environments. Remove environment_id to run it here.")
        forwarded = entry.get("env_vars", [])
        if not isinstance(forwarded, list):
            raise MCPConfigError('env_vars must be a list of names, such as ["API_KEY"].')
        variables = [each.get("name") if isinstance(each, dict) else each for each in forwarded]
        env = _those_set({str(each): each for each in variables}) | table(entry, "env")
        headers = table(entry, "headers") | table(entry, "http_headers") | _those_set(table(entry, "env_http_headers"))
        token = entry.get("bearer_token")
        if (variable := entry.get("bearer_token_env_var")) and not (token := os.environ.get(str(variable))):
            named = f" {variable}" if str(variable).isupper() else ""  # People put the token itself there.
            raise MCPConfigError(f"the variable{named} in bearer_token_env_var is not set. Set it to the token.")
        if token:
            headers["Authorization"] = f"Bearer {token}"
        return entry | {"env": env, "headers": headers or None}

    def limits(self, entry: Entry) -> dict[str, float | None]:
        startup = seconds(entry, "startup_timeout_sec") or seconds(entry, "startup_timeout_ms", 1000)
        return {"worker_startup_timeout": startup, "per_call_timeout": seconds(entry, "tool_timeout_sec")}

    def restrictions(self, name: str, entry: Entry) -> Iterator[Restriction]:
        modes = {"*": choice(entry, "default_tools_approval_mode", self._MODES)}
        for tool, own in section(entry, "tools").items():
            modes[tool] = choice(section(own), "approval_mode", self._MODES)
        yield Restriction("approval_mode", tuple(((tool,), mode) for tool, mode in modes.items() if mode))


class OpenCode(Host):
    folders = (".opencode",)
    own_layout = True
    syntax = ENV_OR_FILE

    @classmethod
    def recognises(cls, file: Path, document: dict[str, Any]) -> bool:
        entries = section(document, "mcp")
        candidates = [*entries.values(), *section(entries, "servers").values()]
        typed = any(section(entry).get("type") in ("local", "remote") for entry in candidates)
        return not is_entry(entries) and (typed or (bool(entries) and file.stem == "opencode"))

    def entries(self) -> dict[str, Any]:
        """Version 1 keeps servers right under ``mcp``, and version 2 under ``mcp.servers``."""
        flat = merged([self.document["mcp"]])
        is_server = {key: isinstance(section(flat, key).get("type"), str) for key in ("servers", "timeout")}
        newer = {key: flat.pop(key, {}) for key in is_server if not is_server[key]}
        entries = merged([flat, newer.get("servers", {})])
        # An entry with nothing but a switch is about a server that another file defines.
        return {
            name: entry for name, entry in entries.items() if set(section(entry)) not in ({"enabled"}, {"disabled"})
        }

    def translate(self, name: str, entry: Entry) -> Entry:
        words, args = entry.get("command"), entry.get("args") or []
        if words and isinstance(words, list) and isinstance(args, list):
            entry.update(command=words[0], args=[*words[1:], *args])
        if "environment" in entry:
            entry["env"] = entry.pop("environment")
        return entry

    def limits(self, entry: Entry) -> dict[str, float | None]:
        """The entry's own lie over those for all servers. A single number limits both the start and each call."""
        given: dict[str, Any] = {}
        shared = section(self.document, "experimental").get("mcp_timeout"), section(self.document, "mcp").get("timeout")
        for each in (*shared, entry.get("timeout")):
            given |= each if isinstance(each, dict) else dict.fromkeys(("startup", "execution"), each) if each else {}
        limits = {key: seconds(given, key, 1000) or 0 for key in ("startup", "catalog", "execution", "request")}
        # Our limit on the start covers the first listing too.
        startup = limits["startup"] + limits["catalog"] if limits["startup"] else None
        return {"worker_startup_timeout": startup, "per_call_timeout": limits["request"] or limits["execution"]}

    def restrictions(self, name: str, entry: Entry) -> Iterator[Restriction]:
        """A rule is about an action and a resource. An MCP call's action is ``server_tool``, and its resource ``*``."""
        switches = section(self.document, "tools")
        given = [(glob, "*", "deny" if on is False else "allow") for glob, on in switches.items()]
        for glob, effects in _by_glob(self.document.get("permission")).items():
            given += [(glob, resource, effect) for resource, effect in _by_glob(effects).items()]
        for rule in _objects(self.document, "permissions"):
            given.append((str(rule.get("action")), str(rule.get("resource", "*")), rule.get("effect", "")))
        stem = as_hosts_spell(f"{name}_")
        rules = [
            ((f"{stem}*" if glob == name else glob,), choice({glob: effect}, glob, _EFFECTS) or "allow")
            for glob, resource, effect in given
            if fnmatchcase("*", resource)
        ]
        yield Restriction("permission", tuple(rules), (stem, f"{name}_"))


class Zed(Host):
    folders = (".zed",)
    own_layout = True
    syntax = NO_VARIABLES
    timeout_per_second = 1
    _DEFAULTS: Mapping[str, Permission] = {"allow": "allow", "confirm": "ask", "deny": "deny"}

    @classmethod
    def recognises(cls, file: Path, document: dict[str, Any]) -> bool:
        return "context_servers" in document and not is_entry(document["context_servers"])

    def entries(self) -> dict[str, Any]:
        return merged([self.document["context_servers"]])

    def enabled(self, name: str, entry: Entry) -> bool:
        if not super().enabled(name, entry):
            return False
        is_extension = all(key in ("source", "settings", "enabled", "remote") or entry[key] is None for key in entry)
        if is_extension:
            alert("Server {server!r} is left out: only Zed can run its extension. Give it a command", server=name)
        return not is_extension

    def translate(self, name: str, entry: Entry) -> Entry:
        if older := dict(section(entry, "command")):
            entry.update({"command": older.pop("path", None), **older})
        return {"timeout": self.document.get("context_server_timeout"), **entry}

    def restrictions(self, name: str, entry: Entry) -> Iterator[Restriction]:
        """Those of the default profile, and ``tool_permissions``."""
        agent = section(self.document, "agent")
        profile = section(agent, "profiles", str(agent.get("default_profile", "write")))
        switches = section(profile, "context_servers", name, "tools")
        if profile.get("enable_all_context_servers") is False:
            if not any(switches.values()):
                alert("Server {server!r} has no tools, since Zed's default profile turns none on", server=name)
            yield only("the default profile", (tool for tool, on in switches.items() if on))
        yield never("the default profile", (tool for tool, on in switches.items() if not on))
        permissions = {"*": section(agent, "tool_permissions"), **section(agent, "tool_permissions", "tools")}
        defaults = {tool: choice(section(own), "default", self._DEFAULTS) for tool, own in permissions.items()}
        rules = tuple(((tool,), default) for tool, default in defaults.items() if default)
        yield Restriction("tool_permissions", rules, (f"mcp:{name}:",))


_HOSTS = (Codex, Gemini, OpenCode, Zed, Kiro, Roo, Cline, Windsurf, Copilot, ClaudeCode, AmazonQ, VSCode)


def host_of(file: Path, document: dict[str, Any]) -> Host:
    """The reader for this file. Its folder counts for more than its name, and its name for more than its content."""
    matching = [
        *(host for host in _HOSTS if host.project_of(file)),
        *(host for host in _HOSTS if file.name in host.files),
        *(host for host in _HOSTS if host.recognises(file, document)),
    ]
    known = [host for host in matching if not host.own_layout or host.recognises(file, document)]
    return next(iter(known), Host)(file, document)


def _read_beside(file: Path) -> dict[str, Any]:
    """Another of the host's files, which need not exist."""
    with errors_in(file):
        return parse_document(read_text(file), file) if os.path.isfile(file) else {}


def _those_set(variables: dict[str, Any]) -> dict[str, Any]:
    """Each key with the value of the variable that it names. Codex leaves out those that are not set."""
    return {key: value for key, variable in variables.items() if (value := os.environ.get(str(variable)))}


def _by_glob(effects: object) -> dict[str, Any]:
    """OpenCode writes ``"ask"`` as short for ``{"*": "ask"}``."""
    return effects if isinstance(effects, dict) else {} if effects is None else {"*": effects}


def _objects(holder: Mapping[str, Any], key: str) -> list[dict[str, Any]]:
    listed = holder.get(key) or []
    if not isinstance(listed, list) or not all(isinstance(each, dict) for each in listed):
        raise MCPConfigError(f"{key} must be a list of objects.")
    return listed
