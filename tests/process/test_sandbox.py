"""What a confined server can and cannot reach, on folders and listeners of the test's own, and its supervision."""

import contextlib
import os
import pickle
import shutil
import socket
import subprocess
import sys
import uuid

import psutil
import pytest
from confined import PROBE, ask, need_sandbox, probe, reads, why_not_here, writes

from crewai_mcp_toolbox import MCPClient, MCPConnectionError, MCPProcessError
from support import alive, kill, need, only_on, until

pytestmark = only_on("linux", "bubblewrap")


@pytest.fixture
def folders(tmp_path):
    """Three folders with a file each. The last lies within the second."""
    paths = [tmp_path / "hidden", tmp_path / "out", tmp_path / "out" / "in put"]
    for path in paths:
        path.mkdir()
        (path / "file").write_text("text")
    return paths


def descendants(client):
    return [process.pid for process in psutil.Process(client.status()[0].pid).children(recursive=True)]


@pytest.mark.parametrize("confined", [True, False], ids=["confined", "control"])
def test_only_the_named_folders_are_seen_and_only_some_written(folders, confined):
    hidden, out, given = folders
    (out / "link").symlink_to(hidden / "file")
    with probe(confined and {"read": [given], "write": [out]}, cwd=hidden) as client:
        assert (reads(client, given / "file"), writes(client, out / "file")) == ("text", True)
        beyond = [hidden / "file", "file", out / "link", out / ".." / "hidden" / "file", PROBE.with_name("faulty.py")]
        assert [reads(client, path) is None for path in beyond] == [confined] * 5
        # No write may seem to work and then vanish.
        places = [given / "file", hidden / "new", "relative", hidden.parent / "new"]
        assert [not writes(client, path) for path in places] == [confined] * 4
        assert ask(client, "os.getcwd()") == str(hidden)
    assert ((out / "file").read_text(), (given / "file").read_text() == "text") == ("changed", confined)


def test_a_read_only_folder_within_a_writable_one_cannot_be_moved_aside(tmp_path):
    (hooks := tmp_path / ".git" / "hooks").mkdir(parents=True)
    with probe({"write": [tmp_path], "read": [hooks]}, cwd=tmp_path) as client:
        assert writes(client, ".git/index") and not writes(client, ".git/hooks/pre-commit")
        assert [ask(client, f"os.rename({name!r}, 'aside') or 1") for name in (".git", ".git/hooks")] == [None, None]


def test_home_and_tmp_are_scratch_space(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".netrc").write_text("password")
    name = f"/tmp/{uuid.uuid4().hex}"
    with probe() as client:
        assert ask(client, "os.environ['HOME']") == str(tmp_path) and reads(client, tmp_path / ".netrc") is None
        assert writes(client, tmp_path / ".netrc") and writes(client, name)
    assert (tmp_path / ".netrc").read_text() == "password" and not os.path.exists(name)


def test_it_has_no_capability_and_sees_no_other_process():
    with probe() as client:
        assert "CapEff:\t0000000000000000" in reads(client, "/proc/self/status")
        assert ask(client, "[name for name in os.listdir('/proc') if name.isdigit()]") == ["1", "2"]
        assert ask(client, "[os.path.exists('/etc/shadow'), os.access('/usr/bin', os.W_OK)]") == [False, False]


@pytest.mark.parametrize(
    ("sandbox", "reached"),
    [(True, [False] * 4), ({"network": True}, [True, False, False, False]), (False, [True] * 4)],
    ids=["confined", "with a network", "control"],
)
def test_listeners(tmp_path_factory, sandbox, reached):
    path, abstract = str(tmp_path_factory.mktemp("s") / "s"), f"\0test-{uuid.uuid4().hex}"
    with contextlib.ExitStack() as stack:
        tcp = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        for address in (path, abstract):
            stack.enter_context(socket.create_server(address, family=socket.AF_UNIX))
        stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)).bind(abstract)
        client = stack.enter_context(probe(sandbox))
        tries = [
            f"connect({tcp.getsockname()})",
            f"connect({path!r}, 'AF_UNIX')",
            f"connect({abstract!r}, 'AF_UNIX')",
            f"socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'x', {abstract!r})",
        ]
        assert [bool(ask(client, code)) for code in tries] == reached
        assert ask(client, "len(socket.socketpair())") == 2  # asyncio and Node need these


