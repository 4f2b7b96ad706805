"""examples/gradio_app.py, in headless Chromium."""

import base64
import contextlib
import json
import os
import re
import shlex
import signal
import sys
import threading

import httpx
import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from support import EXAMPLES, ROOT, Service, kill, missing, need, until

APP = [sys.executable, EXAMPLES / "gradio_app.py", "--port", "{port}"]
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
MARKUP = "<b>bold</b> **strong** ![picture](/x.png) ${1+1} {{value}} $$x$$"
PIXEL = base64.b64encode(b"GIF89a\x01\x00\x01\x00\x00\x00\x00,\x00\x00\x00\x00\x01\x00\x01\x00\x00\x02\x00;").decode()
ORDER = {
    "name": "order",
    "description": f"Orders {MARKUP}",
    "inputSchema": {
        "type": "object",
        "properties": {
            "zip": {"type": "string", "description": f"Zip {MARKUP}"},
            "count": {"type": "integer"},
            "size": {"enum": ["small", "large"]},
            "gift": {"type": "boolean"},
            "tags": {"type": "array", "items": {"type": "string"}},
            "unit": {"type": "string", "default": "kg"},
        },
        "required": ["zip", "count"],
    },
}
RESULT = {"name": "result", "inputSchema": {"type": "object", "properties": {"result": {"type": "object"}}}}
TEXT, NUMBER = {"type": "string"}, {"type": "number"}
EDITS = {"type": "array", "items": {"type": "object", "properties": {"oldText": TEXT}, "required": ["oldText"]}}


def tool(name, **properties):
    return {"name": name, "inputSchema": {"type": "object", "properties": properties}}


TOOLS = [
    ORDER,
    RESULT,
    tool("read", path=TEXT, tail=NUMBER),
    tool("write", path=TEXT, content=TEXT, edits=EDITS),
    tool("edit", path=TEXT, dryRun={"type": "boolean", "default": False}, depth=NUMBER),
    tool("big", size=NUMBER),
    tool("raw", lines={"type": "array"}),
    tool("sleep"),
    tool("relist", tools={"type": "array"}),
]

expect.set_options(timeout=30_000)


@contextlib.contextmanager
def browser_at(url):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=need("chromium"), args=QUIET)
        with contextlib.closing(browser):
            page = browser.new_page()
            page.route(lambda address: not address.startswith(url), lambda route: route.abort())
            page.goto(url)
            yield page


def choose(page, label, option):
    page.get_by_label(label, exact=True).click()
    page.get_by_role("option", name=option, exact=True).click()


def press_keys(page, label, keys):
    """Replaces what the field holds. A line break is the Enter key."""
    field = page.get_by_label(label, exact=True)
    field.click()
    field.press("ControlOrMeta+a")
    field.press_sequentially(keys)


def call(page):
    page.get_by_role("button", name="Call", exact=True).click()


def check_the_kinds_of_field(page, server):
    result = page.locator("#result textarea")
    expect(page.get_by_text(f"Orders {MARKUP}")).to_be_visible()
    expect(page.get_by_text(f"Zip {MARKUP}")).to_be_visible()
    expect(page.get_by_label("Question")).to_have_count(0)

    page.get_by_label("zip").fill(MARKUP)
    press_keys(page, "count", "many\n")
    expect(page.get_by_role("alert")).to_contain_text("1. orderFAILED")
    expect(result).to_have_value(re.compile("count: expected integer"))
    assert server.calls() == []

    press_keys(page, "count", "2")
    press_keys(page, "tags", '["a"]')
    choose(page, "size", "large")
    choose(page, "gift", "false")
    call(page)
    sent = {"zip": MARKUP, "count": 2, "size": "large", "gift": False, "tags": ["a"]}
    expect(result).to_have_value(json.dumps(sent))
    expect(page.locator("#latest-result")).to_contain_text(MARKUP)
    expect(page.get_by_role("alert")).to_have_count(0)


def check_that_forms_share_nothing(page, server):
    result = page.locator("#result textarea")
    choose(page, "Tool", "read")
    page.get_by_label("Send empty if blank").first.check()
    press_keys(page, "tail", ".5\n")
    expect(result).to_have_value('{"path": "", "tail": 0.5}')

    choose(page, "Tool", "write")
    call(page)  # at once: it must not reach the form that is on its way out
    expect(result).to_have_value("{}")
    assert server.calls()[-2:] == [("read", {"path": "", "tail": 0.5}), ("write", {})]

    expect(page.locator("#form li")).to_have_text("oldText string · required")
    press_keys(page, "content", "a\nb")
    page.keyboard.press("Shift+Enter")
    page.keyboard.press("c")
    press_keys(page, "edits", "[\n1 2]")
    call(page)
    expect(result).to_have_value(re.compile("edits: bad JSON at line 2, column 3"))
    press_keys(page, "edits", "[]")
    call(page)
    expect(result).to_have_value(json.dumps({"content": "a\nb\nc", "edits": []}))


