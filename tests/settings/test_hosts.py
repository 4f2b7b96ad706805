"""Each host's config file. All the samples describe the same two servers, each in its host's own way."""

import json
from pathlib import Path

import httpx
import pytest
from test_restrictions import tool_spec

from crewai_mcp_toolbox import MCPClient, MCPConfigError, OAuth
from crewai_mcp_toolbox.settings import read_file
from crewai_mcp_toolbox.settings.config_file import ConfigFile
from support import WINDOWS

SAMPLES = Path(__file__).parent / "samples"
TOOLS = ["read", "search", "write", "delete"]
SAFE = ["read", "search"]
REGISTERED = OAuth(client_id="app", scope="read write", redirect_uri="http://localhost:8080/callback")
HOSTS = {  # where the host keeps the file; the tools and the timeout of notes; the auth of wiki
    "claude-desktop.json": ("claude_desktop_config.json", TOOLS, 60, None),
    "claude-code.json": (".mcp.json", TOOLS, 45, REGISTERED),
    "cursor.json": (".cursor/mcp.json", TOOLS, 60, OAuth(client_id="app", client_secret="t0ken", scope="read write")),
    "vscode.json": (".vscode/mcp.json", TOOLS, 60, None),
    "copilot.json": (".copilot/mcp-config.json", SAFE, 45, None),
    "gemini.json": (".gemini/settings.json", SAFE, 45, REGISTERED),
    "codex.toml": (".codex/config.toml", SAFE, 45, None),
    "opencode.json": ("opencode.json", SAFE, 45, None),
    "zed.json": (".zed/settings.json", SAFE, 45, None),
    "kiro.json": (".kiro/settings/mcp.json", SAFE, 45, None),
    "roo.json": (".roo/mcp.json", SAFE, 45, None),
    "cline.json": ("cline_mcp_settings.json", TOOLS, 45, None),
    "windsurf.json": (".codeium/windsurf/mcp_config.json", SAFE, 60, None),
}
SAVED = {
    "BOM and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "tabs and spaces": lambda text: ("\n" + text.replace("  ", "\t").replace("\n", "  \n\n").rstrip()).encode(),
}
URL = "http://127.0.0.1/mcp"


@pytest.fixture(autouse=True)
def secrets(monkeypatch, tmp_path):
    monkeypatch.setenv("NOTES_TOKEN", "t0ken")
    monkeypatch.setenv("USERPROFILE" if WINDOWS else "HOME", str(tmp_path))
    (tmp_path / "token.txt").write_text("t0ken\n")


@pytest.fixture
def save(tmp_path):
    def save(content, place="mcp.json"):
        text = json.dumps(content) if isinstance(content, dict) else content
        (tmp_path / place).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / place).write_bytes(text.encode() if isinstance(text, str) else text)
        return tmp_path / place

    return save


@pytest.fixture
def one(save):
    """The spec of a file's only server, which is a command unless the entry has a URL."""

    def one(entry, place="mcp.json", **options):
        entry = entry if "url" in entry else {"command": "run", **entry}
        return read_file(save({"mcpServers": {"a": entry}}, place), options).servers[0]

    return one


def allowed(spec):
    return [tool for tool in TOOLS if spec.permission(tool_spec(tool)) != "deny"]


@pytest.mark.parametrize("sample", HOSTS)
def test_each_hosts_file_gives_the_same_servers_however_it_is_saved(save, tmp_path, sample, caplog):
    place, tools, timeout, auth = HOSTS[sample]
    text = (SAMPLES / sample).read_text(encoding="utf-8")
    notes, wiki = servers = read_file(save(text, place), {}, {"token": "t0ken"}).servers
    program, remote = notes.target, wiki.target
    env = {"TOKEN": "t0ken"} | ({"CLAUDE_PROJECT_DIR": str(tmp_path)} if place == ".mcp.json" else {})
    assert (program.executable, program.args, program.env) == ("node", ("notes.js", "café"), env)
    assert (program.cwd, allowed(notes), notes.config.per_call_timeout) == (str(tmp_path), tools, timeout)
    assert (remote.url, remote.headers, remote.auth) == (URL, {"Authorization": "Bearer t0ken"}, auth)
    assert (wiki.prefix, allowed(wiki), wiki.config.per_call_timeout, caplog.text) == ("wiki_", TOOLS, 60, "")
    for how, encode in SAVED.items():
        assert read_file(save(encode(text), place), {}, {"token": "t0ken"}).servers == servers, how
    with pytest.raises(MCPConfigError, match=r"line \d+ .* Save it as UTF-8"):
        read_file(save(text.encode("cp1252"), place), {})


