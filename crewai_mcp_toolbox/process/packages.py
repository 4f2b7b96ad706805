"""``npx`` and ``uvx`` for a confined server, which cannot fetch its own package.

The package is installed once, into a folder of ours, with none of its code run outside a sandbox. The server then
runs straight from that folder, and sees neither the user's caches nor the registry's credentials. Running the launcher
itself to fill its cache would not do: uvx starts the package's Python, which runs any ``.pth`` file that it ships.
"""

import contextlib
import hashlib
import json
import os
import re
import shutil
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ..helpers.threads import in_thread
from ..settings import Program
from ..settings.sandbox import Sandbox
from .launcher import LaunchError, Run, find_program
from .mounts import read_start

_LATEST_SECONDS = 24 * 3600  # how often we look for a newer version, where the launcher would at every start
_NPM_NAME = re.compile(r"(@[\w.-]+/)?\w[\w.-]*(?<!\.tgz)")
IN_USE = ".in-use"  # each sandbox holds a shared lock on this file of its package
_INSTALL_IT = "Install the server yourself, and make its own program the command"
# Options that we know to run no code. The installer gets them as they are, but for the first two kinds.
_NAMING = {"npx": ("-p", "--package"), "uvx": ("--from",)}
_DROPPED = ("-y", "--yes", "-q", "--quiet", "--silent", "--isolated", "--compile-bytecode", "--no-build")
_FLAGS = {
    "npx": "--offline --prefer-offline --prefer-online --ignore-scripts --no-audit --no-fund",
    "uvx": "--offline --no-index -n --no-cache --refresh --no-config --no-progress --native-tls --system-certs",
}
_WITH_VALUE = {
    "npx": "--registry --cache --userconfig --loglevel",
    "uvx": """
        -w --with --with-requirements -c --constraints --overrides -p --python --index --default-index -i --index-url
        --extra-index-url -f --find-links --index-strategy --keyring-provider --resolution --prerelease
        --exclude-newer --cache-dir --refresh-package --config-file
    """,
}


@dataclass(frozen=True)
class Request:
    """A command line of npx or uvx, taken apart."""

    tool: str
    options: tuple[str, ...]
    packages: tuple[str, ...]
    command: str | None  # None where the package decides
    args: tuple[str, ...]
    npmrc: Path | None = None  # the project's settings for npm


def read_request(program: Program) -> Request | None:
    """None for any other program. Raises LaunchError for an option whose effect we cannot reproduce."""
    tool, words = os.path.basename(program.executable), list(program.args)
    if tool == "uv" and words[:2] == ["tool", "run"]:
        tool, words = "uvx", words[2:]
    if tool not in _NAMING:
        return None
    options: list[str] = []
    packages: list[str] = []
    while words and words[0].startswith("-") and (word := words.pop(0)) != "--":
        name, equals, value = word.partition("=")
        if name in (*_NAMING[tool], *_WITH_VALUE[tool].split()):
            value = value if equals or not words else words.pop(0)
            packages += [value] if name in _NAMING[tool] else []
            options += [] if name in _NAMING[tool] else [name, value]
        elif name in _FLAGS[tool].split():
            options.append(name)
        elif name not in _DROPPED:
            raise LaunchError(f"{tool}'s option {name} cannot be used with a sandbox. {_INSTALL_IT}")
    if not words:
        raise LaunchError(f"{tool} is given nothing to run. Add the server's package to args")
    return Request(tool, tuple(options), tuple(packages or words[:1]), words[0] if packages else None, tuple(words[1:]))


def package_of(program: Program) -> str | None:
    """The package that npx or uvx is asked for, as it is written."""
    with contextlib.suppress(LaunchError):
        if request := read_request(program):
            return request.packages[0]
    return None


async def fetch(program: Program, request: Request, writable: Sequence[str], run: Run) -> tuple[Path, Path | None]:
    """The file to run, and the folder that it was installed in. There is none if npx would use a local package."""
    if request.tool == "npx" and (local := _local_npm_program(program, request)):
        return local, None
    if request.tool == "npx":
        request = replace(request, npmrc=_project_npmrc(program, request, writable))
    import filelock  # these are slow to import, and few servers need them
    import platformdirs

    place = platformdirs.user_cache_path("crewai-mcp-toolbox") / "packages-1" / _digest(program, request)
    place.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not _is_ready(place, request):
        # The holder's start has a deadline, and so has ours, which cancels this wait.
        async with filelock.AsyncFileLock(place / "lock", run_in_executor=False):
            if not _is_ready(place, request):
                await _install(place, program, request, run)
    folder = (place / "current").resolve()
    return (_npm_program if request.tool == "npx" else _uv_program)(folder, request), folder


