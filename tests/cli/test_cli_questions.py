"""What the command asks on a terminal, and does off one."""

import json

import pytest
from test_cli import COMMAND, cli, on, write_config
from test_shell import Terminal, needs_tmux, shell_on

from support import until

FORM = {
    "type": "object",
    "properties": {
        "seats": {"type": "integer", "minimum": 1, "description": "How many"},
        "window": {"type": "boolean"},
        "meal": {"type": "string", "enum": ["fish", "none"], "default": "none"},
        "note": {"type": "string"},
    },
    "required": ["seats", "window"],
}


def asking(schema):
    params = {"message": "Book [bold]it?", "requestedSchema": schema}
    return {"name": "elicit", "inputSchema": {"type": "object", "properties": {"params": {}}}}, json.dumps(params)


@needs_tmux
def test_a_servers_question_is_answered_declined_or_cancelled(faulty):
    tool, params = asking(FORM)
    server = faulty({"tools": [tool, "echo"]})
    with Terminal(shell_on(server)) as terminal:

        def answer(prompt, *keys):
            terminal.ends_with(prompt)
            terminal.press(*keys)

        answer("mcp>", f"elicit, params:={params}", "Enter")
        answer("seats (integer (at least 1)):", "0", "Enter")
        terminal.shows("Expected integer")
        assert "asks: Book [bold]it?" in terminal.screen()
        terminal.press("2", "Enter")
        answer("window (boolean):", "y", "Enter")
        answer('["none"]:', "Enter")
        answer("[optional]:", "Enter")
        terminal.ends_with("mcp>")
        assert '"content":{"meal":"none","seats":2,"window":true}' in "".join(terminal.screen().split())

        terminal.press("Up", "Enter")
        answer("1)):", "C-d")
        terminal.shows('"action": "decline"')

        answer("mcp>", "Up", "Enter")
        answer("1)):", "C-c")
        answer("to leave.\n\nmcp>", "echo, a=1", "Enter")
        until(lambda: server.calls()[-1] == ("echo", {"a": "1"}))
        answer("}\n\nmcp>", "C-d")
        terminal.shows("exit=0")


def test_off_a_terminal_no_question_is_taken(faulty):
    tool, params = asking(FORM)
    done = cli(*on(faulty({"tools": [tool]})), "call", "elicit", f"params:={params}", stdin="2\ny\n\n\n")
    assert "does not offer the capability" in done.stdout


@pytest.mark.slow
@needs_tmux
def test_inputs_are_asked_for_on_a_terminal_and_a_password_is_not_shown(faulty, tmp_path):
    server, file = faulty(), tmp_path / "mcp.json"
    inputs = [
        {"id": "key", "description": "Your key", "password": True},
        {"id": "region", "type": "pickString", "options": ["eu", {"label": "America", "value": "us"}]},
        {"id": "level", "default": "info"},
    ]
    env = {each["id"].upper(): f"${{input:{each['id']}}}" for each in inputs}
    file.write_text(json.dumps({"inputs": inputs, "servers": {"a": {**server.entry, "env": env}}}))
    assert "${input:key} has no value. Answer on a terminal" in cli("--config", file, "list", code=2).stderr
    saved = tmp_path / "env.json"
    call = [*COMMAND, "--config", str(file), "call", "env", "-o", str(saved)]
    with Terminal(["sh", "-c", '"$@" >/dev/null', "sh", *call]) as terminal:
        for prompt, typed in [("Your key:", "hunter2"), ("region (eu, us):", "us"), ("level [info]:", "")]:
            terminal.ends_with(prompt)
            terminal.press(typed, "Enter")
        terminal.shows("exit=0")
        assert "hunter2" not in terminal.screen()
    got = json.loads(saved.read_text())["env"]
    assert [got[name] for name in env] == ["hunter2", "us", "info"]


def test_a_folders_own_file_runs_only_after_a_yes_which_lasts_until_it_changes(
    faulty, tmp_path, monkeypatch, own_tokens
):
    server = faulty()
    entry = {**server.entry, "env": {"API_KEY": "hunter2-secret", "MY_TOKEN": "${PATH}"}}
    write_config(tmp_path, a=entry)
    monkeypatch.chdir(tmp_path)

    def run(answer, code):
        shown = cli("list", stdin=f"{answer}\n", code=code).stderr
        assert ("Run them? [y/N]" in shown) == ("faulty.py" in shown) == ("${PATH}" in shown) == (answer is not None)
        assert "hunter2" not in shown
        return len(server.launches())

    assert "--config mcp.json" in cli("list", code=2).stderr
    monkeypatch.setattr("crewai_mcp_toolbox.cli.questions._is_watched", lambda: True)
    assert [run("", 2), run("y", 0), run(None, 0)] == [0, 1, 2]
    write_config(tmp_path, a={**entry, "inherit_env": True})
    assert run("n", 2) == 2