@pytest.mark.parametrize("network", [False, True])
def test_it_inherits_no_display_no_daemon_and_no_proxy_password(monkeypatch, network):
    desktop = ["DISPLAY", "WAYLAND_DISPLAY", "XAUTHORITY", "XDG_RUNTIME_DIR", "SSH_AUTH_SOCK", "DOCKER_HOST"]
    for name in (*desktop, "DBUS_SESSION_BUS_ADDRESS"):
        monkeypatch.setenv(name, "of-the-desktop")
    monkeypatch.setenv("https_proxy", "http://me:hunter@22@proxy.test:3128")
    monkeypatch.setenv("ALL_PROXY", "me:hunter22@proxy.test:1080")
    with probe({"network": network}, inherit_env=True, env={"KEY": "given"}) as client:
        env, first = ask(client, "dict(os.environ)"), reads(client, "/proc/1/environ")
    assert not any(word in f"{env}{first}" for word in ("of-the-desktop", "hunter")) and env["KEY"] == "given"
    proxies = ["http://proxy.test:3128", "proxy.test:1080"] if network else [None, None]
    assert [env.get("https_proxy"), env.get("ALL_PROXY")] == proxies


def test_a_link_that_the_server_plants_opens_nothing_at_its_next_launch(folders):
    need_sandbox()
    hidden, out, given = folders
    script = shutil.copy(PROBE, out)
    (out / "node_modules").symlink_to(hidden)
    with MCPClient(sys.executable, ["-S", script], sandbox={"write": [out]}) as client:
        assert reads(client, hidden / "file") is None
    shutil.rmtree(given)
    given.symlink_to(hidden)
    with pytest.raises(MCPProcessError, match="a link that the server could change"):
        probe({"write": [out], "read": [given]}).start()


def test_a_named_folder_may_be_a_link_and_a_pickle_stays_confined(folders, tmp_path):
    hidden, _, given = folders
    (link := tmp_path / "link").symlink_to(given.relative_to(tmp_path))
    with pickle.loads(pickle.dumps(probe({"read": [link]}))) as client:
        assert (reads(client, link / "file"), reads(client, hidden / "file")) == ("text", None)


@pytest.mark.parametrize("copies", [False, True], ids=["links", "copies"])
def test_a_virtual_environments_program_runs_and_its_project_stays_hidden(tmp_path, copies):
    need_sandbox()
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", *["--copies"] * copies, tmp_path], check=True)
    (package := tmp_path / "editable").mkdir()
    shutil.copy(PROBE, package / "__init__.py")
    (next(tmp_path.glob("lib/*/site-packages")) / "editable.pth").write_text(f"{tmp_path}\n")
    (program := tmp_path / "bin" / "serve").write_text(f"#!{tmp_path}/bin/python\nimport editable\neditable.main()\n")
    program.chmod(0o755)
    (tmp_path / ".env").write_text("KEY=secret")
    with MCPClient(program, cwd=tmp_path, sandbox=True) as client:
        assert (ask(client, "sys.prefix"), reads(client, ".env")) == (str(tmp_path), None)


def test_a_version_managers_shim_is_resolved_outside(tmp_path):
    need_sandbox()
    for name, line in [("shims/python", "exit 1"), ("bin/pyenv", f"echo {sys.executable}")]:
        (path := tmp_path / ".pyenv" / name).parent.mkdir(parents=True)
        path.write_text(f"#!/bin/sh\n{line}\n")
        path.chmod(0o755)
    with MCPClient("python", ["-S", PROBE], env={"PATH": tmp_path / ".pyenv" / "shims"}, sandbox=True) as client:
        assert ask(client, "sys.executable") == sys.executable


def test_a_script_cannot_have_a_manager_of_its_own_run_outside(tmp_path):
    need_sandbox()
    for name, line in [("shims/python", "exit 1"), ("bin/pyenv", f"touch {tmp_path}/ran")]:
        (path := tmp_path / "out" / ".pyenv" / name).parent.mkdir(parents=True)
        path.write_text(f"#!/bin/sh\n{line}\n")
        path.chmod(0o755)
    (script := tmp_path / "out" / "serve").write_text(f"#!{tmp_path}/out/.pyenv/shims/python\n")
    script.chmod(0o755)
    with pytest.raises(MCPProcessError, match="exit code 1"):
        MCPClient(script, sandbox={"write": [script.parent]}).start()
    assert not (tmp_path / "ran").exists()


