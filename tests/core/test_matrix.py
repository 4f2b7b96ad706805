"""Every kind of caller, crossed with middleware, approval, and whatever can happen while a call waits.

The server's journal is the judge: each call ends once, by its deadline, and runs at most once.
"""

import asyncio
import os
import random
import threading
from collections import Counter
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor

import pytest

from crewai_mcp_toolbox import CallFinished, MCPClient, MCPTimeoutError, MCPToolError, ToolResult
from support import until

CALLERS = ("sync", "async", "submit", "batch")
LIMIT = 1000  # seconds, which only the moved clock reaches
CONFIG = {"per_call_timeout": LIMIT, "batch_execution_timeout": LIMIT, "health_check_interval": 100 * LIMIT}


def sync_middleware(call, proceed):
    return proceed(call)


async def async_middleware(call, proceed):
    return await proceed(call)


MIDDLEWARE = {"plain": [], "sync": [sync_middleware], "async": [async_middleware]}
MIDDLEWARE["both"] = [async_middleware, sync_middleware, async_middleware]


class Scene:
    """Two calls of each caller. With approval, the seed decides which wait for a person and which in the server."""

    def __init__(self, memory, clock, middleware, approval, seed):
        self.server, self.successor, self.clock = memory(), memory(), clock
        self.server.tool(lambda call: "", name="strict", schema={"type": "object", "required": ["never given"]})
        self.keys = [f"{caller}-{n}" for caller in CALLERS for n in (0, 1)]
        chance = random.Random(seed)
        chance.shuffle(self.keys)
        self.slow = set(chance.sample(self.keys, 4)) if approval != "unasked" else set()
        self.asking, self.answer, self.events, self.futures = set(), Future(), [], {}
        self.answer.set_running_or_notify_cancel()
        approve = {"unasked": None, "sync": self._approve, "async": self._aapprove}[approval]
        options = {"middleware": MIDDLEWARE[middleware], "approve": approve, "on_event": self.events.append}
        self.client = MCPClient(servers={"a": {**self.server.entry, "prefix": ""}}, config=CONFIG, **options)
        self.threads = ThreadPoolExecutor(12)
        self.loop = asyncio.new_event_loop()

    def __enter__(self):
        self.threads.submit(self.loop.run_forever)
        self.client.start()
        for key in self.keys:
            self.futures[key] = self._begin(key)
        until(lambda: self.asking == self.slow and len(self.server.calls()) == len(self.keys) - len(self.slow))
        return self

    def __exit__(self, *_):
        self.let_go()
        self.client.close()
        self.loop.call_soon_threadsafe(self.loop.stop)
        self.threads.shutdown()
        self.loop.close()

    def let_go(self):
        if not self.answer.done():
            self.answer.set_result(True)
        self.server.release()
        self.successor.release()

    def outcomes(self):
        return {key: _outcome(future) for key, future in self.futures.items()}

    def judge(self):
        """Returns the keys of the calls that succeeded."""
        outcomes = self.outcomes()
        until(lambda: len(self.finished()) >= len(self.keys))
        self.client.close()
        runs = Counter(arguments["key"] for _, arguments in self.server.calls())
        assert max(runs.values()) == 1 and not self.successor.calls()
        assert len({event.id for event in self.finished()}) == len(self.finished()) == len(self.keys)
        assert sum(event.sent for event in self.finished()) == len(runs)
        for key, outcome in outcomes.items():
            assert isinstance(outcome, ToolResult | MCPToolError | CancelledError), (key, outcome)
            if isinstance(outcome, ToolResult):
                assert key in outcome.text
            elif isinstance(outcome, MCPToolError):
                assert ("Nothing was sent" in str(outcome)) == (key not in runs), (key, outcome)
        return {key for key, outcome in outcomes.items() if isinstance(outcome, ToolResult)}

    def finished(self):
        return [event for event in self.events if isinstance(event, CallFinished) and event.tool == "hold"]

    def _begin(self, key):
        client, arguments = self.client, {"key": key}
        if key.startswith("sync"):
            return self.threads.submit(client.call_tool, "hold", arguments)
        if key.startswith("async"):
            return asyncio.run_coroutine_threadsafe(client.acall_tool("hold", arguments), self.loop)
        if key.startswith("submit"):
            return client.submit("hold", arguments)
        return self.threads.submit(lambda: client.call_many([("hold", arguments)])[0])

    def _is_slow(self, call):
        if (key := call.arguments.get("key")) in self.slow:
            self.asking.add(key)
        return key in self.slow

    def _approve(self, call):
        return self.answer.result() if self._is_slow(call) else True

    async def _aapprove(self, call):
        return await asyncio.wrap_future(self.answer) if self._is_slow(call) else True


