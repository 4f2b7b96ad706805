"""A file's sandbox is honoured or refused, and never passed over."""

import json
import sys
from pathlib import Path

import pytest

from crewai_mcp_toolbox import MCPClient, MCPConfigError, MCPProcessError
from crewai_mcp_toolbox.settings import read_file
from support import SERVERS, WINDOWS, need

VS_CODE, GEMINI = ".vscode/mcp.json", ".gemini/settings.json"
URL = {"command": None, "url": "http://127.0.0.1/mcp"}


def vs_codes(**rules):
    return {"sandboxEnabled": True, "sandbox": rules}


@pytest.fixture
def save(tmp_path, monkeypatch):
    monkeypatch.setenv("USERPROFILE" if WINDOWS else "HOME", str(tmp_path))

    def save(entry, top, place):
        (file := tmp_path / "work" / place).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps({"mcpServers": {"a": {"command": "run", **entry}}, **top}))
        return file

    return save


@pytest.fixture
def grants(save, tmp_path):
    """What the server can read and write, as paths from the home folder, and whether it has a network."""

    def grants(entry, top, place="mcp.json", **options):
        if (sandbox := read_file(save(entry, top, place), options).servers[0].target.sandbox) is None:
            return None
        lists = [" ".join(Path(p).relative_to(tmp_path).as_posix() for p in ps) for ps in (sandbox.read, sandbox.write)]
        return (*lists, sandbox.network)

    return grants


@pytest.mark.parametrize(
    ("place", "entry", "top", "expected"),
    [
        ("mcp.json", {}, {}, None),
        ("mcp.json", {"sandbox": True}, {}, ("", "", False)),
        ("mcp.json", {"sandbox": {}}, {}, ("", "", False)),
        (VS_CODE, {"sandbox": {"read": ["~/a"], "write": ["b"], "network": True}}, {}, ("a", "work/b", True)),
        ("mcp.json", {}, {"sandbox": {"write": ["${workspaceFolder}"]}}, ("", "work", False)),
        ("mcp.json", {"sandbox": False}, {"sandbox": True}, None),
        (VS_CODE, {"sandboxEnabled": True}, {}, ("work", "", False)),
        (
            VS_CODE,
            vs_codes(filesystem={"allowWrite": ["out"], "denyRead": ["~/.ssh/*"]}),
            {},
            ("work", "work/out", False),
        ),
        (VS_CODE, vs_codes(filesystem={"allowWrite": ["~"], "denyWrite": [".git"]}), {}, ("work/.git", ".", False)),
        (VS_CODE, vs_codes(filesystem={"allowWrite": ["out"], "denyWrite": ["."]}), {}, ("work", "", False)),
        (VS_CODE, vs_codes(network={"allowedDomains": ["*"]}), {}, ("work", "", True)),
        (VS_CODE, vs_codes(network={"deniedDomains": ["a.example"]}), {}, ("work", "", False)),
        (VS_CODE, {"sandboxEnabled": True}, {"sandbox": {"filesystem": {"allowWrite": ["."]}}}, ("work", "", False)),
        (VS_CODE, {"sandboxEnabled": False, "sandbox": {"network": {}}}, {}, None),
        (VS_CODE, {}, {"sandbox": {"filesystem": {"denyRead": ["~/.ssh"]}}}, None),
        (GEMINI, {}, {"sandbox": True}, ("", "work", False)),
        (GEMINI, {}, {"tools": {"sandbox": False}}, None),
        (GEMINI, {"sandbox": False}, {"tools": {"sandbox": "runsc"}}, None),
        (
            "copy.json",
            {},
            {"tools": {"sandbox": "docker", "sandboxAllowedPaths": ["~/a"], "sandboxNetworkAccess": True}},
            ("a", "work", True),
        ),
        (".claude/settings.json", {}, {"sandbox": {"enabled": True}}, None),
    ],
)
def test_what_a_file_grants(grants, place, entry, top, expected):
    assert grants(entry, top, place) == expected


