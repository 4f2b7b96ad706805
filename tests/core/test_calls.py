"""What a call holds from its entry to its end: one deadline, its server, and its place among nested calls."""

import asyncio
import gc
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from crewai_mcp_toolbox import (
    MCPClient,
    MCPConnectionError,
    MCPPool,
    MCPTimeoutError,
    MCPToolError,
    MCPToolExecutionError,
    ToolResult,
)
from support import until


async def awaiting(call, proceed):
    return await proceed(call)


@pytest.fixture
def threads():
    with ThreadPoolExecutor(4) as pool:
        yield pool


def test_a_retrying_middleware_gets_no_new_deadline(memory, clock):
    server = memory()

    def retry(call, proceed):
        try:
            return proceed(call)
        except MCPTimeoutError:
            return proceed(call)

    with server.client(middleware=[retry]) as client:
        future = client.submit("hold", timeout=5)
        until(server.calls)
        clock.advance(6)
        assert isinstance(future.exception(10), MCPTimeoutError)
    assert len(server.calls()) == 1


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_a_batch_ends_at_its_deadline_though_a_middleware_never_proceeds(memory, kind):
    release, server = threading.Event(), memory()

    async def stuck(call, proceed):
        await asyncio.Event().wait()

    middleware = stuck if kind == "async" else lambda call, proceed: release.wait() and proceed(call)
    with server.client(middleware=[middleware], config={"batch_execution_timeout": 0.05}) as client:
        outcomes = client.call_many([("echo", {})] * 2)
        release.set()
        assert all("batch_execution_timeout" in str(each) and "Nothing was sent" in str(each) for each in outcomes)
    assert not server.calls()


def test_a_tailored_timeout_holds_inside_a_batch(memory):
    with memory().client(tailor={"hold": {"timeout": 0.05}, "echo": {"timeout": 30}}) as client:
        late, prompt = client.call_many([("hold", {}), ("echo", {})])
    assert "within timeout (0.05 s)" in str(late) and isinstance(prompt, ToolResult)


@pytest.mark.parametrize("ending", ["close", "remove"])
@pytest.mark.parametrize("place", ["approve", "middleware"])
def test_a_drain_admits_the_calls_nested_in_those_that_it_waits_for(memory, threads, ending, place):
    server, entered, go = memory(), threading.Event(), threading.Event()
    server.tool(lambda call: "", name="strict", schema={"type": "object", "required": ["never given"]})

    def nest(call):
        if call.arguments.get("outer"):
            entered.set()
            go.wait()
            client.call_tool("echo", {"inner": True})
        return True

    options = {"approve": nest} if place == "approve" else {"middleware": [lambda c, proceed: nest(c) and proceed(c)]}
    with MCPClient(servers={"a": {**server.entry, "prefix": ""}}, **options) as client:
        outer = client.submit("echo", {"outer": True})
        assert entered.wait(10)
        end = client.close if ending == "close" else lambda drain: client.remove_server("a", drain=drain)
        ended = threads.submit(end, drain=30)
        until(lambda: isinstance(client.submit("strict").exception(10), MCPConnectionError))
        go.set()
        assert outer.result(10) and ended.exception(10) is None
    assert [arguments for _, arguments in server.calls()] == [{"inner": True}, {"outer": True}]


def test_a_call_in_a_middleware_never_reaches_a_server_added_under_its_servers_name(memory):
    old, new, entered, go = memory(), memory(), threading.Event(), threading.Event()

    def slow(call, proceed):
        entered.set()
        go.wait()
        return proceed(call)

    with MCPClient(servers={"a": {**old.entry, "prefix": ""}}, middleware=[slow]) as client:
        future = client.submit("echo")
        assert entered.wait(10)
        client.remove_server("a")
        client.add_server("a", {**new.entry, "prefix": ""})
        go.set()
        assert "removed while the call waited. Nothing was sent" in str(future.exception(10))
    assert not old.calls() and not new.calls()


@pytest.mark.parametrize("state", ["stopped", "closed", "blocked"])
def test_a_sync_call_does_not_depend_on_the_loop_that_opened_the_client(memory, threads, state):
    client, loop = memory().client(middleware=[awaiting]), asyncio.new_event_loop()

    async def block():
        return threads.submit(client.call_tool, "echo").result(10)

    loop.run_until_complete(client.astart())
    try:
        if state == "closed":
            loop.close()
        assert (loop.run_until_complete(block()) if state == "blocked" else client.call_tool("echo")).text == "{}"
    finally:
        client.close()
        loop.close()