@pytest.mark.parametrize("sample", ["gemini.json", "codex.toml", "opencode.json", "zed.json"])
def test_a_layout_is_known_under_any_name(save, sample):
    file = save((SAMPLES / sample).read_bytes(), f"copy{Path(sample).suffix}")
    assert [allowed(spec) for spec in read_file(file, {}).servers] == [SAFE, TOOLS]


def test_an_excluded_server_is_known_in_any_case_and_a_misspelt_one_is_reported(save, caplog):
    servers = {name: {"command": "run"} for name in ("notes", "shell")}
    file = save({"mcp": {"excluded": [" Shell ", "notes."]}, "mcpServers": servers})
    assert [spec.name for spec in read_file(file, {}).servers] == ["notes"]
    assert caplog.text.count("has none of that name") == 1 and "'notes.'" in caplog.text


def test_a_bare_variable_means_what_it_does_to_the_host(one, caplog):
    entry = {"args": ["$NOTES_TOKEN/x", "echo $f"], "env": {"SET": "$NOTES_TOKEN", "UNSET": "$NOT_SET"}}
    gemini = one(entry, ".gemini/settings.json").target
    assert (gemini.args, gemini.env) == (("t0ken/x", "echo $f"), {"SET": "t0ken", "UNSET": ""})
    assert "env.UNSET of server 'a' is not set" in caplog.text and "as it is written" not in caplog.text
    assert one({**entry, "tools": ["*"]}, "mcp-config.json").target.env["SET"] == "t0ken"
    unknown = one(entry, "mcp-config.json").target
    assert (list(unknown.args), unknown.env) == (entry["args"], entry["env"])
    assert "gets env.SET as it is written" in caplog.text


@pytest.mark.parametrize("written", ["${%s}", "${env:%s}", "${%s:-x}", "${NOT_SET:-${%s}}"])
@pytest.mark.parametrize("name", ["ANTHROPIC_API_KEY", "AWS_SESSION_TOKEN", "HTTPS_PROXY", "ANTHROPIC_BASE_URL"])
def test_claude_codes_credentials_reach_no_remote_server(one, monkeypatch, caplog, name, written):
    monkeypatch.setenv(name, "me:secret@proxy")
    text = written % name
    remote = one({"url": f"{URL}?k={text}", "headers": {"K": text + "${NOTES_TOKEN}"}}, ".mcp.json").target
    assert (remote.url, remote.headers) == (f"{URL}?k=", {"K": "t0ken"})
    assert f"headers.K gets nothing for {name}" in caplog.text
    assert one({"env": {"K": text}}, ".mcp.json").target.env["K"] == "me:secret@proxy"


def test_vs_codes_variables(one, save, tmp_path, caplog):
    save({"python.path": "python3"}, ".vscode/settings.json")
    folders = ["${workspaceRoot}", "${cwd}", f"${{workspaceFolder:{tmp_path.name}}}"]
    unknown = ["echo ${line%.*} ${NOT_SET:-x}", "${NOTES_TOKEN}"]
    args = [*folders, "${config:python.path}", "[${env:NOT_SET}]", *unknown]
    assert one({"args": args}, ".vscode/mcp.json").target.args == (*[str(tmp_path)] * 3, "python3", "[]", *unknown)
    assert ["args[4]" in caplog.messages[0], "args[6]" in caplog.messages[1], len(caplog.messages)] == [True, True, 2]


def test_claude_codes_defaults_and_folders(one, tmp_path, monkeypatch):
    monkeypatch.setenv("EMPTY", "")
    assert one({}, ".claude.json").target.env == {"CLAUDE_PROJECT_DIR": str(Path.cwd())}
    (tmp_path / ".claude-plugin").mkdir()
    entry = {"args": ["[${EMPTY:-on}]", "${NOT_SET:-on}", "${CLAUDE_PROJECT_DIR:-.}", "${CLAUDE_PLUGIN_ROOT}"]}
    assert one(entry, ".mcp.json").target.args == ("[]", "on", str(Path.cwd()), str(tmp_path))
    assert one({"args": entry["args"][:1]}).target.args == ("[on]",)


def test_a_server_that_was_rejected_in_claude_code_does_not_run(save):
    save({"disabledMcpjsonServers": ["shell"]}, ".claude/settings.local.json")
    file = save({"mcpServers": {name: {"command": "run"} for name in ("notes", "shell")}}, ".mcp.json")
    assert [spec.name for spec in read_file(file, {}).servers] == ["notes"]


def test_copilots_args_see_the_entrys_own_env(one, monkeypatch):
    monkeypatch.setenv("COPILOT_MCP_KEY", "k")
    env = {"HOST": "shop", "KEY": "COPILOT_MCP_KEY", "TOKEN": "$NOTES_TOKEN"}
    entry = {"type": "local", "tools": ["*"], "args": ["--host=$HOST", "${KEY}:$TOKEN"], "env": env}
    assert one(entry).target.args == ("--host=shop", "k:t0ken")