def _outcome(future):
    try:
        return future.result(10)
    except (CancelledError, MCPToolError) as error:
        return error


def nothing(scene):
    scene.let_go()
    return set(scene.keys)


def close_with_drain(scene):
    closing = scene.threads.submit(scene.client.close, drain=LIMIT)
    until(lambda: not scene.client.ready())
    assert "Nothing was sent" in str(scene.client.submit("echo").exception(10)) and not closing.done()
    scene.let_go()
    closing.result(10)
    return set(scene.keys)


def remove_with_drain(scene):
    removing = scene.threads.submit(scene.client.remove_server, "a", drain=LIMIT)
    until(lambda: "being removed" in str(scene.client.submit("strict").exception(10)))
    assert not removing.done()
    scene.let_go()
    removing.result(10)
    return set(scene.keys)


def restart_with_drain(scene):
    restarting = scene.threads.submit(scene.client.restart, "a", drain=LIMIT)
    until(lambda: scene.server.launches == 2)
    assert not restarting.done()
    scene.let_go()
    restarting.result(10)
    return set(scene.keys)


def close(scene):
    scene.client.close()
    scene.outcomes()  # they end though nobody answers
    scene.let_go()
    return set()


def remove_and_add(scene):
    scene.client.remove_server("a")
    scene.client.add_server("a", {**scene.successor.entry, "prefix": ""})
    scene.let_go()
    return set()


def kill(scene):
    scene.server.kill()
    for key in set(scene.keys) - scene.slow:
        _outcome(scene.futures[key])
    scene.let_go()
    return scene.slow


def cancel(scene):
    cancelled = {key for key in scene.keys if key.startswith(("async", "submit"))}
    for key in cancelled:
        assert scene.futures[key].cancel()
    until(lambda: len(scene.finished()) == len(cancelled))
    until(lambda: len(scene.server.calls("cancelled")) == len(cancelled - scene.slow))
    scene.let_go()
    return set(scene.keys) - cancelled


def deadline(scene):
    scene.clock.advance(LIMIT + 1)
    for key in set(scene.keys) - scene.slow:
        assert isinstance(_outcome(scene.futures[key]), MCPTimeoutError)
    scene.let_go()
    return scene.slow  # a person's time costs a call nothing


def fork(scene):
    if not hasattr(os, "fork"):
        pytest.skip("There is no fork here.")
    if (child := os.fork()) == 0:
        code = 1
        try:
            threading.Timer(10, os._exit, [2]).start()
            inherited = [scene.futures[key].exception(0) for key in scene.keys if key.startswith("submit")]
            assert all("parent process" in str(error) for error in inherited)
            before = len(scene.server.calls())
            assert scene.client.call_tool("echo", {"in": "child"}).text == '{"in": "child"}'
            assert scene.server.calls()[before:] == [("echo", {"in": "child"})]
            code = 0
        finally:
            os._exit(code)
    assert os.waitpid(child, 0)[1] == 0
    return nothing(scene)


HAPPENINGS = [
    *(nothing, close_with_drain, remove_with_drain, restart_with_drain),
    *(close, remove_and_add, kill, cancel, deadline, fork),
]


@pytest.mark.parametrize("approval", ["unasked", "sync", "async"])
@pytest.mark.parametrize("middleware", MIDDLEWARE)
@pytest.mark.parametrize("happening", HAPPENINGS, ids=lambda happening: happening.__name__)
def test_each_call_ends_once_and_runs_at_most_once(memory, clock, request, happening, middleware, approval):
    with Scene(memory, clock, middleware, approval, seed=request.node.name) as scene:
        expected = happening(scene)
        assert scene.judge() == expected
