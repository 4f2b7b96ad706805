"""The constructors' arguments and the config dict."""

import json
import pickle
import shlex
import subprocess
import sys

import pytest

import crewai_mcp_toolbox
from crewai_mcp_toolbox import MCPClient, MCPConfig, MCPConfigError, MCPProcessError, MCPToolSet, OAuth, ServerState
from support import WINDOWS, run_python


@pytest.mark.parametrize("entry", [MCPClient, MCPToolSet])
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "exactly one of.*got none"),
        ({"command": "x", "directory_path": "."}, "got command and directory_path"),
        ({"command": "x", "config": {"per_call_timout": 1}}, "Did you mean 'per_call_timeout'"),
        ({"command": "x", "config": {"per_call_timeout": -1}}, "per_call_timeout must be a positive"),
        ({"command": "x", "config": {"shutdown_timeout": float("nan")}}, "positive, finite"),
        ({"command": "x", "config": {"max_respawns": 1.5}}, "whole number"),
        ({"command": "x", "config": {"send_nulls": "no"}}, "True or False"),
        ({"command": "x", "per_call_timeout": 5}, "belongs in config"),
        ({"command": "x", "exlude": ["a"]}, "Did you mean 'exclude'"),
        ({"command": "x", "args": "-y pkg"}, "args must be a list"),
        ({"command": ["x", "y"]}, "put the program's arguments in args"),
        ({"command": "x 'open"}, "Fix its quotes"),
        ({"command": " "}, "empty"),
        ({"command": "KEY=hunter22 x"}, "Put variables in env"),
        ({"command": "x", "env": {"A": []}}, r"env\['A'\]"),
        ({"command": "x", "headers": {"a": "b"}}, "applies to a url"),
        ({"command": "x", "replicas": 0}, "at least 1"),
        ({"command": "x", "approve": True}, "must be a function"),
        ({"command": "ws://127.0.0.1/mcp"}, "http://"),
        ({"url": "http://127.0.0.1:hunter22/"}, "port"),
        ({"url": "http://127.0.0.1", "transport": "grpc"}, "'http' or 'sse'"),
        ({"url": "http://127.0.0.1", "headers": {"a": "hunter22\r\nEvil: 1"}}, "line break"),
        ({"servers": {"a": {"comand": "x"}}}, "Server 'a'.*'command'"),
        ({"servers": {}}, "at least one"),
    ],
)
def test_bad_arguments_fail_in_the_constructor_and_say_why(entry, options, words):
    with pytest.raises(MCPConfigError, match=words) as caught:
        entry(**options)
    assert isinstance(caught.value, ValueError) and "hunter22" not in str(caught.value)


def test_the_timeout_that_was_set_is_the_one_that_applies():
    assert (MCPConfig().per_call_timeout, MCPConfig().tool_execution_timeout) == (60, 90)
    assert MCPConfig(per_call_timeout=300).tool_execution_timeout == 330
    assert MCPConfig(tool_execution_timeout=300).per_call_timeout == 300
    assert MCPConfig(per_call_timeout=300, tool_execution_timeout=10).tool_execution_timeout == 10


def test_a_constructor_starts_nothing(faulty, tmp_path):
    server = faulty()
    assert server.toolset().client.status()[0].state is ServerState.STOPPED
    MCPToolSet(directory_path=tmp_path / "new")
    assert not server.launches() and not (tmp_path / "new").exists()


def seen_by(client):
    with client:
        return json.loads(client.call_tool("env").text)


def test_a_string_is_split_with_no_shell_and_args_are_untouched(faulty):
    command = shlex.join([sys.executable, *faulty().args]) + " 'two words' $HOME ; *"
    assert seen_by(MCPClient(command, ["a b", "'q'"]))["argv"] == ["two words", "$HOME", ";", "*", "a b", "'q'"]


def test_an_existing_file_is_not_split(faulty, tmp_path):
    program, words = tmp_path / ("my server.cmd" if WINDOWS else "my server"), [sys.executable, *faulty().args]
    program.write_text(
        f"@{subprocess.list2cmdline(words)} %*\n" if WINDOWS else f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n'
    )
    program.chmod(0o700)
    assert seen_by(MCPClient(str(program), ["x"]))["argv"] == ["x"]
    assert seen_by(MCPClient(f"./{program.name}", cwd=tmp_path))["cwd"] == str(tmp_path)


@pytest.mark.parametrize("inherit", [False, True])
def test_the_hosts_keys_pass_only_when_asked(faulty, monkeypatch, inherit):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-host")
    monkeypatch.setenv("https_proxy", "http://127.0.0.1:1")
    env = seen_by(faulty().client(env={"MINE": "1"}, inherit_env=inherit))["env"]
    assert {"MINE", "PATH", "HTTPS_PROXY" if WINDOWS else "https_proxy"} <= env.keys()
    assert ("OPENAI_API_KEY" in env) == inherit


def test_a_missing_cwd_is_not_blamed_on_the_program(faulty, tmp_path):
    with pytest.raises(MCPProcessError, match=r"cwd .* is not a directory"):
        faulty().client(cwd=tmp_path / "gone").start()


def test_no_secret_reaches_an_error_a_repr_or_a_log(faulty, caplog):
    caplog.set_level("DEBUG")
    server = faulty(
        {"exit": 1, "stderr": "bad key env-secret, or flag-secret, or url-secret, bare-secret, padded-secret=="}, {}
    )
    args = [*server.args, "--api-key", "flag-secret", "postgres://me:url-secret@127.0.0.1/db?key=padded-secret=="]
    client = MCPClient(sys.executable, args, env={"MY_TOKEN": "env-secret", "AUTH": "Bearer bare-secret"})
    with pytest.raises(MCPProcessError, match=r"bad key \[secret:MY_TOKEN]") as caught:
        client.start()
    shown = [caught.value, vars(caught.value), client, client.status(), OAuth(client_id="a", client_secret="o-secret")]
    with client:
        client.call_tool("echo", {"password": "argument-secret"})
        shown += client.call_many([("error", {"message": "env-secret is wrong"})])
    assert "-secret" not in repr(shown) + caplog.text


def test_errors_survive_a_pickle():
    with pytest.raises(FileNotFoundError) as caught:
        MCPClient("no-such-program").start()
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy), copy.server) == (type(caught.value), str(caught.value), "no-such-program")


def test_importing_loads_no_framework_and_configures_nothing():
    code = """if True:
        import logging, signal, sys, structlog
        from crewai_mcp_toolbox import *
        assert "crewai" not in sys.modules and not logging.root.handlers and not structlog.is_configured()
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        print(MCPToolSet("x"))
    """
    assert run_python("-c", code).stdout == "MCPToolSet('x')\n"
    assert set(crewai_mcp_toolbox.__all__) <= set(dir(crewai_mcp_toolbox))


@pytest.mark.slow
def test_the_server_is_launched_while_crewai_is_imported(faulty):
    server = faulty()
    code = f"""if True:
        import pathlib, sys, time
        from crewai_mcp_toolbox import MCPToolSet
        class HoldCrewAI:
            def find_spec(self, name, *_):
                while name == "crewai" and not pathlib.Path({str(server.folder / "journal")!r}).exists():
                    time.sleep(0.01)
        sys.meta_path.insert(0, HoldCrewAI())
        with MCPToolSet(**{server.entry!r}) as tools:
            print(tools["echo"].run())
    """
    assert run_python("-c", code).stdout == "{}\n"
