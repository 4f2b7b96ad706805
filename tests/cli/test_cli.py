"""The crewai-mcp command, with real servers. It gets a process of its own only where that is the subject."""

import base64
import json
import os
import shlex
import signal
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from crewai_mcp_toolbox.cli.app import app
from crewai_mcp_toolbox.cli.arguments import from_words
from crewai_mcp_toolbox.cli.options import Common, _header
from crewai_mcp_toolbox.cli.output import Output, indented_json, printable
from crewai_mcp_toolbox.cli.servers import Servers
from crewai_mcp_toolbox.exceptions import MCPConfigError, MCPToolInputError
from scripted_http import ScriptedHTTP
from support import free_port, needs_signals, run_python, until

COMMAND = [sys.executable, "-m", "crewai_mcp_toolbox"]
HOSTILE = "[bold]x[/bold] [/nope] :smile: \x1b]0;title\x07\x1b[31m\x9b\r\u202e"
SHOWN = r"[bold]x[/bold] [/nope] :smile: \u001b]0;title\u0007\u001b[31m\u009b"
ORDER = {
    "name": "order",
    "description": "Place an order. It ships tomorrow.",
    "inputSchema": {
        "type": "object",
        "properties": {
            "zip": {"type": "string", "description": "Postal code"},
            "count": {"type": "integer", "default": 1, "minimum": 1},
            "gift": {"type": "boolean"},
            "note": {"type": "string"},
            "limit": {"type": ["integer", "null"]},
            "items": {"type": "array", "items": {"$ref": "#/$defs/Item"}},
        },
        "required": ["zip"],
        "$defs": {"Item": {"type": "object", "properties": {"sku": {"type": "string", "description": "Stock unit"}}}},
    },
}


def cli(*words, code=0, stdin="", env=None):
    """Runs the command in this process, which saves a second each time."""
    result = CliRunner().invoke(app, list(map(str, words)), input=stdin, env=env, catch_exceptions=False)
    assert result.exit_code == code, result.stdout + result.stderr
    return result


def servers_of(**options):
    return Servers(Common(**options), Output(as_json=False))


def on(server):
    return "-s", shlex.join([sys.executable, *server.args])


def row(text, first):
    return next(" ".join(line.split()) for line in text.splitlines() if line.split()[:1] == [first])


def write_config(tmp_path, **servers):
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    return tmp_path / "mcp.json"


def test_help_imports_no_large_library():
    done = run_python("-X", "importtime", "-m", "crewai_mcp_toolbox", "--help")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"mcp", "crewai", "httpx", "pydantic", "structlog", "jsonschema"}
    assert "doctor" in done.stdout


