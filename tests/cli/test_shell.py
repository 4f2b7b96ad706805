"""crewai-mcp shell: what it understands, from a pipe and in a real terminal."""

import json
import os
import shlex
import subprocess
import sys
import uuid

import pytest
from test_cli import cli

from crewai_mcp_toolbox.cli.arguments import from_line
from crewai_mcp_toolbox.cli.shell import understand
from crewai_mcp_toolbox.exceptions import MCPToolInputError
from support import BARE_PYTHON, alive, kill, need, until, windows_lacks

NAMES = ["getTeams", "getTeamsTeamId", "delete", "delete-all", "status", "list_tools", "help_me", "a"]
NUMBER = {"type": "number"}
MULTIPLY = {"name": "multiply", "inputSchema": {"type": "object", "properties": {"left": NUMBER, "right": NUMBER}}}
needs_tmux = windows_lacks("tmux")


def shell_on(server):
    return [sys.executable, "-m", "crewai_mcp_toolbox", "shell", "-s", shlex.join([BARE_PYTHON, *server.args])]


@pytest.mark.parametrize(
    ("line", "verb", "name"),
    [
        ("List  Tools", "list", None),
        ("what tools are available?", "list", None),
        ("args getTeams", "args", "getTeams"),
        ("args for getTeamsTeamId", "args", "getTeamsTeamId"),
        ("what parameters does getteamsteamid take for a team?", "args", "getTeamsTeamId"),
        ("how do I use delete-all", "args", "delete-all"),
        ("delete args", "args", "delete"),
        ("args list_tools", "args", "list_tools"),
        ("args getTeamsX", "args", "getTeamsX"),
        ("delete", "call", "delete"),
        ("delete-all, what=args for getTeams", "call", "delete-all"),
        ("getTeamsTeamId id=1", "call", "getTeamsTeamId"),
        ("help_me", "call", "help_me"),
        ("status", "status", None),
        ("status,", "call", "status"),
        ("restart files", "restart", "files"),
        ("Delete, id=1", "unknown", "Delete"),
        ("delet, what=list tools", "unknown", "delet"),
        ("delete everything please", "unknown", "delete"),
        ("please run delete", "unknown", "please"),
    ],
)
def test_only_an_exact_name_is_a_call(line, verb, name):
    phrase = understand(line, NAMES)
    assert (phrase.verb, phrase.name) == (verb, name)


@pytest.mark.parametrize(
    ("line", "texts", "exact"),
    [
        (", a=1, b = two words ,", {"a": "1", "b": "two words"}, {}),
        (""", a="x, \\"y\\"\\n", b='C:\\new, z', c=it's""", {"a": 'x, "y"\n', "b": "C:\\new, z", "c": "it's"}, {}),
        (', a={"k": [1, "], "]}, b=[1, 2]', {"a": '{"k": [1, "], "]}', "b": "[1, 2]"}, {}),
        (", a=, b=x y=z", {"a": "", "b": "x y=z"}, {}),
        (" a=1 b='x y' c= d=2", {"a": "1", "b": "x y", "c": "", "d": "2"}, {}),
        (', a:=null, b:="1"', {}, {"a": None, "b": "1"}),
        (' {"a": 1}', {}, {"a": 1}),
    ],
)
def test_quotes_and_json_may_hold_commas(line, texts, exact):
    given = from_line(line)
    assert (given.texts, given.exact) == (texts, exact)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (", a=one, two", "Argument 2 is not name=value"),
        (', a="open', "never closed"),
        (', a="x" y', "Expected a comma"),
        (", a=[1, 2", "not valid JSON"),
        (", a=1, a=2", "twice"),
    ],
)
def test_a_malformed_line_is_explained(line, message):
    with pytest.raises(MCPToolInputError, match=message):
        from_line(line)


@pytest.mark.slow
def test_a_pipe_keeps_one_server_and_goes_on_after_errors(faulty):
    server = faulty({"tools": [MULTIPLY, "error"]})
    lines = "# a comment\n\nmultiply, left=2\nerror\nmultiplyy, left=3\nmultiply, right=4\nexit\nmultiply"
    done = subprocess.run(shell_on(server), input=lines, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stdout == '{\n  "left": 2\n}\n{\n  "right": 4\n}\n'
    assert done.stderr.count("args <tool>") == 2  # on opening, and for the unknown line
    assert "Did you mean `multiply, ...`" in done.stderr
    assert [name for name, _ in server.calls()] == ["multiply", "error", "multiply"]
    assert len(server.launches()) == 1


def test_json_is_one_line_for_each_answer_across_a_crash_and_a_restart(faulty):
    server = faulty({"tools": ["echo", "crash"]})
    lines = "what tools are available\ncrash\necho, a=1\nstatus\nrestart\n"
    done = cli(*shell_on(server)[3:], "--json", stdin=lines, code=3)
    tools, echoed, [respawned], [restarted] = map(json.loads, done.stdout.splitlines())
    assert [tool["name"] for tool in tools] == ["echo", "crash"]
    assert echoed["text"] == '{"a": "1"}'
    assert (respawned["respawns"], restarted["state"]) == (1, "READY")
    assert [respawned["pid"], restarted["pid"]] == server.launches()[1:]


class Terminal:
    """A tmux server of our own, with one command in it."""

    def __init__(self, argv):
        self._tmux = [need("tmux"), "-L", f"test-{uuid.uuid4().hex}", "-f", os.devnull]
        self._run("new-session", "-d", "-x", "100", "-y", "60", f"{shlex.join(argv)}; echo exit=$?; exec cat")

    def _run(self, *words):
        env = {**os.environ, "SHELL": "/bin/bash", "INPUTRC": os.devnull}
        return subprocess.run([*self._tmux, *words], check=True, capture_output=True, text=True, env=env).stdout

    def press(self, *keys):
        self._run("send-keys", *keys)

    def screen(self):
        return self._run("capture-pane", "-p").rstrip()

    def shows(self, text):
        until(lambda: text in self.screen())

    def ends_with(self, text):
        until(lambda: self.screen().endswith(text))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        print(self.screen())
        self._run("kill-server")


@needs_tmux
def test_in_a_terminal(faulty):
    server = faulty({"tools": [MULTIPLY, "sleep"]})
    with Terminal(shell_on(server)) as terminal:
        terminal.ends_with("mcp>")
        terminal.shows("list tools")
        terminal.press("mu", "Tab", ", l", "Tab", "2, ", "Tab", "3")
        terminal.ends_with("mcp> multiply, left=2, right=3")
        terminal.press("Enter")
        terminal.ends_with("}\n\nmcp>")

        [first] = server.launches()
        kill(first)
        until(lambda: len(server.launches()) == 2 and not alive(first))
        terminal.press("Up", "Enter")
        terminal.shows("was lost")
        until(lambda: len(server.calls()) == 2)
        assert server.calls() == [("multiply", {"left": 2, "right": 3})] * 2

        terminal.ends_with("mcp>")
        terminal.press("sleep", "Enter")
        until(lambda: len(server.calls()) == 3)
        terminal.press("C-c")
        until(lambda: server.journal("cancelled"))
        terminal.ends_with("to leave.\n\nmcp>")
        assert server.survivors() == server.launches()[1:]

        terminal.press("C-d")
        terminal.shows("exit=0")
        assert server.survivors() == []
