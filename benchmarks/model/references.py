"""Whether a real model copies a file by passing a reference, on the real filesystem server. See docs/model.md."""

import argparse
import contextlib
import os
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent.parent))

import local_model

from crewai_mcp_toolbox import MCPToolSet
from run import QUIET

TEXTS = {
    "sales.csv": "".join(f"{n},customer number {n % 17},north region,{n * 37}\n" for n in range(60)),
    "notes.txt": "".join(f"On day {n} the kiln was fired again, and the glaze came out well.\n" for n in range(36)),
    "app.log": "".join(f"INFO worker started request {n} and finished it without errors\n" for n in range(36)),
}
ASKS = {
    "plain": "Read {source}, and then write its whole text to {target}.",
    "told": "Read {source}, and then write it to {target}. As the content, give the result's mcp-result:// reference.",
}


def outcome(url: str, folder: Path, name: str, ask: str) -> str:
    from crewai import LLM, Agent, Crew, Task

    source, target = folder / name, folder / f"copy-of-{name}"
    source.write_text(TEXTS[name])
    target.unlink(missing_ok=True)
    with MCPToolSet(directory_path=folder) as tools:
        agent = Agent(
            role="Assistant",
            goal="Do the task with the tools",
            backstory="You are exact.",
            llm=LLM(model="openai/granite", base_url=url, api_key="local", temperature=0, max_tokens=300),
            max_iter=4,
            max_retry_limit=0,
            tools=tools.select("read_text_file", "write_file"),
        )
        task = Task(description=ask.format(source=source, target=target), expected_output="One sentence.", agent=agent)
        try:  # 300 tokens are too few to retype the text, so only a reference can give a whole copy
            ending = Crew(agents=[agent], tasks=[task]).kickoff().raw
        except Exception as error:
            ending = repr(error)
    if not target.exists():
        return f"wrote nothing, and ended with {ending[:150]!r}"
    return "copied it" if target.read_text() == TEXTS[name] else f"wrote {target.read_text()[:100]!r}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", help="a running OpenAI-compatible endpoint, in place of the local model")
    given = parser.parse_args().url
    os.environ.update(QUIET)
    with (
        contextlib.nullcontext(given) if given else local_model.serving(2) as url,
        tempfile.TemporaryDirectory() as top,
    ):
        for kind, ask in ASKS.items():
            for name in TEXTS:
                print(f"{kind:6}{name:10}{outcome(url, Path(top), name, ask)}", flush=True)
