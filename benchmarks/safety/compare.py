"""Counts writes kept, payments repeated and faults survived, for the toolbox and CrewAI's two clients.

Each trial is a real crew with default settings and a scripted model. The server's own files are the judge.
It needs the `bench` extra, Node.js and a POSIX system. See docs/comparison.md.
"""

import argparse
import contextlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil

HERE = Path(__file__).resolve().parent
sys.path[:0] = [str(HERE.parent), str(HERE.parent.parent / "tests")]

from run import QUIET, TITLES, install, run, versions  # noqa: E402
from scripted_llm import ScriptedLLM  # noqa: E402

CLIENTS = ("toolbox", "adapter", "native")
TURNS, EDITS, PAYMENTS = 10, 5, 20
PATIENCE = 180  # seconds for one crew; longer than any client's default timeout with its retries
FAULTS = {
    "dies": "Dies during a call",
    "dies_idle": "Exits right after a reply",
    "closes_stdout": "Closes its stdout",
    "silent": "Never answers one call",
    "freezes": "Freezes",
    "malformed": "Sends a malformed reply",
    "banner": "Prints a banner on stdout",
    "bad_bytes": "Prints bytes that are not UTF-8",
    "floods_stderr": "Floods stderr",
    "stubborn": "Ignores the end of stdin, and SIGTERM",
}


class Crews:
    """Runs one client's crews, any number at once."""

    def __init__(self, client: str, python: object) -> None:
        argv, self._lock = [str(python), str(HERE / "crews.py"), client], threading.Lock()
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self._process = subprocess.Popen(argv, text=True, env={**os.environ, **QUIET}, **pipes)

    def kickoff(self, folder: Path, server: list[object], steps: list[object]) -> tuple[str, list[str]]:
        """How the crew ended, and the tool results in the model's last request."""
        (folder / "server").write_text(f"#!/bin/sh\nexec {shlex.join(map(str, server))}\n")
        (folder / "server").chmod(0o755)
        with contextlib.closing(ScriptedLLM()) as llm:
            llm.steps = steps
            with self._lock:
                print(json.dumps([llm.url, str(folder)]), file=self._process.stdin, flush=True)
                if not (pid := self._process.stdout.readline()):
                    sys.exit(f"{shlex.join(self._process.args)} has ended. Run it by hand to see why.")
            crew = psutil.Process(int(pid))
            try:
                if not wait_for(lambda: lines(folder / "outcome"), PATIENCE):
                    outcome = "hung"
                elif not wait_for(lambda: not banks_in(folder), 10):
                    outcome = "left a process"
                else:
                    [outcome] = lines(folder / "outcome")
            finally:
                for process in {crew, *crew.children(recursive=True), *banks_in(folder)}:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()
            return outcome, llm.results() if llm.requests else []

    def close(self) -> None:
        self._process.communicate()


def wait_for(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.1)
    return bool(condition())


def turn(tool: str, *calls: dict[str, object]) -> Callable[[dict], list]:
    """A turn of the model, which finds the tool under whatever prefix the client gave it."""

    def step(request: dict) -> list:
        [name] = [name for each in request["tools"] if (name := each["function"]["name"]).endswith(tool)]
        return [(name, arguments) for arguments in calls]

    return step


@contextlib.contextmanager
def new_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


def lines(path: Path) -> list[str]:
    return path.read_text().splitlines() if path.exists() else []


def banks_in(folder: Path) -> list[psutil.Process]:
    """The bank's processes that still run."""
    found = []
    for pid in lines(folder / "pids"):
        with contextlib.suppress(psutil.Error):
            if str(folder) in (process := psutil.Process(int(pid))).cmdline():
                found.append(process)
    return found


def bank(folder: Path, fault: str) -> list[object]:
    return [sys.executable, "-S", HERE / "bank.py", folder, fault]


def writes(crews: Crews, script: str) -> dict[str, str]:
    with new_folder() as folder:
        file, total = folder / "list.txt", TURNS * EDITS
        file.write_text("".join(f"todo {n};\n" for n in range(total)))
        edits = [[{"oldText": f"todo {n};", "newText": f"done {n};"}] for n in range(total)]
        calls = [{"path": str(file), "edits": each, "dryRun": False} for each in edits]
        steps = [turn("edit_file", *calls[start : start + EDITS]) for start in range(0, total, EDITS)]
        _, results = crews.kickoff(folder, [shutil.which("node"), script, folder], [*steps, "Done."])
        reported = sum("+done" in result for result in results)
        return {
            f"Of {total} edits, reported as done": str(reported),
            f"Of {total} edits, kept": str(file.read_text().count("done")),
        }


def payments(crews: Crews) -> dict[str, str]:
    repeated = 0
    for number in range(PAYMENTS):
        with new_folder() as folder:
            pay = turn("pay", {"invoice": f"no. {number}"})
            outcome, _ = crews.kickoff(folder, bank(folder, "none"), [pay, 400, pay, "Paid."])
            paid = len(lines(folder / "payments"))
            if outcome != "finished" or not paid:
                sys.exit(f"A crew {outcome} and paid {paid} times, so the trial says nothing about repeats.")
            repeated += paid > 1
    return {f"Of {PAYMENTS} payments, repeated after an error of the model": str(repeated)}


def fault(crews: Crews, name: str) -> str:
    with new_folder() as folder:
        steps = [turn("pay", {"invoice": invoice}) for invoice in ("first", "second")]
        outcome, results = crews.kickoff(folder, bank(folder, name), [*steps, "Paid."])
        paid = lines(folder / "payments")
        if outcome != "finished":
            return f"The crew {outcome}"
        if (most := max(map(paid.count, ("first", "second")))) > 1:
            return f"Paid {most} times"
        return "Survived" if any("Receipt for second" in result for result in results) else "The next call failed"


def faults(crews: Crews) -> dict[str, str]:
    with ThreadPoolExecutor(3) as pool:  # some faults are minutes of waiting
        rows = dict(zip(FAULTS.values(), pool.map(partial(fault, crews), FAULTS), strict=True))
    return {**rows, f"Of {len(FAULTS)} faults, survived": str(list(rows.values()).count("Survived"))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["writes", "payments", "faults"])
    only = parser.parse_args().only
    pythons = {client: sys.executable if client == "toolbox" else install(client) for client in CLIENTS}
    package = "@modelcontextprotocol/server-filesystem"
    script = run("npx", "-y", "-p", package, "-c", "command -v mcp-server-filesystem").strip()
    trials = {"writes": lambda crews: writes(crews, script), "payments": payments, "faults": faults}

    print(f"| | {' | '.join(TITLES[client] for client in CLIENTS)} |\n|---|---|---|---|")
    with contextlib.ExitStack() as stack:
        all_crews = [stack.enter_context(contextlib.closing(Crews(*each))) for each in pythons.items()]
        for name in [only] if only else trials:
            with ThreadPoolExecutor(len(CLIENTS) if name == "faults" else 1) as pool:
                columns = list(pool.map(trials[name], all_crews))
            for title in columns[0]:
                print(f"| {title} | {' | '.join(column[title] for column in columns)} |", flush=True)
    for client, python in pythons.items():
        print(f"\n{TITLES[client]}: {versions(python)}")


if __name__ == "__main__":
    main()
