"""What a model reads of a result, whole or in pages, and which tools it is offered."""

import base64
import json
import re
from dataclasses import replace

import pytest

from crewai_mcp_toolbox.layers.rendering import for_model
from crewai_mcp_toolbox.protocol.payloads import tool_result

ROWS = {"rows": [{"id": 1, "name": "Ada"}, {"id": 2, "name": "Bob"}]}
IMAGE = {"type": "image", "data": "AAAA", "mimeType": "image/png"}


def text(words, **more):
    return {"type": "text", "text": words, **more}


def blob(data, kind):
    return {"type": "resource", "resource": {"uri": "x://a", "mimeType": kind, "blob": base64.b64encode(data).decode()}}


def shown(blocks, structured=None):
    blocks = [text(block) if isinstance(block, str) else block for block in blocks]
    return for_model(tool_result({"content": blocks, "structuredContent": structured})).text


@pytest.mark.parametrize(
    ("words", "structured"),
    [
        ("Found 2 rows.", ROWS),
        ("Found 1 row.", {"rows": [{"id": 1}]}),
        ("2 rows found", {"count": 2, "rows": [2]}),
        ("Done.", {"ok": True}),
        ("Ada and Bob", ROWS),
        ('{"rows": [{"id": 1, "name": "Ada"}]}', ROWS),
        ("The result is 4000", {"result": 400}),
        ("Done.", {"errors": [], "next": None}),
        ("Ada played Bob.", {"winner": "Bob", "loser": "Ada"}),
        ("Ada met Bob. The winner and the loser are known.", {"winner": "Bob", "loser": "Ada"}),
        ("Ada", {"loser": "Ada"}),
        ("3 pages hold errors", {"result": 3}),
        ("Use [] for none", {"result": []}),
        ('{"open": 1}', {"open": True}),
    ],
)
def test_data_that_the_text_lacks_are_added(words, structured):
    assert shown([words], structured) == f"{words}\n{json.dumps(structured)}"


@pytest.mark.parametrize(
    ("texts", "structured"),
    [
        (["400"], {"result": 400}),
        (["400.0"], {"result": 400}),
        (["true"], {"result": True}),
        (["long " * 50], {"markdown": "long " * 50}),
        (["+ -\n"], {"content": "+ -\n"}),
        ([json.dumps(ROWS, indent=2)], ROWS),
        ([json.dumps(ROWS)], {"result": ROWS}),
        (["Here:\n```json\n" + json.dumps({"é": "a\nb"}) + "\n```"], {"é": "a\nb"}),
        ([json.dumps(row) for row in ROWS["rows"]], {"result": ROWS["rows"]}),
        (["a", "7"], {"result": ["a", "7"]}),
    ],
)
def test_nothing_is_added_where_the_text_holds_the_data(texts, structured):
    assert shown(texts, structured) == "\n".join(texts)


def test_data_that_only_repeat_an_image_or_stand_alone():
    assert shown([IMAGE], {"content": [IMAGE]}) == "[image: image/png, 3 bytes]"
    assert shown([], ROWS) == json.dumps(ROWS) and shown([], {"result": None}) == '{"result": null}'


@pytest.mark.parametrize(
    ("block", "expected"),
    [
        (blob("é,1".encode("utf-8-sig"), "text/csv"), "é,1"),
        (blob("é".encode("latin-1"), "text/plain; charset=ISO-8859-1"), "é"),
        (blob(b'{"a": 1}', "application/ld+json"), '{"a": 1}'),
        (blob(b"%PDF", "application/pdf"), "[resource: x://a, application/pdf, 4 bytes]"),
        (blob(b"a", "text/plain; charset=nope"), "[resource: x://a, text/plain; charset=nope, 1 bytes]"),
    ],
)
def test_text_packed_as_a_blob(block, expected):
    assert shown([block]) == expected


def test_what_a_middleware_made_of_the_text_holds():
    def edited(blocks, structured, edit):
        result = tool_result({"content": blocks, "structuredContent": structured})
        return for_model(replace(result, text=edit(result.text))).text

    def hide(words):
        return words.replace("Ada", "***")

    private = text("for the user", annotations={"audience": ["user"]})
    assert edited([text("Ada won"), private], ROWS, hide) == "*** won\n"
    assert "Ada" not in edited([], ROWS, hide)
    assert edited([text("Found 2."), private], ROWS, "<{}>".format) == f"<Found 2.\n{json.dumps(ROWS)}>"


def test_blocks_for_the_user_stay_away():
    private = text('{"pin": 1234}', annotations={"audience": ["user"]})
    assert shown([private, text("both", annotations={"audience": ["user", "assistant"]})], {"pin": 1234}) == "both"
    assert "1234" not in shown([private])


def test_errors_carry_their_data_masked_and_no_result_ends_a_kickoff(faulty, llm):
    hidden = text("for the user", annotations={"audience": ["user"]})
    failed = {
        "isError": True,
        "content": [text("Bad."), hidden],
        "structuredContent": {"why": "quota", "key": "env-secret"},
    }
    halves = '{"jsonrpc":"2.0","id":$ID,"result":{"isError":%s,"content":[{"type":"text","text":"cut \\ud83d"}]}}'
    odd = {"name": "odd", "description": "Half \ud83d", "inputSchema": {"properties": {"a": {"description": "\udc00"}}}}
    server = faulty({"tools": ["result", "raw", odd]})
    llm.steps = [
        [("result", {"result": failed})],
        *([("raw", {"lines": [halves % flag]})] for flag in ("false", "true")),
    ]
    with server.toolset(env={"KEY": "env-secret"}) as tools:
        llm.crew(tools).kickoff()
    error, half, half_error = llm.results()
    assert error.endswith('Bad.\n{"why": "quota", "key": "[secret:KEY]"}') and error.startswith("Error:")
    assert half == "cut \ufffd" and half_error.endswith("cut \ufffd") and len(server.calls()) == 3


def test_tools_for_the_servers_own_interface_are_not_offered(faulty):
    apps = [
        {"name": name, "_meta": {"ui": {"visibility": who}}}
        for name, who in [("app", ["app"]), ("both", ["model", "app"])]
    ]
    server = faulty({"tools": apps})
    with server.toolset() as tools:
        assert [tool.name for tool in tools] == ["both"] and tools.client.search_tools("app") == []
        assert "no tool" in tools.searchable()["call_mcp_tool"].run(name="app").message
        assert tools.client.call_tool("app").text == "{}"


def test_pages_add_up_to_the_whole_in_views_too(faulty):
    whole = "".join(f"line {n}\n" for n in range(300))
    with faulty().toolset(config={"page_chars": 1000}) as tools:
        mine = tools.select("result")
        assert [tool.name for tool in mine] == ["result", "read_mcp_result"] and mine["result"].run(
            result={"content": [text("short")]}
        ) == "short"
        first = mine["result"].run(result={"content": [text(whole)]})
        handle, read = re.search(r'handle="(\w+)"', first)[1], mine["read_mcp_result"].run
        pages = [first, read(handle=handle, page="2", find=None), read(handle=handle, page=3)]
        assert "".join(page.rpartition("\n[Page")[0] for page in pages) == whole
        assert read(handle=handle, find="line 299") == "[page 3] line 299"
        assert read(handle=handle, find=".*") == "No line holds that text."
        assert "at most 3" in read(handle=handle, page=4).message and "unknown" in read(handle="1").message
        assert tools.client.call_tool("result", {"result": {"content": [text(whole)]}}).text == whole
