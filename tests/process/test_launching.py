"""Finding a program, its environment, and what Windows needs at a launch."""

import asyncio
import json
import os
import re
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from crewai_mcp_toolbox import MCPClient, MCPConfigError, MCPProcessError
from crewai_mcp_toolbox.process import LaunchError, windows
from crewai_mcp_toolbox.process.launcher import Launcher, environment, find_on_windows
from crewai_mcp_toolbox.settings import Program
from support import BARE_PYTHON, only_on, until, windows_lacks

needs_cmd = only_on("win32", "batch files")
needs_jobs = only_on("win32", "job objects")
ARGUMENTS = [
    "-y",
    "two words",
    "pkg@^1",
    "https://example.com/a%20b%2Fc?x=1&y=2",
    "50%",
    "%PATH%",
    "!PATH!",
    "a|b<c>(d),e;f=g",
    '{"and": "a & b", "quote": "\\""}',
    "C:\\a folder\\",
    "",
    "caf\xe9 \u65e5",
]


def program(executable, **env):
    return Program(executable=executable, args=(), env=env, cwd=None, inherit_env=False, directory=None)


@pytest.mark.parametrize("name", ["docker", "/usr/bin/podman", r"C:\Program Files\Docker\Docker.exe"])
def test_container_tools_alone_learn_where_their_daemon_is(monkeypatch, name):
    daemon = dict.fromkeys(["DOCKER_HOST", "DOCKER_CONTEXT", "DOCKER_CERT_PATH", "CONTAINER_HOST"], "somewhere")
    for variable, value in {**daemon, "DOCKER_PASSWORD": "secret"}.items():
        monkeypatch.setenv(variable, value)
    assert daemon.items() <= environment(program(name)).items()
    assert "DOCKER_PASSWORD" not in environment(program(name))
    assert environment(program(name, DOCKER_HOST="mine"))["DOCKER_HOST"] == "mine"
    assert not daemon.keys() & environment(program("npx")).keys()


@pytest.mark.parametrize("more", [{}, {"inherit_env": True}], ids=["safe base", "inherited"])
@pytest.mark.parametrize("asked", [False, True], ids=["dict", "function"])
def test_none_withholds_a_variable_in_both_spellings(faulty, monkeypatch, more, asked):
    for name in ("HTTPS_PROXY", "https_proxy", "ALL_PROXY"):
        monkeypatch.setenv(name, "http://me:hunter22@proxy.test:3128")
    env = {"HTTPS_PROXY": None, "UNSET": None}
    with faulty().client(env=(lambda: env) if asked else env, **more) as client:
        names = {name.upper() for name in json.loads(client.call_tool("env").text)["env"]}
    assert "ALL_PROXY" in names and not names & env.keys()


def test_a_browser_server_gets_its_display(monkeypatch):
    display = {"DISPLAY": ":77", "WAYLAND_DISPLAY": "wayland-7", "XAUTHORITY": "/run/user/7/xauth"}
    for name, value in display.items():
        monkeypatch.setenv(name, value)
    assert display.items() <= environment(program("npx")).items()


def test_an_entry_withholds_a_shared_variable(faulty):
    servers = {"a": {**faulty().entry, "env": {"TEAM": None}}, "b": faulty().entry}
    with MCPClient(servers=servers, env={"TEAM": "blue"}) as client:
        assert ["TEAM" in json.loads(client.call_tool(f"{name}_env").text)["env"] for name in "ab"] == [False, True]


def test_a_bare_python_that_is_missing_points_to_this_one(tmp_path):
    with pytest.raises(MCPProcessError, match=rf"not found.*sys.executable \({re.escape(sys.executable)}\)"):
        MCPClient("python3 server.py", env={"PATH": str(tmp_path)}).start()


@windows_lacks("symbolic links for ordinary users")
def test_a_bare_python_that_fails_says_which_one_it_was(tmp_path):
    (python := tmp_path / "python").symlink_to(os.path.realpath(sys.executable))
    with pytest.raises(MCPProcessError, match=rf"(?s)'python' is {python}\..*sys.executable.*No module named"):
        MCPClient("python -c 'import absent'", env={"PATH": str(tmp_path)}).start()
    with pytest.raises(MCPProcessError) as caught:
        MCPClient(python, ["-c", "import absent"]).start()
    assert "sys.executable" not in str(caught.value)


def test_directory_path_says_when_it_creates_its_folder(tmp_path, caplog):
    launcher = Launcher(replace(program(sys.executable), directory=str(tmp_path / "new" / "data")))
    for _ in range(2):
        asyncio.run(launcher.command(None))
    assert (tmp_path / "new" / "data").is_dir() and caplog.text.count("did not exist, so it was created") == 1


