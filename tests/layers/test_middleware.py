"""Middleware, sync and async, on every route."""

import asyncio
import json
import threading
from contextvars import ContextVar
from dataclasses import replace

import pytest

from crewai_mcp_toolbox import (
    CallFinished,
    MCPClient,
    MCPConfigError,
    MCPTimeoutError,
    MCPToolDeniedError,
    MCPToolExecutionError,
    MCPToolInputError,
    MCPToolSet,
    ToolResult,
)
from support import SDKServer, until

COUNT = {"name": "count", "inputSchema": {"properties": {"n": {"type": "integer"}, "who": {"type": "string"}}}}
PLAN = {"tools": [COUNT, "sleep", "error", "echo"]}
user = ContextVar("user")


def sign(call, proceed):
    return proceed(call.replace(arguments={**call.arguments, "who": user.get()}))


async def sign_later(call, proceed):
    return await proceed(call.replace(arguments={**call.arguments, "who": user.get()}))


class Signer:
    async def __call__(self, call, proceed):
        return await sign_later(call, proceed)


def passing(call, proceed):
    return proceed(call)


async def passing_later(call, proceed):
    return await proceed(call)


@pytest.mark.parametrize(
    "chain", [[sign], [sign_later], [Signer()], [passing, sign_later, passing], [passing_later, sign, passing_later]]
)
def test_it_runs_in_the_callers_context_on_every_route(faulty, chain):
    async def tenant(client, name):
        user.set(name)
        results = [
            await client.acall_tool("count"),
            await asyncio.wrap_future(client.submit("count")),
            *await client.acall_many([("count", {})]),
            await asyncio.to_thread(client.call_tool, "count"),
            *await asyncio.to_thread(client.call_many, [("count", {})]),
            client.call_tool("count"),
        ]
        return {json.loads(result.text)["who"] for result in results}

    async def main():
        async with faulty(PLAN).client(middleware=chain) as client:
            return await asyncio.gather(tenant(client, "a"), tenant(client, "b"))

    assert asyncio.run(main()) == [{"a"}, {"b"}]


def test_the_order_and_what_each_sees(faulty):
    seen = []

    def noting(label):
        return lambda call, proceed: seen.append((label, call.tool.name, call.arguments, call.id)) or proceed(call)

    events, entry = [], {**faulty(PLAN).entry, "middleware": [noting("entry")]}
    with MCPClient(
        servers={"s": entry}, middleware=[noting("first"), noting("second")], on_event=events.append
    ) as client:
        view = client.select(tailor={"count": {"name": "mine", "pin": {"n": 1}}}, middleware=[noting("view")])
        view.call_tool("mine")
    (finished,) = [event for event in events if isinstance(event, CallFinished)]
    assert seen == [(label, "count", {"n": 1}, finished.id) for label in ("view", "first", "second", "entry")]


def test_what_it_passes_on_is_validated_approved_and_still_pinned(faulty):
    server, asked = faulty(PLAN), []
    with server.client(approve=lambda call: asked.append(call.arguments) or call.arguments["n"] < 9) as client:

        def outcome(change):
            view = client.select(tailor={"count": {"pin": {"who": "me"}}}, middleware=[lambda c, go: go(change(c))])
            return view.call_many([("count", {"n": 1})])[0]

        assert isinstance(outcome(lambda call: call.replace(arguments={"n": "x"})), MCPToolInputError)
        assert isinstance(outcome(lambda call: call.replace(arguments={"n": {1}})), MCPToolInputError)
        assert isinstance(outcome(lambda call: call.replace(headers={"a": "b\r\nc: d"})), MCPToolInputError)
        assert isinstance(outcome(lambda call: call.replace(arguments={"n": 9})), MCPToolDeniedError)
        assert isinstance(outcome(lambda call: call.replace(tool=replace(call.tool, name="echo"))), MCPConfigError)
        assert isinstance(outcome(lambda call: call.replace(argumnts={})), TypeError)
        outcome(lambda call: call.replace(arguments={"n": 2, "who": "you"}))
    assert server.calls() == [("count", {"n": 2, "who": "me"})] and len(asked) == 2