def test_the_installed_command_calls_a_tool_without_crewai_and_warns_in_plain_words(faulty, tmp_path):
    file = write_config(tmp_path, a={**faulty().entry, "env": {"KEY": "$PLAIN"}})
    words = ["crewai-mcp", "call", "echo", "--config", file]
    done = subprocess.run(words, capture_output=True, text=True, env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"})
    assert (done.returncode, done.stdout) == (0, "{}\n")
    assert "\nWarning: Server 'a' gets env.KEY" in done.stderr
    assert "crewai" not in {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_list_and_args_read_the_schema_and_call_nothing(faulty):
    server = faulty({"tools": [ORDER]})
    assert row(cli(*on(server), "list").stdout, "order").endswith(
        "zip, [count], [gift], [note], [limit], [items] Place an order."
    )
    shown = cli("args", "order", *on(server)).stdout
    assert row(shown, "zip") == "zip string yes Postal code"
    assert row(shown, "count") == "count integer (at least 1) no 1"
    assert row(shown, "items[].sku") == "items[].sku string no Stock unit"
    described = json.loads(cli("--json", "args", "order", *on(server)).stdout)
    assert described["input_schema"] == ORDER["inputSchema"]
    assert [each.get("default") for each in described["parameters"][:2]] == [None, 1]
    assert server.calls() == []


def test_values_are_converted_by_the_schema(faulty):
    server = faulty({"tools": [ORDER]})
    pairs = ["zip=01234", "count=2", "gift=true", "note=25", "limit=null", 'items=[{"sku": "a=b"}]', "gifts:=[1]"]
    done = cli(*on(server), "call", "order", *pairs)
    sent = {"zip": "01234", "count": 2, "gift": True, "note": "25", "limit": None, "items": [{"sku": "a=b"}]}
    assert server.calls() == [("order", {**sent, "gifts": [1]})]
    assert done.stdout == json.dumps(server.calls()[0][1], indent=2) + "\n"
    assert "Did you mean 'gift'" in done.stderr


def test_arguments_come_from_stdin_and_the_result_is_json(faulty):
    server = faulty({"tools": [ORDER]})
    done = cli(*on(server), "call", "order", "-", "count=3", "--json", stdin='{"zip": "1"}')
    assert json.loads(json.loads(done.stdout)["content"][0]["text"]) == {"zip": "1", "count": 3}


@pytest.mark.parametrize(
    ("words", "json_text", "message"),
    [
        (["a=1", "hunter2"], None, "Argument 2 is not name=value"),
        (["a=1", "a=2"], None, "given twice"),
        (["a=1"], '{"a": 2}', "given twice"),
        ([], '{"a": 1, "a": 2}', "--args is not valid JSON"),
        (["a:=hunter2"], None, "not valid JSON"),
        ([], "{hunter2}", "--args is not valid JSON"),
        ([], "[1]", "must be a JSON object"),
        (["-"], "{}", "not both"),
    ],
)
def test_malformed_arguments_are_explained_and_not_quoted(words, json_text, message):
    with pytest.raises(MCPToolInputError, match=message) as caught:
        from_words(words, json_text)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("words", "code", "message", "sent"),
    [
        (["error", "message=out of stock"], 1, "out of stock", 1),
        (["order", "zip=1", "count=many"], 2, "count: expected integer", 0),
        (["orde"], 2, "Did you mean 'order'", 0),
        (["crash"], 3, "connection lost", 1),
    ],
)
def test_exit_codes(faulty, words, code, message, sent):
    server = faulty({"tools": [ORDER, "error", "crash"]})
    done = cli(*on(server), "call", *words, code=code)
    assert done.stdout == ""
    assert message in done.stderr
    assert len(server.calls()) == sent


def test_a_timeout_names_the_option(faulty, clock):
    server = faulty()
    with clock.advancing(5, when=server.calls):
        done = cli(*on(server), "call", "sleep", "--timeout", "5", code=3)
    assert (done.stdout, len(server.calls())) == ("", 1)
    assert "Raise --timeout" in done.stderr


def test_a_server_that_cannot_start_is_a_json_error_on_stderr(faulty):
    server = faulty({"exit": 1, "stderr": "bad key hunter2-secret"})
    done = cli(*on(server), "--env", "API_KEY=hunter2-secret", "list", "--json", code=3)
    error = json.loads(done.stderr)["error"]
    assert (done.stdout, error["type"]) == ("", "MCPProcessError")
    assert "bad key [secret:API_KEY]" in error["message"]


@pytest.mark.parametrize(
    "words",
    [
        ["--header", "X-Key:", "hunter2", "list"],
        ["list", "--header", "Authorization:Bearer", "hunter2"],
        ["list", "--env", "hunter2"],
    ],
)
def test_a_mistyped_secret_is_not_echoed(words):
    done = cli("-s", "no-such-program", *words, code=2)
    assert done.stderr
    assert "hunter2" not in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "exactly one of --server"),
        ({"server": "a", "directory": "b"}, "exactly one of --server"),
        ({"server": "a", "header": [("A", "b")]}, "--header is for a URL"),
        ({"server": "a", "timeout": 0}, "--timeout must be a positive number"),
        ({"config": "no-such-file.json"}, "no-such-file.json"),
    ],
)
def test_bad_server_options(options, message):
    with pytest.raises(MCPConfigError, match=message):
        servers_of(**options).setup()


def test_the_timeout_is_the_option_then_the_variable_then_the_file_then_30(monkeypatch, tmp_path):
    file = str(write_config(tmp_path, a={"command": "a", "config": {"per_call_timeout": 300}}, b={"command": "b"}))

    def limits(**options):
        return [spec.config.per_call_timeout for spec in servers_of(config=file, **options).setup().servers]

    monkeypatch.delenv("TOOL_TIMEOUT", raising=False)
    assert limits() == [300, 30]
    monkeypatch.setenv("TOOL_TIMEOUT", "7")
    assert (limits(), limits(timeout=2)) == ([7, 7], [2, 2])
    monkeypatch.setenv("TOOL_TIMEOUT", "soon")
    with pytest.raises(MCPConfigError, match="TOOL_TIMEOUT"):
        limits()


