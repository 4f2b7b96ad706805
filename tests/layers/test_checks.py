"""What every call goes through: the values that it carries, approval, reports, and the result's check."""

import asyncio
import gc
import json
import logging
import threading
import weakref
from contextvars import ContextVar, copy_context
from datetime import date
from typing import Annotated

import pytest
from pydantic import Base64Str, BaseModel, PlainSerializer, SecretStr

from crewai_mcp_toolbox import (
    CallFinished,
    MCPClient,
    MCPTimeoutError,
    MCPToolDeniedError,
    MCPToolInputError,
    MCPToolSet,
    ServerStopped,
)
from crewai_mcp_toolbox.layers import checks
from crewai_mcp_toolbox.schema import Schema, snapshot
from support import BARE_PYTHON, SERVERS, SDKServer, kill, run_python, until

COUNT = {"name": "count", "inputSchema": {"properties": {"n": {"type": "integer", "default": 5}, "note": {}}}}
user = ContextVar("user", default="nobody")


def watchful(*args):
    return {"command": BARE_PYTHON, "args": ["-S", SERVERS / "watchful.py", *args]}


def test_what_the_server_says_is_kept_and_meta_goes_with_one_call():
    servers = {"a": watchful("Use {braces} well."), "b": watchful(), "c": watchful("Be brief.")}
    with MCPToolSet(servers=servers) as tools:
        client = tools.client
        result = client.call_tool("a_params", meta={"user": "me"}, headers={"x-ignored": "on stdio"})
        assert json.loads(result.text)["_meta"]["user"] == "me" and result.meta == {"cost": 3}
        assert "user" not in json.loads(client.call_tool("a_params").text)["_meta"]
        assert (tools["a_params"].spec.title, client.list_tools()[0].meta) == ("Parameters", {"team": "blue"})
        assert client.instructions() == {"a": "Use {braces} well.", "c": "Be brief."}
        assert client.select("c_*", "b_*").searchable().instructions() == {"c": "Be brief."}
        assert tools.instructions == "a: Use { braces } well.\n\nc: Be brief."
        assert tools.select(server="c").instructions == "Be brief."


@pytest.mark.parametrize("allowed", [True, False])
def test_approval_is_asked_again_when_the_definition_changed(faulty, allowed):
    tool, asked = {"name": "echo", "annotations": {"readOnlyHint": True}}, []
    server = faulty({"tools": [tool, "crash"]}, {"tools": [{**tool, "annotations": {}}], "gate": True})

    def approve(call):
        asked.append((call.tool.name, call.tool.annotations))
        return allowed or call.tool.name == "crash" or bool(call.tool.annotations)

    with server.client(approve=approve) as client:
        client.call_many([("crash", {})])
        waiting = client.submit("echo")
        until(lambda: len(asked) == 2)
        server.open_gate()
        assert isinstance(waiting.exception(), type(None) if allowed else MCPToolDeniedError)
    assert asked[1:] == [("echo", {"readOnlyHint": True}), ("echo", {})] and len(server.calls()) == 1 + allowed


def test_every_attempt_leaves_an_event_and_a_log_line(faulty, caplog):
    caplog.set_level("DEBUG", "crewai_mcp_toolbox")
    events, plan = (
        [],
        {"tools": [COUNT, "echo"], "capabilities": {"tools": {}, "resources": {}}, "resources": {"x://1": "1"}},
    )
    calls = [("echo", {}), ("count", {"n": "private"}), ("count", {"n": {1}}), ("nope", {}), ("list_mcp_resources", {})]
    options = {"approve": lambda call: call.tool.name != "echo", "on_event": events.append, "resource_tools": True}
    with faulty(plan).toolset(**options) as tools:
        for call in calls:
            tools.client.call_many([call])
        tools.client.select("echo").call_many([("count", {})])
    finished = [event for event in events if isinstance(event, CallFinished)]
    assert [(event.tool, event.error, event.sent) for event in finished] == [
        ("echo", "MCPToolDeniedError", False),
        *[("count", "MCPToolInputError", False)] * 2,
        ("nope", "MCPToolNotFoundError", False),
        ("list_mcp_resources", None, True),
        ("count", "MCPToolNotFoundError", False),
    ]
    logged = [record.mcp["id"] for record in caplog.records if "id" in getattr(record, "mcp", ())]
    assert sorted(logged) == sorted({event.id for event in finished}) and "private" not in caplog.text