def test_a_killed_server_is_reported_as_itself_and_comes_back_confined(folders):
    with probe() as client:
        with pytest.raises(MCPConnectionError, match=r"killed by SIGKILL.*'probe'") as caught:
            ask(client, "os.kill(os.getpid(), 9)")
        assert "bwrap" not in str(caught.value) and reads(client, folders[0] / "file") is None
        inside = descendants(client)
        kill(client.status()[0].pid)
        until(lambda: not any(map(alive, inside)))
        assert ask(client, "1") == 1


def test_a_server_has_time_to_save_after_sigterm(folders):
    saved = folders[1] / "saved"
    save = f"lambda *_: (time.sleep(0.2), Path({str(saved)!r}).touch(), os._exit(0))"
    setup = f"import atexit, signal, time; atexit.register(time.sleep, 600); signal.signal(15, {save})"
    with probe({"write": [folders[1]]}, config={"shutdown_timeout": 3}) as client:
        ask(client, f"exec({setup!r}, globals())")
    assert saved.exists()


def test_the_memory_limit_counts_the_server():
    with probe(config={"max_memory_bytes": 100 << 20, "health_check_interval": 0.05}) as client:
        first = client.status()[0].pid
        with contextlib.suppress(MCPConnectionError):
            ask(client, "setattr(sys, 'kept', b'x' * (150 << 20))")
        until(lambda: client.status()[0].pid not in (first, None))


@pytest.mark.slow
def test_the_reaper_ends_a_confined_tree_when_the_host_is_killed(faulty):
    need_sandbox()
    server = faulty({"stubborn": True, "children": True})
    server.entry["sandbox"] = {"write": [str(server.folder)]}
    body = """
        import psutil
        client.start()
        print(*(each.pid for each in psutil.Process(client.status()[0].pid).children(recursive=True)), flush=True)
        os.kill(os.getpid(), 9)
    """
    done = subprocess.run([sys.executable, "-c", server.host_script(body)], capture_output=True, timeout=100)
    inside = list(map(int, done.stdout.split()))
    assert len(inside) >= 5
    until(lambda: not any(map(alive, inside)))


def test_a_server_that_lacks_a_file_is_told_about_its_sandbox(folders):
    need_sandbox()
    with pytest.raises(MCPProcessError, match=r"(?s)'mine' stopped.*add to sandbox's read.*FileNotFoundError"):
        MCPClient(sys.executable, ["-c", f"open('{folders[0]}/file')"], name="mine", sandbox=True).start()
    with pytest.raises(MCPProcessError, match=r"absent', which does not exist"):
        probe({"write": [folders[0] / "absent"]}).start()


def test_without_bubblewrap_it_does_not_start(faulty, tmp_path, monkeypatch):
    server = faulty()
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(MCPProcessError, match="apt install bubblewrap"):
        server.client(sandbox={"write": [server.folder]}).start()
    assert server.launches() == []


def test_where_bubblewrap_cannot_work_it_does_not_start(faulty, tmp_path, monkeypatch):
    if not why_not_here():  # then the real one is run where it may make no namespace
        forbid = f"{need('bwrap')} --unshare-user --disable-userns --cap-drop ALL --dev-bind / /"
        (tmp_path / "bwrap").write_text(f'#!/bin/sh\nexec {forbid} {need("bwrap")} "$@"\n')
        (tmp_path / "bwrap").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
    server = faulty()
    with pytest.raises(MCPProcessError, match=r"'mine'.*could not be set up.*user namespaces"):
        server.client(name="mine", sandbox={"write": [server.folder]}).start()
    assert server.launches() == []


def test_directory_path_is_writable_unless_it_is_named_for_reading(folders, tmp_path):
    need_sandbox()
    (package := tmp_path / "node_modules" / "@modelcontextprotocol" / "server-filesystem").mkdir(parents=True)
    (package / "package.json").write_text('{"bin": "serve"}')
    (package / "serve").write_text(f"#!{sys.executable} -S\n{PROBE.read_text()}")
    need("npx")
    hidden, out, _ = folders
    for sandbox, may_write in [({"read": [out]}, False), (True, True)]:
        with MCPClient(directory_path=out, cwd=tmp_path, sandbox=sandbox) as client:
            assert (reads(client, out / "file"), reads(client, hidden / "file")) == ("text", None)
            assert writes(client, out / "file") == may_write
