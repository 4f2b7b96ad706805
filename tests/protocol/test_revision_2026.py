"""An SDK 2 server, as it comes and with ``initialize`` refused, and a FastMCP 4 server."""

import contextlib
import importlib.util
import subprocess
import sys

import pytest

from crewai_mcp_toolbox import MCPClient, MCPTimeoutError, MCPToolExecutionError
from load import survives_restarts
from support import SERVERS, Service, need, python_in, until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

SERVER = SERVERS / "sdk2.py"


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    if importlib.util.find_spec("fastmcp_tasks"):
        return sys.executable
    folder, packages = tmp_path_factory.mktemp("sdk2"), ["mcp>=2.4,<3", "fastmcp>=4.2,<5", "fastmcp-tasks"]
    subprocess.run([need("uv"), "venv", "-q", "--no-project", "--python", sys.executable, folder], check=True)
    subprocess.run([need("uv"), "pip", "install", "-q", "--compile-bytecode", "-p", folder, *packages], check=True)
    return python_in(folder)


@contextlib.contextmanager
def opened(python, transport, era, **options):
    with contextlib.ExitStack() as stack:
        target = [python, [SERVER, era]]
        if transport == "http":
            target = [stack.enter_context(Service(python, SERVER, era, "{port}")).url + "/mcp"]
        yield stack.enter_context(MCPClient(*target, **options))


@pytest.mark.parametrize("transport", ["stdio", "http"])
@pytest.mark.parametrize(("era", "version"), [("both", "2025-11-25"), ("modern", "2026-07-28")])
def test_calls_headers_and_questions(python, transport, era, version):
    with opened(python, transport, era, on_elicit=lambda asked: {"name": "Ada"}) as client:
        assert client.call_tool("routed", {"region": " 世界\r\nX: y"}).text == " 世界\r\nX: y"
        assert client.call_tool("greet").text == "Hello, Ada"
        with pytest.raises(MCPTimeoutError):
            client.call_tool("echo", {"seconds": 60}, timeout=0.3)
        client.restart()
        assert client.call_tool("echo", {"n": 1}).text == "1"
        assert client.status()[0].protocol_version == version


@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_tool_changes_come_through_a_subscription(python, transport):
    config = {"health_check_interval": 0.02, "protocol_version": "2026-07-28"}
    with opened(python, transport, "both", config=config) as client:
        until(lambda: client.call_tool("grow") and "fresh" in [tool.name for tool in client.list_tools()])
        with pytest.raises(MCPToolExecutionError, match="elicit"):
            client.call_tool("greet")
        assert (client.status()[0].protocol_version, client.status()[0].respawns) == ("2026-07-28", 0)


def test_the_health_probe_is_discover(python):
    with opened(python, "stdio", "modern", config={"health_check_interval": 0.001}) as client:
        until(lambda: client.call_tool("heard").text.count("server/discover") > 3)
        assert "ping" not in client.call_tool("heard").text.split()


@pytest.mark.parametrize("era", ["both", "modern"])
def test_killed_and_restarted_under_load(python, era):
    with Service(python, SERVER, era, "{port}") as service, MCPClient(service.url + "/mcp") as client:
        survives_restarts(service, lambda n: client.call_tool("echo", {"n": n}).text)


def test_fastmcp_on_stdio_runs_its_tasks_and_asks_in_the_new_way(python):
    with MCPClient(python, [SERVERS / "fastmcp4.py"], on_elicit=lambda asked: {"value": "Ada"}) as client:
        assert [client.call_tool(name).text for name in ("ask_in_a_task", "ask")] == ["Ada", "Ada"]
        assert '"protocol_version": "2025-11-25"' in str(client.submit("ask_the_old_way").exception())
        assert (client.status()[0].server_name, client.status()[0].server_version) == ("builder", "9.1")


def test_fastmcp_over_http_is_spoken_to_in_both_revisions(python):
    with (
        Service(python, SERVERS / "fastmcp4.py", "{port}") as service,
        MCPClient(service.url + "/mcp", on_elicit=lambda asked: {"value": "Ada"}) as client,
    ):
        assert "the next call" in str(client.submit("ask").exception())
        assert [client.call_tool(name).text for name in ("ask_in_a_task", "ask", "ask_the_old_way")] == ["Ada"] * 3
