"""The examples and the README's snippets, run as a user would run them."""

import os
import re
import subprocess
import sys

import pytest

from fronts import shared_notes
from support import EXAMPLES, ROOT, Service, alive, need, run_python, until

MULTIPLY = [("multiply", {"a": 25, "b": 16})]


def check_the_tour(output):
    expected = [
        "multiply(a: float, b: float)",
        "25 * 16 = 400",
        "expected number",
        "divide by zero",
        "2 + 3 = 5",
        "1 respawn",
    ]
    assert [words for words in expected if words not in output] == []


@pytest.mark.parametrize("model", ["gpt-4o-mini", "ollama/llama3.2", "openai/granite"])
@pytest.mark.slow
def test_quickstart_with_a_model(llm, model):
    llm.steps = [MULTIPLY]
    env = {**os.environ, **llm.env, "OLLAMA_HOST": llm.url}
    output = run_python(EXAMPLES / "quickstart.py", "--model", model, env=env).stdout
    check_the_tour(output)
    assert re.search("The crew says: .*400", output)


@pytest.mark.slow
def test_filesystem_crew(llm, tmp_path):
    need("npx")
    llm.steps = [[("write_file", {"path": str(tmp_path / "data" / "otters.txt"), "content": "Splash"})]]
    run_python(EXAMPLES / "filesystem_crew.py", cwd=tmp_path, env={**os.environ, **llm.env})
    assert (tmp_path / "data" / "otters.txt").read_text() == "Splash"


@pytest.mark.slow
def test_fleet_crew(llm):
    need("npx"), need("uvx")
    llm.steps = [
        [
            ("files_list_directory", {"path": str(EXAMPLES)}),
            ("time_get_current_time", {"timezone": "Asia/Tokyo"}),
            ("calc_multiply", {"a": 25, "b": 16}),
        ]
    ]
    assert "-> calc_multiply" in run_python(EXAMPLES / "fleet_crew.py", env={**os.environ, **llm.env}).stdout
    assert all(word in text for word, text in zip(("mcp.json", "+09:00", "400"), llm.results(), strict=True))


@pytest.mark.slow
def test_celery_workers_share_the_notes_and_leave_no_server(llm, tmp_path):
    from celery import Celery

    def ask():
        llm.steps = [[("alice_remember", {"note": "otters"})], [("calc_multiply", {"a": 25, "b": 16})]]
        result = app.send_task("ask", ["What is 25 * 16?"]).get(timeout=90)
        assert "400" in result["answer"]
        return result["worker"], result["server"]

    with Service(
        need("redis-server"), "--bind", "127.0.0.1", "--port", "{port}", "--dir", tmp_path, "--save", ""
    ) as redis:
        url = redis.url.replace("http", "redis")
        app = Celery(broker=url, backend=url)
        argv = [sys.executable, "-m", "celery", "--workdir", EXAMPLES, "-A", "celery_app", "worker", "-c", "2"]
        with (
            shared_notes(tmp_path, "--only", "alice") as shared,
            subprocess.Popen(argv, env={**os.environ, **llm.env, **shared, "REDIS_URL": url}) as workers,
        ):
            try:
                pairs = {ask() for _ in range(3)}
                assert len(pairs) == len(dict(pairs)) == len({server for _, server in pairs})
                worker, server = pairs.pop()
                os.kill(worker, 9)
                until(lambda: not alive(server), 5)
                assert worker not in {ask()[0] for _ in range(2)}
                assert (tmp_path / "alice.txt").read_text() == "otters\n" * 5
            finally:
                workers.terminate()
                app.close()


@pytest.mark.slow
def test_the_readmes_snippets(llm, tmp_path):
    need("npx"), need("uvx")
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert len(snippets) >= 2
    (tmp_path / "examples").symlink_to(EXAMPLES)
    llm.steps = [[("list_allowed_directories", {})]]
    output = run_python("-c", "\n".join(snippets), cwd=tmp_path, env={**os.environ, **llm.env}).stdout
    assert str(tmp_path / "data") in output and "\n400\n" in output


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_the_quick_start_outside_the_checkout(source, tmp_path):
    def run(*argv):
        return subprocess.run(argv, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout

    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(need("uv"), "build", "--wheel", "--out-dir", tmp_path, ROOT)
        (requirement,) = tmp_path.glob("*.whl")
    run(need("uv"), "venv", "--python", sys.executable, "venv")
    run("uv", "pip", "install", "--python", "venv", requirement)
    for name in ("quickstart.py", "calculator_server.py"):
        (tmp_path / name).write_text((EXAMPLES / name).read_text())
    check_the_tour(run(tmp_path / "venv" / "bin" / "python", "quickstart.py"))
    assert "multiply" in run(tmp_path / "venv/bin/crewai-mcp", "list", "-s", "venv/bin/python calculator_server.py")
