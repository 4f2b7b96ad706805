"""An agent's run and a model's turn, with no framework."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from crewai_mcp_toolbox.adapters import base
from crewai_mcp_toolbox.adapters.run import AgentRun, Exchange
from crewai_mcp_toolbox.adapters.turn import Access, Turn
from support import until


class Run(AgentRun):
    def around(self, request, proceed):
        return self.send_once("view", request, proceed)

    def ask(self, client, name, **arguments):
        return base.call(client, name, arguments, requester=self).text


@pytest.fixture
def server(memory):
    server = memory()
    for name, hints in {"pay": {}, "look": {"readOnlyHint": True}, "put": {"idempotentHint": True}}.items():
        server.tool(lambda call: f"receipt {len(server.calls())}", name=name, annotations=hints)
    return server


def test_each_earlier_write_answers_one_identical_call(server):
    run = Run()
    with server.client() as client:
        assert [run.ask(client, "pay", to="a", sum=5) for _ in range(2)] == ["receipt 1", "receipt 2"]
        for expected in (["receipt 1", "receipt 2", "receipt 3"], ["receipt 1", "receipt 2", "receipt 3", "receipt 4"]):
            run.restart()
            assert [run.ask(client, "pay", sum=5.0, note=None, to="a") for _ in expected] == expected
        run.restart()
        assert run.ask(client, "pay", to="a", sum=True) == "receipt 5"


def test_reads_idempotent_writes_and_refused_calls_are_sent_again(server):
    run, verdicts = Run(), [True, True, False, True, True, True]
    with server.client(approve=lambda call: verdicts.pop(0)) as client:
        for _ in range(2):
            for name in ("look", "put", "pay"):
                run.ask(client, name)
            run.restart()
    assert [name for name, _ in server.calls()] == ["look", "put", "look", "put", "pay"]


def test_an_idempotent_write_is_not_sent_again_over_a_later_edit(server):
    run = Run()
    with server.client() as client:
        for _ in range(2):
            for name, path in (("put", "a.txt"), ("put", "b.txt"), ("pay", "a.txt")):
                run.ask(client, name, path=path)
            run.restart()
    assert server.calls()[3:] == [("put", {"path": "b.txt"})]


def test_a_write_that_failed_or_may_have_run_says_so_once(server, clock):
    run = Run()
    with server.client(tailor={"hold": {"timeout": 5}}) as client:
        with clock.advancing(5, when=lambda: len(server.calls()) == 2):
            failed, timed_out = run.ask(client, "fail"), run.ask(client, "hold")
        run.restart()
        assert run.ask(client, "fail") == failed and "Timed out" in timed_out
        assert "may have run" in run.ask(client, "hold") and len(server.calls()) == 2
        with clock.advancing(5, when=lambda: len(server.calls()) == 3):
            run.ask(client, "hold")
    assert len(server.calls()) == 3


def test_a_run_that_is_given_up_ends_its_questions_and_its_childs(server):
    run, asked, answer = Run(), threading.Event(), threading.Event()
    with server.client(approve=lambda call: asked.set() or answer.wait(20)) as client, ThreadPoolExecutor() as pool:
        waiting = pool.submit(run.ask, client, "pay")
        assert asked.wait(20)
        run.cancel()
        answer.set()
        texts = [waiting.result(), run.ask(client, "pay"), Run(parent=run).ask(client, "pay")]
    assert all("Nothing was sent" in text for text in texts) and server.calls() == []


def test_a_long_recap_keeps_the_latest_writes_in_order():
    run = Run()
    run.exchanges += [Exchange("look" if n % 2 else "pay", {"n": n}, "x" * 5000, not n % 2) for n in range(100)]
    assert run.recap() == ""
    run.restart()
    recap = run.recap()
    assert len(recap) < 17_000 and "look" not in recap and "other calls are not shown" in recap
    assert 0 < recap.index('"n": 96') < recap.index('"n": 98')


def test_who_waits_for_whom_in_a_turn():
    calls = [("a", False), ("a", False), ("a", True), ("b", True), ("a", False), ("a", False), (None, True)]
    turn = Turn()
    slots = [turn.add(Access("client", server, writes)) for server, writes in calls]
    slots += [turn.add(Access("other client", "a", True)), turn.add(None)]
    waits = [sorted(map(slots.index, slot.earlier)) for slot in slots]
    assert waits == [[], [], [0, 1], [], [2], [2], [0, 1, 2, 3, 4, 5], [], []]


@pytest.mark.parametrize("wait", [lambda slot, *args: slot.wait(*args), lambda s, *a: asyncio.run(s.await_earlier(*a))])
def test_a_slot_waits_for_a_call_that_began_and_not_for_one_that_was_dropped(wait):
    turn = Turn()
    _dropped, first, _also_dropped, second = (turn.add(Access("client", "a", True)) for _ in range(4))
    assert wait(first, 0)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(wait, second, 0)
        until(second.arrived.done)
        assert not waiting.done()
        first.finish(hold_later=True)
        assert waiting.result() is False
