"""The launcher that confines a server with bubblewrap. If it cannot, the server does not start."""

import os
import platform
import re
import shutil
import signal
import socket
import struct
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..settings import Program
from ..settings.sandbox import Sandbox
from . import packages
from .launcher import DAEMON_VARIABLES, DISPLAY_VARIABLES, Command, Launcher, LaunchError, Run
from .mounts import INTERPRETER, Mounts, read_start

# There is no --die-with-parent, which would kill the server before the stop ladder lets it save its work. The reaper
# does that job. There is no --new-session either, since every server already has a session without a terminal.
_ISOLATION = ("--unshare-all", "--cap-drop", "ALL")
_DROPPED = DAEMON_VARIABLES | DISPLAY_VARIABLES | {"XDG_RUNTIME_DIR", "XDG_CACHE_HOME", "TMPDIR", "TEMP", "TMP"}
_CERTIFICATES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS")
_OFFLINE = {"npm_config_offline": "true", "UV_OFFLINE": "1"}  # so that these fail at once, and do not retry
_SCRIPT = re.compile(r"[^-].*\.(pyz?|[cm]?[jt]s|sh|rb|pl|php|jar)")
_SHIMS = re.compile(r"(?P<root>.*/\.?(?P<manager>pyenv|nodenv|rbenv|asdf|mise))/shims/[^/]+")
_ELSEWHERE = "run the server in a container, as with `docker run -i --rm`, or remove sandbox"
# For each processor: its audit number, and the numbers of the calls socket and socketpair.
_SYSTEM_CALLS = {"x86_64": (0xC000003E, 41, 53), "aarch64": (0xC00000B7, 198, 199)}
_IO_URING_SETUP = 425


class SandboxLauncher(Launcher):
    """The server sees the system's programs, its own program and interpreter, and the folders that are named."""

    def __init__(self, program: Program, sandbox: Sandbox) -> None:
        super().__init__(program)
        self._sandbox = sandbox

    async def command(self, run: Run) -> Command:
        bwrap, sandbox, cwd = _find_bubblewrap(), self._sandbox, self.program.cwd or "/"
        plain = await super().command(run)
        path, args, env, package = plain.path, plain.args, self._confined(plain.env), None
        outside = replace(self.program, sandbox=None, directory=None)  # for the tools that prepare the launch
        writable = _writable(sandbox, self.program.directory)
        users_path = env.get("PATH", os.defpath).split(os.pathsep)
        if request := packages.read_request(self.program):
            file, package = await packages.fetch(outside, request, writable, run)
            path, args = str(file), request.args
            if package is not None:
                _put_on_path(str(packages.programs_in(package)), env)
        else:
            path = await _behind_shim(path, outside, run)
        mounts = Mounts([*sandbox.read, *filter(None, [self.program.directory])], writable, package)
        mounts.add_program(path)
        mounts.add_script(_script(path, args, cwd))
        if interpreter := _interpreter(path, env):
            # The script's author chose this path, and a shim's manager runs unconfined. So it must be the user's own.
            if _SHIMS.fullmatch(interpreter) and os.path.dirname(interpreter) in users_path:
                interpreter = await _behind_shim(interpreter, outside, run)
                _put_on_path(os.path.dirname(interpreter), env)
            mounts.add_program(interpreter)
            if not os.access(path, os.X_OK) and request:  # npx would make it executable
                path, args = interpreter, (path, *args)
        mounts.add(*Path(env["HOME"]).glob(".local/lib/python*"))  # what `pip install --user` has put there
        if sandbox.network:
            mounts.add(*(os.path.join(cwd, env[name]) for name in _CERTIFICATES if env.get(name)))
        mounts.refuse_to_show(sandbox.hidden)
        lock = ("--lock-file", str(package / packages.IN_USE)) if package else ()
        words = [*mounts.arguments(cwd, env["HOME"]), *lock, "--", path, *args]
        if not sandbox.network:
            return Command(bwrap, [*_ISOLATION, *words], env)
        rules = _no_unix_sockets()
        return Command(bwrap, [*_ISOLATION, "--share-net", "--seccomp", str(rules), *words], env, (rules,))

    def exit_code(self, code: int) -> int:
        """Bubblewrap reports a fatal signal as a shell does."""
        return 128 - code if code - 128 in signal.valid_signals() else code

    def hint(self, stderr: str = "") -> str:
        if stderr.startswith("bwrap: ") and not stderr.startswith("bwrap: execvp"):
            return (
                " Its sandbox could not be set up, so it did not run. Bubblewrap needs user namespaces, which many "
                f"containers and some systems forbid. If they cannot be allowed, {_ELSEWHERE}."
            )
        confined = " It is confined. If it needs more files or the network, add to sandbox's read, write or network."
        return super().hint() + (confined if stderr else "")

    def _confined(self, env: dict[str, str]) -> dict[str, str]:
        """Take the desktop, the daemons and the proxy's password out of what the server inherits."""
        kept = {} if self._sandbox.network else dict(_OFFLINE)
        for name, value in env.items():
            if name in self.program.env:
                kept[name] = value
            elif name.upper().endswith("_PROXY"):
                if self._sandbox.network:
                    kept[name] = re.sub(r"(?s)^(\w+://)?.*@", r"\1", value)
            elif name.upper() not in _DROPPED:
                kept[name] = value
        home = kept.get("HOME", "")
        return kept if os.path.isabs(home) and home.strip("/") else {**kept, "HOME": "/tmp"}


