"""CPU time inside a crew, beside MCPServerAdapter and ordinary CrewAI tools: kickoff.py [TOOLS.json]

The model is scripted in the same process, so what is counted is CrewAI and the client, without the server. The file
is a server's answer to tools/list; without one, 98 made-up tools of 4 kB each are opened.
"""

import contextlib
import gc
import json
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

HERE = Path(__file__).resolve().parent
MINIMAL = [sys.executable, "-S", str(HERE / "minimal_server.py")]
ROUNDS, CALLS = 3, 100
_PACKAGES = "import sysconfig; print(sysconfig.get_path('purelib'))"
ROWS = ("Each call of a turn of 100 (ms)", "Each turn with one call (ms)", "Opening, and a first kickoff (ms)")


@contextlib.contextmanager
def toolbox(argv: list[str]) -> Iterator[list]:
    from crewai_mcp_toolbox import MCPToolSet

    with MCPToolSet(argv[0], argv[1:]) as tools:
        yield tools


@contextlib.contextmanager
def adapter(argv: list[str]) -> Iterator[list]:
    sys.path.append(os.environ["PEER"])
    from crewai_tools import MCPServerAdapter
    from mcp import StdioServerParameters

    with MCPServerAdapter(StdioServerParameters(command=argv[0], args=argv[1:])) as tools:
        yield list(tools)


@contextlib.contextmanager
def ordinary(argv: list[str]) -> Iterator[list]:
    from crewai.tools import tool

    def add(a: int, b: int) -> str:
        """Add."""
        return str(a + b)

    yield [tool(name)(add) for name in (["add", "b", "c", "d"] if argv == MINIMAL else [f"t{n}" for n in range(98)])]


def kickoff(tools: list, turns: int = 0, calls: int = 0) -> float:
    """Milliseconds of CPU, with the handlers of its events."""
    from crewai import Agent, BaseLLM, Crew, Task
    from crewai.events import crewai_event_bus

    def call(n: int) -> dict:
        return {"id": f"c{n}", "function": {"name": "add", "arguments": json.dumps({"a": n, "b": 1})}}

    script = [[call(turn * calls + n) for n in range(calls)] for turn in range(turns)]

    class Scripted(BaseLLM):
        def call(self, messages: list, **options: object) -> object:
            return (
                script.pop(0) if script else " ".join(m["content"] for m in messages if m["role"] == "tool") or "none"
            )

        def supports_function_calling(self) -> bool:
            return True

        def get_context_window_size(self) -> int:
            return 1_000_000

    began = time.process_time()
    agent = Agent(role="r", goal="g", backstory="b", llm=Scripted(model="m"), tools=tools, max_iter=turns + 2)
    answer = Crew(agents=[agent], tasks=[Task(description="d", expected_output="e", agent=agent)]).kickoff().raw
    crewai_event_bus.flush()
    assert answer == (" ".join(str(n + 1) for n in range(turns * calls)) or "none"), answer[:300]
    return (time.process_time() - began) * 1000


def measure(name: str, large: list[str]) -> list[float]:
    logging.disable(logging.WARNING)  # CrewAI has one for each result whose tokens it must estimate
    client = globals()[name]
    with client(MINIMAL) as tools:
        kickoff(tools, 2, 2)  # imports and other things that happen once
        gc.freeze()  # or a full collection, which takes as long as 100 calls, would fall on some kickoffs only
        bare = statistics.median(kickoff(tools) for _ in range(5))
        together = statistics.median((kickoff(tools, 1, CALLS) - bare) / CALLS for _ in range(5))
        alone = statistics.median((kickoff(tools, 20, 1) - bare) / 20 for _ in range(5))
    began = time.process_time()
    with client(large) as tools:
        kickoff(tools)
        return [together, alone, (time.process_time() - began) * 1000]


def main(tools_file: str | None = None) -> None:
    from run import install

    # All three run on this environment's CrewAI, whose own share of a call differs from release to release.
    peer = Path(subprocess.check_output([install("adapter"), "-c", _PACKAGES], text=True).strip())
    env = {**os.environ, "CREWAI_DISABLE_TELEMETRY": "true", "CREWAI_TRACING_ENABLED": "false", "PEER": str(peer)}
    rounds: dict[str, list[list[float]]] = {name: [] for name in ("toolbox", "adapter", "ordinary")}
    with tempfile.TemporaryDirectory() as folder:
        large = [*MINIMAL, "--tools", "98"]
        if tools_file:
            Path(folder, "tools.json").write_text(json.dumps(json.loads(Path(tools_file).read_bytes())["tools"]))
            large = [sys.executable, str(HERE / "model" / "stand_in.py"), folder]
        for name in [*rounds] * ROUNDS:
            printed = subprocess.check_output([sys.executable, __file__, "--measure", name, *large], env=env)
            rounds[name].append(json.loads(printed.splitlines()[-1]))
    print(f"| CPU time, median of {ROUNDS} | {' | '.join(rounds)} |\n|---|{'---|' * len(rounds)}")
    for index, title in enumerate(ROWS):
        middles = [statistics.median(figures[index] for figures in each) for each in rounds.values()]
        print(f"| {title} | {' | '.join(f'{figure:.2f}' for figure in middles)} |")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        print(json.dumps(measure(sys.argv[2], sys.argv[3:])))
    else:
        main(*sys.argv[1:])
