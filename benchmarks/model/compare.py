"""A real model, in real crews, makes one call on real servers' schemas, through the toolbox and its peers.

A task is done if a valid call reached the right tool with the task's values, and clean if that call carried no other
value, apart from the schema's own defaults. Needs the `bench` extra, npx and micromamba.
See docs/model.md.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent))

import local_model  # noqa: E402

from crewai_mcp_toolbox import MCPClient, MCPToolError  # noqa: E402
from crewai_mcp_toolbox.adapters.base import plain_parameters  # noqa: E402
from crewai_mcp_toolbox.schema import Schema  # noqa: E402
from run import QUIET, TITLES, install, versions  # noqa: E402

CLIENTS = ("toolbox", "adapter", "native")
OFFERED = 5
Json = dict[str, Any]


def listing(argv: list[str]) -> list[Json]:
    """A real server's tools. It is started only to list them."""
    quiet = {"ANONYMIZED_TELEMETRY": "False"}
    with MCPClient(argv[0], argv[1:], env=quiet, config={"worker_startup_timeout": 600}) as client:
        return [
            {"name": t.name, "description": t.description, "inputSchema": t.input_schema} for t in client.list_tools()
        ]


def read_tasks(path: Path) -> list[tuple[Json, list[Json]]]:
    """Each task, and the tools that it is offered: the wanted one among its neighbours, or every server's."""
    document = json.loads(path.read_text(encoding="utf-8-sig"))
    servers = {name: listing(argv) for name, argv in document.get("servers", {}).items()}
    offers = []
    for task in document["tasks"]:
        if task.get("catalog"):
            offers.append((task, [tool for tools in servers.values() for tool in tools]))
            continue
        if "corpus" in task:
            saved = json.loads((path.parent / task["corpus"]).read_text(encoding="utf-8-sig"))["tools"]
            tools = [{key: tool.get(key, "") for key in ("name", "description", "inputSchema")} for tool in saved]
        else:
            tools = servers[task["server"]]
        first = [tool["name"] for tool in tools].index(task["tool"]) // OFFERED * OFFERED
        offers.append((task, tools[max(0, min(first, len(tools) - OFFERED)) :][:OFFERED]))
    return offers


def judge(task: Json, tools: list[Json], calls: list[Json]) -> str:
    properties = next(tool for tool in tools if tool["name"] == task["tool"])["inputSchema"].get("properties", {})
    allowed = {*task["args"], *task.get("free", ())}
    right = [
        call["args"]
        for call in calls
        if call["valid"]
        and call["tool"] == task["tool"]
        and all(call["args"].get(k) == v for k, v in task["args"].items())
    ]
    for args in right:
        if all(key in allowed or value == properties.get(key, {}).get("default") for key, value in args.items()):
            return "clean"
    return "done" if right else "failed"


@contextlib.contextmanager
def crews(client: str, python: object, url: str) -> Iterator[Callable[[Json, list[Json]], str]]:
    """A process that has the client, and gives the verdict on one task at a time."""

    def attempt(task: Json, tools: list[Json]) -> str:
        with tempfile.TemporaryDirectory() as folder:
            for name, text in {"task.json": json.dumps(task), "tools.json": json.dumps(tools), "journal": ""}.items():
                Path(folder, name).write_text(text)
            print(folder, file=process.stdin, flush=True)
            if not (problem := process.stdout.readline()):
                errors.seek(0)
                sys.exit(f"{client} failed:\n{errors.read()[-3000:]}")
            calls = list(map(json.loads, Path(folder, "journal").read_text().splitlines()))
        verdict = judge(task, tools, calls)
        seen = "" if verdict == "clean" else json.dumps(calls[:1])[:200]
        print(f"{client:8}{verdict:7}{task['tool']:28}{seen} {json.loads(problem)}".rstrip(), file=sys.stderr)
        return verdict

    argv, pipe = [str(python), HERE / "crews.py", client, url], subprocess.PIPE
    with (
        tempfile.TemporaryFile("w+", errors="replace") as errors,
        subprocess.Popen(
            argv, stdin=pipe, stdout=pipe, stderr=errors, text=True, env={**os.environ, **QUIET}
        ) as process,
    ):
        yield attempt


def size(offers: list[tuple[Json, list[Json]]]) -> str:
    schemas = {tool["name"]: tool["inputSchema"] for _, tools in offers for tool in tools}.values()
    shown = sum(len(json.dumps(plain_parameters(Schema(schema)))) for schema in schemas)
    ratio = shown / sum(len(json.dumps(schema)) for schema in schemas)
    return f"The toolbox shows {len(schemas)} schemas at {ratio:.0%} of their own size."


def row(title: str, verdicts: list[str]) -> str:
    return f"| {title} | {len(verdicts)} | {len(verdicts) - verdicts.count('failed')} | {verdicts.count('clean')} |"


def compare(url: str, clients: list[str], path: Path) -> None:
    offers, rows = read_tasks(path), []
    print(size(offers))
    for client in clients:
        python = sys.executable if client == "toolbox" else install(client)
        print(f"{TITLES[client]}: {versions(python)}")
        groups = {
            f"{TITLES[client]}, {'the whole catalog' if catalog else 'five tools'}": [
                offer for offer in offers if offer[0].get("catalog", False) == catalog
            ]
            for catalog in (False, True)
        }
        with crews(client, python, url) as attempt:
            rows += [row(title, [attempt(*offer) for offer in group]) for title, group in groups.items() if group]
    print("\n| Client | Tasks | Done | Clean |\n|---|---|---|---|", *rows, sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=Path, default=HERE / "tasks.json", help="a task file")
    parser.add_argument("--clients", nargs="+", choices=CLIENTS, default=CLIENTS)
    parser.add_argument("--url", help="a running OpenAI-compatible endpoint, in place of the local model")
    parser.add_argument("--threads", type=int, default=2, help="for the local model")
    options = parser.parse_args()
    if not options.tasks.is_file():
        parser.error(f"there is no task file {options.tasks}")
    try:
        with contextlib.nullcontext(options.url) if options.url else local_model.serving(options.threads) as url:
            compare(url, options.clients, options.tasks)
    except (local_model.Unavailable, MCPToolError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