def programs_in(folder: Path) -> Path:
    """Where the programs of an installed package and of its dependencies are."""
    return folder / "node_modules" / ".bin" if (folder / "node_modules").is_dir() else _venv(folder) / "bin"


def _digest(program: Program, request: Request) -> str:
    """All that decides what is installed. A local archive counts with its date, since its name may stay the same."""
    files = [Path(program.cwd or "", word.removeprefix("file:")) for word in (*request.packages, *request.options)]
    dates = [(str(file), file.stat().st_mtime) for file in files if os.path.isfile(file)]
    settings = [item for item in sorted(program.env.items()) if item[0].upper().startswith(("NPM_CONFIG_", "UV_"))]
    parts = [find_program(program), request.options, request.packages, dates, settings, request.npmrc]
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:24]


def _is_ready(place: Path, request: Request) -> bool:
    if not ((current := place / "current") / IN_USE).exists():
        return False
    follows_latest = any(
        package.endswith("@latest") or (request.tool == "npx" and _NPM_NAME.fullmatch(package))
        for package in request.packages
    )
    return not follows_latest or time.time() - current.stat().st_mtime < _LATEST_SECONDS


async def _install(place: Path, program: Program, request: Request, run: Run) -> None:
    """Install into a new folder, and point ``current`` at it only once it is whole."""
    await _remove_unused(place)  # a start that failed or timed out leaves its folder
    current, folder = place / "current", Path(tempfile.mkdtemp(dir=place))
    if had_one := (current / IN_USE).exists():
        os.utime(current)  # first, so that a registry that is down holds up one start a day at most
    try:
        await (_install_npm if request.tool == "npx" else _install_uv)(folder, program, request, run)
    except LaunchError as error:
        if not had_one:
            how = "no install script or build is run for a confined server"
            raise LaunchError(f"its package could not be fetched, and {how}. {_INSTALL_IT}. {error}") from None
    else:
        if not had_one or _versions(folder) != _versions(current):
            (folder / "link").symlink_to(folder.name)
            (folder / IN_USE).touch()
            (folder / "link").replace(current)
    await _remove_unused(place)


async def _remove_unused(place: Path) -> None:
    for folder in place.glob("tmp*"):
        if folder.name != (place / "current").resolve().name and not _is_in_use(folder):
            await in_thread(partial(shutil.rmtree, folder, ignore_errors=True))


def _is_in_use(folder: Path) -> bool:
    """A server that runs from an older version may still load more of its files."""
    try:
        with open(folder / IN_USE, "r+b") as file:
            os.lockf(file.fileno(), os.F_TLOCK, 0)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return False


def _versions(folder: Path) -> object:
    distributions = sorted(path.name for path in folder.glob("*/lib/python*/site-packages/*.dist-info"))
    return distributions or _json(folder / "node_modules" / ".package-lock.json").get("packages")


def _beside(program: Program, name: str) -> str:
    """npm or uv, from the same installation as the launcher."""
    sibling = Path(find_program(program) or "").with_name(name)
    return str(sibling) if sibling.exists() else name


async def _install_npm(folder: Path, program: Program, request: Request, run: Run) -> None:
    if any(os.path.isdir(_npm_folder(program, package) or "") for package in request.packages):
        raise LaunchError("npm would run the scripts of a package that is a folder")
    # A dependency from git would be built, whatever --ignore-scripts says. Older npms lack allow-git.
    safely = ("--ignore-scripts", "--git=false", "--no-audit", "--no-fund", "--no-global", "--save")
    args = ("install", *request.options, "--prefix", str(folder), *safely, "--", *request.packages)
    if request.npmrc:  # it may name a private registry, and npm reads the one in --prefix
        (folder / ".npmrc").symlink_to(request.npmrc)
    env = {**program.env, "npm_config_allow_git": "none"}
    await run(replace(program, executable=_beside(program, "npm"), args=args, env=env))
    (folder / ".npmrc").unlink(missing_ok=True)
    (folder / "package-lock.json").unlink(missing_ok=True)


