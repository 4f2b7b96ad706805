"""The commands and their help. All else is imported only when a command runs, so that help is quick."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..exceptions import MCPConfigError, MCPToolError
from ..version import __version__
from .options import Common

if TYPE_CHECKING:
    from ..settings import Setup
    from .actions import Actions
    from .output import Output
    from .servers import Servers

Command = Callable[..., int | None]
Tool = Annotated[str, typer.Argument(metavar="TOOL", help="The tool's exact name.", show_default=False)]
Pairs = Annotated[
    list[str] | None,
    typer.Argument(metavar="NAME=VALUE", help="Arguments. NAME:=JSON gives an exact value.", show_default=False),
]
Json = Annotated[str | None, typer.Option("--args", metavar="JSON", help="Arguments as an object, or - for stdin.")]
Target = Annotated[
    Path | None,
    typer.Option(
        "--output", "-o", metavar="PATH", readable=False, help="Save the binary content, or else the text, here."
    ),
]
Owner = Annotated[str | None, typer.Option("--from", metavar="NAME", help="Which server of the file to ask.")]
LockFile = Annotated[
    Path | None,
    typer.Argument(metavar="FILE", readable=False, help="Else --lock, the config file's lock, or mcp.lock.json."),
]
Account = Annotated[
    str | None,
    typer.Argument(metavar="SERVER", help="A URL, or a name in the file. Else each of its URLs.", show_default=False),
]

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,  # Help in boxes would take half as long again to show.
    pretty_exceptions_enable=False,  # They could show local variables, and so secrets.
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    epilog="Exit codes: 0 done, 1 the tool's error, 2 bad usage or arguments, 3 the server cannot be reached.",
)


def _with_common(run: Callable[..., None], own: list[inspect.Parameter]) -> Callable[..., None]:
    """Typer reads options from a signature, so the common ones are written into each."""
    context = inspect.Parameter("context", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=typer.Context)
    parameters = [context, *own, *inspect.signature(Common).parameters.values()]
    vars(run)["__signature__"] = inspect.Signature(parameters)
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _take_common(values: dict[str, Any]) -> Common:
    return Common(**{field.name: values.pop(field.name) for field in fields(Common)})


def _command(name: str) -> Callable[[Command], Command]:
    def register(command: Command) -> Command:
        def run(context: typer.Context, **values: Any) -> None:
            from .output import Output

            common = context.obj.then(_take_common(values))
            output = Output(common.as_json)
            try:
                if context.args:  # They are not shown, since they may be the rest of a secret.
                    raise MCPConfigError(f"Too many words for `{name}`. Put quotes around a value that holds spaces.")
                with output.showing_the_wire() if common.verbose else nullcontext():
                    code = command(common, **values)
            except MCPToolError as error:
                code = output.error(error)
            raise typer.Exit(code or 0)

        own = list(inspect.signature(command).parameters.values())[1:]
        app.command(name, help=command.__doc__, context_settings={"allow_extra_args": True})(_with_common(run, own))
        return command

    return register


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"crewai-mcp {__version__}")
        raise typer.Exit


def _root(context: typer.Context, **values: Any) -> None:
    """See what an MCP server offers and call its tools, with no model involved.

    For example: crewai-mcp -s "python server.py" call multiply a=25 b=16
    """
    context.obj = _take_common(values)


_Version = Annotated[bool, typer.Option("--version", is_eager=True, callback=_show_version, help="Show the version.")]
_VERSION = inspect.Parameter("version", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=_Version)
app.callback()(_with_common(_root, [_VERSION]))


def _servers(common: Common) -> "Servers":
    """For a command that a person types, and whose calls therefore need no further approval."""
    from .output import Output
    from .servers import Servers

    return Servers(common, Output(common.as_json), attended=True)


def _connected(
    common: Common, *, tool: str | None = None, owner: str | None = None
) -> AbstractContextManager["Actions"]:
    """With a ``tool`` or an ``owner``, only the server that it needs is started."""
    from .actions import connected

    servers = _servers(common)
    setup = servers.setup_for(tool) if tool is not None else servers.setup(None if owner is None else [owner])
    return connected(servers, setup, tool)


def _for_each_account(common: Common, server: str | None, action: Callable[["Setup", "Output"], bool]) -> int:
    """One failure stops no other. The exit code is that of the first."""
    from ..settings.targets import is_url

    if is_url(server):
        common, server = replace(common, server=server), None
    servers, codes, done = _servers(common), [], []
    names = [server] if server is not None else servers.remotes()
    if names == []:
        raise MCPConfigError("No server of the file has a URL, so none has a sign-in.")
    for picked in [None] if names is None else [[name] for name in names]:
        try:
            setup = servers.setup(picked)
            done.append({"server": setup.servers[0].name, "signed_in": action(setup, servers.output)})
        except MCPToolError as error:
            codes.append(servers.output.error(error, advise=False))
    if common.as_json:
        servers.output.json(done)
    return next(iter(codes), 0)


@_command("list")
def list_tools(common: Common) -> None:
    """List the tools."""
    with _connected(common) as actions:
        actions.list_tools()


@_command("search")
def search(
    common: Common,
    words: Annotated[list[str], typer.Argument(metavar="WORDS", help="What the tool should do.", show_default=False)],
    limit: Annotated[int, typer.Option("--limit", metavar="N", min=1, help="The most tools to show.")] = 5,
) -> None:
    """List the tools that fit the words, best first."""
    with _connected(common) as actions:
        actions.search(" ".join(words), limit)


@_command("args")
def show_arguments(common: Common, tool: Tool) -> None:
    """Show a tool's parameters, without calling it."""
    with _connected(common, tool=tool) as actions:
        actions.show_arguments(tool)


