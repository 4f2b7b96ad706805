"""Config files as people save them."""

import json
import os

import pytest

from crewai_mcp_toolbox import MCPClient, MCPConfig, MCPConfigError
from crewai_mcp_toolbox.settings import read_file
from crewai_mcp_toolbox.settings.config import ConfigKeys

ENTRY = '{"a": {"command": "run", "args": ["é", "http://x/*y*/"]}}'


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8", name="mcp.json", **options):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes((text if isinstance(text, str) else json.dumps(text)).encode(encoding))
        return read_file(tmp_path / name, options).servers

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(
    "text",
    [
        ENTRY,
        f'{{"mcpServers": {ENTRY}, "globalShortcut": "", "preferences": {{}}}}',
        f'// C:\\mine\r\n{{"inputs": [], /* "x" */\r\n"servers": {ENTRY[:-1]},}},\r\n}}\r\n',
        f'{{"editor.tabSize": 2, "mcp": {{"servers": {ENTRY}}}}}',
    ],
)
def test_layouts_and_encodings(read, text, encoding):
    (server,) = read(text, encoding)
    assert (server.name, server.target.executable, server.target.args) == ("a", "run", ("é", "http://x/*y*/"))


def test_values_variables_and_paths(read, tmp_path, monkeypatch):
    monkeypatch.setenv("SET", "${NOT_AGAIN}")
    (tmp_path / ".env").write_text("export FILED='a$b'\r\nBOTH=file\n", encoding="utf-16")
    text = r"""{"servers": {
        "a": {"type": "stdio", "command": "C:\\Program Files\\nodejs\\npx.cmd", "cwd": "sub", "envFile": ".env",
              "args": [3.10, 8080, true, "~/x", "${env:SET}", "${env:FILED}",
                       "${env:UNSET:-${workspaceFolder}}", "$PLAIN"],
              "env": {"BOTH": false, "N": 1, "GONE": null}, "config": {"per_call_timeout": 1.5},
              "alwaysAllow": [], "autoApprove": [], "timeout": 60, "description": "", "dev": {}},
        "off": {"disabled": true, "command": "${input:never}"},
        "web": {"type": "streamable-http", "url": "http://127.0.0.1/mcp", "headers": {"K": "${env:SET}"}}}}"""
    a, web = read(text, name=".vscode/mcp.json", env={"SHARED": "1"}, config={"max_respawns": 9})
    assert (a.target.executable, a.target.cwd) == (r"C:\Program Files\nodejs\npx.cmd", str(tmp_path / "sub"))
    home = os.path.expanduser("~/x")
    assert a.target.args == ("3.10", "8080", "true", home, "${NOT_AGAIN}", "a$b", str(tmp_path), "$PLAIN")
    assert a.target.env == {"SHARED": "1", "FILED": "a$b", "BOTH": "false", "N": "1"}
    assert (a.config.per_call_timeout, a.config.max_respawns) == (1.5, 9)
    assert (web.target.transport, web.target.headers, web.prefix) == ("http", {"K": "${NOT_AGAIN}"}, "web_")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "empty"),
        ("[]", "should hold an object"),
        ('{\n"a": {"command": "x"\n  "args": []}}', "line 3, column 3"),
        ('{"a": {\n"command": "C:\\Users\\me.exe"}}', "line 2, column 15: .*a single backslash"),
        ('{"a": {"command": "C:\\new\\tool.exe"}}', "single backslash"),
        ('{"a": {"command": "x"}, "a": {"command": "y"}}', "'a' is named twice"),
        ('{"a": {"command": "x", "env": {"K": "1", "K": "2"}}}', "'a'.*'env.K' is given twice"),
        ('{"mcpServer": {"a": {"command": "x"}}}', "Did you mean 'mcpServers'"),
        pytest.param('{"a": {"command": "x", "config": %s}}' % ("[" * 990 + "]" * 990), "nested too deeply", id="deep"),
        (f"```json\n{ENTRY}\n```", "line 1, column 1.*Markdown fence"),
        (f'"mcpServers": {ENTRY}', "outer braces are missing"),
        ('{"a": {"command": "x", "disabled": False}}', "true and false in lower case"),
        ('{"a": {"command": "x", "timeout": NaN}}', "no number in JSON"),
        ('{"a":\u00a0{"command": "x"}}', "column 6.*no-break space"),
        ('{"é": {\u201ccommand\u201d: "x"}}', "column 8.*left double quotation mark"),
        ({"a": {"command": "x", "lock": "mcp.lock.json"}}, "Move it to the top"),
        ({"a": {"command": "x"}, "lock": True}, "lock must be the path"),
        ({"a": {"command": "x"}, "lock": "gone.json"}, "lock file .* cannot be read"),
        ('{"command": "x"}', "needs a name"),
        ({"a": {"comand": "x"}}, "'a'.*'comand'. Did you mean 'command'"),
        ({"a": {"command": "x", "evn": {}}}, "Did you mean 'env'"),
        ({"a": {"command": "x", "readOnly": True}}, "Did you mean 'read_only'"),
        ({"a": {"command": "x", "env": {"K": "${NO_SUCH_VARIABLE}"}}}, "'a': env.K uses the variable NO_SUCH_VARIABLE"),
        ({"a": {"command": "x", "args": ["${input:key}"]}}, r"'a': args\[0\] uses \$\{input:key\}"),
        ({"a": {"command": "x", "envFile": "gone.env"}}, "'a': envFile: cannot read"),
        ({"a": {"command": "x", "type": "sse"}}, "'a'.*needs a url"),
        ({"a": {"command": "x", "disabled": True}}, "no server is enabled"),
    ],
)
def test_mistakes_name_the_place(read, text, words):
    with pytest.raises(MCPConfigError, match=rf"mcp\.json: .*{words}"):
        read(text)


def test_nothing_starts_until_the_whole_file_is_understood(faulty, tmp_path):
    server, path = faulty(), tmp_path / "mcp.json"
    path.write_text(json.dumps({"good": server.entry, "bad": {"comand": "x"}}))
    with pytest.raises(MCPConfigError):
        MCPClient.from_file(path).start()
    assert server.launches() == []
    path.write_text(json.dumps({"good": server.entry}))
    with MCPClient.from_file(path) as client:
        assert json.loads(client.call_tool("env").text)["cwd"] == str(tmp_path)


@pytest.mark.parametrize(
    ("name", "project"),
    [(".newhost/mcp.json", "."), (".newhost/mcp/servers.json", "."), (".trees/branch/mcp.json", ".trees/branch")],
)
def test_paths_start_above_any_hosts_dot_folder(read, tmp_path, name, project):
    (tmp_path / name).parent.mkdir(parents=True)
    assert read(ENTRY, name=name)[0].target.cwd == str(tmp_path / project)


def test_a_type_checker_is_told_of_every_config_key():
    assert ConfigKeys.__annotations__ == MCPConfig.__annotations__
