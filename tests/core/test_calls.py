"""What a call holds from its entry to its end: one deadline, its server, and its place among nested calls."""

import _thread
import asyncio
import contextlib
import gc
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from crewai_mcp_toolbox import (
    CallFinished,
    MCPClient,
    MCPConfigError,
    MCPConnectionError,
    MCPPool,
    MCPTimeoutError,
    MCPToolError,
    MCPToolExecutionError,
    MCPToolSet,
    ToolResult,
)
from crewai_mcp_toolbox.runtime import dispatch
from support import needs_fork, until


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


def test_nobody_is_asked_about_a_call_that_is_out_of_time(memory):
    asked = []

    def retry(call, proceed):
        with contextlib.suppress(MCPTimeoutError):
            proceed(call)
        return proceed(call)

    client = memory().client(middleware=[retry], approve=lambda call: asked.append(call) or True)
    with client, pytest.raises(MCPTimeoutError):
        client.call_tool("hold", timeout=0.1)
    assert len(asked) == 1


@pytest.mark.parametrize("stuck", ["pin", "embed"])
def test_a_batch_that_runs_out_in_a_callback_says_so(memory, stuck):
    async def never(*_):
        await asyncio.Event().wait()

    server = memory()
    server.tool(lambda call: "", name="typed", schema={"type": "object", "properties": {"a": {}}})
    with server.client(tailor={"typed": {"pin": {"a": never}}}, config={"batch_execution_timeout": 0.05}) as client:
        view = client if stuck == "pin" else client.searchable(embed=never)
        [outcome] = view.call_many([("typed", {}) if stuck == "pin" else ("search_mcp_tools", {"query": "a"})])
    assert isinstance(outcome, MCPTimeoutError) and "batch_execution_timeout" in str(outcome)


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


def test_a_resource_tool_never_reaches_a_server_added_under_its_servers_name(memory):
    old, new, entered, go = memory(), memory(), threading.Event(), threading.Event()
    for server in (old, new):
        server.greeting["capabilities"]["resources"] = {}

    def approve(call):
        entered.set()
        return go.wait()

    toolset = MCPToolSet(servers={"a": old.entry, "b": memory().entry}, resource_tools=True, approve=approve)
    with toolset.client as client:
        future = client.submit("read_mcp_resource", {"uri": "files://a", "server": "a"})
        assert entered.wait(10)
        client.remove_server("a")
        client.add_server("a", new.entry)
        go.set()
        assert "it was removed. Nothing was sent" in str(future.exception(10))
    assert not any(message.get("method") == "resources/read" for message in new.messages)


def test_a_call_that_waited_while_the_client_was_reopened_is_told_of_the_close(memory, threads):
    server, entered, go = memory(), threading.Event(), threading.Event()
    with server.client(middleware=[lambda call, proceed: entered.set() or (go.wait() and proceed(call))]) as client:
        future = threads.submit(client.call_tool, "echo")
        assert entered.wait(10)
        client.close()
        client.start()
        go.set()
        assert isinstance(error := future.exception(10), MCPConnectionError) and "closed" in str(error)
    assert not server.calls()


@pytest.mark.parametrize("ending", ["close", "remove"])
@pytest.mark.parametrize("place", ["middleware", "pin"])
def test_a_stop_ends_the_calls_that_wait_in_users_code(memory, threads, ending, place):
    server, entered = memory(), []

    async def stuck(*_):
        entered.append(None)
        await asyncio.sleep(20)

    server.tool(lambda call: "", name="typed", schema={"type": "object", "properties": {"a": {}}})
    options = {"middleware": [stuck]} if place == "middleware" else {"tailor": {"typed": {"pin": {"a": stuck}}}}
    with MCPClient(servers={"a": {**server.entry, "prefix": ""}}, **options) as client:
        futures = [threads.submit(client.call_tool, "typed"), client.submit("typed")]
        until(lambda: len(entered) == 2)
        client.close() if ending == "close" else client.remove_server("a")
        assert all(isinstance(error := each.exception(10), MCPConnectionError) and not error.sent for each in futures)


def test_a_middleware_gets_our_own_error_for_a_call_that_was_cancelled(memory, threads):
    entered, go, seen = threading.Event(), threading.Event(), []

    def watch(call, proceed):
        try:
            return proceed(call)
        except Exception as error:
            seen.append(error)
            raise

    with memory().client(middleware=[watch], approve=lambda call: entered.set() or go.wait()) as client:
        future = threads.submit(client.call_tool, "echo")
        assert entered.wait(10)
    error = future.exception(10)
    go.set()
    assert isinstance(error, MCPConnectionError) and seen == [error]


