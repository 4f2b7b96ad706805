"""select, tailor and pins."""

import asyncio
import copy
import gc
import json
import os
import pickle
import subprocess
from contextvars import ContextVar
from types import SimpleNamespace

import pytest

from crewai_mcp_toolbox import (
    MCPClient,
    MCPConfigError,
    MCPToolInputError,
    MCPToolNotFoundError,
    MCPToolSet,
    MCPView,
    ToolSpec,
)
from crewai_mcp_toolbox.core.catalog import Catalog, ServerInfo, Tool
from crewai_mcp_toolbox.helpers.redaction import Redactor
from crewai_mcp_toolbox.layers.views import Selected, Tailored
from crewai_mcp_toolbox.schema import Schema, without_arguments
from crewai_mcp_toolbox.settings.views import read_selection, read_tailor
from support import FIRST_DOWNLOAD, need, run_python, until

TEXT = {"type": "string"}
SAFE = {"readOnlyHint": True}
IN_REPO = {"type": "object", "properties": {"repo": TEXT, "n": {"type": "integer"}}, "required": ["repo"]}
LOG = {"name": "log", "description": "Commits.", "inputSchema": IN_REPO, "annotations": SAFE}
GIT = {"tools": [LOG, {"name": "reset", "inputSchema": IN_REPO}, "version", "crash", "sleep", "relist"]}
FILES = {"tools": [{"name": "readFile", "annotations": SAFE}, "deleteFile"]}
PINNED = {"*": {"pin": {"repo": "/src/app"}}}


def names(view):
    return [tool.name for tool in view.list_tools()]


PREFIXED = SimpleNamespace(spec=SimpleNamespace(prefix="git_"), redact=Redactor())


class Fixed:
    """A source with no server."""

    def __init__(self, **schemas):
        self.offer(**schemas)

    def offer(self, **schemas):
        tools = [Tool(ToolSpec(name, "git", "", schema), PREFIXED) for name, schema in schemas.items()]
        self._catalog = Catalog({tool.spec.name: tool for tool in tools}, {"git": ServerInfo(True)})

    def catalog(self):
        return self._catalog

    def call(self, request):
        pytest.fail("Only the catalog is under test.")


@pytest.mark.parametrize(
    ("patterns", "exclude", "kept"),
    [((), (), "log reset"), (("log",), (), "log"), (("git_*",), ["*_reset"], "log"), ((), "log", "reset")],
)
def test_patterns_match_with_or_without_the_prefix(patterns, exclude, kept):
    view = Selected(Fixed(log={}, reset={}), read_selection(patterns, exclude, None, False, None, ()))
    assert [tool.listed.name for tool in view.catalog().tools.values()] == kept.split()


def test_a_tool_whose_pin_no_longer_fits_is_withheld_and_not_shown_unpinned():
    source = Fixed(log=IN_REPO)
    view = Tailored(source, lambda: read_tailor(PINNED))
    assert list(view.catalog().tools) == ["git_log"]
    source.offer(log={"properties": {"path": TEXT}})
    assert not view.catalog().tools and "fits no tool" in view.catalog().problems[0]


def test_a_new_name_stays_with_its_holder():
    source = Fixed(log={})
    view = Tailored(source, lambda: read_tailor({"log": {"name": "git_history"}}))
    view.catalog()
    source.offer(history={}, log={})
    assert view.catalog().tools["git_history"].listed.name == "log"


@pytest.mark.parametrize(
    "raw",
    [
        IN_REPO,
        {"$ref": "#/$defs/Args", "$defs": {"Args": IN_REPO}},
        {"allOf": [IN_REPO, {"required": ["repo"]}]},
        {"oneOf": [IN_REPO, {**IN_REPO, "required": ["repo", "n"]}]},
        {**IN_REPO, "dependentRequired": {"n": ["repo"]}},
        {
            "properties": {"repo": {"$ref": "#/$defs/R"}, "n": {"$ref": "#/$defs/N"}},
            "$defs": {"R": {"title": "repo"}, "N": {}},
        },
    ],
)
def test_a_pinned_argument_leaves_no_trace_in_the_schema(raw):
    shown = without_arguments(Schema(raw), ["repo"])
    assert "repo" not in json.dumps(shown) and "n" in shown["properties"]
    assert not Schema(shown).problems and not Schema(shown).errors({"n": 1})


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tailor": {"a": {"nmae": "b"}}}, "Did you mean 'name'"),
        ({"tailor": {"a": "b"}}, "must map"),
        ({"tailor": {"a": {"timeout": 0}}}, "positive"),
        ({"tailor": {"a": {"pin": {"x": object()}}}}, "cannot be sent"),
        ({"middleware": print}, "list of functions"),
        ({"read_only": "yes"}, "true or false"),
        ({"exclude": 5}, "list of tool names"),
    ],
)
def test_bad_arguments_say_why_before_anything_starts(options, words):
    with pytest.raises(MCPConfigError, match=words):
        MCPClient("no-such-program").select(**options)


