"""npx and uvx for a confined server: packages of the test's own, and then published ones."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

import pytest
from confined import PROBE, ask, need_sandbox, reads, writes

from crewai_mcp_toolbox import MCPClient, MCPProcessError, MCPToolExecutionError
from crewai_mcp_toolbox.process import packages
from crewai_mcp_toolbox.settings import Program
from support import FIRST_DOWNLOAD, need, only_on, run_python

pytestmark = only_on("linux", "bubblewrap")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Every test that starts a server needs this."""
    need_sandbox()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


def npm_package(folder, **manifest):
    """The probe as an npm package. npm takes a program in any language."""
    folder.mkdir(parents=True)
    (folder / "serve").write_text(f"#!{sys.executable} -S\n{PROBE.read_text()}")
    (folder / "package.json").write_text(
        json.dumps({"name": "@us/probe", "version": "1.0.0", "bin": "serve", **manifest})
    )
    return folder


def wheel(folder, version="1.0", **files):
    info = f"probe-{version}.dist-info"
    files |= {
        "probe.py": PROBE.read_text() + f"\nsys.probe_version = {version!r}",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: probe\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": "[console_scripts]\nprobe = probe:main\n",
        f"{info}/RECORD": "",
    }
    with zipfile.ZipFile(folder / f"probe-{version}-py3-none-any.whl", "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)


def uvx(folder, *words):
    return MCPClient(need("uvx"), ["--no-index", f"--find-links={folder}", "-p", sys.executable, *words], sandbox=True)


def test_npx_runs_no_install_script_and_the_server_cannot_change_its_package(tmp_path, cache):
    scripts = dict.fromkeys(("preinstall", "install", "postinstall", "prepare"), f"touch {tmp_path}/ran")
    with tarfile.open(tmp_path / "probe.tgz", "w:gz") as archive:
        archive.add(npm_package(tmp_path / "source", scripts=scripts), "package")
    (tmp_path / ".npmrc").write_text("//registry.test/:_authToken=token\n")
    env = {"npm_config_cache": tmp_path / "npm", "npm_config_offline": "true"}
    with MCPClient(need("npx"), ["-y", "./probe.tgz", "--flag"], cwd=tmp_path, env=env, sandbox=True) as client:
        script, *args = ask(client, "sys.argv")
        assert args == ["--flag"] and Path(script).is_relative_to(cache) and not writes(client, script)
        assert (tmp_path / "npm").exists() and not ask(client, f"os.path.exists('{tmp_path}/npm')")
        assert reads(client, ".npmrc") is None and not list(cache.rglob(".npmrc"))
        client.restart()
        assert ask(client, "sys.argv[0]") == script
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("words", [["@us/probe"], ["./node_modules/@us/probe"], ["--package=@us/probe", "--", "probe"]])
def test_npx_prefers_the_projects_own_package(tmp_path, cache, words):
    package = npm_package(tmp_path / "node_modules" / "@us" / "probe")
    (tmp_path / "node_modules" / ".bin").mkdir()
    (tmp_path / "node_modules" / ".bin" / "probe").symlink_to("../@us/probe/serve")
    with MCPClient(need("npx"), words, cwd=tmp_path, env={"npm_config_offline": "true"}, sandbox=True) as client:
        assert ask(client, "os.path.realpath(sys.argv[0])") == str(package / "serve")
    assert not cache.exists()


@pytest.mark.parametrize("names_registry", [pytest.param(False, marks=pytest.mark.slow), True])
def test_an_npmrc_that_the_server_could_have_written_does_not_steer_npm(tmp_path, cache, names_registry):
    with tarfile.open(tmp_path / "probe.tgz", "w:gz") as archive:
        archive.add(npm_package(tmp_path / "source"), "package")
    (project := tmp_path / "project").mkdir()
    (project / "package.json").write_text("{}")
    (project / ".npmrc").write_text(f"logs-dir={tmp_path}/logs\n" + "@us:registry=http://127.0.0.1:1" * names_registry)
    env = {"npm_config_cache": tmp_path / "npm", "npm_config_offline": "true"}
    client = MCPClient(need("npx"), ["../probe.tgz"], cwd=project, env=env, sandbox={"write": [project]})
    refusal = pytest.raises(MCPProcessError, match=r"could change.*--registry")
    with refusal if names_registry else contextlib.nullcontext(), client:
        assert ask(client, "1") == 1
    assert not (tmp_path / "logs").exists()


def test_uvx_runs_none_of_the_package_outside_and_fetches_it_once(tmp_path, cache):
    wheel(tmp_path, **{"hook.pth": f"import os; os.system('touch {tmp_path}/ran')\n"})
    with uvx(tmp_path, "--from", "probe==1.0", "probe", "-x") as client:
        assert ask(client, "sys.argv[1:]") == ["-x"] and not writes(
            client, ask(client, "sys.modules['probe'].__file__")
        )
        assert not ask(client, f"os.path.exists('{cache}/uv')")
        next(tmp_path.glob("*.whl")).unlink()
        client.restart()
    assert not (tmp_path / "ran").exists() and list(cache.glob("crewai-mcp-toolbox/**/probe.*.pyc"))


@pytest.mark.slow
def test_latest_is_looked_up_once_a_day_and_kept_if_that_fails(tmp_path, cache):
    def version(*, a_day_later):
        for current in cache.glob("*/packages-1/*/current") if a_day_later else ():
            os.utime(current, (0, 0))
        with uvx(tmp_path, "probe@latest") as client:
            return ask(client, "sys.probe_version")

    wheel(tmp_path)
    assert version(a_day_later=False) == "1.0"
    wheel(tmp_path, "2.0")
    with uvx(tmp_path, "probe@latest") as running:
        assert (ask(running, "sys.probe_version"), version(a_day_later=True)) == ("1.0", "2.0")
        assert reads(running, ask(running, "sys.modules['probe'].__file__"))  # its files outlast the upgrade
    for file in tmp_path.glob("*.whl"):
        file.unlink()
    assert version(a_day_later=True) == "2.0" and len(list(cache.glob("*/packages-1/*/tmp*"))) == 1


@pytest.mark.parametrize(
    ("command", "is_looked_up"),
    [("npx @a/b", True), ("npx a@latest", True), ("npx a@1.0", False), ("npx a.tgz", False), ("uvx a", False)],
)
def test_only_what_the_launcher_would_update_is_looked_up_again(tmp_path, command, is_looked_up):
    (tmp_path / "current").mkdir()
    (tmp_path / "current" / packages.IN_USE).touch()
    os.utime(tmp_path / "current", (0, 0))
    executable, *args = command.split()
    request = packages.read_request(Program(executable, tuple(args), {}, None, False, None))
    assert packages._is_ready(tmp_path, request) != is_looked_up


def test_a_package_whose_files_were_cleaned_away_is_fetched_again(tmp_path, cache):
    wheel(tmp_path)
    with uvx(tmp_path, "probe") as client:
        for file in [path for path in cache.glob("*/packages-1/*/tmp*/**/*") if path.is_file()]:
            file.unlink()
        client.restart()
        assert ask(client, "1") == 1


def test_replicas_share_one_fetch(tmp_path, cache):
    wheel(tmp_path)
    words = ["tool", "run", "--no-index", "-f", tmp_path, "-p", sys.executable, "probe"]
    with MCPClient(need("uv"), words, replicas=3, sandbox=True) as client:
        assert ask(client, "1") == 1 and len(list(cache.glob("*/packages-1/*/tmp*"))) == 1


def test_what_would_run_a_packages_code_outside_is_refused(tmp_path, cache):
    (tmp_path / "setup.py").write_text(f"open('{tmp_path}/ran', 'w')")
    with pytest.raises(MCPProcessError, match=r"(?s)could not be fetched.*Install the server yourself.*uv said"):
        uvx(tmp_path, "--from", tmp_path, "probe").start()
    with pytest.raises(MCPProcessError, match="option --with-editable cannot be used with a sandbox"):
        uvx(tmp_path, "--with-editable", tmp_path, "probe").start()
    assert not (tmp_path / "ran").exists()


def test_a_fetch_that_hangs_ends_at_the_timeout_or_at_close(cache):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        words = ["--default-index", f"http://127.0.0.1:{silent.getsockname()[1]}", "-p", sys.executable, "probe"]
        client = MCPClient(need("uvx"), words, sandbox=True)
        call = client.submit("evaluate")
        with silent.accept()[0]:
            client.close()
        assert "closed" in str(call.exception(0))
        with pytest.raises(MCPProcessError, match="worker_startup_timeout"):
            MCPClient("uvx", words, sandbox=True, config={"worker_startup_timeout": 0.3}).start()


@pytest.mark.parametrize(
    ("command", "package"),
    [
        ("npx -y @a/b@1 --port 1", "@a/b@1"),
        ("/usr/bin/npx --registry URL -p a b", "a"),
        ("uvx --python 3.12 --with c a==1 b", "a==1"),
        ("uv run a", None),
    ],
)
def test_the_package_is_told_from_the_options(command, package):
    executable, *args = command.split()
    assert packages.package_of(Program(executable, tuple(args), {}, None, False, None)) == package


def use_the_real_servers(home):
    os.chdir(home)
    os.environ.update(HOME=home, XDG_CACHE_HOME=f"{home}/.cache")
    shown, hidden = Path(home, "shown"), Path(home, "hidden")
    for folder in (shown, hidden):
        subprocess.run(["git", "init", "-q", folder], check=True)
        (folder / "a.txt").write_text("text")
    servers = {
        "files": {"directory_path": shown, "args": [home], "sandbox": True},  # the server itself would allow both
        "git": {"command": "uvx mcp-server-git", "sandbox": {"write": [shown]}},
    }
    with MCPClient(servers=servers, config=FIRST_DOWNLOAD) as client:
        client.call_tool("files_write_file", {"path": f"{shown}/b.txt", "content": "written"})
        client.call_tool("git_git_add", {"repo_path": str(shown), "files": ["b.txt"]})
        assert "new file:   b.txt" in client.call_tool("git_git_status", {"repo_path": str(shown)}).text
        with pytest.raises(MCPToolExecutionError, match=r"ENOENT|does not exist"):
            client.call_tool("files_read_text_file", {"path": f"{hidden}/a.txt"})
        with pytest.raises(MCPToolExecutionError):
            client.call_tool("git_git_status", {"repo_path": str(hidden)})
    assert (shown / "b.txt").read_text() == "written"


def as_each_user(own, other):
    """Root goes first, which also imports all that is needed from a Python that others may be unable to read."""
    use_the_real_servers(own)
    if os.geteuid() == 0:
        os.chown(other, 65534, 65534)
        os.setgroups([]), os.setgid(65534), os.setuid(65534)
        use_the_real_servers(other)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_real_filesystem_and_git_servers_as_root_and_as_an_ordinary_user(tmp_path, cache):
    need("git")
    with tempfile.TemporaryDirectory() as home:  # pytest's own folders are closed to other users
        for program in ("uv", "uvx"):  # and so may be the folder that these are in
            shutil.copy(need(program), home)
        code = f"import {__name__} as test; test.as_each_user({str(tmp_path)!r}, {home!r})"
        path = os.pathsep.join([home, os.path.dirname(need("npx")), os.environ["PATH"]])
        run_python("-c", code, env={**os.environ, "PATH": path, "PYTHONPATH": os.pathsep.join(sys.path)})