def _find_bubblewrap() -> str:
    if sys.platform != "linux":
        raise LaunchError(f"a sandbox needs Linux. On this system, {_ELSEWHERE}")
    if (path := shutil.which("bwrap")) is None:
        raise LaunchError("a sandbox needs bubblewrap, which was not found. Install it (apt install bubblewrap)")
    return os.path.abspath(path)


def _writable(sandbox: Sandbox, directory: str | None) -> tuple[str, ...]:
    """The folder of ``directory_path`` can be written too, unless the user has named it for reading."""
    if directory is None or os.path.realpath(directory) in map(os.path.realpath, sandbox.read):
        return sandbox.write
    return (*sandbox.write, directory)


def _put_on_path(folder: str, env: dict[str, str]) -> None:
    env["PATH"] = os.pathsep.join([folder, env.get("PATH", os.defpath)])


async def _behind_shim(path: str, program: Program, run: Run) -> str:
    """A version manager's shim needs the manager's own files, so we ask the manager what it would run."""
    if not (shim := _SHIMS.fullmatch(path)):
        return path
    manager = shutil.which(shim["manager"], path=f"{shim['root']}/bin") or shim["manager"]
    return (await run(replace(program, executable=manager, args=("which", os.path.basename(path))))).strip()


def _interpreter(path: str, env: dict[str, str]) -> str | None:
    """The program that a script's first line names."""
    if not (line := re.match(r"#!\s*(/.*)", read_start(Path(path)))):
        return None
    first, *rest = line[1].split()
    name = next((word for word in rest if not word.startswith("-") and "=" not in word), None)
    return shutil.which(name, path=env.get("PATH")) if first.endswith("/env") and name else first


def _script(path: str, args: Sequence[str], cwd: str) -> str:
    """The file that an interpreter is asked to run, or else the program itself. Other arguments open nothing."""
    if INTERPRETER.fullmatch(os.path.basename(path)):
        for place, word in enumerate(args):
            if word in ("-m", "-c", "-e"):
                break
            if (place == 0 or _SCRIPT.fullmatch(word)) and os.path.isfile(script := os.path.join(cwd, word)):
                return script
    return path


def _no_unix_sockets() -> int:
    """A descriptor that holds a seccomp filter, which keeps a server from making Unix sockets.

    The display and the desktop's bus listen on abstract sockets. These belong to the network and not to a folder, so
    a server that has the host's network could reach them. Connected pairs of streams reach nothing, and are allowed.
    """
    if sys.platform != "linux" or platform.machine() not in _SYSTEM_CALLS:
        raise LaunchError(f"a sandbox with a network needs an x86-64 or 64-bit Arm processor. Here, {_ELSEWHERE}")
    processor, socket_call, pair_call = _SYSTEM_CALLS[platform.machine()]
    load, mask, if_equal, if_at_least, answer = 0x20, 0x54, 0x15, 0x35, 0x06
    # An instruction is a code, how many to skip if its test holds, how many if not, and a value.
    program = [
        (load, 0, 0, 4),  # the processor
        (if_equal, 0, 12, processor),
        (load, 0, 0, 0),  # the call
        (if_at_least, 10, 0, 0x40000000),  # the x32 numbers of the same calls
        (if_equal, 9, 0, _IO_URING_SETUP),  # another way to make a socket
        (if_equal, 0, 2, socket_call),
        (load, 0, 0, 16),  # the socket's family
        (if_equal, 6, 5, socket.AF_UNIX),
        (if_equal, 0, 4, pair_call),
        (load, 0, 0, 24),  # the pair's type; one for datagrams could send to any address
        (mask, 0, 0, 0xF),
        (if_equal, 1, 0, socket.SOCK_STREAM),
        (if_equal, 0, 1, socket.SOCK_SEQPACKET),
        (answer, 0, 0, 0x7FFF0000),  # allow
        (answer, 0, 0, 0x00050001),  # fail with EPERM
    ]
    descriptor = os.memfd_create("seccomp")
    os.pwrite(descriptor, b"".join(struct.pack("HBBI", *each) for each in program), 0)
    return descriptor
