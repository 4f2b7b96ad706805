"""A host's rules on which tools may run, and which need a person's yes."""

import json
import pickle

import pytest

from crewai_mcp_toolbox import MCPClient, MCPConfigError, MCPToolError, ToolSpec
from crewai_mcp_toolbox.settings import read_file
from crewai_mcp_toolbox.settings.stored import from_data, to_data
from support import ROOT

TOOLS = ["read", "search", "write", "dropTable"]
RUN = {"command": "run"}
LOCAL = {"type": "local", "command": ["run"]}


def tool_spec(name):
    return ToolSpec(name, "db", "", {}, annotations={"readOnlyHint": name in ("read", "search")})


def verdicts(spec):
    """One sign for each of TOOLS: + runs, ? needs a yes, - is denied."""
    return "".join({"allow": "+", "ask": "?", "deny": "-"}[spec.permission(tool_spec(tool))] for tool in TOOLS)


@pytest.fixture
def save(tmp_path):
    def save(content, place="mcp.json"):
        (tmp_path / place).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / place).write_text(content if isinstance(content, str) else json.dumps(content))
        return tmp_path / place

    return save


def common(entry=(), **rules):
    return {"mcpServers": {"db": RUN | dict(entry)}, **rules}


def opencode(**rules):
    return {"mcp": {"db": LOCAL}, **rules}


def zed(default=None, **tools):
    own = {f"mcp:db:{tool}": {"default": given} for tool, given in tools.items()}
    return {"context_servers": {"db": RUN}, "agent": {"tool_permissions": {"default": default, "tools": own}}}


def codex(text):
    return f'[mcp_servers.db]\ncommand = "run"\n{text}'


def kiro(*rules):
    return common(permissions={"rules": [{"capability": "mcp", **rule} for rule in rules]})


@pytest.mark.parametrize(
    ("place", "content", "expected"),
    [
        ("mcp.json", common({"enabledTools": ["read", "search"], "disabledTools": ["read"]}), "-+--"),
        ("mcp.json", common({"tools": []}), "----"),
        ("mcp.json", common({"includeTools": []}), "----"),
        ("mcp.json", common({"enabled_tools": []}), "----"),
        ("mcp.json", common({"disabledTools": ["*"]}), "----"),
        ("mcp.json", common({"includeTools": ["re*"]}), "----"),
        ("mcp.json", common({"disabledTools": ["drop_table", "wr*"]}), "++--"),
        ("mcp.json", common({"enabledTools": ["drop_table"]}), "---+"),
        ("mcp.json", common({"tools": "read, search"}), "++--"),
        ("mcp.json", common({"tools": {"write": False, "dropTable": {"enabled": False}, "read": {}}}), "++--"),
        ("mcp.json", common({"tools": "*", "disabledTools": [], "autoApprove": ["read"]}), "++++"),
        ("mcp.json", common({"tools": [{"name": "read", "description": "a catalog's entry"}]}), "++++"),
        ("mcp.json", common(permissions={"ask": ["mcp__db"], "deny": ["mcp__db__drop_table", "write"]}), "???-"),
        ("mcp.json", common(tools={"confirmationRequired": ["write", "mcp_db_dropTable"]}), "++??"),
        ("mcp.json", opencode(tools={"db": False}), "----"),
        ("mcp.json", opencode(tools={"d*": False}), "----"),
        ("mcp.json", opencode(tools={"write": False, "other_*": False}), "++++"),
        ("mcp.json", opencode(permission="deny"), "----"),
        ("mcp.json", opencode(permission="ask"), "????"),
        ("mcp.json", opencode(permission={"*": "deny", "db_*": "allow", "*te": "ask"}), "++?+"),
        ("mcp.json", opencode(permission={"db_*": {"*": "ask", "some/path": "allow"}, "db_read": "allow"}), "+???"),
        ("mcp.json", opencode(permissions=[{"action": "db_drop_table", "resource": "*", "effect": "ask"}]), "+++?"),
        ("mcp.json", zed("confirm", read="allow", dropTable="deny"), "+??-"),
        ("mcp.json", zed("deny", read="allow"), "+---"),
        ("mcp.json", zed(write="confirm"), "++?+"),
        ("c.toml", codex('default_tools_approval_mode = "prompt"\ntools.read.approval_mode = "approve"'), "+???"),
        ("c.toml", codex('default_tools_approval_mode = "writes"'), "++??"),
        ("c.toml", codex('tools.search.approval_mode = "prompt"'), "+?++"),
        (".kiro/agents/a.json", kiro({"effect": "ask", "exclude": ["db/read"]}, {"effect": "allow"}), "+???"),
        (".kiro/agents/a.json", kiro({"effect": "deny", "match": ["db/drop*"]}), "+++-"),
    ],
)
def test_each_hosts_rules(save, place, content, expected):
    (spec,) = read_file(save(content, place), {}).servers
    assert verdicts(spec) == verdicts(from_data(to_data(spec))) == expected