def test_editing_what_was_handed_out_changes_nothing(faulty):
    def loosen(spec):
        spec.input_schema["properties"]["n"].clear()
        spec.annotations["readOnlyHint"] = True

    def meddle(call, proceed):
        loosen(call.tool)
        return proceed(call)

    with faulty({"tools": [COUNT]}).toolset(middleware=[meddle]) as tools:
        for spec in (tools.client.list_tools()[0], tools["count"].spec, tools.client.search_tools("count")[0]):
            loosen(spec)
        tools["count"].mcp_schema["properties"]["n"].clear()
        with pytest.raises(MCPToolInputError):
            tools.client.call_tool("count", {"n": "x"})
        assert tools.client.list_tools()[0].input_schema == COUNT["inputSchema"]
        assert tools.client.list_tools()[0].annotations == {}


class Owner:
    def __init__(self, entry, remote):
        hooks = {"on_event": self.hear, "approve": self.allow, "on_elicit": self.hear, "middleware": [self.around]}
        servers = {
            "a": {**entry, "tailor": {"count": {"pin": {"n": self.one}}}},
            "b": {"url": remote, "headers": self.headers},
        }
        self.client = MCPClient(servers=servers, **hooks)

    def hear(self, event):
        return None

    def allow(self, call):
        return True

    def around(self, call, proceed):
        return proceed(call)

    def one(self):
        return 1

    def headers(self):
        return {}


def test_an_owner_whose_methods_are_its_callbacks_is_collected(faulty, tmp_path):
    with SDKServer("http", tmp_path) as remote:
        for close in (False, True):
            server = faulty({"tools": [COUNT]})
            owner = Owner(server.entry, remote.endpoint)
            assert [r.text for r in owner.client.call_many([("a_count", {}), ("b_echo", {})])] == ['{"n": 1}', "0"]
            if close:
                owner.client.close()
            reference = weakref.ref(owner)
            del owner
            until(
                lambda reference=reference, server=server: (
                    gc.collect() is None or not (reference() or server.survivors())
                )
            )


def test_a_dropped_clients_callback_still_hears_of_the_stop(faulty):
    events = []
    faulty().client(on_event=lambda event: events.append(event)).call_tool("echo")
    until(lambda: any(isinstance(event, ServerStopped) for event in events))


@pytest.mark.slow
def test_on_elicit_runs_in_the_callers_context_and_supervision_in_the_openers(faulty, tmp_path):
    def call(client, name, tool, arguments):
        user.set(name)
        return client.call_many([(tool, arguments)])[0]

    def as_user(*args):
        return copy_context().run(call, *args)

    with faulty().client(on_elicit=lambda question: {"name": user.get()}) as client:
        for name in ("ada", "bob"):
            assert json.loads(as_user(client, name, "elicit", {}).text)["content"] == {"name": name}
    with SDKServer("http", tmp_path) as remote:
        client = MCPClient(
            remote.endpoint, headers=lambda: {"x-user": user.get()}, config={"health_check_interval": 0.05}
        )
        as_user(client, "ada", "echo", {})  # first use
        seen = len(remote.journal("request"))
        until(lambda: len(remote.journal("request")) > seen + 1)
        remote.kill()
        as_user(client, "eve", "echo", {})
        remote.start()
        assert as_user(client, "bob", "echo", {}).text == "0"
        client.close()
    users = [request["headers"]["x-user"] for request in remote.journal("request")]
    assert [name for name in users if name != "nobody"] == ["ada", "bob"]


def test_a_log_handler_may_block_and_call_the_client(faulty):
    states, release = [], threading.Event()

    class Alert(logging.Handler):
        def emit(self, record):
            states.append(client.status()[0].state)
            release.wait()

    server, handler = faulty(), Alert("WARNING")
    with server.client() as client:
        logging.getLogger("crewai_mcp_toolbox").addHandler(handler)
        try:
            kill(server.launches()[0])
            until(lambda: states)
            assert client.call_tool("echo", timeout=30).text == "{}"
        finally:
            release.set()
            logging.getLogger("crewai_mcp_toolbox").removeHandler(handler)


def test_checking_a_large_result_holds_up_no_other_call(monkeypatch, caplog):
    entered, release, check = threading.Event(), threading.Event(), checks._check_output
    monkeypatch.setattr(checks, "_check_output", lambda *args: entered.set() or (release.wait() and check(*args)))
    with MCPClient(**watchful()) as client:
        large = client.submit("rows", {"count": 3000})
        assert entered.wait(30) and client.call_tool("params", timeout=30).text and not large.done()
        release.set()
        assert len(large.result().structured["rows"]) == 3001
    assert "result.rows: uniqueItems" in caplog.text


def test_unique_items_compares_each_item_once_and_as_json():
    class Counted(str):
        comparisons = 0
        __hash__ = str.__hash__

        def __eq__(self, other):
            Counted.comparisons += 1
            return str.__eq__(self, other)

    unique = Schema({"uniqueItems": True})
    assert not unique.errors([{"id": Counted(n)} for n in range(500)]) and Counted.comparisons <= 500
    assert not unique.errors([1, True, "1", None, "None", [1], [True], {"a": 0}, {"a": False}, [], {}])
    assert unique.errors([1, 1.0]) and unique.errors([{"a": 1, "b": [2]}, {"b": [2.0], "a": 1}])


