"""The files that a confined server sees, as arguments for bubblewrap. It starts from an empty root."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..settings.sandbox import is_within
from .launcher import LaunchError

# Not all of /usr and /etc: programs keep keys in both, and a server that root starts could read /etc/shadow.
_SYSTEM = """
    /bin /sbin /lib /lib32 /lib64 /nix/store /sys/devices/system/cpu
    /usr/bin /usr/sbin /usr/lib /usr/lib32 /usr/lib64 /usr/libexec /usr/share /usr/include
    /usr/local/bin /usr/local/sbin /usr/local/lib /usr/local/lib64 /usr/local/libexec /usr/local/share
    /etc/alternatives /etc/ld.so.cache /etc/passwd /etc/group /etc/localtime /etc/timezone /etc/os-release /etc/fonts
    /etc/mime.types /etc/nsswitch.conf /etc/hosts /etc/resolv.conf /etc/gai.conf /etc/services /etc/protocols
    /etc/ssl/certs /etc/ssl/cert.pem /etc/ssl/openssl.cnf /etc/ca-certificates /etc/crypto-policies
    /etc/pki/ca-trust /etc/pki/tls/certs /etc/pki/tls/cert.pem /etc/pki/tls/openssl.cnf
""".split()  # noqa: SIM905
INTERPRETER = re.compile(r"(python|pypy|node|nodejs|bun|deno|tsx|ruby|perl|php|java|sh|bash|dash)[\d.]*t?")
_LIBRARIES = ("lib", "lib64", "libexec")
_ENVIRONMENT = ("bin", "include", "share", "ssl", "pyvenv.cfg", *_LIBRARIES)  # its folder may also be the project's

_READ, _WRITE, _SCRATCH, _EMPTY, _LINK, _FOLDER = "--ro-bind", "--bind", "--tmpfs", "empty", "--symlink", "--dir"


class Mounts:
    """Each file is at its real path, and the symbolic links that lead to it are made again.

    A server can plant a link wherever it can write. Such a link must not decide what its next launch sees.
    """

    def __init__(self, read: Sequence[str], write: Sequence[str], package: Path | None = None) -> None:
        """``package`` is the folder of a fetched package, whose author has chosen what is in it."""
        self._untrusted = [os.path.realpath(path) for path in (*write, package) if path]
        self._fixed = {"/proc": "--proc", "/dev": "--dev", "/tmp": _SCRATCH, "/run": _EMPTY}
        self._needed: dict[str, str] = {}  # these are left out where a folder above them already shows them
        for kind, paths in ((_READ, read), (_WRITE, write), (_READ, [str(package)] if package else [])):
            for path in paths:
                self._add_named(path, kind)
        self._pin_read_only_paths()
        self.add(*_SYSTEM)

    def add(self, *paths: str | Path) -> None:
        """Show these paths read-only, if they exist."""
        for path in filter(os.path.exists, paths):
            links, real = _links_to(path), os.path.realpath(path)
            # A virtual environment in a writable project has a link to its interpreter, which is no secret.
            is_interpreter = INTERPRETER.fullmatch(os.path.basename(real)) and os.path.isfile(real)
            if is_interpreter or not any(map(self._is_untrusted, links)):
                self._needed.update({**dict.fromkeys(links, _LINK), real: _READ})

    def add_program(self, path: str | Path) -> None:
        """Show a program, with the virtual environment or the interpreter's libraries that it belongs to."""
        self.add(path)
        for file in {Path(path), Path(os.path.realpath(path))}:
            prefix = file.parent.parent
            if os.path.isfile(prefix / "pyvenv.cfg") or os.path.isdir(prefix / "conda-meta"):
                self.add(*(prefix / name for name in _ENVIRONMENT), *self._editable_packages(prefix))
                self._add_interpreter(prefix / "bin" / "python")
                for home in re.findall(r"(?m)^home *= *(.+)", read_start(prefix / "pyvenv.cfg")):
                    self._add_interpreter(Path(home, "python3"))
            elif INTERPRETER.fullmatch(file.name):
                self._add_interpreter(file)

    def add_script(self, path: str | Path) -> None:
        """Show a script and the Node packages that it can import. Its folder often holds keys, and stays hidden."""
        self.add(path)
        folders = Path(os.path.realpath(path)).parents
        self.add(*(folder / name for folder in folders for name in ("node_modules", "package.json")))

    def refuse_to_show(self, hidden: Sequence[str]) -> None:
        shown = [path for path, kind in (self._needed | self._fixed).items() if kind in (_READ, _WRITE)]
        for path, other in itertools.product(hidden, shown):
            if is_within(path, other) or is_within(other, path):
                raise LaunchError(f"its sandbox denies {path!r}, but it needs {other!r} to run. Narrow denyRead")

    def arguments(self, cwd: str, home: str) -> list[str]:
        """Only ``/tmp`` and ``home`` take writes that are thrown away. Elsewhere a write is kept, or it fails."""
        links = dict.fromkeys([*_links_to(cwd), *_links_to(home)], _LINK)
        cwd, home = os.path.realpath(cwd), os.path.realpath(home)
        wanted = {cwd: _FOLDER, home: _SCRATCH, **links, **self._needed, **self._fixed}
        for path in list(wanted):
            for root in ("/tmp", home):
                # A project's folder is not scratch space. One such as ~/.cache is.
                if (top := _first_below(root, path)) and not os.path.basename(top).startswith("."):
                    wanted[top] = _EMPTY if wanted.get(top, _FOLDER) == _FOLDER else wanted[top]
        placed: dict[str, str] = {}
        for path in sorted(wanted):  # a folder comes before what is in it
            above = next((placed[str(each)] for each in Path(path).parents if str(each) in placed), None)
            if path in self._fixed or above not in (_READ, _WRITE):
                placed[path] = wanted[path]
        words = [word for path, kind in placed.items() for word in _mount(kind, path)]
        if placed.get("/") not in (_READ, _WRITE):
            placed["/"] = _EMPTY
        sealed = [word for path, kind in placed.items() if kind == _EMPTY for word in ("--remount-ro", path)]
        return [*words, *sealed, "--chdir", cwd]

    def _add_named(self, path: str, kind: str) -> None:
        if not os.path.exists(path):
            raise LaunchError(f"its sandbox names {path!r}, which does not exist. Create it, or give another")
        links, real = _links_to(path), os.path.realpath(path)
        if any(map(self._is_untrusted, links)) and not self._is_untrusted(real):
            raise LaunchError(
                f"its sandbox names {path!r}, behind a link that the server could change. "
                f"If you mean {real!r}, name that"
            )
        self._needed.update(dict.fromkeys(links, _LINK))
        self._fixed[real] = kind

    def _pin_read_only_paths(self) -> None:
        """A server could rename the folder above a read-only path, and make a new one. It cannot rename a mount."""
        for path in [path for path in self._fixed if self._fixed[path] == _READ]:
            kind = None
            for folder in map(str, reversed(Path(path).parents)):
                if (kind := self._fixed.get(folder, kind)) == _WRITE:
                    self._fixed[folder] = _WRITE

    def _add_interpreter(self, path: Path) -> None:
        real = Path(os.path.realpath(path))
        self.add(path)
        if real.parent.name == "bin" and real.is_file():
            self.add(*(real.parent.parent / name for name in _LIBRARIES))

    def _editable_packages(self, prefix: Path) -> Iterator[Path]:
        """An editable install names a whole project. Only the packages in it are shown."""
        if not self._is_untrusted(os.path.realpath(prefix)):
            for file in prefix.glob("lib/python*/site-packages/*.pth"):
                for folder in filter(os.path.isabs, read_start(file).splitlines()):
                    yield from (marker.parent for marker in Path(folder).glob("*/__init__.py"))

    def _is_untrusted(self, path: str) -> bool:
        return any(_first_below(folder, path) for folder in self._untrusted)


def _mount(kind: str, path: str) -> list[str]:
    if kind == _LINK:
        return [kind, os.readlink(path), path]
    return [kind, path, path] if kind in (_READ, _WRITE) else [_SCRATCH if kind == _EMPTY else kind, path]


def _first_below(folder: str, path: str) -> str | None:
    """The entry of ``folder`` that is or holds ``path``, if there is one."""
    start = folder.rstrip("/") + "/"
    return start + path[len(start) :].partition("/")[0] if path.startswith(start) and path != folder else None


def _links_to(path: str | Path) -> list[str]:
    """Every symbolic link that is followed on the way to the path."""
    links: list[str] = []
    paths = [Path(path)]
    for each in paths:  # it grows as we go
        for link in filter(os.path.islink, (each, *each.parents)):
            if (place := os.path.join(os.path.realpath(link.parent), link.name)) not in links:
                links.append(place)
                paths.append(Path(place).parent / os.readlink(place))
    return links


def read_start(path: Path) -> str:
    with contextlib.suppress(OSError):
        if path.is_file():  # a pipe that a server has put here would block us
            with path.open("rb") as file:
                return os.fsdecode(file.read(1 << 16))
    return ""