@_command("call")
def call(common: Common, tool: Tool, pairs: Pairs = None, json_text: Json = None, output: Target = None) -> None:
    """Call a tool once. Values are converted by its schema."""
    from .arguments import from_words
    from .output import check_target

    given = from_words(pairs or [], json_text)
    check_target(output)
    with _connected(common, tool=tool) as actions:
        actions.call(tool, given, output)


@_command("resources")
def list_resources(common: Common, owner: Owner = None) -> None:
    """List the resources and resource templates."""
    with _connected(common, owner=owner) as actions:
        actions.list_resources(owner)


@_command("read")
def read(
    common: Common,
    uri: Annotated[str, typer.Argument(metavar="URI", help="The resource's URI.", show_default=False)],
    output: Target = None,
    owner: Owner = None,
) -> None:
    """Read a resource."""
    from .output import check_target

    check_target(output)
    with _connected(common, owner=owner) as actions:
        actions.read(uri, owner, output)


@_command("prompts")
def list_prompts(common: Common, owner: Owner = None) -> None:
    """List the prompts."""
    with _connected(common, owner=owner) as actions:
        actions.list_prompts(owner)


@_command("prompt")
def prompt(
    common: Common,
    name: Annotated[str, typer.Argument(metavar="PROMPT", help="The prompt's exact name.", show_default=False)],
    pairs: Pairs = None,
    json_text: Json = None,
    owner: Owner = None,
) -> None:
    """Fill in a prompt and show its messages."""
    from .arguments import from_words

    given = from_words(pairs or [], json_text)
    with _connected(common, owner=owner) as actions:
        actions.prompt(name, given, owner)


@_command("shell")
def shell(common: Common) -> int:
    """Keep the server alive and take commands, typed or from a pipe."""
    from .shell import Shell

    return Shell(common).run()


@_command("serve")
def serve(
    common: Common,
    port: Annotated[
        int | None, typer.Option("--port", metavar="N", min=0, max=65535, help="Serve over HTTP, and not on stdio.")
    ] = None,
    host: Annotated[str | None, typer.Option("--host", metavar="ADDRESS", help="Listen here. Else 127.0.0.1.")] = None,
    names: Annotated[
        list[str] | None,
        typer.Option("--allow-host", metavar="NAME", help="A name that clients reach it by. Repeatable."),
    ] = None,
    drain: Annotated[
        float | None, typer.Option("--drain", metavar="SECONDS", help="Time for calls at a stop. Else 25.")
    ] = None,
) -> None:
    """Offer the servers to other programs, as one MCP server."""
    from . import serving

    serving.serve(common, port, host, names or [], drain)


@_command("doctor")
def doctor(common: Common) -> int:
    """Start each server, and report how it did and what to fix."""
    from .doctor import examine_all

    return examine_all(_servers(common))


@_command("lock")
def lock(
    common: Common,
    file: LockFile = None,
    check: Annotated[bool, typer.Option("--check", help="Print the differences, and exit with 1 if any.")] = False,
    elicitation: Annotated[bool, typer.Option("--elicitation", help="For a program that has on_elicit.")] = False,
) -> int:
    """Record each server's tools in a lock file."""
    from . import locking

    return locking.lock(_servers(common), file, check=check, elicitation=elicitation)


@_command("login")
def login(common: Common, account: Account = None) -> int:
    """Sign in to a remote server in the browser. Later commands use the saved token."""
    from . import accounts

    return _for_each_account(common, account, accounts.login)


@_command("logout")
def logout(common: Common, account: Account = None) -> int:
    """Delete a remote server's saved tokens."""
    from . import accounts

    return _for_each_account(common, account, accounts.logout)