def test_ctrl_c_cancels_a_call_where_it_does_not_end_a_wait(memory, threads, monkeypatch):
    """``interrupt_main`` wakes no thread, which is how Ctrl-C comes on Windows."""
    monkeypatch.setattr(dispatch, "_WAKE", 0.01)
    server, events = memory(), []
    with server.client(on_event=events.append) as client:
        threads.submit(lambda: until(server.calls) and _thread.interrupt_main())
        with pytest.raises(KeyboardInterrupt):
            client.call_tool("hold", timeout=10)
        until(lambda: server.calls("cancelled"))
    [finished] = [event for event in events if isinstance(event, CallFinished)]
    assert finished.duration < 10


@contextlib.contextmanager
def stalled(server):
    """The worker does nothing within this block."""
    entered, go = threading.Event(), threading.Event()
    server.running()[0].post(lambda: entered.set() or go.wait())
    assert entered.wait(10)
    try:
        yield
    finally:
        go.set()


def test_a_removal_that_is_cancelled_before_it_begins_changes_nothing(memory):
    async def cancel_removal():
        removing = asyncio.ensure_future(client.aremove_server("a"))
        await asyncio.sleep(0)
        removing.cancel()
        await asyncio.wait([removing])

    server = memory()
    with MCPClient(servers={"a": {**server.entry, "prefix": ""}}) as client:
        with stalled(server):
            asyncio.run(cancel_removal())
        assert client.call_tool("echo")


def test_a_cancelled_start_does_not_fail_a_call_that_waits_for_it(memory):
    server = memory()

    async def listing(call):
        await call.hold()
        return {"tools": list(server.definitions.values())}

    async def scene():
        starting, call = asyncio.ensure_future(client.astart()), asyncio.ensure_future(client.acall_tool("echo"))
        await asyncio.sleep(0)
        starting.cancel()
        await asyncio.wait([starting])
        server.release()
        return await call

    server.methods["tools/list"] = listing
    with contextlib.closing(server.client()) as client:
        assert asyncio.run(scene()).text == "{}"


def test_a_drain_does_not_wait_for_a_call_whose_loop_has_closed(memory, threads):
    server, loop = memory(), asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)
    with server.client() as client:
        left = loop.create_task(client.acall_tool("hold"))
        loop.run_until_complete(asyncio.sleep(0))
        loop.close()
        until(server.calls)
        closing = threads.submit(client.close, drain=30)
        until(lambda: not client.ready())
        server.release()
        closing.result(5)
    assert server.calls("finished") and not left.done()


def test_async_callbacks_with_no_loop_take_turns_at_a_bounded_number_of_their_own(memory, monkeypatch):
    monkeypatch.setattr(dispatch, "_most_loops", lambda: 2)
    running, most = set(), set()

    async def counting(call, proceed):
        if not call.arguments.get("inner"):
            running.add(call.id)
            most.add(len(running))
            await asyncio.to_thread(client.call_tool, "echo", {"inner": True})  # it must not wait for its own turn
            running.remove(call.id)
        return await proceed(call)

    with memory().client(middleware=[counting]) as client:
        assert all(isinstance(each, ToolResult) for each in client.call_many([("echo", {})] * 12))
    assert max(most) <= 2


@pytest.mark.parametrize(
    "wrong",
    [
        lambda client: client.add_server(["b"], "server"),
        lambda client: client.call_tool("echo", on_progress="print"),
        lambda client: client.select(middleware=[lambda call, proceed: ToolResult({"a": 1})]).call_tool("echo"),
    ],
)
def test_a_wrong_type_gets_our_own_error(memory, wrong):
    with memory().client() as client, pytest.raises(MCPConfigError):
        wrong(client)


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


def test_a_sync_lease_times_out_while_it_blocks_the_loop_of_the_factory(memory):
    async def factory(key):
        entered.set()
        await asyncio.sleep(0.01)
        return server.client()

    async def first():
        async with pool.lease("key") as client:
            return await client.acall_tool("echo")

    async def scene():
        leasing = asyncio.ensure_future(first())
        await entered.wait()
        with pytest.raises(MCPTimeoutError, match=r"blocked for [0-9]\.[0-9] s"), pool.lease("key", timeout=0.1):
            pass
        return await leasing

    server, entered = memory(), asyncio.Event()
    with MCPPool(factory) as pool:
        assert asyncio.run(scene())


