"""The parts of examples/gradio_app.py that need no browser."""

import ast
import importlib
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace
from unittest.mock import patch

import pytest

import crewai_mcp_toolbox
from support import EXAMPLES, free_port, until

pytestmark = pytest.mark.slow  # Gradio takes seconds to import

NUMBER, INTEGER, TEXT = {"type": "number"}, {"type": "integer"}, {"type": "string"}
EMPTY, AS_JSON, KEEP_BREAK = "Send empty if blank", "Read as JSON", "Send the line break too"


@pytest.fixture(scope="module")
def web():
    with patch.object(sys, "path", [*sys.path, str(EXAMPLES)]):
        names = ("parameters", "entries", "forms", "chat")
        return SimpleNamespace(**{name: importlib.import_module(f"web_page.{name}") for name in names})


def parameter(web, node, **more):
    [only] = web.parameters.arguments_of({"properties": {"x": node}, **more}).keys()
    return only


def test_it_imports_only_public_names():
    for path in [EXAMPLES / "gradio_app.py", *(EXAMPLES / "web_page").glob("*.py")]:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("crewai_mcp_toolbox"):
                assert node.module == "crewai_mcp_toolbox"
                assert {each.name for each in node.names} <= set(crewai_mcp_toolbox.__all__)


@pytest.mark.parametrize(
    ("node", "typed", "ticks", "meant"),
    [
        (NUMBER, ".5", [], 0.5),
        (NUMBER, " -.5e1 ", [], -5.0),
        (NUMBER, "+5.", [], 5),
        (INTEGER, "007", [], 7),
        (INTEGER, "1e3", [], 1000),
        (INTEGER, "9007199254740993", [], 9007199254740993),
        (NUMBER, "1,5", [], "1,5"),
        (INTEGER, "1e23", [], 10**23),
        (NUMBER, "nan", [], "nan"),
        ({"type": ["integer", "null"]}, "null", [], None),
        ({"anyOf": [INTEGER, {"const": "5"}]}, "5", [], "5"),
        (TEXT, "01234", [], "01234"),
        (TEXT, " ", [], " "),
        (TEXT, "", [EMPTY], ""),
        (TEXT, "a", [EMPTY], "a"),
        (TEXT, "a\n", [KEEP_BREAK], "a\n"),
        (TEXT, "a\nb\n", [], "a\nb\n"),
        ({"type": ["string", "null"]}, "null", [], "null"),
        ({"type": ["string", "null"]}, "null", [AS_JSON], None),
        ({}, "[1]", [], "[1]"),
        ({}, "[1]", [AS_JSON], [1]),
    ],
)
def test_what_is_typed_becomes_what_was_meant(web, node, typed, ticks, meant):
    field = parameter(web, node)
    assert set(ticks) <= set(web.entries.ticks_for(field))
    assert repr(web.entries.read_entry(field, typed, ticks)) == repr(meant)


@pytest.mark.parametrize(
    ("typed", "said"),
    [("{'a': 1}", "line 1, column 2"), ('{"a": 1, "a": 2}', "'a' is given twice"), ("[" * 10**5, "")],
    ids=["quotes", "repeat", "depth"],
)
def test_bad_json_is_explained(web, typed, said):
    with pytest.raises(web.entries.EntryError, match=f"x: bad JSON.*{said}"):
        web.entries.read_entry(parameter(web, {"type": "object"}), typed)


@pytest.mark.parametrize(
    ("node", "typed", "said"),
    [
        (NUMBER, "1e999", "would become inf"),
        (NUMBER, "1e-400", "would become 0.0"),
        (NUMBER, "1e99999999999999999999999", "would become inf"),
        (NUMBER, "0.12345678901234567890123", "cannot be sent exactly"),
        ({"type": "array"}, "[1e-400]", "would become 0.0"),
        (TEXT, "notes.txt\n", "line break"),
        (TEXT, "\nnotes.txt", "line break"),
        (TEXT, "\n", "line break"),
    ],
)
def test_what_would_not_arrive_as_it_looks_is_refused(web, node, typed, said):
    with pytest.raises(web.entries.EntryError, match=f"^x: .*{said}"):
        web.entries.read_entry(parameter(web, node), typed)


