"""What users stored with a released version still opens. The files in stored/ were written by that version."""

import json
import os
import pickle
import shutil

import pytest

from crewai_mcp_toolbox import CallFinished, MCPConfig, MCPConnectionError, MCPToolExecutionError, ServerState
from scripted_http import ScriptedHTTP
from support import ROOT, run_python

STORED = ROOT / "tests" / "stored" / "0.1.0"


def load(name):
    return pickle.loads((STORED / name).read_bytes())


def test_pickled_toolsets_and_tools(monkeypatch):
    monkeypatch.chdir(ROOT)
    stored = load("clients.pickle")
    with stored["toolset"] as tools:
        assert [tool.name for tool in tools][:3] == ["add", "multiply", "list_mcp_resources"]
        assert stored["tool"].run(a=25, b=16) == stored["tools"]["multiply"].run(a=25, b=16) == "400"
        assert [(status.name, status.calls) for status in tools.client.status()] == [("calc", 2)]
        assert pickle.loads(pickle.dumps(stored["tool"])).run(a=2, b=2) == "4"


def test_pickled_values():
    stored = load("values.pickle")
    assert (stored["spec"].name, stored["result"].text, stored["status"].state) == ("add", "3", ServerState.STOPPED)
    assert isinstance(stored["error"], MCPToolExecutionError) and "zero" in stored["error"].result.text
    assert isinstance(stored["event"], CallFinished) and stored["config"] == MCPConfig(per_call_timeout=45)
    assert pickle.loads(pickle.dumps(stored["result"])) == stored["result"] and "add" in repr(stored)


def test_a_token_file_is_used_by_a_pickled_remote_client(tmp_path, monkeypatch):
    shutil.copytree(STORED / "tokens", tmp_path / "tokens")
    monkeypatch.chdir(tmp_path)
    with ScriptedHTTP() as proxy:  # the file's name holds the URL, so the server answers as its proxy
        proxy.on["*"] = lambda request: request.respond(503)
        monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/mcp"))
        monkeypatch.setenv("no_proxy", "")
        with pytest.raises(MCPConnectionError, match="503"):
            load("clients.pickle")["remote"].start()
    headers = proxy.requests[0]["headers"]
    assert (headers["authorization"], headers["x-team"]) == ("Bearer stored-token", "blue")


@pytest.mark.slow
def test_a_checkpoints_tools_reattach():
    code = """if True:
        import sys
        from crewai import Crew
        from crewai.state.checkpoint_config import CheckpointConfig
        from crewai_mcp_toolbox import MCPToolSet
        with MCPToolSet("python", ["examples/calculator_server.py"], name="calc", resource_tools=True):
            add, _, resources, *_ = Crew.from_checkpoint(CheckpointConfig(restore_from=sys.argv[1])).agents[0].tools
            print(f"[{add.run(a=2, b=3)}, {resources.run()}]")
    """
    done = run_python("-c", code, STORED / "checkpoint.json", cwd=ROOT, env={**os.environ, "OPENAI_API_KEY": "unused"})
    assert json.loads(done.stdout.splitlines()[-1]) == [5, []]
