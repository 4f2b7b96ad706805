"""run_mcp_script: real sandboxes, whose calls go to servers in memory."""

import asyncio
import contextlib
import json
import pickle
import subprocess
import sys
from dataclasses import replace

import psutil
import pytest

from crewai_mcp_toolbox import (
    CallFinished,
    MCPConnectionError,
    MCPTimeoutError,
    MCPToolExecutionError,
)
from memory import Fail
from support import CALCULATOR, alive, until, windows_lacks

READ = {"readOnlyHint": True}
NUMBER = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
SPIN = "await echo()\nwhile True: pass"


def run(view, code, **options):
    return view.call_tool("run_mcp_script", {"code": code}, **options).text


def failure(view, code, kind=MCPToolExecutionError, **options):
    with pytest.raises(kind) as caught:
        run(view, code, **options)
    return str(caught.value)


def sandboxes(pid=None):
    found = []
    for child in psutil.Process(pid).children():
        with contextlib.suppress(psutil.NoSuchProcess):  # it has just ended
            found += [child] if child.name().startswith("monty") else []
    return found


@pytest.fixture
def server(memory):
    server = memory()

    @server.tool(name="double-it", schema=NUMBER, outputSchema=NUMBER, annotations=READ)
    def double(call):
        doubled = {"n": 2 * call.arguments["n"]}
        return {"content": [{"type": "text", "text": json.dumps(doubled)}], "structuredContent": doubled}

    server.tool(server.handlers["hold"], name="look", annotations=READ)
    return server


@pytest.fixture
def view(server):
    with server.client() as client:
        yield client.scriptable()


def test_what_a_script_gives(view):
    for code, output in {
        "print('a', 1)\n(await double_it(n=2))['n'] + 1": "a 1\n5",
        "await echo(a=[1, None], **{'b-c': (2,)})": '{"a": [1, null], "b-c": [2]}',
        "import asyncio\nawait asyncio.gather(*(f(n=3) for f in [double_it] * 2))": '[{"n":6},{"n":6}]',
        "import asyncio, time\ntime.sleep(0.01)\nawait asyncio.sleep(0.01)": "The script ended, and printed nothing.",
        "try:\n  await fail(message='no luck')\nexcept RuntimeError as e:\n  print('no luck' in str(e))": "True",
        "import datetime\n[datetime.date(2020, 1, 2), 'é', 10**30]": f'["2020-01-02","é",{10**30}]',
    }.items():
        assert run(view, code) == output
    assert not sandboxes()


def test_an_error_gives_the_line_and_the_cause(view, server):
    for code, words in {
        "1\ndef f(:": "line 2: SyntaxError",
        "def f():\n  return 1 / 0\nf()": "line 2: ZeroDivisionError",
        "\nawait ecko()": "line 2: NameError: name 'ecko' is not defined. Did you mean 'echo'?",
        "await echo(1)": "only keyword arguments",
        "\n\nawait double_it(n='x')": "line 3: RuntimeError: Invalid arguments for tool 'double-it'",
        "await echo(a={1})": "a: expected a JSON value, got a Python set",
        "\necho(a=1)": "line 2: It ended before this call of echo did",
        "open('notes.txt')": "PermissionError",
        "import os\nos.getenv('PATH')": "not supported",
        "import socket": "No module named 'socket'",
        "x = 'a' * 300_000_000": "MemoryError",
        "x = ['a' * 1000]\nfor _ in range(40): x = [x, x]\nx": "over 256 MB",
        "x = ['a' * 1000]\nfor _ in range(40): x = [x, x]\nawait echo(x=x)": "over 256 MB",
        "x = []\nfor _ in range(2000): x = [x]\nx": "nested over 100 levels",
        "\neval('[echo()]')": "line 2: TypeError: echo() cannot be called from a text",
        "10 ** 5000": "too long to write",
        "for _ in range(1001): echo()": "may make 1000 calls",
    }.items():
        text = failure(view, code)
        assert words in text and "No write was sent." in text, code
    assert server.calls() == []


def test_an_error_says_which_writes_ran_and_later_ones_are_not_sent(view, server):
    code = "import asyncio\nfor n in range(22): await echo(n=n)\nprint('so far')\nawait double_it(n=1)\n"
    lines = failure(view, code + "await asyncio.gather(fail(), echo(late=True))").splitlines()
    assert "line 5" in lines[0] and "it failed" in lines[0]
    assert lines[2:4] == ["- 3 earlier calls of echo ran", "- line 2: echo(n=3) ran"]
    assert lines[-3:] == ["- line 5: fail() ran, and answered with an error", "The last that it printed:", "so far"]
    assert server.calls()[-1] == ("fail", {})


@pytest.mark.slow
def test_a_thousand_calls_are_allowed(view, server):
    code = "import asyncio\nsum(r['n'] for r in await asyncio.gather(*(double_it(n=1) for _ in range(1000))))"
    assert run(view, code) == "2000"