@pytest.mark.parametrize(
    ("values", "labels"),
    [
        (["small", 2, True, None], ["small", "2", "true", "null"]),
        (["1", 1], ['"1"', "1"]),
        (["", " a", "a"], ['""', '" a"', '"a"']),
        (["(left out)"], ['"(left out)"']),
    ],
)
def test_each_choice_has_a_label_of_its_own(web, values, labels):
    field = parameter(web, {"enum": values})
    assert list(web.entries.choices_for(field)) == labels
    assert repr([web.entries.read_choice(field, label) for label in labels]) == repr(values)


def test_keys_are_found_through_references_that_loop(web):
    children = {"anyOf": [{"type": "array", "items": {"$ref": "#/$defs/node"}}, {"type": "null"}]}
    node = {"type": "object", "properties": {"label": TEXT, "children": children}, "required": ["label"]}
    field = parameter(web, children, **{"$defs": {"node": node}})
    assert (field.in_words(), field.example()) == ("array of object or null", [{"label": "…"}])
    assert "<li><b>label</b>" in web.forms.heading_of(field)


@pytest.mark.parametrize("node", [True, {"$ref": "#/gone"}, {"$ref": "#/properties/x"}, {"type": 5, "enum": 1}])
def test_a_broken_schema_still_gets_a_field(web, node):
    assert parameter(web, node).in_words() == "any"


@pytest.fixture
def ask(web, faulty, llm, monkeypatch):
    for name, value in llm.env.items():
        monkeypatch.setenv(name, value)
    server = faulty()
    toolset = server.toolset()
    with toolset:
        yield lambda model="openai/gpt-4o-mini": (web.chat.Question(toolset, model, 60, "Go."), server)


def test_a_silent_model_is_given_up_and_its_late_calls_are_not_sent(ask, llm):
    late = threading.Event()
    llm.steps = [[("echo", {"n": 1})], lambda _: late.wait(60) and [("echo", {"n": 2})]]
    question, server = ask()
    until(lambda: len(llm.requests) == 2, 60)
    question._timeout = 0.01
    assert question.ended.wait(20)
    late.set()
    assert "did not answer within" in question.text and 'echo {"n": 1}: done' in question.text
    until(lambda: len(llm.requests) == 3)
    assert server.calls() == [("echo", {"n": 1})]


def test_a_failure_gives_its_cause(ask, monkeypatch):
    for name in ("OPENAI_BASE_URL", "OPENAI_API_BASE"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}/v1")
    question, _ = ask()
    assert question.ended.wait(60)
    assert "refused" in question.text and "No tool had been called" in question.text


@pytest.mark.parametrize("name", ["granite", "ibm/granite"])
def test_a_local_model_needs_only_its_address(ask, llm, monkeypatch, name):
    monkeypatch.delenv("OPENAI_API_KEY")
    llm.steps = ["Hello."]
    question, _ = ask(f"openai/{name}")
    assert question.ended.wait(60)
    assert (question.text, llm.requests[0]["model"]) == ("Hello.", name)


@pytest.mark.parametrize("status", [200, 404])
def test_an_endpoint_that_answers_with_html_is_reported_as_that(ask, monkeypatch, status):
    class LoginPage(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            self.send_response(status)
            self.send_header("content-type", "text/html")
            self.end_headers()
            self.wfile.write(b"<!DOCTYPE html><title>Sign in</title><p>Welcome")

    with HTTPServer(("127.0.0.1", 0), LoginPage) as site:
        threading.Thread(target=site.serve_forever, args=(0.02,)).start()
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{site.server_port}")
        question, _ = ask("openai/granite")
        question.ended.wait(60)
        site.shutdown()
    assert "answered with an HTML page (Sign in)" in question.text and "Welcome" not in question.text


def test_a_cause_holds_no_key(web, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "hunter2hunter2")
    error = ValueError("401: bad key hunter2hunter2, or sk-ab***yz, for http://ada:pw@localhost/v1")
    assert web.chat.cause_of(error) == "ValueError: 401: bad key ***, or ***, for http://***@localhost/v1"
