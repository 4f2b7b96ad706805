"""``crewai-mcp serve`` as a real process, in front of real ones."""

import json
import signal
import socket
import subprocess

import pytest
from typer.testing import CliRunner

from crewai_mcp_toolbox import MCPClient, MCPConnectionError, MCPToolInputError
from crewai_mcp_toolbox.cli.app import app
from fronts import COMMAND, TOKEN, hello, serve_command
from support import kill, needs_signals, until

PLAN = {"tools": ["echo", "hold", "crash", "env", "sleep"]}


def config_of(server, **more):
    path = server.folder / "mcp.json"
    path.write_text(json.dumps({"mcpServers": {"one": {**server.entry, **more}}}))
    return str(path)


def test_on_stdio_filters_pins_and_the_lock_hold(faulty):
    pinned = {"name": "echo", "inputSchema": {"type": "object", "properties": {"repo": {"type": "string"}}}}
    server = faulty({"tools": [pinned, "crash", "env"]}, {"tools": [pinned, "crash", "env", "added"]})
    config = config_of(server, exclude=["env"], tailor={"echo": {"pin": {"repo": "ours"}}})
    lock = str(server.folder / "lock")
    assert CliRunner().invoke(app, ["--config", config, "lock", lock]).exit_code == 0
    with MCPClient(COMMAND[0], [*COMMAND[1:], "--config", config, "--lock", lock, "serve"]) as client:
        assert [tool.name for tool in client.list_tools()] == ["echo", "crash"]
        with pytest.raises(MCPToolInputError, match="pinned"):
            client.call_tool("echo", {"repo": "theirs"})
        with pytest.raises(MCPConnectionError) as caught:
            client.call_tool("crash")
        assert caught.value.sent and "dying now" not in str(caught.value)
        assert json.loads(client.call_tool("echo", {"text": "x" * 3_000_000}).text)["repo"] == "ours"
        assert client.status()[0].respawns == client.status()[0].junk_lines == 0
    assert [tool for tool, _ in server.calls()] == ["crash", "echo"] and not server.survivors()


@pytest.mark.slow
@pytest.mark.parametrize("end", ["stdin", pytest.param("SIGTERM", marks=needs_signals)])
def test_on_stdio_bad_lines_are_answered_and_the_end_leaves_nothing(faulty, end):
    server = faulty(PLAN)
    argv = [*COMMAND, "--config", config_of(server), "serve"]

    def send(*messages):
        lines = [
            each if isinstance(each, bytes) else json.dumps({"jsonrpc": "2.0", **each}).encode() for each in messages
        ]
        front.stdin.write(b"\n".join([*lines, b""]))
        front.stdin.flush()

    def reply(request_id):
        return next(each for each in map(json.loads, front.stdout) if each["id"] == request_id)

    def call(request_id, name):
        return {"id": request_id, "method": "tools/call", "params": {"name": name}}

    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as front:
        send(hello(), {"method": "notifications/initialized"}, b"", b'{"id": 1, "method": "tools/call", "params": {{')
        assert reply(1)["error"]["code"] == -32700
        send(b'{"id": 2, "params": "%s"}' % (b"x" * 2**25))
        assert "33554432 bytes" in reply(2)["error"]["message"]
        send(call(3, "sleep"), {"method": "notifications/cancelled", "params": {"requestId": 3}}, call(4, "hold"))
        until(lambda: ("hold", {}) in server.calls())
        if end == "stdin":
            front.stdin.close()
        else:
            front.terminate()
            until(lambda: send(call(5, "echo")) or reply(5)["result"].get("isError"))
            server.open_gate()
            assert reply(4)["result"] == {"content": [{"type": "text", "text": "{}"}]}
        assert front.wait(15) == 0
    assert not server.survivors()


@needs_signals
@pytest.mark.slow
def test_over_http_sigterm_drains_and_a_second_one_cuts_that_short(faulty):
    server = faulty(PLAN)
    config = config_of(server, inherit_env=True, config={"shutdown_timeout": 0.5})
    with serve_command("--config", config, "serve") as front, front.client() as client:
        assert "CREWAI_MCP_TOKEN" not in client.call_tool("env").text
        kill(server.launches()[0])
        until(lambda: len(server.launches()) == 2 and front.ready() == 200)
        endless = client.submit("sleep")
        until(lambda: len(server.calls()) == 2)
        finishing = client.submit("hold")
        until(lambda: len(server.calls()) == 3)
        front.process.send_signal(signal.SIGTERM)
        until(lambda: front.ready() == 503)
        with pytest.raises(MCPConnectionError, match="is stopping") as refused:
            client.call_tool("echo")
        server.open_gate()
        assert finishing.result().text == "{}" and not refused.value.sent
        front.process.send_signal(signal.SIGTERM)
        assert "the front was stopped" in str(endless.exception()) and endless.exception().sent
        assert front.process.wait(15) == 0
        assert TOKEN not in (said := front.process.stderr.read()) and "Traceback" not in said
    assert len(server.calls()) == 3 and not server.survivors()


def test_bad_usage_starts_no_server(faulty):
    server = faulty(PLAN)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for words, token, said in [
            (["--port", "0"], None, "CREWAI_MCP_TOKEN must hold a secret"),
            (["--host", "127.0.0.1"], TOKEN, "Add --port"),
            (["--port", str(taken.getsockname()[1])], TOKEN, "Cannot listen on port"),
            (["--port", "0", "--allow-host", "*"], TOKEN, "An allowed host is a name"),
            (["--drain", "-1"], TOKEN, "drain must be"),
        ]:
            argv = ["--config", config_of(server), "serve", *words]
            done = CliRunner().invoke(app, argv, env={"CREWAI_MCP_TOKEN": token})
            assert done.exit_code == 2 and said in done.output, done.output
    assert not server.launches()