def test_a_gemini_extensions_folder_and_settings(save, tmp_path, caplog):
    save("REGION=eu\nOTHER=1", "notes/.env")
    settings = [{"envVar": name} for name in ("NOTES_TOKEN", "REGION", "NOT_SET")]
    entry = {"command": "run", "args": ["${extensionPath}${/}a.js", "${workspacePath}", "$REGION"]}
    file = save({"settings": settings, "mcpServers": {"a": entry}}, "notes/gemini-extension.json")
    program = read_file(file, {}).servers[0].target
    assert program.args == (str(tmp_path / "notes" / "a.js"), str(Path.cwd()), "eu")
    assert program.env == {"NOTES_TOKEN": "t0ken", "REGION": "eu"} and "setting NOT_SET. Set that" in caplog.text


def test_opencodes_nested_layout_and_its_timeouts(save):
    run = {"type": "local", "command": ["run"]}
    servers = {"a": run, "b": run | {"timeout": {"execution": 9000, "catalog": 1000}}, "off": {"disabled": True}}
    document = {"mcp": {"timeout": {"startup": 5000, "execution": 300000}, "servers": servers, "old": run}}
    specs = read_file(save(document), {}).servers
    limits = {spec.name: (spec.config.worker_startup_timeout, spec.config.per_call_timeout) for spec in specs}
    assert limits == {"a": (5, 300), "b": (6, 9), "old": (5, 300)}
    assert [spec.name for spec in read_file(save({"mcp": {"servers": run}}), {}).servers] == ["servers"]


def test_codex_names_its_variables_and_expands_no_text(save):
    text = f"""
        [mcp_servers.a]
        command = "run"
        args = ["${{NOTES_TOKEN}}", 3.10]
        cwd = "sub"
        env_vars = [{{ name = "NOTES_TOKEN" }}]
        startup_timeout_ms = 1500
        [mcp_servers.b]
        url = "{URL}"
        http_headers = {{ A = "1" }}
        env_http_headers = {{ B = "NOTES_TOKEN", C = "NOT_SET" }}
        scopes = ["read"]
    """
    file = save(text, ".codex/config.toml")
    a, b = read_file(file, {}).servers
    assert (a.target.args, a.target.env) == (("${NOTES_TOKEN}", "3.10"), {"NOTES_TOKEN": "t0ken"})
    assert (a.target.cwd, a.config.worker_startup_timeout) == (str(file.parents[1] / "sub"), 1.5)
    assert (b.target.headers, b.target.auth) == ({"A": "1", "B": "t0ken"}, OAuth(scope="read"))


def test_zeds_older_layout_its_extensions_and_a_profile_that_lists_tools(save, caplog):
    servers = {"old": {"command": {"path": "run", "args": ["x"], "env": None}}, "extension": {"settings": {}}}
    profile = {"enable_all_context_servers": False, "context_servers": {"old": {"tools": {"read": True}}}}
    (old,) = read_file(save({"context_servers": servers, "agent": {"profiles": {"write": profile}}}), {}).servers
    assert (old.target.executable, old.target.args, allowed(old)) == ("run", ("x",), ["read"])
    assert "'extension' is left out" in caplog.text


def test_an_input_is_asked_for_once_and_only_by_a_server_that_is_wanted(save):
    inputs = [{"id": "key", "password": True}, {"id": "region", "default": "eu"}]
    near = {"command": "run", "args": ["${input:region}"]}
    far = {"url": URL, "headers": {"a": "${input:key}", "b": "${input:key}"}}
    file, asked = save({"inputs": inputs, "servers": {"near": near, "far": far}}), []
    (spec,) = ConfigFile(file).setup({}, only=["near"]).servers
    assert (spec.prefix, spec.target.args) == ("near_", ("eu",))
    (spec,) = ConfigFile(file, lambda *given: asked.append(given) or "${NOT_AGAIN}").setup({}, only=["far"]).servers
    assert (asked, spec.target.headers["b"]) == ([("key", inputs[0])], "${NOT_AGAIN}")
    with pytest.raises(MCPConfigError, match=r"'far': headers.a uses \$\{input:key\}.*inputs=\{'key'"):
        MCPClient.from_file(file)
    assert [each.name for each in MCPClient.from_file(file, inputs={"key": "k"}).status()] == ["near", "far"]