def test_directory_and_header_describe_their_servers(tmp_path):
    assert servers_of(directory=str(tmp_path)).setup().servers[0].target.directory == str(tmp_path)
    remote = servers_of(server="http://127.0.0.1/mcp", header=[_header("X-Key: a:b")]).setup().servers[0].target
    assert remote.headers == {"X-Key": "a:b"}


def test_env_is_gathered_from_both_sides_of_the_command(faulty):
    done = cli("--env", "A=1=2", *on(faulty()), "call", "env", "--env", "B", env={"B": "mine", "C": "private"})
    env = json.loads(done.stdout)["env"]
    assert (env["A"], env["B"], env.get("C")) == ("1=2", "mine", None)


def test_a_servers_text_is_shown_as_text(faulty):
    server = faulty({"tools": [{"name": "result", "description": HOSTILE}, "error"]})
    result = json.dumps({"result": {"content": [{"type": "text", "text": HOSTILE}]}})
    done = cli(*on(server), "shell", code=1, stdin=f"list\nresult, {result}\nerror, message={json.dumps(HOSTILE)}\n")
    assert (done.stdout.count(SHOWN), done.stderr.count(SHOWN)) == (2, 1)
    assert not set(done.stdout + done.stderr) & set("\x1b\x07\x9b\u202e")


def test_indenting_changes_no_value():
    text = '{"a":[1.5,{ }],"b":"x,\\"{ \\u00e9\\u009b\\ud800"}'
    shown = printable(indented_json(text))
    assert shown.splitlines()[1:4] == ['  "a": [', "    1.5,", "    {}"]
    assert json.loads(shown) == json.loads(text)
    for kept in ("{not json", "12", '{"a":1,"a":2}', "[1e999]", "[12345678901234567890.5]"):
        assert indented_json(kept) is None


def test_binary_content_is_saved(faulty, tmp_path):
    server, target = faulty(), tmp_path / "out.png"
    blocks = [{"type": "image", "mimeType": "image/png", "data": base64.b64encode(d).decode()} for d in (b"\0a", b"b")]
    blocks.append({"type": "text", "text": "Two charts."})
    call = [*on(server), "call", "result", "--args", json.dumps({"result": {"content": blocks}})]
    assert "no directory" in cli(*call, "--output", tmp_path / "absent" / "out.png", code=2).stderr
    assert server.calls() == []
    done = cli(*call, "--output", target)
    assert str(target) in done.stderr and done.stdout == "Two charts.\n"
    assert (target.read_bytes(), (tmp_path / "out-2.png").read_bytes()) == (b"\0a", b"b")


def test_a_saved_result_is_not_printed_too(faulty, tmp_path):
    call = [*on(faulty()), "call", "echo", "a=1", "-o", target := tmp_path / "out.json"]
    assert cli(*call).stdout == "" and target.read_text() == '{"a": "1"}'
    assert json.loads(cli(*call, "--json").stdout) == {"files": [str(target)], "text": ""}


@pytest.mark.parametrize(("structured", "saved"), [(None, None), ({"content": ""}, None), ({"rows": 0},) * 2])
def test_an_empty_result_is_saved_as_an_empty_file(memory, tmp_path, structured, saved):
    server, target = memory(), tmp_path / "out"
    server.methods["tools/call"] = lambda _: {
        "content": [{"type": "text", "text": ""}],
        "structuredContent": structured,
    }
    cli("-s", server.command, "call", "echo", "-o", target)
    assert json.loads(target.read_text() or "null") == saved


def test_verbose_shows_the_wire_without_secrets(memory):
    call = ["-s", memory().command, "--env", "API_KEY=hunter2-secret", "call", "echo", "a=hunter2-secret"]
    shown = cli("-v", *call).stderr
    assert '"tools/call"' in shown and " <- " in shown and "[secret:API_KEY]" in shown and "hunter2" not in shown
    assert cli(*call).stderr == ""


def test_progress_goes_to_stderr(faulty):
    done = cli(*on(faulty()), "call", "progress")
    assert done.stdout == "{}\n"
    assert "progress: 1/3 s1" in done.stderr