def test_claude_codes_rules_are_in_the_projects_settings(save):
    save({"permissions": {"ask": ["mcp__db__write"], "allow": ["mcp__db"]}}, ".claude/settings.json")
    save({"permissions": {"deny": ["mcp__db__dropTable", "Read(./.env)"]}}, ".claude/settings.local.json")
    assert verdicts(read_file(save(common(), ".mcp.json"), {}).servers[0]) == "++?-"
    save("{", ".claude/settings.json")
    with pytest.raises(MCPConfigError, match=r"settings\.json: bad JSON"):
        read_file(save(common(), ".mcp.json"), {})


@pytest.mark.parametrize("content", [opencode(permission={"db_*": "Ask"}), zed(write="ask")])
def test_an_unknown_permission_is_not_taken_for_allow(save, content):
    with pytest.raises(MCPConfigError, match="must be one of allow"):
        read_file(save(content), {})


def test_a_tool_that_needs_a_yes_is_withheld_without_approve(memory, save):
    server, asked = memory(), []
    file = save({"mcp": {"db": {"type": "local", **server.entry}}, "permission": {"db_echo": "ask", "db_h*": "deny"}})
    with pickle.loads(pickle.dumps(MCPClient.from_file(file))) as client:
        assert [tool.name for tool in client.list_tools()] == ["fail"]
        with pytest.raises(MCPToolError):
            client.call_tool("echo")
    assert not server.calls("received")
    with MCPClient.from_file(file, exclude=["fail"], approve=lambda call: not asked.append(call.tool.name)) as client:
        assert [tool.name for tool in client.list_tools()] == ["echo"]
        client.call_tool("echo")
    assert asked == ["echo"]


def test_a_rule_that_matches_nothing_is_pointed_out(memory, save, caplog):
    entry = {"type": "local", **memory().entry, "disabledTools": ["fail", "ecko"]}
    rules = {"db_hlod": "deny", "db_hold": "ask", "bd_*": "deny", "bash": "ask", "*": "allow"}
    with MCPClient.from_file(save({"mcp": {"db": entry}, "permission": rules})):
        pass
    assert sorted(message.split()[2 if "rule" in message else 0] for message in caplog.messages) == [
        "'bd_*'",
        "'db_hlod'",
        "'ecko'",
    ]
    assert "Did you mean 'echo'" in caplog.text


def test_what_0_2_0_pickled_keeps_its_restrictions_and_variables():
    clients = pickle.loads((ROOT / "tests" / "stored" / "0.2.0" / "restricted.pickle").read_bytes())
    specs = {key: client.__gateway__().lifecycle.setup.servers[0] for key, client in clients.items()}
    assert verdicts(specs["file"]) == verdicts(specs["filter"]) == "+---"
    assert specs["layered"].target.env_source() == {"SHARED": "1"}