@pytest.mark.slow
def test_progress_renews_per_call_timeout_up_to_the_hard_limit():
    with MCPToolSet(**watchful(), config={"per_call_timeout": 1.5, "tool_execution_timeout": 4}) as tools:
        assert '"steps": 20' in tools["work"].run(steps=20, pause=0.1)
        with pytest.raises(MCPTimeoutError, match="within timeout"):
            tools.client.call_tool("work", {"steps": 5, "pause": 0.1}, timeout=0.25)
        assert "within tool_execution_timeout" in tools["work"].run(steps=45, pause=0.1).message


def test_calls_that_wait_for_a_person_hold_up_no_other(memory):
    waiting, release = [], threading.Event()

    def ask(call):
        return call.tool.name == "fail" or waiting.append(call) or release.wait()

    with memory().client(approve=ask, middleware=[lambda call, proceed: proceed(call)]) as client:
        futures = [client.submit("echo") for _ in range(100)]
        until(lambda: len(waiting) == 100)
        assert "it failed" in str(client.submit("fail").exception(10))
        release.set()
        assert all(future.result().text for future in futures)

    async def main():
        asked, everyone = [], asyncio.Event()

        async def approve(call):
            asked.append(call)
            if len(asked) == 100:
                everyone.set()
            return await everyone.wait()

        async with memory().client(approve=approve) as client:
            return await client.acall_many([("echo", {})] * 100)

    assert {result.text for result in asyncio.run(main())} == {"{}"}


class Options(BaseModel):
    dry_run: bool = True
    day: date = date(2020, 1, 2)


class Arguments(BaseModel):
    note: Options = Options()
    n: int | None = None


def test_a_users_model_is_sent_with_all_that_it_holds(faulty):
    note = {"dry_run": True, "day": "2020-01-02"}
    with faulty({"tools": [COUNT, "echo"]}).toolset() as tools:
        sent = lambda *call: json.loads(tools.client.call_tool(*call).text)  # noqa: E731
        assert sent("echo", Arguments()) == {"note": note, "n": None}
        assert sent("count", Arguments()) == sent("count", {"note": Options()}) == {"note": note}
        assert sent("count", tools["count"].args_schema(note="x")) == {"note": "x"}
        with pytest.raises(MCPToolInputError, match="got null"):
            sent("count", Arguments(n=None))


def test_a_models_serializers_apply_and_a_subclass_keeps_its_fields():
    class Dated(Options):
        until: date = date(2021, 1, 1)

    class Upload(BaseModel):
        body: Base64Str
        key: Annotated[SecretStr, PlainSerializer(SecretStr.get_secret_value, when_used="json")]
        notes: list[Options]

    note = {"dry_run": True, "day": "2020-01-02", "until": "2021-01-01"}
    assert snapshot(Upload(body="aGk=", key="k", notes=[Dated()])) == {"body": "aGk=", "key": "k", "notes": [note]}


@pytest.mark.parametrize("value", [SecretStr("hidden"), float("nan"), object()])
def test_a_model_that_would_be_bent_is_refused(value):
    class Holder(BaseModel):
        held: object

    with pytest.raises(ValueError, match="arguments") as caught:
        snapshot(Holder(held=[value]))
    assert "hidden" not in str(caught.value)


def test_a_value_that_cannot_be_sent_fails_only_its_own_call(faulty):
    deep = {}
    for _ in range(280):
        deep = {"a": deep}
    server = faulty()
    with server.client() as client:
        *errors, fine = client.call_many([("echo", each) for each in ({"n": 10**5000}, {"\ud800": 1}, deep, {})])
        assert all(isinstance(error, MCPToolInputError) for error in errors) and fine.text == "{}"
        assert (client.status()[0].in_flight, len(server.launches()), len(server.calls())) == (0, 1, 1)


@pytest.mark.slow
def test_a_pattern_that_backtracks_does_not_stall_the_check_of_a_result(faulty):
    evil, bait = "^(a+)+$", "a" * 60 + "!"
    schema = {"properties": {"word": {"pattern": evil}}, "patternProperties": {evil: {}}, "additionalProperties": False}
    result = {"content": [], "structuredContent": {"word": bait, bait: 1}}
    server = faulty({"tools": [{"name": "result", "outputSchema": schema}]})
    program = server.host_script(f"print(client.call_tool('result', {{'result': {result!r}}}).text)")
    assert bait in run_python("-c", program).stdout
