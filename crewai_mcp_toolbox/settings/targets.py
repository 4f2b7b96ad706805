"""Reads the arguments that say where a server is: a command with its variables, a directory or a URL."""

import contextlib
import inspect
import os
import re
import shlex
import ssl
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import PureWindowsPath
from typing import Any

from ..exceptions import MCPConfigError
from ..helpers.text import short_repr
from .auth import OAuth
from .portable import blank_arguments
from .sandbox import read_sandbox
from .spec import Program, Remote

_FILESYSTEM_SERVER = "@modelcontextprotocol/server-filesystem"
_TRANSPORTS = {"http": "http", "streamablehttp": "http", "sse": "sse"}
_WINDOWS_PROGRAM = re.compile(r"([A-Za-z]:[\\/]|\\\\).*?\.(exe|cmd|bat)(?=\s|$)", re.IGNORECASE)
_LAUNCHER = re.compile(r"npx|uvx|bunx|pipx|node|python[\d.]*")
_PACKAGE_OR_SCRIPT = re.compile(r"(.*[\\/])?(?P<name>[A-Za-z][\w.-]*?)(\.(py|[cm]?js|ts))?(@[\w.]+|==[\w.]+)?")
HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_HEADER_VALUE = re.compile(r"[\t\x20-\x7e]*")


def as_text(what: str, value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float | os.PathLike):
        with contextlib.suppress(ValueError):  # a number too long to write is refused below
            value = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
    if not isinstance(value, str):
        raise MCPConfigError(f"{what} must be a string, not {type(value).__name__}.")
    if "\0" in value:
        raise MCPConfigError(f"{what} holds a NUL character, which no process can be given. Remove it.")
    return value


def as_path(what: str, value: object) -> str:
    return os.path.abspath(os.path.expanduser(as_text(what, value)))


def check_env(env: object) -> dict[str, str | None]:
    """None in place of a value withholds the variable."""
    if not isinstance(env, Mapping):
        raise MCPConfigError(f"env must be a dict of names and values, not {type(env).__name__}.")
    if not all(isinstance(name, str) and re.fullmatch(r"[^=\0]+", name) for name in env):
        raise MCPConfigError("Each name in env must be a non-empty string without '='.")
    return {name: None if value is None else as_text(f"env[{name!r}]", value) for name, value in env.items()}


def layered(default: Any, own: Any) -> Any:
    """An entry's variables on top of the shared ones. If either is a function, so is the result."""
    if callable(default) or callable(own):
        return partial(ask_layers, *(each if callable(each) else check_env(each) for each in (default, own)))
    return {**check_env(default), **check_env(own)}


def ask_layers(*layers: Any) -> Any:
    """Asks each function for its variables and merges the answers. Pickles name this function."""
    answers = [layer() if callable(layer) else layer for layer in layers]

    async def awaited() -> Any:
        return layered(*[await each if inspect.isawaitable(each) else each for each in answers])

    return awaited() if any(map(inspect.isawaitable, answers)) else layered(*answers)


def is_url(command: object) -> bool:
    return isinstance(command, str) and command.strip().lower().startswith(("http://", "https://"))


def read_program(options: Mapping[str, Any]) -> Program:
    cwd = as_path("cwd", options["cwd"]) if "cwd" in options else None
    directory = None
    if "directory_path" in options:
        if options["directory_path"] == "":
            raise MCPConfigError("directory_path is empty; use '.' for the current directory.")
        directory = as_path("directory_path", options["directory_path"])
        words = ["npx", "-y", _FILESYSTEM_SERVER, directory]
    else:
        words = _split(options["command"], cwd)
    args = options.get("args", ())
    if not isinstance(args, list | tuple):
        raise MCPConfigError(f"args must be a list with one item per argument, not {type(args).__name__}.")
    words += [as_text("Each item of args", argument) for argument in args]
    env, sandbox = options.get("env", {}), read_sandbox(options.get("sandbox"))
    program = Program(words[0], tuple(words[1:]), {}, cwd, flag(options, "inherit_env"), directory, sandbox=sandbox)
    return replace(program, env_source=env) if callable(env) else with_env(program, env)