@pytest.fixture
def both(faulty):
    git, files = faulty(GIT), faulty(FILES)
    with MCPToolSet(servers={"git": git.entry, "files": files.entry}) as tools:
        yield tools, git, files


def test_a_view_reaches_nothing_that_it_leaves_out(both):
    tools, git, files = both
    reader = tools.select(server="files", read_only=True)
    view = reader.client
    assert isinstance(view, MCPView) and not hasattr(view, "restart") and names(view) == ["files_readFile"]
    errors = [
        view.submit("git_reset").exception(),
        *view.call_many([("files_deleteFile", {})]),
        view.select("*").submit("git_log").exception(),
        view.searchable().submit("call_mcp_tool", {"name": "git_reset"}).exception(),
        tools.client.searchable().select(exclude="*reset").submit("call_mcp_tool", {"name": "git_reset"}).exception(),
    ]
    assert all(isinstance(error, MCPToolNotFoundError) for error in errors)
    assert "git_version" not in str(errors[:4]) and view.search_tools("reset") == []
    assert git.calls() == files.calls() == []
    with pytest.raises(MCPConfigError, match="no server 'file'"):
        tools.select(server="file")


def test_selected_tools_are_new_objects_and_take_crewais_spelling(both):
    tools, _, _ = both
    tools.remove(tools["git_reset"])
    chosen = tools.select("git_*", "files_read_file", "files_*", exclude=["*delete_*"])
    assert "git_reset" not in chosen and "files_deleteFile" not in chosen
    chosen["files_read_file"].max_usage_count = 1
    assert chosen["files_read_file"].run() == "{}" and "limit" in chosen["files_read_file"].run().message
    assert tools["files_read_file"].current_usage_count == 0


def test_pins_names_descriptions_and_timeouts(both):
    tools, git, _ = both
    tailor = {**PINNED, "git_log": {"name": "history", "description": "Recent."}, "sleep": {"timeout": 0.2}}
    mine = tools.select("git_*", tailor=tailor)
    history = mine["history"]
    assert (history.description, list(history.args_schema.model_fields)) == ("Recent.", ["n"])
    assert json.loads(history.run(n="2")) == {"n": 2, "repo": "/src/app"} and mine["git_version"].run() == "{}"
    assert "pinned" in history.run(repo="/etc").message and "timeout (0.2 s)" in mine["git_sleep"].run().message
    with pytest.raises(MCPToolNotFoundError, match="called 'history'"):
        mine.client.call_tool("git_log")
    nested = mine.client.select("history", tailor={"history": {"pin": {"n": 1}}})
    nested.submit("history").result()
    os.kill(git.launches()[0], 9)
    for each in (nested, copy.deepcopy(nested)):
        assert json.loads(each.call_tool("history").text) == {"n": 1, "repo": "/src/app"}
    with pytest.raises(MCPConfigError, match="pinned already"):
        mine.select(tailor={"history": {"pin": {"repo": "/etc"}}})
    with pytest.raises(MCPConfigError, match=r"'rpeo'.*fits no tool.*'repo'"):
        tools.select(tailor={"git_*": {"pin": {"rpeo": "."}}})
    with pytest.raises(MCPConfigError, match="one name"):
        tools.select(tailor={"git_*": {"name": "same"}})
    assert "/etc" not in str(git.calls())