def test_a_sync_call_that_waits_for_a_thread_ends_at_its_deadline(memory):
    with memory().client(middleware=[awaiting]) as client:
        [server] = client.__gateway__().lifecycle.engine.fleet.servers.values()
        server.threads.size = 0
        with pytest.raises(MCPTimeoutError, match=r"no room.*Nothing was sent"):
            client.call_tool("echo", timeout=0.05)


def test_the_pins_of_a_server_that_is_being_removed_are_no_problem(memory, caplog, threads):
    leaving, staying = memory(), memory()
    leaving.tool(lambda call: "", name="typed", schema={"type": "object", "properties": {"a": {}}})
    servers = {"a": {**leaving.entry, "tailor": {"typed": {"pin": {"a": 1}}}}, "b": staying.entry}
    with MCPClient(servers=servers) as client:
        process, go = leaving.running()[0], threading.Event()
        stop = process.stop

        async def slow_stop(seconds, *, gently):
            await asyncio.to_thread(go.wait)
            await stop(seconds, gently=gently)

        process.stop = slow_stop
        removing = threads.submit(client.remove_server, "a")
        until(lambda: len(client.list_tools()) == 3)
        go.set()
        removing.result(10)
    assert "fits no tool" not in caplog.text


@needs_fork
def test_a_forked_child_gives_its_calls_other_ids_than_its_parent(memory):
    with memory().client(middleware=[lambda call, proceed: ToolResult(call.id)]) as client:
        read, write = os.pipe()
        if (child := os.fork()) == 0:
            try:
                os.write(write, client.call_tool("echo").text.encode())
            finally:
                os._exit(0)
        os.close(write)
        os.waitpid(child, 0)
        with open(read) as pipe:
            assert pipe.read() not in ("", client.call_tool("echo").text)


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


def test_a_write_that_runs_out_of_time_in_the_line_is_not_sent(memory, clock):
    server = memory()
    server.tool(held, name="write", annotations=WRITE)
    with server.client() as client:
        first = client.submit("write")
        with pytest.raises(MCPTimeoutError, match=r"earlier writes.*Nothing was sent"):
            clock.run_out(client, "write")
        server.release()
        assert first.result(10)
    assert len(server.calls()) == 1


def test_a_failed_write_frees_its_turn(memory):
    server = memory()
    server.tool(server.handlers["fail"], name="write", annotations=WRITE)
    with server.client() as client:
        assert all(isinstance(each, MCPToolExecutionError) for each in client.call_many([("write", {})] * 3))


async def heedless(call):
    """It goes on when it is told to cancel, and answers late."""
    with contextlib.suppress(asyncio.CancelledError):
        await call.hold(call.arguments["key"])
    await call.hold(call.arguments["key"])
    return "done"


@pytest.mark.parametrize("given_up", ["timeout", "cancel"])
@pytest.mark.parametrize("ending", ["late reply", "crash", "patience"])
def test_a_write_waits_for_one_that_was_given_up_and_may_still_run(memory, clock, given_up, ending):
    server = memory()
    server.tool(held if ending == "patience" else heedless, name="write", annotations=WRITE)
    server.release(2)
    with server.client(config={"shutdown_timeout": 30}) as client:
        first, second = client.submit("write", {"key": 1}, timeout=5), client.submit("write", {"key": 2})
        until(server.calls)
        first.cancel() if given_up == "cancel" else clock.advance(6)
        until(lambda: any(message.get("method") == "notifications/cancelled" for message in server.messages))
        assert client.call_tool("echo") and [name for name, _ in server.calls()] == ["write", "echo"]
        if ending == "patience":
            clock.advance(31)
        else:
            server.kill() if ending == "crash" else server.release(1)
        assert second.result(10)
        server.release()


@pytest.mark.parametrize("fate", ["thaws", "is replaced"])
def test_after_a_timeout_calls_wait_unsent_for_a_frozen_server(memory, clock, fate):
    server = memory()
    with server.client() as client:
        server.freeze()
        with pytest.raises(MCPTimeoutError, match="may have run"):
            clock.run_out(client, "echo")
        with pytest.raises(MCPTimeoutError, match=r"silent since an earlier call.*Nothing was sent"):
            clock.run_out(client, "echo")
        waiting = client.submit("echo", {"n": 3}, timeout=100_000)
        if fate == "thaws":
            server.thaw()
        else:
            until(lambda: clock.advance(1) or waiting.done())
        assert waiting.result(10).text == '{"n": 3}' and server.launches == (1 if fate == "thaws" else 2)