@pytest.mark.parametrize(
    "wrong", ["true", {"reed": []}, {"read": "/data"}, {"write": [""]}, {"read": [7]}, {"network": ["example.com"]}]
)
def test_a_wrong_sandbox_is_refused(wrong):
    with pytest.raises(MCPConfigError, match="sandbox"):
        MCPClient("python", sandbox=wrong)


def test_on_other_systems_than_linux_a_confined_server_does_not_start(faulty, monkeypatch):
    if sys.platform == "linux":
        monkeypatch.setattr("crewai_mcp_toolbox.process.sandbox.sys", SimpleNamespace(platform="darwin"))
    server = faulty()
    with pytest.raises(MCPProcessError, match=r"needs Linux.*container"):
        server.client(sandbox={"write": [server.folder]}).start()
    assert server.launches() == []


def test_on_windows_npx_is_the_batch_file_and_never_one_in_the_hosts_directory(tmp_path, monkeypatch):
    (node := tmp_path / "node").mkdir()
    for path in (node / "npx", node / "npx.cmd", node / "npx.ps1", node / "python3.11.exe", tmp_path / "npx.exe"):
        path.touch()
    monkeypatch.chdir(tmp_path)
    folders = ["", f'"{node}"']
    assert find_on_windows("npx", folders) == find_on_windows("npx.cmd", folders) == str(node / "npx.cmd")
    assert find_on_windows("python3.11", folders) == str(node / "python3.11.exe")
    assert find_on_windows("npx.ps1", folders) is None


@only_on("win32", "variable names without case")
def test_a_variable_replaces_the_hosts_in_any_case():
    env = environment(program("npx", Path="mine", SystemRoot="there"))
    assert sorted(value for name, value in env.items() if name.upper() in ("PATH", "SYSTEMROOT")) == ["mine", "there"]


@pytest.mark.parametrize(
    ("argument", "written"),
    [
        ("@scope/name", "@scope/name"),
        ("", '""'),
        ("pkg@^1", '"pkg@^1"'),
        ("a=1&b", '"a=1&b"'),
        ("%OS%", '"%%cd:~,%OS%%cd:~,%"'),
        ('a"b', '"a""b"'),
        ('a\\"b\\c\\', '"a\\\\""b\\c\\\\"'),
    ],
)
def test_how_an_argument_is_written_for_cmd(argument, written):
    line = windows.batch_command_line("cmd.exe", r"C:\a b\npx.cmd", [argument])
    assert line == f'"cmd.exe" /d /e:on /v:off /s /c ""C:\\a b\\npx.cmd" {written}"'


@pytest.mark.parametrize(
    ("argument", "cause"), [("a\nb", "line break"), ("a\r", "line break"), ("x" * 9000, "8191")], ids=range(3)
)
def test_what_cmd_cannot_pass_is_refused(argument, cause):
    with pytest.raises(LaunchError, match=f"{cause}.*Pass the value in env"):
        windows.batch_command_line("cmd.exe", "npx.cmd", [argument])


@needs_cmd
def test_a_batch_launcher_passes_its_arguments_as_text_and_is_ended_with_its_child(faulty, tmp_path):
    server = faulty()
    (folder := tmp_path / "Program Files (x86)").mkdir()
    (folder / "npx").write_text("#!/bin/sh\n")
    (folder / "npx.cmd").write_text(f'@ECHO OFF\nSETLOCAL\n"{BARE_PYTHON}" %*\n')
    with MCPClient("npx", [*server.args, *ARGUMENTS], env={"PATH": str(folder)}) as client:
        assert json.loads(client.call_tool("env").text)["argv"] == ARGUMENTS
        assert client.status()[0].pid != server.launches()[0]
    assert server.survivors() == []


@needs_jobs
def test_a_child_that_is_started_at_once_is_in_the_job(faulty, monkeypatch):
    """Joining the job is held up for longer than the server needs to start its children."""
    server, join = faulty({"children": True}), windows.ProcessTree._join_job

    def join_late(tree, pid):
        with pytest.raises(AssertionError):
            until(lambda: server.journal("child"), 2)
        join(tree, pid)

    monkeypatch.setattr(windows.ProcessTree, "_join_job", join_late)
    with server.client():
        assert len(server.survivors()) == 5
    assert server.survivors() == []


@needs_jobs
def test_a_process_that_cannot_join_a_job_never_runs(faulty, monkeypatch):
    server, assign = faulty(), windows.win32job.AssignProcessToJobObject
    monkeypatch.setattr(windows.win32job, "AssignProcessToJobObject", lambda job, process: assign(0, process))
    with pytest.raises(MCPProcessError, match=r"job object.*\(6, "):
        server.client().start()
    assert server.launches() == []