def test_a_pin_is_asked_in_each_callers_context_and_never_quoted(faulty):
    repo = ContextVar("repo")

    async def later():
        return repo.get()

    async def one(view, name):
        repo.set(name)
        return [
            json.loads(result.text)["repo"]
            for result in [await view.acall_tool("log"), *await view.acall_many([("log", {})])]
        ]

    async def many(view):
        return await asyncio.gather(one(view, "a"), one(view, "b"))

    with faulty(GIT).client() as client:
        for pin in (repo.get, later):
            view = client.select(tailor={"log": {"pin": {"repo": pin}}})
            assert asyncio.run(many(view)) == [["a", "a"], ["b", "b"]]
            with pytest.raises(MCPToolInputError, match="LookupError"):
                view.call_tool("log")
        error = client.select(tailor={"log": {"pin": {"n": "pinned-secret"}}}).submit("log", {"repo": "r"}).exception()
    assert isinstance(error, MCPToolInputError) and "pinned-secret" not in str(error)


def test_tailor_in_the_constructor_and_in_an_entry(faulty):
    a, b = faulty(GIT), faulty(GIT)
    entries = {"a": a.entry, "b": {**b.entry, "tailor": {"log": {"pin": {"repo": "/b"}}}}}
    with MCPClient(servers=entries, tailor=PINNED) as client:
        assert [json.loads(client.call_tool(name).text)["repo"] for name in ("a_log", "b_log")] == ["/src/app", "/b"]
    with pytest.raises(MCPConfigError, match="fits no tool"):
        a.client(tailor={"version": {"pin": {"repo": "."}}}).start()
    assert a.survivors() == []


def test_a_tool_that_comes_back_destructive_leaves_a_read_only_view(faulty):
    server = faulty(GIT, {"tools": [{**LOG, "annotations": {}}], "gate": True})
    with server.client() as client:
        view = client.select(read_only=True)
        client.call_many([("crash", {})])
        waiting = view.submit("log", {"repo": "."})
        until(lambda: len(server.launches()) == 2)
        server.open_gate()
        assert isinstance(waiting.exception(), MCPToolNotFoundError) and names(view) == []
    assert server.calls() == [("crash", {})]


def test_a_pickled_view_keeps_its_limits_and_shares_the_unpickled_servers(faulty):
    server = faulty(GIT)
    toolset = server.toolset()
    with toolset as tools:
        mine = tools.select("log", tailor=PINNED)
        copied, view, client = (pickle.loads(pickle.dumps(each)) for each in (mine, mine.client, tools.client))
    with client:
        assert "/src/app" in copied["log"].run() and names(view) == ["log"] and copied["log"].spec.annotations == SAFE
    assert len(server.launches()) == 2


def test_an_error_from_below_a_view_names_only_what_the_view_shows(faulty):
    closed = {**LOG, "inputSchema": {**IN_REPO, "additionalProperties": False}}

    def withdraw(call, proceed):
        if call.arguments.get("n") == 1:
            client.call_tool("relist", {"tools": ["log_secrets"]})
            client.list_tools()
        return proceed(call)

    with faulty({"tools": [closed, "relist"]}).client(middleware=[withdraw]) as client:
        view = client.select("log", tailor={"log": {"name": "history", "pin": {"repo": "/a"}}})
        invalid, gone = (view.call_many([("history", each)])[0] for each in ({"rep": "/b"}, {"n": 1}))
    assert "'history'" in str(invalid) and "rep:" in str(invalid) and "repo" not in str(invalid)
    assert isinstance(gone, MCPToolNotFoundError) and "secrets" not in str(gone)


def test_a_renamed_tool_does_not_escape_an_outer_views_patterns():
    renamed = Tailored(Fixed(log=IN_REPO, reset=IN_REPO), lambda: read_tailor({"reset": {"name": "undo"}}))
    without = Selected(renamed, read_selection((), ["*_reset"], None, False, None, ()))
    pinned = Tailored(renamed, lambda: read_tailor({"git_*": {"pin": {"repo": "/a"}}}))
    assert list(without.catalog().tools) == ["git_log"] and pinned.catalog().tools["undo"].pinned == {"repo"}