def test_it_may_answer_refuse_or_try_again_and_each_is_reported(faulty):
    def policy(call, proceed):
        if call.tool.name == "echo":
            return ToolResult("cached")
        if call.tool.name == "sleep":
            raise PermissionError
        if call.tool.name == "count":
            proceed(call)
            return None
        try:
            return proceed(call)
        except MCPToolExecutionError:
            return proceed(call)

    server, events = faulty(PLAN), []
    with server.client(middleware=[policy], on_event=events.append) as client:
        outcomes = [client.call_many([(name, {})])[0] for name in ("echo", "sleep", "error", "count")]
    assert outcomes[0].text == "cached" and isinstance(outcomes[1], PermissionError)
    assert "not a ToolResult" in str(outcomes[3]) and "was sent" in str(outcomes[3])
    assert [(e.tool, e.sent, e.error) for e in events if isinstance(e, CallFinished)] == [
        ("echo", False, None),
        ("sleep", False, "PermissionError"),
        *[("error", True, "MCPToolExecutionError")] * 2,
        ("count", True, None),
    ]


@pytest.mark.parametrize(
    "chain", [[passing], [passing_later], [passing, passing], [passing, passing_later, passing, passing]]
)
def test_cancelling_reaches_the_server_through_it(faulty, chain):
    server = faulty(PLAN)
    with server.client(middleware=chain) as client:
        future = client.submit("sleep")
        until(server.calls)
        assert future.cancel()
        until(lambda: server.journal("cancelled"))


def test_a_call_cancelled_inside_it_is_never_sent(faulty):
    entered, release, outcomes, server = threading.Event(), threading.Event(), [], faulty(PLAN)

    def slow(call, proceed):
        entered.set()
        release.wait()
        try:
            return proceed(call)
        except BaseException as error:
            outcomes.append(type(error).__name__)
            raise

    events = []
    with server.client(middleware=[slow], on_event=events.append) as client:
        future = client.submit("echo")
        assert entered.wait(20) and future.cancel()
        until(lambda: any(isinstance(event, CallFinished) for event in events))
        release.set()
        assert until(lambda: outcomes) == ["CancelledError"]
    assert server.calls() == []


def test_a_batch_holds_a_bounded_number_of_threads_and_nested_batches_do_not_deadlock(memory, monkeypatch):
    monkeypatch.setattr("crewai_mcp_toolbox.supervision.server.MOST_CALLS", 4)
    inside, most = [], []

    def nested(call, proceed):
        if call.tool.name == "echo":
            inside.append(call)
            most.append(len(inside))
            client.call_many([("fail", {})])
            inside.pop()
        return proceed(call)

    with memory().client(middleware=[nested], approve=lambda call: True) as client:
        assert all(result.text == "{}" for result in client.call_many([("echo", {})] * 40))
    assert 1 < max(most) <= 4


def test_the_wait_for_a_thread_is_part_of_the_calls_time(memory, monkeypatch):
    monkeypatch.setattr("crewai_mcp_toolbox.supervision.server.MOST_CALLS", 4)
    server, entered, release = memory(), [], threading.Event()
    with server.client(
        middleware=[lambda call, proceed: entered.append(1) or (release.wait() and proceed(call))]
    ) as client:
        holders = [client.submit("fail") for _ in range(4)]
        until(lambda: len(entered) == 4)
        with pytest.raises(MCPTimeoutError, match=r"no room.*Nothing was sent"):
            client.submit("echo", timeout=0.05).result()
        release.set()
        assert all(future.exception() for future in holders) and client.submit("echo", {"a": 1}).result()
    assert ("echo", {}) not in server.calls()


def test_its_headers_go_with_resource_tools_too(tmp_path):
    def as_ada(call, proceed):
        return proceed(call.replace(headers={"x-user": "ada"}))

    with SDKServer("http", tmp_path) as remote:
        with MCPToolSet(remote.endpoint, resource_tools=True, middleware=[as_ada]) as tools:
            assert tools["list_mcp_prompts"].run() == "[]"
        assert [request["headers"].get("x-user") for request in remote.journal("request")].count("ada") == 1
