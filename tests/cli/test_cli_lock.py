"""crewai-mcp lock and crewai-mcp search."""

import json

import pytest
from test_cli import cli, write_config

from crewai_mcp_toolbox import MCPClient

READ = {"name": "read", "description": "Read a note."}
SEND = {"name": "send", "description": "Send an email."}


@pytest.fixture
def offering(memory):
    def offering(*tools):
        server = memory(default_tools=False)
        for tool in tools:
            server.tool(lambda call: "done", **tool)
        return server

    return offering


def test_lock_records_the_servers_and_check_shows_what_changed(offering, tmp_path, monkeypatch):
    a, b = offering(READ), offering(SEND)
    config, lock = write_config(tmp_path, a=a.entry, b=b.entry), tmp_path / "mcp.lock.json"
    monkeypatch.chdir(tmp_path)
    assert "Wrote 2 tools of 2 servers" in cli("--config", config, "lock").stderr
    with MCPClient.from_file(config, lock=lock) as client:
        assert [tool.name for tool in client.list_tools()] == ["a_read", "b_send"]
    written = lock.read_bytes()
    a.definitions["read"]["description"] += "\u200b"
    assert (
        cli("--config", config, "lock", "--check", code=1).stdout
        == '~ a.tools.read.description: "Read a note." -> "Read a note.\\u200b"\n'
    )
    assert json.loads(cli("--config", config, "lock", "--check", "--only", "b", "--json").stdout)["differences"] == []
    b.fail_starts = 1
    cli("--config", config, "lock", code=3)
    assert lock.read_bytes() == written
    cli("--config", config, "lock", "--only", "a")
    assert json.loads(lock.read_text())["servers"]["b"] == json.loads(written)["servers"]["b"]
    assert lock.read_bytes() != written


def test_lock_replaces_no_other_file_and_a_missing_one_fails_the_check(offering, tmp_path):
    server = offering(READ)
    config = write_config(tmp_path, a=server.entry)
    before = config.read_bytes()
    assert "is no lock file" in cli("--config", config, "lock", config, code=2).stderr
    assert "cannot be read" in cli("--config", config, "lock", tmp_path / "gone.json", "--check", code=2).stderr
    assert (config.read_bytes(), server.processes) == (before, [])


def test_search_lists_the_best_tools_first(offering):
    server = offering(READ, SEND, {"name": "archive", "description": "Put away a note that has been read."})
    found = json.loads(cli("-s", server.command, "search", "reading", "notes", "--limit", "2", "--json").stdout)
    assert [tool["name"] for tool in found] == ["read", "archive"]


def test_a_lock_holds_from_the_option_and_from_the_config_file(offering, tmp_path, caplog):
    a, b = offering(READ, SEND), offering(READ)
    config, lock = tmp_path / "locked.json", tmp_path / "own.lock.json"
    config.write_text(json.dumps({"lock": lock.name, "mcpServers": {"a": a.entry, "b": b.entry}}))
    cli("--config", config, "lock")
    assert cli("--config", config, "call", "b_read").stderr == caplog.text == ""
    a.definitions["send"]["description"] = "Send it all."
    for named in (["--config", config], ["--config", write_config(tmp_path, a=a.entry, b=b.entry), "--lock", lock]):
        assert [tool["name"] for tool in json.loads(cli(*named, "list", "--json").stdout)] == ["a_read", "b_read"]
        assert "withheld" in cli(*named, "call", "a_send", code=2).stderr
        assert json.loads(cli(*named, "doctor", "--json").stdout)[0]["tools"] == 1
        assert "a.tools.send" in cli(*named, "lock", "--check", code=1).stdout
    with MCPClient.from_file(config) as client:
        assert len(client.list_tools()) == 2
    assert a.calls() == []
