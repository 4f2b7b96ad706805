"""``crewai-mcp doctor``: starts each server on its own, so that one failure hides no other."""

import json
import re
from dataclasses import dataclass, field, replace
from pathlib import PureWindowsPath

from ..exceptions import (
    STDERR_HEADING,
    MCPConfigError,
    MCPConnectionError,
    MCPProcessError,
    MCPTimeoutError,
    MCPToolError,
)
from ..helpers.redaction import safe_url
from ..process import find_program
from ..process.packages import package_of
from ..schema import Schema
from ..settings import Program, ServerSpec, Setup
from ..settings.sandbox import Sandbox
from ..values.results import ToolSpec
from .output import BAD_USAGE, UNREACHABLE, Output, advice, count, message_of
from .servers import Servers

_MOST_WARNINGS = 20
_BYTES_PER_TOKEN = 4
_UNPINNED = "has no exact version, so any start may run new code. Name one, as in PACKAGE@1.2.3."
_LOCAL = r"(\.|/|~|file:|[A-Za-z]:[\\/]).*|.*\.(whl|tgz|tar\.gz|zip)"
_FIXED = {  # The ways to name a package that give the same code at each start.
    "npx": re.compile(rf"{_LOCAL}|.+@[v=]?\d+\.\d+\.\d+([-+][\w.+-]+)?|.+#.+"),
    "uvx": re.compile(rf"{_LOCAL}|[^,]+(==|@) *v?\d[\w.!+-]*|.*git\+\w+://[^/]+/.+@.+"),
}


@dataclass
class Report:
    name: str
    ok: bool = False
    program: str | None = None
    url: str | None = None
    server_name: str | None = None
    server_version: str | None = None
    confined: bool = False
    sandbox: Sandbox | None = None
    unpinned_package: str | None = None
    transport: str | None = None
    startup_time: float | None = None
    protocol_version: str | None = None
    tools: int | None = None
    tokens: int | None = None
    probe_time: float | None = None
    junk_lines: int = 0
    schema_warnings: list[str] = field(default_factory=list)
    name_clashes: list[str] = field(default_factory=list)
    error: str | None = None
    stderr: str = ""
    remedy: str | None = None


def examine_all(servers: Servers) -> int:
    setup, output = servers.setup(), servers.output
    reports: list[Report] = []
    owners: dict[str, list[Report]] = {}
    for spec in setup.servers:  # They take turns, so that each one's times are its own.
        with output.waiting(f"Starting {spec.name}"):
            report, tools = _examine(servers, setup, spec)
        if not output.as_json:
            if reports:
                output.line()
            _show(report, output)
        reports.append(report)
        for tool in tools:
            owners.setdefault(tool.name, []).append(report)
    clashes = {name: rivals for name, rivals in owners.items() if len(rivals) > 1}
    for name, rivals in clashes.items():
        for report in rivals:
            report.name_clashes.append(name)
    if output.as_json:
        output.json(reports)
    elif clashes:
        output.line("\nName clashes, which keep these servers from starting together", "bold red")
        rows = [(name, ", ".join(report.name for report in rivals)) for name, rivals in clashes.items()]
        output.table((), [*rows, ("Remedy", "Give each server its own prefix, or exclude one of the tools.")])
    return UNREACHABLE if not all(report.ok for report in reports) else BAD_USAGE if clashes else 0


def _examine(servers: Servers, setup: Setup, spec: ServerSpec) -> tuple[Report, list[ToolSpec]]:
    report, target, tools = Report(spec.name), spec.target, []
    if isinstance(target, Program):
        report.program = find_program(target)
        report.confined, report.sandbox = target.sandbox is not None, target.sandbox
        report.unpinned_package = _unpinned(target)
    else:
        report.url = safe_url(target.url)
    alone = replace(setup, servers=(replace(spec, required=True, replicas=1),))
    client = servers.client(alone)
    try:
        with servers.started(alone, client) as tailored:
            tools, status = tailored.list_tools(), client.status()[0]
            report.tools, report.tokens, report.startup_time = len(tools), _tokens(tools), status.startup_time
            report.transport, report.protocol_version = status.transport, status.protocol_version
            report.server_name, report.server_version = status.server_name, status.server_version
            report.schema_warnings = [
                f"{tool.name}: {problem}" for tool in tools for problem in Schema(tool.input_schema).problems
            ]
            gateway = client.__gateway__()
            report.probe_time = gateway.block(gateway.on_worker(lambda run: run.fleet.probe(spec.name)))
            report.ok = True
    except MCPToolError as error:
        report.error = message_of(error).partition(STDERR_HEADING)[0]
        report.stderr = getattr(error, "stderr_tail", "") or client.status()[0].stderr_tail
        report.remedy = _remedy(error, spec, report)
    report.junk_lines = client.status()[0].junk_lines
    if report.ok and report.junk_lines:
        report.remedy = "The junk is skipped, but other clients may fail on it. Have the server log to stderr."
    return report, tools