@pytest.mark.parametrize(
    ("entry", "top", "words"),
    [
        (vs_codes(network={"allowedDomains": ["a.example"]}), {}, "only some domains"),
        (vs_codes(network={"allowedDomains": ["*"]}), {"sandbox": {"network": {"deniedDomains": ["a"]}}}, "domains"),
        (vs_codes(filesystem={"denyRead": ["**/.env"]}), {}, "denyRead .* gets all of"),
        (vs_codes(), {"sandbox": {"filesystem": {"denyRead": ["~"]}}}, "denyRead .* gets all of"),
        (vs_codes(filesystem={"allowWrite": ["."], "denyWrite": ["*.py"]}), {}, "denyWrite .* gets all of"),
        (vs_codes(filesystem={"denyExec": ["x"]}), {}, "rule 'denyExec' cannot be enforced"),
        ({}, {"tools": {"sandbox": "runsc"}}, "Gemini CLI .* cannot be enforced"),
        ({"sandbox": {"wirte": ["."]}}, {}, "Did you mean 'write'"),
        ({"sandbox": "docker"}, {}, "sandbox must be true"),
        ({"sandbx": True}, {}, "Did you mean 'sandbox'"),
        ({"sandboxenabled": True}, {}, "Did you mean 'sandboxEnabled'"),
        ({}, {"sandbx": True}, "Did you mean 'sandbox'"),
        ({**URL, "sandbox": True}, {}, "not to a url"),
    ],
)
def test_what_cannot_be_enforced_is_refused(grants, entry, top, words):
    with pytest.raises(MCPConfigError, match=words):
        grants(entry, top)


def test_geminis_own_settings_do_not_open_the_home_folder(grants, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    assert grants({}, {"sandbox": True}, f"../{GEMINI}") == ("", "here", False)


def test_a_file_can_narrow_the_sandbox_in_code_but_not_lift_or_widen_it(grants, tmp_path, caplog):
    bound = {"read": [tmp_path / "docs"], "write": [tmp_path / "work"]}
    assert grants({"sandbox": False}, {}, sandbox=bound) == ("docs", "work", False)
    assert grants({"sandbox": {"write": ["out"]}}, {}, sandbox=bound) == ("", "work/out", False)
    assert grants({"sandbox": True}, {}, sandbox=False) == ("", "", False) and not caplog.text
    assert grants({"sandbox": {"write": ["~"], "network": True}}, {}, sandbox=bound) == ("docs", "work", False)
    assert "gets less than its file allows" in caplog.text
    bound["read"] = [tmp_path / "work" / ".git"]
    entry = {"sandbox": {"write": [".", ".git/hooks"]}}
    assert grants(entry, {}, sandbox=bound) == ("work/.git/hooks work/.git", "work", False)


def test_vs_codes_rules_hold_for_a_real_server(save, tmp_path):
    need("bwrap")
    (tmp_path / "work" / "out").mkdir(parents=True)
    (tmp_path / "key").write_text("secret")
    entry = {"command": sys.executable, "args": ["-S", str(SERVERS / "probe.py")]}
    codes = ["Path('out/a').write_text('a')", "Path('b').write_text('b')", "Path('../key').read_text()"]
    confined = vs_codes(filesystem={"allowWrite": ["."], "denyWrite": ["b"]})
    for rules, refused in [({}, [False] * 3), (confined, [False, True, True])]:
        with MCPClient.from_file(save(entry | rules, {}, VS_CODE)) as client:
            assert ["refused" in client.call_tool("evaluate", {"code": code}).text for code in codes] == refused
    with pytest.raises(MCPProcessError, match="denies '/etc', but it needs"):
        MCPClient.from_file(save(entry | vs_codes(filesystem={"denyRead": ["/etc"]}), {}, VS_CODE)).start()
