"""What is run for a server: its program, its arguments and its environment, or the reason why it cannot be."""

import errno
import os
import re
import shutil
import sys
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import PureWindowsPath

from ..helpers.log import alert
from ..settings import Program
from .tree import MARK_PREFIX

_SAFE = frozenset(
    """
    PATH HOME USER LOGNAME SHELL TERM LANG LANGUAGE TZ TMPDIR TEMP TMP
    HTTP_PROXY HTTPS_PROXY ALL_PROXY NO_PROXY
    SSL_CERT_FILE SSL_CERT_DIR REQUESTS_CA_BUNDLE CURL_CA_BUNDLE NODE_EXTRA_CA_CERTS PIP_CERT GIT_SSL_CAINFO
    UV_NATIVE_TLS UV_SYSTEM_CERTS XDG_CACHE_HOME XDG_CONFIG_HOME XDG_DATA_HOME XDG_STATE_HOME XDG_RUNTIME_DIR
    APPDATA COMSPEC HOMEDRIVE HOMEPATH LOCALAPPDATA PATHEXT PROCESSOR_ARCHITECTURE PROGRAMFILES SYSTEMDRIVE SYSTEMROOT
    USERNAME USERPROFILE WINDIR PROGRAMDATA
    """.split()  # noqa: SIM905
)
DISPLAY_VARIABLES = frozenset({"DISPLAY", "WAYLAND_DISPLAY", "XAUTHORITY"})  # for a server that opens a browser
# Where a container tool's daemon is, and how to reach it. The container itself sees none of these.
DAEMON_VARIABLES = frozenset(
    """
    DOCKER_HOST DOCKER_CONTEXT DOCKER_CONFIG DOCKER_CERT_PATH DOCKER_TLS DOCKER_TLS_VERIFY DOCKER_API_VERSION
    CONTAINER_HOST CONTAINER_CONNECTION CONTAINER_SSHKEY CONTAINERS_CONF CONTAINERS_STORAGE_CONF
    PODMAN_CONNECTIONS_CONF DBUS_SESSION_BUS_ADDRESS SSH_AUTH_SOCK
    """.split()  # noqa: SIM905
)
_CONTAINER_TOOLS = ("docker", "docker-compose", "podman", "podman-compose", "podman-remote")
_RUNNABLE = (".com", ".exe", ".bat", ".cmd")  # PATHEXT also lists scripts that only a shell can start
_NODE = "Install Node.js, which includes it (https://nodejs.org)"
_UV = "Install uv, which includes it (pip install uv)"
_HOW_TO_GET = {"npx": _NODE, "node": _NODE, "uvx": _UV, "uv": _UV}
_BARE_PYTHON = re.compile(r"py(thon[\d.]*)?(\.exe)?", re.IGNORECASE)
_SHORTAGES = {
    errno.EMFILE: "Close some files, or raise the limit (ulimit -n)",
    errno.ENFILE: "Close some files, or raise the system's limit",
    errno.EAGAIN: "End some processes or threads, or raise the limit (ulimit -u)",
    errno.ENOMEM: "Free some memory",
}

Run = Callable[[Program], Awaitable[str]]
"""Runs a helper program to its end, under the same supervision as a server. Gives its stdout, or raises LaunchError."""


class LaunchError(Exception):
    """Its text names the cause and the remedy. ``missing`` means that there is no such program."""

    def __init__(self, message: str, *, missing: bool = False) -> None:
        super().__init__(message)
        self.missing = missing


@dataclass(frozen=True)
class Command:
    """What the operating system is asked to run."""

    path: str
    args: Sequence[str] = field(repr=False)
    env: dict[str, str] = field(repr=False)
    descriptors: tuple[int, ...] = ()  # for the process to inherit; they are closed here after the launch