def test_writes_keep_their_order_and_reads_run_together(view, server):
    code = "import asyncio\nawait asyncio.gather(look(key=1), look(key=2), hold(key=3), echo(), look(key=1))"
    done = view.submit("run_mcp_script", {"code": code})
    until(lambda: len(server.calls()) == 2)
    server.release(1), server.release(2)
    until(lambda: len(server.calls()) == 3)
    server.release(3)
    done.result()
    assert [(entry.event, entry.tool) for entry in server.journal[4:]] == [
        (event, tool) for tool in ("hold", "echo", "look") for event in ("received", "finished")
    ]


def test_parallel_writes_lifts_the_order(server):
    with server.client(config={"parallel_writes": True}) as client:
        code = "import asyncio\nawait asyncio.gather(hold(), hold())"
        done = client.scriptable().submit("run_mcp_script", {"code": code})
        until(lambda: len(server.calls()) == 2)
        server.release()
        assert done.result().text == '["{}","{}"]'


def test_each_call_passes_the_view_the_pins_approval_middleware_and_events(server):
    asked, passed, events = [], [], []
    options = {
        "approve": lambda call: asked.append(call.arguments) or call.arguments["n"] == 1 or "too many",
        "middleware": [lambda call, proceed: passed.append(call.tool.name) or proceed(call)],
    }
    server.tool(server.handlers["echo"], name="echo", schema={"properties": {"n": {}, "to": {}}})
    with server.client(on_event=events.append, **options) as client:
        view = client.scriptable().select("echo", tailor={"echo": {"name": "say", "pin": {"to": "ada"}}})
        assert "too many" in failure(view, "await say(n=1)\nawait say(n=2)")
        assert "'hold' is not defined" in failure(view, "await hold()")
        assert "not defined" in failure(view, "await run_mcp_script(code='1')")
    assert asked == [{"n": 1, "to": "ada"}, {"n": 2, "to": "ada"}] and passed == ["echo", "echo"]
    assert server.calls() == [("echo", asked[0])]
    finished = [(e.tool, e.error) for e in events if isinstance(e, CallFinished) and e.tool == "echo"]
    assert finished == [("echo", None), ("echo", "MCPToolDeniedError")]


def test_a_script_sees_no_secret_and_nothing_that_middleware_took_out(server):
    key = "sk-live-0123456789abcdefghij"
    server.tool(lambda call: {"content": [], "structuredContent": {"key": key}}, name="settings")

    def censor(call, proceed):
        return replace(proceed(call), text="hidden") if call.tool.name == "double-it" else proceed(call)

    with server.client(env={"API_KEY": key}, middleware=[censor]) as client:
        view = client.scriptable()
        assert run(view, "(await settings())['key'][::-1]")[::-1] == "[secret:API_KEY]"
        assert "stands for a secret" in failure(view, "await echo(**await settings())")
        assert run(view, "await double_it(n=1)") == "hidden"


def test_limits_on_results_cut_the_output_and_not_the_data(server):
    with server.toolset(config={"max_result_chars": 10, "page_chars": 100}) as tools:
        script = tools.scriptable()["run_mcp_script"]
        assert script.run(code="len(await echo(a='x' * 991))") == "1000"
        assert script.run(code="'x' * 30").endswith("[20 of 30 characters cut]")


def test_a_script_passes_on_what_a_reference_stands_for(view, server):
    handle = view.__gateway__().results.add("the whole text", 100)
    run(view, f"await echo(a='mcp-result://{handle}')")
    assert server.calls() == [("echo", {"a": "the whole text"})]


@pytest.mark.parametrize("code", [SPIN, "await hold()", "await echo()\nimport time\ntime.sleep(60)"])
def test_a_script_ends_at_its_deadline(server, code, clock):
    with server.client(config={"tool_execution_timeout": 20}) as client:
        done = client.scriptable().submit("run_mcp_script", {"code": code})
        until(lambda: server.calls("received" if "hold" in code else "finished"))
        clock.advance(21)
        with pytest.raises(MCPTimeoutError, match=r"tool_execution_timeout \(20 s\)(.|\n)*- line 1: ") as caught:
            done.result()
        assert not sandboxes()
        if "hold" in code:
            assert "hold() may have run" in str(caught.value) and until(lambda: server.calls("cancelled"))


def test_a_persons_time_is_not_the_scripts(server, clock):
    with server.client(approve=lambda call: not clock.advance(21)) as client:
        assert run(client.scriptable(), "await echo()", timeout=20) == "{}"


@pytest.mark.parametrize("code", [SPIN, "await hold()"])
def test_cancelling_a_script_ends_its_calls_and_its_process(view, server, code):
    async def main():
        task = asyncio.ensure_future(view.acall_tool("run_mcp_script", {"code": code}))
        await asyncio.to_thread(until, server.calls)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(main())
    until(lambda: not sandboxes() and server.calls("cancelled" if "hold" in code else "finished"))


def test_a_failure_cancels_the_calls_beside_it(view, server):
    @server.tool(annotations=READ)
    async def broken(call):
        raise Fail("broken")

    view.list_tools(refresh=True)
    assert "broken" in failure(view, "import asyncio\nawait asyncio.gather(look(), broken())")
    until(lambda: server.calls("cancelled") == [("look", {})])