def check_that_what_a_field_shows_is_sent(page, server):
    result = page.locator("#result textarea")
    choose(page, "Tool", "edit")
    page.get_by_label("dryRun").click()
    page.keyboard.type("true")  # and not picked from the list
    call(page)
    expect(result).to_have_value('{"dryRun": true}')
    page.get_by_label("dryRun").click()
    page.keyboard.type("tru")
    call(page)
    expect(result).to_have_value(re.compile('Nothing was sent. dryRun: "tru" is not in its list'))
    expect(page.get_by_label("dryRun")).to_have_value("tru")
    press_keys(page, "dryRun", "fal\n")
    call(page)  # Enter may or may not have completed the word by now, but the field and the call must agree
    expect(result).to_have_value(re.compile('"dryRun": false|"fal" is not in its list'))
    expect(page.get_by_label("dryRun")).to_have_value("false" if '"dryRun": false' in result.input_value() else "fal")
    choose(page, "dryRun", "(left out)")

    before = len(server.calls())
    keep_break = page.get_by_label("Send the line break too")
    expect(keep_break).to_be_hidden()
    press_keys(page, "path", "notes.txt\n")
    expect(keep_break).to_be_visible()
    call(page)
    expect(result).to_have_value(re.compile("Nothing was sent. path: it starts or ends with a line break"))
    keep_break.check()
    call(page)
    expect(result).to_have_value(json.dumps({"path": "notes.txt\n"}))

    press_keys(page, "Tool", "read")  # the form of edit is still there, and must not be sent under this name
    box = page.get_by_role("button", name="Call", exact=True).bounding_box()
    page.mouse.click(box["x"] + 5, box["y"] + box["height"] - 2)
    choose(page, "Tool", "write")
    call(page)
    expect(result).to_have_value("{}")
    assert [each for each in server.calls()[before:] if each[0] == "edit"] == [("edit", {"path": "notes.txt\n"})]


def check_that_a_double_press_sends_one_call(page, server):
    result, before = page.locator("#result textarea"), len(server.calls())
    choose(page, "Tool", "edit")
    press_keys(page, "depth", "1")
    page.get_by_role("button", name="Call", exact=True).dblclick()
    expect(result).to_have_value('{"depth": 1}')
    press_keys(page, "depth", "2")
    for _ in range(5):  # held down
        page.keyboard.down("Enter")
    page.keyboard.up("Enter")
    expect(result).to_have_value('{"depth": 2}')
    press_keys(page, "depth", "3")
    page.get_by_role("button", name="Call", exact=True).evaluate("button => { button.click(); button.click() }")
    expect(result).to_have_value('{"depth": 3}')
    page.wait_for_timeout(750)  # after this long, the same press is a call of its own
    call(page)
    until(lambda: len(server.calls()) >= before + 4)
    assert [arguments["depth"] for _, arguments in server.calls()[before:]] == [1, 2, 3, 3]


def check_large_and_empty_results(page, server):
    result, save = page.locator("#result textarea"), page.get_by_role("button", name="Save the whole result")
    choose(page, "Tool", "big")
    press_keys(page, "size", "2000000\n")
    expect(result).to_have_value("x" * 20_000 + "… (1,980,000 more characters)")
    with page.expect_download() as saving:
        save.click()
    assert saving.value.path().read_text() == "x" * 2_000_000

    choose(page, "Tool", "result")
    empty_file = {"content": [{"type": "text", "text": ""}], "structuredContent": {"content": ""}}
    page.get_by_placeholder("JSON").fill(json.dumps(empty_file))
    call(page)
    expect(page.locator("#latest-result")).to_contain_text("The result is empty.")
    expect(result).to_have_value("")
    expect(save).to_be_hidden()


def check_that_a_slow_call_keeps_its_place(page, server):
    result, earlier = page.locator("#result textarea"), page.locator("#earlier-results .card").first
    choose(page, "Tool", "sleep")
    call(page)
    expect(page.locator("#latest-result progress")).to_be_visible()
    slow = until(lambda: [each["id"] for each in server.journal("call") if each["tool"] == "sleep"])[0]

    def have_the_server_say(*messages):
        lines = [json.dumps({"jsonrpc": "2.0", **message}) for message in messages]
        page.get_by_label("lines").fill(json.dumps([line.replace('"$ID"', "$ID") for line in lines]))
        call(page)

    def reply(to, text):
        return {"id": to, "result": {"content": [{"type": "text", "text": text}]}}

    choose(page, "Tool", "raw")
    report = {"progressToken": server.journal("call")[-1]["id"], "progress": 1, "total": 4, "message": MARKUP}
    have_the_server_say({"method": "notifications/progress", "params": report})  # and leaves this call open
    expect(earlier).to_contain_text(f"1 of 4 · {MARKUP}")
    have_the_server_say(reply("$ID", "newer"), reply(slow, "older"))
    expect(page.locator("#earlier-results .card", has_text="sleepDONE").locator("pre")).to_have_text("older")
    expect(result).to_have_value("newer")

    page.get_by_role("button", name="Cancel").click()
    expect(earlier).to_contain_text("rawCANCELLED")
    until(lambda: server.journal("cancelled"))


