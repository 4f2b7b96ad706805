"""Pages, references and PDFs, as a model's calls get them."""

import base64
import json
import random
import re

import pytest

from crewai_mcp_toolbox import MCPToolInputError
from crewai_mcp_toolbox.core.readers import Requester
from crewai_mcp_toolbox.layers import references
from pictures import pdf

KEY = "sk-live-4f9a8b7c6d5e4f3a2b1c"
LONG = "".join(f"row {n}: é😀\r\n" for n in range(1000))


class Model(Requester):
    def __init__(self, view, page_chars=4000, takes_files=False):
        super().__init__()
        self.gateway, self.page_chars, self.offered = view.__gateway__(), page_chars, []
        self.takes_file = lambda block: takes_files

    def offer(self, tools):
        self.offered += [tool.spec.name for tool in tools]

    def __call__(self, tool, /, **arguments):
        return self.gateway.block(self.gateway.call(tool, arguments, for_model=True, requester=self)[1]).text

    def reference(self, text):
        return references_in(self("say", text=text))[0]


def references_in(text):
    return re.findall(r"mcp-result://\w+", text)


def blob(data, mime_type):
    resource = {"uri": "files://a", "mimeType": mime_type, "blob": base64.b64encode(data).decode()}
    return {"type": "resource", "resource": resource}


@pytest.fixture
def server(memory):
    server = memory()
    server.tool(lambda call: call.arguments["text"], name="say")
    server.tool(lambda call: {"content": call.arguments["content"]}, name="give")
    return server


@pytest.fixture
def model(server):
    with server.client(env={"API_KEY": KEY}) as client:
        yield Model(client)


def test_a_model_gets_pages_and_then_the_reader_and_a_program_the_whole(model):
    assert model("say", text="x" * 2000) == "x" * 2000 and not model.offered
    assert "read_mcp_result" not in model.gateway.model_source.catalog().tools
    first = model("say", text=LONG)
    assert model.offered == ["read_mcp_result"]
    later = [model("read_mcp_result", handle=references_in(first)[0], page=n) for n in (2, 3, 4)]
    assert "".join(page.rpartition("\n[Page")[0] for page in [first, *later]) == LONG
    model.page_chars = None
    assert model("say", text=LONG) == LONG


def test_a_reference_inside_json_that_came_as_text_is_replaced_too(server, model):
    schema = {"type": "object", "properties": {"files": {"type": "array"}, "note": {"type": "string"}}}
    server.tool(lambda call: "", name="write", schema=schema)
    reference = model.reference(LONG)
    model("write", files=json.dumps([{"content": reference}]), note=f'["{reference}"]')
    assert server.calls()[-1] == ("write", {"files": [{"content": LONG}], "note": f'["{reference}"]'})


@pytest.mark.parametrize("seed", range(5))
def test_no_match_is_cut_or_missed(model, seed):
    chance, model.page_chars = random.Random(seed), 900
    text = "".join("x" * chance.randrange(260) + "<needle-in-it>" + chance.choice(["", "", "\n"]) for _ in range(200))
    handle = model.reference(text)
    count = int(re.search(r"Page 1 of (\d+)", model("read_mcp_result", handle=handle, find="<needle-in-it>"))[1])
    pages = [model("read_mcp_result", handle=handle, find="<needle-in-it>", page=n + 1) for n in range(count)]
    assert [sum(page.count(part) for page in pages) for part in ("<needle-in-it>", "<", ">")] == [200] * 3


def test_a_reference_at_any_depth_is_the_whole_text_before_validation_and_approval(server):
    asked = []
    server.tool(lambda call: "ok", name="save", schema={"type": "object", "properties": {"rows": {"type": "array"}}})
    with server.client(approve=lambda call: asked.append(call.arguments) or True) as client:
        model = Model(client.searchable())
        reference, rows = model.reference(LONG), list(range(1000))
        model("call_mcp_tool", name="echo", arguments={"files": [{"content": reference}], "note": f"see {reference}"})
        assert asked[-1] == server.calls()[-1][1] == {"files": [{"content": LONG}], "note": f"see {reference}"}
        model("save", rows=model.reference(json.dumps(rows)))
        assert server.calls()[-1] == ("save", {"rows": rows})


def test_a_reference_is_whole_where_the_text_is_cut(server):
    with server.client(config={"max_result_chars": 100}) as client:
        model = Model(client)
        assert len(model("say", text=LONG)) < 400
        model("echo", text=model.reference(LONG))
    assert server.calls()[-1][1] == {"text": LONG}


def test_what_is_nearly_a_reference_or_another_clients_is_refused(server, model):
    reference = model.reference(LONG)
    for given in (reference.removeprefix("mcp-result://"), reference + "\n", reference[:-1]):
        with pytest.raises(MCPToolInputError, match=r"(write exactly|unknown).*Nothing was sent"):
            model("echo", content=given)
    with server.client() as other, pytest.raises(MCPToolInputError, match="unknown"):
        Model(other)("echo", content=reference)
    assert [name for name, _ in server.calls()] == ["say"]


def test_the_store_and_what_one_call_takes_from_it_are_bounded(model, monkeypatch):
    monkeypatch.setattr(references, "MOST_BYTES", 25_000)
    first, second, third = (model.reference("x" * 10_000) for _ in range(3))
    with pytest.raises(MCPToolInputError, match="expired"):
        model("echo", content=first)
    with pytest.raises(MCPToolInputError, match="pass fewer at once"):
        model("echo", parts=[second, third, third])


def test_a_file_goes_on_as_base64(server, model):
    data = bytes(range(256))
    sound = {"type": "audio", "mimeType": "audio/wav", "data": base64.b64encode(data[::-1]).decode()}
    model("echo", files=references_in(model("give", content=[blob(data, "application/zip"), sound])))
    assert list(map(base64.b64decode, server.calls()[-1][1]["files"])) == [data, data[::-1]]


def test_no_reference_carries_a_secret(server, model):
    with pytest.raises(MCPToolInputError, match=r"\[secret:API_KEY\]"):
        model("echo", content=model.reference(LONG + KEY))
    said = model("give", content=[blob(b"\x00" + KEY.encode(), "application/zip")])
    assert "holds a secret" in said and not references_in(said)


def test_a_pdf_is_read_unless_the_model_takes_files(model):
    content = [blob(pdf("Total: 42 EUR", f"Key {KEY}"), "application/octet-stream")]
    assert "Total: 42 EUR\n\nKey [secret:API_KEY]" in model("give", content=content)
    assert "could not be read" in model("give", content=[blob(b"%PDF-1.7 cut short", "application/pdf")])
    assert "no text" in model("give", content=[blob(pdf(""), "application/pdf")])
    model.takes_file = lambda block: True
    assert "Total" in model("give", content=content)  # a secret cannot be masked in the file
    assert "Total" not in model("give", content=[blob(pdf("Total: 42 EUR"), "application/pdf")])


def test_a_search_offers_what_it_finds_and_a_task_its_best(server):
    with server.client() as client:
        model = Model(client.searchable(limit=1))
        model("search_mcp_tools", query="echo it")
        assert model.offered == ["echo"] and model("echo") == "{}"
        best = model.gateway.block(lambda caller: model.gateway.best_tools("Say hello", caller))
        assert [tool.spec.name for tool in best] == ["say"]