def _unpinned(program: Program) -> str | None:
    """The package of npx or uvx, unless it has an exact version. Files for Windows often begin with ``cmd /c``."""
    words = [program.executable, *program.args]
    if PureWindowsPath(words[0]).stem.lower() == "cmd" and len(words) > 2 and words[1].lower() == "/c":
        words = words[2:]
    launcher = PureWindowsPath(words[0]).stem.lower()
    package = package_of(replace(program, executable=launcher, args=tuple(words[1:])))
    if package is None or _FIXED["npx" if launcher == "npx" else "uvx"].fullmatch(package):
        return None
    return re.sub(r"(?<=://)[^/]*@|\?.*", "", package)  # A URL may hold a token.


def _confinement(sandbox: Sandbox | None) -> str:
    if sandbox is None:
        return "not confined; it runs with your own rights"
    folders = [f"reads {path}" for path in sandbox.read] + [f"writes {path}" for path in sandbox.write]
    return "\n".join([f"confined, {'with' if sandbox.network else 'without'} the network", *folders])


def _tokens(tools: list[ToolSpec]) -> int:
    """Roughly what their definitions add to each request to a model."""
    sent = [{"name": tool.name, "description": tool.description, "parameters": tool.input_schema} for tool in tools]
    text = json.dumps(sent, ensure_ascii=False, separators=(",", ":"))
    return len(text.encode(errors="replace")) // _BYTES_PER_TOKEN


def _remedy(error: MCPToolError, spec: ServerSpec, report: Report) -> str:
    if remedy := advice(error):
        return remedy
    if isinstance(error, MCPConfigError):
        return "Correct its entry in the config file."
    if report.tools is not None:
        return "It started, then did not answer a health check. Look in its log for a crash or a blocked event loop."
    if not isinstance(spec.target, Program):
        if isinstance(error, MCPConnectionError) and error.status_code == 403:
            return 'Give valid credentials, as in --header "Authorization: Bearer TOKEN".'
        return "Check that the server is running, and that the URL has its path, often /mcp or /sse."
    if report.program is None:
        return f"Install {spec.target.executable}, add its directory to PATH, or give its full path."
    if isinstance(error, MCPTimeoutError):
        return "Check that the command serves MCP on stdio. For a first download, raise --startup-timeout."
    if isinstance(error, MCPProcessError) and error.stderr_tail:
        return "Fix what its stderr reports. It does not inherit your API keys: pass those it needs with --env."
    return "Run the command by hand. It should wait for input, and not exit."


def _show(report: Report, output: Output) -> None:
    warnings = report.schema_warnings[:_MOST_WARNINGS]
    if more := len(report.schema_warnings) - len(warnings):
        warnings.append(f"and {more} more; --json lists them all")
    started = report.tools is not None
    junk = count(report.junk_lines, "line") if report.junk_lines else "none" if started and report.program else None
    rows = {
        "URL" if report.url else "Program": report.url or report.program or "not found",
        "Server": " ".join(filter(None, [report.server_name, report.server_version])),
        "Package": report.unpinned_package and f"{report.unpinned_package} {_UNPINNED}",
        "Sandbox": None if report.url else _confinement(report.sandbox),
        "Start-up": None if report.startup_time is None else f"{report.startup_time:.2f} s",
        "Protocol": report.protocol_version and f"{report.protocol_version} over {report.transport}",
        "Tools": str(report.tools) if started else None,
        "Size": f"about {float(f'{report.tokens:.2g}'):,.0f} tokens" if report.tokens else None,
        "Probe": None if report.probe_time is None else f"{report.probe_time * 1000:.1f} ms",
        "Junk on stdout": junk,
        "Schema warnings": "\n".join(warnings) or ("none" if started else None),
        "Error": report.error,
        "Stderr": report.stderr,
        "Remedy": report.remedy,
    }
    if not report.ok:
        output.line(f"{report.name}: FAILED", "bold red")
    elif report.junk_lines or warnings or report.unpinned_package:
        output.line(f"{report.name}: OK, with warnings", "bold yellow")
    else:
        output.line(f"{report.name}: OK", "bold green")
    output.table((), [(label, value) for label, value in rows.items() if value])
