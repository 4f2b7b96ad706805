"""MCPPool, with real servers that tell which secret they were given."""

import asyncio
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from changing_server import Changing, answer
from crewai_mcp_toolbox import (
    MCPConfigError,
    MCPConnectionError,
    MCPPool,
    MCPProcessError,
    MCPTimeoutError,
    MCPToolSet,
)
from support import needs_fork, until


@pytest.fixture
def server(tmp_path):
    return Changing(tmp_path)


@pytest.fixture
def pool_of(server):
    return lambda **options: MCPPool(lambda key: server.client(env={"SECRET": f"of-{key}"}), **options)


@pytest.fixture
def threads():
    with ThreadPoolExecutor(8) as threads:
        yield threads


def visit(pool, key, **options):
    """The process that serves the key."""
    with pool.lease(key, **options) as client:
        said = answer(client.call_tool("work"))
    assert said["secret"] == f"of-{key}"
    return said["pid"]


def test_the_least_recently_used_makes_room(server, pool_of):
    with pool_of(max_size=2) as pool:
        a, b = visit(pool, "a"), visit(pool, "b")
        assert visit(pool, "a") == a != b
        c = visit(pool, "c", timeout=0)
        assert server.running() == [a, c]
    assert not server.running()


def test_many_threads_cross_no_secret_and_keep_the_bound(server, pool_of, threads):
    with pool_of(max_size=3) as pool:
        list(threads.map(lambda n: visit(pool, n * 7 % 5), range(24)))
    lines = (server.folder / "journal").read_text().splitlines()
    running = [0]
    for line in lines:
        running.append(running[-1] + ('"launch"' in line) - ('"exit"' in line))
    assert max(running) == 3 and running[-1] == 0


def test_with_all_leased_a_lease_waits_up_to_its_timeout(pool_of, threads):
    with pool_of(max_size=1) as pool:
        with pool.lease("a") as client:
            with pytest.raises(MCPTimeoutError, match="max_size"):
                visit(pool, "b", timeout=0.05)
            waiting = threads.submit(visit, pool, "b")
            assert visit(pool, "a") == answer(client.call_tool("work"))["pid"] and not waiting.done()
        assert waiting.result()
        with pytest.raises(MCPConnectionError, match="closed"):
            client.call_tool("work")  # kept past its lease, it reaches nobody else's server


def test_a_key_never_has_two_open_at_once(server, threads):
    closing, may_close, made = threading.Event(), threading.Event(), []

    def factory(key):
        client = server.client(env={"SECRET": f"of-{key}"})
        if not made:
            close = client.close
            client.close = lambda drain: (closing.set(), may_close.wait(), close())
        made.append((key, server.running()))
        return client

    with MCPPool(factory, max_size=2) as pool:
        first, _ = visit(pool, "a"), visit(pool, "b")
        evicting = threads.submit(visit, pool, "c")
        closing.wait()
        back = threads.submit(visit, pool, "a")
        wait([back], 0.2)  # time in which to go wrong
        may_close.set()
        assert evicting.result() and back.result()
    assert all(first not in running for _, running in made[2:])


def test_an_idle_member_is_closed_and_a_leased_one_is_not(server, pool_of):
    with pool_of(idle_timeout=0.05) as pool, pool.lease("held") as held:
        visit(pool, "idle")
        until(lambda: server.running() == server.launches()[:1])
        assert held.call_tool("work") and visit(pool, "idle")


def test_a_member_that_a_lessee_closes_is_made_anew(pool_of):
    with pool_of(max_size=1) as pool:
        first = visit(pool, "a")
        with pool.lease("a") as client:
            client.close()
        assert visit(pool, "a", timeout=0) != first


def test_a_failure_reaches_the_lessee_and_frees_the_place(server, pool_of):
    with pool_of(max_size=1) as pool:
        server.set("down")
        with pytest.raises(MCPProcessError, match="no database"):
            visit(pool, "a")
        server.clear("down")
        with pytest.raises(MCPConfigError, match="hashable"):
            visit(pool, [])
        assert visit(pool, "a", timeout=0)
    with MCPPool({"none": None}.__getitem__, max_size=1) as pool:
        with pytest.raises(KeyError):
            visit(pool, "unknown")
        with pytest.raises(MCPConfigError, match="NoneType"):
            visit(pool, "none", timeout=0)


def test_a_draining_close_waits_for_leases_and_refuses_new_ones(server, pool_of, threads):
    pool = pool_of(max_size=1)
    with pool.lease("a") as client:
        waiting = threads.submit(visit, pool, "b")
        closing = threads.submit(pool.close, drain=60)
        assert isinstance(waiting.exception(), MCPConnectionError)
        assert client.call_tool("work") and not closing.done()
    closing.result()
    assert not server.running()


def test_a_close_ends_a_lease_whose_factory_is_still_at_work(server, threads):
    began, finish = threading.Event(), threading.Event()
    pool = MCPPool(lambda key: (began.set(), finish.wait(), server.client())[-1])
    lease = threads.submit(visit, pool, "a")
    began.wait()
    closing = threads.submit(pool.close)
    try:
        assert isinstance(lease.exception(20), MCPConnectionError)
    finally:
        finish.set()
    closing.result()
    assert not server.launches()


def test_async_leases_share_one_toolset_even_if_the_first_is_cancelled(server):
    async def factory(key):
        return MCPToolSet(**server.entry)

    async def use(pool):
        async with pool.lease("a") as tools:
            return await tools["work"].arun()

    async def main():
        async with MCPPool(factory) as pool:
            server.set("slow-start")
            first, *others = [asyncio.ensure_future(use(pool)) for _ in range(3)]
            await asyncio.to_thread(until, server.launches)
            first.cancel()
            server.clear("slow-start")
            return await asyncio.gather(*others)

    assert len(set(asyncio.run(main()))) == len(server.launches()) == 1 and not server.running()


@needs_fork
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_not_held_up_by_its_parents_leases(server, pool_of):
    def child():
        with pool:
            visit(pool, "b", timeout=0)

    with pool_of(max_size=1) as pool, pool.lease("a") as client:
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join()
        assert process.exitcode == 0 and answer(client.call_tool("work"))["pid"] == server.launches()[0]


@pytest.mark.parametrize("options", [{"factory": 1}, {"max_size": 0}, {"max_size": True}, {"idle_timeout": 0}])
def test_bad_arguments_are_named(options):
    with pytest.raises(MCPConfigError, match=next(iter(options))):
        MCPPool(**{"factory": print, **options})