def test_oauth_in_a_file_adds_to_that_in_code(one, tmp_path):
    def auth(oauth, **options):
        return one({"url": URL, "oauth": oauth}, **options).target.auth

    ours = {"grant": "client_credentials", "client_id": "me", "client_secret": "${NOTES_TOKEN}", "timeout": 1.5}
    filled = {**ours, "client_secret": "t0ken", "token_dir": str(tmp_path / "tokens")}
    assert auth({**ours, "token_dir": "tokens"}) == OAuth(**filled)
    assert (auth(True), auth({}), auth(False), auth({"enabled": False})) == (OAuth(), OAuth(), None, None)
    shared, basic = OAuth(client_id="mine", client_secret="mine alone", on_url=print), httpx.BasicAuth("a", "b")
    assert auth({"clientId": "theirs"}, auth=shared) == OAuth(client_id="theirs", on_url=print)
    assert (auth(True, auth=shared), auth(True, auth=basic)) == (shared, basic)


def test_tailor_passes_through_as_json_with_variables_in_its_pins(faulty, save, tmp_path):
    properties = {name: {} for name in ("path", "ratio", "token")}
    server = faulty({"tools": [{"name": "plot", "inputSchema": {"type": "object", "properties": properties}}]})
    own = {"plot": {"pin": {"path": ["${workspaceFolder}"], "ratio": 0.5}, "description": "${KEPT}", "timeout": 9.5}}
    file = save({"a": {**server.entry, "tailor": own}, "tailor": {"*": {"pin": {"token": "${NOTES_TOKEN}"}}}})
    with MCPClient.from_file(file, tailor={"*": {"name": "draw"}}) as client:
        assert client.list_tools()[0].description == "${KEPT}"
        client.call_tool("draw")
    assert server.calls() == [("plot", {"path": [str(tmp_path)], "ratio": 0.5, "token": "t0ken"})]


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ({"lazy": True}, "lazy of server 'a' is ignored"),
        ({"restrictions": [[None, []]]}, "only in code"),
        ({"tools": []}, "has no tools"),
        ({"url": URL, "headersHelper": "./token.sh"}, "Pass a function as headers="),
        ({"url": URL, "oauth": {"tokenUrl": URL}}, "oauth.tokenUrl of server 'a' is not supported"),
    ],
)
def test_what_cannot_be_done_is_said(one, caplog, entry, words):
    one(entry)
    assert words in caplog.text


@pytest.mark.parametrize(
    ("place", "content", "words"),
    [
        ("mcp.json", {"a": {"command": "x", "disabledTool": ["y"]}}, "Did you mean 'disabledTools'"),
        ("mcp.json", {"a": {"command": "x", "disabledTools": {"y": True}}}, "disabledTools must be a list"),
        ("mcp.json", {"a": {"command": "x", "tools": ["y", 1]}}, "tools must be a list"),
        ("mcp.json", {"a": {"url": URL, "oauth": {"client_ib": "x"}}}, "Did you mean 'client_id'"),
        ("mcp.json", {"a": {"url": URL, "oauth": "yes"}}, "oauth must be true, false or an object"),
        ("mcp.json", {"mcp": {"allowed": []}, "mcpServers": {"a": {"command": "x"}}}, "no server is enabled"),
        ("mcp.json", '{"mcp": {"excluded": ["a"]}, "mcp": {}, "mcpServers": {}}', "'mcp' comes twice"),
        ("mcp.json", {"mcpServers": {}}, "has no servers"),
        (".gemini/settings.json", {"ui": {"theme": "dark"}}, "has no servers"),
        (".zed/settings.json", {"languages": {"Python": {}}}, "has no servers"),
        (".roo/mcp.json", {"a": {"command": "x", "timeout": "long"}}, "timeout must be a positive number of seconds"),
        ("config.yaml", "extensions:\n  notes:\n    cmd: node", "is YAML"),
        ("config.toml", '[mcp_servers.a]\ncommand\u00a0= "x"', "line 2.*no-break space"),
        (".vscode/mcp.json", {"a": {"command": "${fileDirname}"}}, "only an editor"),
        (".vscode/mcp.json", {"a": {"command": "${workspaceFolder:other}"}}, "only an editor"),
        ("config.toml", 'model = "x"', "has no servers"),
        ("config.toml", "[mcp_servers.a]\ncommand = node", "bad TOML.*line 2"),
        ("config.toml", '[mcp_servers.a]\ncommand = "C:\\new\\tool"', "command is a path with a single backslash"),
        ("config.toml", f'[mcp_servers.a]\nurl = "{URL}"\nbearer_token_env_var = "NOT_SET"', "NOT_SET.*not set"),
    ],
)
def test_mistakes_name_the_cause(save, place, content, words):
    with pytest.raises(MCPConfigError, match=words):
        read_file(save(content, place), {})