def with_env(program: Program, env: object) -> Program:
    checked = check_env(env)
    given = {name: value for name, value in checked.items() if value is not None}
    return replace(program, env=given, withheld=tuple(name for name in checked if name not in given))


def _split(command: object, cwd: str | None) -> list[str]:
    if isinstance(command, list | tuple):
        raise MCPConfigError("command must be a string or a path; put the program's arguments in args.")
    text = as_text("command", command)
    if isinstance(command, os.PathLike) or os.path.isfile(os.path.join(cwd or "", os.path.expanduser(text))):
        return [os.path.expanduser(text)]
    windows = _WINDOWS_PROGRAM.match(text)
    lexer = shlex.shlex(text[windows.end() :] if windows else text, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    if windows or os.name == "nt":
        lexer.escape = ""  # On Windows a backslash separates folders.
    try:
        words = [windows[0], *lexer] if windows else list(lexer)
    except ValueError as error:
        raise MCPConfigError(f"command cannot be split ({error}). Fix its quotes, or use args.") from None
    if not words or not words[0]:
        raise MCPConfigError("command is empty; name the server's program.")
    if re.match(r"[A-Za-z_]\w*=", words[0]):
        raise MCPConfigError("command starts with a variable assignment, but no shell runs it. Put variables in env.")
    if "://" in words[0]:
        raise MCPConfigError("A server's URL must start with http:// or https://.")
    return [os.path.expanduser(word) for word in words]


def flag(options: Mapping[str, Any], key: str, default: bool = False) -> bool:
    value = options.get(key, default)
    if not isinstance(value, bool):
        raise MCPConfigError(f"{key} must be true or false, not {type(value).__name__}.")
    return value


def read_remote(options: Mapping[str, Any]) -> Remote:
    import httpx  # it is slow to import, and a stdio server's launch should not wait for it

    url = as_text("url", options["url"]).strip()
    try:
        parsed = httpx.URL(url)
        usable = is_url(url) and bool(parsed.host) and (parsed.port or 0) < 65536
    except (httpx.InvalidURL, ValueError):
        usable = False
    if not usable:
        raise MCPConfigError("url must look like https://host/path, with any port as a number.")
    transport = options.get("transport")
    spelling = re.sub("[-_]", "", transport.lower()) if isinstance(transport, str) else ""
    if transport is not None and not (transport := _TRANSPORTS.get(spelling)):
        raise MCPConfigError(f"transport for a url is 'http' or 'sse', not {short_repr(options['transport'])}.")
    auth = options.get("auth")
    if not isinstance(auth, httpx.Auth | OAuth | None):
        raise MCPConfigError("auth must be an httpx.Auth or OAuth(...). Put a fixed token in headers.")
    verify = options.get("verify", True)
    if not isinstance(verify, bool | ssl.SSLContext):
        verify = as_path("verify", verify)
    headers = options.get("headers", {})
    return Remote(url, transport, headers if callable(headers) else check_headers(headers), auth, verify)


def check_headers(headers: object) -> dict[str, str]:
    """Refuses what could split a header. Values stay out of the errors, since they are often secret."""
    if not isinstance(headers, Mapping):
        raise MCPConfigError(f"headers must be a dict, or a callable that returns one; got {type(headers).__name__}.")
    checked = {}
    for name, value in headers.items():
        if not isinstance(name, str) or not HEADER_NAME.fullmatch(name):
            raise MCPConfigError("A name in headers is not a valid header name. Use letters, digits and '-'.")
        checked[name] = as_text(f"headers[{name!r}]", value).strip(" \t")
        if not _HEADER_VALUE.fullmatch(checked[name]):
            raise MCPConfigError(f"headers[{name!r}] holds a line break or a character outside ASCII. Remove it.")
    return checked


def default_name(target: Program | Remote) -> str:
    """The host, or the package, script or program that is run."""
    if isinstance(target, Remote):
        import httpx

        return httpx.URL(target.url).host
    program = PureWindowsPath(target.executable).name.removesuffix(".exe").removesuffix(".cmd")
    first = next((word for word in target.args if word not in ("-y", "--yes", "-m", "-u", "run")), "-")
    match = _PACKAGE_OR_SCRIPT.fullmatch(first)
    if _LAUNCHER.fullmatch(program) and match and blank_arguments([first]) == [first]:
        return match["name"]
    return program