def test_a_call_ends_with_our_error_when_the_loop_stops_under_its_middleware(memory, threads):
    server, loop = memory(), asyncio.new_event_loop()
    client = server.client(middleware=[awaiting])
    loop.run_until_complete(client.astart())
    running = threads.submit(loop.run_forever)
    until(loop.is_running)
    call = threads.submit(client.call_tool, "hold")
    until(server.calls)
    loop.call_soon_threadsafe(loop.stop)
    running.result(10)
    error = call.exception(10)
    client.close()
    loop.run_until_complete(asyncio.gather(*asyncio.all_tasks(loop), return_exceptions=True))
    loop.close()
    assert isinstance(error, MCPToolError) and "may have run" in str(error)


def test_a_lease_does_not_depend_on_the_loop_that_first_leased_the_key(memory):
    server = memory()

    async def lease():
        async with pool.lease("key") as client:
            return await client.acall_tool("echo")

    with MCPPool(lambda key: server.client(middleware=[awaiting])) as pool:
        asyncio.run(lease())
        with pool.lease("key") as client:
            assert client.call_tool("echo") and asyncio.run(lease())
    assert server.launches == 1


def test_a_newer_pickle_gets_its_own_servers(memory):
    first, second = memory(), memory()
    client = MCPClient(servers={"a": {**first.entry, "prefix": ""}})
    older = pickle.dumps(client)
    client.remove_server("a")
    client.add_server("a", {**second.entry, "prefix": ""})
    newer = pickle.dumps(client)
    with pickle.loads(older) as one, pickle.loads(newer) as two, pickle.loads(newer) as three:
        for number, each in enumerate((one, two, three)):
            each.call_tool("echo", {"n": number})
    assert (len(first.calls()), len(second.calls()), second.launches) == (1, 2, 1)


def test_the_servers_of_unpickled_clients_that_are_gone_do_not_pile_up(memory):
    server = memory()
    for _ in range(20):
        pickle.loads(pickle.dumps(server.client())).call_tool("echo")
    gc.collect()
    until(lambda: len(server.running()) == 8)
    for _ in range(8):  # these never start, and push the others out
        pickle.loads(pickle.dumps(server.client()))
    gc.collect()
    until(lambda: not server.running())


WRITE, READ = {"readOnlyHint": False}, {"readOnlyHint": True}


async def held(call):
    await call.hold(call.arguments.get("key"))
    return "done"


@pytest.mark.parametrize("hints", [WRITE, {"destructiveHint": True}])
def test_marked_writes_go_one_at_a_time_in_order_and_hold_up_nothing_else(memory, hints):
    server = memory()
    server.tool(held, name="write", annotations=hints)
    server.tool(lambda call: "read", name="read", annotations=READ)
    with server.client() as client:
        writes = [client.submit("write", {"key": n}) for n in range(5)]
        assert client.call_tool("read") and client.call_tool("echo")
        assert [name for name, _ in server.calls()].count("write") == 1
        server.release()
        assert all(each.result(10) for each in writes)
    seen = [(entry.event, entry.arguments["key"]) for entry in server.journal if entry.tool == "write"]
    assert seen == [(event, n) for n in range(5) for event in ("received", "finished")]


def test_parallel_writes_lifts_that(memory):
    server = memory()
    server.tool(held, name="write", annotations=WRITE)
    with server.client(config={"parallel_writes": True}) as client:
        writes = [client.submit("write") for _ in range(5)]
        until(lambda: len(server.calls()) == 5)
        server.release()
        assert all(each.result(10) for each in writes)


def test_a_write_that_runs_out_of_time_in_the_line_is_not_sent(memory):
    server = memory()
    server.tool(held, name="write", annotations=WRITE)
    with server.client() as client:
        first = client.submit("write")
        with pytest.raises(MCPTimeoutError, match=r"earlier writes.*Nothing was sent"):
            client.call_tool("write", timeout=0.05)
        server.release()
        assert first.result(10)
    assert len(server.calls()) == 1


def test_a_failed_write_frees_its_turn(memory):
    server = memory()
    server.tool(server.handlers["fail"], name="write", annotations=WRITE)
    with server.client() as client:
        assert all(isinstance(each, MCPToolExecutionError) for each in client.call_many([("write", {})] * 3))