CHECKPOINTED = """if True:
    import json, sys
    from crewai import Agent, Crew, Task
    from crewai.state.checkpoint_config import CheckpointConfig
    from crewai.state.runtime import RuntimeState
    from crewai_mcp_toolbox import MCPToolSet
    entry, place = json.loads(sys.argv[1]), sys.argv[2]
    tailor = {"log": {"pin": {"repo": "/pinned-value"}}}
    with MCPToolSet(**entry) as tools:
        mine = [*tools.select("log", tailor=tailor), *tools.select("version")]
        agent = Agent(role="r", goal="g", backstory="b", llm="gpt-4o-mini", tools=mine)
        crew = Crew(agents=[agent], tasks=[Task(description="d", expected_output="e", agent=agent)])
        saved = RuntimeState(root=[crew]).checkpoint(place)
    with MCPToolSet(**entry) as tools:
        log, version = Crew.from_checkpoint(CheckpointConfig(restore_from=saved)).agents[0].tools
        tools.select("log", tailor={"log": {"pin": {"repo": "/another"}}})
        before = log.run(repo="/etc").message
        tools.select("log", tailor=tailor)
        print(json.dumps([version.run(), before, log.run(), "pinned-value" in open(saved).read()]))
"""


@pytest.mark.slow
def test_a_checkpoint_holds_no_pin_and_its_tools_reattach_only_to_their_view(faulty, tmp_path):
    env = {**os.environ, "OPENAI_API_KEY": "unused"}
    done = run_python("-c", CHECKPOINTED, json.dumps(faulty(GIT).entry), tmp_path / "saved", env=env)
    version, before, after, leaked = json.loads(done.stdout.splitlines()[-1])
    assert (version, after, leaked) == ("{}", '{"repo": "/pinned-value"}', False) and "select() again" in before


def test_a_view_whose_middleware_is_its_owners_method_is_collected(faulty):
    class Owner:
        def __init__(self):
            self.tools = server.toolset().tools.select(middleware=[self.audit])

        def audit(self, call, proceed):
            return proceed(call)

    server = faulty()
    assert Owner().tools["echo"].run() == "{}"
    until(lambda: gc.collect() >= 0 and not server.survivors())


@pytest.mark.timeout(600)
@pytest.mark.slow
def test_two_agents_with_views_of_the_real_filesystem_and_git_servers(llm, tmp_path):
    from crewai import Agent, Crew, Task

    from crewai_mcp_toolbox.adapters import langchain, llamaindex

    mine, other = tmp_path / "mine", tmp_path / "other"
    for repo in (mine, other):
        subprocess.run([need("git"), "init", "-q", repo], check=True)
        (repo / f"{repo.name}.txt").write_text(f"text of {repo.name}")
    servers = {"files": {"directory_path": tmp_path}, "git": {"command": need("uvx"), "args": ["mcp-server-git"]}}
    need("npx")
    read = ("files_read_text_file", {"path": str(mine / "mine.txt")})
    write = ("files_write_file", {"path": str(mine / "new.txt"), "content": "x"})
    elsewhere = ("git_git_status", {"repo_path": str(other)})
    llm.steps = [[read], [write], [elsewhere], "read", [("git_git_status", {})], [elsewhere], [read], "told"]
    with MCPToolSet(servers=servers, config=FIRST_DOWNLOAD) as tools:
        history = tools.select("git_*", exclude=["*_reset"], tailor={"git_*": {"pin": {"repo_path": mine}}})
        views = [tools.select(server="files", read_only=True), history]
        agents = [
            Agent(role=str(n), goal="g", backstory="b", tools=each, llm=llm.crewai()) for n, each in enumerate(views)
        ]
        Crew(agents=agents, tasks=[Task(description="Go.", expected_output="Text.", agent=a) for a in agents]).kickoff()
        chained = {tool.name: tool for tool in langchain.MCPToolAdapter(history.client).list_tools()}
        indexed = {tool.metadata.name: tool for tool in llamaindex.MCPToolAdapter(history.client).list_tools()}
        assert chained.keys() == indexed.keys() == {tool.name for tool in history} | {"read_mcp_result"}
        assert "mine.txt" in chained["git_git_status"].invoke({}) and "mine.txt" in indexed["git_git_status"]().content
        assert "pinned" in chained["git_git_status"].invoke(elsewhere[1])
        assert indexed["git_git_status"](**elsewhere[1]).is_error
    reader, historian = str(llm.results(llm.requests[3])), str(llm.results(llm.requests[7]))
    assert "text of mine" in reader and "other.txt" not in reader and not (mine / "new.txt").exists()
    assert "mine.txt" in historian and "other.txt" not in historian and "text of mine" not in historian
    assert "git_" not in json.dumps(llm.requests[0]["tools"]) and "repo_path" not in json.dumps(
        llm.requests[4]["tools"]
    )