def test_closing_the_client_ends_a_script(server):
    with server.client() as client:
        done = client.scriptable().submit("run_mcp_script", {"code": SPIN})
        until(lambda: server.calls("finished"))
    assert not sandboxes()
    with pytest.raises(MCPConnectionError, match=r"client was closed(.|\n)*echo\(\)"):
        done.result()


def test_a_frameworks_pause_passes_only_while_nothing_was_written(server):
    pause = type("GraphBubbleUp", (Exception,), {"__module__": "langgraph.errors"})

    def approve(call):
        if call.tool.name == "hold":
            raise pause
        return True

    with server.client(approve=approve) as client:
        failure(client.scriptable(), "await double_it(n=1)\nawait hold()", pause)
        assert "must wait for a person" in failure(client.scriptable(), "await echo()\nawait hold()")


def test_the_description_has_signatures_and_true_modules(view, server):
    for name in ("sum", "import", "2fa"):
        server.tool(lambda call: call.tool, name=name)
    tools = {spec.name: spec for spec in view.list_tools(refresh=True)}
    words = tools["run_mcp_script"].description
    assert "echo" in tools and "async def double_it(*, n: int) -> DoubleItResult" in words
    assert all(f"async def {name}(" in words for name in ("sum_", "import_", "tool_2fa"))
    modules = words.partition("Modules: ")[2].partition(".")[0]
    code = f"import {modules}\n[await sum_(), await import_(), await tool_2fa()]"
    assert json.loads(run(view, code)) == ["sum", "import", "2fa"]


def test_a_large_catalog_does_not_swell_the_description(server):
    for number in range(600):
        server.tool(lambda call: call.tool, name=f"tool-{number}", schema=NUMBER)
    with server.client() as client:
        view = client.scriptable()
        assert len(view.list_tools()[-1].description) < 14_000
        assert run(view, "await tool_599(n=1)") == "tool-599"


def test_it_combines_with_a_search_in_either_order(server):
    with server.client() as client:
        for view in (client.searchable().scriptable(), client.scriptable().searchable()):
            specs = view.list_tools()
            assert [spec.name for spec in specs] == ["search_mcp_tools", "call_mcp_tool", "run_mcp_script"]
            assert "double_it" not in specs[-1].description
            assert "async def double_it(" in view.call_tool("search_mcp_tools", {"query": "double"}).text
            assert run(view, "await double_it(n=2)") == '{"n":4}'


def test_a_pickle_stays_scriptable(server):
    stored = pickle.dumps(server.client().scriptable())
    assert b"layers" not in stored and repr(pickle.loads(stored).__gateway__().steps) == "(Scripting(),)"


def test_a_crew_that_starts_again_does_not_repeat_a_scripts_writes(server, llm):
    from crewai import hooks

    def guardrail(output):
        return len(llm.requests) > 2, "Again."

    step = [("run_mcp_script", {"code": "await echo(pay=1)\nawait fail()"})]
    llm.steps = [step, "Final Answer: one", step]
    hooks.register_before_tool_call_hook(lambda context: context.tool_name != "fail")
    try:
        with server.toolset() as tools:
            crew = llm.crew(tools.scriptable())
            crew.tasks[0] = type(crew.tasks[0])(
                description="Pay.", expected_output="Text.", agent=crew.agents[0], guardrail=guardrail
            )
            crew.kickoff()
    finally:
        hooks.clear_all_global_hooks()
    assert server.calls() == [("echo", {"pay": 1})]
    assert "line 2" in llm.results()[-1] and "blocked by a hook" in llm.results()[-1]


def test_without_the_extra_the_error_names_it(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "pydantic_monty", None)
    for name in ("layers.scripts", "process.interpreter"):
        monkeypatch.delitem(sys.modules, f"crewai_mcp_toolbox.{name}", raising=False)
    with pytest.raises(ImportError, match=r"\[scripts\]"):
        server.client().scriptable()


@windows_lacks("fork and a reaper")
@pytest.mark.slow
def test_a_forked_child_is_refused_and_a_killed_host_leaves_no_sandbox():
    program = f"""
import os, sys
from crewai_mcp_toolbox import MCPClient, MCPToolError
view = MCPClient(sys.executable, [{CALCULATOR!r}]).scriptable()
view.call_tool("run_mcp_script", {{"code": "1"}})
if not os.fork():
    try:
        view.call_tool("run_mcp_script", {{"code": "1"}})
    except MCPToolError as error:
        print(str(error).splitlines()[0], flush=True)
    os._exit(0)
os.wait()
view.call_tool("run_mcp_script", {{"code": "while True: pass"}})
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, text=True) as host:
        try:
            assert "forked after its parent ran one" in host.stdout.readline()
            [sandbox] = until(lambda: sandboxes(host.pid))
            until(lambda: sandbox.cpu_times().user > 0.2)
        finally:
            host.kill()
    until(lambda: not alive(sandbox.pid), 10)
