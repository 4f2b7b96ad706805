"""Which servers the command starts, and how it signs in to them."""

import json
import shlex
import sys

import pytest
from test_cli import cli, row, servers_of, write_config

from crewai_mcp_toolbox import MCPConfigError, MCPToolNotFoundError
from servers.issuer import Issuer

# No semicolon: on Windows it would separate two browsers.
BROWSER = shlex.join([sys.executable, "-c", "import sys, urllib.request as r\nr.urlopen(sys.argv[1]).read()"]) + " %s"


def tool(name, *properties):
    return {"name": name, "inputSchema": {"type": "object", "properties": {key: {} for key in properties}}}


@pytest.fixture
def issuer(own_tokens, monkeypatch):
    monkeypatch.setenv("BROWSER", BROWSER)
    with Issuer() as issuer:
        yield issuer


def test_only_keeps_the_tools_names(faulty, tmp_path):
    a, b = faulty({"tools": ["x"]}), faulty()
    done = cli("--config", write_config(tmp_path, a=a.entry, b=b.entry), "--only", "a", "list", "--json")
    assert ([each["name"] for each in json.loads(done.stdout)], b.launches()) == (["a_x"], [])


def test_a_typed_call_is_the_yes_that_a_file_asks_for(faulty, tmp_path):
    server, file = faulty(), tmp_path / "opencode.json"
    file.write_text(json.dumps({"mcp": {"a": {"type": "local", **server.entry}}, "permission": "ask"}))
    assert cli("--config", file, "call", "echo").stdout == "{}\n"
    assert servers_of(config=str(file)).setup().servers[0].approve is None


def test_call_starts_only_its_server_with_the_rules_that_concern_it(faulty, tmp_path):
    a, b = faulty({"tools": [tool("log", "repo", "limit")]}), faulty()
    servers = {"a": a.entry, "b": b.entry, "missing": {"command": "no-such-program"}, "unset": {"url": "${NOT_SET}"}}
    tailor = {"*": {"pin": {"repo": "here", "zone": "UTC"}}, "b_*": {"pin": {"x": 1}}, "a_log": {"name": "history"}}
    (file := tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": servers, "tailor": tailor}))
    assert cli("--config", file, "call", "history", "limit=1").stderr == ""
    file.write_text(json.dumps({"mcpServers": servers, "tailor": {"a_*": {"pin": {"rpeo": "here"}}}}))
    assert "fits no tool" in cli("--config", file, "call", "a_log", code=2).stderr
    assert (a.calls(), b.launches()) == ([("log", {"limit": "1", "repo": "here"})], [])


def test_of_servers_that_may_have_a_tool_a_broken_one_matters_only_if_it_is_missing(faulty, tmp_path):
    entries = {"a": faulty().entry, "dying": faulty({"exit": 1}).entry, "unset": {"url": "${NOT_SET}"}}
    file = write_config(tmp_path, **{name: {**entry, "prefix": ""} for name, entry in entries.items()})
    assert cli("--config", file, "call", "echo").stdout == "{}\n"
    assert "'dying' may have 'query', but is down" in cli("--config", file, "call", "query", code=3).stderr


def test_a_tools_server_is_told_from_its_name(tmp_path):
    run = {"command": "run"}
    renaming = {**run, "prefix": "n", "tailor": {"find": {"name": "lookup"}}}
    file = str(write_config(tmp_path, git=run, git_hub=run, notes=renaming))

    def needed(name, **options):
        return [spec.name for spec in servers_of(config=file, **options).setup_for(name).servers]

    assert (needed("git_log"), needed("n_x"), needed("lookup")) == (["git"], ["notes"], ["notes"])
    assert (needed("git_hub_x"), needed("git_hub_x", only=["git_hub"])) == (["git", "git_hub"], ["git_hub"])
    with pytest.raises(MCPToolNotFoundError, match="begins with one of git_, git_hub_, n_"):
        needed("log")
    with pytest.raises(MCPConfigError, match="Did you mean 'notes'"):
        needed("n_x", only=["note"])
    with pytest.raises(MCPConfigError, match="--only picks among the servers of a file"):
        servers_of(server="run", only=["git"]).setup()


def test_doctor_reports_clashes_and_sizes(faulty, tmp_path):
    long = {"name": "long", "description": "word " * 800}
    a, b = faulty({"tools": ["read", long]}), faulty({"tools": ["read", "write"]})
    file = write_config(tmp_path, a={**a.entry, "prefix": ""}, b={**b.entry, "prefix": ""})
    first, second = json.loads(cli("doctor", "--config", file, "--json", code=2).stdout)
    assert first["name_clashes"] == second["name_clashes"] == ["read"]
    assert second["tokens"] < 100 and 1000 < first["tokens"] < 1100
    shown = cli("doctor", "--config", file, code=2).stdout
    assert (row(shown, "Size"), row(shown, "read")) == ("Size about 1,000 tokens", "read a, b")


def test_login_saves_a_token_that_is_used_until_logout(issuer):
    url = f"{issuer.url}/mcp"
    assert "crewai-mcp login" in cli("-s", url, "call", "echo", code=3).stderr
    assert f"{issuer.url}/authorize?" in cli("login", url).stderr
    issuer.expired = True
    assert cli("-s", url, "call", "echo").stdout == "ok\n"
    issuer.generation += 1  # revoked
    assert "has ended" in cli("-s", url, "list", code=3).stderr
    assert "Signed out" in cli("-s", url, "logout").stderr
    assert servers_of(server=url).setup().servers[0].target.auth is None
    assert len(issuer.asked("/authorize")) == 1


def test_login_takes_each_url_of_a_file_with_its_own_settings(issuer, tmp_path):
    url = f"{issuer.url}/mcp"
    keyed = {"url": url, "headers": {"Authorization": "Bearer mine"}}
    file = write_config(tmp_path, a={"command": "${NOT_SET}"}, keyed=keyed, b={"url": url, "oauth": {"clientId": "me"}})
    assert json.loads(cli("login", "--config", file, "--json").stdout) == [
        {"server": "keyed", "signed_in": False},
        {"server": "b", "signed_in": True},
    ]
    assert [query["client_id"] for query in issuer.asked("/authorize")] == ["me"]
    assert "Signed out of b" in cli("logout", "b", "--config", file).stderr
    assert list(tmp_path.glob("*/tokens/*.json")) == []