def check_that_the_page_follows_the_server(page, server):
    status = page.locator("#status")
    kill(server.launches()[0])
    expect(status).to_contain_text("respawns 1")
    choose(page, "Tool", "result")
    picture = {"type": "image", "mimeType": "image/gif", "data": PIXEL}
    page.get_by_placeholder("JSON").fill(
        json.dumps({"content": [picture], "structuredContent": {"content": [picture]}})
    )
    call(page)
    expect(page.locator("#pictures img")).to_have_attribute("src", f"data:image/gif;base64,{PIXEL}")
    expect(page.locator("#result textarea")).to_have_value(re.compile(r"^\[image: image/gif, \d+ bytes\]$"))
    expect(status).to_contain_text(f"READY pid {server.launches()[1]}", use_inner_text=True)

    choose(page, "Tool", "relist")
    page.get_by_label("tools").fill(json.dumps([tool("relist", added=TEXT)]))
    call(page)
    expect(page.get_by_label("added")).to_have_value("")

    page.get_by_role("button", name="Restart server").click()
    until(lambda: len(server.launches()) == 3)


@pytest.fixture
def without_crewai(tmp_path):
    """An environment in which importing CrewAI fails."""
    (tmp_path / "crewai.py").write_text("raise SystemExit('CrewAI was imported')")
    return {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])}


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_a_visit_to_the_forms(faulty, without_crewai):
    """One visit for all of it, since the page and the browser take seconds to start."""
    server = faulty({"tools": TOOLS})
    with Service(*APP, "-s", shlex.join([sys.executable, *server.args]), env=without_crewai) as app:
        with browser_at(app.url) as page:
            check_the_kinds_of_field(page, server)
            check_that_forms_share_nothing(page, server)
            check_that_what_a_field_shows_is_sent(page, server)
            check_that_a_double_press_sends_one_call(page, server)
            check_large_and_empty_results(page, server)
            check_that_a_slow_call_keeps_its_place(page, server)
            check_that_the_page_follows_the_server(page, server)

        sockets = psutil.Process(app.process.pid).net_connections()
        assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        assert httpx.get(app.url, headers={"Host": "other.test"}, trust_env=False).status_code == 400
        app.process.send_signal(signal.SIGINT)
        assert app.process.wait(30) == 0
        assert server.survivors() == []


@pytest.mark.slow
def test_a_silent_model_blocks_neither_the_next_question_nor_the_exit(llm):
    released = threading.Event()
    llm.steps = [[("add", {"a": 1, "b": 2})], lambda _: released.wait() and "late", [("multiply", {"a": 25, "b": 16})]]
    with contextlib.ExitStack() as stack:
        stack.callback(released.set)
        app = stack.enter_context(Service(*APP, "--model", "openai/gpt-4o-mini", env=llm.env))
        with browser_at(app.url) as page:
            place = page.get_by_label("Question").bounding_box()
            press_keys(page, "Question", "1+2?\n")
            expect(page.locator("#latest-answer")).to_contain_text('add {"a": 1, "b": 2}: done')
            until(lambda: len(llm.requests) == 2)
            press_keys(page, "Question", "{25}*16?")
            page.get_by_role("button", name="Ask").dblclick()
            expect(page.get_by_label("Answer", exact=True)).to_have_value(re.compile("400$"))
            expect(page.locator("#earlier-answers")).to_contain_text("1. 1+2?RUNNING")
            expect(page.locator("#earlier-answers .card")).to_have_count(1)
            for number in (1, 2, 3):
                press_keys(page, "a", str(number))
                call(page)
                expect(page.locator("#latest-result")).to_contain_text(f"{number}. add")
            page.evaluate("scrollTo(0, 0)")
            assert page.get_by_label("Question").bounding_box()["y"] == place["y"]
        assert "{25}*16?" in json.dumps(llm.requests[2])
        app.process.send_signal(signal.SIGINT)
        assert app.process.wait(30) == 0


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_real_local_model_answers_a_question(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks" / "model")
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    import local_model

    try:
        local_model.prepare()
    except local_model.Unavailable as error:
        missing(str(error))
    words = [*APP, "--model", "openai/granite", "--model-timeout", "300"]
    with (
        local_model.serving() as url,
        Service(*words, env={"OPENAI_BASE_URL": url}) as app,
        browser_at(app.url) as page,
    ):
        press_keys(page, "Question", "Multiply 25 by 16 with the multiply tool.\n")
        expect(page.locator("#latest-answer")).to_contain_text(re.compile("multiply {.*}: done"), timeout=400_000)
        expect(page.get_by_label("Answer", exact=True)).to_have_value(re.compile("400"), timeout=400_000)