async def _install_uv(folder: Path, program: Program, request: Request, run: Run) -> None:
    args = ("tool", "install", *request.options, "--no-build", "--no-compile-bytecode", "--", *request.packages)
    env = {**program.env, "UV_TOOL_DIR": str(folder), "UV_TOOL_BIN_DIR": str(folder / "bin")}
    await run(replace(program, executable=_beside(program, "uv"), args=args, env=env))
    (_venv(folder) / "uv-receipt.toml").unlink(missing_ok=True)  # it may hold an index's address
    # The folder will be read-only, so without this Python would compile the package anew at every start.
    python, args = str(_venv(folder) / "bin" / "python"), ("-I", "-S", "-m", "compileall", "-qq", "-j0", str(folder))
    with contextlib.suppress(LaunchError):  # packages ship templates and other files that do not compile
        await run(Program(python, args, {}, "/", False, None, sandbox=Sandbox(write=(str(folder),))))


def _venv(folder: Path) -> Path:
    return next((marker.parent for marker in folder.glob("*/pyvenv.cfg")), folder)


def _uv_program(folder: Path, request: Request) -> Path:
    name = request.command or re.split(r"[\[@<>=!~ ]", request.packages[0])[0]
    for path in (_venv(folder) / "bin" / os.path.basename(each) for each in (name, _venv(folder).name)):
        if path.is_file() and (path.name == name or not request.command):
            return path
    raise LaunchError(f"its package has no program {name!r}. Name both, as in: uvx --from PACKAGE PROGRAM")


def _npm_program(folder: Path, request: Request) -> Path:
    modules = folder / "node_modules"
    if request.command is None:
        return _bin_of(modules / next(iter(_json(folder / "package.json").get("dependencies", ())), ""))
    if not (path := modules / ".bin" / request.command).is_file():
        raise LaunchError(f"its package has no program {request.command!r}. Check the word after the options of npx")
    return path


def _bin_of(package: Path) -> Path:
    """npx's rule: a package's only program, or else the one that has the package's name."""
    manifest = _json(package / "package.json")
    name, given = str(manifest.get("name")).rpartition("/")[2], manifest.get("bin") or {}
    programs = {key: str(path) for key, path in given.items()} if isinstance(given, dict) else {name: str(given)}
    chosen = next(iter(programs.values())) if len(set(programs.values())) == 1 else programs.get(name)
    if chosen is None or not (path := (package / chosen).resolve()).is_relative_to(package.resolve()):
        raise LaunchError("it is not clear which program of its package to run. Write: npx -p PACKAGE PROGRAM")
    return path


def _local_npm_program(program: Program, request: Request) -> Path | None:
    """npx prefers a package of the project, or a global one. The registry may have a stranger's of the same name."""
    package = request.packages[0]
    if folder := _npm_folder(program, package):
        return _bin_of(folder) if folder.is_dir() and request.command is None else None
    everywhere = Path(find_program(program) or "").parent.parent / "lib"
    for modules in (folder / "node_modules" for folder in (*_folders_above(program), everywhere)):
        link = modules / ".bin" / (request.command or package)
        if all(os.path.isfile(modules / each / "package.json") for each in request.packages):
            return _bin_of(modules / package) if request.command is None else link
        if request.command is None and os.path.isfile(link):
            return link
    return None


def _npm_folder(program: Program, package: str) -> Path | None:
    is_path = package.startswith(("file:", ".", "/"))
    return Path(program.cwd or "", package.removeprefix("file:")) if is_path else None


def _project_npmrc(program: Program, request: Request, writable: Sequence[str]) -> Path | None:
    """npm runs unconfined, so it must not take its settings from a file that the server can write."""
    markers = (folder / name for folder in _folders_above(program) for name in ("package.json", "node_modules"))
    npmrc = next(filter(os.path.exists, markers), Path(program.cwd or "/", "package.json")).with_name(".npmrc")
    if not os.path.isfile(npmrc):
        return None
    places = (npmrc.parent.resolve() / npmrc.name, npmrc.resolve())
    if not any(place.is_relative_to(os.path.realpath(folder)) for place in places for folder in writable):
        return npmrc
    # If it were passed over in silence, a private package's name would be looked up in the public registry.
    if re.search(r"(?m)^\s*(@\S+:)?registry\s*=", read_start(npmrc)) and "--registry" not in request.options:
        raise LaunchError(
            f"{npmrc} names a registry, but the server could change that file. "
            "Give npx the option --registry, or take the file out of sandbox's write"
        )
    return None


def _folders_above(program: Program) -> tuple[Path, ...]:
    return (cwd := Path(program.cwd or "/"), *cwd.parents)


def _json(path: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError):
        if path.is_file() and isinstance(content := json.loads(path.read_bytes()), dict):
            return content
    return {}