def test_resources_and_prompts(faulty, tmp_path):
    offers = {"tools": {}, "resources": {}, "prompts": {}}
    server = faulty({"capabilities": offers, "resources": {"note://a": "first\r\n"}, "prompts": ["greet"]})
    assert row(cli(*on(server), "resources").stdout, "note://a")
    assert cli(*on(server), "read", "note://a", "--output", tmp_path).stdout == ""
    assert cli(*on(server), "read", "note://a").stdout == "first\n"
    assert (tmp_path / "result.txt").read_bytes() == b"first\r\n"
    assert [each["name"] for each in json.loads(cli(*on(server), "prompts", "--json").stdout)] == ["greet"]
    assert cli(*on(server), "prompt", "greet", "zip=01").stdout == 'user: {"zip": "01"}\n'


@needs_signals
@pytest.mark.slow
def test_ctrl_c_cancels_the_call_and_leaves_nothing(faulty):
    server = faulty({"children": True})
    with subprocess.Popen([*COMMAND, *on(server), "call", "sleep"], stderr=subprocess.PIPE, text=True) as process:
        until(server.calls)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode == 130
    assert server.journal("cancelled")
    assert server.survivors() == []


def test_doctor_reports_every_server(faulty, tmp_path):
    odd = {"name": "odd", "inputSchema": {"type": "object", "properties": {"a": {"$ref": "#/nowhere"}}}}
    with ScriptedHTTP() as web:
        file = write_config(
            tmp_path,
            missing={"command": "no-such-program"},
            dying=faulty({"exit": 2}).entry,
            noisy=faulty({"noise": True, "tools": [odd]}).entry,
            down={"url": f"http://127.0.0.1:{free_port()}/mcp?key=hunter2-secret"},
            web={"url": web.url},
        )
        done = cli("doctor", "--config", file, "--json", code=3)
    missing, dying, noisy, down, web = reports = json.loads(done.stdout)
    assert [report["ok"] for report in reports] == [False, False, True, False, True]
    assert missing["program"] is None and "Install no-such-program" in missing["remedy"]
    assert dying["stderr"] == "cannot start: no database" and "stderr" in dying["remedy"]
    assert noisy["junk_lines"] and noisy["schema_warnings"][0].startswith("noisy_odd: ")
    assert "running" in down["remedy"] and "hunter2" not in done.stdout
    assert (web["tools"], web["transport"]) == (1, "http")
    assert web["protocol_version"] and web["startup_time"] and web["probe_time"]


def test_doctor_in_words(faulty):
    shown = cli("doctor", *on(faulty({"tools": ["a", "b"]}))).stdout
    assert shown.splitlines()[0].endswith(": OK")
    assert (row(shown, "Program"), row(shown, "Tools")) == (f"Program {sys.executable}", "Tools 2")
    assert (row(shown, "Server"), row(shown, "Sandbox")[:20]) == ("Server f 1", "Sandbox not confined")


def test_doctor_says_what_is_confined_and_which_packages_have_no_version(tmp_path):
    packages = {
        "npx -y @scope/notes /data@1.2.3": "@scope/notes",
        "npx notes@latest": "notes@latest",
        "npx -p notes@1 serve": "notes@1",
        "cmd /c npx.cmd -y notes": "notes",
        "uvx --python 3.12 notes>=1.0": "notes>=1.0",
        "uv tool run --from git+https://me:hunter2@git.example/notes serve": "git+https://git.example/notes",
        **dict.fromkeys(["npx -y @scope/notes@1.2.3-rc.1", "npx ./notes", "uvx notes[all]==1.2", "uvx notes@1.2"]),
        **dict.fromkeys(["uvx --from git+https://git.example/notes@v1 serve", "node notes"]),
    }
    # These programs do not exist, so nothing is fetched.
    entries = [{"command": str(tmp_path / line.split()[0]), "args": line.split()[1:]} for line in packages]
    entries[0]["sandbox"] = {"write": ["."]}
    file = write_config(tmp_path, **{f"s{number}": entry for number, entry in enumerate(entries)})
    reports = json.loads(cli("doctor", "--config", file, "--json", code=3).stdout)
    assert [report["unpinned_package"] for report in reports] == list(packages.values())
    assert [report["confined"] for report in reports[:2]] == [True, False]
    shown = cli("doctor", "--config", file, "--only", "s0", code=3).stdout
    assert row(shown, "Sandbox") == "Sandbox confined, without the network"
    assert row(shown, "writes") == f"writes {tmp_path}" and "no exact version" in row(shown, "Package")
