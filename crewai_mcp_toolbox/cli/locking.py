"""``crewai-mcp lock``: writes the lock file, or says how the servers differ from it."""

from dataclasses import replace
from pathlib import Path

from ..exceptions import MCPConfigError
from ..settings.lock_file import DEFAULT_NAME, Lock, differences, read_lock, write_lock
from .output import count
from .servers import Servers


def lock(servers: Servers, file: Path | None, *, check: bool, elicitation: bool) -> int:
    """With ``--only``, the other servers' records are neither checked nor changed."""
    output, path = servers.output, Path(file or servers.lock or DEFAULT_NAME)
    servers.lock = None  # The servers are recorded as they are now, with nothing withheld.
    before = read_lock(path) if check else _to_replace(path, whole=not servers.only)
    now = {**(before if servers.only else {}), **_record(servers, elicitation)}
    changes = list(differences(before, now)) if before or check else []
    if not check:
        write_lock(path, now)
    if output.as_json:
        output.json({"file": str(path), "differences": changes})
    else:
        for change in changes:
            output.result(change)
    if not check:
        tools = count(sum(len(server["tools"]) for server in now.values()), "tool")
        output.note(f"Wrote {tools} of {count(len(now), 'server')} to {path}. Review it, then commit it.", "")
    elif changes:
        output.note(f"The servers differ from {path}. If they are right, run `crewai-mcp lock` again.", "yellow")
    else:
        output.note(f"The servers match {path}.", "")
    return int(check and bool(changes))


def _record(servers: Servers, elicitation: bool) -> Lock:
    """Some servers offer more tools to a client that takes questions, so that must not depend on the terminal."""
    setup, on_elicit = servers.setup(), servers.questions.on_elicit if elicitation else None
    specs = tuple(replace(spec, required=True, replicas=1, on_elicit=on_elicit) for spec in setup.servers)
    with servers.output.waiting("Listing"), servers.started(replace(setup, servers=specs)) as client:
        gateway = client.__gateway__()
        return gateway.block(gateway.record_lock)


def _to_replace(path: Path, *, whole: bool) -> Lock:
    """What the file holds now. A broken lock file may be replaced whole, but no other file may."""
    if not path.expanduser().exists():
        return {}
    try:
        return read_lock(path)
    except MCPConfigError:
        if ".lock" not in path.name:
            words = f"{path} is no lock file, so it is not replaced. Name a new file; servers come from --config."
            raise MCPConfigError(words) from None
        if whole:
            return {}
        raise