class Launcher:
    """Runs a program as it is. A subclass can wrap the command in another, and inherits all supervision."""

    def __init__(self, program: Program) -> None:
        self.program = program

    async def command(self, run: Run) -> Command:
        """Prepare one launch. Raises LaunchError or OSError."""
        program = self.program
        if program.cwd is not None and not os.path.isdir(program.cwd):
            raise LaunchError(f"cwd {program.cwd!r} is not a directory. Create it, or give another")
        if (path := find_program(program)) is None:
            remedy = _HOW_TO_GET.get(PureWindowsPath(program.executable).stem, "Install it, or give its full path")
            words = f"the program {program.executable!r} was not found. {remedy}.{self.hint()}"
            raise LaunchError(words, missing=True)
        if program.directory is not None and not os.path.isdir(program.directory):
            os.makedirs(program.directory, exist_ok=True)
            alert("directory_path {path!r} did not exist, so it was created and is empty", path=program.directory)
        return Command(path, program.args, environment(program))

    def exit_code(self, code: int) -> int:
        """The server's own exit code, given that of the process that was launched."""
        return code

    def refusal(self, error: OSError) -> LaunchError:
        """Explain why the operating system refused the launch."""
        if remedy := _SHORTAGES.get(error.errno or 0):
            return LaunchError(f"{error.strerror}. {remedy}")
        path = error.filename or self.program.executable
        return LaunchError(f"{error.strerror}: {path!r}. Check the path and its permissions")

    def hint(self, stderr: str = "") -> str:
        """Sentences to add to a failed start. A bare ``python`` is often not the one that has the packages."""
        name = self.program.executable
        if not _BARE_PYTHON.fullmatch(name):
            return ""
        path = find_program(self.program)
        found = f" On the server's PATH, {name!r} is {path}." if path else ""
        if path == sys.executable:
            return found
        return f"{found} To use this program's own Python and packages, pass sys.executable ({sys.executable})."


def environment(program: Program) -> dict[str, str]:
    """The host's variables that any program needs, or all with ``inherit_env``, and then the program's own."""
    is_container_tool = PureWindowsPath(program.executable).stem.lower() in _CONTAINER_TOOLS
    passed = _SAFE | DISPLAY_VARIABLES | (DAEMON_VARIABLES if is_container_tool else frozenset())
    withheld = {name.upper() for name in program.withheld}  # a proxy is often set in both spellings
    # Marks are passed on so that, when we are ourselves a server, our host finds our servers too.
    base = {
        name: value
        for name, value in os.environ.items()
        if program.inherit_env or name.upper() in passed or name.startswith(("LC_", MARK_PREFIX))
        if name.upper() not in withheld
    }
    if sys.platform == "win32":  # names have no case there, and os.environ has them in capitals
        base = {name: value for name, value in base.items() if name not in map(str.upper, program.env)}
        return {**base, **{"PATH" if name.upper() == "PATH" else name: value for name, value in program.env.items()}}
    return {**base, **program.env}


def find_program(program: Program) -> str | None:
    """The program's full path, looked up from the server's own directory and in its own PATH."""
    name, windows = program.executable, sys.platform == "win32"
    if os.path.dirname(name):
        path = os.path.abspath(os.path.join(program.cwd or "", name))
        found = find_on_windows(os.path.basename(path), [os.path.dirname(path)]) if windows else None
        return found or (path if os.path.exists(path) else None)
    search = environment(program).get("PATH", os.environ.get("PATH"))
    found = find_on_windows(name, (search or "").split(os.pathsep)) if windows else shutil.which(name, path=search)
    return found and os.path.abspath(found)


def find_on_windows(name: str, folders: Sequence[str]) -> str | None:
    """``shutil.which`` would look in the host's directory first, and on Python 3.12.0 take npx's shell script."""
    names = [name] if name.lower().endswith(_RUNNABLE) else [name + suffix for suffix in _RUNNABLE]
    paths = (os.path.join(folder.strip('"'), each) for folder in folders if folder for each in names)
    return next(filter(os.path.isfile, paths), None)
