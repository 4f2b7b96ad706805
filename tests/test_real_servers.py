"""Published servers, fetched by npx and uvx."""

import asyncio
import json
import os
import subprocess

import pytest

from crewai_mcp_toolbox import MCPClient, MCPToolSet
from support import EVERYTHING, FIRST_DOWNLOAD, need, run_python

pytestmark = pytest.mark.timeout(600)


@pytest.mark.slow
def test_crews_on_the_filesystem_server(llm, tmp_path):
    need("npx")
    file = tmp_path / "new folder" / "a.txt"

    async def read_it_back():
        async with MCPToolSet(directory_path=file.parent) as tools:
            return await llm.crew(tools).kickoff_async()

    llm.steps = [[("write_file", {"path": str(file), "content": "héllo"})]]
    with MCPToolSet(directory_path=file.parent, config=FIRST_DOWNLOAD) as tools:
        llm.crew(tools).kickoff()
    llm.steps = [[("read_text_file", {"path": str(file), "head": None, "tail": None})]]
    assert asyncio.run(read_it_back()).raw.endswith("héllo") and file.read_text() == "héllo"


@pytest.mark.slow
def test_the_command_line_on_a_directory(tmp_path):
    need("npx")
    (tmp_path / "a.txt").write_text("from the disk")
    words = ["read_text_file", f"path={tmp_path / 'a.txt'}", "--directory", tmp_path, "--timeout", 100]
    assert run_python("-m", "crewai_mcp_toolbox", "call", *words).stdout == "from the disk\n"


def test_server_everything(caplog):
    with MCPClient(need("npx"), EVERYTHING, config=FIRST_DOWNLOAD, on_elicit=lambda asked: {"name": "Ada"}) as client:
        assert "5" in client.call_tool("get-sum", {"a": 2, "b": 3}).text
        image = client.call_tool("get-tiny-image")
        assert "[image: image/png" in image.text and any((b.data or b"").startswith(b"\x89PNG") for b in image.content)
        assert "temperature" in client.call_tool("get-structured-content", {"location": "Chicago"}).structured
        assert "Ada" in client.call_tool("trigger-elicitation-request").text
        assert client.read_resource(client.list_resources()[0].uri).text
        assert client.list_resource_templates()[0].uri_template
        assert "Oslo" in client.get_prompt("args-prompt", {"city": "Oslo"}).text
    assert caplog.text == ""


@pytest.mark.slow
def test_uvx_time():
    need("uvx")
    with MCPToolSet("uvx mcp-server-time", config=FIRST_DOWNLOAD) as tools:
        assert json.loads(tools["get_current_time"].run(timezone="Asia/Tokyo"))["datetime"].endswith("+09:00")


@pytest.mark.slow
def test_a_crew_uses_three_servers_of_five_while_a_fourth_is_killed(llm, tmp_path):
    subprocess.run([need("git"), "init", "-q", tmp_path], check=True)
    (tmp_path / "note.txt").write_text("from the disk")
    chroma = ["--with", "pydantic<2.13", "--with", "mcp<2", "chroma-mcp", "--client-type", "ephemeral"]
    servers = {
        "files": {
            "command": need("npx"),
            "args": ["-y", "@modelcontextprotocol/server-filesystem", "${workspaceFolder}"],
        },
        "everything": {"command": "npx", "args": EVERYTHING},
        "git": {"command": need("uvx"), "args": ["mcp-server-git"]},
        "time": {"command": "uvx", "args": ["mcp-server-time"]},
        "chroma": {"command": "uvx", "args": chroma, "env": {"ANONYMIZED_TELEMETRY": "False"}},
    }
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": servers}))

    def kill_then_call(request):
        os.kill(tools.client.status()[1].pid, 9)
        return [
            ("files_read_text_file", {"path": str(tmp_path / "note.txt")}),
            ("git_git_status", {"repo_path": str(tmp_path)}),
            ("chroma_chroma_create_collection", {"collection_name": "otters"}),
        ]

    llm.steps = [kill_then_call]
    with MCPToolSet.from_file(tmp_path / "mcp.json", config=FIRST_DOWNLOAD) as tools:
        output = llm.crew(tools).kickoff()
        assert tools["everything_echo"].run(message="back") == "Echo: back"
        assert "UTC" in tools["time_get_current_time"].run(timezone="UTC")
        assert [status.respawns for status in tools.client.status()] == [0, 1, 0, 0, 0]
    assert not output.tasks_output[0].tool_failures
    assert all(word in text for word, text in zip(("from the disk", "note.txt", "otters"), llm.results(), strict=True))
