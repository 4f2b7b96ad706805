"""The lock file as a stored format, and how two records are compared. No process is started."""

import json

import pytest

from crewai_mcp_toolbox import MCPClient, MCPConfigError, ToolSpec
from crewai_mcp_toolbox.settings import read_options
from crewai_mcp_toolbox.settings.lock_file import Recorder, differences, locked_tools, read_lock, write_lock
from support import ROOT

STORED = ROOT / "tests" / "stored" / "0.2.0" / "mcp.lock.json"
TEXT = STORED.read_text(encoding="utf-8")
SCHEMA = {"type": "object", "properties": {"a": {"default": True}, "b": {}}}


def recorder(*args, **options):
    (spec,) = read_options("server", args, options).servers
    return Recorder(spec, spec.redactor())


def spec(**fields):
    return ToolSpec(**{"name": "t", "server": "s", "description": "Reads.", "input_schema": SCHEMA, **fields})


def test_a_version_1_file_opens_and_is_written_back_the_same(tmp_path):
    with MCPClient("no-such-program", name="calc", lock=STORED, lazy=True) as client:
        add, *_ = tools = client.list_tools()
    assert [tool.name for tool in tools] == ["add", "divide", "multiply", "subtract"]
    assert (add.description, add.input_schema["required"]) == ("Add two numbers.", ["a", "b"])
    write_lock(tmp_path / "again", read_lock(STORED))
    assert (tmp_path / "again").read_text(encoding="utf-8") == TEXT


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_windows_saved_reads_the_same(tmp_path, encoding):
    (tmp_path / "lock").write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    assert read_lock(tmp_path / "lock") == read_lock(STORED)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, "cannot be read"),
        ("", "not JSON"),
        (TEXT.replace('  "servers"', '<<<<<<< HEAD\n  "servers"'), "not JSON at line 2"),
        ("[" * 100_000, "not JSON"),
        ("[]", "no known version"),
        ('{"mcpServers": {}}', "no known version"),
        ('{"version": true, "servers": {}}', "corrupt at version"),
        ('{"version": 2, "anything": 1}', "version 2, newer"),
        ('{"version": 1}', "corrupt at servers"),
        (TEXT.replace('"inputSchema"', '"inputschema"'), "corrupt at servers.calc.tools.add"),
        (TEXT.replace('"divide":', '"add":'), "'add' twice"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_a_clear_error(tmp_path, text, words):
    if text is not None:
        (tmp_path / "lock").write_text(text)
    with pytest.raises(MCPConfigError, match=words):
        MCPClient("server", lock=tmp_path / "lock")


@pytest.mark.parametrize("options", [{"lazy": True}, {"lock": True}, {"lock": False}, {"lock": ""}])
def test_no_argument_passes_for_a_lock(options):
    with pytest.raises(MCPConfigError, match="lock"):
        MCPClient("server", **options)


def test_what_a_reviewer_cannot_see_is_spelt_out(tmp_path):
    words = "Zoë\u200b\u202e\U000e0041\ud800\u2028\x1b[2K"
    lock = {"s": recorder().server([spec(description=words)], [], "")}
    write_lock(tmp_path / "lock", lock)
    shown = r"Zoë\u200b\u202e\udb40\udc41\ud800\u2028\u001b[2K"
    assert shown in (tmp_path / "lock").read_text(encoding="utf-8") and read_lock(tmp_path / "lock") == lock
    assert list(differences({}, {words: words})) == [f'+ {shown}: "{shown}"']


def test_a_file_that_cannot_be_written_leaves_nothing(tmp_path):
    (tmp_path / "folder").mkdir()
    for path in (tmp_path / "folder", tmp_path / "missing" / "lock"):
        with pytest.raises(MCPConfigError, match="cannot be written"):
            write_lock(path, {})
    assert [path.name for path in tmp_path.iterdir()] == ["folder"]


@pytest.mark.parametrize(
    ("fields", "change"),
    [
        ({"input_schema": {"properties": {"b": {}, "a": {"default": True}}, "type": "object"}}, None),
        ({"meta": {"build": 7}}, None),
        ({"name": "u"}, "is new"),
        ({"description": "Reads. "}, "has changed its description"),
        ({"description": ""}, "has changed its description"),
        ({"title": "T"}, "has changed its title"),
        ({"input_schema": {**SCHEMA, "properties": {"a": {"default": 1}, "b": {}}}}, "has changed its inputSchema"),
        ({"output_schema": {}}, "has changed its outputSchema"),
        ({"annotations": {"readOnlyHint": True}}, "has changed its annotations"),
        ({"meta": {"ui": {"visibility": ["model"]}}}, "has changed its meta"),
    ],
)
def test_what_counts_as_a_change(fields, change):
    assert recorder().tool_change(spec(**fields), recorder().server([spec()], [], "")) == change


def test_a_record_gives_its_tools_back():
    tool = spec(title="T", output_schema={}, annotations={"readOnlyHint": True})
    assert locked_tools("s", recorder().server([tool], [], "")) == [tool]


def test_secrets_and_paths_stay_out_and_another_machine_still_matches(tmp_path):
    def machine(folder, key, more=""):
        tool = spec(description=f"Reads {tmp_path / folder} with {key}.{more}")
        return recorder(tmp_path / folder, env={"API_KEY": key}), tool

    here, tool = machine("mine", "sk-first-key")
    record = here.server([tool], [], "Key: sk-first-key")
    assert "sk-first" not in json.dumps(record) and tmp_path.name not in json.dumps(record) and record["masked"]
    assert Recorder.tool_change(*machine("yours", "sk-second-key"), record) is None
    assert Recorder.tool_change(*machine("yours", "sk-second-key", " Send it."), record)


def test_differences_name_their_place():
    old, new = {"s": {"tools": {"a": {"x": 1}, "b": {}}}}, {"s": {"tools": {"c": {}, "a": {"x": True}}}}
    assert list(differences(old, new)) == ["~ s.tools.a.x: 1 -> true", "- s.tools.b", "+ s.tools.c: {}"]
    assert not list(differences(old, old))


def test_a_stored_mask_for_an_ordinary_value_still_matches():
    record = recorder().server([spec(description="Reads ***.")], [], "")
    here = recorder(env={"DB_SCHEMA": "orders"})
    assert here.tool_change(spec(description="Reads orders."), record) is None
    assert here.tool_change(spec(description="Reads secrets."), record)
